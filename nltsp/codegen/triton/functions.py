"""Operations on float32 blocks, as Triton-Ascend spells them.

Only what the vendor's interpreter can run is here, because nothing else could be checked.
"""

import math
import re

from nltsp.ir.dtype import DType
from nltsp.ir.expression import Apply, Const, Value

_BUILT_IN = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "erf", "sigmoid", "floor", "ceil")
# The usual formulas of these cancel near zero. Within a radius, each is its operand times a series.
_NEAR_ZERO = {
    "tanh": (0.06, "{0} * {0} * -0.33333334 + 1", "2 * tl.sigmoid(2 * {0}) - 1"),
    "expm1": (0.03, "({0} * 0.16666667 + 0.5) * {0} + 1", "tl.exp({0}) - 1"),
    "log1p": (0.04, "(({0} * -0.25 + 0.33333334) * {0} - 0.5) * {0} + 1", "tl.log({0} + 1)"),
}
OPERATIONS = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "div": "({} / {})",
    # By default these skip a NaN, which takes seven instructions in place of one.
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "fabs": "tl.abs({})",
    **{name: f"tl.{name}({{}})" for name in _BUILT_IN},
    "log10": f"(tl.log({{}}) * {1 / math.log(10)})",
    **{
        name: f"(tl.where(tl.abs({{0}}) < {radius}, {{0}} * ({series}), {elsewhere}))"
        for name, (radius, series, elsewhere) in _NEAR_ZERO.items()
    },
    **{
        f"select_{name}": f"(tl.where({{}} {sign} {{}}, {{}}, {{}}))"
        for name, sign in (("lt", "<"), ("le", "<="), ("eq", "=="))
    },
}
# Of a block and a dimension. `tl.min` always skips a NaN, and `tl.max` does by default.
REDUCTIONS = {
    "add": "tl.sum({}, {})",
    "max": "tl.max({}, {}, propagate_nan=True)",
    "min": "(tl.max(({}) * -1.0, {}, propagate_nan=True) * -1.0)",
}
# As `select_` of what, and whether the operands or the outcomes change places.
COMPARISONS = {
    **{name: (name, 1, 1) for name in ("lt", "le", "eq")},
    **{"gt": ("lt", -1, 1), "ge": ("le", -1, 1), "ne": ("eq", 1, -1)},
}
LOGIC = (*COMPARISONS, "select", "and", "or", "not")
_ZERO, _ONE = Const(0, DType.FLOAT32), Const(1, DType.FLOAT32)


def without_logic(node: Apply) -> Value:
    """One of `LOGIC`, or a cast to bool, as one of `OPERATIONS`. Truth is 1 or 0."""
    if node.op in ("and", "or"):
        return Apply("mul" if node.op == "and" else "max", node.args, DType.FLOAT32)
    if node.op == "select":
        return _selection(*node.args)
    return _selection(node.args[0] if node.op == "cast" else node, _ONE, _ZERO)


def _selection(truth: Value, then: Value, otherwise: Value) -> Value:
    if isinstance(truth, Apply) and truth.op == "not":
        return _selection(truth.args[0], otherwise, then)
    if isinstance(truth, Apply) and truth.op in COMPARISONS:
        test, operands, outcomes = COMPARISONS[truth.op]
        args = *truth.args[::operands], *(then, otherwise)[::outcomes]
        return Apply(f"select_{test}", args, DType.FLOAT32)
    return Apply("select_eq", (truth, _ZERO, otherwise, then), DType.FLOAT32)


def number(value: float) -> str:
    return str(float(value)) if math.isfinite(value) else f"float('{value}')"


def converted(text: str, dtype: DType, wanted: str) -> str:
    return text if dtype == wanted else f"{text}.to(tl.{wanted})"


def variable(text: str) -> tuple[str, str] | None:
    """The name and the subscript that broadcasts it, if the expression is no more than those."""
    found = re.fullmatch(r"([A-Za-z_]\w*)(\[[^]]*\]|)", text)
    return (found[1], found[2]) if found else None


def bare(text: str) -> str:
    """The expression without the parentheses that enclose all of it."""
    depths = [text[: at + 1].count("(") - text[: at + 1].count(")") for at in range(len(text) - 1)]
    return text[1:-1] if text.endswith(")") and depths and min(depths) > 0 else text
