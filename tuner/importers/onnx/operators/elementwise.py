"""Operators that compute each element from those at the same place."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from math import inf

import numpy as np

from nltsp.ir.dtype import DType
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops import arithmetic
from tuner.graph.ops.arithmetic import absolute, clamp, maximum, minimum, softplus
from tuner.graph.ops.shapes import along, reshape
from tuner.graph.ops.term import Term, mapped, where
from tuner.importers.onnx.node import OnnxNode, Reader, dtype_of

_FUNCTIONS = (
    "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Sigmoid Sin Sinh "
    "Sqrt Tan Tanh"
)
# A power of integers with a greater exponent fits no type, unless its base is -1, 0 or 1.
_EXPONENT_BITS = 6


def _of_all(function: Callable[..., Term]) -> Reader:
    """The reader of a function of all inputs. Before opset 7, `axis` aligned the second one."""

    def read(node: OnnxNode) -> Term:
        terms = [node.tensor(at) for at in range(len(node.inputs))]
        if node.get("broadcast") and node.get("axis") is not None:
            rest = node.x.rank - node.axis - terms[1].rank
            terms[1] = reshape(terms[1], (*terms[1].shape, *[1] * rest))
        return function(*(term.wide for term in terms))

    return read


def _folded(function: Callable[[Term, Term], Term]) -> Reader:
    return _of_all(lambda *terms: reduce(lambda a, b: function(a.stored, b), terms))


def _function(name: str, x: Term) -> Term:
    return mapped(name, x if x.is_float else x.cast(DType.FLOAT64))


def _divide(a: Term, b: Term) -> Term:
    return a / b if a.is_float else arithmetic.quotient(a, b, floors=False)


def _mod(node: OnnxNode) -> Term:
    a, b, floors = node.x.wide, node.tensor(1).wide, not node["fmod"]
    rest = arithmetic.remainder(a, b, floors)
    if floors and a.is_float:
        return where((rest := rest.stored).equals(0), where(b < 0, -0.0, b.filled(0)), rest)
    return rest


def _power(base: Term, exponent: Term) -> Term:
    if base.is_float and (exponent.array is not None or exponent.dtype == base.dtype):
        return arithmetic.power(base, exponent.cast(base.dtype))
    if base.is_float or exponent.is_float:
        return arithmetic.power(base.cast(DType.FLOAT64), exponent.cast(DType.FLOAT64))
    known = exponent.array
    if known is not None and known.size == 1 and known.item() >= 0:
        return arithmetic.power(base, exponent)
    fits = (exponent >= 0) & (exponent < 1 << _EXPONENT_BITS)
    odd = ~(exponent & 1).equals(0)
    result = where(absolute(base).equals(1), where(odd, base, 1), 0)
    product = base.filled(1)
    for bit in reversed(range(_EXPONENT_BITS)):
        product = (product * product * where((exponent & 1 << bit).equals(0), 1, base)).stored
    return where(fits, product, result)


def _is_inf(node: OnnxNode) -> Term:
    x, none = node.x.wide, node.x.cast(DType.BOOL).filled(False)
    ends = (("detect_negative", -inf), ("detect_positive", inf))
    found = [x.equals(end) for name, end in ends if node[name]]
    return reduce(operator.or_, found or [none])


def _clip(node: OnnxNode) -> Term:
    """Read Clip. A bound that is left out is the type's least or greatest finite number."""
    x, low, high = node.x, node.named.get("min"), node.named.get("max")
    if x.is_float:
        most = x.dtype.most
        low, high = -most if low is None else low, most if high is None else high
    return clamp(x.wide, *(end.wide if isinstance(end, Term) else end for end in (low, high)))


def _leaky(x: Term, slope: Term | float) -> Term:
    return where(x < 0, x * slope, x)


def _prelu(node: OnnxNode) -> Term:
    x, slope = node.x, node.tensor(1)
    is_of_channels = node.version < 7 and slope.rank == 1 < x.rank
    return _leaky(x.wide, (along(slope, 1, x.rank) if is_of_channels else slope).wide)


def _elu(x: Term, alpha: float, scale: float = 1) -> Term:
    return where(x > 0, x, mapped("expm1", x if scale == 1 else x / scale) * alpha)


