"""TVM's primitives on loops, as arithmetic on indices, and the tree that they leave."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod

import numpy as np

from nltsp.cost.tir_reader import fused_parts
from nltsp.ir.index import Factor, Index, IndexCall, Number
from nltsp.ir.nest import LoopKind
from nltsp.records.logs.traces.blocks import BlockFormula, BlockRegion, require
from nltsp.schedule.tree import Loop, Tree


@dataclass(eq=False)
class DirectLoop:
    """A loop, past or present. `key` stands for it in indices, because names repeat.

    A fused loop has `parts`, which stay in the indices and have it as their `whole`. If it is split
    again it has `pieces`. `cuts` are the numbers by which TVM's indices divide the loop.
    """

    key: str
    name: str
    extent: int
    kind: LoopKind = LoopKind.SERIAL
    binding: str = ""
    unroll: int | None = None
    parts: Sequence[DirectLoop] = ()
    whole: DirectLoop | None = None
    pieces: Sequence[DirectLoop] = ()
    cuts: set[int] = field(default_factory=set)

    @property
    def index(self) -> Index:
        return Index.of(self.key) if self.extent > 1 else Index()

    def movers(self) -> Sequence[DirectLoop]:
        """The present loops on which this one's value depends."""
        return (self.whole.pieces or [self.whole]) if self.whole else [self]


@dataclass(eq=False)
class DirectBlock:
    """A block with the loops around it, and the value of each of its axes."""

    formula: BlockFormula
    path: list[DirectLoop]
    axes: dict[str, Index]
    guarded: bool = False


