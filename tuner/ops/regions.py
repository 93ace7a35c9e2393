"""Pools over regions of interest, as plain loops, since how far they run depends on the data.

A map is batch × height × width × channels, a box is (x1, y1, x2, y2), and a result is boxes × bins
down × bins across × channels. No box, however wild, makes a loop leave the map or run for long.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from tvm import tirx

from nltsp.tir_nodes import Tir
from nltsp.value import Buffer
from tuner.ops.lookups import called, check_indices
from tuner.ops.loops import function_of, integer, nested, row_at
from tuner.ops.shapes import transpose
from tuner.ops.term import Term
from tuner.workloads.workload import Irregular

# It gives the statement for one of the values that it is run over.
Body = Callable[[Tir], Tir]


@dataclass(frozen=True)
class Pooling:
    """Boxes are multiplied by `scale`, less `shift`. A bin has `samples` along each axis.

    With no `samples`, it has about one for each element that it covers. `combine` is mean, or max
    for the greatest weighted neighbour. It is whole for the maximum of a bin's own elements.
    """

    bins: tuple[int, int]
    scale: float
    combine: str
    samples: int = 0
    shift: float = 0


def pooled(x: Term, boxes: Term, samples: Term, pooling: Pooling) -> Term:
    """`x` and the result have their channels second. `samples` is each box's place in the batch."""
    check_indices(samples := samples.stored, x.shape[0], wraps=False)
    x, count = transpose(x.wide, (0, 2, 3, 1)), boxes.shape[0]
    function = _function(x.dtype, x.shape, count, pooling)
    operands = x, boxes.cast(x.dtype), samples.cast("int64")
    return transpose(called(function, (count, *pooling.bins, x.shape[3]), *operands), (0, 3, 1, 2))


def _within(value: Tir, low: float, high: float) -> Tir:
    """A NaN becomes `low`."""
    least, most = (tirx.const(end, str(value.ty.dtype)) for end in (low, high))
    return tirx.Select(value > least, tirx.Select(value < most, value, most), least)


def _bound(value: Tir, body: Body) -> Tir:
    var = tirx.Var("t", str(value.ty.dtype))
    return tirx.SeqStmt([tirx.Bind(var, value), body(var)])


def _counted(count: Tir, body: Body) -> Tir:
    step = tirx.Var("k", "int64")
    return tirx.For(step, integer(0), count.astype("int64"), tirx.ForKind.SERIAL, body(step))


class _Side:
    """One bin along one axis of the map."""

    def __init__(self, pooling: Pooling, ends: list[Tir], at: Tir, bins: int, extent: int) -> None:
        self._dtype, self._extent = str(ends[0].ty.dtype), extent
        start, end = (each * pooling.scale - pooling.shift for each in ends)
        if pooling.combine == "whole":
            start, end = (
                tirx.trunc(e + tirx.Select(e < 0, e * 0 - 0.5, e * 0 + 0.5)) for e in (start, end)
            )
            end = end + 1
        self._size = (end - start if pooling.shift else _within(end - start, 1, inf)) / bins
        self._start, self._at = start, at.astype(self._dtype)
        given = tirx.const(pooling.samples, self._dtype)
        self.samples = given if pooling.samples else _within(tirx.ceil(self._size), 0, inf)
        self._is_adaptive = not pooling.samples

    @property
    def _edges(self) -> list[Tir]:
        ends = tirx.floor(self._at * self._size), tirx.ceil((self._at + 1) * self._size)
        return [_within(end + self._start, 0, self._extent) for end in ends]

    @property
    def is_empty(self) -> Tir:
        first, stop = self._edges
        return stop <= first

    def over_rows(self, body: Body) -> Tir:
        first, stop = self._edges
        return _counted(stop - first, lambda k: body(k + first.astype("int64")))

    def over_samples(self, body: Callable[[list[tuple[Tir, Tir]], Tir], Tir]) -> Tir:
        """`body` gets the two rows around a sample with their weights, and whether it is inside."""
        origin, gap = self._start + self._at * self._size, self._size / self.samples
        skipped, count = self.samples * 0, self.samples
        if self._is_adaptive:
            # Many samples lie over half a row apart, so only this many can be on the map.
            skipped = _within(tirx.floor((-1 - origin) / gap) - 1, 0, inf)
            skipped = tirx.Select(skipped < count, skipped, count - 1)
            count = _within(count - skipped, 0, 2 * self._extent + 6)
            count = tirx.Select(self.samples > 0, count, tirx.const(0, self._dtype))

        def sample(place: Tir) -> Tir:
            near = _within(place, 0, self._extent - 1)
            past, low = near - tirx.floor(near), near.astype("int64")
            taps = [(low, 1 - past), (tirx.Min(low + 1, integer(self._extent - 1)), past)]
            return body(taps, tirx.And(place >= -1, place <= self._extent))

        def step(k: Tir) -> Tir:
            middle = skipped + k.astype(self._dtype) + 0.5
            return _bound(origin + middle * self._size / self.samples, sample)

        return _counted(count, step)


