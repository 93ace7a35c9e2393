"""Join the plans of a part's tasks into one, over one arena and one block of weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from nltsp.ir.sizes import indicator, value_at
from nltsp.runtime.arrays import Array, Tensor, as_bytes
from nltsp.runtime.plan import Cache, Check, Place, Plan, arrays_of, block
from tuner.graph.layers import Layer
from tuner.graph.memory.arena import whole_lines
from tuner.graph.spilling import forget_pages
from tuner.session.memory.layout import ArenaLayout
from tuner.session.memory.rooms import scratch_bytes
from tuner.session.memory.stacking import StackedLayout
from tuner.session.network.part import Subgraph

Layout = ArenaLayout | StackedLayout


@dataclass(frozen=True, eq=False)
class Routine:
    """The `plan` that computes a task at the sizes where none of `when` is negative.

    `pack` fills the plan's weights from its constant inputs. It is given all of those by name, some
    as bytes. Routines with equal `packing` read one copy.
    """

    plan: Plan
    when: tuple[int, ...]
    packing: object
    pack: Callable[[Mapping[str, Array]], None]


# The routines of each task, by its SPEC. Exactly one holds at any size.
Routines = Mapping[str, Sequence[Routine]]


def link(
    part: Subgraph, routines: Routines, promised: ArenaLayout | None = None
) -> tuple[Plan, Array, Layout]:
    """The part's plan, its packed weights, and its layout, which fits any `promised` one."""
    linker = _PartLinker(part, routines)
    packed = ArenaLayout(part, [*map(linker.scratch_bytes, part.layers)], promised)
    layout = StackedLayout.of(part, packed) if part.ranges else packed
    weights, offsets = linker.packed()
    return linker.plan(layout, weights.size, offsets), weights, layout


# The offset of each weight, by the `id` of a layer's `weights` and the routine that reads them.
_Offsets = dict[tuple[int, Routine], dict[str, int]]


class _PartLinker:
    def __init__(self, part: Subgraph, routines: Routines) -> None:
        self._part, self._routines = part, routines
        self._sized = dict[object, list[tuple[Routine, Plan]]]()

    def _plans(self, layer: Layer) -> list[tuple[Routine, Plan]]:
        """Each of the layer's routines, with its plan in terms of the network's sizes."""
        if (key := layer.kind) not in self._sized:
            self._sized[key] = []
            for routine in self._routines[layer.task.spec]:
                plan = routine.plan.at(layer.sizes)
                when = tuple(value_at(margin, layer.sizes) for margin in routine.when)
                calls = tuple(replace(call, when=when) for call in plan.calls)
                self._sized[key].append((routine, replace(plan, calls=calls)))
        return self._sized[key]

    def scratch_bytes(self, layer: Layer) -> int:
        plans = [plan for _, plan in self._plans(layer)]
        if len(sizes := {*map(scratch_bytes, plans)}) == 1:
            return sizes.pop()
        return sum(scratch_bytes(plan) * prod(map(indicator, plan.calls[0].when)) for plan in plans)

    def plan(self, layout: Layout, weights_bytes: int, offsets: _Offsets) -> Plan:
        part, calls, stacks = self._part, [], {0}
        inputs, outputs = tuple(part.inputs.values()), tuple(part.outputs.values())
        weights = block("weights", weights_bytes, inputs + outputs)
        for at, layer in enumerate(part.layers):
            for routine, kernel in self._plans(layer):
                starts, used = offsets[id(layer.weights), routine], 0
                places = {name: Place(weights.name, start) for name, start in starts.items()}
                for own, name in layer.buffers.items():
                    places[own] = layout.place(name, layer.offsets.get(own, 0))
                for tensor in kernel.scratch:
                    places[tensor.name] = layout.place(at, used)
                    used += whole_lines(tensor.size_bytes)
                calls += [replace(c.at(places), label=layer.label, layer=at) for c in kernel.calls]
                stacks.add(kernel.stack_bytes)
        return Plan(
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

    def packed(self) -> tuple[Array, _Offsets]:
        """All the weights in one array, and their offsets."""
        layers = {id(layer.weights): layer for layer in self._part.layers}
        uses = [(key, *pair) for key, layer in layers.items() for pair in self._plans(layer)]
        starts, offsets, fresh, used = dict[object, int](), _Offsets(), {}, 0
        for key, routine, kernel in uses:
            own = {}
            for tensor in kept_weights(layers[key], kernel):
                copy = key, tensor, routine.packing if tensor in kernel.weights else ()
                if copy not in starts:
                    starts[copy], used = used, used + whole_lines(tensor.size_bytes)
                    fresh[key, routine] = kernel
                own[tensor.name] = starts[copy]
            offsets[key, routine] = own
        weights = block("weights", used, ()).zeros()
        for (key, routine), kernel in fresh.items():
            arrays = dict(layers[key].weights)
            for tensor in kept_weights(layers[key], kernel):
                view = weights[offsets[key, routine][tensor.name] :][: tensor.size_bytes]
                if tensor.name in arrays:
                    view[:] = as_bytes(arrays[tensor.name])
                arrays[tensor.name] = view
            routine.pack(
                arrays | {t.name: t.empty() for t in kernel.weights if t.name not in arrays}
            )
            forget_pages(layers[key].weights.values())
        return weights, offsets


def kept_weights(layer: Layer, kernel: Plan) -> list[Tensor]:
    """The weights that a layer reads on each call, whether packed or in their original layout."""
    plain = [tensor for tensor in layer.task.problem.inputs if tensor.name in layer.weights]
    used = arrays_of(kernel.calls)
    return [tensor for tensor in (*kernel.weights, *plain) if tensor.name in used]
