"""How much memory each task's kernel may use, for the whole network to keep to a limit.

Scratch goes into what the activations leave free at its step. A thread's stack is apart from the
arena and is never given back, so the largest of any kernel counts for all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nltsp.codegen.cpu import tir_program
from nltsp.ir.index import Index
from nltsp.ir.nest import regions
from nltsp.ir.target import Target
from nltsp.runtime.plan import Plan
from nltsp.runtime.planning import private_bytes, scratch_of
from nltsp.schedule.sketch import Candidate, Limit, NestSketch, Sketch
from tuner.backends.cpu.rules import STACK_BYTES
from tuner.backends.space import Space
from tuner.graph import opaque
from tuner.graph.layers import is_move
from tuner.graph.memory.arena import whole_lines
from tuner.session.memory.layout import ArenaLayout
from tuner.session.network.part import Subgraph, workloads_of
from tuner.workloads.workload import Irregular, Workload

_LINE = whole_lines(1)


@dataclass(frozen=True)
class MemoryLimit:
    """The memory that a kernel may use, or needs. `stack_bytes` is for each thread."""

    scratch_bytes: int
    stack_bytes: int

    @staticmethod
    def of(candidate: Candidate) -> MemoryLimit:
        """The memory that a candidate needs."""
        scratch, *stacks = (
            int(each.substitute(candidate.decisions)) for each in _uses(candidate.sketch)
        )
        return MemoryLimit(scratch, max(stacks))

    def holds(self, other: MemoryLimit) -> bool:
        return other.scratch_bytes <= self.scratch_bytes and other.stack_bytes <= self.stack_bytes

    def confined(self, space: Space) -> Space:
        """The space without the programs that do not fit, and with defaults that do."""
        sketches = list[Sketch]()
        for sketch in space.sketches:
            assert isinstance(sketch, NestSketch)
            scratch, *stacks = _uses(sketch)
            limits = [Limit("stack", stack, self.stack_bytes) for stack in stacks]
            sketch = sketch.limited(Limit("scratch", scratch, self.scratch_bytes), *limits)
            sketches += [each for each in _leaner(sketch) if not each.default.excess()][:1]
        return replace(space, sketches=tuple(sketches))


def _uses(sketch: Sketch) -> list[Index]:
    """The bytes of a sketch's scratch, and then of the stack of each top-level stage."""
    assert isinstance(sketch, NestSketch)
    lines = sum((buffer.size_bytes.ceil_div(_LINE) for buffer in scratch_of(sketch.whole)), Index())
    return [lines * _LINE, *map(private_bytes, regions(sketch.whole.body))]


def scratch_bytes(plan: Plan) -> int:
    return sum(whole_lines(tensor.size_bytes) for tensor in plan.scratch)


def _leaner(sketch: Sketch) -> list[Sketch]:
    """The sketch as it is, with every hole's default halved, and with each at its least."""

    def scaled(share: float) -> Sketch:
        holes = (
            replace(
                h, default=max([h.choices[0], *(c for c in h.choices if c <= h.default * share)])
            )
            for h in sketch.holes
        )
        return replace(sketch, holes=tuple(holes))

    return [sketch, scaled(0.5), scaled(0)]


class MemoryLimits:
    """The limits on the memory of a network's kernels, for any limit on the whole.

    `least_bytes` is the peak with the leanest kernels, for which the `layouts` are made.
    """

    def __init__(self, parts: Sequence[Subgraph], target: Target) -> None:
        self._parts, self._target = parts, target
        needs = {workload.spec: _needs(workload, target) for workload, _ in workloads_of(parts)}
        # A register tile is a private buffer too, though it seldom reaches the stack.
        tile = target.registers * target.vector_bytes
        least = max(tile, *(min(room.stack_bytes for room in some) for some in needs.values()))
        stacks = {max(room.stack_bytes, least) for some in needs.values() for room in some}
        bare = [ArenaLayout(part, [0] * len(part.layers)).live_bytes for part in parts]

        def scratch(part: Subgraph, stack_bytes: int) -> list[int]:
            return [
                min(r.scratch_bytes for r in needs[layer.task.spec] if r.stack_bytes <= stack_bytes)
                for layer in part.layers
            ]

        def roughly(stack_bytes: int) -> int:
            pairs = (
                zip(live, scratch(p, stack_bytes), strict=True)
                for p, live in zip(parts, bare, strict=True)
            )
            return max(a + b for each in pairs for a, b in each) + target.cores * stack_bytes

        self._stack_bytes = min(sorted(stacks), key=roughly)
        self.layouts = [ArenaLayout(part, scratch(part, self._stack_bytes)) for part in parts]
        held = max(layout.arena_bytes + layout.outputs_bytes for layout in self.layouts)
        self.least_bytes = held + target.cores * self._stack_bytes

    def within(self, limit_bytes: int) -> Mapping[str, MemoryLimit]:
        """Each task's limit, by its SPEC. Spare bytes go first to the stacks, which all use."""
        cores, cache = self._target.cores, self._target.memory("L2").size_bytes
        spare = (limit_bytes - self.least_bytes) // cores
        stack_bytes = self._stack_bytes + min(spare, max(cache, spare // 2), STACK_BYTES)
        found: dict[str, int] = {}
        for part, layout in zip(self._parts, self.layouts, strict=True):
            free = layout.free_bytes(limit_bytes - cores * stack_bytes - layout.outputs_bytes)
            for layer, size_bytes in zip(part.layers, free, strict=True):
                found[layer.task.spec] = min(found.get(layer.task.spec, size_bytes), size_bytes)
        return {spec: MemoryLimit(size_bytes, stack_bytes) for spec, size_bytes in found.items()}


def _needs(workload: Workload, target: Target) -> set[MemoryLimit]:
    """What a lean kernel of each sketch needs. Winograd's are never lean, and are left out."""
    if isinstance(workload.algorithm, Irregular):
        _, plan = tir_program.lower(opaque.program_of(workload.algorithm), "main")
        return {MemoryLimit(scratch_bytes(plan), 0)}
    if is_move(workload):
        return {MemoryLimit(0, 0)}
    sketches = Space.of(workload, target, use_winograd=False).sketches
    lean = [_leaner(sketch)[-1].default for sketch in sketches]
    return {MemoryLimit.of(each) for each in lean if not each.excess()} or {MemoryLimit.of(lean[0])}
