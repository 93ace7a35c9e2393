"""One task of a network: all its layers that compute alike, and the search for their kernel."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from measure.device import Device
from nltsp.ir.program import Program
from nltsp.outcome import Outcome, Status
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from nltsp.schedule.apply import schedule
from nltsp.schedule.sketch import Candidate
from nltsp.schedule.steps import CacheWrite
from tuner.algorithms import winograd
from tuner.backends.sketches import carried_over, is_carried_over, without_id
from tuner.backends.space import Space
from tuner.graph import opaque
from tuner.graph.layers import is_move
from tuner.search import store
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.search.search import Search
from tuner.session.memory.rooms import MemoryLimit
from tuner.session.options import Options
from tuner.session.winograd.repair import with_a_repair
from tuner.session.winograd.watching import is_winograd
from tuner.workloads.workload import Irregular, Workload

BATCH = 8
_FINALISTS, _CONTENDING = 12, 1.3
_GUESSES = 3


@dataclass(frozen=True)
class Shared:
    """What the tasks have in common. `earlier` has what the run's own log held, by workload.

    Unless it `searches_on`, a run leaves alone a task that any network has chosen a kernel for.
    """

    options: Options
    log: RecordLog
    earlier: dict[str, list[Record]]
    ranker: Ranker
    budget: Budget
    searches_on: bool
    on_trial: Callable[[], None]


class Task:
    """`winner` is None while it runs as plain loops. `gains` has the share that each round won.

    `twins`, of which it is one, have the same sizes and sketches, and differ mostly in an epilogue.
    If it has a `room`, its kernel fits in that. It uses none of the algorithms that are `barred`.
    """

    def __init__(
        self,
        workload: Workload,
        count: int,
        device: Device[Any],
        shared: Shared,
        room: MemoryLimit | None,
        barred: frozenset[str],
    ) -> None:
        self.workload, self.count, self._device, self._shared = workload, count, device, shared
        self._room, self.is_plain = (
            room,
            isinstance(workload.algorithm, Irregular) or is_move(workload),
        )
        self.winner: Candidate | None = None
        self.outcome: Outcome | None = None
        self.history: History | None = None
        self.is_stored = self.is_open = self._is_settled = False
        self._barred, self._spent = barred, list[Record]()
        self.twins: list[Task] = [self]
        self._likeness: object = None
        self._verdicts: dict[int, Outcome] = {}
        self.gains, self.seconds, self._fault = list[float](), 0.0, ""

    def start(self, trials: int, others: Sequence["Task"]) -> None:
        """Get a kernel: the best on record, a twin's, the model's guess or the default."""
        shared, options, spec = self._shared, self._shared.options, self.workload.spec
        if isinstance(self.workload.algorithm, Irregular):
            self._fault = self.workload.algorithm.reason
        if self.is_plain:
            return
        logs = [shared.log, *[RecordLog(store.log_path(s, spec)) for s in [options.store] if s]]
        akin = [name for name in shared.earlier if without_id(name) == without_id(spec)]
        found = [record for name in akin for record in shared.earlier[name]]
        stored = [record for log in logs[1:] for record in log.useful()]
        is_known = any(record.target.identity == options.target.identity for record in stored)
        found += stored if is_known else store.under_former_names(options.store, spec)
        found += self._spent
        space = Space.of(self.workload, options.target, options.winograd)
        allowed = tuple(sketch for sketch in space.sketches if sketch.family not in self._barred)
        space = with_a_repair(replace(space, sketches=allowed))
        self._space = space = self._room.confined(space) if self._room else space
        self.history = History(space, self._device.source, logs, [r for r in found if r.chosen])
        self.is_stored = bool(self.history.chosen) and not shared.searches_on
        if not self.is_stored:
            self.history = History(space, self._device.source, logs, found)
        self._search = Search(
            space,
            shared.ranker,
            self._device,
            self.history,
            shared.budget,
            options.seed,
            shared.on_trial,
        )
        self.is_open = not self.is_stored
        self._likeness = spec.partition("id=")[0], [sketch.name for sketch in space.sketches]
        self.twins = next((t.twins for t in others if t._likeness == self._likeness), [])
        self.twins.append(self)
        if not self._follow_history():
            self._guess(self.history, trials)

    def step(self, others: Sequence[Record], similar: Sequence[Sequence[Record]]) -> None:
        """One round. The model learns from `others` too, and the best of `similar` are tried."""
        assert self.history
        start, before = time.monotonic(), self.history.best_us
        if not self.gains:
            stored = store.similar(self._shared.options.store, self._space, self._device.source)
            similar = [*similar, *stored]
        self._search.suggest(similar)
        batch = self._device.batch_size if self._shared.options.site else BATCH
        self.is_open = self._search.step(batch, others) and self._follow_history()
        self.gains.append(1 - (self.history.best_us or 1) / before if before else 0)
        for twin in self.twins if self.gains[-1] else ():
            if twin.is_open and twin is not self:
                twin._try(twin._borrowed(self)[: self._shared.budget.allow(1)])
        self.seconds += time.monotonic() - start

    @property
    def program(self) -> Program:
        if self.winner:
            return self.winner.program
        if isinstance(self.workload.algorithm, Irregular):
            return opaque.program_of(self.workload.algorithm)
        sums = [stage for stage in self.workload.algorithm.stages if stage.reduce]
        steps = tuple(CacheWrite(stage.name, stage.reduce[0].name) for stage in sums)
        return schedule(self.workload.algorithm, steps).fill({})

    @property
    def best_us(self) -> float:
        """Of one layer, as far as is known."""
        return (
            (self.history and self.history.best_us)
            or (self.outcome and self.outcome.latency_us)
            or 0
        )

    @property
    def records(self) -> list[Record]:
        """The trials of this run."""
        return self._spent + self.history.new if self.history else []

    @property
    def untuned(self) -> str:
        """Why, if it is."""
        if self.winner is None or self.history is None:
            return f"it runs as plain loops, for {self._fault}" * (not is_move(self.workload))
        if self.history.chosen or self.history.best_us:
            return ""
        kind = "the default schedule" if self.winner.key == self._space.default.key else "a guess"
        return f"it has {kind}, for the budget left it no trial"

    def finalists(self) -> list[Candidate]:
        """The winner so far comes first. It is alone, unless there is something new to race."""
        if not (self.winner and self.history):
            return []
        if self._is_settled or (self.history.chosen and not self.records):
            return [self.winner]
        every = [self.winner, *(self.history.chosen or ())[:1]]
        every += self.history.best(_FINALISTS, _CONTENDING)
        return [*{each.key: each for each in every if self._fits(each)}.values()]

    def kernels(self) -> list[tuple[MemoryLimit, float, Candidate]]:
        """What each of its kernels needs, and its time, the fastest first."""
        if not (self.winner and (history := self.history)):
            return []
        if self._is_settled:
            return [(MemoryLimit.of(self.winner), self.best_us, self.winner)]
        timed = [
            (c, history.record_of(c).latency_us or 0) for c in history.best(len(history.tried))
        ]
        return [(MemoryLimit.of(c), us, c) for c, us in timed or [(self.winner, self.best_us)]]

    def shrink(self, room: MemoryLimit, winner: Candidate) -> None:
        """Once its search is over. The `winner` is one of its `kernels`."""
        self._room = room
        if self.history and not self._fits(self.winner or winner):
            self.winner, self.outcome = winner, self.history.record_of(winner).outcome

    def _fits(self, candidate: Candidate) -> bool:
        return self._room is None or self._room.holds(MemoryLimit.of(candidate))

    @property
    def uses_winograd(self) -> bool:
        return self.winner is not None and is_winograd(self.winner.sketch)

    def forgo_winograd(self) -> None:
        """Go on with the other algorithms, and with what is known of their kernels."""
        if self.history and any(map(is_winograd, self._space.sketches)):
            self._barred = frozenset(winograd.NAMES.values())
            self._spent, self.winner, self._is_settled = self.records, None, False
            self.twins.remove(self)
            self.start(0, [])

    def use_default(self) -> bool:
        """Settle on the default schedule. False if it has that already, or cannot have it."""
        if not self.winner or (default := self._space.default).key == self.winner.key:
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
            is_free = self._room is None and not (self._barred or self._is_settled)
            self.history.choose(self.winner, outcome, everywhere=is_free)
        return self.history.record(self.winner, outcome)

    def _follow_history(self) -> bool:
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
        """Verify and time a winner that was carried over, once. That is no trial."""
        if candidate.key not in self._verdicts:
            ((_, outcome),) = self._device.measure([candidate.program], None, math.inf)
            self._verdicts[candidate.key] = outcome
        return self._verdicts[candidate.key]

    def _borrowed(self, twin: "Task") -> list[Candidate]:
        """The twin's winner, unless that has been tried here."""
        if not (twin.winner and self.history):
            return []
        sketch = next(s for s in self._space.sketches if s.name == twin.winner.sketch.name)
        own = carried_over(twin.winner.decisions, sketch)
        return [] if own.excess() or own.key in self.history.tried else [own]

    def _try(self, candidates: list[Candidate]) -> None:
        if candidates:
            self._search.measure(candidates, self._shared.budget.deadline)
            self._follow_history()

    def _guess(self, history: History, trials: int) -> None:
        """Beyond the trials, a candidate is still checked, but not counted or recorded."""
        default, late = self._space.default, time.monotonic() > self._shared.budget.deadline
        guesses = self._borrowed(self.twins[0]) or history.hints
        guesses = guesses or ([] if late else self._search.guesses(_GUESSES))
        ordered = [*guesses[:1], *[default] * (not default.excess()), *guesses[1:]]
        candidates = [
            *{each.key: each for each in ordered if each.key not in history.tried}.values()
        ]
        trials *= not late
        self._search.measure(candidates[:trials], math.inf)
        self._fault = "no candidate fits"
        for record in history.records:
            self._fault = f"every candidate failed ({record.outcome.reason})"
        for candidate in () if self._follow_history() else candidates[trials:]:
            for _, outcome in self._device.measure([candidate.program], None, math.inf):
                if outcome.status is Status.OK:
                    self.winner, self.outcome = candidate, outcome
                    return
                self._fault = f"every candidate failed ({outcome.reason})"
