"""The search: evolve on the model, measure the most promising, learn from them, and repeat."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from measure.device import Device, WorksAhead
from nltsp.ir.program import Program
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.record import Record
from nltsp.records.tasks import learn, tasks_of
from nltsp.schedule.sketch import Candidate, evaluate_together
from tuner.backends.sketches import Sketches, carried_over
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
MAX_FAILURES = 36
_HINTS_FROM_EACH = 2
_LOOKS = 4


class Search:
    """The search for one task's fastest program. `on_trial` is called after each trial.

    `run` makes rounds until the budget is spent, and a scheduler makes one `step` at a time.
    Where many tasks are measured at once, each one's search is asked to `propose`, and is then
    told to `count` the outcomes.
    """

    def __init__(
        self,
        space: Sketches,
        ranker: Ranker,
        device: Device[Program],
        history: History,
        budget: Budget,
        seed: int,
        on_trial: Callable[[], None] = lambda: None,
    ) -> None:
        self.space, self._ranker, self.device = space, ranker, device
        self.history, self.budget, self._on_trial = history, budget, on_trial
        self._rng = np.random.default_rng(seed)
        self._evolution = Evolution(space.sketches, ranker, self._rng, space.is_cold)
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
        """Try the best of other workloads' records early, and learn nothing from them."""
        sketches = {sketch.name: sketch for sketch in self.space.sketches}
        for records in similar:
            best = [record for record in records if record.sketch in sketches][:_HINTS_FROM_EACH]
            self.hint(carried_over(record.decisions, sketches[record.sketch]) for record in best)

    def hint(self, candidates: Iterable[Candidate]) -> None:
        """Try these early, if they are legal."""
        self._hints += [each for each in candidates if not each.excess()]

    def run(self) -> str:
        """Search until the budget or the space is spent, and say which."""
        try:
            return self._rounds()
        except KeyboardInterrupt:
            if self._under_way:
                self.measure([], deadline=0)  # What has finished is kept.
            raise

    def _rounds(self) -> str:
        history, budget, stopped = self.history, self.budget, ""
        # However late it is, a search that has tried nothing gets its first round.
        while budget.remains() or (budget.allow(1) and not history.tried):
            begun = self._begun
            if not self.step(self._round_size, backlog=self._backlog):
                stopped = "every legal candidate in the space has been tried"
                break
            if history.best_us is None and budget.used_trials >= MAX_FAILURES:
                return f"the first {budget.used_trials} candidates all failed"
            if self._begun == begun or self._begun >= budget.trials:
                break
        if self._under_way:
            self.measure([], self._deadline())
        return stopped or budget.ending

    @property
    def _begun(self) -> int:
        """How many trials have finished or are under way."""
        return self.budget.used_trials + len(self._under_way)

    @property
    def _round_size(self) -> int:
        """The device's batch, and later half as much again, because late rounds teach less."""
        batch = self.device.batch_size
        return batch + batch // 2 if self.budget.used_trials > 4 * batch else batch

    @property
    def _backlog(self) -> int:
        """How many trials stay under way while the next round is chosen."""
        return self.device.backlog if isinstance(self.device, WorksAhead) else 0

    def step(self, count: int, others: Sequence[Record] = (), backlog: int = 0) -> bool:
        """One round, in which the model learns from `others` too. False if the space is spent."""
        self.learn(others)
        busy = len(self._under_way)
        if finalists := self.propose(self.budget.allow(count + busy) - busy):
            self.measure(finalists, self._deadline(), backlog)
        return bool(finalists)

    def learn(self, others: Sequence[Record] = ()) -> None:
        """Update the model with this task's records, and with those of `others`."""
        learn(self._ranker.model, [*others, *self.history.records])

    def propose(self, count: int, is_only_round: bool = False) -> list[Candidate]:
        """Up to `count` untried candidates: the default, then hints, descent and evolution.

        The default has a round to itself, and descent waits for the end of the budget. A run
        that has only one round, as a bundle has, takes some of each at once.
        """
        space, history = self.space, self.history
        first = (
            [] if space.default.key in history.tried or space.default.excess() else [space.default]
        )
        if first and not is_only_round:
            return first
        hints = [hint for hint in self._hints if hint.key not in history.tried][: count // 2]
        first = history.hints + first + hints
        if is_only_round:
            near = neighbours(space.sketches, self._ranker, history, count // 3)
            first = history.unverified + first + near
        elif self.budget.progress > _DESCENT_FROM:
            first += neighbours(space.sketches, self._ranker, history, count)
        if is_only_round or len(first) < count // 2 + 1:
            first += self._evolution.finalists(count, history)
        evaluate_together(first)
        return list({candidate.key: candidate for candidate in first}.values())[:count]

    def guesses(self, count: int, looks: int = 1) -> list[Candidate]:
        """The model's first choices among what is untried, after `looks` generations.

        Where times are estimates, the formulas rank these and each sketch's default.
        """
        for _ in range(looks):
            found = self._evolution.finalists(count, self.history)
        if self.device.source is Source.ESTIMATED and (ranked := self.space.by_estimate(found)):
            return [each for each in ranked if each.key not in self.history.tried]
        return found

    def first_choices(self, count: int) -> list[Candidate]:
        """As `guesses`, for much less work where there are many sketches."""
        return self._evolution.first_choices(count, self.history)

    def count(self, candidate: Candidate, outcome: Outcome) -> None:
        """Take the outcome of a trial."""
        self.note(candidate, outcome)
        self.budget.used_trials += 1
        self._on_trial()

    def note(self, candidate: Candidate, outcome: Outcome) -> None:
        """Record an outcome. A compiler's refusal may narrow the space."""
        self.history.add(candidate, outcome)
        if outcome.status is not Status.ILLEGAL:
            return
        if (space := self.space.narrowed(candidate, outcome.reason)) is not self.space:
            self.move_to(space)

    def move_to(self, space: Sketches) -> None:
        self.space = space
        self._evolution = Evolution(space.sketches, self._ranker, self._rng, space.is_cold)

    def measure(self, candidates: list[Candidate], deadline: float, backlog: int = 0) -> None:
        """Make a trial of each. Up to `backlog` of them may still be under way when it returns."""
        history, budget = self.history, self.budget
        scheduled = self._under_way + [each for each in candidates if self._schedule(each)]
        waiting = dict(enumerate(scheduled))
        outcomes = self.device.measure([c.program for c in scheduled], history.best_us, deadline)
        try:
            for at, outcome in outcomes if len(waiting) > backlog else ():
                self.count(waiting.pop(at), outcome)
                if backlog and len(waiting) <= backlog:
                    break
                if history.best_us and not budget.remains() and self.device.may_abandon:
                    break
        except KeyboardInterrupt:
            self._under_way = [*waiting.values()] if isinstance(self.device, WorksAhead) else []
            raise
        self._under_way = [*waiting.values()] if len(waiting) <= backlog else []
        history.tried.update(each.key for each in self._under_way)

    def choose(self, seconds: float, may_guess: bool = False) -> tuple[Candidate, Outcome] | None:
        """The winner, judged again with care, or None if nothing works.

        With no trial to go by, it is the model's first choice, if the caller says that it
        `may_guess` or the budget allows no trials.
        """
        rejected, may_guess = 0, may_guess or not self.budget.trials
        while rejected < _MAX_REJECTED and (finalists := self._finalists(may_guess)):
            outcomes = self.device.choose([c.program for c in finalists], seconds)
            for at, outcome in outcomes.items():
                if outcome.status is not Status.OK:
                    self.note(finalists[at], outcome)
                    rejected += 1
            for at, outcome in outcomes.items():
                if outcome.status is Status.OK:
                    return finalists[at], outcome
        return None

    def runners_up(
        self, winner: Candidate, count: int, until: float
    ) -> list[tuple[Candidate, Outcome]]:
        """The next best, each after a short check. No check starts later than `until`."""
        history, found = self.history, list[tuple[Candidate, Outcome]]()
        ranked = history.best(count + 1)
        if self.device.source is Source.PREDICTED:
            ranked = self._evolution.finalists(count + 1, history)
        for candidate in [each for each in ranked if each.key != winner.key][:count]:
            if time.monotonic() > until:
                break
            (outcome,) = self.device.choose([candidate.program], 0).values()
            if outcome.status is Status.OK:
                found.append((candidate, outcome))
            else:
                self.note(candidate, outcome)
        return found

    def _deadline(self) -> float:
        return self.budget.deadline if self.history.best_us else self.budget.grace

    def _schedule(self, candidate: Candidate) -> bool:
        try:
            return candidate.program is not None
        except Exception as error:  # One candidate's fault must not end the run.
            reason = f"while scheduling: {type(error).__name__}: {error}"
            self.count(candidate, Outcome(Status.BUILD_ERROR, self.device.source, reason=reason))
            return False

    def _finalists(self, may_guess: bool) -> list[Candidate]:
        history, source = self.history, self.device.source
        best = history.best(_FINALISTS, within=_CONTENDING) + history.hints
        if best or not may_guess:
            return best
        # With no trial to put it right, the model gets a longer look, if there is time for it.
        count = self.device.batch_size if source in (Source.PREDICTED, Source.ESTIMATED) else 1
        return self.guesses(count, 1 if history.new or self.budget.is_late else _LOOKS)
