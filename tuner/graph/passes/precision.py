"""Lower the operands of a float32 network's products to a narrower type. Sums stay in float32."""

from dataclasses import replace

from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer, Const, Load, Select, Value, apply, cast
from nltsp.ir.values.queries import walk
from nltsp.ir.values.rewriting import rewrite
from nltsp.schedule.patterns import factors, is_weight, long_axes, only_in
from tuner.graph.graph import Graph, Node, Opaque, written
from tuner.graph.passes.cleaning import simplified
from tuner.graph.recurrent.cells import RECURRENCE
from tuner.graph.views import copy_of, shape_of, undivided


def lowered(graph: Graph, dtype: DType) -> Graph | None:
    """The graph with each product's operands rounded where they are computed, before any views.

    It is None if the graph has no product in float32.
    """
    graph = simplified(graph)
    constants, nodes, done = dict(graph.constants), list[Node](), set[str]()
    stages = graph.elementwise()
    shapes = {b.name: b for b in (*graph.inputs, *(b for n in graph.nodes for b in written(n)))}

    def narrow(value: Value) -> Value:
        if isinstance(value, Const):
            return replace(value, dtype=dtype)
        if not isinstance(value, Load):
            return value
        if (name := f"{(old := value.buffer.name)}.{dtype}") not in done:
            done.add(name)
            if old in constants:
                constants[name] = constants[old].astype(dtype.numpy)
            elif old in stages and _only_moves(stages[old].value):
                nodes.append(Stage.of(name, stages[old].axes, rewrite(stages[old].value, narrow)))
            else:
                copy = copy_of(shapes[old], name, shape_of(shapes[old]))
                nodes.append(Stage.of(name, copy.axes, cast(copy.value, dtype)))
        return Buffer(name, dtype, value.buffer.shape).at(*value.index)

    exact = _before_recurrences(graph)
    for node in graph.nodes:
        if isinstance(node, Stage) and node.name not in exact and _gains(node, graph):
            operands = [cast(narrow(each), DType.FLOAT32) for each in factors(node)]
            node = replace(node, value=apply("mul", *operands))
        nodes.append(node)
    return replace(graph, constants=constants).having(nodes) if done else None


def _before_recurrences(graph: Graph) -> set[str]:
    """The buffers from each recurrent layer's product to its steps, which magnify any rounding."""
    found, stages = set[str](), graph.elementwise()
    for node in reversed(graph.nodes):
        if isinstance(node, Opaque):
            if node.function.reason == RECURRENCE:
                found.add(node.inputs[0].name)
        elif node.name in found and node.name in stages:
            found |= {each.buffer.name for each in walk(node.value) if isinstance(each, Load)}
    return found


def _only_moves(value: Value) -> bool:
    """Whether the value is a view or a padding, which gives the same if it comes after rounding."""
    nodes = walk(value)
    is_plain = all(isinstance(n, Load | Select) or n == Const(0, n.dtype) for n in nodes)
    return is_plain and sum(isinstance(node, Load) for node in nodes) == 1


def _gains(stage: Stage, graph: Graph) -> bool:
    """Whether the stage is a matrix product or a convolution. A depthwise one gains nothing."""
    operands = factors(stage := undivided(stage))
    if not operands or not all(isinstance(x, Load) and x.dtype is DType.FLOAT32 for x in operands):
        return False
    data, weights = sorted(operands, key=lambda each: is_weight(each, graph.constants))
    long = long_axes(stage.axes)
    has_rows = is_weight(weights, graph.constants) or only_in(data, weights, long)
    return bool(has_rows and only_in(weights, data, long))
