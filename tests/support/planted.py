"""Faults of the kinds that compilers have. Each rewrites values, in a graph or in a program."""

from dataclasses import replace
from math import inf

from nltsp.ir.algorithm import Stage
from nltsp.ir.nest import For, Nest
from nltsp.ir.values.nodes import Apply, Const, Load, Select, apply, cast
from nltsp.ir.values.queries import names
from nltsp.ir.values.rewriting import rewrite


def in_graph(change):
    """From a change to each node of a value, one to a graph."""

    def changed(node):
        return replace(node, value=rewrite(node.value, change)) if isinstance(node, Stage) else node

    return lambda graph: replace(graph, nodes=tuple(map(changed, graph.nodes)))


def in_nodes(change):
    """From a change to each loop and statement, one to a program."""

    def changed(node):
        is_loop = isinstance(node, For)
        return change(replace(node, body=tuple(map(changed, node.body))) if is_loop else node)

    return lambda p: replace(p, body=tuple(map(changed, p.body))) if isinstance(p, Nest) else p


def in_program(change):
    """From a change to each node of a value, one to a program."""
    return in_nodes(
        lambda n: n if isinstance(n, For) else replace(n, value=rewrite(n.value, change))
    )


def operation(op, change):
    """`change` takes the operands of each such operation."""
    return lambda node: change(*node.args) if isinstance(node, Apply) and node.op == op else node


def number(old, new):
    def change(node):
        is_it = isinstance(node, Const) and (
            node.number == old or abs(node.number / old - 1) < 1e-6
        )
        return Const(new, node.dtype) if is_it else node

    return change


def through(narrow, dtype):
    """Each load of that type passes through a narrower one."""
    return lambda n: cast(cast(n, narrow), dtype) if isinstance(n, Load) and n.dtype == dtype else n


def compared(op, a, b):
    return Apply(op, (a, b), "bool")


max_that_drops_nan = operation(
    "max", lambda a, b: Apply("select", (compared("gt", a, b), a, b), a.dtype)
)
finite_identity = number(-inf, -3.4e38)


def rounding_away_from_zero(node):
    if not (isinstance(node, Apply) and node.op in ("round", "nearbyint")):
        return node
    (x,) = node.args
    return apply("trunc", apply("add", x, apply("copysign", Const(0.5, x.dtype), x)))


def padding_one_too_wide(node):
    if not isinstance(node, Select):
        return node
    return replace(node, guards=(node.guards[0] - 1, *node.guards[1:]))


def dropped_guard(node):
    """One on an axis that the address lacks, so that nothing is read outside an array."""
    if not isinstance(node, Select):
        return node
    needed = tuple(guard for guard in node.guards if guard.names & names(node.then))
    return replace(node, guards=needed) if needed else node.then


def mean_of_squares(a, b):
    """Summed, x² - mean² is the variance too."""
    if not (a == b and isinstance(a, Apply) and a.op == "sub"):
        return apply("mul", a, b)
    return apply("sub", *(apply("mul", each, each) for each in a.args))


def unshifted_exp(x):
    return apply("exp", x.args[0] if isinstance(x, Apply) and x.op == "sub" else x)


def last_of_ties(graph):
    """Of the positions that hold the maximum."""

    def changed(node):
        if not isinstance(node, Stage) or node.operation:
            return node
        step = rewrite(node.combine.step, operation("lt", lambda a, b: compared("gt", a, b)))
        return replace(node, combine=replace(node.combine, step=step))

    return replace(graph, nodes=tuple(map(changed, graph.nodes)))


def constants(change):
    def changed(graph):
        arrays = {k: change(a) if a.ndim == 2 else a for k, a in graph.constants.items()}
        return replace(graph, constants=arrays)

    return changed


def sums_in(dtype):
    """A program's running totals are rounded to that type."""

    def change(node):
        if isinstance(node, For) or node.combine != "add":
            return node
        return replace(node, value=cast(cast(node.stored, dtype), node.value.dtype), combine=None)

    return in_nodes(change)


def unwritten_last_element(program):
    last = program.outputs[0]

    def change(node):
        if isinstance(node, For) or node.write.buffer.name != last.name:
            return node
        return replace(node, guards=(*node.guards, int(last.size) - 2 - node.write.address))

    return in_nodes(change)(program)


def short_loop(extent):
    def change(node):
        is_it = isinstance(node, For) and int(node.extent) == extent
        return replace(node, extent=node.extent - 1) if is_it else node

    return in_nodes(change)


def totals_that_start_at(start):
    def change(node):
        is_zero = not isinstance(node, For) and node.value == Const(0, "float32")
        return replace(node, value=Const(start, "float32")) if is_zero else node

    return in_nodes(change)
