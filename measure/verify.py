"""Random inputs, and the check of a kernel's outputs against an independent reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from measure.arrays import Array, Tensor

ERROR_LIMITS = {"float64": 1e-12, "float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
_CHUNK = 1 << 20
PERIOD = 1_048_573


@dataclass(frozen=True)
class Expected:
    """The right values of one output, seen as rows along `axis`: all, or those in `rows`."""

    values: Array
    rows: Array | None = None
    axis: int = -1


class Reference(Protocol):
    """It is sent to a worker, so it must be an instance of an importable class."""

    @property
    def axis(self) -> int:
        """The dimension of an output along which a row runs."""

    def __call__(self, inputs: Sequence[Array], rows: Array | None = None) -> list[Expected]:
        """The outputs in float64, or exact if integers. `rows` asks for no more than those."""


@dataclass(frozen=True)
class Problem:
    """What a device must know of a workload. `flops` counts the plain algorithm's operations.

    `constants` names the inputs that are weights, and `varying` the arrays whose first dimension
    is only a bound.
    `examples` take the place of random inputs, which are `positive` if zeros would be divided by.
    `precision` is the narrowest float type that results pass through, if not the outputs' own.
    With `cold`, each timed call finds its weights outside the caches, where a device can see to it.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    flops: int
    reference: Reference
    constants: tuple[str, ...] = ()
    examples: tuple[Array, ...] = ()
    positive: bool = False
    precision: str = "float64"
    varying: tuple[str, ...] = ()
    cold: bool = False

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.inputs + self.outputs)

    @property
    def has_bfloat16(self) -> bool:
        return "bfloat16" in [self.precision, *(t.dtype for t in self.inputs + self.outputs)]

    def complaint(self, output: Tensor, error: float) -> str | None:
        return complaint(output, error, self.precision)


def complaint(output: Tensor, error: float, precision: str) -> str | None:
    """Why an output with this error is wrong, or None if it is within its type's limit."""
    is_float = output.dtype in ERROR_LIMITS
    limit = max(ERROR_LIMITS[output.dtype], ERROR_LIMITS[precision]) if is_float else 0
    if error <= limit:
        return None
    if np.isinf(error):
        return f"{output.name} has elements that are unwritten, not finite or not exact"
    return f"{output.name} is off by {error:.2g} of its largest value; the limit is {limit:g}"


def fill_inputs(problem: Problem, arrays: Sequence[Array], rng: np.random.Generator) -> None:
    for at, array in enumerate(arrays):
        if problem.examples:
            array[...] = problem.examples[at]
        else:
            fill_random(array, rng, problem.positive)


def prepare_check(problem: Problem, inputs: Sequence[Array], seed: int) -> list[Expected]:
    """Fill the inputs, and return what they should give. A NaN there would prove nothing."""
    for attempt in (problem, replace(problem, positive=True)):
        fill_inputs(attempt, inputs, np.random.default_rng(seed))
        expected = problem.reference(inputs)
        finite = min(np.isfinite(each.values).mean() for each in expected)
        if finite == 1:
            break
    if finite < 0.5:
        raise ValueError(
            "the workload's results are mostly NaN or infinite, so no kernel can be checked. "
            "Pass inputs= with examples on which they are finite."
        )
    return expected


def fill_random(array: Array, rng: np.random.Generator, positive: bool = False) -> None:
    """Normal floats or small integers. A large array repeats, with a period that is prime."""
    flat = array.reshape(-1)
    count = min(flat.size, PERIOD)
    if array.dtype.kind in "iub":
        most = 1 if array.dtype.kind == "b" else 7
        flat[:count] = rng.integers(
            1 if positive else -most * (array.dtype.kind == "i"), most + 1, count
        )
    elif positive:
        flat[:count] = rng.uniform(0.1, 0.9, count)
    else:
        flat[:count] = rng.standard_normal(count, "f8" if array.itemsize == 8 else "f4")
    for start in range(count, flat.size, PERIOD):
        flat[start : start + count] = flat[: min(count, flat.size - start)]


def poison(array: Array) -> None:
    """Make it plain afterwards which elements a kernel did not write."""
    if array.dtype.kind in "iub":
        array.reshape(-1).view(np.uint8).fill(0xA5)
    else:
        array.fill(np.nan)


def max_error(output: Array, expected: Expected) -> float:
    """The greatest difference over the reference's greatest magnitude. Infinite if a NaN is new."""
    matrix = np.moveaxis(np.atleast_1d(output), expected.axis, -1)
    if expected.rows is not None:
        if _has_poison(output) and not _has_poison(expected.values):
            return np.inf
        matrix = np.atleast_2d(matrix)
        matrix = matrix[np.unravel_index(expected.rows, matrix.shape[:-1])]
    got, want = matrix.reshape(-1), expected.values.reshape(-1)
    difference = scale = 0.0
    for start in range(0, got.size, _CHUNK):
        ours, right = got[start : start + _CHUNK], want[start : start + _CHUNK]
        if output.dtype.kind in "iub" and (ours != right).any():
            return np.inf
        with np.errstate(all="ignore"):
            gap = np.abs(np.subtract(ours.astype(np.float64), right))
            if not np.isfinite(gap.max()):
                # A NaN or an infinity is right where the reference, rounded, has the same.
                odd = ~np.isfinite(gap)
                rounded = right[odd].astype(ours.dtype).astype(np.float64)
                if not np.array_equal(ours[odd].astype(np.float64), rounded, equal_nan=True):
                    return np.inf
                gap, right = gap[~odd], right[~odd]
        difference = max(difference, float(gap.max(initial=0)))
        scale = max(scale, float(right.max(initial=0)), -float(right.min(initial=0)))
    return difference / scale if scale else difference


def _has_poison(array: Array) -> bool:
    """Narrow integers may hold the pattern by right, so there it cannot be told."""
    flat = array.reshape(-1)
    parts = (flat[at : at + _CHUNK] for at in range(0, flat.size, _CHUNK))
    if array.dtype.kind not in "iub":
        return any(np.isnan(part).any() for part in parts)
    poison(pattern := np.empty(1, array.dtype))
    return array.itemsize >= 4 and any((part == pattern).any() for part in parts)
