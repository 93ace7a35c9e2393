"""The timed trees of one task, which a model learns from. Times are compared only within one."""

from __future__ import annotations

from dataclasses import dataclass, field

from nltsp.cost.paths import Paths, paths_of_trees
from nltsp.ir.target import Target
from nltsp.outcome import Source
from nltsp.schedule.tree import Tree

# Trees take several times the memory of their paths, so only this many wait to be converted.
_AT_ONCE = 128


@dataclass(eq=False)
class TimedTrees:
    """The trees and times of one workload on one target, all timed in one way."""

    workload: str
    target: Target
    source: Source = Source.MEASURED
    latency_us: list[float] = field(default_factory=list)
    _parts: list[tuple[list[Paths], int]] = field(default_factory=list)
    _waiting: list[Tree] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.latency_us)

    def add(self, tree: Tree, latency_us: float) -> None:
        self.latency_us.append(latency_us)
        self._waiting.append(tree)
        if len(self._waiting) == _AT_ONCE:
            self.parts()

    def parts(self) -> list[tuple[list[Paths], int]]:
        """The trees in order, in batches. Each batch is its paths, and its number of trees."""
        if self._waiting:
            self._parts.append((paths_of_trees(self._waiting), len(self._waiting)))
            self._waiting = []
        return self._parts
