"""How much memory each task's kernel may use, for the whole network to keep to a limit.

Scratch goes into what the activations leave free at its step. A thread's stack is apart from the
arena and is never given back, so the largest of any kernel counts for all. With ranges, a limit
holds at every size within them, wherever its task is measured.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nltsp.ir.index import Factor, Index, IndexCall
from nltsp.ir.nest import regions
from nltsp.ir.sizes import Point, dimensions_of, marked, value_at, varies
from nltsp.ir.target import Target
from nltsp.runtime.plan import Plan
from nltsp.runtime.planning import private_bytes, scratch_of
from nltsp.schedule.sketch import Candidate, Limit, NestSketch, Sketch
from tuner.backends.cpu.rules import STACK_BYTES
from tuner.backends.space import Space
from tuner.graph.layers import is_move
from tuner.graph.memory.arena import whole_lines
from tuner.session.memory.layout import ArenaLayout
from tuner.session.network.part import Subgraph, workloads_of
from tuner.workloads.workload import Irregular, Workload

_LINE = whole_lines(1)


@dataclass(frozen=True)
class MemoryLimit:
    """The memory that a kernel may use, or needs. `stack_bytes` is for each thread.

    `tops` are the sizes of its task at which a kernel needs the most.
    """

    scratch_bytes: int
    stack_bytes: int
    tops: Sequence[Point] = field(default=({},), compare=False)

    @staticmethod
    def of(candidate: Candidate, tops: Sequence[Point]) -> MemoryLimit:
        """The memory that a candidate needs."""
        scratch, *stacks = (
            max(int(each.substitute(candidate.decisions)) for each in use)
            for use in _uses(candidate.sketch, tops)
        )
        return MemoryLimit(scratch, max(stacks), tops)

    def holds(self, other: MemoryLimit) -> bool:
        return other.scratch_bytes <= self.scratch_bytes and other.stack_bytes <= self.stack_bytes

    def confined(self, space: Space) -> Space:
        """The space without the programs that do not fit, and with defaults that do."""
        sketches = list[Sketch]()
        for sketch in space.sketches:
            assert isinstance(sketch, NestSketch)
            scratch, *stacks = _uses(sketch, self.tops)
            sketch = sketch.limited(
                *(Limit("scratch", each, self.scratch_bytes) for each in scratch),
                *(Limit("stack", each, self.stack_bytes) for stack in stacks for each in stack),
            )
            sketches += [each for each in _leaner(sketch) if not each.default.excess()][:1]
        return replace(space, sketches=tuple(sketches))


def _uses(sketch: Sketch, tops: Sequence[Point]) -> list[set[Index]]:
    """The bytes of a sketch's scratch, and then of each top-level stage's stack, at the `tops`."""
    assert isinstance(sketch, NestSketch)
    lines = sum((buffer.size_bytes.ceil_div(_LINE) for buffer in scratch_of(sketch.whole)), Index())
    uses = map(_rising, [lines * _LINE, *map(private_bytes, regions(sketch.whole.body))])
    return [{use.substitute(marked(top)) for top in tops} for use in uses]


def _rising(size: Index) -> Index:
    """A bound that grows with the sizes, as a block's length does not when blocks are made even.

    `n` tiles in even blocks of at most `w` give blocks of `ceil(n / ceil(n / w))`.
    """
    bounds = dict[Factor, Index]()
    for call in (f for monomial, _ in size.terms for f in monomial if isinstance(f, IndexCall)):
        tiles = call.left - call.right + 1
        match call.op, call.right.terms:
            case "//", [((IndexCall("//", left, most),), 1)] if left == tiles + most - 1:
                if dimensions_of([tiles]):
                    bounds[call] = _rising(tiles).min(most)
            case "//", _ if dimensions_of([call.left]):
                bounds[call] = _rising(call.left) // call.right
    return size.with_factors(bounds) if bounds else size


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
        self._parts, self._target, self._tops = parts, target, _tops(parts)
        needs = {w.spec: _needs(w, target, self._tops[w.spec]) for w, _ in workloads_of(parts)}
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
        return {spec: MemoryLimit(n, stack_bytes, self._tops[spec]) for spec, n in found.items()}


def _tops(parts: Sequence[Subgraph]) -> dict[str, list[Point]]:
    """For each task, by its SPEC, the sizes at which no other has all extents at least as long."""
    rows, names = defaultdict[str, set[tuple[int, ...]]](set), dict[str, list[str]]()
    for part in parts:
        for layer in {layer.kind: layer for layer in part.layers}.values():
            problem, names[layer.task.spec] = layer.task.problem, [*layer.sizes]
            extents = (n for t in problem.inputs + problem.outputs for n in t.shape if varies(n))
            sizes = [*layer.sizes.values(), *(value_at(n, layer.sizes) for n in extents), 0]
            columns = (part.ranges.values(size).astype(int).tolist() for size in sizes)
            rows[layer.task.spec].update(zip(*columns, strict=True))
    found = dict[str, list[Point]]()
    for spec, own in rows.items():
        kept = list[tuple[int, ...]]()
        for row in sorted(own, reverse=True):
            if not any(all(map(operator.ge, other, row)) for other in kept):
                kept.append(row)
        found[spec] = [dict(zip(names[spec], row, strict=False)) for row in kept]
    return found


def _needs(workload: Workload, target: Target, tops: Sequence[Point]) -> set[MemoryLimit]:
    """What a lean kernel of each sketch needs. Winograd's are never lean, and are left out."""
    if isinstance(workload.algorithm, Irregular):
        # These import TVM.
        from nltsp.codegen.cpu import tir_program
        from tuner.graph import opaque

        _, plan = tir_program.lower(opaque.program_of(workload.algorithm), "main")
        return {MemoryLimit(max(value_at(scratch_bytes(plan), top) for top in tops), 0)}
    if is_move(workload):
        return {MemoryLimit(0, 0)}
    sketches = Space.of(workload.at(tops[0]), target, use_winograd=False).sketches
    lean = [_leaner(sketch)[-1].default for sketch in sketches]
    legal = [each for each in lean if not each.excess()] or lean[:1]
    return {MemoryLimit.of(each, tops) for each in legal}
