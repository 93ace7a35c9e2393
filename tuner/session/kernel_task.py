"""A kernel that stands alone: the job that has its folder, and the search at each of its sizes."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from measure.device import Device
from nltsp.errors import NltspError, TuningError
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate
from tuner.backends.space import Space
from tuner.report.results import INTERRUPTED, KernelResult, SearchResult, failures
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.task import GUESSES, Task
from tuner.session.ranges.buckets import bucket_winners
from tuner.session.ranges.cover import Variant
from tuner.session.ranges.operator import (
    at_anchors,
    at_check_sizes,
)
from tuner.session.ranges.packing import Packing, confined
from tuner.session.session import Session
from tuner.session.setup import Setup
from tuner.session.winograd.plain import PlainSearch, needs_plain
from tuner.session.winograd.repair import with_a_repair
from tuner.session.winograd.watching import is_winograd, may_use_winograd, watched, without_winograd
from tuner.workloads.workload import Workload

_STORED = "the store has it tuned already, so pass --time to search on"
# With this many timed candidates on record, a workload counts as tuned.
_TUNED = 16
_HURRIED_S = 0.2


@dataclass(eq=False)
class KernelJob:
    """A workload whose kernel goes to `setup.out`: an operator, or so many `layers` of a network.

    In the end it has a `result`, or else the `error` that left it without one. The result has
    the `variants`.
    """

    workload: Workload
    setup: Setup
    layers: int = 0
    result: KernelResult | None = None
    error: NltspError | None = None
    logs: list[RecordLog] = field(default_factory=list)
    from_bundles: list[Record] = field(default_factory=list)
    tasks: list[KernelTask] = field(default_factory=list)
    variants: Sequence[Variant] = ()

    @property
    def is_exported(self) -> bool:
        """Whether its folder gets a kernel, beside its records."""
        return True

    @cached_property
    def anchors(self) -> list[Workload]:
        """The workload at each size that has a task."""
        return at_anchors(self.workload, self.setup.backend)

    @cached_property
    def checks(self) -> list[Workload]:
        """The workload at the other sizes at which its kernels are checked."""
        return at_check_sizes(self.workload)

    @cached_property
    def space(self) -> Space:
        """The programs of all the anchors, derived once. The rules may refuse the workload."""
        setup, largest = self.setup, self.anchors[-1]
        space = Space.of(largest, setup.target, setup.options.winograd, setup.has_devices)
        space = replace(space, sketches=tuple(filter(setup.admits, space.sketches)))
        if not any(map(is_winograd, space.sketches)):
            return space
        if not may_use_winograd(largest):
            return without_winograd(space)
        return with_a_repair(space) if self.workload.ranges else watched(space)

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """One job's error does not end the others."""
        try:
            yield
        except NltspError as error:
            self.error = error


