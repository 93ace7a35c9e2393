"""What a report is made from. An operator is a network of one layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nltsp.ir.target import Target
from nltsp.records.record import Record
from tuner.search.history import History
from tuner.workloads.workload import Workload

Rows = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class TaskFacts:
    """One task of a run. `layers` has the position, name and time of each layer that uses it."""

    workload: Workload
    layers: Sequence[tuple[int, str, float | None]]
    history: History | None
    winner: Record | None
    note: str = ""


@dataclass(frozen=True)
class MemoryFacts:
    """The time and live bytes of each step, `now` and `before` the passes that save memory."""

    now: Sequence[tuple[float, int]]
    before: Sequence[tuple[float, int]]


@dataclass(frozen=True)
class Facts:
    """A whole run. `rows` are its summary, and `started` is in seconds since 1970."""

    title: str
    target: Target
    rows: Rows
    tasks: Sequence[TaskFacts]
    started: float
    peers_us: Mapping[str, float] = field(default_factory=dict)
    memory: MemoryFacts | None = None
