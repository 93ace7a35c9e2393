"""Operators that find elements by indices, or that run along an axis in order.

An index outside its axis fails the call. If it `wraps`, a negative one counts from the end.
`combine` is set, add, mul, max or min. `loops` is imported where it is used, because it loads TVM,
which takes seconds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from operator import add
from typing import Any

import numpy as np

from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import greatest, is_sure, varies
from nltsp.ir.values.nodes import Buffer, Gather, Value
from nltsp.runtime.arrays import Array
from tuner.graph.builder import UnsupportedError
from tuner.graph.graph import Opaque
from tuner.graph.ops.reductions import require
from tuner.graph.ops.shapes import (
    axis_of,
    concat,
    repeat,
    reshape,
    stepped,
    transpose,
    with_extent,
)
from tuner.graph.ops.term import Place, Shape, Term, counting, full, mapped, where
from tuner.graph.shape_values import known_integer
from tuner.workloads.workload import Irregular

# Known indices that are so few evenly spaced runs are read as slices, which passes can see through.
_MAX_RUNS = 3

# The greatest k of a top-k. It is an insertion sort, in which each insertion takes k steps.
_MAX_RANKED = 64


def _around(x: Term, axis: int) -> tuple[int, int, int]:
    return prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])


def called(function: Irregular, shape: Shape, *operands: Term) -> Term:
    builder, signature = operands[0].builder, function.signature
    inputs = tuple(
        replace(own, name=x.buffer.name) for own, x in zip(signature.inputs, operands, strict=True)
    )
    output = replace(signature.outputs[0], name=builder.name())
    return reshape(Term.of(builder, *builder.add(Opaque(function, inputs, (output,)))), shape)


def check_indices(indices: Term, extent: int, wraps: bool) -> None:
    if indices.is_float or indices.dtype == DType.BOOL:
        raise UnsupportedError(f"an index is {indices.dtype}")
    if varies(extent) and (known := indices.known) is not None:
        for row in dict.fromkeys(known.reshape(-1).tolist()):
            is_ahead = not wraps or indices.builder.holds(row)
            for margin in (row, extent - 1 - row) if is_ahead else (extent + row,):
                indices.builder.require(
                    margin, "" if varies(margin) else f"the index {row} is within {extent} rows"
                )
        return
    _require_the_last_to_fit(indices, extent)
    low, index = -extent if wraps else 0, indices.cast(DType.INT64)
    require((index >= low) & (index < extent), f"an index outside {low} to {extent - 1}")
    if indices.array is None:
        indices.builder.table_sizes.add(extent)


def _require_the_last_to_fit(indices: Term, extent: int) -> None:
    """Rule out the sizes at which indices that count, as positions do, run past their axis.

    Often nothing else relates two dimensions, such as the lengths of a mask and of a cache.
    """
    builder = indices.builder
    if varies(indices.size) and all(is_sure(n - 1) for n in indices.shape):
        last = indices.element([Index.of(n - 1) for n in indices.shape])
        stages = (node for node in builder.nodes if isinstance(node, Stage))
        if (row := known_integer(last, builder.known, stages)) is not None:
            room = extent - 1 - row
            builder.require(room)


def _checked(indices: Term, extent: int, wraps: bool) -> Term:
    """The indices, checked, as int64 and counted from the start."""
    check_indices(indices := indices.stored, extent, wraps)
    index = indices.cast(DType.INT64)
    return where(index < 0, index + extent, index) if wraps else index


def take(x: Term, axis: int, indices: Term, wraps: bool) -> Term:
    """Pick rows as `numpy.take` does: the axes of `indices` replace `axis`."""
    axis = axis_of(x, axis)
    check_indices(indices := indices.stored, x.shape[axis], wraps)
    return taken(x, axis, indices)


def taken(x: Term, axis: int, indices: Term) -> Term:
    """`take` without a check, for indices that are sure to be in range."""
    shape, known = with_extent(x.shape, axis, *indices.shape), indices.array
    if not prod(shape) or not x.size:
        return full(x.builder, shape, 0, x.dtype)
    if (
        indices.size == 1
        and (row := indices.known) is not None
        and varies(x.shape[axis], row.item())
    ):
        start = row.item() + (0 if x.builder.holds(row.item()) else x.shape[axis])
        return reshape(stepped(x, axis, start, 1, 1), shape)
    if known is not None and not varies(x.shape[axis]):
        rows = known.reshape(-1).astype(np.int64) % x.shape[axis]
        if (data := x.array) is not None:
            return x.constant(data.take(rows, axis).reshape(shape))
        if view := _as_view(x, axis, rows):
            return reshape(view, shape)
    table, indices = Buffer.of(x.buffer.name, x.dtype, *x.shape), indices.stored

    def element(place: Place) -> Value:
        end = axis + indices.rank
        return Gather(
            table.at(*place[:axis], 0, *place[end:]), axis, indices.element(place[axis:end])
        )

    return Term(x.builder, tuple(shape), x.dtype, element).stored


def _as_view(x: Term, axis: int, rows: Array) -> Term | None:
    times = len(rows) // x.shape[axis]
    if times > 1 and np.array_equal(rows, np.arange(x.shape[axis]).repeat(times)):
        return repeat(x, axis, times)
    x, runs = x.stored, list[Term]()
    while len(rows) and len(runs) < _MAX_RUNS:
        steps = np.diff(rows)
        step = int(steps[0]) if len(steps) else 1
        count = 1 + int(np.argmin([*(steps == step), False]))
        runs.append(stepped(x, axis, int(rows[0]), step, count))
        rows = rows[count:]
    return None if len(rows) else concat(runs, axis)


def _merged(x: Term, axis: int, indices: Sequence[Term], wraps: bool) -> tuple[Term, Term]:
    """The tensor with its indexed axes merged into one, and the index into that axis."""
    extents = x.shape[axis : axis + len(indices)]
    flat, *others = (_checked(i, n, wraps) for i, n in zip(indices, extents, strict=True))
    for index, extent in zip(others, extents[1:], strict=True):
        flat = flat * extent + index
    return reshape(x, (*x.shape[:axis], prod(extents), *x.shape[axis + len(indices) :])), flat


def take_at(x: Term, axis: int, indices: Sequence[Term], wraps: bool) -> Term:
    """Pick elements with one of `indices` for each axis from `axis` on. The indices broadcast."""
    if len(indices) == 1:
        return take(x, axis, indices[0], wraps)
    merged, flat = _merged(x, axis, indices, wraps)
    return taken(merged, axis, flat)


def put_at(
    x: Term, axis: int, indices: Sequence[Term], updates: Term, combine: str, wraps: bool
) -> Term:
    """A copy of `x` with `updates` where `take_at` would read. If two are set, the later wins."""
    merged, flat = _merged(x, axis, indices, wraps)
    return reshape(_put(merged, axis, flat, updates, combine), x.shape)


def _put(x: Term, axis: int, indices: Term, updates: Term, combine: str) -> Term:
    updates = updates.broadcast(with_extent(x.shape, axis, *indices.shape))
    if not updates.size or not x.size:
        return x
    if combine != "set":
        x, updates = (
            t.cast(DType.INT32) if t.dtype == DType.BOOL else t.wide for t in (x, updates)
        )
    from tuner.graph.ops import loops

    function = loops.put(x.dtype, _around(x, axis), indices.dtype, indices.size, combine)
    return called(function, x.shape, x, indices, updates)


def _offsets(x: Term, axis: int, indices: Term, wraps: bool) -> Term:
    """Each index's offset in the flat tensor. On the other axes it keeps its own place."""
    if indices.rank != x.rank:
        raise UnsupportedError(f"indices of the shape {indices.shape} do not fit {x.shape}")
    return _flat(x, axis := axis_of(x, axis), _checked(indices, x.shape[axis], wraps))