class KernelTask(Task):
    """The search for one kernel: a job's workload, at one of its anchors if it has ranges.

    A task `is_alone` if its run has no other, as for an operator of one size.
    """

    def __init__(
        self,
        session: Session,
        job: KernelJob,
        anchor: Workload,
        device: Device[Any],
        is_alone: bool,
    ) -> None:
        setup = session.setup
        super().__init__(anchor.spec, anchor.problem.flops, job.layers or 1, setup.store)
        self._session, self._workload, self.is_alone = session, anchor, is_alone
        self._logs, self._spent, self.kin = job.logs, list[Record](), job.tasks
        self._favourite: Candidate | None = None
        self._is_exported = job.is_exported
        self._space = space = job.space.at(anchor)
        history = History(space, device.source, job.logs)
        self._plain = PlainSearch(space, session.ranker, device, history, setup.seed)
        self.search = session.new_search(space, device, history)
        self.search.hint(bucket_winners(space, job.logs[0].useful()) if anchor.general else ())
        # The same folder again resumes. A new one gets what the store has, if that is enough.
        takes_stored = session.budget.is_default and not job.logs[0].path.stat().st_size
        self.stopped = _STORED if takes_stored and len(history.best(_TUNED)) == _TUNED else ""

    def start(self, trials: int, others: Sequence[Task]) -> None:
        search, history, budget = self.search, self.search.history, self.search.budget
        self.begin(search, others)
        self.is_open = not self.stopped
        if not self.is_alone:
            if trials and not history.best_us:
                guesses = self._borrowed(from_kin=True)
                if not (guesses or budget.is_late):
                    guesses = search.guesses(GUESSES)
                self._try_first(guesses, trials)
        elif self.is_open:
            if len(history.records) < _TUNED:
                search.start_from(self._similar_in_store())
            if self._plain.is_needed and budget.trials and not history.tried:
                search.step(1)  # The default schedule comes first, however long it takes.
            if self._plain.is_needed and history.best_us and budget.remains():
                self._plain.run(budget, self._session.on_trial)

    @property
    def best_us(self) -> float:
        return self.search.history.best_us or 0

    @property
    def stake(self) -> float:
        """All anchors have the same stake, because a call may come at any of them."""
        return 1 if self._workload.general else super().stake

    @property
    def leader(self) -> Candidate | None:
        return self._favourite or super().leader

    @property
    def records(self) -> list[Record]:
        return self._spent + super().records

    def guess_a_leader(self) -> None:
        """Let the model's first choice lead, if there is no trial to go by."""
        self._favourite = self.leader or next(iter(self.search.guesses(1)), None)

    def keep_to(self, packings: Collection[Packing]) -> None:
        """Go on with only the programs that pack the weights in one of these ways."""
        space, device, old = (
            confined(self._space, packings),
            self.search.device,
            self.search.history,
        )
        self._spent, self._favourite = self.records, None
        self.history = History(space, device.source, self._logs, old.records)
        self.search = self._session.new_search(space, device, self.history)

    def wants_a_round(self, budget: Budget) -> bool:
        return self.is_open and (self.is_alone or budget.remains())

    def step(self, others: Sequence[Record], similar: Sequence[Sequence[Record]]) -> None:
        """One round. A task that is alone makes all its rounds, which keeps the device busy."""
        if self.is_alone:
            self.stopped, self.is_open = self.search.run(), False
        else:
            super().step(others, similar)

    def closing_seconds(self, budget_s: float) -> float:
        """How long `finish` should get, if this task's share of the run is `budget_s`."""
        plain_s = self._plain.closing_seconds(self.best_us)
        return self.search.device.closing_seconds(self.best_us, budget_s) + plain_s

    def finish(self, stopped: str, end: float) -> SearchResult:
        """Choose the winner by the time `end`, and check the runners-up that there is time for."""
        search, backend, start = self.search, self._session.setup.backend, time.monotonic()
        space, history, device, budget = search.space, search.history, search.device, search.budget
        is_hurried, stopped = stopped == INTERRUPTED, self.stopped or stopped
        left_s = (
            _HURRIED_S if is_hurried else end - start - self._plain.closing_seconds(self.best_us)
        )
        seconds = min(device.closing_seconds(self.best_us, budget.seconds), left_s)
        chosen = search.choose(seconds, may_guess=not self.is_alone)
        # A Triton that fails on every kernel must not keep C from being tried.
        may_be_plain = chosen is None and backend.accelerator and self._plain.is_needed
        if may_be_plain and (plain := self._plain.kernel(seconds)):
            chosen = plain.candidate, plain.record.outcome
        if chosen is None:
            raise TuningError(self._why_nothing(stopped))
        self._favourite = chosen[0]
        # A runner-up is not begun if it would take time from the tasks that follow.
        until = budget.end if self.is_alone else end - (time.monotonic() - start)
        if history.new and not is_hurried:
            search.learn()  # For the model that is saved.
        best, built, peer, plain = [chosen], backend.built(device, chosen[0].program), None, None
        if is_winograd(chosen[0].sketch) and not (plain := self._plain.kernel()):
            raise TuningError(self._why_nothing(stopped))
        if (
            not plain
            and needs_plain(space, chosen[0].sketch)
            and self._is_exported
            and self._plain.is_needed
        ):
            plain = self._plain.kernel(min(seconds, end - time.monotonic()))
        if backend.peer and self.is_alone and not is_hurried:
            peer = backend.peer.times(device, self._workload)
        if (others := len(backend.kernel_files) - 1) and self._is_exported and not is_hurried:
            try:
                best += search.runners_up(chosen[0], others, until)
            except KeyboardInterrupt:
                stopped = INTERRUPTED
        is_default = not space.default.excess() and chosen[0].key == space.default.key
        recorded = [(candidate, history.record(candidate, outcome)) for candidate, outcome in best]
        stopped = INTERRUPTED if is_hurried else stopped
        return SearchResult(recorded, is_default, stopped, history, built, peer, plain)

    def _why_nothing(self, stopped: str) -> str:
        space, records = self.search.space, self.records
        if counts := failures(records):
            causes = ", ".join(f"{count} {cause}" for cause, count in counts.most_common())
            commonest = counts.most_common(1)[0][0]
            example = next(r.outcome.reason for r in records if r.outcome.status == commonest)
            return f"no candidate worked ({causes}). One {commonest}: {example}"
        if excess := space.default.excess():
            return f"no candidate fits {space.target}. For example, {excess}. Tune a smaller size."
        return (
            f"no candidate was timed before the search stopped: {stopped}. Starting up, computing "
            "the reference and one run of the kernel must all fit, so raise --time."
        )
