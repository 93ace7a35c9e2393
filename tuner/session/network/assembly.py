"""Assemble a network from its tasks' programs: link them, plan the memory, and pack the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from measure.cpu.workers import Builders
from nltsp.ir.nest import Nest
from nltsp.ir.program import Program
from nltsp.ir.sizes import Point, indicator, value_at
from nltsp.ir.target import Target
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.call import BoundPlan, Callee
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.library import Library, open_library
from nltsp.runtime.plan import Cache, Check, Place, Plan, arrays_of, block
from tuner.graph.layers import Layer
from tuner.graph.memory.arena import whole_lines
from tuner.graph.spilling import forget_pages
from tuner.session.memory.layout import ArenaLayout
from tuner.session.memory.rooms import scratch_bytes
from tuner.session.memory.stacking import StackedLayout
from tuner.session.network.part import Subgraph


class Branch(NamedTuple):
    """A task's program, which runs at the sizes where none of `when` is negative."""

    program: Program
    when: tuple[int, ...] = ()


# The branches of each task, by its SPEC.
Programs = Mapping[str, Sequence[Branch]]
# The plan of each program as an operator, which is one call.
Kernels = Mapping[Program, Plan]
Layout = ArenaLayout | StackedLayout


@dataclass(frozen=True)
class Assembly:
    """A linked library, with a network and an arena's layout for each part.

    At any one size, a network has one call for each of its part's layers.
    """

    library: bytes
    networks: Sequence[BoundPlan]
    kernels: Kernels
    layouts: Sequence[Layout]

    @property
    def weights_bytes(self) -> int:
        return sum(tensor.size_bytes for each in self.networks for tensor in each.plan.weights)

    def peak_bytes(self, threads: int) -> int:
        return max(network.plan.peak_bytes(threads) for network in self.networks)

    def at(self, points: Sequence[Point]) -> "Assembly":
        """Each network for one size alone."""
        networks = [
            Callee(Library(n.library.handle, n.plan.at(point))).with_weights(*n.kept.values())
            if point
            else n
            for n, point in zip(self.networks, points, strict=True)
        ]
        layouts = [layout.at(point) for layout, point in zip(self.layouts, points, strict=True)]
        return Assembly(self.library, networks, self.kernels, layouts)


def assemble(
    parts: Sequence[Subgraph],
    programs: Programs,
    builders: Builders,
    target: Target,
    promised: Sequence[ArenaLayout] = (),
) -> Assembly:
    """Link the programs, and make each part a network. They must fit any `promised` layouts."""
    distinct = [*dict.fromkeys(b.program for branches in programs.values() for b in branches)]
    library, plans = builders.library(distinct)
    handle, kernels = open_library(library, target), dict(zip(distinct, plans, strict=True))
    networks, layouts = list[BoundPlan](), list[Layout]()
    for part, before in zip_longest(parts, promised):
        linker = _PartLinker(part, programs, kernels)
        packed = ArenaLayout(part, [*map(linker.scratch_bytes, part.layers)], before)
        layouts.append(StackedLayout.of(part, packed) if part.ranges else packed)
        networks.append(linker.network(layouts[-1], handle))
    return Assembly(library, networks, kernels, layouts)