def _flat(x: Term, axis: int, indices: Term) -> Term:
    """As `_offsets`, for indices that lie inside the axis."""
    places = [counting(x.builder, indices.shape, at) for at in range(x.rank)]
    places[axis] = indices
    return reduce(add, (at * prod(x.shape[a + 1 :]) for a, at in enumerate(places)))


def take_along(x: Term, axis: int, indices: Term, wraps: bool) -> Term:
    """PyTorch's gather, and ONNX's GatherElements."""
    return taken(reshape(x, [x.size]), 0, _offsets(x, axis, indices, wraps))


def put_along(x: Term, axis: int, indices: Term, updates: Term, combine: str, wraps: bool) -> Term:
    """PyTorch's scatter, and ONNX's ScatterElements."""
    flat = _put(reshape(x, [x.size]), 0, _offsets(x, axis, indices, wraps), updates, combine)
    return reshape(flat, x.shape)


def scan(x: Term, axis: int, combine: str) -> Term:
    """The running sum or product along an axis: each row combined with all rows before it."""
    x, axis = x.wide, axis_of(x, axis)
    if not x.size or x.shape[axis] == 1:
        return x
    from tuner.graph.ops import loops

    return called(loops.scan(x.dtype, _around(x, axis), combine), x.shape, x)


def top(x: Term, axis: int, count: int, is_largest: bool) -> list[Term]:
    """The `count` greatest or least elements along an axis, in order, and their int64 indices.

    Of equal elements the earlier comes first.
    """
    axis, wide = axis_of(x, axis), x.stored.wide
    if not (x.size and 0 < count <= _MAX_RANKED):
        raise UnsupportedError(f"only a k from 1 to {_MAX_RANKED} is tuned, of a tensor with data")
    x.builder.require(x.shape[axis] - count)
    from tuner.graph.ops import loops

    function = loops.ranking(wide.dtype, _around(x, axis), count, is_largest)
    indices = called(function, with_extent(x.shape, axis, count), wide)
    return [taken(reshape(x, [x.size]), 0, _flat(x, axis, indices)), indices]


