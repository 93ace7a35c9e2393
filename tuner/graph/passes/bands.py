"""What a band of rows of a group's result needs, and the group that computes just that band.

Any dimension of a fixed extent can be the rows. Every band is computed by the same stages, which
have no padding along the rows: what lies outside a buffer must be filled in before them.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.sizes import count_and_unit, dimensions_of
from nltsp.ir.values.nodes import Buffer, Const, Load, Select, Value
from nltsp.ir.values.queries import gathers, loads, may_trap, names, non_address_indices
from nltsp.ir.values.rewriting import substitute
from nltsp.runtime.ranges import Ranges
from tuner.graph.passes.fusion import Group
from tuner.graph.views import change_loads, edges, ranges_of, shape_of


@dataclass(frozen=True)
class Span:
    """The rows of one buffer that a row of the group's result needs.

    The result's row `r` needs those from `r * stride + low` to `r * stride + high`. `fill` stands
    for the rows outside the buffer, if they are padding.

    A row is counted in grains, so that bands are planned in whole numbers. A grain is one element,
    unless the row's length depends on a call's sizes.
    """

    buffer: Buffer
    dimension: int
    ranges: Ranges = field(compare=False)
    stride: int = 1
    low: int = 0
    high: int = 0
    fill: float | None = None

    @cached_property
    def slabs(self) -> int:
        """How many separate runs of memory a band is."""
        return prod(shape_of(self.buffer)[: self.dimension])

    @cached_property
    def extent(self) -> int:
        return int(self.buffer.shape[self.dimension])

    @cached_property
    def row_size(self) -> int:
        return self._row[0]

    @cached_property
    def grain(self) -> int:
        return self._row[1]

    @cached_property
    def grain_bytes(self) -> int:
        """The most that a grain of every slab takes within the ranges."""
        return self.ranges.largest(self.slabs * self.grain) * self.buffer.dtype.item_bytes

    @cached_property
    def _row(self) -> tuple[int, int]:
        return count_and_unit(prod(shape_of(self.buffer)[self.dimension + 1 :]))

    def rows(self, count: int) -> int:
        return (count - 1) * self.stride + self.high - self.low + 1


def spans_of(
    group: Group, dimension: int, constants: Container[str], ranges: Ranges
) -> dict[str, Span] | None:
    """Each buffer's span by its name, or None if the group cannot be cut along `dimension`.

    A buffer that every band reads whole has no span.
    """
    spans, whole = {group[-1].name: Span(group[-1].buffer, dimension, ranges)}, set[str]()
    for stage in reversed(group):
        if (own := spans.get(stage.name)) is None or own.buffer != stage.buffer:
            return None
        axis = stage.axes[own.dimension]
        value, fill = _unpadded(stage.value, axis)
        if may_trap(value) or any(axis.name in index.names for index in non_address_indices(value)):
            return None
        if any(axis.name in names(gather.place) for gather in gathers(value)):
            return None
        whole |= stage.tables
        for load in loads(value):
            moving = [at for at, index in enumerate(load.index) if axis.name in index.names]
            if not moving:
                whole.add(load.buffer.name)
                continue
            index, name = load.index[moving[0]], load.buffer.name
            if moving[1:] or name in constants or not index.is_affine:
                return None
            bounds = index.substitute({axis.name: 0}).bounds(ranges_of(stage))
            if dimensions_of([index, *bounds, load.buffer.shape[moving[0]]]):
                return None
            step, (low, high) = index.step(axis.name), map(int, bounds)
            ends = own.low * step + low, own.high * step + high
            span = Span(load.buffer, moving[0], ranges, own.stride * step, *ends, fill)
            if step < 1 or (both := _joined(span, spans.get(name, span))) is None:
                return None
            spans[name] = both
    return spans if whole.isdisjoint(spans) else None


def band_of(group: Group, spans: Mapping[str, Span], rows: int) -> Group:
    """The group that computes one band. A buffer with a span has only the rows that are needed."""

    def within(load: Load) -> Load:
        if (span := spans.get(load.buffer.name)) is None:
            return load
        shape, index = [*load.buffer.shape], [*load.index]
        shape[span.dimension] = Index.of(span.rows(rows))
        index[span.dimension] -= span.low
        return replace(load.buffer, shape=tuple(shape)).at(*index)

    def cut(stage: Stage) -> Stage:
        span = spans[stage.name]
        axis = stage.axes[span.dimension]
        value = substitute(_unpadded(stage.value, axis)[0], {axis.name: axis.var + span.low})
        axes = tuple(Axis(a.name, span.rows(rows)) if a == axis else a for a in stage.axes)
        return Stage.of(stage.name, axes, change_loads(value, within), stage.reduce, stage.combine)

    return tuple(map(cut, group))


def _unpadded(value: Value, axis: Axis) -> tuple[Value, float | None]:
    """The value without the guards that keep the axis inside a buffer, and their fill value."""
    match value:
        case Select(guards, Load() as load, Const(fill)):
            own = {edge for edge in edges(load) if axis.name in edge.names}
            if (left := tuple(guard for guard in guards if guard not in own)) != guards:
                return replace(value, guards=left) if left else value.then, fill
    return value, None


def _joined(one: Span, other: Span) -> Span | None:
    fills = {one.fill, other.fill} - {None}
    alike = replace(one, low=other.low, high=other.high, fill=other.fill) == other
    if not alike or len(fills) > 1:
        return None
    low, high = min(one.low, other.low), max(one.high, other.high)
    return replace(one, low=low, high=high, fill=next(iter(fills), None))
