"""Write tuned parts as Relax: a `call_tir` for each layer, with its packed weights as constants.

A part that is arranged for memory is one call.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax, s_tir, tirx

from nltsp.codegen.cpu import tir
from nltsp.codegen.cpu.tir_program import without_blocks
from nltsp.codegen.tir_nodes import Tir
from nltsp.codegen.tir_sizes import arrays_taken, expression, sizes_taken, specialised, variable
from nltsp.ir.nest import Nest
from nltsp.ir.program import TirProgram
from nltsp.ir.sizes import Point, dimension
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.plan import Call, Plan, arrays_of
from nltsp.runtime.planning import arguments
from tuner.graph.layers import Layer
from tuner.importers.relax.lowering import tensor_types
from tuner.integrations.relax.plan import assertion, blocks_of, function_of
from tuner.integrations.relax.sizes import CallSizes, parameter, where
from tuner.session.network.linked import Tuned
from tuner.session.network.linking import kept_weights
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


class _Value(NamedTuple):
    """A Relax expression, and the tensor that it is in terms of the part's dimensions."""

    expression: Tir
    tensor: Tensor


class Emitter:
    """Writes tuned parts into a Relax module, which `builder` holds with the added functions.

    `given` are the parts as they were before tuning.
    """

    def __init__(self, module: Tir, given: Sequence[Subgraph], tuned: Tuned) -> None:
        self.builder, self._kernels = relax.BlockBuilder(module), tuned.assembly.kernels
        self._programs = tuned.programs
        self._parts = dict(
            zip(given, zip(tuned.parts, tuned.assembly.networks, strict=True), strict=True)
        )
        self._functions: dict[object, Tir] = {}
        self._bindings, self._declared = list[Tir](), dict[Tensor, Tir]()
        self._variable, self._sizes = relax.Var, CallSizes(given[0], {})

    def bindings(self, stretch: Stretch, in_dataflow: bool) -> list[Tir]:
        """The Relax bindings that compute a stretch's outputs from its inputs."""
        self._bindings, self._variable = [], relax.DataflowVar if in_dataflow else relax.Var
        part, network = self._parts[stretch.part]
        self._sizes = CallSizes(part, stretch.symbols)
        # TVM may not see that our formula for an output's shape is the variable's own.
        kinds = (kind for output in stretch.outputs for kind in tensor_types(output.ty))
        self._declared = dict(zip(part.outputs.values(), kinds, strict=True))
        # Any later inputs of the part only stand for a dimension.
        inputs = [*map(_Value, stretch.inputs, part.inputs.values())]
        values = dict(zip(part.inputs, inputs, strict=False))
        plan, (weights,) = network.plan, network.kept.values()
        if part.arranged:
            values |= self._whole(part, plan, weights, inputs)
        calls = iter(plan.calls)
        for layer in () if part.arranged else part.layers:
            own = [tensor.at(layer.sizes) for tensor in layer.task.problem.outputs]
            results = [part.outputs.get(layer.buffers[tensor.name], tensor) for tensor in own]
            given = {n: values[b] for n, b in layer.buffers.items() if b in values}
            packed = self._weights(layer, calls, weights)
            called = self._call(layer, [given | each for each in packed], results)
            values |= {layer.buffers[t.name]: each for t, each in zip(own, called, strict=True)}
        if part.checks and not part.arranged:
            values |= self._checked(part, plan, values)
        flat = (values[name].expression for name in part.outputs)
        for output in stretch.outputs:
            value = self.builder.normalize(self._shaped(output.ty, flat))
            self._bindings.append(relax.VarBinding(output, value))
        return self._bindings

    def _whole(
        self, part: Subgraph, plan: Plan, weights: Array, inputs: Sequence[_Value]
    ) -> dict[str, _Value]:
        """The outputs of a part that is arranged for memory, from one call."""
        plan = replace(plan, inputs=plan.inputs[: len(inputs)])
        function = function_of(self._sizes, plan, self._programs, self.builder)
        constant = relax.const(weights if weights.size else np.zeros(1, "uint8"), "uint8")
        _, arena = blocks_of(plan)
        given = [*(each.expression for each in inputs), constant]
        sizes = {name: dimension(name) for name in plan.ranges.names}
        called = self._called(
            self._added(function, "network"), given, sizes, [*plan.outputs, arena]
        )
        return dict(zip(part.outputs, called, strict=False))

    def _checked(self, part: Subgraph, plan: Plan, values: dict[str, _Value]) -> dict[str, _Value]:
        """The smallest output, copied by a function that raises if a check has failed."""
        name, tensor = min(part.outputs.items(), key=lambda p: part.ranges.largest(p[1].size_bytes))
        flags = [tirx.decl_buffer([], "int32", "flag", layout=None) for _ in part.checks]
        x, y = (parameter(replace(tensor, name=each)) for each in "xy")
        body = [
            assertion(tirx.BufferLoad(flag, []), check)
            for flag, check in zip(flags, plan.checks, strict=True)
        ]
        size = expression(tensor.size_bytes)
        body.append(tirx.Evaluate(tirx.call_extern("int64", "memcpy", y.data, x.data, size)))
        sizes = {each: dimension(each) for each in part.ranges.names}
        callee = self._added(
            self._sizes.function([*flags, x], sizes, [y], tirx.SeqStmt(body)), "check"
        )
        given = [self._bind(relax.op.reshape(values[flag].expression, ())) for flag in part.checks]
        return {name: self._called(callee, [*given, values[name].expression], sizes, [tensor])[0]}

    def _shaped(self, kind: Tir, flat: Iterator[Tir]) -> Tir:
        if isinstance(kind, relax.TupleType):
            return relax.Tuple([self._shaped(field, flat) for field in kind.fields])
        return next(flat)

    def _bind(self, value: Tir) -> Tir:
        value = self.builder.normalize(value)
        self._bindings.append(relax.VarBinding(self._variable("tuned", value.ty), value))
        return self._bindings[-1].var

    def _weights(
        self, layer: Layer, calls: Iterator[Call], block: Array
    ) -> list[dict[str, _Value]]:
        """The packed weights of each of a layer's programs, whose `calls` come next.

        They are cut from the network's block, so programs that pack alike get the same constants.
        """
        constants, found = dict[object, _Value](), list[dict[str, _Value]]()
        for program, _ in self._programs[layer.task.spec]:
            kernel = self._kernels[program]
            places = dict(zip(arrays_of(kernel.calls), next(calls).arguments, strict=True))
            found.append({})
            for tensor in kept_weights(layer, kernel):
                if (key := (places[tensor.name], tensor)) not in constants:
                    raw = block[places[tensor.name].offset :][: tensor.size_bytes]
                    array = raw.view(tensor.dtype.numpy).reshape(tensor.shape)
                    constants[key] = _Value(relax.const(array, tensor.dtype), tensor)
                found[-1][tensor.name] = constants[key]
        return found

    def _call(
        self, layer: Layer, given: Sequence[Mapping[str, _Value]], results: list[Tensor]
    ) -> list[_Value]:
        """Call a layer. `given` has the arrays that each of its programs may read."""
        branches = self._programs[layer.task.spec]
        if isinstance(program := branches[0].program, TirProgram):
            signature, key = program.signature, (layer.task.spec, self._sizes.refusal)
            read = zip(signature.reads, signature.at(layer.sizes).inputs, strict=True)
            inputs = [
                self._bind(
                    relax.op.reshape(given[0][b.name].expression, self._sizes.shape(Tensor.of(b)))
                )
                for at, b in read
                if at not in signature.writes
            ]
            function = self._functions.get(key) or self._plain(program, len(inputs), layer.sizes)
        else:
            nests = [program for program, _ in branches if isinstance(program, Nest)]
            used = [
                {b.name: own[b.name] for b in arguments(nest.body) if b.name in own}
                for nest, own in zip(nests, given, strict=True)
            ]
            # One array may be two of a program's arguments.
            distinct = {(name, id(each)): each for own in used for name, each in own.items()}
            inputs = [each.expression for each in distinct.values()]
            tensors = [*(each.tensor for each in distinct.values()), *results]
            key = (layer.task.spec, self._sizes.refusal, *(t.shape for t in tensors))  # type: ignore[assignment]
            function = self._functions.get(key) or self._choosing(layer, used, distinct, results)
        if key not in self._functions:
            self._functions[key] = self._added(function, layer.task.label.partition(" ")[0])
        return self._called(self._functions[key], inputs, layer.sizes, results)

    def _plain(self, program: TirProgram, inputs: int, sizes: Point) -> Tir:
        """The function of a layer that runs as plain loops, and takes so many `inputs`."""
        func = tvm.ir.load_json(program.function_json)
        if not self._sizes.part.ranges:
            return func
        func = specialised(func, {each: variable(name) for name, each in sizes_taken(func).items()})
        arrays = arrays_taken(func := without_blocks(func))
        return self._sizes.function(arrays[:inputs], sizes, arrays[inputs:], func.body)

    def _choosing(
        self,
        layer: Layer,
        used: Sequence[Mapping[str, _Value]],
        distinct: Mapping[tuple[str, int], _Value],
        results: Sequence[Tensor],
    ) -> Tir:
        """The function that runs whichever of a layer's programs suits the call's sizes."""
        inputs = {key: parameter(replace(x.tensor, name=key[0])) for key, x in distinct.items()}
        names = (tensor.name for tensor in layer.task.problem.outputs)
        outputs = {n: parameter(replace(t, name=n)) for n, t in zip(names, results, strict=True)}
        body = None
        for (program, when), own in zip(self._programs[layer.task.spec], used, strict=True):
            assert isinstance(program, Nest)
            arrays = {name: inputs[name, id(each)] for name, each in own.items()} | outputs
            # Exactly one holds, so the innermost needs no test.
            body = where(
                () if body is None else when, tir.body_on(program.body, arrays, True), body
            )
        function = self._sizes.function([*inputs.values()], layer.sizes, [*outputs.values()], body)
        return function.with_attr(tir.SCHEDULED)

    def _added(self, function: Tir, name: str) -> Tir:
        private = _in_a_block(function).without_attr("global_symbol")
        return self.builder.add_func(private.with_attr("op_pattern", _OPAQUE), f"nltsp_{name}")

    def _called(
        self, callee: Tir, inputs: list[Tir], sizes: Point, results: list[Tensor]
    ) -> list[_Value]:
        kinds = [
            self._declared.get(t, relax.TensorType(self._sizes.shape(t), t.dtype)) for t in results
        ]
        given = [*inputs, *self._sizes.arguments(sizes)]
        called = self._bind(relax.call_tir(callee, given, kinds if kinds[1:] else kinds[0]))
        if len(kinds) == 1:
            return [_Value(called, results[0])]
        return [
            _Value(self._bind(relax.TupleGetItem(called, at)), t) for at, t in enumerate(results)
        ]


def _in_a_block(function: Tir) -> Tir:
    """Wrap a function's body in a block, because Relax's search for reshapes assumes one."""
    if isinstance(function.body, s_tir.SBlockRealize):
        return function
    return function.with_body(
        s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", function.body))
    )
