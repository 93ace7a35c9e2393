"""Split one reduction into partial results, and a second reduction that merges them.

Each backend, and the training fusion, decides for itself which axis to split and how.
"""

from collections.abc import Sequence
from dataclasses import replace

from nltsp.ir.algorithm import Axis, Reducer, Stage
from nltsp.ir.index import Index
from nltsp.ir.values.nodes import together
from nltsp.ir.values.rewriting import substitute


def split(
    stage: Stage, axis: Axis, levels: Sequence[Axis], name: str, axes: tuple[Axis, ...]
) -> tuple[Stage, Stage]:
    """The stage `name` of partial results, and the stage that merges them into `stage`'s own.

    `levels` count through `axis`, outermost first, and a guard skips what lies past its end. The
    level that has the axis's name is still reduced. The others are among `axes`, which are those
    of the partial results.
    """
    whole = Index()
    for level in levels:
        whole = whole * level.extent + level.var
    (step,) = (level for level in levels if level.name == axis.name)
    reduce = tuple(step if each == axis else each for each in stage.reduce)
    combine = stage.combine.unfinished if isinstance(stage.combine, Reducer) else stage.combine
    partial = Stage.of(name, axes, substitute(stage.value, {axis.name: whole}), reduce, combine)
    partial = replace(partial, guards=(axis.extent - 1 - whole,))
    parts = tuple(level for level in levels if level != step)
    return partial, replace(stage, value=together(partial.writes), reduce=parts)
