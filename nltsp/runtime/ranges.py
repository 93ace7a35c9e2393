"""The dimensions whose sizes each call gives: what they were tuned for, and what they must obey.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from nltsp.ir.index import ONE_MORE, SIZE_MARK, Factor, Index, Number
from nltsp.ir.sizes import Point, dimension, dimensions_of, value_at, varies

_DRAWS, _NEAR_THE_TOP = 384, 4096
_BEYOND_A_VECTOR = 9
# Keeping to multiples may take this factor off a range's ends, and is no news to its user.
_SLACK, _MAX_TRIED = 1.25, 1 << 20
# Models that halve a map several times and double it again take only multiples of these.
_MULTIPLES = (1, 2, 8, 32, 64, 128, 3, 14)


@dataclass(frozen=True)
class Range:
    """The sizes of one dimension to tune for. A call may give any other positive size."""

    name: str
    least: int
    most: int

    @staticmethod
    def of(name: str, sizes: range) -> Range:
        """The range for a user's sizes, which may start at 0."""
        shift = int(sizes[0] == 0)
        return Range(name + ONE_MORE * shift, sizes[0] + shift, sizes[-1] + shift)

    @property
    def shift(self) -> int:
        """How much greater the dimension is than the user's size. See `ONE_MORE`."""
        return int(self.name.endswith(ONE_MORE))

    @property
    def given(self) -> tuple[str, range]:
        """The user's name and sizes."""
        sizes = range(self.least - self.shift, self.most - self.shift + 1)
        return self.name.removesuffix(ONE_MORE), sizes

    def __str__(self) -> str:
        name, sizes = self.given
        return f"{name}={sizes[0]}..{sizes[-1]}"


@dataclass(frozen=True)
class Requirement:
    """A `Size` that must not be negative, or must be zero if it `is_exact`, and the `reason`."""

    margin: int
    is_exact: bool
    reason: str

    def holds(self, margin: Number) -> Number:
        return margin == 0 if self.is_exact else margin >= 0

    def holds_at(self, point: Point) -> bool:
        try:
            return bool(self.holds(value_at(self.margin, point)))
        except ZeroDivisionError:
            return False


