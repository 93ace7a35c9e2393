"""A window that slides over a tensor's last axes, and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce as folded
from math import prod

import numpy as np

from nltsp.ir.algorithm import identity
from nltsp.ir.index import Index
from nltsp.ir.sizes import greatest, is_sure, least, varies
from nltsp.runtime.arrays import Array
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.reductions import reduce, total
from tuner.graph.ops.shapes import pad, reshape
from tuner.graph.ops.term import Operand, Place, Term, counting, full, where


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field has an entry for each axis; `pads` go before and after."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.sizes, self.dilations, strict=True)]

    def counts(self, extents: Sequence[int]) -> list[int]:
        """At how many places the window stops along each axis."""
        each = zip(extents, self.pads, self.spans, self.strides, strict=True)
        counts = [(n + sum(pair) - span) // stride + 1 for n, pair, span, stride in each]
        if any(is_sure(-count) for count in counts):
            raise UnsupportedError(f"a window of {self.spans} does not fit in {[*extents]}")
        return counts

    def check_fits(self, x: Term, counts: Sequence[int]) -> None:
        """Make a call fail at sizes where the window stops nowhere."""
        for count in counts:
            x.builder.require(count - 1, f"its window of {self.spans} fits in {x.shape}")

    def ceiled(self, extents: Sequence[int]) -> list[int]:
        """As `counts`, but a last stop may reach past the padding, if it does not start in that."""
        each = zip(extents, self.pads, self.spans, self.strides, strict=True)
        pairs = (
            (-((span - n - sum(pads)) // stride), (n + pads[0] - 1) // stride)
            for n, pads, span, stride in each
        )
        return [greatest(least(last, inside), last - 1) + 1 for last, inside in pairs]

    def reaching(self, counts: Sequence[int], extents: Sequence[int]) -> Window:
        """The window, padded at the end if need be, to stop `counts` times. That is `ceil_mode`."""
        each = zip(counts, extents, self.pads, self.spans, self.strides, strict=True)
        pads = tuple(
            (before, greatest(after, (count - 1) * stride + span - before - extent))
            for count, extent, (before, after), span, stride in each
        )
        return replace(self, pads=pads)

    def place(self, stop: Place, tap: Place) -> list[Index]:
        """The place in the padded tensor that one tap reads at one stop."""
        each = zip(stop, self.strides, tap, self.dilations, strict=True)
        return [at * stride + k * gap for at, stride, k, gap in each]

    def over(self, x: Term, fill: float, counts: Sequence[int]) -> Term:
        """The elements under the window. The axes are the leading ones, the stops, then the taps.

        Taps that lie past the data at every stop are left out, for some windows dwarf their maps.
        """
        lead = x.rank - len(self.sizes)
        each = zip(self.sizes, x.shape[lead:], self.pads, self.dilations, strict=True)
        sizes = [
            size if varies(n, pair[0]) else max(min(size, (n + pair[0] - 1) // gap + 1), 1)
            for size, n, pair, gap in each
        ]
        self.check_fits(x, counts)
        short = replace(self, sizes=tuple(sizes)).reaching(counts, x.shape[lead:])
        padded = pad(x.stored, short.pads, fill).stored
        return padded.viewed(
            (*x.shape[:lead], *counts, *sizes),
            lambda p: [*p[:lead], *self.place(p[lead : x.rank], p[x.rank :])],
        )

    @property
    def taps(self) -> range:
        """The axes of the taps in what `over` gives."""
        return range(-len(self.sizes), 0)

    def covered(self, extents: Sequence[int], counts: Sequence[int], with_pads: bool) -> Array:
        """At each stop, how many taps lie on the data, or on that and its `pads`."""
        each = []
        for at, (extent, count) in enumerate(zip(extents, counts, strict=True)):
            (before, after), taps = self.pads[at], np.arange(self.sizes[at]) * self.dilations[at]
            places = np.arange(count)[:, None] * self.strides[at] + taps - before
            low, high = (-before, extent + after) if with_pads else (0, extent)
            inside = (places >= low) & (places < high)
            each.append(inside.sum(1))
        return np.asarray(folded(np.multiply.outer, each))


def max_pool(x: Term, window: Window, counts: Sequence[int]) -> Term:
    seen = window.over(x, identity("max", x.dtype).number, counts)
    return reduce(seen.wide, window.taps, "max")


def max_pool_places(x: Term, window: Window, peaks: Term) -> Term:
    """The flat index, within the pooled axes, of each window's first maximum or last NaN."""
    extents, counts = (each.shape[-len(window.sizes) :] for each in (x, peaks))
    numbers = reshape(counting(x.builder, [size := prod(extents)], 0), extents)
    places, seen = window.over(numbers, size, counts), window.over(x, 0, counts).wide
    top = reshape(peaks, (*peaks.shape, *[1] * len(counts))).wide
    rank = where(seen.equals(top), places, where(seen.equals(seen), size, -1 - places))
    first = reduce(rank, window.taps, "min")
    return where(first < 0, -1 - first, first)


def sum_pool(x: Term, window: Window, counts: Sequence[int]) -> Term:
    return total(window.over(x, 0, counts), window.taps)


def _covered(sums: Term, window: Window, extents: Sequence[int], with_pads: bool) -> Operand:
    """`Window.covered`, computed in each call."""
    counts = sums.shape[-len(extents) :]
    pads = window.pads if with_pads else [(0, 0)] * len(extents)
    shape = [extent + sum(pair) for extent, pair in zip(extents, pads, strict=True)]
    own = replace(window, pads=((0, 0),) * len(extents)) if with_pads else window
    if not any(amount for pair in own.reaching(counts, shape).pads for amount in pair):
        return prod(window.sizes)
    return sum_pool(full(sums.builder, shape, 1, sums.dtype), own, counts)


def average_pool(x: Term, window: Window, counts: Sequence[int], with_pads: bool) -> Term:
    """The mean of the floats in each window. If `with_pads`, the padding counts as zeros."""
    sums = sum_pool(x, window, counts)
    if varies(*counts, *x.shape[-len(counts) :]):
        return sums / _covered(sums, window, x.shape[-len(counts) :], with_pads)
    covered = window.covered(x.shape[-len(counts) :], counts, with_pads).astype(sums.dtype)
    is_even = (covered == covered.flat[0]).all()
    return sums / (covered.flat[0].item() if is_even else x.constant(covered))
