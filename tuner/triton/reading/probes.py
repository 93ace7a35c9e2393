"""The integers and pointers of a kernel, each known at a few points.

A value is one array with an entry for each probe. A probe is a program of the grid, the second turn
of a loop, or another lane of a block. Strides are then differences between entries, whatever
divisions and remainders lie on the way, and an operation on a block is one call of numpy's.

Beside it is kept what Triton's compiler can prove of the value's alignment, because only that lets
a load move whole vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from nltsp.schedule.batch import Ints

# The first programs, which run together; and others from all over the grid.
FIRST, SPREAD = slice(0, 128), slice(128, 160)
# The probes that take one step along an axis of the grid, a loop or a block's dimension.
AXES, LOOPS, DIMENSIONS = 160, 163, 171
MAX_DEPTH, MAX_RANK = DIMENSIONS - LOOPS, 8
# The probes of each dimension's last lane.
_ENDS = DIMENSIONS + MAX_RANK
_COUNT = _ENDS + MAX_RANK
# Triton knows of an argument only whether it is a multiple of 16.
ALIGNED, _ANY = 16, 1 << 20
# What a length is taken to be where it is data that cannot be read.
TYPICAL_LENGTH = 1024


@dataclass(slots=True)
class Probed:
    """An integer, a pointer or a mask, or a block of them.

    A pointer is an offset in elements from the start of the argument `array`, which is None if it
    may point into several. The compiler knows that the lanes count up by one along the dimension
    `run`, that each run starts at a multiple of `divisor`, and the whole value if it `is_fixed`. A
    mask changes only every `steady[d]` lanes.
    """

    at: Ints
    divisor: int = 1
    run: int | None = None
    is_fixed: bool = False
    array: str | None = None
    steady: dict[int, int] = field(default_factory=dict)

    @property
    def first(self) -> int:
        return int(self.at[0])

    @property
    def common_divisor(self) -> int:
        """The power of two that is known to divide every lane."""
        return self.divisor if self.run is None else 1

    def steps(self, start: int, count: int) -> list[int]:
        """The strides along some of the grid's axes, the loops or the dimensions."""
        steps: list[int] = (self.at[start : start + count] - self.at[0]).tolist()
        return steps

    def strides(self, shape: Sequence[int]) -> list[int]:
        """The strides of a block. Where neighbours share an element, the mean step, rounded up."""
        pairs = self.steps(DIMENSIONS, len(shape)), self.steps(_ENDS, len(shape))
        return [
            step or -(-abs(whole) // max(extent - 1, 1))
            for step, whole, extent in zip(*pairs, shape, strict=True)
        ]


def constant(value: int) -> Probed:
    value = (value + (1 << 63)) % (1 << 64) - (1 << 63)
    return Probed(np.full(_COUNT, value, np.int64), _low_bit(value), is_fixed=True)


def argument(value: int) -> Probed:
    """An integer that is passed at the launch. Triton compiles it in if it is 1."""
    divisor = 1 if value % ALIGNED else ALIGNED
    return replace(constant(value), divisor=divisor, is_fixed=value == 1)


def program_ids(grid: Sequence[int]) -> list[Probed]:
    count, (across, down, _) = prod(grid), grid
    linear = np.zeros(_COUNT, np.int64)
    linear[FIRST] = np.arange(FIRST.stop) % count
    linear[AXES:LOOPS] = np.array([1, across, across * down]) * (np.array(grid) > 1)
    # Multiples of the golden ratio fall evenly over every factor of the count.
    linear[SPREAD] = np.arange(1, SPREAD.stop - SPREAD.start + 1) * 0.6180339887 % 1 * count
    ids = linear % across, linear // across % down, linear // (across * down)
    return [Probed(each) for each in ids]


def lanes(start: int, stop: int) -> Probed:
    return replace(blocked(constant(start), [stop - start], [1]), run=0, is_fixed=False)


def blocked(corner: Probed, shape: Sequence[int], strides: Sequence[int]) -> Probed:
    """A block of values that starts at `corner`."""
    at = corner.at.copy()
    for dimension, (extent, stride) in enumerate(zip(shape, strides, strict=True)):
        at[DIMENSIONS + dimension] = at[0] + stride * (extent > 1)
        at[_ENDS + dimension] = at[0] + stride * (extent - 1)
    return replace(corner, at=at)


def scattered(shape: Sequence[int]) -> Probed:
    """Integers of which nothing is known: every lane, turn and program has another."""
    corner = Probed(TYPICAL_LENGTH + 37 * np.arange(_COUNT) * (np.arange(_COUNT) < DIMENSIONS))
    return blocked(corner, shape, [37 * prod(shape[d + 1 :]) for d in range(len(shape))])


def permuted(value: Probed, order: Sequence[int | None]) -> Probed:
    """The block whose dimensions are those in `order`. None stands for a new one."""
    at, places = value.at.copy(), {old: new for new, old in enumerate(order) if old is not None}
    at[DIMENSIONS:] = at[0]
    for old, new in places.items():
        at[DIMENSIONS + new], at[_ENDS + new] = value.at[DIMENSIONS + old], value.at[_ENDS + old]
    run = None if value.run is None else places.get(value.run)
    steady = {places[old]: count for old, count in value.steady.items() if old in places}
    return Probed(at, value.divisor, run, value.is_fixed, value.array, steady)


def reshaped(value: Probed, old: Sequence[int], new: Sequence[int]) -> Probed:
    """The block in another shape. Dimensions that merge or split are taken to be dense."""
    kept = [d for d, extent in enumerate(old) if extent > 1]
    if [old[d] for d in kept] == [extent for extent in new if extent > 1]:
        return permuted(value, [kept.pop(0) if extent > 1 else None for extent in new])
    step = value.strides(old)[kept[-1]] if kept else 0
    dense = blocked(permuted(value, []), new, [step * prod(new[d + 1 :]) for d in range(len(new))])
    return replace(dense, run=len(new) - 1 if kept and value.run == kept[-1] else None)


def add(left: Probed, right: Probed) -> Probed:
    runs = [each.run for each in (left, right) if each.run is not None]
    divisor = min(left.divisor, right.divisor) if len(runs) < 2 else 1
    is_fixed = left.is_fixed and right.is_fixed
    return Probed(left.at + right.at, divisor, max(runs, default=None), is_fixed, left.array)


def subtract(left: Probed, right: Probed) -> Probed:
    return add(left, Probed(-right.at, right.common_divisor, None, right.is_fixed))


def multiply(left: Probed, right: Probed) -> Probed:
    for one, other in ((left, right), (right, left)):
        if one.is_fixed and one.first == 1:
            return other
    return _derived(left.at * right.at, left, right, left.common_divisor * right.common_divisor)


def divide(left: Probed, right: Probed) -> Probed:
    if right.is_fixed and right.first == 1:
        return left
    is_exact = right.is_fixed and right.first > 0 and left.common_divisor % right.first == 0
    divisor = left.common_divisor // right.first if is_exact else 1
    return _derived(left.at // np.where(right.at, right.at, 1), left, right, divisor)


def remainder(left: Probed, right: Probed) -> Probed:
    at = left.at % np.where(right.at, right.at, 1)
    divisor = min(left.divisor, right.common_divisor)
    return _derived(at, left, right, divisor, left.run)


def shift_left(left: Probed, right: Probed) -> Probed:
    return multiply(left, _derived(1 << right.at.clip(0, 62), right, right, 1))


def combining(function: Callable[[Any, Any], Any]) -> Callable[[Probed, Probed], Probed]:
    """An operation that keeps only the alignment which both of its operands have."""

    def combine(left: Probed, right: Probed) -> Probed:
        divisor = min(left.common_divisor, right.common_divisor)
        result = _derived(function(left.at, right.at), left, right, divisor)
        result.steady = _steadiest(left, right)
        return result

    return combine


_PREDICATES: dict[str, Any] = {"eq": np.equal, "ne": np.not_equal, "lt": np.less}
_PREDICATES |= {"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}


def compare(predicate: str, left: Probed, right: Probed, shape: Sequence[int]) -> Probed:
    predicate = predicate[-2:]
    result = _derived(_PREDICATES[predicate](left.at, right.at).astype(np.int64), left, right, 1)
    for side, other, edges in ((left, right, ("lt", "ge")), (right, left, ("gt", "le"))):
        for dimension, stride in enumerate(side.strides(shape)):
            if stride:
                is_edge = dimension == side.run and predicate in edges
                steady = min(side.divisor, other.common_divisor) if is_edge else 1
                result.steady[dimension] = min(steady, result.steady.get(dimension, steady))
    return result


def select(condition: Probed | None, then: Probed, otherwise: Probed) -> Probed:
    if condition is None or condition.is_fixed:
        return then if condition is None or condition.first else otherwise
    run = then.run if then.run == otherwise.run else None
    divisor = min(then.divisor, otherwise.divisor, *condition.steady.values())
    at = np.where(condition.at, then.at, otherwise.at)
    return Probed(at, divisor, run, False, _array_of(then, otherwise), _steadiest(then, otherwise))


def carried(start: Probed, second: Probed, depth: int) -> Probed:
    """The value that a loop carries round, from those at its first two turns."""
    at = start.at.copy()
    at[LOOPS + depth] = second.at[0]
    return replace(after(start, second, 0), at=at)


def after(start: Probed, second: Probed, turns: int) -> Probed:
    """A loop's carried value after some turns, if it goes on as it began."""
    at, divisor = start.at + turns * (second.at - start.at), min(start.divisor, second.divisor)
    return replace(start, at=at, divisor=divisor, is_fixed=False, array=_array_of(start, second))


def _array_of(one: Probed, other: Probed) -> str | None:
    return one.array if one.array == other.array else None


def _derived(at: Ints, left: Probed, right: Probed, divisor: int, run: int | None = None) -> Probed:
    if left.is_fixed and right.is_fixed:
        return Probed(at, _low_bit(int(at[0])), is_fixed=True)
    return Probed(at, min(divisor, _ANY), run)


def _steadiest(left: Probed, right: Probed) -> dict[int, int]:
    both = left.steady | right.steady
    return {d: min(count, left.steady.get(d, count)) for d, count in both.items()}


def _low_bit(value: int) -> int:
    return min(value & -value or _ANY, _ANY)
