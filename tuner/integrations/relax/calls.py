"""Write tuned parts into a Relax module, in the place of the bindings that they stand for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import relax, s_tir

from nltsp.codegen.tir_nodes import Tir
from nltsp.ir.sizes import Point, dimension
from nltsp.runtime.arrays import Array, Tensor
from tuner.importers.relax.lowering import tensor_types
from tuner.integrations.relax.plan import PlanFunction
from tuner.integrations.relax.sizes import CallSizes
from tuner.session.network.part import Subgraph

_OPAQUE = 8  # As a function's `op_pattern`, it keeps later passes from fusing it.


@dataclass(frozen=True)
class Stretch:
    """Bindings in a row, as one part. `inputs` come from before, and `outputs` are used after.

    `symbols` has the function's symbol for each of the part's dimensions.
    """

    bindings: Sequence[Tir]
    inputs: Sequence[Tir]
    outputs: Sequence[Tir]
    symbols: Mapping[str, Tir]
    part: Subgraph


class RelaxValue(NamedTuple):
    """A Relax expression, and the tensor that it is in terms of the part's dimensions."""

    expression: Tir
    tensor: Tensor


class Emitter(ABC):
    """Writes tuned parts into a Relax module, which `builder` holds with the added functions."""

    def __init__(self, module: Tir) -> None:
        self.builder = relax.BlockBuilder(module)
        self._bindings, self._declared = list[Tir](), dict[Tensor, Tir]()
        self._variable = relax.Var

    @abstractmethod
    def computed(self, part: Subgraph, inputs: Sequence[RelaxValue]) -> dict[str, RelaxValue]:
        """Bind the calls that compute a part, and give its outputs by their buffers' names."""

    def bindings(self, stretch: Stretch, in_dataflow: bool) -> list[Tir]:
        """The Relax bindings that compute a stretch's outputs from its inputs."""
        self._bindings, self._variable = [], relax.DataflowVar if in_dataflow else relax.Var
        part = self.as_tuned(stretch.part)
        self._sizes = CallSizes(part, stretch.symbols)
        # TVM may not see that our formula for an output's shape is the variable's own.
        kinds = (kind for output in stretch.outputs for kind in tensor_types(output.ty))
        self._declared = dict(zip(part.outputs.values(), kinds, strict=True))
        # Any later inputs of the part only stand for a dimension.
        values = self.computed(part, [*map(RelaxValue, stretch.inputs, part.inputs.values())])
        flat = (values[name].expression for name in part.outputs)
        for output in stretch.outputs:
            value = self.builder.normalize(self._shaped(output.ty, flat))
            self._bindings.append(relax.VarBinding(output, value))
        return self._bindings

    def as_tuned(self, part: Subgraph) -> Subgraph:
        """The part as it was tuned, which passes for memory may have changed."""
        return part

    def whole(
        self, part: Subgraph, function: PlanFunction, weights: Array, inputs: Sequence[RelaxValue]
    ) -> dict[str, RelaxValue]:
        """The outputs of a part, from one call of the function that runs its whole plan."""
        constant = relax.const(weights if weights.size else np.zeros(1, "uint8"), "uint8")
        given = [*(each.expression for each in inputs), constant]
        sizes = {name: dimension(name) for name in function.plan.ranges.names}
        callee = self._added(function.finished(self._sizes), "network")
        called = self._called(callee, given, sizes, [*function.plan.outputs, function.arena])
        return dict(zip(part.outputs, called, strict=False))

    def _shaped(self, kind: Tir, flat: Iterator[Tir]) -> Tir:
        if isinstance(kind, relax.TupleType):
            return relax.Tuple([self._shaped(field, flat) for field in kind.fields])
        return next(flat)

    def _bind(self, value: Tir) -> Tir:
        value = self.builder.normalize(value)
        self._bindings.append(relax.VarBinding(self._variable("tuned", value.ty), value))
        return self._bindings[-1].var

    def _added(self, function: Tir, name: str) -> Tir:
        private = _in_a_block(function).without_attr("global_symbol")
        return self.builder.add_func(private.with_attr("op_pattern", _OPAQUE), f"nltsp_{name}")

    def _called(
        self, callee: Tir, inputs: list[Tir], sizes: Point, results: list[Tensor]
    ) -> list[RelaxValue]:
        kinds = [
            self._declared.get(t, relax.TensorType(self._sizes.shape(t), t.dtype)) for t in results
        ]
        given = [*inputs, *self._sizes.arguments(sizes)]
        called = self._bind(relax.call_tir(callee, given, kinds if kinds[1:] else kinds[0]))
        if len(kinds) == 1:
            return [RelaxValue(called, results[0])]
        return [
            RelaxValue(self._bind(relax.TupleGetItem(called, at)), t)
            for at, t in enumerate(results)
        ]


def _in_a_block(function: Tir) -> Tir:
    """Wrap a function's body in a block, because Relax's search for reshapes assumes one."""
    if isinstance(function.body, s_tir.SBlockRealize):
        return function
    return function.with_body(
        s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", function.body))
    )
