"""Operators that move elements in a fixed way, or that make tensors from shapes."""

from itertools import pairwise
from math import ceil, prod

import numpy as np
from onnx import numpy_helper

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, VariesError
from nltsp.ir.sizes import greatest, least, varies
from tuner.graph.builder import UnsupportedError, checked_dtype
from tuner.graph.ops import shapes
from tuner.graph.ops.lookups import extended
from tuner.graph.ops.shapes import axis_of, reshape, transpose
from tuner.graph.ops.term import Term, common_shape, counting, full, of_sizes, where
from tuner.importers.onnx.node import OnnxNode, Reader, dtype_of


def _reshape(node: OnnxNode) -> Term:
    x, copies = node.x, not node.get("allowzero")
    shape = [x.shape[at] if copies and not n else n for at, n in enumerate(node.sizes("shape"))]
    return reshape(x, shapes.completed(shape, x.size))


def flattened(x: Term, axis: int) -> Term:
    """The tensor as a matrix, whose rows run over the axes before `axis`."""
    return reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def _squeeze(node: OnnxNode) -> Term:
    x, axes = node.x, {axis_of(node.x, axis) for axis in node.numbers("axes")}
    for extent in () if axes else filter(varies, x.shape):
        if not x.builder.holds(extent - 2):
            raise VariesError(Index.of(extent))
    return reshape(x, [n for at, n in enumerate(x.shape) if (at not in axes if axes else n != 1)])


def _slice(node: OnnxNode) -> Term:
    x, starts = node.x, node.sizes("starts")
    axes = node.numbers("axes") or range(len(starts))
    steps = node.numbers("steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, node.sizes("ends"), steps, strict=True):
        # Unlike in Python, a start before the first row is the first row even when going back.
        if step < 0 and start != -1 and not x.builder.holds(start):
            start = greatest(start + x.shape[axis_of(x, axis)], 0)
        x = shapes.slice_of(x, axis, start, end, step)
    return x


def even_sizes(extent: int, size: int) -> list[int]:
    """The sizes of the parts when `extent` is cut into parts of `size`. The last may be smaller."""
    return [min(size, extent - start) for start in range(0, extent, size)]


def split(x: Term, axis: int, sizes: list[int]) -> list[Term]:
    if varies(*sizes, x.shape[axis]):
        x.builder.same(sum(sizes), x.shape[axis])
    elif sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise UnsupportedError(f"parts of the sizes {sizes} do not make up {x.shape[axis]}")
    return shapes.split(x, axis, sizes)


def _split(node: OnnxNode) -> list[Term]:
    extent = node.x.shape[node.axis]
    size = -(-extent // node.outputs)
    ends = [least(size * at, extent) for at in range(node.outputs + 1)]
    return split(node.x, node.axis, node.sizes("split") or [b - a for a, b in pairwise(ends)])


def _pad(node: OnnxNode) -> Term:
    x, amounts = node.x, node.sizes("pads")
    axes = [axis_of(x, axis) for axis in node.numbers("axes") or range(x.rank)]
    given = dict(zip(axes, zip(amounts, amounts[len(axes) :], strict=False), strict=True))
    pads = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    if (mode := node.choice("mode", "constant", "edge", "reflect", "wrap")) != "constant":
        cut = shapes.pad(x, [(least(before, 0), least(after, 0)) for before, after in pads])
        return extended(
            cut, [(greatest(before, 0), greatest(after, 0)) for before, after in pads], mode
        )
    if (fill := node.optional(2)) is None or fill.array is not None:
        return shapes.pad(x, pads, node.number("constant_value", node.get("value", 0)))
    inside = shapes.pad(x.cast(DType.BOOL).filled(True), pads)
    return where(inside.stored, shapes.pad(x, pads).stored, reshape(fill, ()))


def _depth_to_space(node: OnnxNode) -> Term:
    (batch, channels, height, width), size = node.x.shape, node["blocksize"]
    depth = channels // size**2
    if node.get("mode", "DCR") == "DCR":
        apart, order = (batch, size, size, depth, height, width), (0, 3, 4, 1, 5, 2)
    else:
        apart, order = (batch, depth, size, size, height, width), (0, 1, 4, 2, 5, 3)
    moved = transpose(reshape(node.x, apart), order)
    return reshape(moved, (batch, depth, height * size, width * size))


def _space_to_depth(node: OnnxNode) -> Term:
    (batch, channels, height, width), size = node.x.shape, node["blocksize"]
    apart = reshape(node.x, (batch, channels, height // size, size, width // size, size))
    order = (0, 3, 5, 1, 2, 4) if node.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(transpose(apart, order), (batch, channels * size**2, *apart.shape[2::2]))


def _diagonals(x: Term) -> Term:
    """For each element of a matrix, how far it lies above the main diagonal."""
    rows, columns = (counting(x.builder, x.shape[-2:], axis) for axis in (0, 1))
    return columns - rows


def _trilu(node: OnnxNode) -> Term:
    above, k = _diagonals(node.x), node.optional(1)
    edge = reshape(k, ()) if k else 0
    return where((above >= edge if node["upper"] else above <= edge).stored, node.x, 0)


def _eye_like(node: OnnxNode) -> Term:
    dtype = dtype_of(node["dtype"]) if node.get("dtype") else node.x.dtype
    return _diagonals(node.x).equals(node["k"]).cast(dtype)


def _constant_of_shape(node: OnnxNode) -> Term:
    value = node.get("value")
    fill = numpy_helper.to_array(value) if value else np.zeros(1, np.float32)
    return full(node.builder, node.sizes("input"), fill.item(), checked_dtype(fill.dtype.name))


def _range(node: OnnxNode) -> Term:
    if any(node.tensor(at).array is None for at in range(3)):
        return _range_of_sizes(node)
    start, limit, step = map(node.number, ("start", "limit", "delta"))
    count = ceil((limit - start) / step) if node.x.is_float else len(range(start, limit, step))
    return node.constant(np.asarray(start + step * np.arange(max(count, 0))).astype(node.x.dtype))


def _range_of_sizes(node: OnnxNode) -> Term:
    ends = list[int]()
    for at, name in enumerate(("start", "limit", "delta")):
        if (known := node.tensor(at).cast(DType.INT64).known) is None:
            node.number(name)  # It raises, with the reason.
        elif not node.x.is_float or node.tensor(at).equals(known.item()).array:
            ends.append(known.item())
    if len(ends) < 3:
        raise UnsupportedError("it counts in fractions up to a size that varies")
    start, limit, step = ends
    count = greatest(-((start - limit) // int(step)), 0)
    return (counting(node.builder, [count], 0) * step + start).cast(node.x.dtype)


READERS: dict[str, Reader] = {
    "Concat": lambda n: shapes.concat(n.inputs, n["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda n: n.x.broadcast(common_shape(n.builder, n.x.shape, n.sizes("shape"))),
    "EyeLike": _eye_like,
    "Flatten": lambda n: flattened(n.x, n["axis"]),
    "Identity": lambda n: n.inputs[0],
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda n: of_sizes(n.builder, n.x.shape[n.get("start") : n.get("end")]),
    "Size": lambda n: full(n.builder, (), n.x.size, DType.INT64),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda n: shapes.tile(n.x, n.sizes("repeats")),
    "Transpose": lambda n: transpose(n.x, n.get("perm") or range(n.x.rank)[::-1]),
    "Trilu": _trilu,
    "Unsqueeze": lambda n: shapes.unsqueeze(n.x, n.numbers("axes")),
}
