"""Sums of products: of matrices, of windows with filters, and over labelled axes."""

from collections.abc import Iterable, Sequence

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Load
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.reductions import reduce, total
from tuner.graph.ops.shapes import flip, pad, reshape, spread, transpose
from tuner.graph.ops.term import Place, Term, common_shape
from tuner.graph.ops.windows import Window

Labelled = tuple[Term, Sequence[str]]


def loaded(x: Term) -> Term:
    """The tensor as it is read from memory, even if it is a single constant."""
    buffer = x.buffer

    def element(place: Place) -> Load:
        return buffer.at(*place)

    return Term(x.builder, x.shape, x.dtype, element, buffer)


def factor(x: Term) -> Term:
    """An operand of a product. It is loaded, because the rules match loads."""
    return loaded(x).cast(DType.INT32) if x.dtype == DType.BOOL else loaded(x).wide


def matmul(a: Term, b: Term) -> Term:
    """The matrix product as numpy has it, with vectors and with batches that broadcast."""
    depths = (a.shape[-1], b.shape[-min(b.rank, 2)]) if a.rank and b.rank else (0, 1)
    if depths[0] != depths[1] and not varies(*depths):
        raise UnsupportedError(f"the shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = common_shape(a.builder, a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    shape, first = (*batch, *rows, *columns, a.builder.same(*depths)), len(batch)

    def leading(x: Term, place: Place) -> Place:
        return place[first - len(x.shape[:-2]) : first]

    left = factor(a).viewed(shape, lambda p: [*leading(a, p), *p[first:][: len(rows)], p[-1]])
    right = factor(b).viewed(shape, lambda p: [*leading(b, p), p[-1], *p[first + len(rows) : -1]])
    return reduce(left * right, [-1], "add")


def convolution(x: Term, filters: Term, window: Window, groups: int = 1) -> Term:
    """Convolve batch × channels × places with filters of results × a group's channels × taps."""
    (batch, channels, *extents), (results, depth, *_) = x.shape, filters.shape
    if varies(channels):
        channels = x.builder.same(channels, depth * groups)
    if channels != depth * groups or results % groups or filters.shape[2:] != window.sizes:
        raise UnsupportedError(f"filters of the shape {filters.shape} do not fit {x.shape}")
    rank, counts = x.rank, window.counts(extents)
    window.check_fits(x, counts)
    shape = (batch, results, *counts, depth, *window.sizes)

    def seen(place: Place) -> Place:
        first = place[1] // (results // groups) * depth if groups > 1 else Index()
        return [place[0], first + place[rank], *window.place(place[2:rank], place[rank + 1 :])]

    data = factor(pad(x.stored, window.pads)).viewed(shape, seen)
    weights = factor(filters).viewed(shape, lambda place: [place[1], *place[rank:]])
    return reduce(data * weights, range(rank, len(shape)), "add")


def transposed_convolution(
    x: Term, filters: Term, window: Window, more: Sequence[int], groups: int = 1
) -> Term:
    """The transposed convolution, with `more` added to the result at the end of each axis.

    `filters` are channels × a group's results × taps.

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


def einsum(operands: Sequence[Labelled], result: Sequence[str]) -> Term:
    """A sum of products over labelled axes. The operands are multiplied from left to right."""
    extents = dict[str, int]()
    for x, labels in operands:
        for label, extent in zip(labels, x.shape, strict=True):
            (extents[label],) = common_shape(x.builder, [extents.get(label, 1)], [extent])

    def over(operand: Labelled, order: Sequence[str]) -> Term:
        x, labels = operand
        return x.viewed([extents[k] for k in order], lambda p: [p[order.index(k)] for k in labels])

    def summed(parts: Sequence[Labelled], kept: Sequence[str]) -> Labelled:
        order = _distinct([*kept, *(label for _, labels in parts for label in labels)])
        axes = range(len(kept), len(order))
        if len(parts) == 1:
            return total(over(parts[0], order), axes) if axes else over(parts[0], order), kept
        left, right = (over((factor(x), labels), order) for x, labels in parts)
        return reduce(left * right, axes, "add"), kept

    done, *rest = operands
    while len(rest) > 1:
        pair, rest = [done, rest[0]], rest[1:]
        needed = {*result, *(label for _, labels in rest for label in labels)}
        done = summed(pair, [k for k in _distinct([*done[1], *pair[1][1]]) if k in needed])
    return summed([done, *rest], result)[0]


def _distinct(labels: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(labels)]
