"""What a score's formula says about the keys that a query need not read."""

from functools import reduce
from math import inf

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.values.nodes import Apply, Const, IndexValue, Select, Value, apply, cast
from nltsp.ir.values.queries import loads, names
from tuner.algorithms.attention.definition import DOT, KEY

# A key whose mask lies this far below another's has no share, whatever its product with the query.
NEGLIGIBLE = 1e20
# For each comparison of a and b: the sign of a - b in its margin, and what is then added.
_MARGINS = {"ge": (1, 0), "gt": (1, -1), "le": (-1, 0), "lt": (-1, -1)}


def may_hide_keys(score: Value) -> bool:
    """Whether a kernel may skip keys. A NaN in one of those then stays out of its result."""
    rest, band = without_band(score)
    return bool(band) or KEY in names(mask_of(rest, score.dtype) or Const(0, score.dtype))


def without_band(score: Value) -> tuple[Value, tuple[Index, ...]]:
    """The score without its masks by position, and the margins that are negative where it is -inf.

    Each margin rises or falls by one from key to key, as a causal mask's and a window's do.
    """
    match score:
        case Apply("cast", (x,)) if x.dtype.is_float:
            x, margins = without_band(x)
            return cast(x, score.dtype), margins
        case Apply("mul" | "div" as op, (x, Const(number) as factor)) if 0 < number < inf:
            x, margins = without_band(x)
            return apply(op, x, factor), margins
        case Apply("add", operands):
            (a, first), (b, second) = map(without_band, operands)
            is_zero = bool(second) and isinstance(b, Const) and not b.number
            return a if is_zero else apply("add", a, b), first + second
        case Select(guards, x, Const(fill)) if fill == -inf and all(map(_is_edge, guards)):
            x, margins = without_band(x)
            return x, guards + margins
        case Apply("select", (test, x, Const(fill) as masked)) if fill == -inf:
            return _masked(x, masked, _conditions(test, True))
        case Apply("select", (test, Const(fill) as masked, x)) if fill == -inf:
            return _masked(x, masked, _conditions(test, False))
    return score, ()


def _masked(x: Value, fill: Value, needs: list[Index | Value]) -> tuple[Value, tuple[Index, ...]]:
    x, margins = without_band(x)
    if tests := [each for each in needs if not isinstance(each, Index)]:
        x = apply("select", reduce(lambda a, b: apply("and", a, b), tests), x, fill)
    return x, (*(each for each in needs if isinstance(each, Index)), *margins)


def _conditions(test: Value, holds: bool) -> list[Index | Value]:
    """The margins and the tests that together say that the test `holds`, or that it fails."""
    match test:
        case Apply("not", (inner,)):
            return _conditions(inner, not holds)
        case Apply("and" | "or" as op, operands) if holds == (op == "and"):
            return [each for operand in operands for each in _conditions(operand, holds)]
        case Apply("and", (Const(1), inner)) | Apply("and", (inner, Const(1))):
            return _conditions(inner, holds)
        case Select(guards, Const(a), Const(b)) if a == holds != b and all(map(_is_edge, guards)):
            return [*guards]
        case Apply(op, (left, right)) if op in _MARGINS:
            (sign, shift), x, y = _MARGINS[op], _as_index(left), _as_index(right)
            if x is not None and y is not None and _is_edge(margin := (x - y) * sign + shift):
                return [margin if holds else -1 - margin]
    return [test if holds else apply("not", test)]


def _as_index(value: Value) -> Index | None:
    if value.dtype not in (DType.INT32, DType.INT64):
        return None
    match value:
        case IndexValue(index):
            return index
        case Const(number) if abs(number) < 1 << 30:
            return Index.of(int(number))
        case Apply("cast", (x,)):
            return _as_index(x)
        case Apply("add" | "sub" as op, (left, right)):
            a, b = _as_index(left), _as_index(right)
            return None if a is None or b is None else a + b if op == "add" else a - b
    return None


def _is_edge(margin: Index) -> bool:
    return margin.is_affine and margin.part({KEY}) in (Index.of(KEY), -Index.of(KEY))


def mask_of(score: Value, dtype: DType) -> Value | None:
    """What is added to the product to make the score, or None if it is not made in that way."""

    def has_dot(value: Value) -> bool:
        return any(load.buffer.name == DOT for load in loads(value))

    if not has_dot(score):
        return cast(score, dtype)
    if len(loads(score)) == 1 and not names(score):
        return Const(0, dtype)
    if not isinstance(score, Apply | Select):
        return None
    is_choice = isinstance(score, Apply) and score.op == "select"
    test, operands = score.operands[:is_choice], score.operands[is_choice:]
    parts = [part for each in operands if (part := mask_of(each, dtype))]
    if len(parts) < len(operands) or any(map(has_dot, test)):
        return None
    match score:
        case Select(guards):
            return Select(guards, *parts)
        case Apply("cast"):
            return parts[0]
        case Apply("add" | "sub" | "max" | "select" as op) | Apply(
            "mul" | "div" as op, (_, Const())
        ):
            return apply(op, *test, *parts)
    return None