class DirectProgram:
    """A function's blocks in program order, while a trace is applied to them."""

    def __init__(self, formulas: Iterable[BlockFormula]) -> None:
        self._loops: dict[str, DirectLoop] = {}
        # The values of the past loops that indices still need, in terms of later loops.
        self._past: list[tuple[str, Index]] = []
        self._pieces_of_fused: set[DirectLoop] = set()
        self.blocks = []
        for formula in formulas:
            path = [*map(self._new, formula.loop_names, formula.axes.values())]
            axes = {axis: loop.index for axis, loop in zip(formula.axes, path, strict=True)}
            self.blocks.append(DirectBlock(formula, path, axes))

    def named(self, name: str) -> DirectBlock:
        (block,) = (each for each in self.blocks if each.formula.name == name)
        return block

    def split(self, loop: DirectLoop, factors: Sequence[int | None]) -> list[DirectLoop]:
        """Split a loop. One factor may be None, and is then as large as it needs to be."""
        rest = -(-loop.extent // prod(filter(None, factors)))
        extents = [rest if factor is None else factor for factor in factors]
        are_sizes = all(type(extent) is int and 0 < extent < 1 << 31 for extent in extents)
        require(are_sizes and prod(extents) >= loop.extent, "factors cover their loop")
        pieces = [self._new(f"{loop.name}_{at}", extent) for at, extent in enumerate(extents)]
        steps = _steps(pieces)
        require(max(steps.values(), default=0) < loop.extent, "first steps stay inside a loop")
        value = sum((piece.index * step for piece, step in steps.items()), Index())
        for block in self._replace([loop], pieces):
            block.guarded |= prod(extents) > loop.extent
            if not loop.parts:
                block.axes = {a: at.substitute({loop.key: value}) for a, at in block.axes.items()}
        if loop.parts:
            loop.pieces = pieces
            self._pieces_of_fused.update(pieces)
            self._past.append((loop.key, value))
        return pieces

    def fuse(self, parts: Sequence[DirectLoop]) -> DirectLoop:
        name = "_".join(part.name for part in parts) + "_fused"
        require(not any(part.parts for part in parts), "no loop is fused twice")
        whole, steps = self._new(name, prod(part.extent for part in parts)), _steps(parts)
        whole.parts, whole.cuts = parts, {*steps.values()}
        indices = [at for block in self._replace(parts, [whole]) for at in block.axes.values()]
        for outer, inner in pairwise(steps):
            # TVM may put two pieces of one axis together again, and then shows no cut between them.
            apart = any((outer.key in at.names) != (inner.key in at.names) for at in indices)
            require(apart, "fused loops belong to different axes")
        for part, step in steps.items():
            part.whole = whole
            self._past.append((part.key, whole.index // step % part.extent))
        return whole

    def reorder(self, loops: Sequence[DirectLoop]) -> None:
        for block in self._inside(loops):
            for at, loop in zip(sorted(map(block.path.index, loops)), loops, strict=True):
                block.path[at] = loop

    def move(self, block: DirectBlock, loop: DirectLoop, to_reader: bool) -> None:
        """Compute a block at a loop of the one block that reads it, or else that it reads."""
        self.blocks.remove(block)
        ((host, own, region),) = [
            (other, *pair) for other in self.blocks for pair in _links(block, other, to_reader)
        ]
        outer = host.path[: host.path.index(loop) + 1]
        was_alone = all(other.path[:1] != block.path[:1] for other in self.blocks)
        require(was_alone and not block.guarded, "a block that is moved has loops of its own")
        fixed = {*outer}
        if to_reader and (scope := own.buffer.scope()) not in ("global", "local"):
            require(scope == "shared", "memory is global, shared or local")
            fixed = {each for each in outer if not each.binding.startswith(("thread", "vthread"))}
        assert own.indices is not None and region.indices is not None
        wanted = {
            str(axis): self._affine(index.substitute(host.axes))
            for axis, index in zip(own.indices, region.indices, strict=True)
        }
        extents = block.formula.axes
        shape = [*map(int, own.buffer.shape)]
        require([*map(extents.get, wanted)] == shape, "each index of a moved block is an axis")
        block.path = [*outer]
        for at, (axis, extent) in enumerate(extents.items()):
            start = Index()
            if axis in wanted:
                start, extent, overruns = self._span(wanted[axis], fixed, extent)
                block.guarded |= overruns
            block.path.append(self._new(f"ax{at}", extent))
            block.axes[axis] = start + block.path[-1].index
        beside = host.path[: len(outer) + to_reader]
        places = [at for at, each in enumerate(self.blocks) if each.path[: len(beside)] == beside]
        require(len(host.path) > len(outer) or not to_reader, "a reader has loops of its own")
        self.blocks.insert(places[0] if to_reader else places[-1] + 1, block)

    def tree(self) -> Tree:
        loops: list[Loop] = []
        slots: dict[DirectLoop, range] = {}
        steps: list[tuple[str, int]] = []
        for block in self.blocks:
            unroll = 0
            for each in block.path:
                unroll = unroll if each.unroll is None else each.unroll
                if each.extent == 1:
                    continue  # The limit passes to the first real loop.
                if each not in slots:
                    parts = fused_parts(each.extent, each.cuts)
                    slots[each] = range(len(loops), len(loops) + len(parts))
                    loops += [Loop(each.name, n, each.kind, each.binding, unroll) for n, _ in parts]
                    steps += [(each.key, step) for _, step in parts]
                unroll = 0
        values, statements = self._probes(steps), []
        origin = np.zeros(len(steps) + 1, np.int64)
        for block in self.blocks:
            statement, accesses = block.formula.statement, []
            path = [slot for each in block.path for slot in slots.get(each, ())]
            axes: dict[Factor, Number] = {a: at.evaluate(values) for a, at in block.axes.items()}
            for access, address in zip(statement.accesses, block.formula.addresses, strict=True):
                found = origin + address.evaluate(axes)
                accesses.append(replace(access, strides=(*(found[path] - found[-1]).tolist(),)))
            guarded = statement.guarded or block.guarded
            statements.append(
                replace(statement, path=(*path,), accesses=(*accesses,), guarded=guarded)
            )
        return Tree(tuple(loops), tuple(statements))

    def _probes(self, steps: Sequence[tuple[str, int]]) -> dict[Factor, Number]:
        """Each loop's value after each of the steps alone, and last at the origin."""
        values: dict[Factor, Number] = {key: np.zeros(len(steps) + 1, np.int64) for key, _ in steps}
        for column, (key, step) in enumerate(steps):
            values[key][column] = step
        for key, value in reversed(self._past):
            values[key] = value.evaluate(values)
        return values

    def _new(self, name: str, extent: int) -> DirectLoop:
        key = f"loop{len(self._loops)}"
        self._loops[key] = DirectLoop(key, name, extent)
        return self._loops[key]

    def _inside(self, loops: Sequence[DirectLoop]) -> list[DirectBlock]:
        """The blocks inside these loops, which must be the same for each of them."""
        distinct = {*loops}
        blocks = [block for block in self.blocks if not distinct.isdisjoint(block.path)]
        is_chain = blocks and all(distinct.issubset(block.path) for block in blocks)
        require(is_chain and len(distinct) == len(loops), "loops are around the same blocks")
        return blocks

    def _replace(self, old: Sequence[DirectLoop], new: Sequence[DirectLoop]) -> list[DirectBlock]:
        """Put new loops in the place of adjacent ones, and return the blocks inside them."""
        are_plain = all(each.kind is LoopKind.SERIAL and each.unroll is None for each in old)
        require(are_plain and self._pieces_of_fused.isdisjoint(old), "the loops are plain")
        for block in (blocks := self._inside(old)):
            at = block.path.index(old[0])
            require(block.path[at : at + len(old)] == old, "the loops are adjacent")
            block.path[at : at + len(old)] = new
        return blocks

    def _affine(self, index: Index) -> Index:
        """An index without its divisions, each of which must undo a split."""
        undone: dict[Factor, Index] = {}
        for call in (f for factors, _ in index.terms for f in factors if isinstance(f, IndexCall)):
            quotient, rest = call.left.divided(call.right)
            require(self._loops[str(rest)].extent == int(call.right), "divisions undo splits")
            undone[call] = quotient if call.op == "//" else rest
        return index.with_factors(undone) if undone else index

    def _span(self, index: Index, fixed: set[DirectLoop], size: int) -> tuple[Index, int, bool]:
        """The start and length of the range that an index covers with the `fixed` loops at rest.

        The last result says whether the range can end past `size`.
        """
        start, length, last = Index.of(index.offset), 1, index.offset
        for factors, weight in index.terms[: len(index.terms) - bool(index.offset)]:
            (loop,) = (self._loops[str(factor)] for factor in factors)
            (is_fixed,) = {each in fixed for each in loop.movers() if each.extent > 1}
            require(weight > 0 and index.offset >= 0, "indices only grow")
            reach = _reach(loop)
            last += weight * reach
            if is_fixed:
                start += loop.index * weight
                _note_cuts(loop)
            else:
                require(reach < loop.extent, "a region has no tail")
                length += weight * reach
        require(last < size or length < size, "a region lies inside its buffer")
        return start, length, last >= size


def _steps(loops: Sequence[DirectLoop]) -> dict[DirectLoop, int]:
    """How far each of some nested loops steps through their product. Unit loops are left out."""
    extents = [loop.extent for loop in loops]
    return {loop: prod(extents[at + 1 :]) for at, loop in enumerate(loops) if loop.extent > 1}


def _reach(loop: DirectLoop) -> int:
    """A loop's greatest value. The first part of a fused loop takes the tail of its split."""
    whole = loop.whole
    if whole and (total := prod(piece.extent for piece in whole.pieces)) > whole.extent:
        require(whole.parts[0].extent > 1, "the loop that takes a tail is no unit loop")
        if loop is whole.parts[0]:
            return (total - 1) // _steps(whole.parts)[loop]
    return loop.extent - 1


def _note_cuts(loop: DirectLoop) -> None:
    """TVM simplifies where a region starts, so `(32 * a + b) // 16` becomes `2 * a + b // 16`."""
    if loop.whole and loop.whole.pieces:
        for piece, step in _steps(loop.whole.pieces).items():
            piece.cuts |= {cut // step for cut in loop.whole.cuts if cut % step == 0}


def _links(
    block: DirectBlock, other: DirectBlock, to_reader: bool
) -> list[tuple[BlockRegion, BlockRegion]]:
    """The regions of `block` and of `other` by which one of them reads what the other writes."""
    writer, reader = (block, other) if to_reader else (other, block)
    write = writer.formula.write
    reads = [read for read in reader.formula.reads if read.buffer.same_as(write.buffer)]
    return [(write, read) if to_reader else (read, write) for read in reads]
