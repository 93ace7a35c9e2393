"""The rules for ATen's products, attention, convolutions, pools and resampling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, VariesError
from nltsp.ir.sizes import varies
from nltsp.runtime.arrays import Array
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops import arithmetic, lookups, products, reductions, sampling, windows
from tuner.graph.ops.shapes import along, repeat, reshape, transpose
from tuner.graph.ops.term import Term, counting, mapped, where
from tuner.graph.ops.windows import Window
from tuner.importers.aten.rule import Rule, TracedOperator

Sizes = Sequence[int]


def _product_and_sum(
    out: TracedOperator, term: Term, a: Term, b: Term, beta: float, alpha: float
) -> Term:
    """`alpha * a @ b + beta * term`. If `beta` is zero, even a NaN in the term is ignored."""
    result = products.matmul(a, b)
    result = result if alpha == 1 else result * alpha
    term = term.cast(result.dtype)
    return result + (term if beta == 1 else term * beta) if beta else result


def _products_and_sum(out: TracedOperator, term: Term, a: Term, b: Term, **factors: float) -> Term:
    rows = reshape(transpose(a, (1, 0, 2)), (a.shape[1], a.shape[0] * a.shape[2]))
    return _product_and_sum(out, term, rows, reshape(b, (rows.shape[1], b.shape[2])), **factors)


def _attention(
    out: TracedOperator,
    query: Term,
    key: Term,
    value: Term,
    mask: Term | None,
    *args: Any,
    **named: Any,
) -> list[Term | None]:
    dropout, is_causal = args
    if dropout:
        raise UnsupportedError("it has dropout, which is random until you call eval()")
    key, value = (_for_each_head(x, query) for x in (key, value))
    scale = named["scale"] if named["scale"] is not None else query.shape[-1] ** -0.5
    scores = products.matmul(query, transpose(key, [*range(key.rank - 2), -1, -2])) * scale
    if is_causal:
        rows, columns = (counting(out.builder, scores.shape[-2:], axis) for axis in (0, 1))
        scores = where((columns <= rows).stored, scores, -np.inf)
    if mask and mask.dtype == DType.BOOL:
        mask = where(mask, mask.cast(scores.dtype).filled(0), -np.inf).stored
    scores = scores + mask.cast(scores.dtype) if mask else scores
    shares = reductions.softmax(scores, -1, masked_rows_are_zero=True)
    return [products.matmul(shares, value), None]


def _for_each_head(x: Term, query: Term) -> Term:
    """Keys or values, repeated for each of the query's heads that share them."""
    if min(x.rank, query.rank) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    return repeat(x, x.rank - 3, query.shape[-3] // x.shape[-3])


def _window(rank: int, sizes: Sizes, strides: Sizes, pads: Sizes, dilations: Sizes) -> Window:
    """A window from PyTorch's settings. One number serves all axes; strides default to sizes."""
    each = [
        tuple(given) * (rank // len(given)) for given in (sizes, strides or sizes, dilations, pads)
    ]
    return Window(each[0], each[1], each[2], tuple((amount, amount) for amount in each[3]))


def _convolution(
    out: TracedOperator, x: Term, filters: Term, bias: Term | None, *args: Any
) -> Term:
    strides, pads, dilations, transposed, more, groups = args
    window = _window(rank := x.rank - 2, filters.shape[2:], strides, pads, dilations)
    if transposed:
        more = [*more] * (rank // len(more))
        result = products.transposed_convolution(x, filters, window, more, groups)
    else:
        result = products.convolution(x, filters, window, groups)
    return result if bias is None else result + along(bias, 1, x.rank).cast(result.dtype)


def _max_pool(out: TracedOperator, x: Term, *args: Any, rank: int) -> list[Term]:
    window = _window(rank, *args[:4])
    peaks = windows.max_pool(x, window, out.shape[-rank:])
    return [peaks, windows.max_pool_places(x, window, peaks)]


def _average_pool(out: TracedOperator, x: Term, *args: Any, rank: int) -> Term:
    (sizes, strides, pads, _, with_pads), divisor = args[:5], args[5] if args[5:] else 0
    window, counts = _window(rank, sizes, strides, pads, [1]), out.shape[-rank:]
    if x.is_float and not divisor:
        return windows.average_pool(x, window, counts, with_pads)
    sums = windows.sum_pool(x, window, counts)
    if x.is_float:
        return sums / divisor
    covered = window.covered(x.shape[-rank:], counts, with_pads)
    by = sums.filled(divisor) if divisor else x.constant(covered).cast(x.dtype)
    return arithmetic.quotient(sums, by, floors=False)


def _adaptive_pool(
    out: TracedOperator, x: Term, _: Sizes, rank: int, averages: bool
) -> list[Term | None]:
    extents, counts = x.shape[-rank:], out.shape[-rank:]
    if varies(*extents) and averages and {*counts} == {1}:
        return [reductions.mean(x, range(-rank, 0))]
    if varies(*extents, *counts):
        for axis, count in enumerate(counts, x.rank - rank):
            x = _pooled_at_any_size(x, axis, count, averages)
        return [x, None]
    if not any(extent % count for extent, count in zip(extents, counts, strict=True)):
        sizes = [extent // count for extent, count in zip(extents, counts, strict=True)]
        if averages:
            return [_average_pool(out, x, sizes, sizes, [0], False, True, rank=rank)]
        return [*_max_pool(out, x, sizes, sizes, [0], [1], rank=rank)]
    for axis, extent, count in zip(range(x.rank - rank, x.rank), extents, counts, strict=True):
        starts, ends = (
            np.arange(count) * extent // count,
            -(-np.arange(1, count + 1) * extent // count),
        )
        rows, shares = _taps([np.arange(*pair) for pair in zip(starts, ends, strict=True)])
        if averages:
            x = lookups.resampled(x, axis, rows, shares / (ends - starts))
        else:
            x = reductions.peak(lookups.take(x, axis, x.constant(rows), wraps=False), [axis])
    return [x, None]


def _pooled_at_any_size(x: Term, axis: int, count: int, averages: bool) -> Term:
    """One axis of an adaptive pool, whose windows are found in each call."""
    x.builder.require((extent := x.shape[axis]) - 1, "its axis is not empty")
    shape = count, extent // count + 2
    rows, taps = (counting(x.builder, shape, at) for at in (0, 1))
    starts = mapped("floordiv", rows * extent, count)
    lengths = mapped("floordiv", (rows + 1) * extent + (count - 1), count) - starts
    seen = lookups.taken(x, axis, starts + mapped("min", taps, lengths - 1))
    if not averages:
        return reductions.peak(seen, [axis + 1])
    spread = (*shape, *[1] * (x.rank - 1 - axis))
    shares = seen.wide / reshape(lengths.cast(seen.wide.dtype), spread)
    return reductions.total(where(reshape(taps < lengths, spread), shares, 0), [axis + 1])


def _taps(each: Sequence[Array]) -> tuple[Array, Array]:
    """Equally many rows for each result, and each row's share of its weight.

    A weight of zero in its place would turn an infinity into a NaN.
    """
    counts = np.array([*map(len, each)])
    taps = np.arange(counts.max())[:, None]
    rows = np.stack([np.pad(own, (0, len(taps) - len(own)), "edge") for own in each], 1)
    return rows, np.where(taps < counts - 1, 1, 1 / (len(taps) - counts + 1))


def _grid_sample(
    out: TracedOperator, x: Term, grid: Term, mode: int, padding: int, corners: bool
) -> Term:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return sampling.grid_sample(x, grid, *names, corners)


def _upsample(out: TracedOperator, x: Term, *args: Any) -> Term:
    """Upsample one axis at a time, with rows and weights found by probing PyTorch's own kernel."""
    copies = "nearest" in out.operator.__name__
    if not (copies or x.is_float):
        raise UnsupportedError("PyTorch interpolates integers in fixed point")
    for axis in reversed(range(2, x.rank)):
        extent, count = x.shape[axis], out.shape[axis]
        if copies and varies(extent) and count % extent == 0 and _has_whole_scales(args):
            x = repeat(x, axis, int(count // extent))
            continue
        if varies(extent, count):
            raise VariesError(Index.of(extent) + count)
        # A comb of ones for each offset. Its teeth are too far apart for a result to see two.
        period = min(extent, 16 * -(-extent // count) + 16)
        combs = torch.arange(extent) % period == torch.arange(period)[:, None]
        dtype = torch.float64 if x.dtype == DType.FLOAT64 else torch.float32
        probe = partial(_probed, out.operator, args, x.rank - 2, axis - 2)
        weights, spread = (probe(torch.where(combs, n, 0.0).to(dtype)) for n in (1, torch.nan))
        centres = probe(torch.arange(extent, dtype=dtype)[None]).astype(np.int64)
        firsts = np.clip(centres - period // 2, 0, extent - period)
        places = (np.arange(period)[:, None] - firsts) % period + firsts
        teeth, shares = _taps([*map(np.flatnonzero, np.isnan(spread).T)])
        rows, shares = (
            np.take_along_axis(places, teeth, 0),
            shares * np.take_along_axis(weights, teeth, 0),
        )
        x = lookups.resampled(x, axis, rows, None if copies else shares, skips_zeros=False)
    return x


def _has_whole_scales(args: Sequence[Any]) -> bool:
    scales = [n for arg in args for n in (arg if isinstance(arg, Sequence) else [arg])]
    return all(scale.is_integer() for scale in scales if isinstance(scale, float))


def _probed(operator: Any, args: Sequence[Any], rank: int, axis: int, rows: torch.Tensor) -> Array:
    """The operator's result for each of the `rows`, laid along one of its spatial axes."""
    alone = [
        [n if at == axis else 1.0 if isinstance(n, float) else 2 for at, n in enumerate(arg)]
        if isinstance(arg, Sequence)
        else arg
        for arg in args
    ]
    if not operator.__name__.endswith(".vec"):
        alone[-rank:] = [scale if at == axis else None for at, scale in enumerate(alone[-rank:])]
    given = rows.reshape(len(rows), 1, -1, *[1] * (rank - 1)).expand(-1, -1, -1, *[2] * (rank - 1))
    result = operator(given.movedim(2, 2 + axis).contiguous(), *alone).movedim(2 + axis, 1)
    return np.asarray(result.flatten(2)[..., 0])


_UPSAMPLES = (
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ["mm.default", "bmm.default", "mv", "dot"], lambda _, *ab: products.matmul(*ab)
    ),
    **dict.fromkeys(["addmm.default", "baddbmm.default", "addmv"], _product_and_sum),
    "addbmm": _products_and_sum,
    "scaled_dot_product_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": lambda out, q, k, v, *args, attn_mask, scale: (
        _attention(out, q, k, v, attn_mask, *args, scale=scale)
    ),
    "convolution": _convolution,
    **dict.fromkeys(["grid_sampler", "grid_sampler_2d", "grid_sampler_3d"], _grid_sample),
    **{
        name.format(rank): partial(rule, rank=rank)
        for rank in (1, 2, 3)
        for name, rule in (
            ("max_pool{}d", _max_pool),
            ("max_pool{}d_with_indices", _max_pool),
            ("avg_pool{}d", _average_pool),
            ("adaptive_avg_pool{}d", partial(_adaptive_pool, averages=True)),
            ("_adaptive_avg_pool{}d", partial(_adaptive_pool, averages=True)),
            ("adaptive_max_pool{}d", partial(_adaptive_pool, averages=False)),
        )
    },
    **dict.fromkeys(_UPSAMPLES.split(), _upsample),
    **{f"upsample_nearest{rank}d": _upsample for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _upsample for rank in (1, 2, 3)},
}
