"""Cut a window down to what it can see of its data, where the rest is padding that adds nothing.

Networks write a global pool as a window far larger than the map, which would pad to gigabytes.
"""

from dataclasses import replace

import numpy as np

from nltsp.ir.algorithm import Axis, Stage, identity
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.values.nodes import Const, Load, Select, Value
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.patterns import factors, is_padded
from tuner.graph.graph import Graph, Node
from tuner.graph.views import change_loads, extents_of, inlined, ranges_of, renamed


def trimmed(graph: Graph) -> Graph:
    pads = {name: stage for name, stage in graph.elementwise().items() if is_padded(stage.value)}

    def cut(node: Node) -> Node:
        if isinstance(node, Stage) and node.reduce and not node.dimensions:
            for load in factors(node) or [node.value]:
                if isinstance(load, Load) and (pad := pads.get(load.buffer.name)):
                    return _unpadded(node, load, inlined(pad, load, extents_of(node))) or node
        return node

    return graph.having(map(cut, graph.nodes))


def _unpadded(stage: Stage, load: Load, padded: Value | None) -> Stage | None:
    """The stage with its window trimmed to the data, or None if some window still meets padding."""
    if not isinstance(padded, Select) or not _adds_nothing(padded.otherwise, stage.operation):
        return None
    if not all(guard.is_affine for guard in padded.guards):
        return None
    reduce, starts = list[Axis](), dict[str, Index]()
    for axis in stage.reduce:
        low, high = 0, axis.extent - 1
        for guard in padded.guards:
            step = guard.step(axis.name)
            _, room = _bounds(guard.substitute({axis.name: 0}), stage)
            low = max(low, -(room // step)) if step > 0 else low
            high = min(high, room // -step) if step < 0 else high
        reduce.append(Axis(axis.name, high + 1 - low))
        starts[axis.name] = axis.var + low
    if any(axis.extent < 1 for axis in reduce):
        return None
    value = change_loads(stage.value, lambda each: padded.then if each == load else each)
    short = replace(stage, reduce=tuple(reduce), value=substitute(value, starts))
    inside = all(_bounds(guard.substitute(starts), short)[0] >= 0 for guard in padded.guards)
    return renamed(short) if inside else None


def _bounds(index: Index, stage: Stage) -> list[int]:
    return [*map(int, index.bounds(ranges_of(stage)))]


def _adds_nothing(fill: Value, combine: str | None) -> bool:
    if not (combine and isinstance(fill, Const)):
        return False
    if combine == "max" and fill.dtype == DType.FLOAT32:
        return fill.number <= float(np.finfo(np.float32).min)
    return fill == identity(combine, fill.dtype)