@dataclass(frozen=True)
class Ranges:
    """The dimensions of a program. One of fixed sizes has none, and is false."""

    each: tuple[Range, ...] = ()
    requirements: tuple[Requirement, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.each)

    def __str__(self) -> str:
        return ",".join(map(str, self.each))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.each)

    def requiring(self, requirement: Requirement) -> Ranges:
        margins = requirement.margin, -requirement.margin
        alike = (old for old in self.requirements if old.margin in margins[: 1 + old.is_exact])
        if any(old.is_exact >= requirement.is_exact for old in alike):
            return self
        return replace(self, requirements=(*self.requirements, requirement))

    def allows(self, point: Point) -> bool:
        return all(each.holds_at(point) for each in self.requirements)

    @cached_property
    def points(self) -> list[Point]:
        """Distinct sizes that meet the requirements, spread evenly over the ranges' logarithms.

        They are the same on every run, and have the corners among them.
        """
        return self._points_of(self._columns)

    def _points_of(self, columns: dict[Factor, Number]) -> list[Point]:
        rows = np.array([columns[SIZE_MARK + name] for name in self.names], np.int64).T
        distinct = dict.fromkeys(map(tuple, rows.tolist())) if self else [()]
        return [dict(zip(self.names, row, strict=True)) for row in distinct]

    def sample(self, count: int) -> list[Point]:
        """`count` of the `points`, the least and the greatest first. Too few are repeated."""
        return ([*self.points[:2], *self.points[:1:-1]] * count)[:count]

    @property
    def typical_point(self) -> Point:
        """Sizes a little above the middle, at which a time is taken if no inputs are given."""
        by_size = sorted(self.points, key=lambda point: prod(point.values()))
        return by_size[len(by_size) * 3 // 5]

    def small_points(self, count: int) -> list[Point]:
        """Sizes that are quick to check, and hide few faults: unequal, and none of them 1."""
        enough = min(_BEYOND_A_VECTOR, max((each.most for each in self.each), default=0))

        def flaws(point: Point) -> tuple[int, ...]:
            sizes = [*point.values()]
            is_tiny = max(sizes, default=0) < enough
            return sizes.count(1) + is_tiny + len(sizes) - len({*sizes}), prod(sizes), *sizes

        found = sorted(self.points, key=flaws)
        return [found[2 * at % len(found)] for at in range(count)]

    def empty_points(self) -> dict[Range, Point]:
        """For each dimension that may be empty, small sizes at which it is."""
        found = {}
        for each in (each for each in self.each if each.shift):
            small = self.small_points(len(self.points))
            columns: dict[Factor, Number] = {
                SIZE_MARK + name: np.array([1 if name == each.name else p[name] for p in small])
                for name in self.names
            }
            tried = self._points_of(self._met(columns)) + self.points
            if point := next((p for p in tried if p[each.name] == 1), None):
                found[each] = point
        return found

    def narrowed(self) -> Iterator[tuple[Range, Range, Requirement]]:
        """Each range that a requirement cuts well short, with what is left and that requirement."""
        for each in self.each:
            sizes = np.arange(each.least, min(each.most, each.least + _MAX_TRIED) + 1)
            for need in (r for r in self.requirements if dimensions_of([r.margin]) == (each.name,)):
                with np.errstate(divide="ignore"):
                    margins = Index.of(need.margin).evaluate({SIZE_MARK + each.name: sizes})
                left = sizes[need.holds(margins)]
                ends = (int(left[0]), int(left[-1])) if len(left) else (each.least, each.most)
                if ends[0] > _SLACK * each.least + 2 or _SLACK * ends[1] < sizes[-1]:
                    yield each, Range(each.name, *ends), need
                    sizes = left

    def values(self, size: int) -> Number:
        """The size at each of the `points`, as an array."""
        return np.broadcast_to(Index.of(size).evaluate(self._known), len(self.points)).astype(float)

    def largest(self, size: int) -> int:
        """The most that a size is within the ranges."""
        return int(self.values(size).max()) if varies(size) else size

    @cached_property
    def _known(self) -> dict[Factor, Number]:
        """The dimensions at the `points`, and each quotient of them that has been worked out."""
        return {SIZE_MARK + n: np.array([p[n] for p in self.points], object) for n in self.names}

    @cached_property
    def _columns(self) -> dict[Factor, Number]:
        rng, count = np.random.default_rng(0), len(self.each)
        shares = rng.random((count, _DRAWS))
        shares[:, ::4] = shares[:1, ::4]  # Dimensions that differ only in name rise together.
        shares[:, : _DRAWS // 8] = rng.integers(2, size=(count, _DRAWS // 8))
        shares[:, :2] = [0, 1]
        multiples = rng.choice(_MULTIPLES, _DRAWS)
        columns: dict[Factor, Number] = {}
        for each, share in zip(self.each, shares, strict=True):
            sizes = np.rint(each.least * (each.most / each.least) ** share).astype(np.int64)
            step = multiples if self._needs_multiples(each) else 1
            even = np.minimum(-(-sizes // step), each.most // step) * step
            columns[SIZE_MARK + each.name] = np.where(even >= each.least, even, sizes)
        columns = self._met(columns)
        return self._with_the_top(columns) if self.requirements else columns

    def _with_the_top(self, columns: dict[Factor, Number]) -> dict[Factor, Number]:
        """Add the greatest sizes that meet the requirements, found one dimension at a time."""
        tried = columns
        if not np.size([*columns.values()]):
            return columns
        for each in self.each:
            sizes = np.arange(max(each.least, each.most - _NEAR_THE_TOP), each.most + 1)
            top = _greatest(tried)
            others = {name: np.resize(column, len(sizes)) for name, column in top.items()}
            higher = self._met({**others, SIZE_MARK + each.name: sizes})
            tried = {name: np.append(top[name], higher[name]) for name in top}
        return {n: np.concatenate([c[:1], _greatest(tried)[n], c[1:]]) for n, c in columns.items()}

    def _met(self, columns: dict[Factor, Number]) -> dict[Factor, Number]:
        """The rows that lie in the ranges and meet the requirements, once moved to meet them."""
        for requirement in self.requirements:
            _meet(requirement, columns)
        kept = np.ones(max(map(len, columns.values()), default=0), bool)
        for each in self.each:
            own = columns[SIZE_MARK + each.name]
            kept &= (own >= each.least) & (own <= each.most)
        for requirement in self.requirements:
            with np.errstate(divide="ignore"):
                kept &= requirement.holds(Index.of(requirement.margin).evaluate(dict(columns)))
        return {name: column[kept] for name, column in columns.items()}

    def _needs_multiples(self, each: Range) -> bool:
        margins = (r.margin for r in self.requirements if "//" in str(r.margin))
        return each.name in dimensions_of(margins)


NO_RANGES = Ranges()


def _greatest(columns: dict[Factor, Number]) -> dict[Factor, Number]:
    """The row whose sizes have the greatest product."""
    rows = np.argsort(np.prod([*columns.values()], 0, float), kind="stable")[-1:]
    return {name: column[rows] for name, column in columns.items()}


def _meet(requirement: Requirement, columns: dict[Factor, Number]) -> None:
    """Move one dimension so that the requirement holds, if it is a plain term of the margin."""
    margin = Index.of(requirement.margin)
    for name in reversed(dimensions_of([margin])):
        own = Index.of(dimension(name))
        for sign in (1, -1):
            if SIZE_MARK + name not in (bound := own - margin * sign).names:
                with np.errstate(divide="ignore"):
                    wanted, now = bound.evaluate(dict(columns)), margin.evaluate(dict(columns))
                old = columns[SIZE_MARK + name]
                columns[SIZE_MARK + name] = np.where(requirement.holds(now), old, wanted)
                return
