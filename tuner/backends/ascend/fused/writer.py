"""Write the nest of a group of stages on the vector cores, for one choice of a block's axes.

What several statements need is held in a variable. Where sums run across rows, or all rows need the
same weights, each program keeps to one share of the rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import count
from math import prod

from nltsp.ir.algorithm import Algorithm, Stage, identity
from nltsp.ir.chips.ascend import cores_of
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, wrap
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Apply, Buffer, Const, IndexValue, Load, Value, apply
from nltsp.ir.values.queries import loads, occurrences
from nltsp.ir.values.rewriting import substitute, substitute_load
from nltsp.schedule.draft import Draft, divisors, even_sizes
from nltsp.schedule.sketch import NestSketch
from tuner.backends.ascend.fused.group import PROGRAM, Shares, StageGroup, share_of
from tuner.backends.ascend.rules import column_sizes

# The prefix of the holes' names. Stored decisions depend on it.
_STAGE = "part"
_FLOAT = DType.FLOAT32
_MAX_ROWS, _MAX_COLUMNS = 256, 1 << 15
# Longer formulas are cut into several statements, so that people can read the source.
_MAX_NODES = 9


class NestWriter:
    """Writes one sketch. With `in_passes`, the reduced axes are tiled like any other."""

    def __init__(
        self,
        algorithm: Algorithm,
        group: StageGroup,
        target: Target,
        block: tuple[str, ...],
        in_passes: bool,
    ) -> None:
        self._group, self._block, self._in_passes = group, block, in_passes
        self._draft, self._cores = Draft(algorithm, ()), cores_of(target)
        self._shares = group.shares or self._hoisting()
        self._shared = self._shares.axis if self._shares else ""
        self._serial = group.inner if in_passes else (group.summed | {self._shared}) - group.inner
        self._serial &= {*group.axes}
        self._tiles = {name: self._tile(name) for name in block}
        self._at = {name: self._position(name) for name in (*group.extents, PROGRAM)}
        self._in_range = {name: group.extents[name] - 1 - self._at[name] for name in self._tiles}
        self._uses = Counter(operand for node in group.nodes for operand in node.operands)
        self._uses.update(stage.value for stage in group.stages)
        self._numbers = count(1)
        self._outside: list[Node] = []
        self._inside: list[Node] = []
        self._held: dict[Value, Value] = {}

    def sketch(self) -> NestSketch:
        group, algorithm, levels = self._group, self._draft.algorithm, self._levels()
        for level in range(max(levels.values(), default=0) + 1):
            self._pass(level, levels)
        outer = [self._loop(n, LoopKind.PARALLEL) for n in group.axes if n not in self._serial]
        if self._shares:
            programs = Index.of(self._shares.count)
            outer.append(For(f"{_STAGE}:{PROGRAM}", programs, LoopKind.PARALLEL))
        nest = Nest(algorithm.inputs, algorithm.outputs, (), wrap(outer, *self._outside))
        name = self._draft.name("passes" if self._in_passes else "rows", *self._block[:-1])
        return NestSketch(name, self._draft.holes, algorithm, nest, ())

    def _hoisting(self) -> Shares | None:
        """Shares of the rows, if they let a program load once what all its rows need, or None."""
        group = self._group
        if len(self._block) != 2 or len(group.axes) > 2 or self._in_passes:
            return None
        row, column = self._block
        if row in group.inner or group.extents[row] < 4 * self._cores:
            return None
        if not any(load.address.names == {column} for load in group.loads):
            return None
        return Shares(row, self._cores, share_of(group.extents[row], self._cores))

    def _tile(self, name: str) -> Index:
        group, extent = self._group, self._group.extents[name]
        is_column = name == self._block[-1]
        role = "columns" if is_column else "rows"
        if name in group.inner and not self._in_passes:
            return Index.of(extent)
        if name == self._shared:
            sizes = divisors(self._length(name), _MAX_COLUMNS if is_column else _MAX_ROWS)
        else:
            sizes = column_sizes(extent) if is_column else even_sizes(extent, _MAX_ROWS)
        # The default is the largest that leaves work for every core. It shrinks later to fit.
        tasks = prod(group.extents[n] for n in group.axes if n not in (*self._block, *group.inner))
        is_split = not is_column or len(self._block) == 1 or group.inner == {self._block[0]}
        is_free = name != self._shared and name not in group.inner and is_split
        return self._draft.hole(
            _STAGE, role, sizes, extent * tasks // self._cores if is_free else extent
        )

    def _length(self, name: str) -> int:
        """How much of an axis one program's loops go through."""
        if self._shares and name == self._shared:
            return self._shares.size
        return self._group.extents[name]

    def _loop(self, name: str, kind: LoopKind) -> For:
        tiles = Index.of(self._length(name)).ceil_div(self._tiles.get(name, 1))
        return For(f"{_STAGE}:{name}.0", tiles, kind)

    def _position(self, name: str) -> Index:
        if name == PROGRAM:
            return Index.of(f"{_STAGE}:{PROGRAM}")
        at = Index.of(f"{_STAGE}:{name}.0")
        if name in self._tiles:
            at = at * self._tiles[name] + _lane(name)
        if name == self._shared:
            at += self._position(PROGRAM) * self._length(name)
        return at

    def _positions(self, names: Iterable[str]) -> dict[str, Index]:
        return {name: self._at[name] for name in names}

    def _levels(self) -> dict[Value, int]:
        """For each node, how many passes over the row must end before it can be computed."""
        found = dict[Value, int]()
        for node in self._group.nodes:
            if stage := self._group.reduction(node):
                found[node] = found[stage.value] + (1 if self._in_passes else 0)
            else:
                found[node] = max((found[operand] for operand in node.operands), default=0)
        return found

    def _pass(self, level: int, levels: dict[Value, int]) -> None:
        group, after = self._group, list[Node]()
        for stage in group.reductions:
            if levels[stage.write] == level + 1:
                self._held[stage.write] = self._reduced(self._fresh(), stage, is_carried=True)
        for number, result in enumerate(group.results):
            names = result.write.address.names
            write = substitute_load(result.write, self._positions(names))
            if result.reduce:
                total = self._reduced(f"sum{number}", result, is_carried=True)
                after += self._store(write, total, names)
            elif levels[result.value] == level:
                value = self._value(result.value, names)
                self._scope(names).extend(self._store(write, value, names))
        if self._inside:
            steps = [self._loop(n, LoopKind.SERIAL) for n in group.axes if n in self._serial]
            self._outside += wrap(steps, *self._inside)
        self._outside += after
        self._held = {n: v for n, v in self._held.items() if not group.along[n] & self._serial}
        self._inside = []

    def _scope(self, names: frozenset[str]) -> list[Node]:
        return self._inside if names & self._serial else self._outside

    def _value(self, node: Value, within: frozenset[str]) -> Value:
        """The node's value in a statement along the axes `within`.

        The node gets a variable, unless only this statement needs it, and along the same axes.
        """
        if node in self._held or isinstance(node, Const):
            return self._held.get(node, node)
        if isinstance(node, Apply) and (node.op, node.dtype) == ("cast", _FLOAT):
            return self._value(node.args[0], within)  # The printer widens every operand.
        names = self._group.along[node]
        if stage := self._group.reduction(node):
            return self._held.setdefault(node, self._reduced(self._fresh(), stage, False))
        value: Value
        if isinstance(node, Apply):
            value = Apply(node.op, tuple(self._value(arg, names) for arg in node.args), node.dtype)
            if self._uses[node] == 1 and names == within and len(occurrences(value)) < _MAX_NODES:
                return value
        else:
            value = substitute(node, self._positions(names))
        self._held[node] = held = self._variable(self._fresh(), names)
        self._scope(names).extend(self._store(held, value, names))
        return held

    def _reduced(self, name: str, stage: Stage, is_carried: bool) -> Load:
        own, over = self._group.along[stage.value], frozenset(a.name for a in stage.reduce)
        names, combine = own | over, stage.operation
        assert combine
        value, total = self._value(stage.value, names), self._variable(name, names - over)
        for missing in (each for each in self._block if each in names - own):
            # What is the same all along an axis still counts once for each of its elements.
            zeros = apply("mul", IndexValue(_lane(missing), _FLOAT), Const(0.0, _FLOAT))
            value = apply("add", value, zeros)
        start = self._store(total, identity(combine, _FLOAT), names - over)
        (self._outside if is_carried else self._scope(names)).extend(start)
        step = Store(total, value, self._guards(over), combine)
        self._scope(names).extend(wrap(self._lanes(names), step))
        return total

    def _store(self, write: Load, value: Value, names: frozenset[str]) -> tuple[Node, ...]:
        is_global = any(each.buffer.scope == "global" for each in (write, *loads(value)))
        guards = self._guards(names) if is_global else ()
        return wrap(self._lanes(names), Store(write, value, guards))

    def _guards(self, names: Iterable[str]) -> tuple[Index, ...]:
        return tuple(self._in_range[name] for name in sorted(names) if name in self._tiles)

    def _lanes(self, names: frozenset[str]) -> list[For]:
        own = [name for name in self._block if name in names]
        return [For(f"{_STAGE}:{name}.1", self._tiles[name], LoopKind.VECTOR) for name in own]

    def _fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def _variable(self, name: str, names: frozenset[str]) -> Load:
        dims = [each for each in self._block if each in names]
        shape = tuple(self._tiles[each] for each in dims)
        return Buffer(name, _FLOAT, shape, "local").at(*map(_lane, dims))


def _lane(name: str) -> Index:
    return Index.of(f"{_STAGE}:{name}.1")
