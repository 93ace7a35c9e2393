"""The sizes of a network's task, which follow from the network's and so depend on each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from nltsp.ir.sizes import Point, value_at
from nltsp.runtime.ranges import Range, Ranges
from tuner.workloads.workload import Workload


@dataclass(frozen=True)
class ListedRanges(Ranges):
    """Ranges whose only points are the `listed` ones. At others, a task may read past its input."""

    listed: tuple[tuple[int, ...], ...] = ()

    @staticmethod
    def of(task: Workload, uses: Sequence[tuple[Ranges, Point]]) -> ListedRanges:
        """The sizes at which no array is empty. A use is some ranges, and a layer's sizes."""
        rows, tensors = set[tuple[int, ...]](), task.problem.inputs + task.problem.outputs
        for ranges, sizes in {(r, *s.values()): (r, s) for r, s in uses}.values():
            has_data = np.all([ranges.values(value_at(t.size, sizes)) > 0 for t in tensors], 0)
            columns = np.array([*map(ranges.values, sizes.values())], np.int64)
            rows |= {*map(tuple, columns.T[has_data].tolist())}
        if not rows:
            return ListedRanges()
        ordered = sorted(rows, key=lambda row: (prod(row), row))
        # As in any ranges, the least and the greatest come first, and the others in no order.
        middle = [
            ordered[1 + at] for at in np.random.default_rng(0).permutation(len(ordered[1:-1]))
        ]
        ends = zip(uses[0][1], zip(*ordered, strict=True), strict=True)
        each = tuple(Range(name, min(own), max(own)) for name, own in ends)
        return ListedRanges(each, (), tuple(dict.fromkeys([ordered[0], ordered[-1], *middle])))

    @cached_property
    def points(self) -> list[Point]:
        return [dict(zip(self.names, row, strict=True)) for row in self.listed]

    def allows(self, point: Point) -> bool:
        return tuple(point.values()) in self.listed
