"""Search each part's tiling: the cost model proposes, and the device or its stand-in times."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nltsp.log import RecordLog
from nltsp.models.files import open_model
from nltsp.nest import Nest
from nltsp.outcome import Outcome, Source, Status
from nltsp.record import Record
from nltsp.sketch import Candidate, Sketch
from nltsp.target import Target
from tuner.budget import Budget
from tuner.evolution import Evolution
from tuner.folder import make_logs
from tuner.fusion.part import Part
from tuner.history import History
from tuner.ranking import Ranker
from tuner.request import Options
from tuner.rules.ascend_parts import part_sketches
from tuner.space import Sketches

_ROUND = 4
# The first tiling that works will do for a part that takes less time than a launch.
_SHORT_US = 4.0
_MAX_REFUSED = 6


class Timer(Protocol):
    source: Source

    def time(self, programs: Sequence[tuple[Part, Nest]]) -> Iterator[tuple[int, Outcome]]: ...

    def refusals(self, programs: Sequence[Nest]) -> list[Outcome | None]:
        """The compiler's, where timing has not asked it already."""


@dataclass(frozen=True)
class _PartSpace(Sketches):
    part: Part
    target: Target
    sketches: tuple[Sketch, ...]

    @property
    def spec(self) -> str:
        return f"part:{self.part.fingerprint}"


@dataclass
class _Task:
    part: Part
    space: Sketches
    history: History
    evolution: Evolution
    legal: Candidate | None = None
    is_spent: bool = False


class Tilings:
    """Like parts are tuned once. Each gets the budget's trials, while its time lasts."""

    def __init__(self, options: Options, budget: Budget, timer: Timer) -> None:
        self.target, self._options, self._budget, self._timer = (
            options.target,
            options,
            budget,
            timer,
        )
        self._ranker = Ranker(
            open_model(options.model, options.target, options.seed), options.target
        )
        self._rng, self._tasks = np.random.default_rng(options.seed), dict[str, _Task | None]()
        self._earlier = defaultdict[str, list[Record]](list)
        for record in make_logs(options, [])[0].read():
            self._earlier[record.workload].append(record)

    @property
    def records(self) -> list[Record]:
        return [r for task in self._tasks.values() if task for r in task.history.new]

    def tune(self, parts: Iterable[Part], legally: bool) -> None:
        """All at once, to keep the workers busy. Unless `legally`, the compiler is not asked."""
        found = {part.fingerprint: self._task(part) for part in parts}
        tasks = [task for task in found.values() if task]
        while True:
            while proposed := [(task, each) for task in tasks for each in self._proposals(task)]:
                programs = [(task.part, _nest(each)) for task, each in proposed]
                for at, outcome in self._timer.time(programs):
                    proposed[at][0].history.add(proposed[at][1], outcome)
                    self._budget.used_trials += 1
            leading = [(t, c) for t in tasks if legally and not t.legal for c in t.history.best(1)]
            if not leading:
                return
            refusals = self._timer.refusals([_nest(each) for _, each in leading])
            for (task, candidate), refusal in zip(leading, refusals, strict=True):
                if refusal:
                    task.history.add(candidate, refusal)
                task.legal = None if refusal else candidate

    def time_us(self, part: Part) -> float | None:
        task = self._tasks[part.fingerprint]
        return task.history.best_us if task else None

    def program(self, part: Part) -> Nest:
        task = self._tasks[part.fingerprint]
        assert task
        return _nest(task.legal or task.history.best(1)[0])

    def failure(self, part: Part) -> str:
        """Why it has no kernel that is legal, if it has none."""
        if (task := self._tasks[part.fingerprint]) is None:
            return "its operands do not lie as the cube needs them"
        reasons = [record.outcome.reason for record in _failed(task)]
        return (
            "" if task.legal else next(reversed(reasons), None) or str(task.space.default.excess())
        )

    def _task(self, part: Part) -> _Task | None:
        if part.fingerprint not in self._tasks:
            self._tasks[part.fingerprint] = None
            if sketches := tuple(part_sketches(part.plain, self.target)):
                space = _PartSpace(part, self.target, sketches)
                logs: list[RecordLog] = make_logs(self._options, [space.spec])
                found = self._earlier[space.spec] + [r for log in logs[1:] for r in log.read()]
                history = History(space, self._timer.source, logs, found)
                evolution = Evolution(sketches, self._ranker, self._rng)
                self._tasks[part.fingerprint] = _Task(part.plain, space, history, evolution)
        return self._tasks[part.fingerprint]

    def _proposals(self, task: _Task) -> list[Candidate]:
        history, default, best_us = task.history, task.space.default, task.history.best_us
        if task.legal or task.is_spent or len(_failed(task)) >= _MAX_REFUSED:
            return []
        if default.key not in history.tried and not default.excess():
            return [default]
        if best_us is None and (refused := self._smaller(task)):
            return refused
        left = self._budget.trials - len(history.tried) + len(_failed(task))
        if best_us and (best_us < _SHORT_US or left <= 0 or time.monotonic() > self._budget.end):
            return []
        if len(history.new) >= _ROUND:
            self._ranker.model.update(history.records)
        found = task.evolution.finalists(int(min(max(left, 1), _ROUND)), history)
        task.is_spent = not found
        return found

    def _smaller(self, task: _Task) -> list[Candidate]:
        """After a tiling is refused, the next has at most two thirds of its block."""
        if not (failed := _failed(task)):
            return []
        last = task.space.rebuild(failed[-1])
        for at, hole in enumerate(last.sketch.holes) if last else ():
            assert last
            for size in [size for size in hole.choices if 3 * size <= 2 * last.values[at]][-1:]:
                smaller = Candidate(last.sketch, (*last.values[:at], size, *last.values[at + 1 :]))
                if smaller.key not in task.history.tried:
                    return [smaller]
        return []


def _failed(task: _Task) -> list[Record]:
    return [record for record in task.history.records if record.outcome.status is not Status.OK]


def _nest(candidate: Candidate) -> Nest:
    assert isinstance(candidate.program, Nest)
    return candidate.program
