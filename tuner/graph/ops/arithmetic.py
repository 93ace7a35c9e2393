"""Elementwise operators that take more than one operation to get right on every input.

They use their operands several times, so those should be stored, or be cheap.
"""

from math import inf

import numpy as np

from nltsp.ir.dtype import DType
from nltsp.ir.sizes import is_sure, varies
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.reductions import require
from tuner.graph.ops.term import Operand, Term, aligned, mapped, where


def is_nan(x: Term) -> Term:
    return ~x.wide.equals(x.wide) if x.is_float else x.cast(DType.BOOL).filled(False)


def is_inf(x: Term) -> Term:
    return absolute(x.wide).equals(inf) if x.is_float else x.cast(DType.BOOL).filled(False)


def is_signed(x: Term) -> bool:
    return x.dtype.is_signed


def absolute(x: Term) -> Term:
    if x.is_float:
        return mapped("fabs", x)
    return mapped("max", x, -x) if is_signed(x) else x


def sign(x: Term) -> Term:
    """The sign of each element: -1, 0 or 1. A NaN stays a NaN."""
    if x.dtype == DType.BOOL:
        return x
    return where(x > 0, 1, where(x < 0, -1, x) if is_signed(x) else x)


def maximum(a: Operand, b: Operand) -> Term:
    a, b = aligned(a, b)
    return a | b if a.dtype == DType.BOOL else mapped("max", a, b)


def minimum(a: Operand, b: Operand) -> Term:
    a, b = aligned(a, b)
    return a & b if a.dtype == DType.BOOL else mapped("min", a, b)


def clamp(x: Term, low: Operand | None, high: Operand | None) -> Term:
    """Limit each element to the bounds. Where the bounds cross, the result is `high`."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _divisor(b: Term) -> Term:
    """An integer divisor that never traps. 1 replaces -1, and also 0, which fails the call."""
    known = b.known if b.builder.ranges and b.size == 1 and b.dtype.bits >= 32 else None
    if known is not None and varies(size := known.item()) and is_sure(size):
        b.builder.require(size - 1, f"its divisor {size} is not 0")
        return b
    require(~b.equals(0), "an integer divisor of zero")
    safe = where(b.equals(0) | b.equals(-1) if is_signed(b) else b.equals(0), 1, b)
    return safe.stored if b.array is not None else safe


def _has_wrong_sign(rest: Term, b: Term) -> Term:
    return ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def quotient(a: Term, b: Term, floors: bool) -> Term:
    """`a / b` as a whole number: rounded down if `floors`, and else towards zero as in C."""
    if a.is_float and not floors:
        return mapped("trunc", a / b)
    if a.is_float:
        # The rounded a / b may be a whole number where the true one lies just below.
        rest = mapped("mod", a, b).stored
        whole = (a - rest) / b - _has_wrong_sign(rest, b).cast(a.dtype)
        return where(b.equals(0), a / b, mapped("nearbyint", whole))
    safe = _divisor(b)
    whole = mapped("div", a, safe)
    if not is_signed(a):
        return whole
    if floors:
        whole = whole - _has_wrong_sign(mapped("mod", a, safe), b).cast(a.dtype)
    return where(b.equals(-1), -a, whole)


def remainder(a: Term, b: Term, floors: bool) -> Term:
    """The remainder of `a / b`, with the sign of `b` if `floors`, and else with that of `a`."""
    rest = mapped("mod", a, b if a.is_float else _divisor(b))
    return where(_has_wrong_sign(rest, b), rest + b, rest) if floors and is_signed(a) else rest


def power(base: Term, exponent: Term) -> Term:
    """`base` to the power of `exponent`. For integers, the exponent must be one known number."""
    known = exponent.array if exponent.size == 1 else None
    if base.is_float:
        return mapped("pow", base, exponent if known is None else exponent.stored)
    if known is None or known.item() < 0:
        raise UnsupportedError("a power of integers has no fixed, natural exponent")
    result = aligned(base, exponent)[0].filled(1)
    for bit in f"{int(known.item()):b}":
        result = (result * result * base if bit == "1" else result * result).stored
    return result


def shift(x: Term, by: Term, left: bool) -> Term:
    """Shift bits. A negative shift, or one by the whole width or more, leaves only the sign."""
    last = x.dtype.bits - 1
    inside = (by >= 0) & (by <= last)
    moved = mapped("lshift" if left else "rshift", x, where(inside, by, last))
    return moved if is_signed(x) and not left else where(inside, moved, 0)


def softplus(x: Term) -> Term:
    """log(1 + exp(x)), which never overflows."""
    return maximum(x, 0) + mapped("log1p", mapped("exp", -absolute(x)))


def gelu(x: Term, by_tanh: bool) -> Term:
    if by_tanh:
        inner = (x + x * x * x * 0.044715) * (2 / np.pi) ** 0.5
        return x * 0.5 * (mapped("tanh", inner) + 1)
    return x * 0.5 * (mapped("erf", x * 0.5**0.5) + 1)
