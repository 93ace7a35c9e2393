"""Weights of a few bits, with a scale and a zero point for each block of a row."""

from nltsp.ir.dtype import DType
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.lookups import take
from tuner.graph.ops.shapes import axis_of, repeat, reshape, sliced
from tuner.graph.ops.term import Term
from tuner.graph.quantized.blocks import WeightsInBlocks, fields
from tuner.importers.onnx.node import OnnxNode, Reader
from tuner.importers.onnx.operators.runtime.limits import knowing

# The `accuracy_level` at which a product may round its inputs to 8 bits.
_ALLOWS_BYTES = 4


def _unpacked(x: Term, bits: int) -> Term:
    """The numbers in the bytes of the last axis, each in a byte. The low bits come first."""
    y = fields(x, bits)
    return reshape(y, (*x.shape[:-1], x.shape[-1] * y.shape[-1]))


def _floats(steps: Term, scales: Term, zeros: Term | float, block: int, axis: int) -> Term:
    def spread(x: Term) -> Term:
        return sliced(repeat(x, axis, block), axis, range(steps.shape[axis])).cast(DType.FLOAT32)

    offsets = spread(zeros) if isinstance(zeros, Term) else zeros
    return (steps.cast(DType.FLOAT32) - offsets) * spread(scales)


def _product(node: OnnxNode) -> Term:
    knowing(node, "K N accuracy_level bits block_size", (0, 1, 2, 3, 5), weight_prepacked=0)
    columns, bits, block = node["N"], node.get("bits", 4), node["block_size"]
    blocks = -(-node.builder.same(node["K"], node.x.shape[-1]) // block)

    def by_column(x: Term) -> Term:
        return reshape(x, (columns, x.size // columns))

    if zeros := node.optional(3):
        zeros = by_column(zeros) if zeros.is_float else _unpacked(by_column(zeros), bits)
        zeros = sliced(zeros, 1, range(blocks))
    steps = reshape(node.tensor(1), (columns, blocks, block * bits // 8))
    weights = WeightsInBlocks(steps, bits, by_column(node.tensor(2)), zeros)
    y = weights.times(node.x, in_bytes=node.get("accuracy_level") == _ALLOWS_BYTES)
    return (y + bias.wide if (bias := node.optional(5)) else y).cast(node.x.dtype)


def _lookup(node: OnnxNode) -> Term:
    """Look the rows up first, so that the table stays as small as it is."""
    knowing(node, "bits block_size gather_axis quantize_axis", range(4))
    table, indices, scales = map(node.tensor, range(3))
    rows = axis_of(table, node.get("gather_axis", 0))
    if rows >= (axis := axis_of(table, node.get("quantize_axis", 1))):
        raise UnsupportedError("its blocks do not lie inside the rows that it looks up")
    # A table whose type has 4 bits has become one of int8, and its zero is 0.
    is_packed = table.dtype is DType.UINT8
    bits = node.get("bits", 4) if is_packed else 8

    def picked(x: Term) -> Term:
        return take(x, rows, indices, wraps=True)

    given = node.optional(3)
    zeros = _unpacked(picked(given), bits) if given else 2 ** (bits - 1) * is_packed
    steps, block = _unpacked(picked(table), bits), node.get("block_size", 128)
    return _floats(steps, picked(scales), zeros, block, axis + indices.rank - 1).cast(scales.dtype)


READERS: dict[str, Reader] = {"GatherBlockQuantized": _lookup, "MatMulNBits": _product}
