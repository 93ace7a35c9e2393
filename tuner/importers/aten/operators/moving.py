"""The rules for ATen's operators that rearrange elements, or find them by indices."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import prod
from operator import mul
from typing import Any

import numpy as np

from nltsp.ir.algorithm import identity
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, VariesError
from nltsp.ir.sizes import least, varies
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops import arithmetic, lookups, shapes
from tuner.graph.ops.reductions import require
from tuner.graph.ops.shapes import axis_of, reshape, transpose, with_extent
from tuner.graph.ops.term import Operand, Place, Term, common_shape, counting, full, where
from tuner.importers.aten.rule import Rule, TracedOperator, with_an_axis

_SAME_ORDER = (
    "view.default _unsafe_view reshape _reshape_alias unsqueeze flatten.using_ints "
    "alias detach clone contiguous _to_copy lift_fresh lift_fresh_copy"
)
_ZEROS = (
    "zero zeros zeros_like new_zeros empty empty_like new_empty empty_strided new_empty_strided"
)
_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_COMBINES |= {"add": "add", "amax": "max", "amin": "min"}


def _swapped(out: TracedOperator, x: Term, first: int = 0, second: int = -1) -> Term:
    x = with_an_axis(x)
    order = [*range(x.rank)]
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def _slice(x: Term, dim: int, start: int | None, end: int | None, step: int) -> Term:
    return shapes.slice_of(x, dim, start or 0, x.shape[dim] if end is None else end, step)


def _row(x: Term, dim: int, index: int) -> int:
    """A row as counted from the start."""
    row = index if x.builder.holds(index) else index + x.shape[dim]
    for margin in (row, x.shape[dim] - 1 - row):
        x.builder.require(margin, f"the index {index} is within {x.shape[dim]} rows")
    return row


def _select(out: TracedOperator, x: Term, dim: int, index: int) -> Term:
    return shapes.stepped(x, axis_of(x, dim), _row(x, dim, index), 1, 1)


def _with_slice(
    out: TracedOperator, x: Term, new: Term, dim: int, start: int | None, end: int | None, step: int
) -> Term:
    dim, extent = axis_of(x, dim), x.shape[dim]
    rows = _slice(counting(x.builder, [extent], 0), 0, start, end, step)
    if step > 1 and rows.size not in (0, 1):
        new = reshape(new.cast(x.dtype), with_extent(x.shape, dim, rows.size))
        return lookups.put_at(x, dim, [rows], new, "set", wraps=False)
    return _with_rows(x, new, dim, _slice(x, dim, 0, start or 0, 1).shape[dim], rows.size)


def _with_rows(x: Term, new: Term, dim: int, start: int, count: int) -> Term:
    dim = axis_of(x, dim)
    before, _, after = shapes.split(x, dim, [start, count, x.shape[dim] - start - count])
    new = reshape(new.cast(x.dtype), with_extent(x.shape, dim, count))
    return shapes.concat([before, new, after], dim) if count else x


def _squeeze(out: TracedOperator, x: Term, dims: int | Sequence[int] | None = None) -> Term:
    """The trace has kept each axis that varies, but PyTorch would drop it where it is 1."""
    named = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    for extent in (x.shape[dim] for dim in named if x.rank and varies(x.shape[dim])):
        x.builder.require(extent - 2, f"it keeps its axis of {extent}, and so that is over 1")
    return x


def _split(out: TracedOperator, x: Term, size: int, dim: int) -> list[Term]:
    extent = x.shape[dim]
    counts = {*x.builder.ranges.values(-(-extent // (size or 1))).tolist()}
    if len(counts) > 1:
        raise VariesError(Index.of(extent))
    ends = [least(size * at, extent) for at in range(max(int(counts.pop()), 1) + 1)]
    x.builder.same(ends[-1], extent)
    return shapes.split(x, dim, [end - start for start, end in pairwise(ends)])


def _filled(out: TracedOperator, number: float) -> Term:
    """A new tensor whose shape or value depends on the sizes. PyTorch makes the others."""
    return full(out.builder, out.shape, number, out.dtype)


def _eye(out: TracedOperator, *_: int, **__: Any) -> Term:
    return counting(out.builder, out.shape, 0).equals(counting(out.builder, out.shape, 1))


def _arange(out: TracedOperator, *bounds: float, **_: Any) -> Term:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    wide = DType.FLOAT64 if out.dtype.is_float else DType.INT64
    return counting(out.builder, out.shape, 0).cast(wide) * step + start


def _cat(out: TracedOperator, parts: Sequence[Term], dim: int) -> Term:
    return shapes.concat([part.cast(out.dtype).stored for part in parts if part.size], dim)


def _strided(
    out: TracedOperator, storage: Term, size: Sequence[int], stride: Sequence[int], at: int
) -> Term:
    """`as_strided`, for which the reader passes the tensor's whole storage."""
    return storage.viewed(size, lambda p: [sum(map(mul, p, stride), Index.of(at))])


