"""Split-K: share a long sum of products among cores, where its output is too small to share."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis
from nltsp.ir.sizes import is_sure, varies
from nltsp.schedule.patterns import factors
from tuner.algorithms.split_k import split

_MAX_PARTS = 9
_MIN_DEPTH = 256
# An output with more than this for each core keeps them all busy as it is.
_ELEMENTS_FOR_A_CORE = 128 * 128


def split_depths(algorithm: Algorithm, cores: int) -> Iterator[Algorithm]:
    """The algorithm with its one product's depth split, for up to three counts of parts."""
    products = [stage for stage in algorithm.stages if factors(stage)]
    if len(products) != 1 or (stage := products[0]).guards:
        return
    is_large = is_sure(stage.buffer.size - cores * _ELEMENTS_FOR_A_CORE)
    if is_large or varies(*(each.extent for each in stage.reduce)):
        return
    axis = next((each for each in stage.reduce if each.extent > 1), stage.reduce[0])
    most = min(prod(each.extent for each in stage.reduce) // _MIN_DEPTH, _MAX_PARTS)
    counts = [count for count in range(2, most + 1) if axis.extent % count == 0]
    for count in sorted({*counts[:1], *counts[len(counts) // 2 :][:1], *counts[-1:]}):
        part, rest = Axis(f"{axis.name}_part", count), Axis(axis.name, axis.extent // count)
        axes = (part, *stage.axes)
        partial, total = split(stage, axis, (part, rest), f"{stage.name}_parts", axes)
        partial = replace(partial, guards=())  # The parts divide the axis.
        yield algorithm.replacing(stage, partial, total, name=f"{algorithm.name}_split{count}")
