"""Compute stages in numpy, as they are written. It folds constants, and is a layer's reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from measure.checks.compare import Expected
from nltsp.ir.algorithm import Algorithm, Reducer, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.expression import (
    Apply,
    Const,
    Gather,
    IndexValue,
    Load,
    Select,
    Several,
    Value,
    apart,
    fold,
    names,
    together,
)
from nltsp.ir.index import Factor, Index, Number
from nltsp.ir.operators import COMBINERS, OPERATIONS
from nltsp.runtime.arrays import Array
from nltsp.schedule.patterns import factors

_CHUNK_ELEMENTS = 1 << 23


def evaluate(stage: Stage, arrays: Mapping[str, Array], wide: bool = False) -> Array:
    """The first of the stage's `results`, which is usually its only one."""
    return results(stage, arrays, wide)[stage.name]


def results(stage: Stage, arrays: Mapping[str, Array], wide: bool = False) -> dict[str, Array]:
    """What a dense stage writes, by name. The arrays are dense too.

    With `wide`, every float is a float64.
    """
    ranges = {axis.name: range(axis.extent) for axis in stage.axes + stage.reduce}
    shape = [axis.extent for axis in stage.axes]
    found = {w.buffer.name: np.empty(shape, _dtype(w.dtype, wide)) for w in stage.writes}
    with np.errstate(all="ignore"):
        for chunk in _chunks(stage, ranges):
            place = tuple(slice(chunk[a.name].start, chunk[a.name].stop) for a in stage.axes)
            parts = _Grid(chunk, arrays, wide).reduced(stage)
            for whole, part in zip(found.values(), parts, strict=True):
                whole[place] = part
    return found


