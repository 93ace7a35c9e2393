"""What a run has found, as plain data. A session fills these in, and the reports read them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from measure.device import PeerTimes
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import Point
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate
from tuner.backends.exported import Built, Schedule
from tuner.report.facts import MemoryFacts, TaskFacts
from tuner.search.history import History
from tuner.workloads.workload import Workload

INTERRUPTED = "interrupted"
NO_TRIAL = "it had no trial, and uses the model's first choice or the default schedule"


@dataclass(frozen=True)
class Effort:
    """The `records` of a run's trials, and how many candidates were `scored` in how long."""

    trials: int
    records: Sequence[Record]
    scored: int
    scoring_seconds: float

    @property
    def failures(self) -> Counter[str]:
        return failures(self.records)


@dataclass(frozen=True)
class PlainKernel:
    """The fastest plain kernel, which stands beside a winner that is Winograd's or Triton's."""

    candidate: Candidate
    record: Record
    built: Built | None


@dataclass(frozen=True)
class SearchResult:
    """What one task's search has found. `best` starts with the winner.

    Each candidate has the record of its last check. `built` is what the backend's export needs of
    the device, and `peer` has PyTorch's times on that device.
    """

    best: list[tuple[Candidate, Record]]
    is_default: bool
    stopped: str
    history: History
    built: Built | None = None
    peer: PeerTimes | None = None
    plain: PlainKernel | None = None


@dataclass(frozen=True)
class KernelResult:
    """A kernel that has been exported to `out`. `record` is the winner's, with its final time.

    There is a finding for each of the `anchors`, which are the workload at the sizes that were
    measured. The record is the last one's. `kernels` are the exported files, the winner's first.
    """

    workload: Workload
    target: Target
    out: Path
    record: Record
    anchors: Sequence[Workload]
    findings: list[SearchResult]
    schedules: Sequence[Schedule]
    kernels: list[Path]
    effort: Effort
    is_pretrained: bool
    bundle: Path | None = None

    @property
    def interrupted(self) -> bool:
        return any(finding.stopped == INTERRUPTED for finding in self.findings)


@dataclass(frozen=True)
class Baseline:
    """PyTorch's time on this CPU. `kernel_us` is the kernel's in turns with it, if it runs here."""

    latency_us: float
    dtype: str
    kernel_us: float | None


@dataclass(frozen=True)
class Arranged:
    """How a subgraph was arranged for memory: by these `passes`, the best of so many `graphs`.

    `specs` are the tasks of the layers that it had before the passes. `before` has the estimated
    time of each of those layers, with the bytes of activations that were live.
    """

    specs: Sequence[str]
    passes: Sequence[str]
    before: Sequence[tuple[float, int]]
    graphs: int
    seconds: float


@dataclass(frozen=True)
class NetworkResult:
    """A network that has been linked into one library. `outcome` is that of the whole.

    `stored_tasks` needed no search. If the run `resumes`, the same call again searches on.
    A network with `ranges` has so many `schedules`, and its times are for the sizes at `point`.
    If it `is_recalled`, the times are those that an earlier run measured for the very same network.
    """

    target: Target
    out: Path
    tasks: Sequence[TaskFacts]
    outcome: Outcome
    effort: Effort
    stopped: str
    stored_tasks: int
    resumes: bool
    peak_bytes: int
    weights_bytes: int
    arranged: Sequence[Arranged]
    memory: MemoryFacts
    ranges: str
    point: Point
    schedules: int
    precision: DType | None = None
    is_quantized: bool = False
    is_recalled: bool = False


@dataclass(frozen=True)
class PackageResult:
    """A network's package. Its times and its counts of launches are for the sizes at `point`.

    `left` says why each of some tasks is left to torch, by its SPEC. `not_run` says why its kernels
    have not run together, on a device or in the `stand_in`. `graph_us` is the time of a call that
    replays a graph. `layers_us` has each layer's time, if that is known. Eager's are estimates.
    """

    outcome: Outcome
    point: Point
    ranges: str
    left: Mapping[str, str]
    not_run: str
    stand_in: str
    kernel_launches: int
    operator_launches: int
    layers_us: Sequence[float]
    graph_us: float | None
    eager_launches: int | None
    eager_us: float | None
    eager_graph_us: float | None
    peak_bytes: int
    weights_bytes: int


@dataclass(frozen=True)
class KernelsResult:
    """A network that has a kernel for each task. `kernels` are of the tasks that got one.

    If the backend has a packager, they are joined into a `package`. `bundle` has what to try next.
    """

    target: Target
    out: Path
    tasks: Sequence[TaskFacts]
    kernels: Sequence[KernelResult]
    effort: Effort
    package: PackageResult | None = None
    bundle: Path | None = None


def failures(records: Iterable[Record]) -> Counter[str]:
    """How many trials failed, by cause."""
    return Counter(r.outcome.status.value for r in records if r.outcome.status is not Status.OK)


def shown(outcome: Outcome) -> Outcome:
    """The outcome as a user sees it: without an interpreter's time, which is not a device's."""
    if outcome.source is not Source.INTERPRETED:
        return outcome
    return replace(outcome, source=Source.PREDICTED, times_us=())
