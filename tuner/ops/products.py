"""Sums of products: of matrices, and of windows with filters."""

from collections.abc import Sequence

from nltsp.value import Load
from tuner.graph.builder import UnsupportedError
from tuner.ops.reductions import reduce
from tuner.ops.shapes import flip, pad, reshape, spread, transpose
from tuner.ops.term import Place, Term, common_shape
from tuner.ops.windows import Window


def factor(x: Term) -> Term:
    """A plain load even of a single constant, for that is how rules know a product."""
    buffer = x.buffer

    def element(place: Place) -> Load:
        return buffer.at(*place)

    loaded = Term(x.builder, x.shape, x.dtype, element, buffer)
    return loaded.cast("int32") if x.dtype == "bool" else loaded.wide


def matmul(a: Term, b: Term) -> Term:
    """As numpy's, with vectors and batches that broadcast."""
    if not (a.rank and b.rank) or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise UnsupportedError(f"the shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    shape, first = (*batch, *rows, *columns, a.shape[-1]), len(batch)

    def leading(x: Term, place: Place) -> Place:
        return place[first - len(x.shape[:-2]) : first]

    left = factor(a).viewed(shape, lambda p: [*leading(a, p), *p[first:][: len(rows)], p[-1]])
    right = factor(b).viewed(shape, lambda p: [*leading(b, p), p[-1], *p[first + len(rows) : -1]])
    return reduce(left * right, [-1], "add")


def convolution(x: Term, filters: Term, window: Window, groups: int = 1) -> Term:
    """`x` is batch × channels × places, and `filters` are results × a group's channels × taps."""
    (batch, channels, *extents), (results, depth, *_) = x.shape, filters.shape
    if channels != depth * groups or results % groups or filters.shape[2:] != window.sizes:
        raise UnsupportedError(f"filters of the shape {filters.shape} do not fit {x.shape}")
    rank, counts = x.rank, window.counts(extents)
    shape = (batch, results, *counts, depth, *window.sizes)

    def seen(place: Place) -> Place:
        first = place[1] // (results // groups) * depth * (groups > 1)
        return [place[0], first + place[rank], *window.place(place[2:rank], place[rank + 1 :])]

    data = factor(pad(x.stored, window.pads)).viewed(shape, seen)
    weights = factor(filters).viewed(shape, lambda place: [place[1], *place[rank:]])
    return reduce(data * weights, range(rank, len(shape)), "add")


def transposed_convolution(
    x: Term, filters: Term, window: Window, more: Sequence[int], groups: int = 1
) -> Term:
    """`filters` are channels × a group's results × taps. The result has `more` at each end.

    It is a convolution of the data spread with zeros, which `graph.phases` takes out again.
    """
    channels, results, *sizes = filters.shape
    depth, ones = channels // groups, (1,) * len(sizes)
    apart = reshape(filters, (groups, depth, results, *sizes))
    turned = flip(transpose(apart, (0, 2, 1, *range(3, apart.rank))), range(3, apart.rank))
    pads = tuple(
        (span - 1 - before, span - 1 - after + extra)
        for span, (before, after), extra in zip(window.spans, window.pads, more, strict=True)
    )
    return convolution(
        spread(x.stored, window.strides),
        reshape(turned, (groups * results, depth, *sizes)),
        Window(window.sizes, ones, window.dilations, pads),
        groups,
    )
