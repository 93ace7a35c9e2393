"""Which parts of an algorithm's stages a few rows of its output depend on."""

from collections import defaultdict
from collections.abc import Mapping
from math import prod

import numpy as np

from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.index import Factor, Index, Number
from nltsp.ir.values.queries import loads
from nltsp.runtime.arrays import Array
from tuner.graph.views import shape_of

# Each run converts a product's other operand anew, so there are only a few.
_RUNS = 8
_MAX_POINTS = 1 << 22

# For each dimension of a buffer, which of its positions are read.
_Marks = list[Array]


def needed_for(algorithm: Algorithm, rows: Array) -> dict[str, dict[str, list[range]]]:
    """By stage: one axis, and runs along it that hold all that these rows need.

    A row runs along the output's last axis. A stage that is left out is needed whole.
    """
    shape, stages = shape_of(algorithm.outputs[0]), algorithm.stages
    is_plain = all(stage.is_dense and not algorithm.is_update(stage) for stage in stages)
    is_plain &= algorithm.tables <= {buffer.name for buffer in algorithm.inputs}
    if len(algorithm.outputs) > 1 or len(shape) < 2 or not (is_plain and len(rows)):
        return {}
    places = [*np.unravel_index(rows, shape[:-1]), np.arange(shape[-1])]
    reads = defaultdict[str, list[_Marks]](list)
    reads[algorithm.outputs[0].name].append([*map(_marked, shape, places)])
    found = {}
    for stage in reversed(stages):
        extents = [axis.extent for axis in stage.axes]
        own = [marks for write in stage.writes for marks in reads[write.buffer.name]]
        used = {axis.name: np.arange(axis.extent) for axis in stage.axes + stage.reduce}
        fits = all([*map(len, marks)] == extents for marks in own)
        if own and fits and prod(extents) > 1:
            axis, runs = _fewest(stage, [np.any(each, 0) for each in zip(*own, strict=True)])
            found[stage.name] = {axis: runs}
            used[axis] = np.array([at for run in runs for at in run], np.int64)
        for load in loads(stage.value):
            pairs = zip(shape_of(load.buffer), load.index, strict=True)
            reads[load.buffer.name].append([_marked(n, _values(at, used, n)) for n, at in pairs])
    return found


def _marked(extent: int, places: Array) -> Array:
    """A place outside the buffer is under a guard, and so is not read."""
    marks = np.zeros(extent, bool)
    marks[places[(places >= 0) & (places < extent)]] = True
    return marks


def _values(index: Index, used: Mapping[str, Array], extent: int) -> Array:
    names = sorted(index.names)
    if prod(len(used[name]) for name in names) > _MAX_POINTS:
        return np.arange(extent)
    grid = dict[Factor, Number](zip(names, np.ix_(*(used[n] for n in names)), strict=True))
    return np.ravel(index.evaluate(grid))


def _fewest(stage: Stage, marks: _Marks) -> tuple[str, list[range]]:
    """The axis along which a few runs cover the marks most closely, and those runs."""
    covers = {axis: _runs(np.flatnonzero(own)) for axis, own in zip(stage.axes, marks, strict=True)}
    axis = min(covers, key=lambda each: sum(map(len, covers[each])) / each.extent)
    return axis.name, covers[axis]


def _runs(places: Array) -> list[range]:
    gaps = np.diff(places)
    cuts = sorted(at + 1 for at in np.argsort(-gaps)[: _RUNS - 1] if gaps[at] > 1)
    return [range(part[0], part[-1] + 1) for part in np.split(places, cuts) if len(part)]
