"""Assemble a network from its tasks' programs: link them, plan the memory, and pack the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from measure.cpu.workers import Builders
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.call import BoundPlan, Callee
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.library import Library, open_library
from nltsp.runtime.plan import Check, Place, Plan, arrays_of, block
from tuner.graph.layers import Layer
from tuner.graph.memory.arena import whole_lines
from tuner.session.memory.layout import ArenaLayout
from tuner.session.memory.rooms import scratch_bytes
from tuner.session.network.part import Subgraph

# The plan of each task's operator, which is one call, by the task's SPEC.
Kernels = Mapping[str, Plan]


@dataclass(frozen=True)
class Assembly:
    """A linked library, with a network and an arena's layout for each part.

    A network has one call for each of its part's layers.
    """

    library: bytes
    networks: Sequence[BoundPlan]
    kernels: Kernels
    layouts: Sequence[ArenaLayout]

    @property
    def weights_bytes(self) -> int:
        return sum(tensor.size_bytes for each in self.networks for tensor in each.plan.weights)

    def peak_bytes(self, threads: int) -> int:
        return max(network.plan.peak_bytes(threads) for network in self.networks)


def assemble(
    parts: Sequence[Subgraph],
    programs: Mapping[str, Program],
    builders: Builders,
    target: Target,
    promised: Sequence[ArenaLayout] = (),
) -> Assembly:
    """Link the `programs`, which are keyed by their tasks' SPECs, and make each part a network.

    The programs must fit any layouts that are `promised`.
    """
    library, plans = builders.library([*programs.values()])
    handle, kernels = open_library(library, target), dict(zip(programs, plans, strict=True))
    layouts = [
        ArenaLayout(part, [scratch_bytes(kernels[k.task.spec]) for k in part.layers], before)
        for part, before in zip_longest(parts, promised)
    ]
    networks = [_network(*pair, kernels, handle) for pair in zip(parts, layouts, strict=True)]
    return Assembly(library, networks, kernels, layouts)


def _network(part: Subgraph, layout: ArenaLayout, kernels: Kernels, handle: Handle) -> BoundPlan:
    inputs, outputs = tuple(part.inputs.values()), tuple(part.outputs.values())
    packed, offsets = _packed(part, kernels, handle)
    weights, calls = block("weights", packed.size, inputs + outputs), []
    for at, layer in enumerate(part.layers):
        kernel, used = kernels[layer.task.spec], 0
        places = {n: Place(weights.name, start) for n, start in offsets[id(layer.weights)].items()}
        for own, name in layer.buffers.items():
            places[own] = layout.place(name, layer.offsets.get(own, 0))
        for tensor in kernel.scratch:
            places[tensor.name] = layout.place(at, used)
            used += whole_lines(tensor.size_bytes)
        (call,) = kernel.calls
        calls.append(replace(call.at(places), label=layer.label))
    plan = Plan(
        inputs,
        outputs,
        tuple(calls),
        weights=(weights,),
        scratch=(layout.arena,),
        checks=tuple(Check(layout.place(name), fault) for name, fault in part.checks.items()),
        stack_bytes=max(kernels[layer.task.spec].stack_bytes for layer in part.layers),
    )
    return Callee(Library(handle, plan)).with_weights(packed)


def _packed(
    part: Subgraph, kernels: Kernels, handle: Handle
) -> tuple[Array, dict[int, dict[str, int]]]:
    """All the weights in one array, and their offsets, keyed by the `id` of a layer's `weights`."""
    layers = {id(layer.weights): layer for layer in part.layers}
    kept = {key: kept_weights(layer, kernels[layer.task.spec]) for key, layer in layers.items()}
    size_bytes = sum(whole_lines(tensor.size_bytes) for each in kept.values() for tensor in each)
    weights, used = block("weights", size_bytes, ()).empty(), 0
    weights.fill(0)
    offsets = {key: dict[str, int]() for key in layers}
    for key, layer in layers.items():
        kernel, arrays = kernels[layer.task.spec], dict(layer.weights)
        for tensor in kept[key]:
            offsets[key][tensor.name], view = used, weights[used:][: tensor.size_bytes]
            if tensor.name in arrays:
                view[:] = _bytes(arrays[tensor.name])
            arrays[tensor.name], used = view, used + whole_lines(tensor.size_bytes)
        between = {t.name: t.empty() for t in kernel.weights if t.name not in arrays}
        Library(handle, kernel).pack(arrays | between)
    return weights, offsets


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view("uint8")


def kept_weights(layer: Layer, kernel: Plan) -> list[Tensor]:
    """The weights that a layer reads on each call, whether packed or in their original layout."""
    plain = [tensor for tensor in layer.task.problem.inputs if tensor.name in layer.weights]
    used = arrays_of(kernel.calls)
    return [tensor for tensor in (*kernel.weights, *plain) if tensor.name in used]
