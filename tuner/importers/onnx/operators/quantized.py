"""Operators on quantized tensors: ONNX's own, and those that ONNX Runtime's quantizer writes.

Each is read as its float operator, between dequantizing and quantizing.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from nltsp.ir.dtype import DType
from tuner.graph.ops.products import loaded, matmul
from tuner.graph.ops.shapes import concat, repeat, sliced, transpose
from tuner.graph.ops.term import Term, mapped, where
from tuner.graph.quantized.operators import dequantize, extremes, parameter, quantize, rounded
from tuner.importers.onnx.node import OnnxNode, Reader, dtype_of
from tuner.importers.onnx.operators import elementwise, products, reductions, windows

# The defaults of the attributes of ONNX Runtime's operators, which have no schema here.
_DEFAULTS = {"axis": 1, "auto_pad": "NOTSET", "count_include_pad": 0, "group": 1}
_OWN_DEFAULTS: dict[str, dict[str, float]] = {
    "QGemm": {"alpha": 1.0, "transA": 0, "transB": 0},
    "QLinearLeakyRelu": {"alpha": 0.01},
    "QLinearSoftmax": {"axis": -1},
}


def _spread(node: OnnxNode, at: int) -> Term | None:
    """A scale or zero point, broadcast from its granularity: per tensor, per axis or per block."""
    if (given := node.optional(at)) is None or given.size == 1:
        return given and parameter(given)
    if block := node.get("block_size"):
        return sliced(repeat(given, node.axis, block), node.axis, range(node.x.shape[node.axis]))
    return parameter(given, node.axis, node.x.rank)


def _quantize(node: OnnxNode) -> Term:
    scale, zero = _spread(node, 1), _spread(node, 2)
    assert scale
    dtype = zero.dtype if zero else dtype_of(node.get("output_dtype") or onnx.TensorProto.UINT8)
    precision = dtype_of(node["precision"]) if node.get("precision") else scale.dtype
    precision = precision if precision.is_float else DType.FLOAT64
    steps = node.x.cast(precision).wide / scale.cast(precision).wide
    return rounded(steps.cast(precision).wide, zero, dtype)


def _dequantize(node: OnnxNode) -> Term:
    dtype = dtype_of(node["output_dtype"]) if node.get("output_dtype") else node.tensor(1).dtype
    return dequantize(node.x, _spread(node, 1), _spread(node, 2)).cast(dtype)


def _dynamically(x: Term) -> list[Term]:
    """The bytes, the scale and the zero point that fit the tensor's own range."""
    least, most = extremes(x)
    scale = where(most.equals(least), 1, (most - least) / 255).stored
    zero = rounded(0 - least / scale, None, DType.UINT8).stored
    return [quantize(x, scale, zero, DType.UINT8), scale, zero]


def _operand(node: OnnxNode, at: int, scale: int | None, zero: int, axis: int = 0) -> Term:
    """An input, dequantized by two others. Those that are vectors run along the `axis`."""
    q = node.tensor(at)

    def given(position: int | None) -> Term | None:
        if position is None or (found := node.optional(position)) is None:
            return None
        is_placed = found.rank > 1 and found.size != 1
        return loaded(found) if is_placed else parameter(found, axis % max(q.rank, 1), q.rank)

    return dequantize(q, given(scale), given(zero)).stored


def _real(node: OnnxNode, at: int, axis: int = 0) -> Term:
    """An input, dequantized by the two that follow it."""
    return _operand(node, at, at + 1, at + 2, axis)


def _result(node: OnnxNode, y: Term, at: int, like: int = 0) -> Term:
    """A result, quantized by the scale at `at` and the zero point after it."""
    zero = node.optional(at + 1)
    dtype = (zero or node.tensor(like)).dtype
    return quantize(y.stored, parameter(node.tensor(at)), zero and parameter(zero), dtype)


def _as_floats(node: OnnxNode, reader: Reader, *inputs: Term, **named: Any) -> Term:
    """The result of a float operator with this node's attributes, in either order of axes."""
    x, is_turned = inputs[0], node.get("channels_last")
    x = transpose(x, [0, -1, *range(1, x.rank - 1)]).stored if is_turned else x
    y: Term = reader(replace(node, inputs=[x, *inputs[1:]], named={**node.named, **named}))
    return transpose(y.stored, [0, *range(2, y.rank), 1]) if is_turned else y


