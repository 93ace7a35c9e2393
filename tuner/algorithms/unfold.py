"""Explicit GEMM: copy out what each output's window sees, so that the rest is a plain matmul.

The rows of a block may then span the lines and images of a small map, at any stride or dilation.
"""

from dataclasses import replace

from nltsp.algorithm import Algorithm, Stage
from nltsp.value import Load, Value, loads, names, replace_loads, uncast
from tuner.rules.patterns import data_and_weights, long_axes, only_in, own_padding, stride


def unfolded(algorithm: Algorithm) -> Algorithm | None:
    for stage in algorithm.stages:
        if stage.guards or not (operands := data_and_weights(stage, algorithm.constants)):
            continue
        data, weights = uncast(operands[0]), operands[1]
        is_reused = only_in(weights, data, long_axes(stage.axes))
        if isinstance(data, Load) and is_reused and _slides(stage, data):
            return _unfold(algorithm, stage, data, weights)
    return None


def _slides(stage: Stage, data: Load) -> bool:
    """Whether the data is read through a window, or with gaps."""
    used = {axis.name for axis in long_axes(stage.axes + stage.reduce)}
    return data.address.is_affine and any(
        len(index.names & used) > 1 or any(weight > 1 for _, weight in index.part(used).terms)
        for index in data.index
    )


def _unfold(algorithm: Algorithm, stage: Stage, data: Load, weight: Value) -> Algorithm:
    reduce = tuple(sorted(stage.reduce, key=lambda axis: -stride(loads(weight)[0], axis)))
    spatial = [axis for axis in stage.axes if axis.name in names(data)]
    # The copy keeps the data's own innermost axis innermost.
    if data.index[-1].names.isdisjoint(axis.name for axis in spatial):
        order = (*spatial, *reduce)
    else:
        column = only_in(weight, data, stage.axes)[-1]
        outer = [axis for axis in spatial if stage.axes.index(axis) < stage.axes.index(column)]
        order = (*outer, *reduce, *(axis for axis in spatial if axis not in outer))
    stages = list(algorithm.stages)
    value: Value = data
    padding = own_padding(algorithm, stage, data)
    if padding and padding.buffer not in algorithm.outputs:
        stages.remove(padding)
        value = padding.inlined_into(data)
    copy = Stage.of(f"{stage.name}_windows", order, value)
    product = replace_loads(stage.value, data.buffer.name, lambda _: copy.write)
    at = stages.index(stage)
    stages[at : at + 1] = copy, replace(stage, value=product, reduce=reduce)
    return replace(algorithm, name="unfolded", stages=tuple(stages))
