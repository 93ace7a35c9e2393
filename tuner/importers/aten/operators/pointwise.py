"""The rules for ATen's elementwise operators."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nltsp.ir.dtype import DType
from nltsp.ir.sizes import Size
from tuner.graph.builder import UnsupportedError, checked_dtype
from tuner.graph.ops import arithmetic
from tuner.graph.ops.arithmetic import clamp, is_nan, maximum, minimum
from tuner.graph.ops.term import Operand, Term, aligned, full, mapped, where
from tuner.importers.aten.rule import Rule, TracedOperator
from tuner.importers.aten.tensors import dtype_name

_OF_FLOATS = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid erf erfc lgamma copysign hypot "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
# PyTorch takes roots where C's pow would differ at infinities and signed zeros.
_POWERS: dict[float, Callable[[Term], Term]] = {
    0.5: partial(mapped, "sqrt"),
    -0.5: partial(mapped, "rsqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _promoted(function: Callable[..., Term], operands: int) -> Rule:
    """A rule that gives `function` its first `operands` arguments in the result's type."""

    def rule(out: TracedOperator, *args: Any, **settings: Any) -> Term:
        given = (None if x is None else out.operand(x) for x in args[:operands])
        return function(*given, *args[operands:], **settings)

    return rule


def _common(out: TracedOperator, *operands: Operand) -> list[Term]:
    """The operands, in the type in which PyTorch compares them."""
    likes: list[Any] = [
        torch.empty([1] * x.rank, dtype=getattr(torch, x.dtype), device="meta")
        if isinstance(x, Term)
        else (1 if isinstance(x, Size) else x)
        for x in operands
    ]
    dtype = checked_dtype(dtype_name(torch.result_type(*likes)))
    typed = (
        x.cast(dtype) if isinstance(x, Term) else full(out.builder, (), x, dtype) for x in operands
    )
    return [x.wide for x in typed]


def _comparison(op: str) -> Rule:
    return lambda out, a, b: mapped(op, *_common(out, a, b))


def _logical(function: Callable[..., Term]) -> Rule:
    return lambda out, *operands: function(*(x.cast(DType.BOOL) for x in operands))


def _add(a: Term, b: Term, alpha: float = 1) -> Term:
    if a.dtype == DType.BOOL:
        return a | (b & bool(alpha))
    return a + (b if alpha == 1 else b * alpha)


def _subtract(a: Term, b: Term, alpha: float = 1) -> Term:
    return a - (b if alpha == 1 else b * alpha)


def _divide(out: TracedOperator, a: Term, b: Operand, rounding_mode: str | None = None) -> Term:
    is_scalar = not isinstance(b, Term) or not b.rank
    a, b = out.operand(a), out.operand(b)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc" and a.is_float and not is_scalar:
        return mapped("trunc", (a / b).cast(out.dtype).wide)
    return arithmetic.quotient(a, b, floors=rounding_mode == "floor")


def _remainder(out: TracedOperator, a: Operand, b: Operand, floors: bool) -> Term:
    a, b = _common(out, a, b)
    return arithmetic.remainder(a, b, floors)


def _power(out: TracedOperator, base: Operand, exponent: Operand) -> Term:
    base = out.operand(base)
    if base.dtype == DType.BOOL:
        return base | ~out.operand(exponent)
    if base.is_float and not isinstance(exponent, Term) and exponent in _POWERS:
        return _POWERS[exponent](base)
    return arithmetic.power(base, out.operand(exponent))


def _rounding(op: str) -> Callable[..., Term]:
    def rounded(x: Term, decimals: int = 0) -> Term:
        if decimals:
            scale = 10.0 ** abs(decimals)
            return mapped(op, x * scale) / scale if decimals > 0 else mapped(op, x / scale) * scale
        return mapped(op, x) if x.is_float else x

    return rounded


def _sign(x: Term) -> Term:
    """PyTorch's sign, which is zero for a NaN."""
    return where(is_nan(x), 0, arithmetic.sign(x))


def _signbit(out: TracedOperator, x: Term) -> Term:
    if x.is_float:
        return mapped("copysign", x.wide.filled(1), x.wide) < 0
    return x.cast(DType.INT64) < 0 if arithmetic.is_signed(x) else x.cast(DType.BOOL).filled(False)


