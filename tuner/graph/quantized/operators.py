"""Operators that turn floats into small integers, and back.

A scale or a zero is loaded even if it is one number, so that layers which differ only in those are
one task. `tuner.graph.quantized.dequantized` keeps the work between these operators in integers.
"""

from dataclasses import replace

import numpy as np

from nltsp.ir.dtype import DType
from nltsp.schedule.patterns import clamping
from tuner.graph.ops.arithmetic import maximum
from tuner.graph.ops.products import loaded
from tuner.graph.ops.reductions import reduce
from tuner.graph.ops.shapes import along, reshape, sliced
from tuner.graph.ops.term import Term, aligned


def rounded(steps: Term, zero: Term | None, dtype: DType, span: range | None = None) -> Term:
    """`steps` rounded to even, plus the zero, and kept within the type or the `span`.

    A NaN becomes the least value.
    """
    span = span or range(int(dtype.least), int(dtype.most) + 1)
    whole, exact = (
        (DType.INT32, DType.FLOAT32) if dtype.bits <= 16 else (DType.INT64, DType.FLOAT64)
    )
    steps = steps.cast(max(steps.dtype, exact, key=lambda each: each.bits))
    offset = zero.cast(whole) if zero else steps.filled(0).cast(whole)
    low, high = ((end - offset).cast(steps.dtype) for end in (span[0], span[-1]))
    parts = aligned(steps, low, high)
    kept = replace(parts[0], held=None, element=lambda p: clamping(*(x.element(p) for x in parts)))
    return (kept.cast(whole) + offset).cast(dtype)


def quantize(x: Term, scale: Term, zero: Term | None, dtype: DType) -> Term:
    """`x / scale` as an integer. The scale and the zero must broadcast to the tensor."""
    return rounded(x.wide / scale.cast(x.wide.dtype), zero, dtype)


def dequantize(q: Term, scale: Term | None, zero: Term | None) -> Term:
    """`(q - zero) * scale` in at least float32, or with no scale the int32 difference."""
    steps = q.stored.cast(DType.INT32)
    steps = steps - zero.cast(DType.INT32) if zero else steps
    return steps.cast(scale.wide.dtype) * scale.wide if scale else steps


def parameter(given: Term, axis: int = 0, rank: int = 1) -> Term:
    """A scale or a zero: one number, or a vector along an axis of a tensor of that rank."""
    return loaded(reshape(given, ()) if given.size == 1 else along(given, axis, rank))


def extremes(x: Term) -> tuple[Term, Term]:
    """The least and the greatest of the elements and zero, found in one pass over the rows."""
    x = x.stored.wide
    signs = x.constant(np.array([-1, 1], x.dtype.numpy))
    both = x.viewed((2, *x.shape), lambda place: place[1:]) * along(signs, 0, x.rank + 1)
    rows = reduce(both, [-1], "max") if x.rank > 1 else both
    peaks = maximum(reduce(rows, range(1, rows.rank), "max"), 0).stored
    least, most = (reshape(sliced(peaks, 0, range(at, at + 1)), ()) for at in (0, 1))
    return 0 - least, most
