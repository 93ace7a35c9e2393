"""Convolutions and pools."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from nltsp.ir.sizes import greatest
from tuner.graph.ops import windows
from tuner.graph.ops.arithmetic import quotient, remainder
from tuner.graph.ops.lookups import put_at
from tuner.graph.ops.products import convolution, transposed_convolution
from tuner.graph.ops.shapes import along, reshape
from tuner.graph.ops.term import Term, counting, full
from tuner.graph.ops.windows import Window
from tuner.importers.onnx.node import OnnxNode, Reader
from tuner.importers.onnx.operators.reductions import lp_norm

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _as_written(node: OnnxNode, sizes: Sequence[int]) -> Window:
    rank = len(sizes)
    pads = node.get("pads") or [0] * 2 * rank
    strides, dilations = (tuple(node.get(k) or [1] * rank) for k in ("strides", "dilations"))
    pairs = tuple(zip(pads[:rank], pads[rank:], strict=True))
    return Window(tuple(sizes), strides, dilations, pairs)


def _shared_out(window: Window, totals: Sequence[int], auto_pad: str) -> Window:
    """The window, with each axis's total padding split in two. SAME_UPPER puts an odd one last."""
    turn = 1 if auto_pad == "SAME_UPPER" else -1
    pairs = ((total // 2, total - total // 2)[::turn] for total in totals)
    return replace(window, pads=tuple((before, after) for before, after in pairs))


def _window(node: OnnxNode, sizes: Sequence[int]) -> Window:
    window = _as_written(node, sizes)
    if (auto_pad := node.choice("auto_pad", *_AUTO_PADS)) == "NOTSET":
        return window
    each = zip(node.x.shape[2:], window.strides, window.spans, strict=True)
    totals = [greatest((n - 1) // stride * stride + span - n, 0) for n, stride, span in each]
    return _shared_out(window, [0 if auto_pad == "VALID" else total for total in totals], auto_pad)


def _biased(y: Term, node: OnnxNode) -> Term:
    return y + along(bias, 1, y.rank).wide if (bias := node.optional(2)) else y


def _convolution(node: OnnxNode) -> Term:
    filters = node.tensor(1)
    window = _window(node, filters.shape[2:])
    return _biased(convolution(node.x, filters, window, node["group"]), node)


def _transposed_convolution(node: OnnxNode) -> Term:
    filters, extents = node.tensor(1), node.x.shape[2:]
    window, auto_pad = _as_written(node, filters.shape[2:]), node.choice("auto_pad", *_AUTO_PADS)
    more = node.get("output_padding") or [0] * len(extents)
    each = zip(extents, window.strides, window.spans, more, strict=True)
    whole = [(n - 1) * stride + span + extra for n, stride, span, extra in each]
    wanted = node.get("output_shape", [])[-len(extents) :]
    if not wanted and auto_pad.startswith("SAME"):
        wanted = [n * stride for n, stride in zip(extents, window.strides, strict=True)]
    if wanted:
        totals = [full_size - size for full_size, size in zip(whole, wanted, strict=True)]
        window = _shared_out(window, [max(total, 0) for total in totals], auto_pad)
        more = [extra - min(total, 0) for extra, total in zip(more, totals, strict=True)]
    return _biased(transposed_convolution(node.x, filters, window, more, node["group"]), node)


def _pool(node: OnnxNode) -> tuple[Window, list[int]]:
    """The window, and at how many places it stops. With `ceil_mode`, none starts in the padding."""
    window, extents = _window(node, node["kernel_shape"]), node.x.shape[2:]
    return window, window.ceiled(extents) if node.get("ceil_mode") else window.counts(extents)


def _max_pool(node: OnnxNode) -> list[Term]:
    x, (window, counts) = node.x, _pool(node)
    peaks = windows.max_pool(x, window, counts)
    if node.outputs == 1:
        return [peaks]
    places, extents = windows.max_pool_places(x, window, peaks).stored, x.shape[2:]
    if node["storage_order"]:
        rest, places = places, places.filled(0)
        for extent in extents[::-1]:
            places = places * extent + remainder(rest, rest.filled(extent), floors=False)
            rest = quotient(rest, rest.filled(extent), floors=False).stored
    maps = reshape(counting(x.builder, [prod(x.shape[:2])], 0), (*x.shape[:2], *[1] * len(counts)))
    return [peaks, maps * prod(extents) + places]


def _average_pool(node: OnnxNode) -> Term:
    return windows.average_pool(node.x, *_pool(node), bool(node["count_include_pad"]))


def _lp_pool(node: OnnxNode) -> Term:
    return lp_norm(node.x.wide, node["p"], lambda x: windows.sum_pool(x, *_pool(node)))


def _max_unpool(node: OnnxNode) -> Term:
    x, window = node.x, _as_written(node, node["kernel_shape"])
    each = zip(x.shape[2:], window.strides, window.sizes, window.pads, strict=True)
    extents = [(n - 1) * stride + size - sum(pads) for n, stride, size, pads in each]
    shape = node.numbers("output_shape") or [*x.shape[:2], *extents]
    zeros = full(x.builder, [prod(shape)], 0, x.dtype)
    return reshape(put_at(zeros, 0, [node.tensor(1)], x, "set", wraps=False), shape)


READERS: dict[str, Reader] = {
    "AveragePool": _average_pool,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
