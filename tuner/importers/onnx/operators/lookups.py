"""Operators that read or write where indices say. An index out of range fails the call."""

from collections.abc import Callable, Sequence

import numpy as np

from nltsp.ir.dtype import DType
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops import lookups
from tuner.graph.ops.arithmetic import quotient, remainder
from tuner.graph.ops.shapes import along, axis_of, reshape, sliced, split, unsqueeze
from tuner.graph.ops.term import Term, counting, full, where
from tuner.importers.onnx.node import OnnxNode, Reader


def _places(node: OnnxNode, batch_axes: int = 0) -> Sequence[Term]:
    """An index for each of the data's leading axes, from the tuples along the last of `indices`."""
    indices = node.tensor(1)
    *shape, count = indices.shape
    own = [reshape(part, shape) for part in split(indices, -1, [1] * count)]
    return [*(counting(node.builder, shape, axis) for axis in range(batch_axes)), *own]


def _scattered(node: OnnxNode, put: Callable[[Term, Term, str], Term]) -> Term:
    x, updates, reduction = node.x, node.tensor(2), "none"
    if node.get("reduction"):
        reduction = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if reduction != "mean":
        return put(x, updates, "set" if reduction == "none" else reduction)
    dtype = x.wide.dtype if x.is_float else DType.UINT64 if x.dtype == DType.UINT64 else DType.INT64
    x, updates = x.cast(dtype), updates.cast(dtype)
    sums, counts = put(x, updates, "add"), put(x.filled(1), updates.filled(1), "add")
    return sums / counts if x.is_float else quotient(sums, counts, floors=True)


def _scatter_nd(node: OnnxNode) -> Term:
    def put(x: Term, updates: Term, combine: str) -> Term:
        if places := _places(node):
            return lookups.put_at(x, 0, places, updates, combine, wraps=True)
        first = full(node.builder, node.tensor(1).shape[:-1], 0, DType.INT64)
        whole = lookups.put_at(unsqueeze(x, [0]), 0, [first], updates, combine, wraps=True)
        return reshape(whole, x.shape)

    return _scattered(node, put)


def _fitting_indices(node: OnnxNode) -> Term:
    """The indices of GatherElements or ScatterElements, checked to fit the data's other axes."""
    x, indices = node.x, node.tensor(1)
    for room in (n - indices.shape[at] for at, n in enumerate(x.shape) if at != node.axis):
        x.builder.require(room, f"indices of the shape {indices.shape} fit {x.shape}")
    return indices


def _scatter_elements(node: OnnxNode) -> Term:
    def put(x: Term, updates: Term, combine: str) -> Term:
        return lookups.put_along(x, node.axis, _fitting_indices(node), updates, combine, wraps=True)

    return _scattered(node, put)


def _tensor_scatter(node: OnnxNode) -> Term:
    cache, update, axis = node.x, node.tensor(1), node.axis
    rows = counting(node.builder, update.shape, axis)
    if starts := node.optional(2):
        rows = rows + along(starts, 0, cache.rank)
    if node.choice("mode", "linear", "circular") == "circular":
        rows = remainder(rows.stored, rows.filled(cache.shape[axis]), floors=True)
    return lookups.put_along(cache, axis, rows, update, "set", wraps=False)


def _one_hot(node: OnnxNode) -> Term:
    """Read OneHot. An index out of range is no error here: it gives a row that is all off."""
    depth, indices = int(node.number("depth")), unsqueeze(node.x, [node["axis"]]).cast(DType.INT64)
    if node.version >= 11:
        indices = where(indices < 0, indices + depth, indices)
    classes = along(
        counting(node.builder, [depth], 0), axis_of(indices, node["axis"]), indices.rank
    )
    off, on = (reshape(sliced(node.tensor(2), 0, range(at, at + 1)), ()) for at in (0, 1))
    return where(indices.equals(classes), on, off)


def _compress(node: OnnxNode) -> Term:
    x, axis = (
        (reshape(node.x, [node.x.size]), 0) if node.get("axis") is None else (node.x, node.axis)
    )
    return lookups.take(x, axis, node.constant(np.flatnonzero(node["condition"])), wraps=False)


def _reverse_sequence(node: OnnxNode) -> Term:
    x, time, lengths = node.x, node["time_axis"], node.tensor(1)
    lookups.check_indices(lengths, x.shape[time] + 1, wraps=False)
    rows, lengths = counting(x.builder, x.shape[:2], time), along(lengths, node["batch_axis"], 2)
    places = [
        where(rows < lengths, lengths - 1 - rows, rows),
        counting(x.builder, rows.shape, 1 - time),
    ]
    return lookups.take_at(x, 0, places[::-1] if time else places, wraps=False)


def _top_k(node: OnnxNode) -> list[Term]:
    if not node.get("sorted", 1):
        raise UnsupportedError("the order of its results is not defined")
    count = node.number("K" if node.version >= 10 else "k")
    return lookups.top(node.x, node.axis, count, bool(node.get("largest", 1)))


READERS: dict[str, Reader] = {
    "Compress": _compress,
    "Gather": lambda n: lookups.take(n.x, n.axis, n.tensor(1), wraps=True),
    "GatherElements": lambda n: lookups.take_along(n.x, n.axis, _fitting_indices(n), wraps=True),
    "GatherND": lambda n: lookups.take_at(n.x, 0, _places(n, n.get("batch_dims", 0)), wraps=True),
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "TopK": _top_k,
}
