"""Sample a map between its elements, at places that come from data or from its sizes."""

from functools import reduce
from math import prod
from operator import add

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from tuner.graph.ops.arithmetic import absolute, clamp
from tuner.graph.ops.lookups import taken
from tuner.graph.ops.reductions import total
from tuner.graph.ops.shapes import along, reshape, transpose, unsqueeze
from tuner.graph.ops.term import Shape, Term, counting, full, mapped, where

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_CUBIC_SLOPE = -0.75


def grid_sample(x: Term, grid: Term, mode: str, padding: str, corners: bool) -> Term:
    """Sample `x`, which is batch × channels × map, at the places in `grid`.

    `grid` is batch × places × coordinates, and the first coordinate is along the map's last axis.

    `mode` is nearest, linear or cubic, and `padding` is zeros, border or reflection. With
    `corners`, ±1 are the centres of the outermost elements, and else their outer edges.
    """
    (batch, channels, *extents), taps, lead = x.shape, _TAPS[mode], grid.rank - 1
    grid = grid.cast(DType.FLOAT64) if x.dtype == DType.FLOAT64 else grid.wide
    shape = (*grid.shape[:-1], *[taps] * len(extents))
    index, weight = counting(x.builder, shape, 0), full(x.builder, shape, 1, grid.dtype)
    inside = full(x.builder, shape, True, DType.BOOL)
    for axis, extent in enumerate(extents):
        unit = _coordinate(grid, len(extents) - 1 - axis, shape) + 1
        place = unit / 2 * (extent - 1) if corners else (unit * extent - 1) / 2
        if mode != "cubic":
            place = _brought_in(place, extent, padding, corners)
        row = mapped("nearbyint" if mode == "nearest" else "floor", place)
        if mode != "nearest":
            row = row + (counting(x.builder, shape, lead + axis, row.dtype) - (taps // 2 - 1))
            weight = weight * _weight(absolute(place - row), mode)
        if mode == "cubic":
            row = _brought_in(row, extent, padding, corners)
        fits = (row >= 0) & (row <= extent - 1)
        index, inside = index * extent + where(fits, row, 0).cast(DType.INT64), inside & fits
    index = where(inside, index, -1).stored
    rows = reshape(transpose(x, [0, *range(2, x.rank), 1]), (batch * prod(extents), channels))
    seen = where(unsqueeze(index, [-1]) >= 0, taken(rows, 0, index).wide, 0)
    if mode != "nearest":
        terms = seen.cast(weight.dtype) * unsqueeze(weight.stored, [-1])
        seen = total(terms, range(lead, len(shape)))
    return transpose(reshape(seen, (*shape[:lead], channels)), [0, -1, *range(1, lead)])


def _coordinate(grid: Term, which: int, shape: Shape) -> Term:
    return grid.viewed(shape, lambda place: [*place[: grid.rank - 1], Index.of(which)])


def _brought_in(place: Term, extent: int, padding: str, corners: bool) -> Term:
    if padding == "reflection" and (span := extent - corners):
        edge = 0 if corners else -0.5
        turned = span - absolute(mapped("mod", absolute(place - edge), 2 * span) - span) + edge
        place = where((place >= 0) & (place <= extent - 1), place, turned)
    return place if padding == "zeros" else clamp(place, 0, extent - 1)


def _weight(far: Term, mode: str) -> Term:
    if mode == "linear":
        return 1 - far
    a = _CUBIC_SLOPE
    inner, outer = ((a + 2) * far - (a + 3)) * far * far + 1, a * (far - 1) * (far - 2) * (far - 2)
    return where(far <= 1, inner, outer)


def rows_at(x: Term, axis: int, rows: Term) -> Term:
    """The rows that a vector of whole floats names. One outside the axis gives the nearest end."""
    return taken(x, axis, clamp(rows.cast(DType.INT64), 0, x.shape[axis] - 1))


def interpolated(x: Term, axis: int, places: Term, cubic: float | None) -> Term:
    """The values at these `places`: linear, or cubic with that coefficient."""
    x, places, reach = x.stored, places.stored, 1 if cubic is None else 2
    terms = []
    for tap in range(1 - reach, reach + 1):
        rows = mapped("floor", places) + tap
        far = absolute(rows - places)
        if cubic is None:
            weight = 1 - far
        elif tap in (0, 1):
            weight = ((cubic + 2) * far - (cubic + 3)) * far * far + 1
        else:
            weight = cubic * (far - 1) * (far - 2) * (far - 2)
        weight = along(weight.cast(x.wide.dtype), axis, x.rank)
        terms.append(where(weight.equals(0), 0, rows_at(x, axis, rows).wide * weight))
    return reduce(add, terms)
