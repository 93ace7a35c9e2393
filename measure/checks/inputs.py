"""The kinds of input that a kernel or a network is checked on. Each shows faults that noise hides.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum

import numpy as np

from nltsp.runtime.arrays import Array

# A large array repeats, with a period that is prime.
PERIOD = 1_048_573
# The least and the greatest integer that an array may hold.
Span = tuple[int, int]

# As far from zero as leaves each type some digits for the noise.
_OFFSETS = {"float64": 1024, "float32": 1024, "float16": 32, "bfloat16": 8}
# A sum of thousands of terms loses some tens of roundings. Half precision is summed in float32.
_NUDGES = {"float64": 2.0**-46, "float32": 2.0**-18, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_SMALL, _SPARSE_SHARE, _MASK_SHARE = 7, 0.05, 0.7


class InputKind(Enum):
    """A kind of test input. The value names it in a message, after the word "on"."""

    NOISE = "normal noise"
    OFFSET = "noise with a large offset"
    SMOOTH = "smooth input"
    SPARSE = "sparse input"
    MASK = "a mask of zeros and ones"
    TIES = "input with many ties"
    WIDE = "integers over their whole range"
    POSITIVE = "positive input"
    SPECIAL = "input with NaN and infinities"


# The kinds that any finite computation on floats should get right.
FLOAT_KINDS = (
    InputKind.NOISE,
    InputKind.OFFSET,
    InputKind.SMOOTH,
    InputKind.SPARSE,
    InputKind.MASK,
    InputKind.TIES,
)
# The kinds whose floats may overflow a narrow integer, which makes a cast undefined.
LARGE_KINDS = (InputKind.OFFSET, InputKind.SMOOTH, InputKind.SPECIAL)
# The kinds with zeros, which make an integer division undefined.
ZERO_KINDS = (InputKind.SPARSE, InputKind.MASK, InputKind.TIES)


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "iub"


def whole_span(dtype: np.dtype[np.generic]) -> Span:
    if dtype.kind == "b":
        return 0, 1
    limits = np.iinfo(dtype.name)
    return int(limits.min), int(limits.max)


def fill(array: Array, kind: InputKind, rng: np.random.Generator, span: Span | None = None) -> None:
    """Fill a contiguous array. Its integers keep within `span`, by default all that it can hold."""
    flat = array.reshape(-1)
    count = min(flat.size, PERIOD)
    if is_float(array):
        flat[:count] = _floats(array, kind, rng, count)
    else:
        flat[:count] = _integers(kind, rng, count, span or whole_span(array.dtype))
    for start in range(count, flat.size, PERIOD):
        flat[start : start + count] = flat[: min(count, flat.size - start)]


def _floats(array: Array, kind: InputKind, rng: np.random.Generator, count: int) -> Array:
    offset = _OFFSETS[array.dtype.name]
    if kind is InputKind.POSITIVE:
        return rng.uniform(0.1, 0.9, count)
    if kind is InputKind.SMOOTH:
        return min(offset, 255) * _waves(array.shape, rng, count)
    if kind is InputKind.MASK:
        return _some(rng, count, _MASK_SHARE)
    if kind is InputKind.TIES:
        return rng.integers(-_SMALL, _SMALL + 1, count) / 2
    noise: Array = rng.standard_normal(count, "f8" if array.itemsize == 8 else "f4")
    if kind is InputKind.OFFSET:
        return noise + offset
    if kind is InputKind.SPARSE:
        # Runs of three along each axis leave whole rows and windows empty, in any layout.
        in_gaps = _along_axes(array.shape, count, lambda steps: steps % 7 >= 3)
        return np.where(_some(rng, count, 0.4) & (in_gaps == 0), noise, 0)
    if kind is InputKind.SPECIAL and count:
        # Few, so that most sums stay finite. The first run gives a short row nothing but -inf.
        noise[: count // 8] = -np.inf
        noise[rng.integers(count, size=2)] = np.inf, np.nan
    return noise


def _some(rng: np.random.Generator, count: int, share: float) -> Array:
    """A random mask that is true for about `share` of the elements, and for at least one."""
    draws = rng.random(count, "f4")
    return np.asarray(draws <= max(share, draws.min(initial=1)))


def _waves(shape: tuple[int, ...], rng: np.random.Generator, count: int) -> Array:
    """The first `count` elements of an array that varies slowly along each axis, within 0 and 1."""

    def wave(steps: Array) -> Array:
        return np.asarray(np.sin(rng.uniform(0.05, 0.15) * steps + rng.uniform(0, 2 * np.pi)))

    return 0.5 + _along_axes(shape, count, wave) / (2 * max(len(shape), 1))


def _along_axes(shape: tuple[int, ...], count: int, term: Callable[[Array], Array]) -> Array:
    """For the first `count` elements, the sum of a term for their position on each axis."""
    total, stride = np.zeros(count, "f4"), 1
    for extent in reversed(shape) if count else ():
        terms = term(np.arange(min(extent, -(-count // stride)))).astype("f4")
        total += np.resize(np.repeat(terms, min(stride, count)), count)
        stride *= extent
    return total


def _integers(kind: InputKind, rng: np.random.Generator, count: int, span: Span) -> Array:
    low, high = span
    if kind is InputKind.WIDE:
        drawn = rng.integers(low, high, count, "u8" if high >> 63 else "i8", endpoint=True)
        # Half are of every size, since a uniform draw has hardly any small ones.
        shifts = rng.integers(0, max(high.bit_length(), 1), count) * rng.integers(0, 2, count)
        drawn = np.maximum(drawn >> shifts.astype(drawn.dtype), drawn.dtype.type(low))
        ends = np.array([high, low][: count // 2], drawn.dtype)
        drawn[rng.choice(count, len(ends), replace=False)] = ends
        return np.asarray(drawn)
    if kind is InputKind.MASK:
        return np.clip(_some(rng, count, _MASK_SHARE), max(low, 0), min(high, 1))
    least = min(max(low, 1 if kind is InputKind.POSITIVE else -_SMALL), high)
    small = rng.integers(least, max(min(high, _SMALL), least) + 1, count)
    if kind is InputKind.SPARSE:
        return np.where(_some(rng, count, _SPARSE_SHARE), small, max(low, 0))
    return small


def nudged(arrays: Sequence[Array], number: int, precision: str = "float64") -> list[Array]:
    """Copies whose floats are off by as much as rounding loses, in their type or in `precision`.

    Zeros stay. An odd `number` moves the floats the opposite way to the number before it, so that
    one of the two crosses any nearby discontinuity.
    """
    rng, sign = np.random.default_rng(number // 2), (-1) ** number

    def moved(array: Array) -> Array:
        size = sign * max(_NUDGES[array.dtype.name], _NUDGES[precision])
        wide = np.float64 if array.itemsize == 8 else np.float32
        factors = (1 + size * rng.standard_normal(min(array.size, PERIOD))).astype(wide)
        with np.errstate(over="ignore"):
            return np.asarray(array * np.resize(factors, array.shape)).astype(array.dtype)

    return [moved(array) if is_float(array) else array for array in arrays]
