"""Common subexpressions: the nodes that a printer computes once, into variables."""

from collections import Counter
from collections.abc import Container

from nltsp.ir.values.nodes import Apply, Select, Value, operands_first
from nltsp.ir.values.queries import may_trap

# Python, C's compilers and our own printers all recurse into nested expressions.
_MAX_NESTING = 48


def sides(node: Value) -> tuple[Value, ...]:
    """The two branches of a node that must evaluate only one of them, or () for other nodes."""
    if isinstance(node, Select):
        return node.operands
    if isinstance(node, Apply) and node.op == "select" and may_trap(node):
        return node.args[1:]
    return ()


def shared(whole: Value, known: Container[Value]) -> list[Value]:
    """The nodes that need variables, operands first: those that repeat or that nest too deep.

    Only nodes that are always evaluated are listed, so a printer asks again inside each of two
    `sides`. The `known` nodes have variables already. A padded load gets none, because it costs no
    more than a load.
    """
    nodes = [n for n in operands_first(whole, known.__contains__) if n.operands and n not in known]
    uses = Counter(operand for node in nodes for operand in node.operands)
    # For each node, a bit for every node that is evaluated whenever it is.
    needs, nesting, wanted = dict[Value, int](), dict[Value, int](), list[tuple[int, Value]]()
    for at, node in enumerate(nodes):
        either = sides(node)
        bits = needs.get(either[0], 0) & needs.get(either[1], 0) if either else 0
        for operand in node.operands[: len(node.operands) - len(either)]:
            bits |= needs.get(operand, 0)
        needs[node] = bits | 1 << at
        nesting[node] = 1 + max(nesting.get(operand, 0) for operand in node.operands)
        is_element = isinstance(node, Select) and not any(x.operands for x in node.operands)
        if (uses[node] > 1 and not is_element) or nesting[node] > _MAX_NESTING:
            wanted.append((at, node))
            nesting[node] = 0
    return [node for at, node in wanted if needs[whole] >> at & 1 and node is not whole]
