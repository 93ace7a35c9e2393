"""A stage as Ansor schedules it: a formula, and loops whose extents are not known until the end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

import tvm
from tvm import s_tir, te, tirx

from nltsp.codegen.tir_nodes import Tir, find
from nltsp.cost.tir_reader import Zeros, evaluate, formula_of
from nltsp.ir.index import Number
from nltsp.ir.nest import LoopKind
from nltsp.schedule.tree import MAX_LOOPS


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    shape: tuple[int, ...]
    scope: str = "global"


@dataclass(frozen=True)
class Read:
    """A read of an array. `at` maps the reader's axes to the array's indices.

    A read in the second branch of a selection is `hidden`.
    """

    array: Array
    at: Callable[[Sequence[Number]], Sequence[Number]]
    hidden: bool = False


@dataclass(frozen=True)
class AnsorFormula:
    """What a stage computes. `combine` lists the operations that reduce it along `reduce`."""

    reduce: tuple[int, ...]
    reads: tuple[Read, ...]
    ops: tuple[str, ...] = ()
    combine: tuple[str, ...] = ()
    guarded: bool = False

    @staticmethod
    def copy_of(array: Array) -> AnsorFormula:
        return AnsorFormula((), (Read(array, lambda axes: axes),))


@dataclass(eq=False)
class Iter:
    """A loop. When it is split or fused, stages that were computed at it move to its `heir`."""

    name: str
    reduces: bool
    kind: LoopKind = LoopKind.SERIAL
    binding: str = ""
    unroll: int = 0
    heir: Iter | None = None


@dataclass(frozen=True)
class Cut:
    """A split or a fusion of loops: `whole` runs over `parts`, outermost first.

    A split has the `length` of one of its two parts. A fusion has a `length` of 0.
    """

    whole: Iter
    parts: tuple[Iter, ...]
    length: int = 0
    from_inside: bool = True


@dataclass(eq=False)
class AnsorStage:
    """A stage with its schedule so far.

    An input has no formula. `parent` is the stage and the loop that this stage is computed at.
    """

    array: Array
    formula: AnsorFormula | None
    axes: list[Iter] = field(default_factory=list)
    loops: list[Iter] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    parent: tuple[AnsorStage, Iter] | None = None
    inlined: bool = False

    @property
    def whole_extents(self) -> tuple[int, ...]:
        return (*self.array.shape, *(self.formula.reduce if self.formula else ()))

    def afresh(self) -> AnsorStage:
        stage = AnsorStage(self.array, None)
        stage.define(self.formula)
        return stage

    def define(self, formula: AnsorFormula | None) -> None:
        self.formula, self.cuts, spatial = formula, [], len(self.array.shape)
        self.axes = [Iter(f"i{at}", at >= spatial) for at in range(len(self.whole_extents))]
        self.loops = list(self.axes)

    def known_extent(self, at: int) -> int | None:
        return dict(zip(self.axes, self.whole_extents, strict=True)).get(self.loops[at])

    def split(self, at: int, lengths: Sequence[int], from_inside: bool) -> None:
        if len(self.loops) + len(lengths) > MAX_LOOPS:
            raise ValueError(f"a stage is split into more than {MAX_LOOPS} loops")
        if not all(type(length) is int and 0 < length < 1 << 40 for length in lengths):
            raise ValueError(f"a loop cannot be split by {lengths}")
        for length in reversed(lengths) if from_inside else lengths:
            whole = self.loops[at]
            parts = Iter(whole.name, whole.reduces), Iter(whole.name, whole.reduces)
            self.cuts.append(Cut(whole, parts, length, from_inside))
            self.loops[at : at + 1], whole.heir = parts, parts[1]
            at += not from_inside

    def fuse(self, places: Sequence[int]) -> None:
        parts = tuple(self.loops[at] for at in places)
        whole = Iter(parts[0].name, parts[0].reduces)
        self.cuts.append(Cut(whole, parts))
        self.loops[places[0] : places[-1] + 1] = [whole]
        for part in parts:
            part.heir = whole

    def extents(self, of_axes: Sequence[int]) -> dict[Iter, int]:
        """The extent of every loop, past or present. Only a thread loop can exceed its `whole`."""
        found = dict(zip(self.axes, of_axes, strict=True))
        for cut in self.cuts:
            if not cut.length:
                found[cut.whole] = prod(found[part] for part in cut.parts)
                continue
            other, given = cut.parts if cut.from_inside else cut.parts[::-1]
            found[given] = cut.length if given.binding else min(cut.length, found[cut.whole])
            found[other] = -(-found[cut.whole] // cut.length)
        return found

    def axes_at(self, values: Mapping[Iter, Number], extents: Mapping[Iter, int]) -> list[Number]:
        """The value of each axis, given the loops' `values`. A loop that is not given is 0."""
        return _axes_at(self.axes, self.cuts, values, extents)

    def cache_read(self, scope: str, readers: Sequence[AnsorStage]) -> AnsorStage:
        cache = replace(self.array, name=f"{self.array.name}.{scope}", scope=scope)
        for reader in readers:
            assert reader.formula
            reads = [
                replace(read, array=cache) if read.array == self.array else read
                for read in reader.formula.reads
            ]
            reader.formula = replace(reader.formula, reads=tuple(reads))
        return AnsorStage(cache, AnsorFormula.copy_of(self.array)).afresh()

    def cache_write(self, scope: str) -> AnsorStage:
        cache = replace(self.array, name=f"{self.array.name}.{scope}", scope=scope)
        writer = AnsorStage(cache, self.formula).afresh()
        self.define(AnsorFormula.copy_of(cache))
        return writer

    def factor(self, at: int, position: int) -> AnsorStage:
        """Factor a reduction: return a stage of partial results, which this stage then combines."""
        assert self.formula
        formula, spatial, chosen = self.formula, len(self.array.shape), self.loops[at]
        axes, cuts, extents = self.axes, self.cuts, self.extents(self.whole_extents)
        kept = [*axes[:position], chosen, *axes[position:spatial]]
        rest = [loop for loop in self.loops if loop.reduces and loop is not chosen]

        def moved(read: Read, new: Sequence[Number]) -> Sequence[Number]:
            values = dict(zip(kept + rest, new, strict=True))
            return read.at(_axes_at(axes, cuts, values, extents))

        reads = tuple(replace(read, at=partial(moved, read)) for read in formula.reads)
        shape = tuple(extents[loop] for loop in kept)
        parts = replace(self.array, name=f"{self.array.name}.rf", shape=shape)
        each = Read(parts, lambda new: [*new[:position], new[-1], *new[position:-1]])
        self.define(AnsorFormula((extents[chosen],), (each,), (), formula.combine))
        reduce = tuple(extents[loop] for loop in rest)
        return AnsorStage(parts, replace(formula, reduce=reduce, reads=reads)).afresh()


