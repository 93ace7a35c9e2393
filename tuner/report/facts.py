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
    """`layers` has the name of each layer that it is, with its position and its time if known."""

    workload: Workload
    layers: Sequence[tuple[int, str, float | None]]
    history: History | None
    winner: Record | None
    note: str = ""


@dataclass(frozen=True)
class MemoryFacts:
    """Each step's time and its live bytes: `now`, and `before` any passes for memory."""

    now: Sequence[tuple[float, int]]
    before: Sequence[tuple[float, int]]


@dataclass(frozen=True)
class Facts:
    """`rows` are the summary's. `started` is in seconds since 1970. `peers_us` are by name."""

    title: str
    target: Target
    rows: Rows
    tasks: Sequence[TaskFacts]
    started: float
    peers_us: Mapping[str, float] = field(default_factory=dict)
    memory: MemoryFacts | None = None