def _ignoring_nans(extreme: Callable[[Term, Term], Term], a: Term, b: Term) -> Term:
    return where(is_nan(a), b, where(is_nan(b), a, extreme(a, b)))


def _elu(x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    return where(x > 0, x * scale, mapped("expm1", x * input_scale) * (alpha * scale))


def _softplus(x: Term, beta: float, threshold: float) -> Term:
    return where(x * beta > threshold, x, mapped("log1p", mapped("exp", x * beta)) / beta)


def _mish(x: Term) -> Term:
    """Mish with one exponential: tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2).

    From x = 20 on, the quotient rounds to 1.
    """
    power = mapped("exp", minimum(x, 20))
    return x * (power * (power + 2) / (power * (power + 2) + 2))


def _dropout(x: Term, share: float, training: bool) -> Term:
    if training and 0 < share < 1:
        raise UnsupportedError("dropout is random until you call eval()")
    return x * 0 if training and share else x


def _select(out: TracedOperator, condition: Term, *sides: Operand) -> Term:
    return where(condition, *(out.operand(x).cast(out.dtype) for x in sides))


def _fill(out: TracedOperator, x: Term, value: Operand, *_: Any) -> Term:
    filling = value if isinstance(value, Term) else out.operand(value)
    return filling.cast(out.dtype).broadcast(out.shape)


def _shift(a: Term, b: Term, left: bool) -> Term:
    if a.is_float or a.dtype == DType.BOOL:
        raise UnsupportedError(f"it shifts {a.dtype}")
    x, by = aligned(a, b)
    return arithmetic.shift(x, by, left)


_UNARY: dict[str, Callable[..., Term]] = {
    **{op: _rounding(op) for op in ("floor", "ceil", "trunc", "round")},
    "abs": arithmetic.absolute,
    "neg": operator.neg,
    "sign": _sign,
    "sgn": _sign,
    "reciprocal": lambda x: 1 / x,
    "bitwise_not": operator.invert,
    "relu": lambda x: maximum(x, 0),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "gelu": lambda x, approximate: arithmetic.gelu(x, by_tanh=approximate == "tanh"),
    "silu": lambda x: x * mapped("sigmoid", x),
    "softplus": _softplus,
    "mish": _mish,
    "dropout": _dropout,
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
}
_BINARY: dict[str, Callable[..., Term]] = {
    **{op: partial(mapped, op) for op in _OF_FLOATS.split()},
    **{f"bitwise_{op}": getattr(operator, f"__{op}__") for op in ("and", "or", "xor")},
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], partial(_shift, left=True)),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], partial(_shift, left=False)),
    **dict.fromkeys(["maximum", "max.other", "clamp_min"], maximum),
    **dict.fromkeys(["minimum", "min.other", "clamp_max"], minimum),
    "fmax": partial(_ignoring_nans, maximum),
    "fmin": partial(_ignoring_nans, minimum),
    "add": _add,
    "sub": _subtract,
    "rsub": lambda a, b, alpha: _subtract(b, a, alpha),
    "mul": lambda a, b: a & b if a.dtype == DType.BOOL else a * b,
}
RULES: dict[str, Rule] = {
    **{name: _promoted(function, 1) for name, function in _UNARY.items()},
    **{name: _promoted(function, 2) for name, function in _BINARY.items()},
    **dict.fromkeys(["clamp", "hardtanh"], _promoted(clamp, 3)),
    **{op: _comparison(op) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"logical_{op}": _logical(getattr(operator, f"__{op}__")) for op in ("and", "or", "xor")},
    "logical_not": _logical(operator.invert),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": partial(_remainder, floors=True),
    "fmod": partial(_remainder, floors=False),
    "pow": _power,
    "isnan": lambda out, x: is_nan(x),
    "isinf": lambda out, x: arithmetic.is_inf(x),
    "signbit": _signbit,
    **{f"where.{kind}": _select for kind in ("self", "ScalarSelf", "ScalarOther", "Scalar")},
    "masked_fill": lambda out, x, mask, value: _select(out, mask, value, x),
    **dict.fromkeys(["fill", "copy"], _fill),
}
