"""The search: evolve on the model, measure the most promising, learn from them, and repeat."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from measure.device import Device, WorksAhead
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.program import Program
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.record import Record
from nltsp.records.tasks import learn, tasks_of
from nltsp.schedule.sketch import Candidate, evaluate_together
from tuner.backends.sketches import carried_over
from tuner.backends.space import Space
from tuner.search.budget import Budget
from tuner.search.descent import neighbours
from tuner.search.evolution import Evolution
from tuner.search.history import History
from tuner.search.ranking import Ranker

# The share of the budget after which descent around the best takes over from evolution.
_DESCENT_FROM = 0.65
_FINALISTS, _MAX_REJECTED = 27, 6
# Only a program within this factor of the best may be the best after all.
_CONTENDING = 1.25
# With this many failures and nothing that works, the cause is not in the candidates.
_MAX_FAILURES = 36
_HINTS_FROM_EACH = 2
_LOOKS = 4


class Search:
    """`on_trial` is called after each trial."""

    def __init__(
        self,
        space: Space,
        ranker: Ranker,
        device: Device[Program],
        history: History,
        budget: Budget,
        seed: int,
        on_trial: Callable[[], None] = lambda: None,
    ) -> None:
        self._space, self._ranker, self._device = space, ranker, device
        self._history, self._budget, self._on_trial = history, budget, on_trial
        cold = isinstance(own := space.workload.algorithm, Algorithm) and own.cold
        self._evolution = Evolution(space.sketches, ranker, np.random.default_rng(seed), cold)
        # The model may never have seen the kind of sketch that is best.
        self._hints = [each for each in space.by_estimate()[:1] if each.key != space.default.key]
        self._under_way: list[Candidate] = []

    def start_from(self, similar: Sequence[Sequence[Record]]) -> None:
        """Learn from other workloads' records, each fastest first, and try their best early."""
        model = self._ranker.model
        tasks = [model.examples(task) for each in reversed(similar) for task in tasks_of(each)]
        for _ in tasks:
            model.adapt(tasks)
        self.suggest(similar)

    def suggest(self, similar: Sequence[Sequence[Record]]) -> None:
        """The same, with no learning."""
        sketches = {sketch.name: sketch for sketch in self._space.sketches}
        for records in similar:
            best = [record for record in records if record.sketch in sketches][:_HINTS_FROM_EACH]
            hints = [carried_over(record.decisions, sketches[record.sketch]) for record in best]
            self._hints += [hint for hint in hints if not hint.excess()]

    def run(self) -> str:
        """Search until the budget or the space is spent, and say which."""
        try:
            return self._rounds()
        except KeyboardInterrupt:
            if self._under_way:
                self.measure([], deadline=0)  # What has finished is kept.
            raise

    def _rounds(self) -> str:
        history, budget, device = self._history, self._budget, self._device
        stopped, idle = "", False
        while not (stopped or idle) and (
            budget.remains() or (budget.allow(1) and not history.tried)
        ):
            batch = device.batch_size
            # Later rounds teach the model less, so it is consulted less often.
            batch += batch // 2 * (budget.used_trials > 4 * batch)
            before = budget.used_trials + len(self._under_way)
            if not self.step(
                batch, backlog=device.backlog if isinstance(device, WorksAhead) else 0
            ):
                stopped = "every legal candidate in the space has been tried"
            elif history.best_us is None and budget.used_trials >= _MAX_FAILURES:
                return f"the first {budget.used_trials} candidates all failed"
            idle = budget.used_trials + len(self._under_way) == before
            idle |= len(self._under_way) >= budget.trials - budget.used_trials
        if self._under_way:
            self.measure([], self._deadline())
        return stopped or ("the time is up" if budget.allow(1) else "the trials are spent")

    def step(self, count: int, others: Sequence[Record] = (), backlog: int = 0) -> bool:
        """One round, in which the model learns from `others` too. False if the space is spent."""
        learn(self._ranker.model, [*others, *self._history.records])
        busy = len(self._under_way)
        if finalists := self._propose(self._budget.allow(count + busy) - busy):
            self.measure(finalists, self._deadline(), backlog)
        return bool(finalists)

    def guesses(self, count: int) -> list[Candidate]:
        """The model's first choices among what is untried."""
        return self._evolution.finalists(count, self._history)

    def measure(self, candidates: list[Candidate], deadline: float, backlog: int = 0) -> None:
        """With a `backlog`, so many may still be under way when it returns."""
        history, budget = self._history, self._budget
        scheduled = self._under_way + [each for each in candidates if self._schedule(each)]
        waiting = dict(enumerate(scheduled))
        outcomes = self._device.measure([c.program for c in scheduled], history.best_us, deadline)
        try:
            for at, outcome in outcomes if len(waiting) > backlog else ():
                self._count(waiting.pop(at), outcome)
                if backlog and len(waiting) <= backlog:
                    break
                if history.best_us and not budget.remains() and self._device.may_abandon:
                    break
        except KeyboardInterrupt:
            self._under_way = [*waiting.values()] if isinstance(self._device, WorksAhead) else []
            raise
        self._under_way = [*waiting.values()] if len(waiting) <= backlog else []
        history.tried.update(each.key for each in self._under_way)

    def choose(self, seconds: float) -> tuple[Candidate, Outcome] | None:
        """The winner, judged again with care. With no trial to go by, the model's first choice."""
        history = self._history
        while finalists := self._finalists():
            outcomes = self._device.choose([c.program for c in finalists], seconds)
            for at, outcome in outcomes.items():
                if outcome.status is not Status.OK:
                    history.add(finalists[at], outcome)
            for at, outcome in outcomes.items():
                if outcome.status is Status.OK:
                    return finalists[at], outcome
            if len(history.new) - self._budget.used_trials >= _MAX_REJECTED:
                break
        return None

    def runners_up(self, winner: Candidate, count: int) -> list[tuple[Candidate, Outcome]]:
        """The next best, each after a short check, for as long as the budget allows."""
        history, found = self._history, list[tuple[Candidate, Outcome]]()
        ranked = history.best(count + 1)
        if self._device.source is Source.PREDICTED:
            ranked = self._evolution.finalists(count + 1, history)
        for candidate in [each for each in ranked if each.key != winner.key][:count]:
            if time.monotonic() > self._budget.end:
                break
            (outcome,) = self._device.choose([candidate.program], 0).values()
            if outcome.status is Status.OK:
                found.append((candidate, outcome))
            else:
                history.add(candidate, outcome)
        return found

    def _deadline(self) -> float:
        return self._budget.deadline if self._history.best_us else self._budget.grace

    def _propose(self, count: int) -> list[Candidate]:
        history, default = self._history, self._space.default
        if default.key not in history.tried and not default.excess():
            return [default]
        first = [hint for hint in self._hints if hint.key not in history.tried][: count // 2]
        first = history.hints + first
        if self._budget.progress > _DESCENT_FROM:
            first += neighbours(self._space.sketches, self._ranker, history, count)
        if len(first) < count // 2 + 1:
            first += self._evolution.finalists(count, history)
        evaluate_together(first)
        return list({candidate.key: candidate for candidate in first}.values())[:count]

    def _schedule(self, candidate: Candidate) -> bool:
        try:
            return candidate.program is not None
        except Exception as error:  # One candidate's fault must not end the run.
            reason = f"while scheduling: {type(error).__name__}: {error}"
            self._count(candidate, Outcome(Status.BUILD_ERROR, self._device.source, reason=reason))
            return False

    def _count(self, candidate: Candidate, outcome: Outcome) -> None:
        self._history.add(candidate, outcome)
        self._budget.used_trials += 1
        self._on_trial()

    def _finalists(self) -> list[Candidate]:
        if best := self._history.best(_FINALISTS, within=_CONTENDING) + self._history.hints:
            return best
        if self._budget.trials:
            return []
        source = self._device.source
        count = self._device.batch_size if source in (Source.PREDICTED, Source.ESTIMATED) else 1
        # With no trial to put it right, the model gets a longer look.
        for _ in range(_LOOKS if not self._history.new else 1):
            found = self._evolution.finalists(count, self._history)
        if source is Source.ESTIMATED and (ranked := self._space.by_estimate(found)):
            return [c for c in ranked if c.key not in self._history.tried]
        return found
