"""One task of a network: all its layers that compute alike, and the search for their kernel."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from measure.device import BuildsAhead, Device
from nltsp.ir.program import Program
from nltsp.outcome import Outcome, Status
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from nltsp.schedule.apply import schedule
from nltsp.schedule.sketch import Candidate
from nltsp.schedule.steps import CacheWrite
from tuner.algorithms import winograd
from tuner.backends.backend import RuleOptions
from tuner.backends.sketches import Recipe, is_carried_over, without_id
from tuner.backends.space import LazySpace, Space
from tuner.graph.layers import is_move
from tuner.graph.recurrent.cells import RECURRENCE
from tuner.report.results import NO_TRIAL
from tuner.search import store
from tuner.search.history import History
from tuner.search.task import GUESSES, Task
from tuner.session.memory.rooms import MemoryLimit
from tuner.session.network.first_choice import FirstChoice, key_of
from tuner.session.ranges.packing import Packing, confined
from tuner.session.session import Session
from tuner.session.winograd.repair import with_a_repair
from tuner.session.winograd.watching import is_winograd
from tuner.workloads.workload import Irregular, Workload

_ROUND, _LIKELY_ROUNDS = 8, 3
_FINALISTS, _CONTENDING = 12, 1.3


class LayerTask(Task):
    """A task of a network that is linked. From its start it has a kernel that works.

    `winner` is that kernel, or None while the task runs as plain loops. The kernel fits within any
    `limit` on memory, and uses none of the algorithms that are `barred`. Unless the run
    `searches_on`, a task that any network has chosen a kernel for `is_stored`, and takes that.
    """

    def __init__(
        self,
        session: Session,
        workload: Workload,
        count: int,
        device: Device[Any],
        searches_on: bool,
        limit: MemoryLimit | None,
        barred: frozenset[str],
    ) -> None:
        super().__init__(workload.spec, workload.problem.flops, count, session.setup.store)
        self.workload, self._session, self._device = workload, session, device
        self._searches_on, self._limit, self._barred = searches_on, limit, barred
        self.is_plain = isinstance(workload.algorithm, Irregular) or is_move(workload)
        self.winner: Candidate | None = None
        self.outcome: Outcome | None = None
        self.is_stored = self._is_settled = False
        self._lazy: LazySpace | None = None
        self._guesses, self._has_all = list[Candidate](), False
        self._key: object = None  # That of its first choice in the cache, if it may have one.
        self._packings: Collection[Packing] = ()
        self._spent, self._verdicts, self._fault = list[Record](), dict[int, Outcome](), ""

    def prepare(self, others: Sequence[Task]) -> None:
        """Open the search. Unless a kernel is on record, guess one, and have it built meanwhile."""
        if isinstance(self.workload.algorithm, Irregular):
            self._fault = self.workload.algorithm.reason
        if self.is_plain:
            return
        session, (logs, found) = self._session, self._on_record()
        session.on_stage(f"choosing a kernel for {self.workload.label}")
        self._has_all = bool(self._limit or self._packings)
        self._key = None if found or self._has_all else key_of(session, self.workload, self._barred)
        remembered = FirstChoice.recalled(self._key) if self._key else None
        named = {record.sketch for record in found} | {remembered.sketch if remembered else ""}
        space = self._space_of(lambda recipe: self._has_all or recipe.name in named)
        history = History(space, self._device.source, logs, [r for r in found if r.chosen])
        self.is_stored = bool(history.chosen) and not self._searches_on
        if not self.is_stored:
            history = History(space, self._device.source, logs, found)
        self.begin(session.new_search(space, self._device, history), others)
        self.is_open, self._guesses = not self.is_stored, []
        if remembered and (candidate := remembered.among(space)):
            self._guesses = [candidate]
            if not session.budget.trials:
                self.winner, self.outcome = candidate, remembered.outcome
        elif not self._best_known(history):
            self._guesses = self._guessed()
        if self._guesses and not self.winner and isinstance(self._device, BuildsAhead):
            with suppress(Exception):  # Its trial records a fault in the scheduling.
                self._device.build_ahead(self._guesses[0].program)

    def start(self, trials: int, others: Sequence[Task]) -> None:
        """Get a kernel: the best on record, a twin's, the model's guess or the default."""
        if not (self.is_plain or self._goes_on()):
            self._session.on_stage(f"building and checking {self.workload.label}")
            self._guess(trials)

    def step(self, others: Sequence[Record], similar: Sequence[Sequence[Record]]) -> None:
        """The first rounds keep to the likely sketches, unless those have nothing left to try."""
        is_early = len(self.gains) < _LIKELY_ROUNDS
        self._widen(lambda recipe: recipe.is_likely or not is_early)
        self._has_all |= not is_early
        super().step(others, similar)
        self.is_open |= not self._has_all

    def _on_record(self) -> tuple[list[RecordLog], list[Record]]:
        """The logs that trials go to, and the records that may be of this task."""
        session, setup, spec = self._session, self._session.setup, self.spec
        logs = [session.log]
        if setup.store:
            logs.append(RecordLog(store.log_path(setup.store, spec)))
        akin = [name for name in session.earlier if without_id(name) == without_id(spec)]
        found = [record for name in akin for record in session.earlier[name]]
        stored = [record for log in logs[1:] for record in log.useful()]
        is_known = any(record.target.identity == setup.target.identity for record in stored)
        found += stored if is_known else store.under_former_names(setup.store, spec)
        return logs, found + self._spent

    def _space_of(self, is_wanted: Callable[[Recipe], bool]) -> Space:
        """The wanted sketches, within the task's limits. Each is derived once for all kin."""
        if self._lazy is None:
            setup = self._session.setup
            known = (task._lazy for task in self.kin if isinstance(task, LayerTask) and task._lazy)
            options = RuleOptions(setup.options.winograd, True, self._barred)
            self._lazy = next(known, None) or LazySpace(self.workload, setup.target, options)
        space = self._lazy.of(lambda each: each.family not in self._barred and is_wanted(each))
        space = with_a_repair(space).at(self.workload)
        space = self._limit.confined(space) if self._limit else space
        return confined(space, self._packings) if self._packings else space

    def _widen(self, is_wanted: Callable[[Recipe], bool]) -> None:
        """Add these sketches to the search."""
        own = {sketch.name: sketch for sketch in self.search.space.sketches}
        if not self._has_all:
            space = self._space_of(lambda each: each.name not in own and is_wanted(each))
            if new := [sketch for sketch in space.sketches if sketch.name not in own]:
                self.search.move_to(space := replace(space, sketches=(*own.values(), *new)))
                self.search.history.widen(space)

    def _like(self, other: Candidate) -> Candidate | None:
        if all(sketch.name != other.sketch.name for sketch in self.search.space.sketches):
            self._widen(lambda recipe: recipe.name == other.sketch.name)
        return super()._like(other)

    def _suggest(self, similar: Sequence[Sequence[Record]]) -> None:
        winners = {record.sketch for records in similar for record in records[:1]}
        self._widen(lambda recipe: recipe.name in winners)
        super()._suggest(similar)

    def _kind_of_space(self) -> object:
        """The size of the input tells a layer from one with the same results and another stride."""
        sketches = self._lazy and [each.name for each in self._lazy.recipes]
        return sketches, self._barred, [each.size for each in self.workload.problem.inputs[:1]]

    def _guessed(self) -> list[Candidate]:
        """A twin's favourite, or the model's first choices. Once the time is up it is not asked."""
        budget = self._session.budget
        if (borrowed := self._borrowed(budget.trials > 0 or budget.is_late)) or budget.is_late:
            return borrowed
        self._widen(lambda recipe: recipe.is_likely)
        if not (choices := self.search.first_choices(GUESSES)):
            self._widen(lambda _: True)
        return choices or self.search.first_choices(GUESSES)

    @property
    def favourite(self) -> Candidate | None:
        known = self.history and self._best_known(self.history)
        return self.winner or (known[0] if known else next(iter(self._guesses), None))

    @property
    def leader(self) -> Candidate | None:
        return self.winner

    @property
    def round_size(self) -> int:
        return self._device.batch_size if self._session.setup.remote else _ROUND

    @property
    def program(self) -> Program:
        if self.winner:
            return self.winner.program
        algorithm = self.workload.unsized.algorithm
        if isinstance(algorithm, Irregular):
            from tuner.graph import opaque  # It imports TVM.

            return opaque.program_of(algorithm, self._session.setup.target.vector_bytes)
        sums = [stage for stage in algorithm.stages if stage.reduce]
        steps = tuple(CacheWrite(stage.name, stage.reduce[0].name) for stage in sums)
        return schedule(algorithm, steps).fill({})

    @property
    def best_us(self) -> float:
        return super().best_us or (self.outcome and self.outcome.latency_us) or 0

    @property
    def records(self) -> list[Record]:
        return self._spent + super().records

    @property
    def untuned(self) -> str:
        """The reason that this task was not tuned, or an empty string."""
        if self.winner is None or self.history is None:
            if self._fault == RECURRENCE:
                return "a recurrent layer's steps have one fixed kernel"
            return (
                "" if is_move(self.workload) else f"it runs as plain loops, because {self._fault}"
            )
        return "" if self.history.chosen or self.history.best_us else NO_TRIAL

    def finalists(self) -> list[Candidate]:
        """The kernels to race: the winner so far, and rivals only if there is something new."""
        if not (self.winner and self.history):
            return []
        if self._is_settled or (self.history.chosen and not self.records):
            return [self.winner]
        every = [self.winner, *(self.history.chosen or ())[:1]]
        every += self.history.best(_FINALISTS, _CONTENDING)
        return [*{each.key: each for each in every if self._fits(each)}.values()]

    def kernels(self) -> list[tuple[MemoryLimit, float, Candidate]]:
        """What each of its kernels needs, and its time, the fastest first."""
        if not (self.winner and (history := self.history) and self._limit):
            return []
        tops = self._limit.tops
        if self._is_settled:
            return [(MemoryLimit.of(self.winner, tops), self.best_us, self.winner)]
        timed = [
            (c, history.record_of(c).latency_us or 0) for c in history.best(len(history.tried))
        ]
        return [
            (MemoryLimit.of(c, tops), us, c) for c, us in timed or [(self.winner, self.best_us)]
        ]

    def shrink(self, limit: MemoryLimit, winner: Candidate) -> None:
        """Keep to a lower limit after the search, if need be with this one of its `kernels`."""
        self._limit = limit
        if self.history and not self._fits(self.winner or winner):
            self.winner, self.outcome = winner, self.history.record_of(winner).outcome

    def _fits(self, candidate: Candidate) -> bool:
        return not (limit := self._limit) or limit.holds(MemoryLimit.of(candidate, limit.tops))

    @property
    def uses_winograd(self) -> bool:
        return self.winner is not None and is_winograd(self.winner.sketch)

    def forgo_winograd(self) -> None:
        """Go on with the other algorithms, and with what is known of their kernels."""
        families = frozenset(winograd.NAMES.values())
        if self._lazy and any(each.family in families for each in self._lazy.recipes):
            self._barred = families
        if self.history and any(map(is_winograd, self.search.space.sketches)):
            self._packings = ()
            self._start_again([])

    def keep_to(self, packings: Collection[Packing], others: Sequence[Task]) -> None:
        """Go on with only the programs that pack the weights in one of these ways."""
        if self.winner and not self._is_settled:
            self._packings = packings
            self._start_again([task for task in others if task is not self])

    def _start_again(self, others: Sequence[Task]) -> None:
        self._spent, self.winner, self._is_settled = self.records, None, False
        self.twins.remove(self)
        self.prepare(others)
        self.start(0, others)

    def use_default(self) -> bool:
        """Settle on the default schedule. False if it has that already, or cannot have it."""
        if not self.winner or (default := self.search.space.default).key == self.winner.key:
            return False
        if default.excess() or not self._fits(default):
            return False
        for _, outcome in self._device.measure([default.program], None, math.inf):
            if outcome.status is Status.OK:
                self.winner, self.outcome = default, outcome
                self.is_open, self._is_settled = False, True
        return self._is_settled

    def finish(self, latency_us: float, remember: bool) -> Record | None:
        """The winner's record, with its time in the network. Later runs may `remember` it."""
        if not (self.winner and self.history and self.outcome):
            return None
        outcome = replace(self.outcome, times_us=(float(f"{latency_us:.5g}"),))
        if remember and not self.untuned:
            # A choice that was not free is no guide for a network with other weights or limits.
            is_free = self._limit is None and not (self._barred or self._is_settled)
            self.history.choose(self.winner, outcome, everywhere=is_free)
        return self.history.record(self.winner, outcome)

    def _goes_on(self) -> bool:
        """Take the best that is known as the winner, and say whether there is one."""
        assert self.history
        while known := self._best_known(self.history):
            candidate, record = known
            if not is_carried_over(record, candidate):
                self.winner, self.outcome = candidate, record.outcome
                break
            if (outcome := self._verdict(candidate)).status is Status.OK:
                self.winner, self.outcome = candidate, outcome
                break
            self.history.add(candidate, outcome)
        return self.winner is not None

    def _best_known(self, history: History) -> tuple[Candidate, Record] | None:
        if history.chosen and not self.records:
            return history.chosen
        return next(((best, history.record_of(best)) for best in history.best(1)), None)

    def _verdict(self, candidate: Candidate) -> Outcome:
        """Verify and time a winner that was carried over, once. It is not counted as a trial."""
        if candidate.key not in self._verdicts:
            ((_, outcome),) = self._device.measure([candidate.program], None, math.inf)
            self._verdicts[candidate.key] = outcome
        return self._verdicts[candidate.key]

    def _guess(self, trials: int) -> None:
        """Find a first kernel. Beyond the trials, a candidate is checked but not recorded."""
        untried = self._try_first(self._guesses or self._guessed(), trials)
        self._fault = "no candidate fits"
        for record in self.search.history.records:
            self._fault = f"every candidate failed ({record.outcome.reason})"
        for candidate in () if self._goes_on() else untried:
            for _, outcome in self._device.measure([candidate.program], None, math.inf):
                if outcome.status is Status.OK:
                    self.winner, self.outcome = candidate, outcome
                    # An earlier candidate may have failed by chance.
                    budget, is_first = self._session.budget, candidate is untried[0]
                    if self._key and is_first and not (budget.trials or budget.is_late):
                        FirstChoice.remember(self._key, candidate, outcome)
                    return
                self._fault = f"every candidate failed ({outcome.reason})"
