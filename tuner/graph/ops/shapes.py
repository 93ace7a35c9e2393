"""Operators that only move elements. An axis may count from the end."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from math import prod

from nltsp.ir.index import Index
from nltsp.ir.sizes import greatest, is_sure, least, varies
from nltsp.ir.values.nodes import Select, Value
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.term import Place, Shape, Term, full, number_of

# A concatenation is one formula that nests as deep as it has parts.
_MAX_PARTS = 64
_BEYOND = 2**31 - 1


def axis_of(x: Term, axis: int) -> int:
    if not -x.rank <= axis < x.rank:
        raise UnsupportedError(f"a tensor of the shape {x.shape} has no axis {axis}")
    return axis % x.rank


def with_extent(shape: Shape, axis: int, *extents: int) -> tuple[int, ...]:
    """The shape with `extents` in place of the extent of `axis`."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _with_index(place: Place, axis: int, index: Index) -> Place:
    return [*place[:axis], index, *place[axis + 1 :]]


def completed(shape: Shape, size: int) -> list[int]:
    """The shape, with a -1 replaced by the extent that makes up `size`."""
    rest = -prod(shape)
    is_open = [*shape].count(-1) == 1 and rest != 0
    return [size // rest if is_open and extent == -1 else extent for extent in shape]


def reshape(x: Term, shape: Shape) -> Term:
    if any(is_sure(-1 - n) for n in shape) or (
        prod(shape) != x.size and not varies(*shape, x.size)
    ):
        raise UnsupportedError(f"the shape {x.shape} cannot become {tuple(shape)}")
    x.builder.require(prod(shape) - x.size, f"{x.shape} can become {tuple(shape)}", is_exact=True)
    for extent in shape:
        x.builder.require(extent)
    if tuple(shape) == x.shape:
        return x
    return Term.of(x.builder, replace(x.buffer, shape=tuple(map(Index.of, shape))))


def unsqueeze(x: Term, axes: Iterable[int]) -> Term:
    """Insert axes of extent 1 at these places of the result.

    Unlike `reshape`, it stores nothing.
    """
    given = [*axes]
    rank, extents = x.rank + len(given), iter(x.shape)
    new = {axis % rank for axis in given}
    shape = [1 if at in new else next(extents) for at in range(rank)]
    if x.held:
        return reshape(x, shape)
    return x.viewed(shape, lambda place: [i for at, i in enumerate(place) if at not in new])


def along(x: Term, axis: int, rank: int) -> Term:
    """A vector, in a shape that broadcasts along that axis of a tensor of that rank."""
    return reshape(x, (x.size, *[1] * (rank - 1 - axis)))


def transpose(x: Term, order: Sequence[int]) -> Term:
    order = [axis_of(x, axis) for axis in order]
    if order == [*range(x.rank)]:
        return x
    return x.viewed(
        [x.shape[axis] for axis in order], lambda p: [p[order.index(a)] for a in range(x.rank)]
    )


def sliced(x: Term, axis: int, rows: range) -> Term:
    """The `rows` of an axis, which must lie inside it. `range(n)[a:b:c]` slices as Python does."""
    return stepped(x, axis_of(x, axis), rows.start, rows.step, len(rows))


def slice_of(x: Term, axis: int, start: int, end: int, step: int = 1) -> Term:
    """`start:end:step` of an axis, as Python slices. Exporters write a huge bound for none."""
    axis = axis_of(x, axis)
    extent, low = x.shape[axis], 0 if step > 0 else -1

    def inside(bound: int) -> int:
        if not varies(bound) and varies(extent) and abs(bound) >= _BEYOND:
            return low if bound < 0 else extent + low
        is_ahead = x.builder.holds(bound)
        return least(bound, extent + low) if is_ahead else greatest(bound + extent, low)

    first, last = inside(start), inside(end)
    count = greatest(-((first - last) // step), 0)
    return stepped(x, axis, first, 1 if count in (0, 1) else step, count)


def stepped(x: Term, axis: int, start: int, step: int, count: int) -> Term:
    """`count` rows of an axis, from `start` on. The step may be zero."""
    if (start, step, count) == (0, 1, x.shape[axis]):
        return x
    shape = with_extent(x.shape, axis, count)
    return x.viewed(shape, lambda p: _with_index(p, axis, p[axis] * step + start))


def split(x: Term, axis: int, sizes: Sequence[int]) -> list[Term]:
    starts = accumulate(sizes, initial=0)
    return [stepped(x, axis_of(x, axis), at, 1, n) for at, n in zip(starts, sizes, strict=False)]


def flip(x: Term, axes: Iterable[int]) -> Term:
    for axis in axes:
        if (extent := x.shape[axis]) not in (0, 1):
            x = stepped(x, axis_of(x, axis), extent - 1, -1, extent)
    return x


def repeat(x: Term, axis: int, times: int) -> Term:
    """Repeat each row of an axis in place, as nearest-neighbour upsampling does."""
    shape = with_extent(x.shape, axis, x.shape[axis] * times)
    return x.viewed(shape, lambda place: _with_index(place, axis, place[axis] // times))


def tile(x: Term, times: Sequence[int]) -> Term:
    pairs = [*zip(times, x.shape, strict=True)]
    apart = x.viewed([extent for pair in pairs for extent in pair], lambda place: place[1::2])
    return reshape(apart, [count * extent for count, extent in pairs])


def concat(parts: Sequence[Term], axis: int) -> Term:
    first, axis = parts[0], axis_of(parts[0], axis)
    shapes = {with_extent(each.shape, axis) for each in parts}
    is_uneven = any(
        len({n for n in each if not varies(n)}) > 1 for each in zip(*shapes, strict=False)
    )
    if is_uneven or len({(each.dtype, each.rank) for each in parts}) > 1:
        raise UnsupportedError("it joins tensors of different types or shapes")
    others = [*zip(*(with_extent(each.shape, axis, 0) for each in parts), strict=True)]
    common = [reduce(first.builder.same, extents) for extents in others]
    parts = [part for part in parts if part.shape[axis]] or [first]
    if len(parts) > _MAX_PARTS:
        runs = range(0, len(parts), _MAX_PARTS)
        return concat([concat(parts[at : at + _MAX_PARTS], axis).stored for at in runs], axis)
    *starts, total = accumulate((part.shape[axis] for part in parts), initial=0)

    def element(place: Place) -> Value:
        value = None
        for start, part in zip(starts, parts, strict=True):
            index = place[axis] - start
            own = part.element(
                _with_index(place, axis, index if part.shape[axis] != 1 else Index())
            )
            value = Select((index,), own, value) if value else own
        assert value
        return value

    shape = with_extent(common, axis, total)
    return Term(first.builder, shape, first.dtype, element) if parts[1:] else parts[0]


def pad(x: Term, pads: Sequence[tuple[int, int]], fill: float = 0) -> Term:
    """Pad the last axes with `fill`. `pads` has the amounts before and after; a negative one cuts.

    `lookups.extended` pads with the tensor's own elements.
    """
    pads = [(0, 0)] * (x.rank - len(pads)) + [*pads]
    shape = tuple(n + before + after for n, (before, after) in zip(x.shape, pads, strict=True))
    if not x.size:
        return full(x.builder, shape, fill, x.dtype)
    if not any(before or after for before, after in pads):
        return x

    def element(place: Place) -> Value:
        inner = [index - before for index, (before, _) in zip(place, pads, strict=True)]
        guards = tuple(
            guard
            for index, extent, pair in zip(inner, x.shape, pads, strict=True)
            for guard, amount in zip((index, extent - 1 - index), pair, strict=True)
            if not is_sure(-amount)
        )
        value = x.element(inner)
        return Select(guards, value, number_of(fill, x.dtype)) if guards else value

    return Term(x.builder, shape, x.dtype, element)


def spread(x: Term, steps: Sequence[int]) -> Term:
    """Put zeros between the elements of the last axes, so that the elements lie `steps` apart."""
    steps = [1] * (x.rank - len(steps)) + [*steps]
    steps = [
        step if extent not in (0, 1) else 1 for extent, step in zip(x.shape, steps, strict=True)
    ]
    if max(steps, default=1) == 1:
        return x

    def element(place: Place) -> Value:
        pairs = [*zip(place, steps, strict=True)]
        guards = tuple(at % step * sign for at, step in pairs if step > 1 for sign in (1, -1))
        return Select(guards, x.element([at // step for at, step in pairs]), number_of(0, x.dtype))

    shape = tuple((extent - 1) * step + 1 for extent, step in zip(x.shape, steps, strict=True))
    return Term(x.builder, shape, x.dtype, element)
