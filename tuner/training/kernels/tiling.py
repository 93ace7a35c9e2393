"""The tilings of fused kernels, as tasks of the one search. A `KernelTimer` makes their trials."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from measure.predicted import DeferredDevice
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Source, Status
from nltsp.schedule.sketch import Candidate, Sketch
from tuner.backends.ascend.fused.sketches import unified_bytes
from tuner.backends.sketches import Sketches
from tuner.search import scheduler
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.search import Search
from tuner.search.task import Task
from tuner.session.folder import make_logs
from tuner.session.session import Session
from tuner.training.kernels.fused_kernel import FusedKernel

_ROUND, _ROUND_OF_ESTIMATES = 4, 32
# The first tiling that works will do for a kernel that takes less time than a launch.
_SHORT_US = 4.0
_MAX_FAILURES = 6
_NARROWING = 0.8


class KernelTimer(Protocol):
    source: Source

    def time(
        self, programs: Sequence[tuple[FusedKernel, Nest]]
    ) -> Iterator[tuple[int, Outcome]]: ...

    def refusals(self, programs: Sequence[Nest]) -> list[Outcome | None]:
        """The compiler's refusal of each program, unless timing has compiled it already."""


@dataclass(frozen=True)
class _KernelSpace(Sketches):
    """The tilings of a kernel that take at most `most_bytes` of the unified buffer."""

    kernel: FusedKernel
    target: Target
    sketches: tuple[Sketch, ...]
    most_bytes: float = math.inf

    @property
    def spec(self) -> str:
        return f"part:{self.kernel.fingerprint}"

    def narrowed(self, refused: Candidate, reason: str) -> _KernelSpace:
        if (size_bytes := unified_bytes(refused)) > self.most_bytes:
            return self
        most_bytes = int(size_bytes * _share_that_fits(reason))
        sketches = tuple(self.kernel.sketches(self.target, most_bytes))
        return replace(self, sketches=sketches, most_bytes=most_bytes)


class _KernelTask(Task):
    """The search for one kernel's tiling. It is over once the compiler has found one `legal`."""

    def __init__(self, session: Session, space: _KernelSpace, source: Source) -> None:
        super().__init__(space.spec)
        self.legal: Candidate | None = None
        self._budget, logs = session.budget, make_logs(session.setup, [space.spec])
        stored = [record for log in logs[1:] for record in log.useful()]
        history = History(space, source, logs, session.earlier.get(space.spec, []) + stored)
        at_once = _ROUND_OF_ESTIMATES if source is Source.ESTIMATED else _ROUND
        device, seed = DeferredDevice(source, at_once), session.setup.seed
        # The session's budget has the trials for each kernel, which `wants_a_round` keeps to.
        self.begin(Search(space, session.ranker, device, history, Budget(), seed, self._on_trial))

    @property
    def space(self) -> _KernelSpace:
        assert isinstance(self.search.space, _KernelSpace)
        return self.search.space

    @property
    def failures(self) -> list[str]:
        outcomes = (record.outcome for record in self.search.history.records)
        return [outcome.reason for outcome in outcomes if outcome.status is not Status.OK]

    @property
    def leader(self) -> Candidate | None:
        history, most_bytes = self.search.history, self.space.most_bytes
        timed = history.best(len(history.tried))
        return self.legal or next((c for c in timed if unified_bytes(c) <= most_bytes), None)

    @property
    def round_size(self) -> int:
        return int(min(max(self._trials_left, 1), super().round_size))

    def wants_a_round(self, budget: Budget) -> bool:
        """Until a tiling works, it does so whatever the budget."""
        default = self.space.default
        if self.legal or len(self.failures) >= _MAX_FAILURES or default.excess():
            return False
        if default.key not in self.search.history.tried:
            return True
        can_gain = self._trials_left > 0 and self.best_us >= _SHORT_US
        return self.is_open and (can_gain or not self.leader)

    def proposals(self) -> list[Candidate]:
        if len(self.records) >= _ROUND and self.space.default.key in self.search.history.tried:
            self.search.learn()
        return super().proposals()

    @property
    def _trials_left(self) -> float:
        trials = self._budget.trials if time.monotonic() < self._budget.end else 0
        return trials - len(self.search.history.tried) + len(self.failures)

    def _on_trial(self) -> None:
        self._budget.used_trials += 1


class Tilings:
    """The tilings of a step's kernels. Kernels that are alike are tuned once."""

    def __init__(self, session: Session, timer: KernelTimer) -> None:
        self.target, self._session, self._timer = session.setup.target, session, timer
        self._tasks: dict[str, _KernelTask | None] = {}

    def tune(self, kernels: Iterable[FusedKernel], legally: bool) -> None:
        """Tune them all at once, to keep the workers busy. If `legally`, ask the compiler too."""
        tasks = list(filter(None, dict.fromkeys(map(self._task, kernels))))
        while True:
            scheduler.search(tasks, self._session.budget, self._time)
            leading = [(task, task.leader) for task in tasks if task.leader and not task.legal]
            if not (legally and leading):
                return
            refusals = self._timer.refusals([_nest(each) for _, each in leading])
            for (task, candidate), refusal in zip(leading, refusals, strict=True):
                if refusal:
                    task.search.note(candidate, refusal)
                task.legal = None if refusal else candidate

    def time_us(self, kernel: FusedKernel) -> float | None:
        task = self._tasks[kernel.fingerprint]
        if not (task and (leader := task.leader)):
            return None
        return task.search.history.record_of(leader).latency_us

    def program(self, kernel: FusedKernel) -> Nest:
        task = self._tasks[kernel.fingerprint]
        assert task and task.leader
        return _nest(task.leader)

    def failure(self, kernel: FusedKernel) -> str:
        """The reason that the kernel has no legal tiling, or an empty string."""
        if (task := self._tasks[kernel.fingerprint]) is None:
            return "no tiling suits the way that its operands lie"
        return "" if task.legal else [str(task.space.default.excess()), *task.failures][-1]

    def _time(self, proposed: Sequence[tuple[Task, Candidate]]) -> Iterator[tuple[int, Outcome]]:
        programs = []
        for task, candidate in proposed:
            assert isinstance(task, _KernelTask)
            programs.append((task.space.kernel, _nest(candidate)))
        return self._timer.time(programs)

    def _task(self, kernel: FusedKernel) -> _KernelTask | None:
        if kernel.fingerprint not in self._tasks:
            self._tasks[kernel.fingerprint] = None
            if sketches := tuple(kernel.plain.sketches(self.target)):
                space = _KernelSpace(kernel.plain, self.target, sketches)
                self._tasks[kernel.fingerprint] = _KernelTask(
                    self._session, space, self._timer.source
                )
        return self._tasks[kernel.fingerprint]


def _share_that_fits(refusal: str) -> float:
    found = re.search(r"needs ([\d.]+) KiB of ([\d.]+)", refusal)
    return min(float(found[2]) / float(found[1]), _NARROWING) if found else _NARROWING


def _nest(candidate: Candidate) -> Nest:
    assert isinstance(candidate.program, Nest)
    return candidate.program