@lru_cache(maxsize=256)
def _function(dtype: str, shape: tuple[int, ...], count: int, pooling: Pooling) -> Irregular:
    batch, *extents, channels = shape
    zero, least = tirx.const(0, dtype), tirx.const(-inf, dtype)

    def body(x: Tir, boxes: Tir, samples: Tir, y: Tir) -> Tir:
        def one_bin(box: Tir, *at: Tir) -> Tir:
            ends = [
                [tirx.BufferLoad(boxes, [box, integer(k)]) for k in pair]
                for pair in ((1, 3), (0, 2))
            ]
            down, across = (
                _Side(pooling, *each) for each in zip(ends, at, pooling.bins, extents, strict=True)
            )

            def load(row: Tir, column: Tir, channel: Tir) -> Tir:
                return tirx.BufferLoad(x, [row_at(samples, box, batch), row, column, channel])

            def update(value: Callable[[Tir, Tir], Tir]) -> Tir:
                """`value` gets the old one and the channel."""

                def store(channel: Tir) -> Tir:
                    place = [box, *at, channel]
                    return tirx.BufferStore(y, value(tirx.BufferLoad(y, place), channel), place)

                return nested([channels], store)

            def mixed(
                rows: list[tuple[Tir, Tir]], columns: list[tuple[Tir, Tir]], inside: Tir
            ) -> Tir:
                def value(old: Tir, channel: Tir) -> Tir:
                    a, b, c, d = (
                        load(i, j, channel) * (u * v) for i, u in rows for j, v in columns
                    )
                    if pooling.combine == "mean":
                        return old + tirx.Select(inside, a + b + c + d, zero)
                    return _greater(
                        old, tirx.Select(inside, _greater(_greater(a, b), _greater(c, d)), zero)
                    )

                return update(value)

            if pooling.combine == "whole":
                is_empty = tirx.Or(down.is_empty, across.is_empty)
                loops = down.over_rows(
                    lambda i: across.over_rows(
                        lambda j: update(lambda old, c: _greater(old, load(i, j, c)))
                    )
                )
            else:
                is_empty = tirx.Or(down.samples < 1, across.samples < 1)
                loops = down.over_samples(
                    lambda rows, a: across.over_samples(
                        lambda columns, b: mixed(rows, columns, tirx.And(a, b))
                    )
                )
            if pooling.combine != "mean":
                return tirx.SeqStmt([update(lambda *_: tirx.Select(is_empty, zero, least)), loops])
            terms = _within(down.samples * across.samples, 1, inf)
            return tirx.SeqStmt(
                [update(lambda *_: zero), loops, update(lambda old, _: old / terms)]
            )

        return nested((count, *pooling.bins), one_bin)

    inputs = [Buffer.of("x", dtype, *shape), Buffer.of("boxes", dtype, count, 4)]
    inputs.append(Buffer.of("samples", "int64", count))
    result = Buffer.of("y", dtype, count, *pooling.bins, channels)
    return function_of("it pools regions", inputs, result, body)


def _greater(a: Tir, b: Tir) -> Tir:
    return tirx.Select(tirx.Or(b > a, tirx.isnan(b)), b, a)
