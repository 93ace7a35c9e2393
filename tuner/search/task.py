"""`Task`: one search among the many of a run, with what the scheduler needs to know of it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from pathlib import Path

from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate
from tuner.backends.sketches import carried_over
from tuner.search import store
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.search import MAX_FAILURES, Search

GUESSES = 3
_AHEAD = 0.99


class Task:
    """A computation that a run needs `count` times, and the search for its kernel.

    `begin` gives it its `search` and its `history`. A task that `is_plain` runs as plain loops,
    and never gets them. A task `is_open` while further rounds may help it.

    `gains` has the share of its time that each round took off, and `seconds` is how long the
    rounds took. Its `twins`, of which it is one, have the same sizes and sketches, and differ
    mostly in an epilogue. Its first round also tries the best of like workloads in the `store`.
    Its `kin`, of which it is one too, measure the same programs at other sizes. Its time counts
    `weight` times toward the run's.
    """

    search: Search

    def __init__(self, spec: str, flops: int = 0, count: int = 1, store: Path | None = None):
        self.spec, self.flops, self.count, self._store = spec, flops, count, store
        self.history: History | None = None
        self.is_open = self.is_plain = False
        self.gains, self.seconds = list[float](), 0.0
        self.twins: list[Task] = [self]
        self.kin: Sequence[Task] = [self]
        self.weight: float = count
        self._likeness: object = None

    def begin(self, search: Search, others: Sequence[Task] = ()) -> None:
        """Take up a search, and join the twins that are among the `others`."""
        self.search, self.history, self.is_open = search, search.history, True
        self._likeness = self.spec.partition("id=")[0], self._kind_of_space()
        self.twins = next((t.twins for t in others if t._likeness == self._likeness), [])
        self.twins.append(self)

    def prepare(self, others: Sequence[Task]) -> None:
        """Do what can be done before any task starts. The `others` have been prepared."""

    def start(self, trials: int, others: Sequence[Task]) -> None:
        """Make the task's first trials, at most so many. The `others` have already started."""

    @property
    def best_us(self) -> float:
        """The least time that is known for one call of its kernel, or 0."""
        return (self.history and self.history.best_us) or 0

    @property
    def stake(self) -> float:
        """How much of the run's result depends on this task. For a network, in microseconds."""
        return self.weight * self.best_us

    @property
    def leader(self) -> Candidate | None:
        """The candidate that it would take now."""
        return next(iter(self.search.history.best(1)), None)

    @property
    def favourite(self) -> Candidate | None:
        """The candidate that other tasks should start from."""
        return self.leader

    @property
    def records(self) -> list[Record]:
        """The trials of this run."""
        return self.history.new if self.history else []

    @property
    def round_size(self) -> int:
        return self.search.device.batch_size

    def wants_a_round(self, budget: Budget) -> bool:
        return self.is_open and budget.remains()

    def proposals(self) -> list[Candidate]:
        """The candidates of a round that is measured together with those of other tasks."""
        found = self.search.propose(self.round_size)
        self.is_open = bool(found)
        return found

    def step(self, others: Sequence[Record], similar: Sequence[Sequence[Record]]) -> None:
        """One round. The model learns from `others` too, and the best of `similar` are tried."""
        search, start, before = self.search, time.monotonic(), self.search.history.best_us
        if not self.gains:
            similar = [*similar, *self._similar_in_store()]
        self._suggest(similar)
        self.is_open = search.step(self.round_size, others) and self._goes_on()
        self.gains.append(1 - (search.history.best_us or 1) / before if before else 0)
        for other in (*self.twins, *self.kin) if self.gains[-1] else ():
            if other is not self and (leader := self.leader):
                other.try_like(leader)
        self.seconds += time.monotonic() - start

    def try_like(self, other: Candidate) -> None:
        """Make a trial of another task's candidate, if it is new here and the budget allows."""
        if self.is_open and (untried := self._untried(other)[: self.search.budget.allow(1)]):
            self.search.measure(untried, self.search.budget.deadline)
            self._goes_on()

    def time_us_like(self, other: Candidate) -> float | None:
        """The time here of one of its kin's programs, if that is known.

        The leader may have won a race that put its trial right, so nothing counts as faster.
        """
        if (own := self._like(other)) is None:
            return None
        if self.leader and own.key == self.leader.key:
            return _AHEAD * self.best_us
        return self.search.history.time_us_of(own)

    def _suggest(self, similar: Sequence[Sequence[Record]]) -> None:
        self.search.suggest(similar)

    def _kind_of_space(self) -> object:
        """What twins have in common, beside their sizes."""
        return [sketch.name for sketch in self.search.space.sketches]

    def _goes_on(self) -> bool:
        """Take in the latest trials, and say whether further rounds have any hope."""
        return bool(self.best_us) or len(self.records) < MAX_FAILURES

    def _similar_in_store(self) -> list[list[Record]]:
        return store.similar(self._store, self.search.space, self.search.device.source)

    def _borrowed(self, from_kin: bool) -> list[Candidate]:
        """The favourite of a twin or of one of its kin, or else a hint from the records, if any."""
        lenders = [self.twins[0], *(self.kin if from_kin else ())]
        leaders = [task.favourite for task in lenders if task is not self and task.history]
        found = [own for each in leaders if each for own in self._untried(each)]
        return found[:1] or self.search.history.hints

    def _try_first(self, guesses: Sequence[Candidate], trials: int) -> list[Candidate]:
        """Try the first guess, and then the default. Returns those left over.

        Once the time is up there are no trials.
        """
        search, history, default = self.search, self.search.history, self.search.space.default
        ordered = guesses if default.excess() else [*guesses[:1], default, *guesses[1:]]
        untried = [*{each.key: each for each in ordered if each.key not in history.tried}.values()]
        trials = 0 if search.budget.is_late else trials
        search.measure(untried[:trials], math.inf)
        return untried[trials:]

    def _like(self, other: Candidate) -> Candidate | None:
        """The legal candidate of this task that has another's decisions, or the nearest."""
        named = (s for s in self.search.space.sketches if s.name == other.sketch.name)
        own = next((carried_over(other.decisions, sketch) for sketch in named), None)
        return None if own is None or own.excess() else own

    def _untried(self, other: Candidate) -> list[Candidate]:
        own = self._like(other)
        return [own] if own and own.key not in self.search.history.tried else []
