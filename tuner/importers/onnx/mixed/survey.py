"""Read a model node by node, and go on past those that cannot be read.

The results of such a node become new inputs. Their shapes are guessed from what they were in a few
runs, so whatever is tuned for those shapes must be able to give way on a call that has others.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from mmap import mmap
from typing import NamedTuple

import numpy as np
import onnx

from nltsp.ir.dtype import DType
from nltsp.ir.sizes import Point, dimension, dimensions_of, value_at, varies
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.onnx_runtime import numpy_type
from nltsp.runtime.ranges import Range, Ranges
from tuner.graph.builder import GraphBuilder
from tuner.graph.ops.term import Term
from tuner.importers.onnx.definitions import names_read, opset_of, weights_of
from tuner.importers.onnx.mixed.watching import Shapes
from tuner.importers.onnx.node import Value
from tuner.importers.onnx.reader import OnnxReader, OnnxScope
from tuner.importers.onnx.refusals import Unread
from tuner.importers.split import sources_in
from tuner.importers.stretches import CutNode, NodeRole, work_of

# For each operator, the axis whose extent depends on the data, even if all the runs agree on it.
_FROM_DATA = {"NonZero": 1, "NonMaxSuppression": 0, "Range": 0, "Compress": 0, "Unique": 0}
# A size that depends on the data is tuned for the range that was seen, widened by this factor.
_SPREAD = 2


class Sighting(NamedTuple):
    """One run of the model: the sizes of its dimensions, and the shapes of its values."""

    point: dict[str, int]
    shapes: Shapes


class OnnxSurvey:
    """The role of each of a model's `nodes`, and those of its values that are `tensors`.

    `sources` has the value and the axis that give each dimension. The first of the `sightings` is
    of the examples, and is where work is counted. Their points gain the dimensions that are found.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: mmap,
        inputs: Sequence[Tensor],
        ranges: Ranges,
        types: Mapping[str, str],
        sightings: Sequence[Sighting],
    ) -> None:
        self._builder, self._types, self._sightings = GraphBuilder(ranges=ranges), types, sightings
        self._reader = OnnxReader(self._builder, model.functions, weights)
        self._scope = OnnxScope(ChainMap(), opset_of(model.opset_import), {})
        self.tensors, self._sizes = dict[str, Tensor](), dict[int, tuple[int, ...]]()
        self.sources = sources_in(inputs, ranges)
        self._scope.values.update({each.name: Unread(()) for each in model.graph.input})
        for tensor in inputs:
            self._take(tensor.name, self._input(tensor.dtype, tensor.shape))
        self._steady = {*weights_of(model.graph)}
        with np.errstate(all="ignore"):
            self._reader.take_weights(model.graph, self._scope)
            self.nodes = [*map(self._node, model.graph.node)]

    @property
    def ranges(self) -> Ranges:
        return self._builder.ranges

    def _node(self, node: onnx.NodeProto) -> CutNode:
        builder, values = self._builder, self._scope.values
        reads = [name for name in names_read(node) if name in values]
        before, count = builder.ranges, len(builder.nodes)
        builder.label = node.name or next(iter(node.output), "")
        pairs = zip(node.output, self._reader.node(node, self._scope), strict=False)
        results = {name: value for name, value in pairs if name}
        about = node.op_type, reads, [name for name in node.output if name]
        if unread := Unread.among(results.values()):
            builder.ranges = before
            for name in about[2]:
                self._take(name, self._stand_in(name, node.op_type, reads))
            return CutNode(
                *about, NodeRole.LEFT, reason="".join(f.reason for f in unread.faults[:1])
            )
        for name, value in results.items():
            self._take(name, value)
        is_known = all(not isinstance(x, Term) or x.known is not None for x in results.values())
        is_steady = self._steady.issuperset(reads)
        if is_steady or (is_known and all(isinstance(x, Term) for x in results.values())):
            self._steady |= results.keys()
        if is_steady or is_known:
            return CutNode(*about, NodeRole.REPEATED)
        work = work_of(builder.nodes[count:], self._sightings[0].point)
        return CutNode(*about, NodeRole.TUNED, work)

    def _input(self, dtype: DType, shape: Sequence[int]) -> Term:
        return Term.of(self._builder, self._builder.input(dtype, shape))

    def _take(self, name: str, value: Value) -> None:
        self._scope.values[name] = value
        if isinstance(value, Term):
            self.tensors[name] = Tensor(name, value.dtype, tuple(value.shape))
            for size in (n for n in value.shape if varies(n) and n not in self._sizes):
                self._sizes[size] = tuple(_at(size, each.point) for each in self._sightings)

    def _stand_in(self, name: str, operator: str, operands: Sequence[str]) -> Value:
        """A new input in the place of a result, unless that is no tensor that kernels can take."""
        shapes = [each.shapes.get(name) for each in self._sightings]
        ranks = {None if shape is None or 0 in shape else len(shape) for shape in shapes}
        if not (dtype := numpy_type(self._types[name])) or None in ranks or len(ranks) > 1:
            return Unread(())
        near = [n for each in operands if each in self.tensors for n in self.tensors[each].shape]
        extents = [
            self._extent((name, axis), seen, near, operator)
            for axis, seen in enumerate(zip(*shapes, strict=True))
        ]
        return self._input(DType(dtype), extents)

    def _extent(
        self, source: tuple[str, int], seen: tuple[int, ...], near: Sequence[int], operator: str
    ) -> int:
        """The size of an axis that had the extents `seen` in the sightings.

        It is a known size that had the same extents, preferably one of the operands' sizes, which
        are `near`. Otherwise it is a number if the extent was fixed, or else a new dimension.
        """
        is_from_data, is_fixed = _FROM_DATA.get(operator) == source[1], len({*seen}) == 1
        for size in (*near, *self._sizes) if not is_from_data or not is_fixed else ():
            is_telling = not is_fixed or (size in near and seen[0] > 1 and self._is_from_data(size))
            if self._sizes.get(size) == seen and is_telling:
                return size
        if is_fixed and not is_from_data:
            return seen[0]
        name = f"{operator}_{len(self.sources)}"
        while name in self.sources:
            name += "_"
        self.sources[name] = source
        for sighting, size in zip(self._sightings, seen, strict=True):
            sighting.point[name] = size
        own = Range(name, max(min(seen) // _SPREAD, 1), max(seen) * _SPREAD)
        self._builder.ranges = replace(self.ranges, each=(*self.ranges.each, own))
        return dimension(name)

    def _is_from_data(self, size: int) -> bool:
        return any(
            self.sources[name][0] in self._sightings[0].shapes for name in dimensions_of([size])
        )


def _at(size: int, point: Point) -> int:
    try:
        return value_at(size, point)
    except ZeroDivisionError:
        return 0
