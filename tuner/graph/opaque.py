"""The functions of a graph that are no stages. They run as the plain loops that TVM gives them."""

from collections.abc import Mapping

import tvm
from tvm import tirx
from tvm_ffi import structural_map

from measure.arrays import Array, Tensor
from nltsp.algorithm import Stage
from nltsp.errors import InputError
from nltsp.program import TirProgram
from nltsp.tir_nodes import Tir, reads_data
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Graph, Opaque
from tuner.workloads.irregular import Survey
from tuner.workloads.workload import Irregular


def function_of(func: Tir, reason: str) -> Irregular:
    """An index that comes from data counts from the end if negative, and never leaves its array."""

    def bounded(buffer: Tir, indices: Tir) -> list[Tir]:
        return [
            tirx.max(tirx.min(tirx.Select(at < 0, at + extent, at + extent * 0), extent - 1), 0)
            if reads_data(at)
            else at
            for at, extent in zip(indices, buffer.shape, strict=True)
        ]

    def load(node: Tir) -> Tir:
        return tirx.BufferLoad(node.source, bounded(node.source, node.indices))

    def store(node: Tir) -> Tir:
        return tirx.BufferStore(node.buffer, node.value, bounded(node.buffer, node.indices))

    if Survey(func).unbounded():
        changes = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store)]
        func = func.with_body(structural_map(func.body, changes))
    survey = Survey(func := func.with_attr("global_symbol", "main"))
    if name := survey.unbounded():
        raise InputError(f"{name} is indexed by data, with no sure bounds.")
    return Irregular(func, survey.signature(), reason, frozenset())


def program_of(function: Irregular) -> TirProgram:
    return TirProgram(function.signature, tvm.ir.save_json(function.func))


def run(call: Opaque, arrays: Mapping[str, Array]) -> dict[str, Array]:
    signature = call.function.signature
    inputs, outputs = map(Tensor.of, call.inputs), [*map(Tensor.of, call.outputs)]
    given = {at: tensor.empty() for at, tensor in zip(signature.writes, outputs, strict=True)}
    for array in given.values():
        array.fill(0)
    for at, tensor in zip(signature.reads, inputs, strict=True):
        given[at] = arrays[tensor.name].reshape(tensor.shape)
    tensors = [tvm.runtime.tensor(given[at]) for at in sorted(given)]
    tvm.compile(call.function.func, "llvm")(*tensors)
    return {t.name: tensors[at].numpy() for at, t in zip(signature.writes, outputs, strict=True)}


def interpret(graph: Graph, *inputs: Array) -> list[Array]:
    """The graph's outputs, with nothing fused or scheduled."""
    arrays = {**graph.constants, **{b.name: x for b, x in zip(graph.inputs, inputs, strict=True)}}
    last = {name: at for at, node in enumerate(graph.nodes) for name in node.reads}
    for at, node in enumerate(graph.nodes):
        arrays |= (
            {node.name: evaluate(node, arrays)} if isinstance(node, Stage) else run(node, arrays)
        )
        for name in (name for name in node.reads if last[name] == at):
            del arrays[name]
    return [arrays[buffer.name] for buffer in graph.outputs]
