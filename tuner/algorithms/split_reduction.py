"""Split a reduction that runs along memory into partial results, one for each lane of a vector.

Softmax, norms and matrix-vector products need this to be vectorised at all. Where the output is
too small to share out, there are partial results for each core too.
"""

from dataclasses import replace
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import nominal, varies
from nltsp.ir.target import Target
from nltsp.ir.values.queries import loads, names
from nltsp.schedule.patterns import factors, is_weight, long_axes, only_in, stride
from tuner.algorithms.split_k import split

_VECTORS = 2
_MIN_STEPS_FOR_A_CORE = 256
_THREADS_OF_A_CORE = 1024


def split_reductions(algorithm: Algorithm, target: Target) -> Algorithm | None:
    """The algorithm with its contiguous reductions split over lanes, or None if it has none."""
    result = algorithm
    for stage in algorithm.stages:
        lanes = target.vector_bytes // stage.value.dtype.item_bytes
        if (axis := _contiguous_axis(stage, algorithm)) and nominal(axis.extent) >= lanes:
            width = lanes * min(_VECTORS, nominal(axis.extent) // lanes)
            result = result.replacing(
                stage, *_in_lanes(stage, axis, width, target.cores), name="split"
            )
    return None if result is algorithm else result


def in_parts(algorithm: Algorithm, cores: int) -> Algorithm | None:
    """The algorithm with each long reduction of few results shared among a GPU's cores, or None."""
    result = algorithm
    for stage in (each for each in algorithm.stages if each.reduce and not each.guards):
        if varies(length := prod(each.extent for each in stage.reduce)):
            continue
        # Where a call gives the sizes, parts are for the small ones.
        fewest = stage.buffer.size.substitute(dict.fromkeys(stage.buffer.size.names, 1))
        axis, outputs = max(stage.reduce, key=lambda a: a.extent), max(int(fewest), 1)
        # Along memory, a whole block works on one result.
        teams = any(stride(load, stage.reduce[-1]) == 1 for load in loads(stage.value))
        threads, least = (outputs * 256, 4096) if teams else (outputs, 32)
        parts = min(cores * _THREADS_OF_A_CORE // threads, length // least, axis.extent)
        if parts >= 4 and stage.value.dtype != DType.FLOAT16:
            step = Axis(axis.name, -(-axis.extent // parts))
            if step.extent > 64:
                step = replace(step, extent=step.extent + -step.extent % 8)
            part = Axis(f"{axis.name}_part", -(-axis.extent // step.extent))
            order = (*stage.axes, part) if teams else (part, *stage.axes)
            partial, total = split(stage, axis, (part, step), f"{stage.name}_parts", order)
            result = result.replacing(stage, partial, total, name="parts")
    return None if result is algorithm else result


def _contiguous_axis(stage: Stage, algorithm: Algorithm) -> Axis | None:
    """The reduction axis to vectorise, unless a register tile of outputs does better."""
    long = long_axes(stage.axes)
    if operands := factors(stage):
        left, right = operands
        packable = [o for o in operands if is_weight(o, algorithm.constants)]
        if only_in(left, right, long) and only_in(right, left, long):
            return None
        if long and any(long[-1].name in names(operand) for operand in packable):
            return None
    for axis in reversed(stage.reduce):
        steps = [load.address.part({axis.name}) for load in loads(stage.value)]
        if axis.extent != 1 and not stage.guards and {*steps} - {Index()} == {axis.var}:
            return axis
    return None


def _in_lanes(stage: Stage, axis: Axis, width: int, cores: int) -> tuple[Stage, Stage]:
    steps = -(-axis.extent // width)
    few = nominal(prod(each.extent for each in stage.axes)) < cores
    is_long = varies(steps) or steps >= cores * _MIN_STEPS_FOR_A_CORE
    part = Axis(f"{axis.name}_part", cores if few and is_long else 1)
    step, lane = Axis(axis.name, -(-steps // part.extent)), Axis(f"{axis.name}_lane", width)
    axis_last = replace(stage, reduce=(*(other for other in stage.reduce if other != axis), axis))
    axes = (part, *stage.axes, lane)
    return split(axis_last, axis, (part, step, lane), f"{stage.name}_lanes", axes)
