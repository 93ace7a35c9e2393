"""Pools over regions of interest. How many samples a bin has depends on the data.

Stages lay out each bin's samples along each axis, and plain loops visit them. No box, however wild,
makes a loop leave the map or run for long.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from tvm import tirx

from nltsp.codegen.tir_nodes import Tir
from nltsp.codegen.tir_sizes import expression
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import least
from nltsp.ir.values.nodes import Buffer
from tuner.graph.ops.arithmetic import clamp, maximum, minimum
from tuner.graph.ops.lookups import called, check_indices
from tuner.graph.ops.loops import combined, function_of, nested, row_at
from tuner.graph.ops.shapes import concat, reshape, split, transpose
from tuner.graph.ops.term import Term, aligned, counting, mapped, where
from tuner.workloads.workload import Irregular

# The rows that a sample reads, each with its weight.
_Taps = list[tuple[Tir, Tir]]
_FIELDS = 5
_IN_TORCH = """\
def along(table, extent):
    origin, size, samples, skipped, count = table.unbind(2)
    count = count.nan_to_num(0).clamp(0, {most}).long()
    for step in range(int(count.max())):
        place = origin + {place}
        near = place.nan_to_num(0).clamp(0, extent - 1)
        low, past = near.long(), near - near.floor()
        taps = [(low, 1 - past), ((low + 1).clamp(max=extent - 1), past)][:{taps}]
        yield taps, step < count, (place >= -1) & (place <= extent)
def both(of_row, of_column):
    return of_row[:, :, None, None] * of_column[:, None, :, None]
