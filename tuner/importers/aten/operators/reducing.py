"""The rules for ATen's reductions, scans and norms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from nltsp.ir.dtype import DType
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops import lookups, reductions
from tuner.graph.ops.shapes import along, reshape
from tuner.graph.ops.term import Term, mapped
from tuner.importers.aten.rule import Rule, TracedOperator, with_an_axis

Dims = int | Sequence[int] | None


def _along(x: Term, dims: Dims) -> tuple[Term, Sequence[int]]:
    """A tensor and the axes to reduce. If no dimension is given, all are reduced."""
    x = with_an_axis(x)
    return x, [dims] if isinstance(dims, int) else dims or range(x.rank)


def _summed(out: TracedOperator, x: Term) -> Term:
    """The tensor in the type in which it is summed or multiplied. Booleans are counted."""
    return (
        x.cast(out.dtype).cast(DType.INT64) if out.dtype == DType.BOOL else x.cast(out.dtype).wide
    )


def _sum(out: TracedOperator, x: Term, dims: Dims = None, *_: Any, **__: Any) -> Term:
    return reductions.total(*_along(_summed(out, x), dims))


def _mean(out: TracedOperator, x: Term, dims: Dims = None, *_: Any, **__: Any) -> Term:
    return reductions.mean(*_along(x.cast(out.operand(0).dtype), dims))


def _product(out: TracedOperator, x: Term, dims: Dims = None, *_: Any, **__: Any) -> Term:
    return lookups.product(*_along(_summed(out, x), dims))


def _scan(out: TracedOperator, x: Term, dim: int, combine: str, **_: Any) -> Term:
    """A running sum or product. For float32, PyTorch keeps the running value in float64."""
    x = _summed(out, with_an_axis(x))
    return lookups.scan(x.cast(DType.FLOAT64) if out.dtype == DType.FLOAT32 else x, dim, combine)


def _peak(out: TracedOperator, x: Term, dims: Dims = None, *_: Any, combine: str) -> Term:
    return reductions.peak(*_along(x, dims), combine)


def _peak_index(out: TracedOperator, x: Term, dim: int | None, *_: Any, combine: str) -> Term:
    x = reshape(x, [x.size]) if dim is None else with_an_axis(x)
    return reductions.peak_index(x, dim or 0, combine)


def _peak_and_index(out: TracedOperator, x: Term, dim: int, *_: Any, combine: str) -> list[Term]:
    return [each(out, x, dim, combine=combine) for each in (_peak, _peak_index)]


def _truth(out: TracedOperator, x: Term, dims: Dims = None, *_: Any, combine: str) -> Term:
    """`any` or `all`. For these, an empty list of dimensions reduces nothing."""
    return (
        x.cast(DType.BOOL) if dims == [] else _peak(out, x.cast(DType.BOOL), dims, combine=combine)
    )


def _spread(
    out: TracedOperator, x: Term, dims: Dims, correction: float | None, root: bool, **_: Any
) -> list[Term]:
    """The variance or its root, and the mean. A root may fit where its square overflows."""
    x, axes = _along(x.cast(DType.FLOAT64) if root and x.dtype != DType.FLOAT16 else x, dims)
    centre, variance = reductions.moments(x, axes, 1 if correction is None else correction)
    return [mapped("sqrt", variance) if root else variance, centre]


def _affine(x: Term, scale: Term | None, shift: Term | None) -> Term:
    x = x if scale is None else x * scale.cast(x.dtype)
    return x if shift is None else x + shift.cast(x.dtype)


def _layer_norm(
    out: TracedOperator,
    x: Term,
    shape: Sequence[int],
    scale: Term | None,
    shift: Term | None,
    eps: float,
) -> list[Term]:
    plain, *statistics = reductions.normalised(x, range(-len(shape), 0), eps)
    return [_affine(plain, scale, shift), *statistics]


def _group_norm(
    out: TracedOperator, x: Term, scale: Term | None, shift: Term | None, *sizes: Any
) -> list[Term]:
    batch, channels, _, groups, eps = sizes
    x = reshape(x, (batch, groups, channels // groups, *x.shape[2:]))
    plain, *statistics = reductions.normalised(x, range(2, x.rank), eps)
    own = (*x.shape[1:3], *[1] * (x.rank - 3))
    return [_affine(plain, *(t and reshape(t, own) for t in (scale, shift))), *statistics]


def _batch_norm(out: TracedOperator, x: Term, *args: Any) -> list[Term | None]:
    """Batch norm by the running statistics."""
    *tensors, _, eps = args
    x = x.wide
    scale, shift, centre, variance = (t and along(t, 1, x.rank).cast(x.dtype) for t in tensors)
    factor = _affine(1 / mapped("sqrt", variance + eps), scale, None).stored
    return [_affine(x - centre, factor, shift), None, None]


def _own_batch_norm(
    out: TracedOperator, x: Term, scale: Term | None, shift: Term | None, *args: Any
) -> list[Term]:
    """Batch norm by the statistics of the batch itself."""
    plain, *statistics = reductions.normalised(x, [0, *range(2, x.rank)], args[-1])
    return [_affine(plain, *(t and along(t, 1, x.rank) for t in (scale, shift))), *statistics]


def _any_batch_norm(out: TracedOperator, x: Term, *args: Any) -> Sequence[Term | None]:
    scale, shift, centre, variance, training, momentum, eps = args
    if not training:
        return _batch_norm(out, x, scale, shift, centre, variance, momentum, eps)
    if centre or variance:
        raise UnsupportedError("it changes its running statistics, as it does in training")
    return _own_batch_norm(out, x, scale, shift, eps)


def _softmax(out: TracedOperator, x: Term, dim: int, *_: Any, safe: bool = False) -> Term:
    return reductions.softmax(with_an_axis(x).cast(out.dtype), dim, masked_rows_are_zero=safe)


def _binary_cross_entropy(
    out: TracedOperator, x: Term, target: Term, weight: Term | None, reduction: int
) -> Term:
    """The loss, with the check of the probabilities that PyTorch's decomposition lacks."""
    x, target = x.wide, target.wide
    for each in (x, target):
        reductions.require((each >= 0) & (each <= 1), "a probability outside 0 to 1")
    logs = [mapped("max", log, -100) for log in (mapped("log1p", -x), mapped("log", x))]
    losses = _affine((target - 1) * logs[0] - target * logs[1], weight, None)
    return (
        (reductions.mean, reductions.total)[reduction - 1](*_along(losses, None))
        if reduction
        else losses
    )


