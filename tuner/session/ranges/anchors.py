"""The anchors of a range: the few sizes at which its programs are measured."""

from math import ceil, log

import numpy as np

from nltsp.ir.sizes import Point, value_at
from nltsp.runtime.arrays import Array
from nltsp.runtime.ranges import Ranges
from tuner.workloads.workload import Workload

MAX_ANCHORS = 4
# Beyond these, a trial takes long, and a larger size shows nothing new.
_MAX_FLOPS, _MAX_BYTES = 5e9, 60 << 20
# But large weights need other tiles for many rows than for few, so a trial may use each so often.
_USES_OF_A_WEIGHT = 128
# A multiply-add is two operations, and a byte may hold two weights.
_FLOPS_OF_A_BYTE = 4
# Each anchor stands for sizes whose work differs by up to this factor.
_SPAN = 6
# Where the anchors lie between the least work and the most, on a logarithmic scale.
_FIRST, _LAST = 0.2, 0.95
# What the first dimension counts against a size. A larger batch mostly repeats a smaller one.
_BATCH_COST = 0.25


def is_measurable(workload: Workload, sizes: Point, ranges: Ranges) -> Array:
    """For each of the points, whether a trial there is quick, and has something to compute.

    `sizes` gives the workload's dimensions in terms of the ranges'.
    """

    def values(size: int) -> Array:
        return np.asarray(ranges.values(value_at(size, sizes)))

    problem = workload.problem
    flops, size_bytes = values(problem.flops), values(problem.size_bytes)
    has_data = np.all([values(t.size) > 0 for t in problem.inputs + problem.outputs], 0)
    # Weights may be large at every size.
    one_use = flops.min(where=has_data, initial=_FLOPS_OF_A_BYTE * size_bytes.min())
    most_flops = flops.min() + max(_MAX_FLOPS, _USES_OF_A_WEIGHT * one_use)
    is_quick = (flops <= most_flops) & (size_bytes <= size_bytes.min() + _MAX_BYTES)
    return np.asarray(is_quick & has_data)


def anchors_of(ranges: Ranges, work: Array, usable: Array, most: int = MAX_ANCHORS) -> list[Point]:
    """The anchors, with the least `work` first. Each array has a number for each of the points.

    Only `usable` points are measured: those that a trial has the time and the memory for.
    """
    usable = usable if usable.any() else work == work.min()
    points = [point for point, is_usable in zip(ranges.points, usable, strict=True) if is_usable]
    levels = np.log(work[usable])
    low, high = levels.min(), levels.max()
    count = int(np.clip(ceil((high - low) / log(_SPAN)), 1, most))
    costs = (
        np.log([point[ranges.names[0]] for point in points]) * _BATCH_COST * (len(ranges.each) > 1)
    )
    shares = np.linspace(_FIRST, _LAST, count) if count > 1 else [0.7]
    rows = (int(np.argmin(abs(levels - low - share * (high - low)) + costs)) for share in shares)
    return [points[row] for row in dict.fromkeys(rows)]
