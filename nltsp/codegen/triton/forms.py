"""Rewrite an operation in terms of those that Triton-Ascend has.

Floats are computed in float32, and integers in 32 or 64 bits. A truth is the float 1 or 0, because
the vector cores keep no block of bools.
"""

import math
from functools import partial, reduce

import numpy as np

from nltsp.codegen.triton.functions import COMPARISONS, LOGIC, form_of, working
from nltsp.ir.dtype import DType
from nltsp.ir.operators import OPERATIONS
from nltsp.ir.values.nodes import Apply, Const, Gather, IndexValue, Value, apply, cast
from nltsp.ir.values.rewriting import rewrite

_FLOAT = DType.FLOAT32
_ZERO, _ONE = Const(0, _FLOAT), Const(1, _FLOAT)
# Every float32 from this on is whole.
_WHOLE = Const(2.0**23, _FLOAT)
_MAX_EXPONENT, _DIGIT_BITS = 64, 22


def can_print(node: Apply) -> bool:
    return node.op == "cast" or simpler(node) is not None or bool(form_of(node.op, node.dtype))


def operand_types(node: Apply) -> list[DType]:
    """The types that a spelt operation takes its operands in."""
    own = working(node.dtype)
    return [_FLOAT, _FLOAT, own, own] if node.op.startswith("select_") else [own] * len(node.args)


def simpler(node: Apply) -> Value | None:
    """The operation in terms of others, or None if it has a spelling or cannot be computed."""
    match node.op, node.args:
        case "and" | "or", _:
            return Apply("mul" if node.op == "and" else "max", node.args, _FLOAT)
        case "select", (truth, then, otherwise):
            return _selection(truth, then, otherwise, working(node.dtype))
        case "cast", (x,) if node.dtype is DType.BOOL:
            return _selection(x, _ONE, _ZERO)
        case op, _ if op in LOGIC:
            return _selection(node, _ONE, _ZERO)
        case "isnan", (x,):
            return apply("ne", x, x)
        case "trunc", (x,):
            return _by_sign(x, apply("floor", apply("fabs", x)))
        case "round" | "nearbyint", (x,):
            size = apply("fabs", cast(x, _FLOAT))
            nearest = _by_sign(x, apply("sub", apply("add", size, _WHOLE), _WHOLE))
            return _selection(apply("lt", size, _WHOLE), nearest, x)
        case "floordiv" | "floormod", (a, b) if node.dtype.is_integer:
            return _flooring(node.op, a, b)
        case "pow", (base, exponent):
            return _power(base, exponent)
    return None


def _selection(truth: Value, then: Value, otherwise: Value, dtype: DType = _FLOAT) -> Value:
    if dtype is DType.INT64:  # The compiler fails on some selections in 64 bits.
        step = apply("mul", cast(truth, dtype), apply("sub", then, otherwise))
        return folded(apply("add", otherwise, step))
    if isinstance(truth, Apply) and truth.op == "not":
        return _selection(truth.args[0], otherwise, then, dtype)
    if isinstance(truth, Apply) and truth.op in COMPARISONS:
        test, operands, outcomes = COMPARISONS[truth.op]
        args = *_comparable(*truth.args[::operands]), *(then, otherwise)[::outcomes]
        return Apply(f"select_{test}", args, dtype)
    return Apply("select_eq", (truth, _ZERO, otherwise, then), dtype)


def _comparable(a: Value, b: Value) -> tuple[Value, Value]:
    """Two floats that compare as these values do.

    Only the scalar unit compares integers. So wide ones are cut into digits that floats hold
    exactly, whose differences add up to a float of the right sign.
    """
    if not (a.dtype is b.dtype and a.dtype.is_integer):
        return a, b
    is_small = any(isinstance(x, Const) and abs(x.number) < _WHOLE.number for x in (a, b))
    if is_small or a.dtype.bits < _DIGIT_BITS:
        return folded(cast(a, _FLOAT)), folded(cast(b, _FLOAT))

    def digit(x: Value, shift: int) -> Value:
        whole = apply("rshift", x, Const(shift, x.dtype)) if shift else x
        if shift + _DIGIT_BITS < x.dtype.bits:
            whole = apply("bitwiseand", whole, Const((1 << _DIGIT_BITS) - 1, x.dtype))
        return apply("mul", cast(whole, _FLOAT), Const(2.0**shift, _FLOAT))

    shifts = range(0, a.dtype.bits, _DIGIT_BITS)[::-1]
    differences = [apply("sub", digit(a, shift), digit(b, shift)) for shift in shifts]
    return folded(reduce(partial(apply, "add"), differences)), _ZERO


def _by_sign(x: Value, size: Value) -> Value:
    return _selection(apply("lt", x, _ZERO), apply("mul", size, Const(-1, _FLOAT)), size)


def _flooring(op: str, a: Value, b: Value) -> Value:
    zero, rest = Const(0, a.dtype), apply("mod", a, b)
    is_above = apply("and", apply("ne", rest, zero), apply("lt", apply("bitwisexor", a, b), zero))
    if op == "floormod":
        return apply("select", is_above, apply("add", rest, b), rest)
    return apply("sub", apply("div", a, b), cast(is_above, a.dtype))


def _power(base: Value, exponent: Value) -> Value | None:
    """A power with a constant exponent, or with a constant base above zero."""
    if isinstance(base, Const) and 0 < base.number < math.inf and base.number != 1:
        return apply("exp", apply("mul", exponent, Const(math.log(base.number), _FLOAT)))
    if not isinstance(exponent, Const) or not 0 < abs(times := exponent.number) <= _MAX_EXPONENT:
        return None
    if times != int(times):
        # C gives an infinite base's power the same value whatever its sign.
        size = _selection(apply("eq", base, Const(-math.inf, _FLOAT)), apply("fabs", base), base)
        return apply("exp", apply("mul", apply("log", size), Const(times, _FLOAT)))
    result = factor = apply("div", _ONE, cast(base, _FLOAT)) if times < 0 else base
    for bit in f"{abs(int(times)):b}"[1:]:
        result = apply("mul", result, result)
        result = apply("mul", result, factor) if bit == "1" else result
    return result


def row_of(gather: Gather) -> Value:
    """The row that a lookup reads, as an int32 that lies inside its table."""
    row = cast(gather.row, working(gather.row.dtype))
    count, zero = gather.place.buffer.shape[gather.dimension], Const(0, row.dtype)
    wrapped = apply("add", row, IndexValue(count, row.dtype))
    row = apply("max", apply("select", apply("lt", row, zero), wrapped, row), zero)
    return folded(cast(apply("min", row, IndexValue(count - 1, row.dtype)), DType.INT32))


def folded(value: Value) -> Value:
    """The value with constant integers and truths worked out, which Python would mistype."""

    def change(node: Value) -> Value:
        if isinstance(node, IndexValue) and not node.index.names:
            return Const(node.index.offset, node.dtype)
        if not isinstance(node, Apply) or all(x.dtype.is_float for x in (node, *node.args)):
            return node
        known = [each for each in node.args if isinstance(each, Const)]
        if node.op == "select" and isinstance(truth := node.args[0], Const):
            return node.args[1 if truth.number else 2]
        if node.op == "and" and known and known[0].number:
            return node.args[node.args[0] == known[0]]
        if len(known) < len(node.args):
            return node
        with np.errstate(all="ignore"):
            arrays = [np.array([each.number]).astype(each.dtype.numpy) for each in known]
            result = OPERATIONS[node.op].numpy(*arrays).astype(node.dtype.numpy)
        return Const(result.item(), node.dtype)

    return rewrite(value, change)
