"""The results of a run on a GPU so far. Any thread may add to them, and one thread saves them."""

import gzip
import json
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from measure.device import PeerTimes
from nltsp.outcome import Outcome, Status
from scripts.bench.gpu.kinds import FAULTS, MAX_FAULTS, KernelKind

FAILURES = Path("failures.jsonl.gz")
_MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True)
class Race:
    """One tuned workload, timed against torch.

    `trial_us` is the winner's time in the search, which shows how well a time repeats.
    `in_c_us` and `in_triton_us` are the best trials of the two routes.
    """

    spec: str
    flops: int
    trials: int
    sketch: str
    ours: Outcome
    trial_us: float
    peer: PeerTimes | None
    in_c_us: float | None
    in_triton_us: float | None

    @property
    def speed_up(self) -> float | None:
        """Over torch's operator, which may use TF32 only if the winner does."""
        if self.peer is None or not self.ours.latency_us:
            return None
        theirs_us = self.peer.usual_us if "tf32" in self.sketch else None
        return (theirs_us or self.peer.exact_us) / self.ours.latency_us


@dataclass(frozen=True)
class Verdict:
    kind: KernelKind
    spec: str
    pipeline: tuple[int, ...]
    status: Status


class Results:
    """The results so far. `failures` lists, for each cause, the workloads that it affected."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.lock, self._start = folder, threading.RLock(), time.monotonic()
        self.notes: list[str] = []
        self.to_check: list[str] = []
        self.checks: list[Verdict] = []
        self.races: dict[str, Race | None] = {}
        self.timed: Counter[tuple[Path, str]] = Counter()
        self.statuses: Counter[Status] = Counter()
        self.failures: dict[str, list[str]] = defaultdict(list)
        self._faults, self._passes = Counter[KernelKind](), Counter[KernelKind]()
        self._unsaved: dict[Path, list[str]] = defaultdict(list)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def note(self, text: str) -> None:
        with self.lock:
            if not any(each.endswith(text) for each in self.notes):
                self.notes.append(f"{self.seconds:.0f} s: {text}")

    def add_check(self, verdict: Verdict) -> None:
        with self.lock:
            self.checks.append(verdict)
            self._count(verdict)

    def add_trial(self, verdict: Verdict, path: Path, record: str) -> None:
        """Add a trial. `record` is its line, for the file at `path` within the folder."""
        with self.lock:
            self._unsaved[path].append(record)
            self.timed[path, verdict.spec] += verdict.status is Status.OK
            self._count(verdict)

    def add_race(self, spec: str, race: Race) -> None:
        self.races[spec] = race

    def avoided(self) -> set[KernelKind]:
        """The kinds that have faulted on more than one workload, and more often than not."""
        with self.lock:
            return {k for k, n in self._faults.items() if n > max(MAX_FAULTS, self._passes[k])}

    def add_failure(self, spec: str, reason: str, **details: object) -> None:
        """Add a failure. The `details` must be enough to fix it on another machine."""
        line = json.dumps({"workload": spec, "reason": reason, **details})
        with self.lock:
            self._unsaved[FAILURES].append(line)
            self.failures[" ".join(reason.split())].append(spec)

    def save(self) -> None:
        """Append a whole gzip member to each file in one write, so a kill leaves it readable."""
        with self.lock:
            unsaved, self._unsaved = self._unsaved, defaultdict(list)
        for name, lines in unsaved.items():
            member = gzip.compress("".join(f"{line}\n" for line in lines).encode(), 6, mtime=0)
            (path := self.folder / name).parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                if file.tell() + len(member) <= _MAX_FILE_BYTES:
                    file.write(member)
                else:
                    self.note(f"{name} is full, and takes no more")

    def _count(self, verdict: Verdict) -> None:
        self.statuses[verdict.status] += 1
        self._passes[verdict.kind] += verdict.status is Status.OK
        if verdict.status in FAULTS:
            self._faults[verdict.kind] += 1
            if verdict.kind in self.avoided():
                self.note(f"{verdict.kind} faults, and is not tried again")