def _bias(node: OnnxNode, at: int) -> list[Term]:
    """Any int32 bias of a product, whose scale is that of the sums."""
    if (bias := node.optional(at)) is None:
        return []
    scale = parameter(node.tensor(1)) * parameter(node.tensor(4))
    return [dequantize(bias, scale, None).stored]


def _linear_convolution(node: OnnxNode) -> Term:
    operands = _real(node, 0), _real(node, 3), *_bias(node, 8)
    return _result(node, _as_floats(node, windows.READERS["Conv"], *operands), 6)


def _gemm(node: OnnxNode) -> Term:
    operands = _real(node, 0), _real(node, 3, 0 if node["transB"] else 1), *_bias(node, 6)
    y = _as_floats(node, products.READERS["Gemm"], *operands, beta=node["alpha"])
    return _result(node, y, 7) if node.optional(7) else y


def _with_bias(y: Term, bias: Term | None) -> Term:
    return y + bias.wide if bias else y


def _product_to_floats(node: OnnxNode) -> Term:
    y = matmul(_operand(node, 0, 2, 4, -1), _operand(node, 1, 3, 5, -1))
    return _with_bias(y, node.optional(6)).cast(node.tensor(2).dtype)


def _dynamic_product(node: OnnxNode) -> Term:
    x = dequantize(*_dynamically(node.x)).stored
    return _with_bias(matmul(x, _operand(node, 1, 2, 3, -1)), node.optional(4))


def _unary(reader: Reader, node: OnnxNode) -> Term:
    return _result(node, _as_floats(node, reader, _real(node, 0)), 3)


def _binary(op: str, node: OnnxNode) -> Term:
    return _result(node, mapped(op, _real(node, 0), _real(node, 3)), 6)


def _softmax(node: OnnxNode) -> Term:
    return _unary(reductions.READERS["Softmax"], replace(node, version=node["opset"]))


def _concat(node: OnnxNode) -> Term:
    parts = [_result(node, _real(node, at), 0, at).stored for at in range(2, len(node.inputs), 3)]
    return concat(parts, node["axis"])


READERS: dict[str, Reader] = {
    "ConvInteger": lambda n: _as_floats(
        n, windows.READERS["Conv"], _operand(n, 0, None, 2), _operand(n, 1, None, 3)
    ),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda n: _dynamically(n.x),
    "MatMulInteger": lambda n: matmul(_operand(n, 0, None, 2, -2), _operand(n, 1, None, 3, -1)),
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": lambda n: _result(n, matmul(_real(n, 0, -2), _real(n, 3, -1)), 6),
    "QuantizeLinear": _quantize,
}


def _with_defaults(name: str, node: OnnxNode) -> Any:
    named = {**_DEFAULTS, **_OWN_DEFAULTS.get(name, {}), **node.named}
    return _OF_THE_RUNTIME[name](replace(node, named=named))


_OF_THE_RUNTIME: dict[str, Reader] = {
    **{name: READERS[name] for name in ("DequantizeLinear", "QLinearConv", "QuantizeLinear")},
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulIntegerToFloat": _product_to_floats,
    "QGemm": _gemm,
    "QLinearAdd": partial(_binary, "add"),
    "QLinearAveragePool": partial(_unary, windows.READERS["AveragePool"]),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": partial(_unary, reductions.READERS["GlobalAveragePool"]),
    "QLinearLeakyRelu": partial(_unary, elementwise.READERS["LeakyRelu"]),
    "QLinearMul": partial(_binary, "mul"),
    "QLinearSigmoid": partial(_unary, elementwise.READERS["Sigmoid"]),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": lambda n: _result(n, where(n.x, _real(n, 1), _real(n, 4)), 7, 1),
}
# The operators of ONNX Runtime's domain.
OTHERS: dict[str, Reader] = {name: partial(_with_defaults, name) for name in _OF_THE_RUNTIME}
