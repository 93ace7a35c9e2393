"""Ask what an expression has in it."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from nltsp.ir.index import Index
from nltsp.ir.operators import Trait, having
from nltsp.ir.values.nodes import (
    Apply,
    Gather,
    IndexValue,
    Load,
    Select,
    Several,
    Value,
    operands_first,
)

T = TypeVar("T")
_DIVISIONS = having(Trait.DIVIDES)
_MAX_SPELT_OUT = 2048


def walk(value: Value) -> list[Value]:
    """Every node once, in pre-order."""
    if not value.operands:
        return [value]
    return [value, *_descendants(value)]


# Rules ask many questions about the same few formulas.
@lru_cache(maxsize=1 << 8)
def _descendants(value: Value) -> tuple[Value, ...]:
    found, waiting = dict[Value, None](), [*reversed(value.operands)]
    while waiting:
        count, node = len(found), waiting.pop()
        found[node] = None
        if len(found) > count:
            waiting += reversed(node.operands)
    return tuple(found)


def fold(value: Value, compute: Callable[[Value, list[T]], T]) -> T:
    """Compute a result for each node from its operands' results, which are freed once used."""
    nodes, results = operands_first(value), dict[Value, T]()
    uses = Counter(operand for node in nodes for operand in node.operands)
    for node in nodes:
        results[node] = compute(node, [results[operand] for operand in node.operands])
        for operand in node.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del results[operand]
    return results[value]


def spelt_out(value: Value, first_branches: bool = False) -> list[Value] | None:
    """The nodes of the expression as a tree, with repeats, or None if there are too many.

    With `first_branches`, the `otherwise` of each `Select` is left out.
    """
    found, waiting = list[Value](), [value]
    while waiting and len(found) < _MAX_SPELT_OUT:
        found.append(node := waiting.pop())
        waiting += [node.then] if first_branches and type(node) is Select else node.operands[::-1]
    return None if waiting else found


def occurrences(value: Value, first_branches: bool = False) -> list[Value]:
    """The nodes that the cost model counts: one for each use, as in its training data.

    A node counts only once in an expression that is too long to spell out, and among `Several`
    values, because there it is computed once.
    """
    if isinstance(value, Several):
        return walk(value)
    return spelt_out(value, first_branches) or walk(value)


def loads(value: Value) -> list[Load]:
    """The distinct loads in the value, without its gathers."""
    return [node for node in walk(value) if isinstance(node, Load)]


def gathers(value: Value) -> list[Gather]:
    return [node for node in walk(value) if isinstance(node, Gather)]


def accesses(value: Value) -> list[Load]:
    """The value's `loads` and the places of its `gathers`, which name every buffer it reads."""
    nodes = (node.place if isinstance(node, Gather) else node for node in walk(value))
    return [node for node in nodes if isinstance(node, Load)]


def load_occurrences(value: Value) -> list[Load]:
    return [node for node in occurrences(value) if isinstance(node, Load)]


def may_trap(value: Value) -> bool:
    """Whether the value divides by an integer that is read from memory, and so could be zero."""
    divisions = (n for n in walk(value) if isinstance(n, Apply) and n.op in _DIVISIONS)
    return any(node.dtype.is_integer and accesses(node.args[1]) for node in divisions)


def non_address_indices(value: Value) -> list[Index]:
    """The guards of the value's `Select`s, and the indices of its `IndexValue`s."""
    nodes = walk(value)
    guards = [guard for node in nodes if isinstance(node, Select) for guard in node.guards]
    return guards + [node.index for node in nodes if isinstance(node, IndexValue)]


def names(value: Value) -> frozenset[str]:
    """The variables that the value depends on."""
    indices = list[Index]()
    for node in walk(value):
        if isinstance(node, Load):
            indices += node.index
        elif isinstance(node, Select):
            indices += node.guards
        elif isinstance(node, IndexValue):
            indices.append(node.index)
        elif isinstance(node, Gather):
            indices += node.place.index
    return frozenset().union(*(index.names for index in indices))
