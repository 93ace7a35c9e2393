"""The loop tree of stages that Ansor has scheduled, with the bounds that TVM would infer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod

import numpy as np

from nltsp.ir.index import Number
from nltsp.records.logs.ansor_stages import AnsorFormula, AnsorStage, Array, Iter, Read
from nltsp.schedule.batch import Ints
from nltsp.schedule.tree import SCOPES, Access, Arithmetic, Loop, Statement, Tree


def tree_of(stages: Sequence[AnsorStage]) -> Tree:
    return _Layout(stages).tree()


class _Layout:
    def __init__(self, stages: Sequence[AnsorStage]) -> None:
        self._formulas = _with_inlined(stages)
        self._extents: dict[Iter, int] = {}
        # For a stage that is computed at a loop: the loops that choose its region, and for each
        # read of it, how far the region starts before that read's first element.
        self._fixed: dict[AnsorStage, set[Iter]] = {}
        self._readers: dict[AnsorStage, list[tuple[AnsorStage, Read, Sequence[int]]]] = {}
        for stage in reversed(self._formulas):
            region = self._region(stage) if stage.parent else stage.array.shape
            self._extents |= stage.extents((*region, *self._formulas[stage].reduce))
        self._parts = {loop: [extent] for loop, extent in self._extents.items()}
        for stage in self._formulas:
            self._keep_fused_parts(stage)

    def tree(self) -> Tree:
        loops: list[Loop] = []
        slots: dict[Iter, range] = {}
        statements = []
        for stage in self._in_order([s for s in self._formulas if not s.parent]):
            path, unroll = _path(stage), 0
            for each in path:
                unroll = each.unroll or unroll
                if each not in slots:
                    slots[each] = range(len(loops), len(loops) + len(self._parts[each]))
                    loops += [
                        Loop(each.name, extent, each.kind, each.binding, unroll)
                        for extent in self._parts[each]
                    ]
                unroll *= self._extents[each] == 1  # The limit passes to the first real loop.
            statements.append(self._statement(stage, tuple(s for f in path for s in slots[f])))
        return Tree.of(loops, statements)

    def _in_order(self, stages: list[AnsorStage]) -> Iterator[AnsorStage]:
        for stage in stages:
            inside = [each for each in self._formulas if each.parent and each.parent[0] is stage]
            yield from self._in_order(sorted(inside, key=lambda each: len(_outer(each))))
            yield stage

    def _keep_fused_parts(self, stage: AnsorStage) -> None:
        """Merge adjacent pieces of one axis that are fused into one loop again, as TVM does."""
        for cut in (cut for cut in stage.cuts if not cut.length):
            parts, spanned = list[int](), None
            for part in (part for part in reversed(cut.parts) if self._extents[part] > 1):
                step = stage.axes_at({part: 1}, self._extents)
                *outer, inner = self._parts[part]
                parts[:0] = [*outer, inner * parts.pop(0) if step == spanned else inner]
                spanned = [each * self._extents[part] for each in step]
            self._parts[cut.whole] = parts or [1]

    def _region(self, stage: AnsorStage) -> list[int]:
        """The extents of the region that a stage computes at its parent's loop.

        Each free loop is run to its end alone, and the distances that the reads move are added.
        """
        in_shared = stage.array.scope == "shared"
        self._fixed[stage] = fixed = {
            loop
            for loop in _outer(stage)
            if not (in_shared and loop.binding and not loop.binding.startswith("block"))
        }
        self._readers[stage], starts, ends = [], [], []
        for reader, formula in self._formulas.items():
            for read in (read for read in formula.reads if read.array == stage.array):
                free = [f for f in _path(reader) if f not in fixed and self._extents[f] > 1]
                probes = _probes([(loop, self._extents[loop] - 1) for loop in free])
                found = _table(read.at(self._axes(reader, probes)), len(free))
                moves = found[:, 1:] - found[:, :1]
                before = np.minimum(moves, 0).sum(axis=1)
                self._readers[stage].append((reader, read, before.tolist()))
                starts.append(found[:, 0] + before)
                ends.append(found[:, 0] + np.maximum(moves, 0).sum(axis=1))
        spans = np.max(ends, axis=0) - np.min(starts, axis=0) + 1
        return list(map(int, np.minimum(spans, stage.array.shape)))

    def _axes(self, stage: AnsorStage, values: Mapping[Iter, Number]) -> list[Number]:
        axes = stage.axes_at(values, self._extents)
        if stage.parent:
            outer = {loop: value for loop, value in values.items() if loop in self._fixed[stage]}
            starts = [
                [
                    at + step
                    for at, step in zip(read.at(self._axes(reader, outer)), before, strict=True)
                ]
                for reader, read, before in self._readers[stage]
            ]
            for dimension, each in enumerate(zip(*starts, strict=True)):
                axes[dimension] = axes[dimension] + reduce(np.minimum, each)
        return axes

    def _statement(self, stage: AnsorStage, path: tuple[int, ...]) -> Statement:
        formula, spatial = self._formulas[stage], len(stage.array.shape)
        steps = [
            (loop, prod(self._parts[loop][at + 1 :]))
            for loop in _path(stage)
            for at in range(len(self._parts[loop]))
        ]
        axes = self._axes(stage, _probes(steps))

        def access(array: Array, indices: Sequence[Number], count: int = 1) -> Access:
            pitches = [prod(array.shape[at + 1 :]) for at in range(len(array.shape))]
            address = np.array(pitches, np.int64) @ _table(indices, len(steps))
            strides = tuple((address[1:] - address[0]).tolist())
            scope = array.scope if array.scope in SCOPES else "local"
            return Access(array.name, array.dtype, scope, prod(array.shape), strides, count)

        reads: dict[Array, list[Read]] = {}
        for read in (read for read in formula.reads if not read.hidden):
            reads.setdefault(read.array, []).append(read)
        # A reduction reads its result as well as writing it.
        accesses = [access(stage.array, axes[:spatial])] * (2 if formula.combine else 1)
        accesses += [access(array, each[0].at(axes), len(each)) for array, each in reads.items()]
        has_tail = any(
            self._extents[cut.whole] < prod(self._extents[part] for part in cut.parts)
            for cut in stage.cuts
        )
        arithmetic = Arithmetic.of(formula.ops + formula.combine)
        return Statement(path, tuple(accesses), arithmetic, formula.guarded or has_tail)


def _with_inlined(stages: Sequence[AnsorStage]) -> dict[AnsorStage, AnsorFormula]:
    """The formula of each stage that has loops of its own."""

    def through(outer: Read, inner: Read, axes: Sequence[Number]) -> Sequence[Number]:
        return inner.at(outer.at(axes))

    inlined: dict[Array, AnsorFormula] = {}
    found = {}
    for stage in stages:
        if (formula := stage.formula) is None:
            continue
        reads, ops, guarded = [], formula.ops, formula.guarded
        for read in formula.reads:
            if (source := inlined.get(read.array)) is None:
                reads.append(read)
                continue
            reads += [
                Read(each.array, partial(through, read, each), read.hidden or each.hidden)
                for each in source.reads
            ]
            if not read.hidden:
                ops, guarded = ops + source.ops, guarded or source.guarded
        formula = replace(formula, reads=tuple(reads), ops=ops, guarded=guarded)
        if stage.inlined:
            inlined[stage.array] = formula
        else:
            found[stage] = formula
    return found


def _outer(stage: AnsorStage) -> list[Iter]:
    if not stage.parent:
        return []
    parent, loop = stage.parent
    while loop.heir:
        loop = loop.heir
    return [*_outer(parent), *parent.loops[: parent.loops.index(loop) + 1]]


def _path(stage: AnsorStage) -> list[Iter]:
    return [*_outer(stage), *stage.loops]


def _probes(steps: Sequence[tuple[Iter, int]]) -> dict[Iter, Number]:
    """Each loop's value at the origin, and then after each of the steps alone."""
    values = {loop: np.zeros(len(steps) + 1, np.int64) for loop, _ in steps}
    for column, (loop, step) in enumerate(steps, 1):
        values[loop][column] = step
    return {**values}


def _table(indices: Sequence[Number], steps: int) -> Ints:
    table = np.zeros((len(indices), steps + 1), np.int64)
    for row, index in zip(table, indices, strict=True):
        row[:] = index
    return table
