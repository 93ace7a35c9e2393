"""Where the activations and the scratch of a part with ranges lie, at any size.

Offsets that were packed for the top of the ranges would overlap at other sizes. So only their order
is kept: each buffer starts where the highest ends of those that lay below it, and live with it.
At the top, the arena is then no larger than the packed one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np

from nltsp.ir.index import Index
from nltsp.ir.sizes import Point, count_and_unit, size_of, value_at
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.plan import Place, block
from tuner.graph.memory.arena import Lifetime, live_bytes, neighbours_of, whole_lines
from tuner.session.memory.layout import ArenaLayout, Key
from tuner.session.network.part import Subgraph

# The height of some buffers, one on another, as a count of each unit that sizes are multiples of.
_Height = Array


@dataclass(frozen=True)
class StackedLayout:
    """As `ArenaLayout`. `ends` has the user's name for the buffer of each input and output."""

    arena: Tensor
    offsets: Mapping[Key, int]
    lives: Mapping[Key, Lifetime]
    ends: Mapping[str, str]
    steps: int

    @staticmethod
    def of(part: Subgraph, packed: ArenaLayout) -> StackedLayout:
        ends = {**part.inputs, **part.outputs}
        lives = {key: life for key, life in packed.lives.items() if key not in ends}
        sizes = {n: count_and_unit(whole_lines(n)) for n in {k.size_bytes for k in lives.values()}}
        units = sorted({unit for _, unit in sizes.values()}, key=str)
        tops, ground = np.array([*map(part.ranges.largest, units)]), np.zeros(len(units), int)
        neighbours, reached, offsets = neighbours_of(lives), dict[Key, list[_Height]](), {}

        @cache
        def formula(*heights: tuple[int, ...]) -> int:
            return _highest(np.array(heights, int), units)

        def above(keys: Iterable[Key], most_bytes: int) -> tuple[list[_Height], int]:
            heights = _merged(
                [ground, *(h for key in keys for h in reached[key])], tops, most_bytes
            )
            return heights, formula(*map(tuple, heights))

        for key in sorted(lives, key=packed.span):
            below = (other for other in neighbours[key] if other in reached)
            heights, offsets[key] = above(below, packed.span(key)[0])
            count, unit = sizes[lives[key].size_bytes]
            reached[key] = [
                h + count * (np.arange(len(units)) == units.index(unit)) for h in heights
            ]
        arena = block("arena", above(lives, packed.arena_bytes)[1], ends.values())
        names = {name: tensor.name for name, tensor in ends.items()}
        return StackedLayout(arena, offsets, packed.lives, names, len(part.layers))

    def at(self, point: Point) -> StackedLayout:
        offsets = {key: value_at(offset, point) for key, offset in self.offsets.items()}
        lives = {
            k: v._replace(size_bytes=value_at(v.size_bytes, point)) for k, v in self.lives.items()
        }
        return replace(self, arena=self.arena.at(point), offsets=offsets, lives=lives)

    @property
    def live_bytes(self) -> list[int]:
        return live_bytes(self.lives.values(), self.steps)

    def place(self, key: str | int, offset: int = 0) -> Place:
        if isinstance(key, str) and key in self.ends:
            return Place(self.ends[key], offset)
        return Place(self.arena.name, self.offsets[key] + offset)


def _merged(heights: Sequence[_Height], tops: Array, most_bytes: int) -> list[_Height]:
    """A few heights that cover all these at any size, and keep to `most_bytes` at the top.

    Each call works out every height that is left, so two become one wherever there is room.
    """
    kept = list[_Height]()
    for height in sorted(heights, key=lambda height: -int(height @ tops)):
        if not any((height <= other).all() for other in kept):
            room = (other for other in kept if np.maximum(other, height) @ tops <= most_bytes)
            if (other := next(room, None)) is None:
                kept.append(height.copy())
            else:
                np.maximum(other, height, out=other)
    return kept


def _highest(heights: Array, units: Sequence[int]) -> int:
    """The greatest of the heights. `greatest` would take long to find that none is sure to be."""

    def size(height: _Height) -> Index:
        return sum((Index.of(u) * int(n) for u, n in zip(units, height, strict=True)), Index())

    roof = heights.max(0)
    return size_of(size(roof) - reduce(Index.min, (size(roof - each) for each in heights)))