def _hard_sigmoid(x: Term, alpha: float, beta: float) -> Term:
    return clamp(x * alpha + beta, 0, 1)


def _shrink(node: OnnxNode) -> Term:
    x = node.x.wide if node.x.is_float else node.x.cast(DType.FLOAT64)
    limit, bias = node["lambd"], node["bias"]
    return where(x < -limit, x + bias, where(x > limit, x - bias, 0))


def _dropout(node: OnnxNode) -> list[Term]:
    if node.number("training_mode", 0) and node.number("ratio", 0.5):
        raise UnsupportedError("it draws random numbers in training mode")
    return [node.x, (node.x if node.version < 10 else node.x.cast(DType.BOOL)).filled(1)]


def _bit_cast(node: OnnxNode) -> Term:
    x, dtype = node.x, dtype_of(node["to"])
    if x.array is None and not (x.dtype == dtype or (x.dtype.is_integer and dtype.is_integer)):
        raise UnsupportedError(f"stages cannot see the bits of {x.dtype} as {dtype}")
    return x.cast(dtype) if x.array is None else node.constant(np.asarray(x.array).view(dtype))


READERS: dict[str, Reader] = {
    **{name: _of_all(partial(_function, name.lower())) for name in _FUNCTIONS.split()},
    **dict.fromkeys(["And", "BitwiseAnd"], _of_all(operator.and_)),
    **dict.fromkeys(["Or", "BitwiseOr"], _of_all(operator.or_)),
    **dict.fromkeys(["Xor", "BitwiseXor"], _of_all(operator.xor)),
    **dict.fromkeys(["Not", "BitwiseNot"], _of_all(operator.invert)),
    "Abs": _of_all(absolute),
    "Add": _of_all(operator.add),
    "BitCast": _bit_cast,
    "BitShift": lambda n: arithmetic.shift(
        n.x, n.tensor(1), n.choice("direction", "LEFT", "RIGHT") == "LEFT"
    ),
    "Cast": lambda n: n.x.cast(dtype_of(n["to"])),
    "CastLike": lambda n: n.x.cast(n.tensor(1).dtype),
    "Celu": lambda n: _elu(n.x.wide, n["alpha"], n["alpha"]),
    "Clip": _clip,
    "Div": _of_all(_divide),
    "Dropout": _dropout,
    "Elu": lambda n: _elu(n.x.wide, n["alpha"]),
    "Equal": _of_all(Term.equals),
    "Gelu": lambda n: arithmetic.gelu(n.x.wide, n.choice("approximate", "none", "tanh") == "tanh"),
    "Greater": _of_all(operator.gt),
    "GreaterOrEqual": _of_all(operator.ge),
    "HardSigmoid": lambda n: _hard_sigmoid(n.x.wide, n["alpha"], n["beta"]),
    "HardSwish": _of_all(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5)),
    "IsInf": _is_inf,
    "IsNaN": _of_all(arithmetic.is_nan),
    "LeakyRelu": lambda n: _leaky(n.x.wide, n["alpha"]),
    "Less": _of_all(operator.lt),
    "LessOrEqual": _of_all(operator.le),
    "Max": _folded(maximum),
    "Mean": lambda n: _folded(operator.add)(n) / len(n.inputs),
    "Min": _folded(minimum),
    "Mish": _of_all(lambda x: x * mapped("tanh", softplus(x))),
    "Mod": _mod,
    "Mul": _of_all(operator.mul),
    "Neg": _of_all(operator.neg),
    "PRelu": _prelu,
    "Pow": _of_all(_power),
    "Reciprocal": _of_all(lambda x: 1 / x),
    "Relu": _of_all(lambda x: maximum(x, 0)),
    "Round": _of_all(partial(mapped, "nearbyint")),
    "Selu": lambda n: _elu(n.x.wide, n["alpha"]) * n["gamma"],
    "Shrink": _shrink,
    "Sign": _of_all(arithmetic.sign),
    "Softplus": _of_all(softplus),
    "Softsign": _of_all(lambda x: x / (absolute(x) + 1)),
    "Sub": _of_all(operator.sub),
    "Sum": _folded(operator.add),
    "ThresholdedRelu": lambda n: where(n.x.wide > n["alpha"], n.x.wide, 0),
    "Where": lambda n: where(n.x, n.tensor(1), n.tensor(2)),
}
