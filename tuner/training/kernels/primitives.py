"""The steps that a fused kernel is made of: arithmetic, reductions and joins on strided views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nltsp.ir.dtype import DType
from nltsp.ir.operators import OPERATIONS, TypeRule
from tuner.training.ops import View

FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)
BEYOND_KERNELS = "kernels have arithmetic, reductions and joins, and it takes more than those"
_LOGICAL = (TypeRule.COMPARISON, TypeRule.TRUTHS, TypeRule.SELECTION)

Operand = View | float


class UnfusibleError(Exception):
    """No kernel can compute an operator. The message says why."""


@dataclass(frozen=True)
class Primitive:
    """One simple step of an operator. Its operands and its result have the same rank.

    `kind` is an operation of `nltsp.ir.operators`, or one of `copy`, `iota`, `cat`, `dot`, `reduce`
    and `partial`. `dims` are the dimensions that are joined, or reduced by `combine`.
    A `partial` sum has one more dimension, the first, whose entries add up to the sum.
    """

    kind: str
    operands: tuple[Operand, ...]
    result: View
    dims: tuple[int, ...] = ()
    combine: str = ""


def elementwise(kind: str, args: Sequence[Operand], result: View) -> Primitive:
    """The primitive that applies one operation, with each operand broadcast to the result."""
    is_logical = kind == "copy" or OPERATIONS[kind].rule in _LOGICAL
    if not (is_logical and result.dtype == DType.BOOL):
        check_floats(result)
    operands = [broadcast(x, result.shape) if isinstance(x, View) else float(x) for x in args]
    return Primitive(kind, tuple(operands), result)


def check_floats(result: View) -> None:
    if result.dtype not in FLOATS:
        raise UnfusibleError("it computes with integers, and kernels with float32")


def broadcast(view: View, shape: tuple[int, ...]) -> View:
    own = [stride if n > 1 else 0 for n, stride in zip(view.shape, view.strides, strict=True)]
    return replace(view, shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))
