"""Passes on the places where a graph branches, which join the branches or separate them sooner."""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import Select, Value, apply
from nltsp.ir.values.queries import loads, names
from nltsp.ir.values.rewriting import replace_loads, substitute
from nltsp.schedule.patterns import data_and_weights, long_axes, only_in
from tuner.graph.graph import Graph, Node
from tuner.graph.views import named, position

_MAX_COPIES = 4


def combined(graph: Graph) -> Graph:
    """Turn products of the same data with different weights into slices of one wide product.

    The wide weights are a stage, which is left for folding.
    """
    alike = defaultdict[tuple[Value, str, object], list[tuple[Stage, Value]]](list)
    for stage in graph.nodes:
        if isinstance(stage, Stage) and (operands := data_and_weights(stage, graph.constants)):
            data, weights = operands
            if len(own := only_in(weights, data, long_axes(stage.axes))) == 1:
                others = tuple(axis.name if axis in own else axis for axis in stage.axes)
                key = data, own[0].name, (others, stage.reduce, names(weights))
                alike[key].append((stage, weights))
    changes: dict[Node, list[Stage]] = {}
    for (data, name, _), members in alike.items():
        if len(members) > 1:
            changes |= _joined(data, name, members)
    return graph.having(new for node in graph.nodes for new in changes.get(node, [node]))


def _joined(data: Value, name: str, members: list[tuple[Stage, Value]]) -> dict[Node, list[Stage]]:
    first, used = members[0][0], names(members[0][1])
    widths = [axis.extent for stage, _ in members for axis in stage.axes if axis.name == name]
    *starts, total = accumulate(widths, initial=0)
    wide, value = Axis(name, total), None
    for start, (_, own) in zip(starts, members, strict=True):
        own = substitute(own, {name: wide.var - start})
        value = Select((wide.var - start,), own, value) if value else own
    assert value
    axes = tuple(wide if axis.name == name else axis for axis in first.axes)
    spanned = tuple(axis for axis in first.reduce + axes if axis.name in used)
    weights = Stage.of(f"{first.name}.weights", spanned, value)
    product = Stage.of(f"{first.name}.wide", axes, apply("mul", data, weights.write), first.reduce)
    whole = product.buffer.at(*position(axes))
    changes: dict[Node, list[Stage]] = {
        stage: [Stage(stage.write, stage.axes, substitute(whole, {name: wide.var + start}))]
        for start, (stage, _) in zip(starts, members, strict=True)
    }
    changes[first][:0] = [weights, product]
    return changes


def recomputed(graph: Graph) -> Graph:
    """Give each reader of a cheap stage its own copy, so that only the stage's inputs stay live."""
    nodes: list[list[Node]] = [[node] for node in graph.nodes]
    readers = graph.readers()
    sums = {node.name for node in graph.nodes if isinstance(node, Stage) and node.reduce}
    for at, stage in enumerate(graph.nodes):
        if not isinstance(stage, Stage) or stage.reduce or stage.name in graph.results:
            continue
        sizes = {load.buffer.name: nominal(load.buffer.size_bytes) for load in loads(stage.value)}
        read_bytes = sum(size for name, size in sizes.items() if name not in graph.constants)
        # A stage that follows a sum stays, because it is free as the sum's epilogue.
        if (
            read_bytes > nominal(stage.buffer.size_bytes)
            or sums & stage.reads
            or nodes[at] != [stage]
        ):
            continue
        later = sorted(readers[stage.name])[1:]
        for number, each in enumerate(later if len(later) < _MAX_COPIES else ()):
            if isinstance(reader := nodes[each][-1], Stage):
                name = graph.unused(f"{stage.name}.again{number}")
                copy = replace(stage, write=named(stage.write, name))
                nodes[each][-1:] = copy, _reading(reader, stage.name, name)
    return graph.having(node for some in nodes for node in some)


def _reading(stage: Stage, old: str, new: str) -> Stage:
    return replace(stage, value=replace_loads(stage.value, old, lambda load: named(load, new)))
