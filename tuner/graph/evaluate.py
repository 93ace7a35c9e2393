"""Compute stages in numpy, as they are written. It folds constants, and is a layer's reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from measure.checks.compare import Expected
from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.expression import Apply, Const, IndexValue, Load, Select, Value, fold, names
from nltsp.ir.index import Factor, Index, Number
from nltsp.ir.operators import COMBINERS, OPERATIONS
from nltsp.runtime.arrays import Array
from nltsp.schedule.patterns import factors

_CHUNK_ELEMENTS = 1 << 23


def evaluate(stage: Stage, arrays: Mapping[str, Array], wide: bool = False) -> Array:
    """A dense stage's result. The arrays are dense too. With `wide`, every float is a float64."""
    ranges = {axis.name: range(axis.extent) for axis in stage.axes + stage.reduce}
    result = np.empty([axis.extent for axis in stage.axes], _dtype(stage.buffer.dtype, wide))
    largest = max(map(names, factors(stage) or [stage.value]), key=lambda u: _points(u, ranges))
    along = [at for at, axis in enumerate(stage.axes) if axis.name in largest]
    with np.errstate(all="ignore"):
        if not along:
            result[...] = _Grid(ranges, arrays, wide).reduced(stage)
            return result
        axis = stage.axes[at := max(along, key=lambda at: stage.axes[at].extent)]
        step = max(_CHUNK_ELEMENTS * axis.extent // _points(largest, ranges), 1)
        for start in range(0, axis.extent, step):
            grid = _Grid(
                ranges | {axis.name: ranges[axis.name][start : start + step]}, arrays, wide
            )
            result[(*[slice(None)] * at, slice(start, start + step))] = grid.reduced(stage)
    return result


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

    def reduced(self, stage: Stage) -> Array:
        every, kept = range(len(self._shape)), len(stage.axes)
        if (operands := factors(stage)) and names(stage.value) >= {a.name for a in stage.reduce}:
            arrays = [self.value(operand) for operand in operands]
            labels = [[at for at in every if array.shape[at] > 1] for array in arrays]
            left = [at for at in range(kept) if at in labels[0] + labels[1]]
            (a, b), (i, j) = map(np.squeeze, arrays), labels
            total = np.einsum(a, i, b, j, left, optimize=True)
            return np.reshape(total, [self._shape[at] if at in left else 1 for at in range(kept)])
        whole = np.broadcast_to(self.value(stage.value), self._shape)
        combine = COMBINERS[stage.combine].numpy
        return np.asarray(combine.reduce(whole, tuple(every[kept:]))) if stage.reduce else whole

    def value(self, value: Value) -> Array:
        return fold(value, self._node)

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
        typed = np.asarray(found).astype(_dtype(value.dtype, self._wide), copy=False)
        return typed.reshape(typed.shape or [1] * len(self._shape))

    def _index(self, index: Index) -> Array:
        return np.asarray(index.evaluate(self._at))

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
            arrays[stage.name] = evaluate(stage, arrays, self.wide)
        whole = [np.atleast_1d(arrays[buffer.name]) for buffer in self.algorithm.outputs]
        matrices = [array.reshape(-1, array.shape[-1]) for array in whole]
        return [Expected(each if rows is None else each[rows], rows) for each in matrices]
