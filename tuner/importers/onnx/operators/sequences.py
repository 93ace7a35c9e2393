"""Sequences and optionals. They exist only while the graph is read."""

from nltsp.ir.dtype import DType
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.shapes import concat, reshape, unsqueeze, with_extent
from tuner.graph.ops.term import Term, full
from tuner.importers.onnx.node import OnnxNode, Reader
from tuner.importers.onnx.operators.shapes import even_sizes, split


def _position(node: OnnxNode, last: int) -> int:
    count, position = len(node.inputs[0]), int(node.number("position", last))
    if not -count <= position <= last:
        raise UnsupportedError(f"a sequence of {count} has no position {position}")
    return position + count if position < 0 else position


def _insert(node: OnnxNode) -> tuple[Term, ...]:
    at = _position(node, len(items := node.inputs[0]))
    return (*items[:at], node.tensor(1), *items[at:])


def _erase(node: OnnxNode) -> tuple[Term, ...]:
    at = _position(node, len(items := node.inputs[0]) - 1)
    return (*items[:at], *items[at + 1 :])


def _split(node: OnnxNode) -> tuple[Term, ...]:
    x, axis, sizes = node.x, node.axis, node.get("split", 1)
    parts = split(x, axis, sizes if isinstance(sizes, list) else even_sizes(x.shape[axis], sizes))
    if node.optional(1) or node["keepdims"]:
        return tuple(part.stored for part in parts)
    return tuple(reshape(part, with_extent(x.shape, axis)).stored for part in parts)


def _concat(node: OnnxNode) -> Term:
    parts, axis = node.inputs[0], node["axis"]
    return concat([unsqueeze(part, [axis]) for part in parts] if node["new_axis"] else parts, axis)


READERS: dict[str, Reader] = {
    "ConcatFromSequence": _concat,
    "Optional": lambda n: n.inputs[0] if n.inputs else None,
    "OptionalGetElement": lambda n: n.inputs[0],
    "OptionalHasElement": lambda n: full(
        n.builder, (), any(value is not None for value in n.inputs), DType.BOOL
    ),
    "SequenceAt": lambda n: n.inputs[0][_position(n, len(n.inputs[0]) - 1)],
    "SequenceConstruct": lambda n: tuple(n.inputs),
    "SequenceEmpty": lambda _: (),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda n: full(n.builder, (), len(n.inputs[0]), DType.INT64),
    "SplitToSequence": _split,
}
