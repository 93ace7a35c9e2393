"""Undo the rounding of rows to bytes, which a file may allow and its original is run without.

It lets a walk through the layers compare later ones exactly.
"""

from collections.abc import Sequence
from dataclasses import replace

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Load, apply
from nltsp.runtime.arrays import Array
from tuner.algorithms.narrow.blocks import bytes_and_scale, weights_in_blocks
from tuner.graph.evaluate import computed
from tuner.graph.layers import Layer


class Unrounded:
    """Sees a network's layers in order, and keeps the floats that some round to signed bytes."""

    def __init__(self) -> None:
        self._floats = dict[str, Array]()

    def result(self, layer: Layer, given: Sequence[Array], ours: Array) -> Array | None:
        """What the layer would give without that rounding, or None if it is no such product."""
        algorithm = layer.task.algorithm
        if not isinstance(algorithm, Algorithm):
            return None
        if algorithm.outputs[0].dtype is DType.INT8:
            for x in (x for x in given if x.size == ours.size and x.dtype.kind not in "iub"):
                self._floats[layer.buffers["y"]] = x.copy()
        first, *rest = algorithm.stages
        byte, scale = (
            bytes_and_scale(parts[0]) if (parts := weights_in_blocks(first)) else (0, None)
        )
        if not (scale and isinstance(byte, Load)):
            return None
        if (floats := self._floats.get(layer.buffers[byte.buffer.name])) is None:
            return None
        row = replace(byte.buffer, dtype=DType.FLOAT32).at(*byte.index)
        first = replace(first, value=apply("mul", row, first.value.operands[1]))
        inputs = [
            floats if b == byte.buffer else x for b, x in zip(algorithm.inputs, given, strict=True)
        ]
        return computed(replace(algorithm, stages=(first, *rest)), inputs)[
            algorithm.outputs[0].name
        ]
