"""Write tuned parts as Relax: a `call_tir` for each layer, with its packed weights as constants.

A part that is arranged for memory is one call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax, s_tir, tirx

from nltsp.codegen.cpu import tir
from nltsp.codegen.tir_nodes import Tir
from nltsp.ir.program import TirProgram
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.plan import Call, Plan, arrays_of
from nltsp.runtime.planning import arguments
from tuner.graph.layers import Layer
from tuner.integrations.relax.plan import assertion, blocks_of, function_of
from tuner.session.network.assembly import kept_weights
from tuner.session.network.linked import Tuned
from tuner.session.network.part import Subgraph

_OPAQUE = 8  # As a function's `op_pattern`, it keeps later passes from fusing it.


class Emitter:
    """Writes tuned parts into a Relax module, which `builder` holds with the added functions.

    `given` are the parts as they were before tuning.
    """

    def __init__(self, module: Tir, given: Sequence[Subgraph], tuned: Tuned) -> None:
        self.builder, self._kernels = relax.BlockBuilder(module), tuned.assembly.kernels
        self._programs = {task.workload.spec: task.program for task in tuned.tasks}
        self._parts = dict(
            zip(given, zip(tuned.parts, tuned.assembly.networks, strict=True), strict=True)
        )
        self._functions: dict[object, Tir] = {}
        self._bindings: list[Tir] = []
        self._variable = relax.Var

    def bindings(
        self, part: Subgraph, inputs: Sequence[Tir], outputs: Sequence[Tir], in_dataflow: bool
    ) -> list[Tir]:
        """The Relax bindings that compute a part's `outputs` from its `inputs`, both variables."""
        self._bindings, self._variable = [], relax.DataflowVar if in_dataflow else relax.Var
        (part, network), values = self._parts[part], dict(zip(part.inputs, inputs, strict=True))
        plan, (weights,) = network.plan, network.kept.values()
        if part.arranged:
            values |= self._whole(part, plan, weights, inputs)
        for layer, call in () if part.arranged else zip(part.layers, plan.calls, strict=True):
            own = layer.task.problem.outputs
            results = [part.outputs.get(layer.buffers[tensor.name], tensor) for tensor in own]
            given = {n: values[b] for n, b in layer.buffers.items() if b in values}
            called = self._call(layer, given | self._weights(layer, call, weights), results)
            values |= {layer.buffers[t.name]: each for t, each in zip(own, called, strict=True)}
        if part.checks and not part.arranged:
            values |= self._checked(part, plan, values)
        flat = (values[name] for name in part.outputs)
        for variable in outputs:
            value = self.builder.normalize(self._shaped(variable.ty, flat))
            self._bindings.append(relax.VarBinding(variable, value))
        return self._bindings

    def _whole(
        self, part: Subgraph, plan: Plan, weights: Array, inputs: Sequence[Tir]
    ) -> dict[str, Tir]:
        """The outputs of a part that is arranged for memory, from one call."""
        callee = self._added(function_of(part, plan, self._programs, self.builder), "network")
        constant = relax.const(weights if weights.size else np.zeros(1, "uint8"), "uint8")
        _, arena = blocks_of(plan)
        called = self._called(callee, [*inputs, constant], [*plan.outputs, arena])
        return dict(zip(part.outputs, called, strict=False))

    def _checked(self, part: Subgraph, plan: Plan, values: dict[str, Tir]) -> dict[str, Tir]:
        """The smallest output, copied by a function that raises if a check has failed."""
        name, tensor = min(part.outputs.items(), key=lambda pair: pair[1].size_bytes)
        flags = [tirx.decl_buffer([], "int32", "flag", layout=None) for _ in part.checks]
        x, y = (tirx.decl_buffer(tensor.shape, tensor.dtype, each, layout=None) for each in "xy")
        body = [
            assertion(tirx.BufferLoad(flag, []), check)
            for flag, check in zip(flags, plan.checks, strict=True)
        ]
        size = tirx.IntImm("int64", tensor.size_bytes)
        body.append(tirx.Evaluate(tirx.call_extern("int64", "memcpy", y.data, x.data, size)))
        callee = self._added(tirx.PrimFunc([*flags, x, y], tirx.SeqStmt(body)), "check")
        given = [self._bind(relax.op.reshape(values[flag], ())) for flag in part.checks]
        return {name: self._called(callee, [*given, values[name]], [tensor])[0]}

    def _shaped(self, kind: Tir, flat: Iterator[Tir]) -> Tir:
        if isinstance(kind, relax.TupleType):
            return relax.Tuple([self._shaped(field, flat) for field in kind.fields])
        return next(flat)

    def _bind(self, value: Tir) -> Tir:
        value = self.builder.normalize(value)
        self._bindings.append(relax.VarBinding(self._variable("tuned", value.ty), value))
        return self._bindings[-1].var

    def _weights(self, layer: Layer, call: Call, block: Array) -> dict[str, Tir]:
        """The layer's packed weights as Relax constants, cut from the network's block."""
        kernel, found = self._kernels[self._programs[layer.task.spec]], {}
        places = dict(zip(arrays_of(kernel.calls), call.arguments, strict=True))
        for tensor in kept_weights(layer, kernel):
            raw = block[places[tensor.name].offset :][: tensor.size_bytes]
            array = raw.view(tensor.dtype.numpy).reshape(tensor.shape)
            found[tensor.name] = relax.const(array, tensor.dtype)
        return found

    def _call(self, layer: Layer, given: dict[str, Tir], results: list[Tensor]) -> list[Tir]:
        program = self._programs[layer.task.spec]
        if isinstance(program, TirProgram):
            signature, key = program.signature, (layer.task.spec,)
            own = zip(signature.reads, signature.inputs, strict=True)
            inputs = [
                self._bind(relax.op.reshape(given[buffer.name], Tensor.of(buffer).shape))
                for at, buffer in own
                if at not in signature.writes
            ]
            function = self._functions.get(key) or tvm.ir.load_json(program.function_json)
        else:
            used = tuple(buffer for buffer in arguments(program.body) if buffer.name in given)
            inputs = [given[buffer.name] for buffer in used]
            shapes = [tuple(map(int, each.ty.shape.values)) for each in inputs]
            key = (layer.task.spec, *shapes, *(tensor.shape for tensor in results))  # type: ignore[assignment]
            body = replace(program, inputs=used, setup=())
            function = self._functions.get(key) or tir.module(body, key[1:], expands=True)["main"]
        if key not in self._functions:
            self._functions[key] = self._added(function, layer.task.label.partition(" ")[0])
        return self._called(self._functions[key], inputs, results)

    def _added(self, function: Tir, name: str) -> Tir:
        private = _in_a_block(function).without_attr("global_symbol")
        return self.builder.add_func(private.with_attr("op_pattern", _OPAQUE), f"nltsp_{name}")

    def _called(self, callee: Tir, inputs: list[Tir], results: list[Tensor]) -> list[Tir]:
        kinds = [relax.TensorType(tensor.shape, tensor.dtype) for tensor in results]
        called = self._bind(relax.call_tir(callee, inputs, kinds if kinds[1:] else kinds[0]))
        if len(kinds) == 1:
            return [called]
        return [self._bind(relax.TupleGetItem(called, at)) for at in range(len(kinds))]


def _in_a_block(function: Tir) -> Tir:
    """Wrap a function's body in a block, because Relax's search for reshapes assumes one."""
    if isinstance(function.body, s_tir.SBlockRealize):
        return function
    return function.with_body(
        s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", function.body))
    )
