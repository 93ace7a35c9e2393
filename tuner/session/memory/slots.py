"""Where the activations and the scratch of a part with ranges lie, at any size.

Offsets that were packed for one size would overlap at another. So buffers that never live together
share a slot, which is as large as the largest of them, and the slots lie end to end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from nltsp.ir.sizes import Point, greatest, is_sure, value_at
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Place, block
from tuner.graph.memory.arena import Lifetime, live_bytes, whole_lines
from tuner.session.memory.layout import Key, lifetimes
from tuner.session.network.part import Subgraph


@dataclass(frozen=True)
class SlotLayout:
    """As `ArenaLayout`. `ends` has the user's name for the buffer of each input and output."""

    arena: Tensor
    offsets: Mapping[Key, int]
    lives: Mapping[Key, Lifetime]
    ends: Mapping[str, str]
    steps: int

    @staticmethod
    def of(part: Subgraph, scratch: Sequence[int]) -> SlotLayout:
        lives = lifetimes(part) | {at: Lifetime(at, at, n) for at, n in enumerate(scratch) if n}
        ends = {**part.inputs, **part.outputs}
        tops = {n: part.ranges.largest(n) for n in {life.size_bytes for life in lives.values()}}
        slots = list[dict[Key, Lifetime]]()
        for key in sorted(lives, key=lambda key: -tops[lives[key].size_bytes]):
            if key not in ends:
                free = (
                    s for s in slots if not any(_meet(lives[key], other) for other in s.values())
                )
                if (slot := next(free, None)) is None:
                    slots.append(slot := {})
                slot[key] = lives[key]
        *starts, total = accumulate(map(_size_bytes, slots), initial=0)
        offsets = {key: start for slot, start in zip(slots, starts, strict=True) for key in slot}
        names = {name: tensor.name for name, tensor in ends.items()}
        return SlotLayout(block("arena", total, ends.values()), offsets, lives, names, len(scratch))

    def at(self, point: Point) -> SlotLayout:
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


def _meet(first: Lifetime, second: Lifetime) -> bool:
    return first.first <= second.last and second.first <= first.last


def _size_bytes(slot: Mapping[Key, Lifetime]) -> int:
    largest = list[int]()
    for size in dict.fromkeys(life.size_bytes for life in slot.values()):
        if not any(is_sure(other - size) for other in largest):
            largest.append(size)
    return whole_lines(greatest(*largest))
