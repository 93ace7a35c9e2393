"""Operators that reduce or scan along axes, and the norms."""

from collections.abc import Callable, Sequence
from functools import partial

from nltsp.ir.dtype import DType
from tuner.graph.ops import lookups, reductions, shapes
from tuner.graph.ops.arithmetic import absolute, power, quotient
from tuner.graph.ops.reductions import by_rms, mean, moments, normalised, peak, peak_index, total
from tuner.graph.ops.shapes import along, axis_of, reshape
from tuner.graph.ops.term import Term, counting, mapped, where
from tuner.graph.ops.windows import Window
from tuner.importers.onnx.node import OnnxNode, Reader, dtype_of
from tuner.importers.onnx.operators.shapes import flattened

Reduction = Callable[[Term, Sequence[int]], Term]


def _reducing(function: Reduction) -> Reader:
    """The reader of a reduction. `function` may keep the reduced axes or drop them."""

    def read(node: OnnxNode) -> Term:
        x, axes = node.x, {axis_of(node.x, axis) for axis in node.numbers("axes")}
        if not axes and not node.get("noop_with_empty_axes"):
            axes = {*range(x.rank)}
        kept = [(at in axes, n) for at, n in enumerate(x.shape)]
        shape = [1 if gone else n for gone, n in kept if node["keepdims"] or not gone]
        return reshape(function(x.wide, sorted(axes)), shape)

    return read


def _real(x: Term) -> Term:
    return x if x.is_float else x.cast(DType.FLOAT64)


def _mean(x: Term, axes: Sequence[int]) -> Term:
    if x.is_float:
        return mean(x, axes)
    sums = total(x.cast(DType.UINT64 if x.dtype == DType.UINT64 else DType.INT64), axes)
    return quotient(sums, sums.filled(reductions.count_of(x, axes) or 1), floors=False)


def lp_norm(x: Term, p: int, summed: Callable[[Term], Term]) -> Term:
    if p == 1:
        return summed(absolute(x))
    if p == 2:
        return mapped("sqrt", summed(x * x))
    sums = summed(power(absolute(x), x.filled(p)))
    return power(sums, sums.filled(1 / p))


def _peak_index(combine: str, node: OnnxNode) -> Term:
    keep, last = bool(node["keepdims"]), bool(node.get("select_last_index"))
    return peak_index(node.x, node.axis, combine, keep, last)


def _along_rows(function: Callable[[Term, int], Term]) -> Reader:
    """The reader of a row-wise operator. Before opset 13, a row is all the axes from `axis` on."""

    def read(node: OnnxNode) -> Term:
        x, axis = node.x, node.axis
        if node.version >= 13 or axis == x.rank - 1:
            return function(x, axis)
        return reshape(function(flattened(x, axis), 1).cast(x.dtype), x.shape)

    return read


def _hardmax(x: Term, axis: int) -> Term:
    if not x.size:
        return x
    return counting(x.builder, x.shape, axis).equals(peak_index(x, axis, "max", keep=True))


def _scan(combine: str, node: OnnxNode) -> Term:
    x, axis, turned = node.x, node.axis, [node.axis] if node["reverse"] else []
    x = shapes.flip(x, turned)
    if node["exclusive"]:
        pads = [(1, -1), *[(0, 0)] * (x.rank - 1 - axis)]
        x = shapes.pad(x.stored, pads, combine == "mul").stored
    return shapes.flip(lookups.scan(x, axis, combine), turned)


def _batch_norm(node: OnnxNode) -> list[Term]:
    x = node.x.wide
    given = [node.tensor(at).cast(x.dtype) for at in range(1, 5)]
    # With `spatial=0`, which ended in opset 9, each has the shape of a whole sample.
    scale, shift, *running = (along(t, 1, x.rank) if t.rank == 1 else t for t in given)
    trains = node["training_mode"] if node.version >= 14 else node.outputs > 1
    centre, variance = moments(node.x, {*range(x.rank)} - {1}) if trains else running
    factor = (scale / mapped("sqrt", variance + node["epsilon"])).stored
    updated = (
        reshape(old * node["momentum"] + new * (1 - node["momentum"]), given[0].shape)
        for old, new in zip(running, (centre, variance), strict=True)
    )
    return [(x - centre) * factor + shift, *(updated if trains else ())]


