"""Fingerprints: short hashes by which stored records identify nests and stages.

What is hashed is listed here, so a new field elsewhere changes no fingerprint. If such a field
changes what a program does, add it here only for the programs that use it, so that all others keep
their fingerprints. Raise `VERSION` only if fingerprints change for unchanged programs.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace

from nltsp.ir.algorithm import Axis, Reducer, Stage
from nltsp.ir.index import Factor, Index
from nltsp.ir.nest import Nest, Node, Store, Until
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import (
    Apply,
    Buffer,
    Const,
    Gather,
    IndexValue,
    Load,
    Scatter,
    Select,
    Several,
    Value,
    numbered,
)

# Version 1, which release 0.1.0 wrote, was a bare hash.
VERSION = 2
# The prefix starts with a letter, so that the store never mistakes a task's name for a size.
_PREFIX = f"v{VERSION}-"


def of_nest(nest: Nest) -> str:
    arrays = [[*map(_buffer, each)] for each in (nest.inputs, nest.outputs)]
    options = [[name, _index(value)] for name, value in nest.options]
    parts = [[*map(_node, each)] for each in (nest.setup, nest.body)]
    # The last list is always empty, and stays so that stored fingerprints still match.
    return of_data([arrays, parts, options, []])


def of_stages(inputs: Iterable[Buffer], stages: Iterable[Stage]) -> str:
    return of_data([[*map(_buffer, inputs)], [*map(_stage, stages)]])


def of_data(data: object) -> str:
    """The fingerprint of anything that JSON can hold."""
    return _PREFIX + hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]


def is_current(fingerprint: str) -> bool:
    """Whether the fingerprint has the current version. Only then does a mismatch mean a change."""
    return fingerprint.startswith(_PREFIX)


def _stage(stage: Stage) -> object:
    axes = [[*map(_axis, each)] for each in (stage.axes, stage.reduce)]
    store, combine = Store.of(stage.writes, stage.value, stage.guards), stage.combine
    if isinstance(combine, Reducer):
        return [axes, _node(store), [*map(_value, (*combine.start, combine.step, combine.result))]]
    return [axes, _node(replace(store, combine=combine if stage.reduce else None))]


def _axis(axis: Axis) -> object:
    return [axis.name, _index(Index.of(axis.extent)) if varies(axis.extent) else axis.extent]


def _node(node: Node) -> object:
    if isinstance(node, Store):
        ahead = node.prefetch and [node.prefetch.buffer, _index(node.prefetch.ahead_bytes)]
        values = map(_value, (*node.writes, node.value))
        plain = ["store", *values, _indices(node.guards), node.combine, ahead]
        return [*plain, node.intrinsic] if node.intrinsic else plain
    head = [node.kind.value, node.var, _index(node.extent), node.binding]
    if isinstance(node, Until):
        head.append(_value(node.stop))
    return [*head, [*map(_node, node.body)]]


def _value(value: Value) -> object:
    return [[*_label(node), *operands] for node, operands in numbered(value)]


def _label(node: Value) -> list[object]:
    match node:
        case Const():
            number = float(node.number).hex() if node.dtype.is_float else int(node.number)
            return ["const", node.dtype, number]
        case Load():
            return ["load", _buffer(node.buffer), _indices(node.index)]
        case IndexValue():
            return ["index", node.dtype, _index(node.index)]
        case Select():
            return ["where", _indices(node.guards)]
        case Apply():
            return ["apply", node.op, node.dtype]
        case Gather():
            return ["gather", _label(node.place), node.dimension]
        case Scatter():
            return ["scatter", node.dimension]
        case Several():
            return ["several"]


def _buffer(buffer: Buffer) -> object:
    return [buffer.name, buffer.dtype, _indices(buffer.shape), buffer.scope]


def _indices(indices: Iterable[Index]) -> object:
    return [*map(_index, indices)]


def _index(index: Index) -> object:
    return [[int(weight), *map(_factor, monomial)] for monomial, weight in index.terms]


def _factor(factor: Factor) -> object:
    if isinstance(factor, str):
        return factor
    return [factor.op, _index(factor.left), _index(factor.right)]
