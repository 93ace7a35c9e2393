"""The inputs on which a model is run to learn its shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from nltsp.ir.sizes import Point
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import example_point
from nltsp.runtime.ranges import Ranges
from tuner.importers.original import examples_for, redrawn, resized

Probe = tuple[Point, dict[str, Any]]


def first_probes(
    graph: onnx.GraphProto, tensors: Sequence[Tensor], ranges: Ranges, given: Any, seed: int
) -> list[Probe]:
    """The user's examples, or else several of our own, of which the model may take only some."""
    names = [each.name for each in graph.input]
    if given is not None:
        feeds = dict(zip(names, given, strict=True))
        point = example_point(tensors, ranges, own := [feeds[t.name] for t in tensors])
        arrays = examples_for([tensor.at(point) for tensor in tensors], own, seed)
        return [(point, feeds | {t.name: x for t, x in zip(tensors, arrays, strict=True)})]
    point = ranges.typical_point
    drawn = examples_for([tensor.at(point) for tensor in tensors], None, seed)
    blanks = {each.name: _blank(each.type.tensor_type) for each in graph.input}
    own = [tensor.name for tensor in tensors]
    return [(point, blanks | dict(zip(own, xs, strict=True))) for xs in (drawn, *redrawn(drawn))]


def more_probes(first: Probe, tensors: Sequence[Tensor], ranges: Ranges) -> Iterator[Probe]:
    """The first probe with other data, and at sizes that tell each dimension from the others."""
    point, feeds = first

    def at(sizes: Point) -> Probe:
        return sizes, feeds | {t.name: resized(feeds[t.name], t.at(sizes).shape) for t in tensors}

    floats = (t.name for t in tensors if t.dtype.is_float and len(t.shape) > 1)
    yield point, feeds | {name: np.flip(feeds[name]).copy() for name in floats}
    if ranges:
        yield at({name: size + 2 * n + 1 for n, (name, size) in enumerate(point.items())})
        yield at({name: -(-size // 2) for name, size in point.items()})
        yield at(ranges.small_points(1)[0])


def _blank(kind: Any) -> Any:
    """An input that no kernel could take: strings, an empty tensor, or else a missing optional."""
    if kind.elem_type not in onnx.helper.get_all_tensor_dtypes():
        return None
    shape = [each.dim_value if each.HasField("dim_value") else 1 for each in kind.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    return np.full(shape, "1" if dtype.kind == "O" else 1, dtype)
