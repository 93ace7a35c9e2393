"""Compare an output with its right values, element by element.

An element's error is its difference over its own magnitude, or over the output's typical one if
that is larger, since a small element may be what is left of a sum of ordinary ones.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from measure.checks.inputs import is_float
from nltsp.runtime.arrays import Array

POISON_BYTE = 0xA5  # of integers that a kernel has yet to write
_CHUNK, _SAMPLE = 1 << 16, 1 << 14
# Values that lie this factor above all the others are a mask, and say nothing of the others' size.
_GAP = 64
_NUDGES, _OF_A_MOVE = 16, 4
# For each float type: where it underflows, and where it overflows.
_RANGES = {
    "float64": (2.3e-308, 1.79e308),
    "float32": (1.2e-38, 3.4e38),
    "bfloat16": (1.2e-38, 3.38e38),
    "float16": (6e-8, 65504.0),
}


@dataclass(frozen=True)
class Expected:
    """The right values of one output, seen as rows along `axis`: all, or those in `rows`.

    `slack` has, for each value, a difference that does not count as an error. `least` is a lower
    bound on the typical magnitude.
    """

    values: Array
    rows: Array | None = None
    axis: int = -1
    slack: Array | None = None
    least: float = 0.0

    @cached_property
    def typical(self) -> float:
        return max(typical_magnitude(self.values), self.least)

    def allowing(self, moved: Array) -> Expected:
        """A copy with slack for the distance to `moved`, values that rounding alone could give."""
        moved, values = moved.reshape(self.values.shape), self.values
        with np.errstate(all="ignore"):
            same = (moved == values) | ((moved != moved) & (values != values))
            far = _OF_A_MOVE * np.abs(_wide(moved) - _wide(values)) if is_float(values) else np.inf
            slack = np.where(same, 0, np.nan_to_num(far, nan=np.inf, posinf=np.inf))
        return replace(self, slack=slack if self.slack is None else np.maximum(slack, self.slack))


def typical_magnitude(values: Array) -> float:
    """About the largest ordinary magnitude, ignoring a mask's -1e9 and the end of a long tail."""
    flat = values.reshape(-1)
    if flat.size > _SAMPLE:
        sample = flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLE)]
        flat = sample if np.count_nonzero(sample) > _SAMPLE // 64 else flat[flat != 0]
    sizes = np.abs(_wide(flat))
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    if not sizes.size:
        return 0.0
    gaps = np.flatnonzero(sizes[1:] / _GAP > np.maximum(sizes[:-1], 1))
    ordinary = sizes[: gaps[0] + 1] if gaps.size else sizes
    usual = min(3 * float(ordinary[len(ordinary) * 9 // 10]), float(ordinary[-1]))
    return max(usual, min(float(sizes[-1]), 1) / _GAP)


def max_error(output: Array, expected: Expected, dtype: str = "") -> float:
    """The greatest error of any element. `dtype` is the output's, if it has been widened since.

    It is infinite if an integer differs, or if a NaN or an infinity is on one side only.
    """
    if expected.rows is not None and _has_poison(output) and not _has_poison(expected.values):
        return np.inf
    got = rows_of(output, expected.rows, expected.axis).reshape(-1)
    want, worst = expected.values.reshape(-1), 0.0
    slack = None if expected.slack is None else expected.slack.reshape(-1)
    for start in range(0, got.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        allowed = 0.0 if slack is None else slack[part]
        if is_float(output):
            limits = _RANGES.get(dtype) or _RANGES[output.dtype.name]
            errors = _errors(_wide(got[part]), _wide(want[part]), allowed, expected.typical, limits)
            worst = max(worst, float(errors.max()))
        elif ((got[part] != want[part]) & (allowed == 0)).any():
            return np.inf
    return worst


def rows_of(output: Array, rows: Array | None, axis: int) -> Array:
    """The output as rows along `axis`: all, or those of these numbers."""
    matrix = np.atleast_2d(np.moveaxis(np.atleast_1d(output), axis, -1))
    return matrix if rows is None else matrix[np.unravel_index(rows, matrix.shape[:-1])]


def _errors(
    ours: Array, right: Array, slack: Array | float, typical: float, limits: tuple[float, float]
) -> Array:
    tiny, largest = limits
    with np.errstate(all="ignore"):
        errors = (np.abs(ours - right) - (slack + tiny)) / np.maximum(np.abs(right), typical + tiny)
        if not (odd := ~np.isfinite(errors)).any():
            return np.asarray(errors)
        a, b = ours[odd], right[odd]
        free = np.broadcast_to(np.isinf(slack), odd.shape)[odd]
        same = (a == b) | (np.isnan(a) & np.isnan(b)) | free
        # A result at the end of its type's range may round to an infinity.
        short = np.maximum(1 - np.sign(a) * b / largest, 0)
        overflows = np.isinf(a) & np.isfinite(b) & (short < 0.5)
        errors[odd] = np.where(same | (errors[odd] < 0), 0, np.where(overflows, short, np.inf))
    return np.asarray(errors)


def _wide(array: Array) -> Array:
    with np.errstate(invalid="ignore"):  # A signalling NaN would warn.
        return array.astype(np.float64, copy=False)


class Tolerance:
    """The expected values of some outputs, with slack where rounding alone moves them.

    `moved(n)` gives the outputs for the nth small perturbation, or nudge, of the inputs, or None if
    there is none. It is called only while an output misses its limit, so a well-conditioned
    computation costs nothing.
    """

    def __init__(
        self,
        expected: Sequence[Expected],
        limits: Sequence[float],
        moved: Callable[[int], Sequence[Array] | None] = lambda number: None,
    ) -> None:
        self.expected, self.limits, self._moved, self.nudges = [*expected], limits, moved, 0

    def errors(self, outputs: Sequence[Array]) -> list[float]:
        while True:
            errors = [max_error(*pair) for pair in zip(outputs, self.expected, strict=True)]
            within = all(error <= limit for error, limit in zip(errors, self.limits, strict=True))
            if within or not (self.widen() and self.widen()):
                return errors

    def widen(self) -> bool:
        """Allow for one more nudge, if there is one."""
        if self.nudges == _NUDGES or (values := self._moved(self.nudges)) is None:
            return False
        self.nudges += 1
        self.expected = [e.allowing(v) for e, v in zip(self.expected, values, strict=True)]
        return True


def poison(array: Array) -> None:
    """Fill an output with a marker, which shows afterwards which elements were not written."""
    if is_float(array):
        array.fill(np.nan)
    else:
        array.reshape(-1).view(np.uint8).fill(POISON_BYTE)


def _has_poison(array: Array) -> bool:
    """Whether any element is still poisoned. Narrow integers never count: the marker is common."""
    flat = array.reshape(-1)
    parts = (flat[at : at + _CHUNK] for at in range(0, flat.size, _CHUNK))
    if is_float(array):
        return any(np.isnan(part).any() for part in parts)
    poison(pattern := np.empty(1, array.dtype))
    return array.itemsize >= 4 and any((part == pattern).any() for part in parts)