def _chunks(stage: Stage, ranges: dict[str, range]) -> list[dict[str, range]]:
    """The ranges, cut along one of the stage's axes so that no array is very large."""
    largest = max(map(names, factors(stage) or [stage.value]), key=lambda u: _points(u, ranges))
    if not (along := [axis for axis in stage.axes if axis.name in largest]):
        return [ranges]
    axis = max(along, key=lambda axis: axis.extent)
    step = max(_CHUNK_ELEMENTS * axis.extent // _points(largest, ranges), 1)
    starts = range(0, axis.extent, step)
    return [ranges | {axis.name: ranges[axis.name][at : at + step]} for at in starts]


def _points(used: frozenset[str], ranges: Mapping[str, range]) -> int:
    return prod(len(ranges[name]) for name in used)


def _dtype(dtype: DType, wide: bool) -> np.dtype[np.generic]:
    return (DType.FLOAT64 if wide and dtype.is_float else dtype).numpy


class _Grid:
    """Every array here has a dimension for each axis, of extent 1 if it does not vary along it."""

    def __init__(
        self, ranges: Mapping[str, range], arrays: Mapping[str, Array], wide: bool
    ) -> None:
        self._ranges, self._arrays, self._wide = ranges, arrays, wide
        self._shape = tuple(map(len, ranges.values()))
        self._at: dict[Factor, Number] = dict(zip(ranges, np.ix_(*ranges.values()), strict=True))

    def reduced(self, stage: Stage) -> list[Array]:
        every, kept = range(len(self._shape)), len(stage.axes)
        covers = names(stage.value) >= {axis.name for axis in stage.reduce} and not stage.guards
        if (operands := factors(stage)) and covers:
            arrays = [self.values(operand)[0] for operand in operands]
            labels = [[at for at in every if array.shape[at] > 1] for array in arrays]
            left = [at for at in range(kept) if at in labels[0] + labels[1]]
            (a, b), (i, j) = map(np.squeeze, arrays), labels
            total = np.einsum(a, i, b, j, left, optimize=True)
            return [np.reshape(total, [self._shape[at] if at in left else 1 for at in range(kept)])]
        value = stage.value
        if stage.guards and stage.reduce:
            pairs = zip(apart(value), stage.reducer.start, strict=True)
            value = together([Select(stage.guards, *pair) for pair in pairs])
        points = [np.broadcast_to(each, self._shape) for each in self.values(value)]
        if isinstance(stage.combine, Reducer):
            return self._merged(stage.combine, [x.reshape(*x.shape[:kept], -1) for x in points])
        combine, over = COMBINERS[stage.combine].numpy, tuple(every[kept:])
        return [np.asarray(combine.reduce(each, over)) for each in points] if over else points

    def _merged(self, reducer: Reducer, states: list[Array]) -> list[Array]:
        """Merge the states along their last dimension in pairs, until one is left."""

        def computed(formula: Value, *given: Array) -> list[Array]:
            known = dict[Value, Array](zip(reducer.old + reducer.new, given, strict=False))
            found = _Grid({}, {}, self._wide).values(formula, known)
            return [np.broadcast_to(each, given[0].shape) for each in found]

        while half := states[0].shape[-1] // 2:
            old, new, odd = zip(*(np.split(x, [half, 2 * half], -1) for x in states), strict=True)
            merged = computed(reducer.step, *old, *new)
            states = [np.concatenate(pair, -1) for pair in zip(merged, odd, strict=True)]
        return [each[..., 0] for each in computed(reducer.result, *states)]

    def values(self, value: Value, known: Mapping[Value, Array] | None = None) -> list[Array]:
        """An array for each of the values that are `together`."""

        def compute(node: Value, operands: list[list[Array]]) -> list[Array]:
            arrays = [array for (array,) in operands]
            if isinstance(node, Several):
                return arrays
            return [known[node] if known and node in known else self._node(node, arrays)]

        return fold(value, compute)

    def _node(self, value: Value, operands: list[Array]) -> Array:
        match value:
            case Const():
                found = np.asarray(value.number).astype(value.dtype.numpy)
            case Load():
                found = self._load(value)
            case IndexValue():
                found = self._index(value.index)
            case Select():
                found, otherwise = operands
                for guard in value.guards:
                    found = np.where(self._index(guard) >= 0, found, otherwise)
            case Apply():
                found = OPERATIONS[value.op].numpy(*operands)
            case Gather():
                found = self._gather(value, operands[0].astype(np.int64))
        typed = np.asarray(found).astype(_dtype(value.dtype, self._wide), copy=False)
        return typed.reshape(typed.shape or [1] * len(self._shape))

    def _index(self, index: Index) -> Array:
        return np.asarray(index.evaluate(self._at))

    def _gather(self, gather: Gather, rows: Array) -> Array:
        count, place = int(gather.rows), gather.place
        rows = np.where(rows < 0, rows + count, rows).clip(0, count - 1)
        address = self._index(place.address) + rows * int(gather.row_size)
        return np.asarray(self._arrays[place.buffer.name].take(address, mode="clip"))

    def _load(self, load: Load) -> Array:
        flat, address = self._arrays[load.buffer.name].reshape(-1), load.address
        if address.is_affine:
            steps = [address.step(n) for n in self._ranges]
            start = int(address.substitute({n: each.start for n, each in self._ranges.items()}))
            spans = [step * (size - 1) for step, size in zip(steps, self._shape, strict=True)]
            low, high = (start + sum(end(span, 0) for span in spans) for end in (min, max))
            if low >= 0 and high < flat.size:
                shape = [size if s else 1 for s, size in zip(steps, self._shape, strict=True)]
                return as_strided(flat[start:], shape, [step * flat.itemsize for step in steps])
        # What lies outside is under a guard.
        return np.asarray(flat.take(self._index(address), mode="clip"))


@dataclass(frozen=True)
class AlgorithmReference:
    algorithm: Algorithm
    axis: int = -1
    wide: bool = True

    def __call__(self, inputs: Sequence[Array], rows: Array | None = None) -> list[Expected]:
        arrays = {b.name: array for b, array in zip(self.algorithm.inputs, inputs, strict=True)}
        for stage in self.algorithm.stages:
            arrays |= results(stage, arrays, self.wide)
        whole = [np.atleast_1d(arrays[buffer.name]) for buffer in self.algorithm.outputs]
        matrices = [array.reshape(-1, array.shape[-1]) for array in whole]
        return [Expected(each if rows is None else each[rows], rows) for each in matrices]