y.fill_({first})
member, columns = members.clamp(0, x.shape[0] - 1).view(-1, 1, 1), [*along(across, x.shape[2])]
for down_taps, has_row, is_in_row in along(down, x.shape[1]):
    for across_taps, has_column, is_in_column in columns:
        for row, u in down_taps:
            for column, v in across_taps:
                new = x[member, row[:, :, None], column[:, None, :]] * both(u, v)
                new = torch.{combine}(y, {kept})
                y.copy_(torch.where(both(has_row, has_column), new, y))"""


@dataclass(frozen=True)
class Pooling:
    """The settings of a pool over regions. A bin has `samples` along each axis.

    Boxes are multiplied by `scale`, and then `shift` is subtracted.

    With no `samples`, it has about one for each element that it covers. `combine` is mean, or max
    for the greatest weighted neighbour, or whole for the maximum of the bin's own elements.
    """

    bins: tuple[int, int]
    scale: float
    combine: str
    samples: int = 0
    shift: float = 0


@dataclass(frozen=True)
class _Bins:
    """Where each bin's samples lie along one axis. Each field is boxes × bins × 1.

    Of a bin's `samples`, the loops skip the first `skipped` and visit the next `count`.
    """

    origin: Term
    size: Term
    samples: Term
    skipped: Term
    count: Term

    @property
    def table(self) -> Term:
        return concat(aligned(self.origin, self.size, self.samples, self.skipped, self.count), 2)


def pooled(x: Term, boxes: Term, members: Term, pooling: Pooling) -> Term:
    """Pool `x`, which is batch × channels × map, over boxes (x1, y1, x2, y2).

    `members` says which map of the batch each box is in.
    """
    check_indices(members := members.stored, x.shape[0], wraps=False)
    x.builder.require(least(*x.shape) - 1, "its maps are not empty")
    x, count = transpose(x.wide, (0, 2, 3, 1)), boxes.shape[0]
    ends = reshape(boxes, (count, 1, 4)).cast(x.dtype) * pooling.scale - pooling.shift
    left, top, right, bottom = split(ends, 2, [1] * 4)
    down, across = (
        _bins(pooling, *pair, pooling.bins[axis], x.shape[1 + axis])
        for axis, pair in enumerate([(top, bottom), (left, right)])
    )
    function, shape = (
        _function(x.dtype, x.shape, count, pooling),
        (count, *pooling.bins, x.shape[3]),
    )
    y = called(function, shape, x, down.table, across.table, members.cast(DType.INT64))
    rows, columns = reshape(down.samples, (*shape[:2], 1, 1)), across.samples
    samples = rows * reshape(columns, (count, 1, shape[2], 1))
    y = y / maximum(samples, 1) if pooling.combine == "mean" else where(samples > 0, y, 0)
    return transpose(y, (0, 3, 1, 2))


def _bins(pooling: Pooling, start: Term, end: Term, bins: int, extent: int) -> _Bins:
    at = counting(start.builder, (start.shape[0], bins, 1), 1, start.dtype)
    if pooling.combine == "whole":
        start, end = (mapped("trunc", e + where(e < 0, -0.5, e.filled(0.5))) for e in (start, end))
        size = maximum(end - start + 1, 1) / bins
        first = clamp(mapped("floor", at * size) + start, 0, extent)
        count = maximum(clamp(mapped("ceil", (at + 1) * size) + start, 0, extent) - first, 0)
        return _Bins(first, size, count, at.filled(0), count)
    size = (end - start if pooling.shift else maximum(end - start, 1)) / bins
    origin, given = start + at * size, at.filled(pooling.samples)
    if pooling.samples:
        return _Bins(origin, size, given, at.filled(0), given)
    samples = maximum(mapped("ceil", size), 0).broadcast(at.shape)
    # All but one of those before the map are skipped. That one still adds its zero.
    before = mapped("floor", (-1 - origin) * samples / size) - 1
    skipped = where(before > 0, minimum(before, samples - 1), 0)
    return _Bins(origin, size, samples, skipped, samples - skipped)


def _within(value: Tir, high: int) -> Tir:
    """The value, limited to between 0 and `high`. A NaN becomes 0."""
    lowest, highest = (expression(end).astype(str(value.ty.dtype)) for end in (0, high))
    return tirx.Select(value > lowest, tirx.Min(value, highest), lowest)


def _over_samples(
    fields: Sequence[Tir], extent: int, pooling: Pooling, body: Callable[[_Taps, Tir], Tir]
) -> Tir:
    """A loop over a bin's samples. `body` gets a sample's taps, and whether it lies on the map."""
    origin, size, samples, skipped, count = fields
    number = (step := tirx.Var("k", "int64")).astype(str(origin.ty.dtype))
    if is_whole := pooling.combine == "whole":
        place = origin + number
    else:
        place = origin + (skipped + number + 0.5) * size / samples
    low = (near := _within(place, extent - 1)).astype("int64")
    past = near - tirx.floor(near)
    taps = [(low, 1 - past), (tirx.Min(low + 1, expression(extent - 1)), past)]
    taps = taps[:1] if is_whole else taps
    # Many samples lie over half a row apart, so only so many can be on the map.
    steps = _within(count, pooling.samples or 2 * extent + 6).astype("int64")
    inner = body(taps, tirx.And(place >= -1, place <= expression(extent)))
    return tirx.For(step, expression(0), steps, tirx.ForKind.SERIAL, inner)


@lru_cache(maxsize=256)
def _function(dtype: DType, shape: tuple[int, ...], count: int, pooling: Pooling) -> Irregular:
    """The loops that pool batch × height × width × channels into boxes × bins × channels."""
    batch, height, width, channels = shape
    combine, first = ("add", 0) if pooling.combine == "mean" else ("max", -inf)

    def body(x: Tir, down: Tir, across: Tir, members: Tir, y: Tir) -> Tir:
        def one_bin(box: Tir, i: Tir, j: Tir) -> Tir:
            def fields(table: Tir, at: Tir) -> list[Tir]:
                return [tirx.BufferLoad(table, [box, at, expression(k)]) for k in range(_FIELDS)]

            def taking(value: Callable[[Tir], Tir]) -> Tir:
                def update(channel: Tir) -> Tir:
                    place = [box, i, j, channel]
                    new = combined(combine, tirx.BufferLoad(y, place), value(channel), dtype)
                    return tirx.BufferStore(y, new, place)

                return nested([channels], update)

            def tap(row: Tir, column: Tir, weight: Tir) -> Tir:
                member = row_at(members, box, batch)
                return taking(lambda c: tirx.BufferLoad(x, [member, row, column, c]) * weight)

            def along_row(rows: _Taps, is_in_row: Tir) -> Tir:
                def sample(columns: _Taps, is_in_column: Tir) -> Tir:
                    taps = [tap(r, c, u * v) for r, u in rows for c, v in columns]
                    if not taps[1:]:
                        return taps[0]
                    outside = taking(lambda _: tirx.const(0, dtype))
                    inside = tirx.And(is_in_row, is_in_column)
                    return tirx.IfThenElse(inside, tirx.SeqStmt(taps), outside)

                return _over_samples(fields(across, j), width, pooling, sample)

            start = tirx.const(first, dtype)
            cleared = nested([channels], lambda c: tirx.BufferStore(y, start, [box, i, j, c]))
            return tirx.SeqStmt(
                [cleared, _over_samples(fields(down, i), height, pooling, along_row)]
            )

        return nested((count, *pooling.bins), one_bin)

    inputs = [Buffer.of("x", dtype, *shape)]
    for name, bins in zip(("down", "across"), pooling.bins, strict=True):
        inputs.append(Buffer.of(name, dtype, count, bins, _FIELDS))
    inputs.append(Buffer.of("members", DType.INT64, count))
    result = Buffer.of("y", dtype, count, *pooling.bins, channels)
    return function_of("it pools regions", inputs, result, body, _in_torch(pooling))


def _in_torch(pooling: Pooling) -> list[str]:
    """The same loops over samples, each step of which takes every bin at once."""
    is_whole, is_mean = pooling.combine == "whole", pooling.combine == "mean"
    return _IN_TORCH.format(
        most=pooling.samples or "2 * extent + 6",
        place="step" if is_whole else "(skipped + step + 0.5) * size / samples",
        taps=1 if is_whole else 2,
        kept="new" if is_whole else "new.masked_fill(~both(is_in_row, is_in_column), 0)",
        first=0 if is_mean else '-float("inf")',
        combine="add" if is_mean else "maximum",
    ).splitlines()
