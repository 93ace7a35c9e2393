"""Search each part's tiling: the cost model proposes, and the device or its stand-in times."""

from __future__ import annotations

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from nltsp.cost.models.files import open_model
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.record import Record
from nltsp.records.tasks import learn
from nltsp.schedule.sketch import Candidate, Sketch
from tuner.backends.ascend.fused.sketches import unified_bytes
from tuner.backends.sketches import Sketches
from tuner.search.budget import Budget
from tuner.search.evolution import Evolution
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.session.folder import make_logs
from tuner.session.options import Options
from tuner.training.kernels.fused_kernel import FusedKernel, part_sketches

_ROUND, _ROUND_OF_ESTIMATES = 4, 32
# The first tiling that works will do for a part that takes less time than a launch.
_SHORT_US = 4.0
_MAX_FAILURES = 6
_NARROWING = 0.8


class KernelTimer(Protocol):
    source: Source

    def time(
        self, programs: Sequence[tuple[FusedKernel, Nest]]
    ) -> Iterator[tuple[int, Outcome]]: ...

    def refusals(self, programs: Sequence[Nest]) -> list[Outcome | None]:
        """The compiler's, where timing has not asked it already."""


@dataclass(frozen=True)
class _PartSpace(Sketches):
    part: FusedKernel
    target: Target
    sketches: tuple[Sketch, ...]

    @property
    def spec(self) -> str:
        return f"part:{self.part.fingerprint}"


class _Task:
    """Each tiling that overflows the unified buffer narrows the space."""

    def __init__(self, space: _PartSpace, history: History, ranker: Ranker, seed: int) -> None:
        self.space, self.history, self._ranker = space, history, ranker
        self._rng, self._most_bytes = np.random.default_rng(seed), math.inf
        self._evolution = Evolution(space.sketches, ranker, self._rng)
        self.legal: Candidate | None = None

    @property
    def failures(self) -> list[str]:
        return [r.outcome.reason for r in self.history.records if r.outcome.status is not Status.OK]

    @property
    def leader(self) -> Candidate | None:
        timed = self.history.best(len(self.history.tried))
        return self.legal or next((c for c in timed if unified_bytes(c) <= self._most_bytes), None)

    def add(self, candidate: Candidate, outcome: Outcome) -> None:
        self.history.add(candidate, outcome)
        if (
            outcome.status is Status.ILLEGAL
            and (size := unified_bytes(candidate)) <= self._most_bytes
        ):
            self._most_bytes = most = int(size * _share_that_fits(outcome.reason))
            sketches = part_sketches(self.space.part, self.space.target, most)
            self.space = replace(self.space, sketches=tuple(sketches))
            self._evolution = Evolution(sketches, self._ranker, self._rng)

    def proposals(self, trials: float, at_once: int) -> list[Candidate]:
        history, default = self.history, self.space.default
        if self.legal or len(self.failures) >= _MAX_FAILURES or default.excess():
            return []
        if default.key not in history.tried:
            return [default]
        left = trials - len(history.tried) + len(self.failures)
        if self.leader and (left <= 0 or (history.best_us or 0) < _SHORT_US):
            return []
        if len(history.new) >= _ROUND:
            learn(self._ranker.model, history.records)
        return self._evolution.finalists(int(min(max(left, 1), at_once)), history)


class Tilings:
    """Like parts are tuned once. Each gets the budget's trials, while its time lasts."""

    def __init__(self, options: Options, budget: Budget, timer: KernelTimer) -> None:
        self.target = options.target
        self._options = options
        self._budget = budget
        self._timer = timer
        self._ranker = Ranker(open_model(options.model, self.target, options.seed), self.target)
        self._tasks: dict[str, _Task | None] = {}
        self._earlier = defaultdict[str, list[Record]](list)
        for record in make_logs(options, [])[0].useful():
            self._earlier[record.workload].append(record)

    def tune(self, parts: Iterable[FusedKernel], legally: bool) -> None:
        """All at once, to keep the workers busy. Unless `legally`, the compiler is not asked."""
        tasks = list(filter(None, dict.fromkeys(map(self._task, parts))))
        while True:
            self._search(tasks)
            leading = [(task, task.leader) for task in tasks if task.leader and not task.legal]
            if not (legally and leading):
                return
            refusals = self._timer.refusals([_nest(each) for _, each in leading])
            for (task, candidate), refusal in zip(leading, refusals, strict=True):
                if refusal:
                    task.add(candidate, refusal)
                task.legal = None if refusal else candidate

    def time_us(self, part: FusedKernel) -> float | None:
        task = self._tasks[part.fingerprint]
        return task.history.record_of(task.leader).latency_us if task and task.leader else None

    def program(self, part: FusedKernel) -> Nest:
        task = self._tasks[part.fingerprint]
        assert task and task.leader
        return _nest(task.leader)

    def failure(self, part: FusedKernel) -> str:
        """Why it has no kernel that is legal, if it has none."""
        if (task := self._tasks[part.fingerprint]) is None:
            return "no tiling suits the way that its operands lie"
        return "" if task.legal else [str(task.space.default.excess()), *task.failures][-1]

    def _search(self, tasks: list[_Task]) -> None:
        budget = self._budget
        at_once = _ROUND_OF_ESTIMATES if self._timer.source is Source.ESTIMATED else _ROUND
        while True:
            trials = budget.trials if time.monotonic() < budget.end else 0
            if not (
                proposed := [(task, c) for task in tasks for c in task.proposals(trials, at_once)]
            ):
                return
            for at, outcome in self._timer.time([(t.space.part, _nest(c)) for t, c in proposed]):
                proposed[at][0].add(proposed[at][1], outcome)
                budget.used_trials += 1
            tasks = list(dict(proposed))

    def _task(self, part: FusedKernel) -> _Task | None:
        if part.fingerprint not in self._tasks:
            self._tasks[part.fingerprint] = None
            if sketches := tuple(part_sketches(part.plain, self.target)):
                space = _PartSpace(part.plain, self.target, sketches)
                logs = make_logs(self._options, [space.spec])
                found = self._earlier[space.spec] + [r for log in logs[1:] for r in log.useful()]
                history = History(space, self._timer.source, logs, found)
                self._tasks[part.fingerprint] = _Task(
                    space, history, self._ranker, self._options.seed
                )
        return self._tasks[part.fingerprint]


def _share_that_fits(refusal: str) -> float:
    found = re.search(r"needs ([\d.]+) KiB of ([\d.]+)", refusal)
    return min(float(found[2]) / float(found[1]), _NARROWING) if found else _NARROWING


def _nest(candidate: Candidate) -> Nest:
    assert isinstance(candidate.program, Nest)
    return candidate.program
