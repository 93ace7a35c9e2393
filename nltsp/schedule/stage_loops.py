"""One stage while it is being scheduled, and the loops and statements that it becomes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, count

from nltsp.ir.algorithm import Axis, Stage, State
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For, LoopKind, Node, Prefetch, Store, wrap
from nltsp.ir.sizes import size_of
from nltsp.ir.values.nodes import Apply, Buffer, Const, Load, Select, Value, apart, together, uncast
from nltsp.ir.values.queries import loads, names
from nltsp.ir.values.rewriting import (
    replace_loads,
    rewrite,
    substitute,
    substitute_all,
    substitute_load,
)
from nltsp.schedule.intrinsics import Intrinsic
from nltsp.schedule.steps import Pack


class StageLoops:
    """A stage in terms of the loops that the steps so far have given it.

    `taken` holds the names of all buffers so far. `result` is what the stage stores, after any
    fused consumers, in terms of its reducer's old state.
    """

    def __init__(self, stage: Stage, taken: set[str]) -> None:
        self._taken = taken
        self.name = stage.name
        self._reducer = stage.reducer
        # A plain sum, maximum or minimum keeps its name, because printers have forms for those.
        self._combine = stage.operation
        every = stage.axes + stage.reduce
        self.loops = [For(f"{stage.name}:{axis.name}", Index.of(axis.extent)) for axis in every]
        self._extents = {loop.var: loop.extent for loop in self.loops}
        self.reducing = {loop.var for loop in self.loops[len(stage.axes) :]}
        self.writes, self.value, self.guards = stage.writes, stage.value, stage.guards
        self.result = self._reducer.result
        self.host: tuple[StageLoops, str] | None = None
        self.caches: dict[str, str] = {}
        self.packs: list[Pack] = []
        self._intrinsic = ""
        self.substitute({loop.name: Index.of(loop.var) for loop in self.loops})

    def position(self, name: str) -> int:
        return [loop.name for loop in self.loops].index(name)

    def path(self) -> list[For]:
        """The stage's own loops, after the loops of the stages that it is computed in."""
        if self.host is None:
            return self.loops
        host, loop = self.host
        outer = host.path()
        return outer[: len(outer) - len(host.loops) + host.position(loop) + 1] + self.loops

    def as_stage(self) -> Stage:
        """The unscheduled stage over its loops' variables, with what has been inlined into it."""
        every = tuple(Axis(loop.var, size_of(loop.extent)) for loop in self.loops)
        count, (write, *more) = len(every) - len(self.reducing), self.writes
        axes, reduce = every[:count], every[count:]
        return Stage(write, axes, self.value, reduce, self._reducer, self.guards, tuple(more))

    def bind(self, load: Load) -> dict[str, Index]:
        """The iteration of this unscheduled, dense stage that writes what `load` reads."""
        return {loop.var: at for loop, at in zip(self.loops, load.index, strict=True)}

    def substitute(self, values: dict[str, Index]) -> None:
        self.writes = tuple(substitute_load(write, values) for write in self.writes)
        self.value, self.result = substitute(self.value, values), substitute(self.result, values)
        self.guards = substitute_all(self.guards, values)

    def merge(self, outer_name: str, inner_name: str) -> None:
        outer, inner = (self.loops[self.position(name)] for name in (outer_name, inner_name))
        merged = For(f"{outer.var}_{inner.name}", outer.extent * inner.extent)
        self.loops[self.position(inner_name)] = merged
        self.loops.remove(outer)
        if inner.var in self.reducing:
            self.reducing.add(merged.var)
        at = Index.of(merged.var)

        def linear(guard: Index) -> Index:
            """The same bound on the merged loop, with no division in it."""
            if outer.var not in guard.names:
                return guard
            rest = guard.substitute({outer.var: 0}) * inner.extent
            is_lower = guard.part({outer.var}) == Index.of(outer.var)
            return at + rest if is_lower else rest + inner.extent - 1 - at

        def change(node: Value) -> Value:
            if isinstance(node, Select):
                return replace(node, guards=tuple(map(linear, node.guards)))
            return node

        self.value, self.guards = rewrite(self.value, change), tuple(map(linear, self.guards))
        self.substitute({outer.var: at // inner.extent, inner.var: at % inner.extent})

    def tensorize(self, name: str, intrinsic: Intrinsic) -> None:
        lanes, depth = self.loops[-2:]
        wanted = LoopKind.VECTOR, Index.of(intrinsic.lanes), name, Index.of(intrinsic.depth)
        if (lanes.kind, lanes.extent, depth.name, depth.extent) != wanted:
            raise ValueError(
                f"the innermost loops of {self.name} are not those of {intrinsic.name}"
            )
        self.loops[-1], self._intrinsic = replace(depth, kind=LoopKind.TENSOR), intrinsic.name

    def replace_loads(self, name: str, change: Callable[[Load], Value]) -> None:
        self.value = replace_loads(self.value, name, change)
        self.result = replace_loads(self.result, name, change)

    def guard(self, guard: Index) -> None:
        """Skip the iterations where `guard` is negative, unless its bounds rule those out."""
        least = guard.bounds({loop.var: loop.extent for loop in self.path()})[0]
        if least.names or least.offset < 0:
            self.guards += (guard,)

    def lower(
        self, hosted: list[tuple[str, tuple[Node, ...]]]
    ) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
        """The nodes that pack constants once, and the stage's loops with `hosted` nodes inside."""
        if not self.reducing:
            return (), self._descend(0, hosted, self._finish(apart(self.value)), ())
        value, setup, hosted = self.value, list[Node](), list(hosted)
        packed, prefetch = set(), None
        for pack in self.packs:
            copy, value = self._pack(pack, value)
            packed.add(name := loads(_operands(value)[pack.operand])[0].buffer.name)
            prefetch = Prefetch(name, pack.ahead_bytes) if pack.ahead_bytes else prefetch
            if pack.loop is None:
                setup += copy
            else:
                hosted.append((pack.loop, copy))
        update = Store(self.writes[0], value, self.guards, self._combine, prefetch)
        update = replace(update, intrinsic=self._intrinsic)
        return tuple(setup), self._descend(0, hosted, self._skip_zeros(update, packed), ())

    def _descend(
        self,
        depth: int,
        hosted: list[tuple[str, tuple[Node, ...]]],
        store: Store,
        outer: tuple[Load, ...],
    ) -> tuple[Node, ...]:
        """The loops from `depth` inwards. `outer` are the accumulators in force around them."""
        if depth == len(self.loops):
            return (self._accumulate(store, outer) if outer else store,)
        loop = self.loops[depth]
        tile = [inner for inner in self.loops[depth:] if inner.var not in self.reducing]
        cache = outer
        if loop.name in self.caches:
            name = "acc" if self._is_last_cache(depth) else "partial"
            scope, start = self.caches[loop.name], self._reducer.start
            cache = tuple(self._indexed_by(tile, name, each.dtype, scope) for each in start)
        elif loop.var in self.reducing and not outer:
            raise ValueError(f"{self.name} has no cached write around its loop {loop.name}")
        guests = [node for name, nodes in hosted if name == loop.name for node in nodes]
        nested = replace(loop, body=(*guests, *self._descend(depth + 1, hosted, store, cache)))
        if cache is outer:
            return (nested,)
        first = Store.of(cache, together(outer or self._reducer.start))
        last = Store.of(outer, together(cache)) if outer else self._finish(cache)
        return (*wrap(tile, first), nested, *wrap(tile, last))

    def _accumulate(self, point: Store, accumulators: tuple[Load, ...]) -> Store:
        """The statement that merges the value of `point` into the accumulators."""
        if point.combine:
            return replace(point, write=accumulators[0])
        merged = self._reducer.merged(accumulators, apart(point.value))
        return Store.of(accumulators, merged, point.guards)

    def _indexed_by(self, loops: list[For], name: str, dtype: DType, scope: str) -> Load:
        """A new buffer with one dimension for each loop, at the loops' present iteration."""
        options = chain([name], (f"{name}{number}" for number in count(2)))
        self._taken.add(name := next(free for free in options if free not in self._taken))
        buffer = Buffer(name, dtype, tuple(loop.extent for loop in loops), scope)
        return buffer.at(*(Index.of(loop.var) for loop in loops))

    def _is_last_cache(self, depth: int) -> bool:
        return all(loop.name not in self.caches for loop in self.loops[depth + 1 :])

    def _finish(self, state: State) -> Store:
        """The statement that stores the stage's result, through any fused consumers."""
        guards = tuple(guard for guard in self.guards if guard.names.isdisjoint(self.reducing))
        result = replace(self._reducer, result=self.result).finished(state)
        return Store.of(self.writes, result, guards)

    def _pack(self, pack: Pack, value: Value) -> tuple[tuple[Node, ...], Value]:
        """The copy that packs an operand, and `value` reading the packed buffer."""
        operands = list(_operands(value))
        source = operands[pack.operand]
        source = source.args[0] if isinstance(source, Apply) and source.op == "cast" else source
        inner = self.loops[self.position(pack.loop) + 1 :] if pack.loop else self.path()
        loops = [loop for loop in inner if loop.var in names(source)]
        joined = self._panels(loops) if pack.is_shared else [(loop, [loop]) for loop in loops]
        loops, name = [loop for loop, _ in joined], f"{loads(source)[0].buffer.name}_packed"
        place = self._indexed_by(loops, name, source.dtype, pack.scope)
        unused = {loop.var for loop in self.path()} - names(source)
        guards = tuple(guard for guard in self.guards if guard.names.isdisjoint(unused))
        zero = Const(0, source.dtype)
        if isinstance(source, Select) and source.otherwise == zero:
            copied: Value = Select(guards + source.guards, source.then, zero)
        else:
            copied = Select(guards, source, zero)
        if pack.loop is None:
            # Packing constants is not timed with the kernel, so it is kept cheap to compile.
            loops = [
                replace(p, kind=LoopKind.SERIAL) if p.kind is LoopKind.UNROLL else p for p in loops
            ]
        read = place.buffer.at(*(_count(parts) for _, parts in joined))
        operands[pack.operand] = rewrite(operands[pack.operand], _replacer(source, read))
        for loop, (*outer, last) in (pair for pair in joined if pair[1] != [pair[0]]):
            counted = {part.var: Index() for part in outer} | {last.var: Index.of(loop.var)}
            copied = substitute(copied, counted)
        return wrap(loops, Store(place, copied)), Apply("mul", tuple(operands), value.dtype)

    def _panels(self, loops: list[For]) -> list[tuple[For, list[For]]]:
        """The loops over panels, the reduction and the tile, each with the loops that it joins."""
        in_tile = (LoopKind.UNROLL, LoopKind.VECTOR)
        tile = [loop for loop in loops if loop.kind in in_tile and loop.var not in self.reducing]
        tile += loops[-1:] if self._intrinsic else []
        joined, named = list[tuple[For, list[For]]](), {loop.var for loop in loops}
        for var, extent in self._extents.items():
            own = [loop for loop in loops if loop.var == var or loop.var.rpartition(".")[0] == var]
            if parts := sorted((loop for loop in own if loop not in tile), key=lambda p: p.var):
                width = product(loop.extent for loop in own if loop in tile)
                kind = LoopKind.SERIAL if joined else LoopKind.PARALLEL
                joined.append((For(var, extent.ceil_div(width), kind), parts))
        joined += [(loop, [loop]) for loop in tile]
        # Inside another stage's block, the loops cover only a part of the operand.
        is_whole = {part.var for _, parts in joined for part in parts} == named
        return joined if is_whole else [(loop, [loop]) for loop in loops]

    def _skip_zeros(self, update: Store, packed: set[str]) -> Store:
        """Let a sum of products skip its operands' padding, and run on over packed zeros."""
        value, guards = update.value, update.guards
        if update.combine != "add" or not (isinstance(value, Apply) and value.op == "mul"):
            return update
        operands = list(value.args)
        for position, operand in enumerate(operands):
            padded = uncast(operand)
            if isinstance(padded, Select) and padded.otherwise == Const(0, padded.dtype):
                guards += padded.guards
                operands[position] = rewrite(operand, _replacer(padded, padded.then))
        unpacked = [o for o in value.args if not {x.buffer.name for x in loads(o)} <= packed]
        for loop in self.loops:
            only_packed = all(loop.var not in names(operand) for operand in unpacked)
            if loop.kind in (LoopKind.VECTOR, LoopKind.TENSOR) and only_packed:
                guards = tuple(_for_any_lane(guard, loop) for guard in guards)
        return replace(update, value=replace(value, args=tuple(operands)), guards=guards)


def _count(loops: list[For]) -> Index:
    """How many iterations of these nested loops have gone before."""
    whole = Index()
    for loop in loops:
        whole = whole * loop.extent + Index.of(loop.var)
    return whole


def _for_any_lane(guard: Index, lanes: For) -> Index:
    """The guard that holds where `guard` holds for any of a vector's lanes.

    It tests the first lane at an upper edge, and the last lane at a lower edge.
    """
    first = guard.substitute({lanes.var: 0})
    step = guard.substitute({lanes.var: 1}) - first
    rises = not step.names and int(step) > 0
    return guard.substitute({lanes.var: lanes.extent - 1}) if rises else first


def _replacer(old: Value, new: Value) -> Callable[[Value], Value]:
    return lambda node: new if node == old else node


def _operands(value: Value) -> tuple[Value, ...]:
    if not (isinstance(value, Apply) and value.op == "mul"):
        raise ValueError("only the operands of a product can be packed")
    return value.args