def _axes_at(
    axes: Sequence[Iter],
    cuts: Sequence[Cut],
    values: Mapping[Iter, Number],
    extents: Mapping[Iter, int],
) -> list[Number]:
    found = dict(values)
    for cut in reversed(cuts):
        if cut.length:
            outer, inner = cut.parts
            if outer in found or inner in found:
                found[cut.whole] = found.get(outer, 0) * extents[inner] + found.get(inner, 0)
        elif cut.whole in found:
            rest, parts = found[cut.whole], [part for part in cut.parts if extents[part] > 1]
            for part in reversed(parts[1:]):
                rest, found[part] = rest // extents[part], rest % extents[part]
            found |= dict.fromkeys(parts[:1], rest)
    return [found.get(axis, 0) for axis in axes]


def stages_of(tensors: list[Tir]) -> list[AnsorStage]:
    """The stages in Ansor's order: depth first from the outputs, each after those that it reads."""
    func = te.create_prim_func(tensors)
    blocks = {
        block.writes[0].source: block
        for block in find(func.body, s_tir.SBlock)
        if block.writes and not find(block.body, s_tir.SBlock)
    }
    arrays: dict[Tir, Array] = {}
    # If a reduction has several results, the first stands for all of them.
    first = {region.source: key for key, block in blocks.items() for region in block.writes}

    def visit(buffer: Tir) -> Iterator[AnsorStage]:
        if buffer in arrays:
            return
        shape = tuple(map(int, buffer.shape))
        arrays[buffer] = Array(f"{buffer.name}_{len(arrays)}", str(buffer.dtype), shape)
        if (block := blocks.get(buffer)) is None:
            yield AnsorStage(arrays[buffer], None)
            return
        loads = find(block.body, tvm.ir.TensorLoad)
        for load in loads:
            yield from visit(first.get(load.source, load.source))
        sources = {each: arrays[key] for each, key in first.items() if key in arrays}
        yield AnsorStage(arrays[buffer], _formula(block, loads, arrays | sources))

    read = {region.source for block in blocks.values() for region in block.reads}
    outputs = [each for each in func.params if each in blocks and each not in read]
    return [stage for output in outputs for stage in visit(output)]


def _formula(block: Tir, loads: list[Tir], arrays: Mapping[Tir, Array]) -> AnsorFormula:
    store, variables = find(block.body, tirx.BufferStore)[0], [v.var for v in block.iter_vars]
    bindings = {each.var: each.value for each in find(block.body, tirx.Bind)}
    shown, ops, guarded = formula_of(store.value, bindings)

    def at(indices: list[Tir], axes: Sequence[Number]) -> list[Number]:
        values = Zeros(zip(variables, axes, strict=True))
        return [evaluate(index, values, {}) for index in indices]

    reads = tuple(
        Read(
            arrays[load.source], partial(at, list(load.indices)), not any(map(load.same_as, shown))
        )
        for load in loads
        if arrays[load.source] != arrays[store.buffer]
    )
    reduce = tuple(int(v.dom.extent) for v in block.iter_vars[len(store.buffer.shape) :])
    folds = int(block.init is not None)
    return AnsorFormula(reduce, reads, tuple(ops[folds:]), tuple(ops[:folds]), guarded)