def product(x: Term, axes: Iterable[int]) -> Term:
    """The product over the axes, which are dropped."""
    axes = sorted({axis_of(x, axis) for axis in axes})
    others = [axis for axis in range(x.rank) if axis not in axes]
    shape = [x.shape[axis] for axis in others]
    if not x.size:
        return full(x.builder, shape, 1, x.wide.dtype)
    if not (others or x.is_float) and x.array is None and (known := x.known) is not None:
        return full(x.builder, shape, prod(known.flat), x.dtype)
    rows = reshape(transpose(x, axes + others), (count := prod(x.shape[a] for a in axes), *shape))
    x.builder.require(count - 1, "its axes are not empty")
    return reshape(stepped(scan(rows, 0, "mul"), 0, count - 1, 1, 1), shape)


def extended(x: Term, pads: Sequence[tuple[int, int]], mode: Any) -> Term:
    """Pad with the tensor's own elements. `mode` is numpy's: edge, reflect or wrap."""
    for axis, (before, after) in enumerate(pads, x.rank - len(pads)):
        if (before or after) and varies(x.shape[axis], before, after):
            x = taken(x, axis, _extended_rows(x, x.shape[axis], before, after, mode))
        elif before or after:
            rows = np.pad(np.arange(x.shape[axis]), (max(before, 0), max(after, 0)), mode)
            x = taken(x, axis, x.constant(rows[max(-before, 0) : len(rows) + min(after, 0)]))
    return x


def _extended_rows(x: Term, extent: int, before: int, after: int, mode: str) -> Term:
    """For each row of a padded axis, the row that it repeats."""
    x.builder.require(extent - 1, "its axis is not empty")
    rows = counting(x.builder, [extent + before + after], 0) - before
    if mode == "edge":
        return mapped("min", mapped("max", rows, 0), extent - 1)
    if mode == "wrap":
        return mapped("floormod", rows, extent)
    rows = mapped("floormod", rows, period := greatest(2 * extent - 2, 1))
    return mapped("min", rows, period - rows)


def resampled(
    x: Term, axis: int, rows: Array, weights: Array | None = None, skips_zeros: bool = True
) -> Term:
    """Each new row is a weighted sum of old ones. `rows` and `weights` are taps × new rows.

    Without weights there is one tap, which is copied. If it `skips_zeros`, a weight of 0 takes
    no NaN.
    """
    if weights is None:
        return taken(x, axis, x.constant(rows[0]))
    x, shape = x.wide, with_extent(x.shape, axis, rows.shape[1])
    if not x.size or not prod(shape):
        return full(x.builder, shape, 0, x.dtype)
    from tuner.graph.ops import loops

    function = loops.resample(x.dtype, _around(x, axis), len(rows), rows.shape[1], skips_zeros)
    tables = rows.astype(np.int64), weights.astype(x.dtype)
    return called(function, shape, x, *map(x.constant, tables))
