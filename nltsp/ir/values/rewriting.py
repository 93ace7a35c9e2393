"""Make one expression from another."""

import operator
from collections.abc import Callable
from dataclasses import replace

from nltsp.ir.index import Index
from nltsp.ir.values.nodes import (
    Compound,
    Gather,
    IndexValue,
    Load,
    Select,
    Value,
    operands_first,
)


def rewrite(
    value: Value, change: Callable[[Value], Value], stop: Callable[[Value], bool] | None = None
) -> Value:
    """Apply `change` once to every node, operands first. `stop` is as in `operands_first`."""
    if not value.operands:
        return change(value)
    changed = dict[Value, Value]()
    for node in operands_first(value, stop):
        new = node
        if isinstance(node, Compound) and not (stop and stop(node)):
            operands = tuple([changed[operand] for operand in node.operands])
            if any(map(operator.is_not, operands, node.operands)):
                new = node.of(node.label, operands)
        changed[node] = change(new)
    return changed[value]


def replace_loads(value: Value, name: str, change: Callable[[Load], Value]) -> Value:
    """Apply `change` to every load of the buffer `name`."""
    return rewrite(
        value, lambda n: change(n) if isinstance(n, Load) and n.buffer.name == name else n
    )


def substitute_load(load: Load, values: dict[str, Index]) -> Load:
    buffer = load.buffer
    if all(index.names.isdisjoint(values) for index in (*load.index, *buffer.shape)):
        return load
    if any(extent.names for extent in buffer.shape):
        buffer = replace(buffer, shape=substitute_all(buffer.shape, values))
    return Load(buffer, substitute_all(load.index, values))


def substitute(value: Value, values: dict[str, Index]) -> Value:
    """Replace variables and holes in every index, guard and shape."""

    def change(node: Value) -> Value:
        if isinstance(node, Load):
            return substitute_load(node, values)
        if isinstance(node, IndexValue):
            return replace(node, index=node.index.substitute(values))
        if isinstance(node, Select):
            return replace(node, guards=substitute_all(node.guards, values))
        if isinstance(node, Gather):
            return replace(node, place=substitute_load(node.place, values))
        return node

    return rewrite(value, change)


def substitute_all(indices: tuple[Index, ...], values: dict[str, Index]) -> tuple[Index, ...]:
    return tuple(index.substitute(values) for index in indices)
