"""The operators that turn floats into small integers and back, each by itself.

A network that multiplies quantized activations is refused as a whole.
"""

import numpy as np
import onnx

from nltsp.ir.dtype import DType
from tuner.graph.ops.arithmetic import clamp, is_nan
from tuner.graph.ops.products import matmul
from tuner.graph.ops.shapes import along, repeat, reshape, sliced, unsqueeze
from tuner.graph.ops.term import Term, mapped, where
from tuner.importers.onnx.node import OnnxNode, Reader, dtype_of

_CONVERSIONS = ("QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger")
# These begin the names of ONNX's other operators on quantized tensors, and of ONNX Runtime's own.
_FUSED = (
    "ConvInteger",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "GatherBlockQuantized",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QAttention",
    "QGemm",
    "QLinear",
)


def quantized_operators(graph: onnx.GraphProto) -> list[str]:
    """The types of the operators that make the graph a quantized network, if it is one.

    It is not if only its weights are stored as integers, or if only its activations are rounded.
    """
    makers = {name: node for node in graph.node for name in node.output}
    weights, found = {tensor.name for tensor in graph.initializer}, list[str]()

    def conversions(name: str) -> list[onnx.NodeProto]:
        """The last one or two nodes on the way to a value, as far as they are conversions."""
        if (node := makers.get(name)) is None or node.op_type not in _CONVERSIONS or not node.input:
            return []
        before = makers.get(node.input[0])
        return [before, node] if before and before.op_type in _CONVERSIONS else [node]

    for node in graph.node:
        if node.op_type.startswith(_FUSED):
            found.append(node.op_type)
        elif node.op_type in _PRODUCTS:
            ways = [conversions(name) for name in node.input[:2]]
            firsts = [way[0] for way in ways if way]
            rounds = any(
                n.op_type != "DequantizeLinear" and weights.isdisjoint(n.input[:1]) for n in firsts
            )
            if rounds and (all(ways) or node.op_type == "MatMulInteger"):
                found += [*(each.op_type for way in ways for each in way), node.op_type]
    return [*dict.fromkeys(found)]


def _spread(node: OnnxNode, given: Term) -> Term:
    """A scale or zero point, broadcast from its granularity: per tensor, per axis or per block."""
    if given.size == 1:
        return reshape(given, ())
    if block := node.get("block_size"):
        return sliced(repeat(given, node.axis, block), node.axis, range(node.x.shape[node.axis]))
    return along(given, node.axis, node.x.rank)


def _quantize(node: OnnxNode) -> Term:
    scale, zero = _spread(node, node.tensor(1)), node.optional(2)
    dtype = zero.dtype if zero else dtype_of(node.get("output_dtype") or onnx.TensorProto.UINT8)
    precision = dtype_of(node["precision"]) if node.get("precision") else scale.dtype
    precision = precision if precision.is_float else DType.FLOAT64
    steps = (node.x.cast(precision).wide / scale.cast(precision).wide).cast(precision).wide
    whole = mapped("nearbyint", steps)
    if zero:
        whole = whole + _spread(node, zero).cast(whole.dtype)
    limits = np.iinfo(dtype)
    whole = clamp(whole, limits.min, limits.max).stored
    return where(is_nan(whole), limits.min, whole).cast(dtype)


def _dequantize(node: OnnxNode) -> Term:
    scale, steps = _spread(node, node.tensor(1)), node.x.cast(DType.INT32)
    if zero := node.optional(2):
        steps = steps - _spread(node, zero).cast(DType.INT32)
    dtype = dtype_of(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    return (steps.cast(scale.wide.dtype) * scale.wide).cast(dtype)


def _integer_product(node: OnnxNode) -> Term:
    a, b = (node.tensor(at).cast(DType.INT32) for at in (0, 1))
    if zero := node.optional(2):
        a = a - (unsqueeze(zero, [-1]) if zero.rank == 1 < zero.size else zero).cast(DType.INT32)
    if zero := node.optional(3):
        b = b - zero.cast(DType.INT32)
    return matmul(a, b)


READERS: dict[str, Reader] = {
    "DequantizeLinear": _dequantize,
    "MatMulInteger": _integer_product,
    "QuantizeLinear": _quantize,
}
