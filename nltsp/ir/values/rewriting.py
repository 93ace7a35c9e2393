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


def reindexed_load(load: Load, change: Callable[[Index], Index]) -> Load:
    buffer = load.buffer
    if any(extent.names for extent in buffer.shape):
        buffer = buffer.resized(change)
    return Load(buffer, tuple(map(change, load.index)))


def reindexed(value: Value, change: Callable[[Index], Index]) -> Value:
    """Apply `change` to every index, guard and shape that is not constant."""
    return _reindexed(value, change, lambda load: reindexed_load(load, change))


def substitute_load(load: Load, values: dict[str, Index]) -> Load:
    if all(index.names.isdisjoint(values) for index in (*load.index, *load.buffer.shape)):
        return load
    return reindexed_load(load, lambda index: index.substitute(values))


def substitute(value: Value, values: dict[str, Index]) -> Value:
    """Replace variables, holes and sizes in every index, guard and shape."""
    return _reindexed(value, lambda i: i.substitute(values), lambda x: substitute_load(x, values))


def _reindexed(
    value: Value, change: Callable[[Index], Index], moved: Callable[[Load], Load]
) -> Value:
    def changed(node: Value) -> Value:
        if isinstance(node, Load):
            return moved(node)
        if isinstance(node, IndexValue):
            return replace(node, index=change(node.index))
        if isinstance(node, Select):
            return replace(node, guards=tuple(map(change, node.guards)))
        if isinstance(node, Gather):
            return replace(node, place=moved(node.place))
        return node

    return rewrite(value, changed)


def substitute_all(indices: tuple[Index, ...], values: dict[str, Index]) -> tuple[Index, ...]:
    return tuple(index.substitute(values) for index in indices)