def _diagonal(out: TracedOperator, x: Term, offset: int, first: int, second: int) -> Term:
    starts = {axis_of(x, first): max(-offset, 0), axis_of(x, second): max(offset, 0)}

    def source(place: Place) -> Place:
        others = iter(place)
        return [place[-1] + starts[a] if a in starts else next(others) for a in range(x.rank)]

    return x.viewed(out.shape, source)


def _pairs(pads: Sequence[int]) -> list[tuple[int, int]]:
    return [*zip(pads[::2], pads[1::2], strict=True)][::-1]


def _extended(out: TracedOperator, x: Term, pads: Sequence[int], mode: str) -> Term:
    return lookups.extended(x, _pairs(pads), mode)


def _indexed(x: Term, indices: Sequence[Term | None]) -> tuple[list[int], int, list[Term]]:
    """An order of the axes with the indexed ones together, where they start, and their indices."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if any(index.dtype in (DType.BOOL, DType.UINT8) for index in given):
        raise UnsupportedError("how many elements a mask picks depends on the data")
    if axes[-1] - axes[0] == len(axes) - 1:
        return [*range(x.rank)], axes[0], given
    return axes + [axis for axis in range(x.rank) if axis not in axes], 0, given


def _index(out: TracedOperator, x: Term, indices: Sequence[Term | None]) -> Term:
    order, first, given = _indexed(x, indices)
    return lookups.take_at(transpose(x, order), first, given, wraps=True)


def _index_put(
    out: TracedOperator, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool
) -> Term:
    values, (*skipped, mask) = values.cast(x.dtype), indices
    if mask is not None and mask.dtype == DType.BOOL and not any(skipped) and values.size == 1:
        after = [1] * (x.rank - len(skipped) - mask.rank)
        value = reshape(values, ())
        if accumulate:
            value = x | value if x.dtype == DType.BOOL else (x.wide + value.wide).cast(x.dtype)
        return where(reshape(mask, (*mask.shape, *after)), value, x)
    order, first, given = _indexed(x, indices)
    turned, picked = transpose(x, order), common_shape(x.builder, *(index.shape for index in given))
    rank = x.rank - len(given) + len(picked)
    values = reshape(values, values.shape[max(values.rank - rank, 0) :])
    combine = "add" if accumulate else "set"
    result = lookups.put_at(turned, first, given, values, combine, wraps=True)
    return transpose(result, np.argsort(order).tolist())


def _index_write(
    out: TracedOperator,
    x: Term,
    dim: int,
    index: Term,
    source: Term,
    combine: str,
    alpha: float = 1,
) -> Term:
    x, index = with_an_axis(x), with_an_axis(index)
    dim = axis_of(x, dim)
    if alpha != 1:
        source = source & bool(alpha) if x.dtype == DType.BOOL else source.wide * alpha
    source = reshape(source.cast(x.dtype), with_extent(x.shape, dim, index.size))
    return lookups.put_at(x, dim, [index], source, combine, wraps=False)


def _scatter(
    out: TracedOperator,
    x: Term,
    dim: int,
    index: Term,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Term:
    if not index.size:
        return x
    x, index, combine = with_an_axis(x), with_an_axis(index), _COMBINES.get(reduce or "", "set")
    own = x.filled(0).viewed(index.shape, lambda place: place)

    def put(into: Term, updates: Term, combine: str) -> Term:
        return lookups.put_along(into, dim, index, updates, combine, wraps=False)

    if isinstance(source, Term):
        source = with_an_axis(source).viewed(index.shape, lambda place: place)
    else:
        source = own.filled(source)
    if not include_self:
        start = (
            1
            if combine == "mul"
            else identity(combine, DType.UINT8 if x.dtype == DType.BOOL else x.dtype).number
        )
        x = put(x, own.filled(start), "set")
    result = put(x, source, combine)
    if reduce != "mean":
        return result
    counts = put(
        x.cast(DType.INT64).filled(int(include_self)), own.cast(DType.INT64).filled(1), "add"
    )
    divisor = arithmetic.maximum(counts, 1).cast(result.dtype)
    return result / divisor if x.is_float else arithmetic.quotient(result, divisor, floors=True)


def _masked_scatter(out: TracedOperator, x: Term, mask: Term, source: Term) -> Term:
    picks = reshape(mask.broadcast(out.shape).cast(DType.INT64), [prod(out.shape)])
    rows = arithmetic.maximum(lookups.scan(picks, 0, "add") - 1, 0)
    if not source.size:
        require(~mask, "a mask that picks more elements than its source has")
        return x.broadcast(out.shape)
    taken = lookups.take(reshape(source, [source.size]), 0, rows, wraps=False)
    return where(mask, reshape(taken, out.shape), x)


def _one_hot(out: TracedOperator, x: Term, classes: int) -> Term:
    lookups.check_indices(x, classes, wraps=False)
    return shapes.unsqueeze(x, [-1]).equals(counting(x.builder, [classes], 0))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME_ORDER.split(), lambda out, x, *_, **__: x),
    **dict.fromkeys(["t", "transpose.int"], _swapped),
    "squeeze": _squeeze,
    "permute": lambda out, x, order: transpose(x, order),
    "expand": lambda out, x, *_, **__: x.broadcast(out.shape),
    "slice.Tensor": lambda out, x, dim, *bounds: _slice(x, dim, *bounds),
    "select.int": _select,
    "slice_scatter": _with_slice,
    "select_scatter": lambda out, x, new, dim, at: _with_rows(x, new, dim, _row(x, dim, at), 1),
    "split.Tensor": _split,
    "unbind.int": lambda out, x, dim: _split(out, x, 1, dim),
    "split_with_sizes": lambda out, x, sizes, dim: shapes.split(x, dim, sizes),
    "cat.default": _cat,
    "flip": lambda out, x, dims: shapes.flip(with_an_axis(x), dims),
    "repeat": lambda out, x, n: shapes.tile(shapes.unsqueeze(x, range(len(n) - x.rank)), n),
    "as_strided": _strided,
    "diagonal.default": _diagonal,
    "constant_pad_nd": lambda out, x, pads, fill: shapes.pad(x, _pairs(pads), fill),
    **{f"reflection_pad{n}d": partial(_extended, mode="reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": partial(_extended, mode="edge") for n in (1, 2, 3)},
    "embedding": lambda out, table, rows, *_: lookups.take(table, 0, rows, wraps=False),
    "index_select": lambda out, x, dim, rows: lookups.take(with_an_axis(x), dim, rows, False),
    "gather": lambda out, x, dim, index, **_: lookups.take_along(
        with_an_axis(x), dim, with_an_axis(index), wraps=False
    ),
    **dict.fromkeys(["index.Tensor", "_unsafe_index.Tensor"], _index),
    **dict.fromkeys(["index_put", "_unsafe_index_put"], _index_put),
    "index_add": partial(_index_write, combine="add"),
    "index_copy": partial(_index_write, combine="set"),
    **dict.fromkeys(["scatter", "scatter_reduce"], _scatter),
    "scatter_add": partial(_scatter, reduce="sum"),
    "masked_scatter": _masked_scatter,
    "one_hot": _one_hot,
    **dict.fromkeys(_ZEROS.split(), lambda out, *_, **__: _filled(out, 0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda out, *_, **__: _filled(out, 1)),
    **dict.fromkeys(
        ["full", "full_like", "new_full", "scalar_tensor"],
        lambda out, *args, **_: _filled(out, args[-1]),
    ),
    "arange": _arange,
    "eye": _eye,
}
