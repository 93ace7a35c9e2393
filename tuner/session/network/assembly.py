"""From a program for each task to a network that runs: link, plan the memory, pack the weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

from measure.cpu.workers import Builders
from nltsp.ir.dtype import DType
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.interface import Interface
from nltsp.runtime.cpu.library import open_library
from nltsp.runtime.cpu.steps import WEIGHTS, Place, Plan, Step, Steps, link, pack
from tuner.graph.layers import Layer
from tuner.graph.memory.arena import whole_lines
from tuner.session.memory.layout import ArenaLayout
from tuner.session.memory.rooms import scratch_bytes
from tuner.session.network.part import Subgraph

# By a task's SPEC: its kernel's number in the library, and how that is called.
Kernels = Mapping[str, tuple[int, Interface]]


@dataclass(frozen=True)
class Assembly:
    """There are `steps` for each part, and one for each of its layers. Each has its layout.

    `load` makes another plan of the same kernels ready to run.
    """

    library: bytes
    steps: Sequence[Steps]
    kernels: Kernels
    layouts: Sequence[ArenaLayout]
    load: Callable[[Plan, Array], Steps]

    def peak_bytes(self, threads: int) -> int:
        return max(steps.plan.peak_bytes(threads) for steps in self.steps)


def assemble(
    parts: Sequence[Subgraph],
    programs: Mapping[str, Program],
    builders: Builders,
    target: Target,
    promised: Sequence[ArenaLayout] = (),
) -> Assembly:
    """`programs` are by their tasks' SPECs. They fit any layouts that are `promised`."""
    compiled, path = builders.compiled([*programs.values()]), builders.folder / "network.so"
    link(compiled, builders.runtime, path)
    handle = open_library(library := path.read_bytes(), target)
    kernels = {spec: (at, compiled[at].interface) for at, spec in enumerate(programs)}
    layouts = [
        ArenaLayout(part, [scratch_bytes(kernels[k.task.spec][1]) for k in part.layers], before)
        for part, before in zip_longest(parts, promised)
    ]
    steps = [_steps(*pair, kernels, handle) for pair in zip(parts, layouts, strict=True)]
    return Assembly(library, steps, kernels, layouts, partial(Steps, handle))


def _steps(part: Subgraph, layout: ArenaLayout, kernels: Kernels, handle: Handle) -> Steps:
    weights, packed = _weights(part, kernels, handle)
    steps = []
    for at, layer in enumerate(part.layers):
        (number, interface), used = kernels[layer.task.spec], 0
        places = dict(packed[id(layer.weights)])
        for own, name in layer.buffers.items():
            places[own] = layout.place(name, layer.offsets.get(own, 0))
        for tensor in interface.scratch:
            places[tensor.name], used = (
                layout.place(at, used),
                used + whole_lines(tensor.size_bytes),
            )
        steps.append(Step(layer.label, number, tuple(places[name] for name in interface.run)))
    checks = {message: layout.place(name).offset for name, message in part.checks.items()}
    tensors = tuple(part.inputs.values()), tuple(part.outputs.values())
    stack_bytes = max(kernels[layer.task.spec][1].stack_bytes for layer in part.layers)
    plan = Plan(*tensors, tuple(steps), layout.arena_bytes, checks, stack_bytes)
    return Steps(handle, plan, weights)


def _weights(
    part: Subgraph, kernels: Kernels, handle: Handle
) -> tuple[Array, dict[int, dict[str, Place]]]:
    """All in one array, and their places by the identity of a layer's `weights`."""
    layers = {id(layer.weights): layer for layer in part.layers}
    kept = {key: _kept(layer, kernels[layer.task.spec][1]) for key, layer in layers.items()}
    size_bytes = sum(whole_lines(tensor.size_bytes) for each in kept.values() for tensor in each)
    weights, used = Tensor("weights", DType.UINT8, (size_bytes,)).empty(), 0
    weights.fill(0)
    places = {key: dict[str, Place]() for key in layers}
    for key, layer in layers.items():
        (number, interface), arrays = kernels[layer.task.spec], dict(layer.weights)
        for tensor in kept[key]:
            places[key][tensor.name], view = (
                Place(WEIGHTS, used),
                weights[used:][: tensor.size_bytes],
            )
            if tensor.name in arrays:
                view[:] = _bytes(arrays[tensor.name])
            arrays[tensor.name], used = view, used + whole_lines(tensor.size_bytes)
        if interface.setup:
            between = {t.name: t.empty() for t in interface.packed if t.name not in arrays}
            pack(handle, number, [(arrays | between)[name] for name in interface.setup])
    return weights, places


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view("uint8")


def _kept(layer: Layer, interface: Interface) -> list[Tensor]:
    """The weights that each call reads: packed, or as they are."""
    plain = [tensor for tensor in layer.task.problem.inputs if tensor.name in layer.weights]
    return [tensor for tensor in (*interface.packed, *plain) if tensor.name in interface.run]