def _affine(x: Term, node: OnnxNode, shaped: Callable[[Term], Term]) -> Term:
    """`x` times the node's second input, plus its third if there is one."""
    x = x * shaped(node.tensor(1)).cast(x.dtype)
    return x + shaped(shift).cast(x.dtype) if (shift := node.optional(2)) else x


def _layer_norm(node: OnnxNode) -> list[Term]:
    x, *statistics = normalised(node.x, range(node.axis, node.x.rank), node["epsilon"])
    dtype = dtype_of(node["stash_type"])
    return [_affine(x, node, lambda t: t), *(each.cast(dtype) for each in statistics)]


def _rms_norm(node: OnnxNode) -> Term:
    x = by_rms(node.x, range(node.axis, node.x.rank), node["epsilon"])
    return _affine(x, node, lambda t: t)


def _instance_norm(node: OnnxNode) -> Term:
    x, _, _ = normalised(node.x, range(2, node.x.rank), node["epsilon"])
    return _affine(x, node, lambda t: along(t, 1, x.rank))


def _group_norm(node: OnnxNode) -> Term:
    """Read GroupNormalization.

    Its scale and bias are per group before opset 21, then per channel.
    """
    (batch, channels, *rest), groups = node.x.shape, node["num_groups"]
    apart = reshape(node.x, (batch, groups, channels // groups, *rest))
    x, _, _ = normalised(apart, range(2, apart.rank), node["epsilon"])
    x = _affine(x, node, lambda t: reshape(t, (groups, t.size // groups, *[1] * len(rest))))
    return reshape(x.cast(node.x.dtype), node.x.shape)


def _mean_variance_norm(node: OnnxNode) -> Term:
    centre, variance = moments(node.x, node["axes"] or range(node.x.rank))
    spread = mapped("sqrt", variance) + float(node.get("epsilon", 1e-9))
    return (node.x.wide - centre) / spread.stored


def _lp_normalization(node: OnnxNode) -> Term:
    x = node.x.wide
    norm = lp_norm(x, node["p"], partial(total, axes=[node.axis], keep=True)).stored
    return where(norm.equals(0), 0, x / norm)


def _local_response_norm(node: OnnxNode) -> Term:
    x, size, ones = node.x.wide, node["size"], (1,) * (node.x.rank - 2)
    pads = ((size - 1) // 2, size // 2), *[(0, 0)] * len(ones)
    window = Window((size, *ones), (1, *ones), (1, *ones), pads)
    sums = total(window.over(x * x, 0, x.shape[1:]), window.taps)
    return x / mapped("pow", sums * (node["alpha"] / size) + node["bias"], node["beta"])


def _globally(function: Callable[..., Term], node: OnnxNode) -> Term:
    return function(node.x.wide, axes=range(2, node.x.rank), keep=True)


def _global_lp_pool(node: OnnxNode) -> Term:
    summed = partial(total, axes=range(2, node.x.rank), keep=True)
    return lp_norm(node.x.wide, node["p"], summed)


READERS: dict[str, Reader] = {
    "ArgMax": partial(_peak_index, "max"),
    "ArgMin": partial(_peak_index, "min"),
    "BatchNormalization": _batch_norm,
    "CumProd": partial(_scan, "mul"),
    "CumSum": partial(_scan, "add"),
    "GlobalAveragePool": partial(_globally, mean),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": partial(_globally, peak),
    "GroupNormalization": _group_norm,
    "Hardmax": _along_rows(_hardmax),
    "InstanceNormalization": _instance_norm,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _along_rows(reductions.log_softmax),
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": _rms_norm,
    "ReduceL1": _reducing(lambda x, axes: total(absolute(x), axes)),
    "ReduceL2": _reducing(lambda x, axes: lp_norm(_real(x), 2, partial(total, axes=axes))),
    "ReduceLogSum": _reducing(lambda x, axes: mapped("log", total(_real(x), axes))),
    "ReduceLogSumExp": _reducing(lambda x, axes: reductions.log_sum_exp(_real(x), axes)),
    "ReduceMax": _reducing(peak),
    "ReduceMean": _reducing(_mean),
    "ReduceMin": _reducing(partial(peak, combine="min")),
    "ReduceProd": _reducing(lookups.product),
    "ReduceSum": _reducing(total),
    "ReduceSumSquare": _reducing(lambda x, axes: total(x * x, axes)),
    "Softmax": _along_rows(reductions.softmax),
}
