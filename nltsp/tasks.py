"""Records sorted into tasks. Times are compared only within one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from nltsp.outcome import Source
from nltsp.paths import Paths, paths_of_trees
from nltsp.record import Record
from nltsp.target import Target
from nltsp.tree import Tree

# Trees take several times the memory of their paths, so only this many wait to be converted.
_AT_ONCE = 128


@dataclass(eq=False)
class Task:
    """One workload on one target, timed in one way."""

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
        """The trees in order, as the paths of some, with how many trees those are."""
        if self._waiting:
            self._parts.append((paths_of_trees(self._waiting), len(self._waiting)))
            self._waiting = []
        return self._parts


def tasks_of(records: Iterable[Record]) -> list[Task]:
    """Only trials that have a time count."""
    tasks: dict[object, Task] = {}
    for record in records:
        if (latency_us := record.latency_us) and not record.chosen:
            key = record.workload, record.target.identity, record.outcome.source, record.estimator
            if key not in tasks:
                tasks[key] = Task(record.workload, record.target, record.outcome.source)
            tasks[key].add(record.tree, latency_us)
    return list(tasks.values())
