"""The operators that quantize and dequantize in PyTorch's exported graphs."""

import numpy as np
import torch

from nltsp.ir.dtype import DType
from tuner.graph.builder import checked_dtype
from tuner.graph.ops.arithmetic import maximum
from tuner.graph.ops.products import matmul
from tuner.graph.ops.shapes import axis_of
from tuner.graph.ops.term import Operand, Term
from tuner.graph.quantized.operators import dequantize, extremes, parameter, rounded
from tuner.importers.aten.rule import Rule, TracedOperator
from tuner.importers.aten.tensors import dtype_name


def _given(x: Term, value: Operand, dtype: DType, axis: int | None) -> Term:
    """A scale or a zero point, for the whole tensor or along one of its axes."""
    term = value if isinstance(value, Term) else x.constant(np.array(value, dtype.numpy))
    is_kept = term.array is None and term.dtype.is_integer
    return parameter(
        term if is_kept else term.cast(dtype), axis_of(x, axis or 0) if x.rank else 0, x.rank
    )


def _quantize(
    out: TracedOperator, x: Term, scale: Operand, zero: Operand, axis: int | None, *span: Operand
) -> Term:
    low, high = (int(n.array.item() if isinstance(n, Term) else n) for n in span[:2])  # type: ignore[union-attr]
    inverse = _given(x, 1 / scale, x.wide.dtype, axis)
    return rounded(
        x.wide * inverse, _given(x, zero, DType.INT32, axis), out.dtype, range(low, high + 1)
    )


def _dequantize(q: Term, scale: Operand, zero: Operand | None, axis: int | None) -> Term:
    offset = None if zero is None else _given(q, zero, DType.INT32, axis)
    return dequantize(q, _given(q, scale, DType.FLOAT32, axis), offset)


def _choose(
    out: TracedOperator, x: Term, low: int, high: int, epsilon: float, dtype: torch.dtype
) -> list[Term]:
    least, most = extremes(x)
    scale = maximum((most - least) / (high - low), epsilon).stored
    own = checked_dtype(dtype_name(dtype))
    zero = rounded(
        0 - least / scale, x.constant(np.array(low, np.int32)), own, range(low, high + 1)
    )
    return [scale, zero.stored]


def _choose_symmetric(
    out: TracedOperator, x: Term, low: int, high: int, epsilon: float, dtype: torch.dtype
) -> list[Term]:
    least, most = extremes(x)
    scale = maximum(maximum(0 - least, most) / ((high - low) / 2), epsilon)
    return [scale, x.constant(np.array(128 * (dtype is torch.uint8)))]


_DECOMPOSED: dict[str, Rule] = {
    "choose_qparams": _choose,
    "choose_qparams_symmetric": _choose_symmetric,
    "dequantize_per_channel": lambda out, q, s, z, axis, *_, **__: _dequantize(q, s, z, axis),
    "dequantize_per_tensor": lambda out, q, s, z, *_, **__: _dequantize(q, s, z, None),
    "quantize_per_channel": _quantize,
    "quantize_per_tensor": lambda out, x, s, z, *rest: _quantize(out, x, s, z, None, *rest),
}
RULES: dict[str, Rule] = {f"quantized_decomposed.{name}": r for name, r in _DECOMPOSED.items()}
RULES["_int_mm"] = lambda out, a, b: matmul(*(dequantize(x, None, None) for x in (a, b)))
