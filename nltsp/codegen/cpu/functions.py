"""float32 functions as plain arithmetic that vectorises, where LLVM would call libm for each lane.

They are good to a few units in the last place. Results too small to be normal numbers are zero.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tvm import tirx

from nltsp.codegen.tir_nodes import Tir

# ln 2 in two parts. The first has so few bits that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Added to a small float32, it leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
# Below this the formula with exp cancels, and a few terms of Taylor's series are exact enough.
_SMALL = 0.25
# The least normal float32, and the bits of √½.
_TINY, _ROOT_HALF_BITS = 2.0**-126, 0x3F3504F3

# Binds a value to a variable, so that it is computed once however often it is used.
Let = Callable[[Tir], Tir]


class _Fit(NamedTuple):
    """An odd function that rounds to ±1 beyond `edge`, as x times a ratio of polynomials in x²."""

    edge: float
    above: Sequence[float]
    below: Sequence[float]


# Fitted for the least greatest relative error, which is 3e-8 before rounding and 4e-7 after it.
_ERF = _Fit(
    3.9,
    (1.12837915, 0.189668853, 0.0526683273, 0.0037384272, 0.000285062965, 2.06644317e-06),
    (1.0, 0.501422426, 0.113819775, 0.0149144395, 0.00115739393, 3.82697508e-05),
)
_TANH = _Fit(
    9.0,
    (1.0, 0.133810185, 0.00349557968, 2.06089434e-05, 1.33544684e-08),
    (1.0, 0.467143341, 0.02587695, 0.000328562102, 7.77647945e-07),
)
# Twice 2^x from -1/2 to 1/2, fitted in the same way to 1e-7, and exact at 0.
_TWICE_EXP2 = (2.0, 1.38629396, 0.480444842, 0.111014675, 0.0193430259, 0.00265294547)


def _number(value: float) -> Tir:
    return tirx.FloatImm("float32", value)


def is_a_number(x: Tir) -> Tir:
    """Whether x is not a NaN. TVM would not vectorise `isnan`, and folds `x == x` to true."""
    return tirx.GE(x, tirx.const(-math.inf, str(x.ty.dtype)))


def _polynomial(x: Tir, terms: Sequence[float]) -> Tir:
    result = _number(terms[-1])
    for term in reversed(terms[:-1]):
        result = result * x + _number(term)
    return result


def _exp(x: Tir, let: Let) -> Tir:
    """e^x as 2^n * e^r, with |r| at most half of ln 2. The comparisons let a NaN through."""
    x = let(tirx.Select(x > 89.0, _number(89), x))
    rounded = let(x * (1 / math.log(2)) + _ROUNDER)
    # The scale is 2^(n - 1), since 2^128 is no float32, and the series is doubled.
    scale = tirx.reinterpret("float32", (tirx.reinterpret("int32", rounded) + 126) << 23)
    n = let(rounded - _ROUNDER)
    rest = let(n * -_LN2_LOW + (n * -_LN2_HIGH + x))
    series = _polynomial(rest, [2 / math.factorial(k) for k in range(7)])
    return tirx.Select(x < -86.6, _number(0), series * scale)


def _exp2(x: Tir, let: Let) -> Tir:
    """2^x as 2^n * 2^r. The scale is 2^(n - 1), which is zero at the lower limit."""
    x = let(tirx.Select(x > 128.0, _number(128), x))
    x = let(tirx.Select(x < -126.0, _number(-126), x))
    rounded = let(x + (_ROUNDER + 126))
    scale = tirx.reinterpret("float32", tirx.reinterpret("int32", rounded) << 23)
    return _polynomial(let(x - let(rounded - (_ROUNDER + 126))), _TWICE_EXP2) * scale


def _sigmoid(x: Tir, let: Let) -> Tir:
    return _number(1) / (_exp(let(-x), let) + 1.0)


def _saturating(fit: _Fit, x: Tir, let: Let) -> Tir:
    """The fit's function. Beyond the edge its ratio stays put, so the product passes 1."""
    square = let(x * x)
    square = let(tirx.Select(square > fit.edge**2, _number(fit.edge**2), square))
    ratio = let(x * _polynomial(square, fit.above) / _polynomial(square, fit.below))
    ratio = let(tirx.Select(ratio > 1.0, _number(1), ratio))
    return tirx.Select(ratio < -1.0, _number(-1), ratio)


def _expm1(x: Tir, let: Let) -> Tir:
    series = x * _polynomial(x, [1 / math.factorial(k) for k in range(1, 8)])
    return tirx.Select(tirx.abs(x) < _SMALL, series, _exp(x, let) - 1.0)


def _log(x: Tir, let: Let) -> Tir:
    """log x as n ln 2 + log m, with m within a factor of √2 of 1.

    log m is computed as 2 atanh((m-1) / (m+1)).
    """
    normal = tirx.abs(tirx.Select(x < _TINY, x * 2.0**23, x))
    bits = let(tirx.reinterpret("int32", normal) - _ROOT_HALF_BITS)
    n = let((bits >> 23).astype("float32") - tirx.Select(x < _TINY, _number(23), _number(0)))
    m = let(tirx.reinterpret("float32", (bits & 0x7FFFFF) + _ROOT_HALF_BITS))
    ratio = let((m - 1.0) / (m + 1.0))
    series = ratio * _polynomial(let(ratio * ratio), [2 / k for k in (1, 3, 5, 7, 9)])
    inside = tirx.Select(x < math.inf, n * _LN2_HIGH + (n * _LN2_LOW + series), x)
    edge = tirx.Select(tirx.EQ(x, _number(0)), _number(-math.inf), _number(math.nan))
    return tirx.Select(x > 0.0, inside, edge)


def _log1p(x: Tir, let: Let) -> Tir:
    """log(1 + x), times a quotient that corrects for the rounding of 1 + x."""
    whole = let(x + 1.0)
    same = tirx.Or(tirx.EQ(whole, _number(1)), tirx.EQ(x, _number(math.inf)))
    return tirx.Select(same, x, _log(whole, let) * (x / (whole - 1.0)))


_FUNCTIONS: dict[str, Callable[[Tir, Let], Tir]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": partial(_saturating, _TANH),
    "erf": partial(_saturating, _ERF),
}


def expand(op: str, dtype: str, args: Sequence[Tir], let: Let) -> Tir | None:
    """The arithmetic for `op(*args)`, or None if there is none."""
    if op == "pow" and isinstance(args[1], tirx.FloatImm) and args[1].value in (2, 3, 4):
        base = let(args[0])
        return math.prod([base] * int(args[1].value - 1), start=base)
    if op not in _FUNCTIONS or dtype not in ("float32", "float16"):
        return None
    return _FUNCTIONS[op](let(args[0].astype("float32")), let).astype(dtype)
