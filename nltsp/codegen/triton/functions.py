"""Operations, numbers and conversions, as Triton-Ascend spells them."""

import math
import re

from nltsp.ir.dtype import DType
from nltsp.ir.operators import OPERATIONS

# For each comparison: the `select_` operation that computes it, then -1 if the operands swap and -1
# if the outcomes swap.
COMPARISONS = {
    **{name: (name, 1, 1) for name in ("lt", "le", "eq")},
    **{"gt": ("lt", -1, 1), "ge": ("le", -1, 1), "ne": ("eq", 1, -1)},
}
LOGIC = (*COMPARISONS, "select", "and", "or", "not")


def is_printable(op: str) -> bool:
    """Whether the operation can be printed for any operands that are floats or truths."""
    return op in (*LOGIC, "cast") or (op in OPERATIONS and OPERATIONS[op].triton is not None)


def working(dtype: DType) -> DType:
    """The type in which values of this type are computed."""
    if not dtype.is_integer:
        return DType.FLOAT32
    return DType.INT64 if dtype.bits == 64 else DType.INT32


def form_of(op: str, dtype: DType = DType.FLOAT32) -> str:
    """The format of an operation that gives this type, or nothing if it has no spelling."""
    row = OPERATIONS[op]
    return row.triton_integers if dtype.is_integer else row.triton.form if row.triton else ""


def number(value: float, dtype: DType = DType.FLOAT32) -> str:
    if dtype.is_integer:
        return str(int(value))
    return str(float(value)) if math.isfinite(value) else f"float('{value}')"


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is DType.BOOL else f"tl.{dtype}"


def converted(text: str, dtype: DType, wanted: DType) -> str:
    """The expression in another type. A float is first made whole, so that a narrow type wraps."""
    if dtype.is_float and wanted.is_integer and wanted is not working(wanted):
        text = converted(text, dtype, working(wanted))
    return text if dtype == wanted else f"{text}.to({type_name(wanted)})"


def variable(text: str) -> tuple[str, str] | None:
    """The name and the subscript that broadcasts it, if the expression is no more than those."""
    found = re.fullmatch(r"([A-Za-z_]\w*)(\[[^]]*\]|)", text)
    return (found[1], found[2]) if found else None


def bare(text: str) -> str:
    """The expression without the parentheses that enclose all of it."""
    depths = [text[: at + 1].count("(") - text[: at + 1].count(")") for at in range(len(text) - 1)]
    return text[1:-1] if text.endswith(")") and depths and min(depths) > 0 else text
