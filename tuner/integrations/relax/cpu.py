"""Write tuned parts for the CPU: a `call_tir` for each layer, with its packed weights as constants.

A part that is arranged for memory is one call.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import tvm
from tvm import relax, tirx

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
from tuner.integrations.relax.calls import Emitter, RelaxValue
from tuner.integrations.relax.plan import PlanFunction, assertion, calls_on_the_cpu
from tuner.integrations.relax.sizes import parameter, where
from tuner.session.network.linked import Tuned
from tuner.session.network.linking import kept_weights
from tuner.session.network.part import Subgraph


class CpuEmitter(Emitter):
    """Writes the parts that were `given` to a tuning, with the programs that it chose."""

    def __init__(self, module: Tir, given: Sequence[Subgraph], tuned: Tuned) -> None:
        super().__init__(module)
        self._kernels, self._programs = tuned.assembly.kernels, tuned.programs
        self._parts = dict(zip(given, tuned.parts, strict=True))
        self._networks = dict(zip(tuned.parts, tuned.assembly.networks, strict=True))
        self._functions: dict[object, Tir] = {}

    def as_tuned(self, part: Subgraph) -> Subgraph:
        return self._parts[part]

    def computed(self, part: Subgraph, inputs: Sequence[RelaxValue]) -> dict[str, RelaxValue]:
        plan, (weights,) = self._networks[part].plan, self._networks[part].kept.values()
        if part.arranged:
            function = PlanFunction(plan, len(inputs))
            function.body += calls_on_the_cpu(function, part, self._programs, self.builder)
            return self.whole(part, function, weights, inputs)
        values, calls = dict(zip(part.inputs, inputs, strict=False)), iter(plan.calls)
        for layer in part.layers:
            own = [tensor.at(layer.sizes) for tensor in layer.task.problem.outputs]
            results = [part.outputs.get(layer.buffers[tensor.name], tensor) for tensor in own]
            given = {n: values[b] for n, b in layer.buffers.items() if b in values}
            packed = self._weights(layer, calls, weights)
            called = self._call(layer, [given | each for each in packed], results)
            values |= {layer.buffers[t.name]: each for t, each in zip(own, called, strict=True)}
        return values | (self._checked(part, plan, values) if part.checks else {})

    def _checked(
        self, part: Subgraph, plan: Plan, values: dict[str, RelaxValue]
    ) -> dict[str, RelaxValue]:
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

    def _weights(
        self, layer: Layer, calls: Iterator[Call], block: Array
    ) -> list[dict[str, RelaxValue]]:
        """The packed weights of each of a layer's programs, whose `calls` come next.

        They are cut from the network's block, so programs that pack alike get the same constants.
        """
        constants, found = dict[object, RelaxValue](), list[dict[str, RelaxValue]]()
        for program, _ in self._programs[layer.task.spec]:
            kernel = self._kernels[program]
            places = dict(zip(arrays_of(kernel.calls), next(calls).arguments, strict=True))
            found.append({})
            for tensor in kept_weights(layer, kernel):
                if (key := (places[tensor.name], tensor)) not in constants:
                    raw = block[places[tensor.name].offset :][: tensor.size_bytes]
                    array = raw.view(tensor.dtype.numpy).reshape(tensor.shape)
                    constants[key] = RelaxValue(relax.const(array, tensor.dtype), tensor)
                found[-1][tensor.name] = constants[key]
        return found

    def _call(
        self, layer: Layer, given: Sequence[Mapping[str, RelaxValue]], results: list[Tensor]
    ) -> list[RelaxValue]:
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
        used: Sequence[Mapping[str, RelaxValue]],
        distinct: Mapping[tuple[str, int], RelaxValue],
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
