"""What a run on a GPU has found so far. Any thread adds to it, and one saves it."""

import gzip
import json
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_bench.kinds import Kind, Standing, pipeline_of
from measure.device import PeerTimes
from nltsp.outcome import Outcome, Status
from nltsp.record import Record

FAILURES = Path("failures.jsonl.gz")
_MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True)
class Race:
    """`trial_us` is the winner's time in the search, which shows how well a time repeats."""

    spec: str
    flops: int
    trials: int
    sketch: str
    ours: Outcome
    trial_us: float
    peer: PeerTimes | None


@dataclass(frozen=True)
class Check:
    kind: Kind
    spec: str
    pipeline: tuple[int, ...]
    status: Status


class Results:
    """`failures` has, for each cause, the workloads that it struck."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.lock, self._start = folder, threading.RLock(), time.monotonic()
        self.notes: list[str] = []
        self.to_check: list[str] = []
        self.checks: list[Check] = []
        self.races: dict[str, Race | None] = {}
        self.timed: Counter[tuple[Path, str]] = Counter()
        self.statuses: Counter[Status] = Counter()
        self.failures: dict[str, list[str]] = defaultdict(list)
        self.standing = Standing()
        self._unsaved: dict[Path, list[str]] = defaultdict(list)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def note(self, text: str) -> None:
        with self.lock:
            if not any(each.endswith(text) for each in self.notes):
                self.notes.append(f"{self.seconds:.0f} s: {text}")

    def add_check(self, record: Record, source: Callable[[], str]) -> None:
        kind, pipeline = self._judge(record, source), pipeline_of(record.decisions)
        with self.lock:
            self.checks.append(Check(kind, record.workload, pipeline, record.outcome.status))

    def add_trial(self, record: Record, split: str, half: str, source: Callable[[], str]) -> None:
        self._judge(record, source)
        device = "-".join(re.findall("[a-z0-9]+", record.target.device.lower()))
        path = Path(split, f"{device}.{half}.jsonl.gz")
        line = replace(record, at=round(record.at)).to_json()
        with self.lock:
            self._unsaved[path].append(line)
            self.timed[path, record.workload] += bool(record.latency_us)

    def add_failure(self, spec: str, reason: str, **details: object) -> None:
        """The `details` are all that is needed to mend it elsewhere."""
        line = json.dumps({"workload": spec, "reason": reason, **details})
        with self.lock:
            self._unsaved[FAILURES].append(line)
            self.failures[" ".join(reason.split())[:240]].append(spec)

    def save(self) -> None:
        """Each file gains a whole gzip member in one write, so a kill leaves it readable."""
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

    def _judge(self, record: Record, source: Callable[[], str]) -> Kind:
        """A kernel that spills its registers is refused as it should be, and is no failure."""
        kind, outcome = Kind.of(record.workload, record.sketch, record.decisions), record.outcome
        with self.lock:
            self.statuses[outcome.status] += 1
            self.standing.note(kind, outcome.status)
        if self.standing.shuns(kind):
            self.note(f"{kind} faults, and is not tried again")
        if outcome.status not in (Status.OK, Status.ILLEGAL):
            details = {"sketch": record.sketch, "decisions": record.decisions, "source": source()}
            self.add_failure(record.workload, f"{outcome.status}: {outcome.reason}", **details)
        return kind
