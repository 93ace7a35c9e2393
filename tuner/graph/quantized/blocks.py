"""Products with weights of a few bits, which have a scale and a zero for each block of a row.

The weights are a formula inside the sum, so that their floats are never stored.
"""

from dataclasses import dataclass

import numpy as np

from nltsp.ir.dtype import DType
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.products import loaded
from tuner.graph.ops.reductions import reduce
from tuner.graph.ops.shapes import pad, reshape
from tuner.graph.ops.term import Term, counting, mapped
from tuner.graph.quantized.operators import rounded

_MOST = 127


def fields(x: Term, bits: int) -> Term:
    """The numbers of so many bits in each byte, along a new last axis. The low bits come first."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"its weights have {bits} bits, and not 2, 4 or 8")
    shape = (*x.shape, 8 // bits)
    each = x.viewed(shape, lambda place: place[:-1])
    if bits == 8:
        return each
    places = counting(x.builder, shape, -1, DType.INT32).cast(x.dtype) * bits
    return mapped("rshift", each, places) & (1 << bits) - 1


@dataclass(frozen=True)
class WeightsInBlocks:
    """`(step - zero) * scale`. `steps` are unsigned, as columns × blocks × a block's bytes.

    `scales` and `zeros` are columns × blocks. Without zeros, the zero is the middle of the steps.
    """

    steps: Term
    bits: int
    scales: Term
    zeros: Term | None

    def times(self, x: Term, in_bytes: bool) -> Term:
        """The product of `x`'s rows with the columns, in float32.

        With `in_bytes`, each block of a row is first rounded to 8 bits, with a scale of its own.
        """
        steps, rank = fields(loaded(self.steps), self.bits), x.rank - 1
        _, blocks, size, count = steps.shape
        shape = (*x.shape[:-1], *steps.shape)
        x = pad(x.stored, [(0, blocks * size * count - x.shape[-1])]).stored
        x = loaded(reshape(x, (*x.shape[:-1], blocks, size * count))).cast(DType.FLOAT32)
        rows = _in_bytes(x) if in_bytes else x
        rows = rows.viewed(shape, lambda p: [*p[:rank], p[-3], p[-2] * count + p[-1]])

        def by_block(each: Term) -> Term:
            return loaded(_narrowest(each)).cast(DType.FLOAT32).viewed(shape, lambda p: p[-4:-2])

        zeros = by_block(self.zeros) if self.zeros else 2 ** (self.bits - 1)
        weights = (steps.cast(DType.FLOAT32).broadcast(shape) - zeros) * by_block(self.scales)
        return reduce(rows * weights, range(rank + 1, len(shape)), "add")


def _in_bytes(x: Term) -> Term:
    """The tensor, rounded to bytes with a scale for each run along its last axis."""
    scale = loaded(reduce(mapped("fabs", x), [-1], "max", keep=True) / _MOST)
    whole = loaded(rounded(x / scale, None, DType.INT8, range(-_MOST, _MOST + 1)))
    return whole.cast(DType.FLOAT32) * scale


def _narrowest(x: Term) -> Term:
    """A constant in 16 bits, if that changes none of it, as when the model was trained in those."""
    if x.dtype is DType.FLOAT32 and (array := x.array) is not None:
        for dtype in (DType.BFLOAT16, DType.FLOAT16):
            if np.array_equal(narrow := array.astype(dtype.numpy), array):
                return x.constant(narrow)
    return x