def _assert(out: TracedOperator, x: Term, *_: Any) -> None:
    reductions.require(x.cast(DType.BOOL), "a value that it asserts against")


RULES: dict[str, Rule] = {
    **dict.fromkeys(["sum.default", "sum.dim_IntList"], _sum),
    **dict.fromkeys(["mean.default", "mean.dim"], _mean),
    **dict.fromkeys(["prod.default", "prod.dim_int"], _product),
    "cumsum.default": partial(_scan, combine="add"),
    "cumprod.default": partial(_scan, combine="mul"),
    **{
        name.format(combine): partial(rule, combine=combine)
        for combine in ("max", "min")
        for name, rule in (
            ("a{}", _peak),
            ("{}.default", _peak),
            ("{}.dim", _peak_and_index),
            ("arg{}", _peak_index),
        )
    },
    "any": partial(_truth, combine="max"),
    "all": partial(_truth, combine="min"),
    **{f"{name}.correction": partial(_spread, root=False) for name in ("var", "var_mean")},
    **{f"{name}.correction": partial(_spread, root=True) for name in ("std", "std_mean")},
    "logsumexp": lambda out, x, dims, _: reductions.log_sum_exp(*_along(out.operand(x), dims)),
    "_softmax": _softmax,
    "_safe_softmax": partial(_softmax, safe=True),
    "_log_softmax": lambda out, x, dim, _: reductions.log_softmax(with_an_axis(x), dim),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit.no_stats": _own_batch_norm,
    "native_batch_norm": _any_batch_norm,
    "binary_cross_entropy": _binary_cross_entropy,
    "_assert_async": _assert,
}
