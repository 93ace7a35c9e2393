"""Where a part's activations and its kernels' scratch lie.

The block that is planned is the outputs and then the arena. Where memory is short, an output lends
its place until it is written. A part with ranges is planned with each buffer at its largest, and
lends nothing, because what fits into an output there may not at other sizes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate

from nltsp.ir.sizes import Point, greatest, value_at
from nltsp.runtime.plan import Place, block
from tuner.graph.memory.arena import Lifetime, gaps, live_bytes, offsets, whole_lines
from tuner.session.network.part import Subgraph

# A buffer's name; a layer's position, for its scratch; or an output's, for the wall at its end.
Key = str | int | tuple[int]


class ArenaLayout:
    """`scratch` has the bytes for each layer.

    If those are within the `free_bytes` of the layout `before`, the arena is no larger than that
    was promised to be. `lives` has the buffers and the scratch, with their sizes at any point.
    """

    def __init__(
        self, part: Subgraph, scratch: Sequence[int], before: ArenaLayout | None = None
    ) -> None:
        self._part, self.lives, top_of = part, _lifetimes(part), cache(part.ranges.largest)
        self.lives |= {at: Lifetime(at, at, size) for at, size in enumerate(scratch) if size}
        self._lives = {
            k: v._replace(size_bytes=top_of(v.size_bytes)) for k, v in self.lives.items()
        }
        sizes = [top_of(tensor.size_bytes) for tensor in part.outputs.values()]
        self._starts = [*accumulate(map(whole_lines, sizes), initial=0)]
        fixed: dict[Key, int] = dict(zip(part.outputs, self._starts, strict=False))
        for at, size in enumerate(sizes):
            self._lives[at,], fixed[at,] = Lifetime(0, len(scratch), 0), self._starts[at] + size
        for at, name in enumerate(part.checks):
            fixed[name] = self._starts[-1] + whole_lines(1) * at
        tries = [offsets(self._lives, fixed)]
        # A part with ranges is also built for one size, of which nothing was promised.
        if before and before._part.ranges == part.ranges:
            tries.append(offsets(self._lives, before._buffers))
        self._offsets, top = min(tries, key=lambda pair: pair[1])
        self.arena_bytes, self.outputs_bytes = top - self._starts[-1], sum(sizes)
        ends = [*part.inputs.values(), *part.outputs.values()]
        self.arena = block("arena", self.arena_bytes, ends)

    @property
    def _buffers(self) -> Mapping[Key, int]:
        return {key: at for key, at in self._offsets.items() if not isinstance(key, int)}

    def at(self, point: Point) -> ArenaLayout:
        return self

    @property
    def live_bytes(self) -> list[int]:
        """During each layer."""
        return live_bytes(self._lives.values(), len(self._part.layers))

    def place(self, key: str | int, offset: int = 0) -> Place:
        """The place that is `offset` bytes into a buffer, or into a layer's scratch."""
        if isinstance(key, str) and key in self._part.inputs:
            return Place(self._part.inputs[key].name, offset)
        start = self._offsets[key]
        if start >= self._starts[-1]:
            return Place(self.arena.name, start - self._starts[-1] + offset)
        output = sum(each <= start for each in self._starts) - 1
        tensor = [*self._part.outputs.values()][output]
        return Place(tensor.name, start - self._starts[output] + offset)

    def span(self, key: Key) -> tuple[int, int]:
        """Where in the arena a buffer starts, and its size."""
        return self._offsets[key] - self._starts[-1], self._lives[key].size_bytes

    def free_bytes(self, arena_bytes: int) -> list[int]:
        """The most scratch that each layer could have, in an arena of that size."""
        taken = [list[tuple[int, int]]() for _ in self._part.layers]
        for key, start in self._buffers.items():
            life = self._lives[key]
            for spans in taken[life.first : life.last + 1]:
                spans.append((start, start + life.size_bytes))
        top = self._starts[-1] + arena_bytes - arena_bytes % whole_lines(1)
        return [max(size for _, size in gaps(spans, top)) for spans in taken]


def _lifetimes(part: Subgraph) -> dict[Key, Lifetime]:
    """The lifetime of each buffer of a part, other than its inputs."""
    found: dict[Key, Lifetime] = {}
    for at, layer in enumerate(part.layers):
        for tensor in layer.task.problem.inputs + layer.task.problem.outputs:
            if (name := layer.buffers.get(tensor.name)) and name not in part.inputs:
                first, _, size_bytes = found.get(name, (at, at, 0))
                end = layer.offsets.get(tensor.name, 0) + value_at(tensor.size_bytes, layer.sizes)
                found[name] = Lifetime(first, at, greatest(size_bytes, end) if size_bytes else end)
    for name in (*part.outputs, *part.checks):
        lends = name in part.outputs and part.arranged is not None and not part.ranges
        first = found[name].first if lends or name in part.checks else 0
        found[name] = Lifetime(first, len(part.layers), found[name].size_bytes)
    return found