class _PartLinker:
    def __init__(self, part: Subgraph, programs: Programs, kernels: Kernels) -> None:
        self._part, self._programs, self._kernels = part, programs, kernels
        self._sized = dict[object, list[tuple[Program, Plan]]]()

    def _plans(self, layer: Layer) -> list[tuple[Program, Plan]]:
        """Each of the layer's programs, with its plan in terms of the network's sizes."""
        if (key := layer.kind) not in self._sized:
            self._sized[key] = []
            for program, when in self._programs[layer.task.spec]:
                plan = self._kernels[program].at(layer.sizes)
                call = replace(plan.calls[0], when=tuple(value_at(m, layer.sizes) for m in when))
                self._sized[key].append((program, replace(plan, calls=(call,))))
        return self._sized[key]

    def scratch_bytes(self, layer: Layer) -> int:
        plans = [plan for _, plan in self._plans(layer)]
        if len(sizes := {*map(scratch_bytes, plans)}) == 1:
            return sizes.pop()
        return sum(scratch_bytes(plan) * prod(map(indicator, plan.calls[0].when)) for plan in plans)

    def network(self, layout: Layout, handle: Handle) -> BoundPlan:
        part, (packed, offsets) = self._part, self._packed(handle)
        inputs, outputs = tuple(part.inputs.values()), tuple(part.outputs.values())
        weights, calls, stacks = block("weights", packed.size, inputs + outputs), [], {0}
        for at, layer in enumerate(part.layers):
            for program, kernel in self._plans(layer):
                starts, used = offsets[id(layer.weights), program], 0
                places = {name: Place(weights.name, start) for name, start in starts.items()}
                for own, name in layer.buffers.items():
                    places[own] = layout.place(name, layer.offsets.get(own, 0))
                for tensor in kernel.scratch:
                    places[tensor.name] = layout.place(at, used)
                    used += whole_lines(tensor.size_bytes)
                calls.append(replace(kernel.calls[0].at(places), label=layer.label))
                stacks.add(kernel.stack_bytes)
        plan = Plan(
            inputs,
            outputs,
            tuple(calls),
            weights=(weights,),
            scratch=(layout.arena,),
            checks=tuple(Check(layout.place(name), fault) for name, fault in part.checks.items()),
            stack_bytes=max(map(part.ranges.largest, stacks)),
            ranges=part.ranges,
            caches=tuple(
                Cache(part.inputs[c.past].name, part.outputs[c.present].name, c.axis)
                for c in part.caches
            ),
        )
        return Callee(Library(handle, plan)).with_weights(packed)

    def _packed(self, handle: Handle) -> tuple[Array, dict[tuple[int, Program], dict[str, int]]]:
        """All the weights in one array, and their offsets.

        Those are keyed by the `id` of a layer's `weights`, and by the program that reads them.
        Programs that pack alike read one copy.
        """
        layers = {id(layer.weights): layer for layer in self._part.layers}
        uses = [(key, *pair) for key, layer in layers.items() for pair in self._plans(layer)]
        starts, offsets, fresh, used = dict[object, int](), {}, [], 0
        for key, program, kernel in uses:
            packing, own = program.setup if isinstance(program, Nest) else (), {}
            for tensor in kept_weights(layers[key], kernel):
                copy = key, tensor, packing if tensor in kernel.weights else ()
                if copy not in starts:
                    starts[copy], used = used, used + whole_lines(tensor.size_bytes)
                    fresh.append((key, program, kernel))
                own[tensor.name] = starts[copy]
            offsets[key, program] = own
        weights = block("weights", used, ()).empty()
        weights.fill(0)
        for key, program, kernel in dict.fromkeys(fresh):
            arrays = dict(layers[key].weights)
            for tensor in kept_weights(layers[key], kernel):
                view = weights[offsets[key, program][tensor.name] :][: tensor.size_bytes]
                if tensor.name in arrays:
                    view[:] = _bytes(arrays[tensor.name])
                arrays[tensor.name] = view
            between = {t.name: t.empty() for t in kernel.weights if t.name not in arrays}
            Library(handle, kernel).pack(arrays | between)
            forget_pages(layers[key].weights.values())
        return weights, offsets


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view("uint8")


def kept_weights(layer: Layer, kernel: Plan) -> list[Tensor]:
    """The weights that a layer reads on each call, whether packed or in their original layout."""
    plain = [tensor for tensor in layer.task.problem.inputs if tensor.name in layer.weights]
    used = arrays_of(kernel.calls)
    return [tensor for tensor in (*kernel.weights, *plain) if tensor.name in used]
