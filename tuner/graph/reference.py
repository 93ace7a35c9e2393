"""The reference of a network's layer: its stages in numpy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from measure.checks.compare import Expected
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Apply, Const, Value, apply
from nltsp.ir.values.queries import walk
from nltsp.ir.values.rewriting import rewrite
from nltsp.runtime.arrays import Array
from nltsp.schedule.patterns import is_quantized
from tuner.graph.evaluate import computed, results

# How near a tie a quantized layer may round either way, in steps. Its values are up to 255 steps,
# and float32 and our functions lose a few millionths of that.
_NEAR_A_TIE = 2e-3


@dataclass(frozen=True)
class AlgorithmReference:
    """With `wide`, it computes in float64. Only results that depend on a near tie have slack."""

    algorithm: Algorithm
    axis: int = -1
    wide: bool = True

    def __call__(self, inputs: Sequence[Array], rows: Array | None = None) -> list[Expected]:
        def outputs(arrays: Mapping[str, Array]) -> list[Array]:
            whole = [np.atleast_1d(arrays[buffer.name]) for buffer in self.algorithm.outputs]
            matrices = [array.reshape(-1, array.shape[-1]) for array in whole]
            return [each if rows is None else each[rows] for each in matrices]

        arrays = computed(self.algorithm, inputs, self.wide, rows)
        expected = [Expected(each, rows) for each in outputs(arrays)]
        for lean in (-_NEAR_A_TIE, _NEAR_A_TIE) if is_quantized(self.algorithm.stages) else ():
            if changed := self._leaning(arrays, lean):
                expected = [*map(Expected.allowing, expected, outputs(arrays | changed))]
        if self.wide and self._masks_in_float16:
            as_written = outputs(computed(self.algorithm, inputs, rows=rows))
            expected = [*map(Expected.allowing, expected, as_written)]
        return expected

    @property
    def _masks_in_float16(self) -> bool:
        """Whether it may add float16's least value, which rounds a score away only in that type."""
        nodes = (node for stage in self.algorithm.stages for node in walk(stage.value))
        return any(isinstance(x, Const) and x.number == DType.FLOAT16.least for x in nodes)

    def _leaning(self, arrays: dict[str, Array], lean: float) -> dict[str, Array]:
        """The buffers that may change if `lean` is added to whatever is rounded."""

        def leaning(node: Value) -> Value:
            if isinstance(node, Apply) and node.op in ("round", "nearbyint"):
                return apply(node.op, apply("add", node.args[0], Const(lean, node.dtype)))
            return node

        changed = dict[str, Array]()
        for stage in self.algorithm.stages:
            value = rewrite(stage.value, leaning)
            if value != stage.value or not stage.reads.isdisjoint(changed):
                changed |= results(replace(stage, value=value), arrays | changed, self.wide)
        return changed
