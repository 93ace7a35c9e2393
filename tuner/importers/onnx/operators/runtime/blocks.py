"""Weights of a few bits, with a scale and a zero point for each block of a row."""

from nltsp.ir.dtype import DType
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.arithmetic import shift
from tuner.graph.ops.lookups import take
from tuner.graph.ops.products import matmul
from tuner.graph.ops.shapes import axis_of, repeat, reshape, sliced, transpose
from tuner.graph.ops.term import Term, counting
from tuner.importers.onnx.node import OnnxNode, Reader
from tuner.importers.onnx.operators.runtime.limits import knowing


def _unpacked(x: Term, bits: int) -> Term:
    """The numbers in the bytes of the last axis, each in a byte. The low bits come first."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"its weights have {bits} bits, and not 2, 4 or 8")
    if bits == 8:
        return x
    shape = (*x.shape, 8 // bits)
    places = counting(x.builder, shape, -1, DType.INT32).cast(x.dtype) * bits
    numbers = shift(x.viewed(shape, lambda place: place[:-1]), places, left=False) & 2**bits - 1
    return reshape(numbers, (*x.shape[:-1], x.shape[-1] * shape[-1]))


def _floats(steps: Term, scales: Term, zeros: Term | float, block: int, axis: int) -> Term:
    def spread(x: Term) -> Term:
        return sliced(repeat(x, axis, block), axis, range(steps.shape[axis])).cast(DType.FLOAT32)

    offsets = spread(zeros) if isinstance(zeros, Term) else zeros
    return (steps.cast(DType.FLOAT32) - offsets) * spread(scales)


def _product(node: OnnxNode) -> Term:
    knowing(node, "K N accuracy_level bits block_size", (0, 1, 2, 3, 5), weight_prepacked=0)
    columns, bits = node["N"], node.get("bits", 4)

    def by_column(x: Term) -> Term:
        return reshape(x, (columns, x.size // columns))

    steps = sliced(_unpacked(by_column(node.tensor(1)), bits), 1, range(node["K"]))
    if zeros := node.optional(3):
        zeros = by_column(zeros) if zeros.is_float else _unpacked(by_column(zeros), bits)
    scales = by_column(node.tensor(2))
    weights = _floats(steps, scales, zeros or 2 ** (bits - 1), node["block_size"], 1)
    y, bias = matmul(node.x, transpose(weights.cast(node.x.dtype), [1, 0])), node.optional(5)
    return (y + bias.wide if bias else y).cast(node.x.dtype)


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
