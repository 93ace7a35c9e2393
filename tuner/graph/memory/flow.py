"""All that matters to memory in a graph: what each call reads and writes, and how large that is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerUse:
    """What one call reads and writes.

    A sole result may overwrite any buffer in `spare` of which this call is the last reader.
    """

    reads: frozenset[str]
    writes: tuple[str, ...]
    scratch_bytes: int = 0
    spare: frozenset[str] = frozenset()


@dataclass(frozen=True)
class MemoryFlow:
    """A graph's calls, in an order that can run, and the `sizes` in bytes of what they write.

    A buffer lives from its call to its last reader, or to the end if it is `kept`.
    """

    calls: Sequence[LayerUse]
    sizes: Mapping[str, int]
    kept: frozenset[str]

    def reordered(self, order: Sequence[int]) -> MemoryFlow:
        return MemoryFlow([self.calls[at] for at in order], self.sizes, self.kept)

    def dying(self) -> list[set[str]]:
        """For each call, the buffers that nothing needs after it."""
        last = {n: at for at, call in enumerate(self.calls) for n in (*call.writes, *call.reads)}
        found = [set[str]() for _ in self.calls]
        for name in self.sizes.keys() & last.keys() - self.kept:
            found[last[name]].add(name)
        return found

    def live_bytes(self) -> list[tuple[int, int]]:
        """The bytes that are live before each call, and during it."""
        found, live = [], 0
        for call, dying in zip(self.calls, self.dying(), strict=True):
            made = sum(self.sizes[name] for name in call.writes)
            added = made if call.spare.isdisjoint(dying) else 0
            found.append((live, live + call.scratch_bytes + added))
            live += made - sum(self.sizes[name] for name in dying)
        return found

    @property
    def peak_bytes(self) -> int:
        return max((during for _, during in self.live_bytes()), default=0)
