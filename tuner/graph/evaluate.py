"""Compute stages in numpy, as they are written. It folds constants, and is a layer's reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from measure.checks.compare import Expected
from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.expression import Apply, Const, IndexValue, Load, Select, Value, names
from nltsp.ir.index import Factor, Index, Number
from nltsp.runtime.arrays import Array
from nltsp.schedule.patterns import factors

_CHUNK_ELEMENTS = 1 << 23


def _special(name: str, x: Array) -> Array:
    from scipy import special  # Few workers need it, and it is slow to import.

    return np.asarray(getattr(special, name)(x))


def _divide(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b)


# Any other operation is numpy's function of the same name.
_OPERATIONS: dict[str, Callable[..., Array]] = {
    "cast": lambda x: x,
    "div": _divide,
    "erf": partial(_special, "erf"),
    "erfc": partial(_special, "erfc"),
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, _special("gammaln", x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}
_NUMPY_NAMES = {
    "sub": "subtract",
    "mul": "multiply",
    "mod": "fmod",
    "floordiv": "floor_divide",
    "floormod": "mod",
    "min": "minimum",
    "max": "maximum",
    "select": "where",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "pow": "power",
    "nearbyint": "rint",
    "round": "rint",
    "lshift": "left_shift",
    "rshift": "right_shift",
    **{name: f"logical_{name}" for name in ("and", "or", "not")},
    **{f"bitwise{name}": f"bitwise_{name}" for name in ("and", "or", "xor")},
}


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
        combine = getattr(np, _NUMPY_NAMES.get(stage.combine, stage.combine))
        return np.asarray(combine.reduce(whole, tuple(every[kept:]))) if stage.reduce else whole

    def value(self, value: Value) -> Array:
        match value:
            case Const():
                found = np.asarray(value.number).astype(value.dtype.numpy)
            case Load():
                found = self._load(value)
            case IndexValue():
                found = self._index(value.index)
            case Select():
                found = self.value(value.then)
                for guard in value.guards:
                    found = np.where(self._index(guard) >= 0, found, self.value(value.otherwise))
            case Apply():
                name = _NUMPY_NAMES.get(value.op, value.op)
                found = (_OPERATIONS.get(name) or getattr(np, name))(*map(self.value, value.args))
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
