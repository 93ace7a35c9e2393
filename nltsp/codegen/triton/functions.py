"""Operations on float32 blocks, as Triton-Ascend spells them."""

import math
import re

from nltsp.ir.dtype import DType
from nltsp.ir.operators import OPERATIONS
from nltsp.ir.values.nodes import Apply, Const, Value

# For each comparison: the `select_` operation that computes it, then -1 if the operands swap and -1
# if the outcomes swap.
COMPARISONS = {
    **{name: (name, 1, 1) for name in ("lt", "le", "eq")},
    **{"gt": ("lt", -1, 1), "ge": ("le", -1, 1), "ne": ("eq", 1, -1)},
}
LOGIC = (*COMPARISONS, "select", "and", "or", "not")
_ZERO, _ONE = Const(0, DType.FLOAT32), Const(1, DType.FLOAT32)


def is_printable(op: str) -> bool:
    return op in (*LOGIC, "cast") or (op in OPERATIONS and OPERATIONS[op].triton is not None)


def form_of(op: str) -> str:
    """The format of an operation that is not one of `LOGIC`."""
    spelling = OPERATIONS[op].triton
    assert spelling, f"the rules refuse `{op}`"
    return spelling.form


def without_logic(node: Apply) -> Value:
    """Rewrite a `LOGIC` operation or a cast to bool as a printable one, with true as 1.0."""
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
