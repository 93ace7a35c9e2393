"""From a program for each task to a network that runs: link, plan the memory, pack the weights."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from measure.arrays import Array, Tensor
from measure.cpu.interface import Interface
from measure.cpu.library import open_library
from measure.cpu.steps import ARENA, FIRST_INPUT, WEIGHTS, Place, Plan, Step, Steps, link, pack
from measure.cpu.workers import CpuWorkers
from nltsp.program import Program
from nltsp.target import Target
from tuner.graph.layers import Layer
from tuner.network.arena import Lifetime, offsets, whole_lines
from tuner.network.part import Part

# By a task's SPEC: its kernel's number in the library, and how that is called.
Kernels = Mapping[str, tuple[int, Interface]]


@dataclass(frozen=True)
class Assembly:
    """There are `steps` for each part, and one for each of its layers."""

    library: bytes
    steps: Sequence[Steps]
    kernels: Kernels


def assemble(
    parts: Sequence[Part], programs: Mapping[str, Program], workers: CpuWorkers, target: Target
) -> Assembly:
    """`programs` are by their tasks' SPECs."""
    compiled, path = workers.compiled([*programs.values()]), workers.folder / "network.so"
    link(compiled, workers.runtime, path)
    handle = open_library(library := path.read_bytes(), target)
    kernels = {spec: (at, compiled[at].interface) for at, spec in enumerate(programs)}
    return Assembly(library, [_steps(part, kernels, handle) for part in parts], kernels)


def _steps(part: Part, kernels: Kernels, handle: ctypes.CDLL) -> Steps:
    given = {
        name: Place(at, 0) for at, name in enumerate([*part.inputs, *part.outputs], FIRST_INPUT)
    }
    in_arena, arena_bytes = offsets(_lifetimes(part, kernels))
    kept = [_kept(layer, kernels[layer.task.spec][1]) for layer in part.layers]
    size_bytes = sum(whole_lines(tensor.size_bytes) for each in kept for tensor in each)
    weights, used, steps = Tensor("weights", "uint8", (size_bytes,)).empty(), 0, []
    weights.fill(0)
    for at, layer in enumerate(part.layers):
        number, interface = kernels[layer.task.spec]
        places = {t.name: Place(ARENA, in_arena[at, t.name]) for t in interface.scratch}
        for own, name in layer.buffers.items():
            places[own] = given.get(name) or Place(ARENA, in_arena[name])
        arrays = dict(layer.weights)
        for tensor in kept[at]:
            places[tensor.name], view = Place(WEIGHTS, used), weights[used:][: tensor.size_bytes]
            if tensor.name in arrays:
                view[:] = _bytes(arrays[tensor.name])
            arrays[tensor.name], used = view, used + whole_lines(tensor.size_bytes)
        if interface.setup:
            between = {t.name: t.empty() for t in interface.packed if t.name not in arrays}
            pack(handle, number, [(arrays | between)[name] for name in interface.setup])
        steps.append(Step(layer.label, number, tuple(places[name] for name in interface.run)))
    checks = {message: in_arena[name] for name, message in part.checks.items()}
    tensors = tuple(part.inputs.values()), tuple(part.outputs.values())
    return Steps(handle, Plan(*tensors, tuple(steps), arena_bytes, checks), weights)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view("uint8")


def _kept(layer: Layer, interface: Interface) -> list[Tensor]:
    """The weights that each call reads: packed, or as they are."""
    plain = [tensor for tensor in layer.task.problem.inputs if tensor.name in layer.weights]
    return [tensor for tensor in (*interface.packed, *plain) if tensor.name in interface.run]


def _lifetimes(part: Part, kernels: Kernels) -> dict[str | tuple[int, str], Lifetime]:
    """A buffer goes by its name, and scratch by its layer's position and its name."""
    found: dict[str | tuple[int, str], Lifetime] = {}
    for at, layer in enumerate(part.layers):
        for name in found.keys() & layer.buffers.values():
            found[name] = found[name]._replace(last=at)
        for tensor in layer.task.problem.outputs:
            if (name := layer.buffers[tensor.name]) not in part.outputs:
                last = len(part.layers) if name in part.checks else at
                found[name] = Lifetime(at, last, tensor.size_bytes)
        for tensor in kernels[layer.task.spec][1].scratch:
            found[at, tensor.name] = Lifetime(at, at, tensor.size_bytes)
    return found
