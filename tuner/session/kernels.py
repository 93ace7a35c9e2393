"""Tune kernels that stand alone, each in a folder: an operator's, or those of a network's tasks."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from measure.device import Device, DeviceGroup
from nltsp.errors import InputError, NltspError, TuningError
from nltsp.ir.chips.cpu import is_here
from nltsp.outcome import Source
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate, NestSketch
from tuner.backends.exported import Built
from tuner.backends.space import Space
from tuner.report.results import INTERRUPTED, KernelResult, SearchResult, failures
from tuner.search import scheduler
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.task import Task
from tuner.session import bundles
from tuner.session.folder import export, kept_export, open_logs, winners_of
from tuner.session.ranges.buckets import bucket_winners
from tuner.session.ranges.cover import Variant
from tuner.session.ranges.operator import (
    OperatorCover,
    at_anchors,
    at_check_sizes,
    check_linked,
    check_on_boards,
    fault_at,
    linked,
)
from tuner.session.ranges.packing import Packing, confined
from tuner.session.session import CHARTS_S, Session
from tuner.session.setup import Setup
from tuner.session.winograd.plain import PlainSearch, needs_plain
from tuner.session.winograd.repair import with_a_repair
from tuner.session.winograd.watching import is_winograd, may_use_winograd, watched, without_winograd
from tuner.workloads.workload import Workload

_STORED = "the store has it tuned already, so pass --time to search on"
# With this many timed candidates on record, a workload counts as tuned.
_TUNED = 16
_HURRIED_S, _EXPORT_S = 0.2, 0.2
# However many tasks must be checked and exported, the search has the rest of the time.
_MAX_CLOSING_SHARE = 0.6
# For a range of sizes: the share of the budget after which the packing of the weights is settled,
# and the time to check one anchor's winner at other sizes, on a CPU and elsewhere.
_PACKING_SHARE, _COVERING_S, _SLOW_COVERING_S = 0.35, 1.0, 3.0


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
                self._try_first_guesses(trials)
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


def tune_operator(
    session: Session, workload: Workload, epilogue_s: Callable[[float], float] = lambda us: 0.0
) -> KernelResult:
    """Tune one workload, and export its kernel. After Ctrl-C, that is the best so far.

    `epilogue_s` says how much of the budget the caller wants left over, given the best time.
    """
    tune_kernels(session, [job := KernelJob(workload, session.setup)], epilogue_s)
    if job.error:
        raise job.error
    assert job.result
    return job.result


def tune_kernels(
    session: Session,
    jobs: Sequence[KernelJob],
    epilogue_s: Callable[[float], float],
    on_done: Callable[[KernelJob], None] = lambda job: None,
) -> bool:
    """Search for all the jobs' kernels together, and export each. Returns True after Ctrl-C."""
    for job in jobs:
        with job.keeping_errors():
            _open(job)
    if (opened := [job for job in jobs if not job.error]) and session.setup.backend.accelerator:
        _exchange(session, opened)
    if not (waiting := [job for job in jobs if not (job.error or job.result)]):
        return False
    pairs = [(job, anchor) for job in waiting for anchor in job.anchors]
    sized = [anchor for _, anchor in pairs] + [each for job in waiting for each in job.checks]
    with session.devices([each.problem for each in sized]) as devices:
        for at, (job, anchor) in enumerate(pairs):
            with job.keeping_errors():
                is_alone = len(sized) == 1 and not job.layers
                job.tasks.append(KernelTask(session, job, anchor, devices.device(at), is_alone))
        searched = [job for job in jobs if job.tasks and not job.error]
        if not (tasks := [task for job in searched for task in job.tasks]):
            return False
        stopped, left = _search(session, searched, epilogue_s), len(tasks)
        end = session.budget.end - CHARTS_S - epilogue_s(tasks[-1].best_us)
        end -= min(_covering_s(searched), max(end - time.monotonic(), 0) / 2)
        for job in searched:
            if stopped == INTERRUPTED and not any(task.best_us for task in job.tasks):
                continue
            with job.keeping_errors():
                findings = []
                for done, task in enumerate(job.tasks):
                    now = time.monotonic()
                    findings.append(_finish(task, stopped, now + (end - now) / (left - done)))
                    stopped = INTERRUPTED if findings[-1].stopped == INTERRUPTED else stopped
                if job.workload.ranges:
                    first = len(pairs) + sum(len(j.checks) for j in waiting[: waiting.index(job)])
                    _export(session, job, findings, *_cover(session, job, devices, first))
                else:
                    _export(session, job, findings, [Variant(findings[0].best[0][0])])
            left -= len(job.tasks)
            on_done(job)
    return stopped == INTERRUPTED


def _open(job: KernelJob) -> None:
    """Check the job's folder."""
    setup, workload = job.setup, job.workload
    job.logs = open_logs(setup, workload)
    links_here = setup.remote and not setup.remote.cross_compiles and setup.backend.linker
    if workload.ranges and links_here and not is_here(setup.target):
        raise InputError(
            "the kernels for a range of sizes are linked and checked on this machine, which is "
            f"unlike those that measure ({setup.target.device}). Run this on one of them, or give "
            "one size."
        )


def _exchange(session: Session, jobs: Sequence[KernelJob]) -> None:
    """Take in a bundle's results. If the trials go by bundle, the next one ends the jobs."""
    setup = session.setup
    results = bundles.read_results(setup)
    for job in jobs:
        job.from_bundles = bundles.take_results(results, job.anchors, job.logs)
    if not bundles.goes_by_bundle(setup, [job.setup.out for job in jobs]):
        return
    exchange, found = (
        bundles.Exchange(session, [job.anchors for job in jobs], bool(jobs[0].layers)),
        {},
    )
    for job in jobs:
        with job.keeping_errors():
            found[job] = exchange.best_known(job.anchors, job.logs)
    bundle = exchange.next_bundle()
    for job, (findings, variants) in found.items():
        with job.keeping_errors():
            _export(
                session, job, findings, variants, None, kept_export(job.setup, findings), bundle
            )


def _covering_s(jobs: Sequence[KernelJob]) -> float:
    each_s = _COVERING_S if jobs[0].setup.backend.linker else _SLOW_COVERING_S
    return each_s * sum(len(job.tasks) for job in jobs if job.workload.ranges)


def _search(
    session: Session, jobs: Sequence[KernelJob], epilogue_s: Callable[[float], float]
) -> str:
    budget, tasks = session.budget, [task for job in jobs for task in job.tasks]

    def closing_s() -> float:
        if not tasks[0].is_alone:
            share_s = budget.seconds / len(tasks)
            all_s = sum(task.closing_seconds(share_s) + _EXPORT_S for task in tasks)
            own_s = min(all_s + _covering_s(jobs), _MAX_CLOSING_SHARE * budget.seconds)
        elif tasks[0].best_us:
            own_s = tasks[0].closing_seconds(budget.seconds)
        else:  # Until it has a first result, an operator needs all the time that there is.
            return 0.0
        return own_s + CHARTS_S + epilogue_s(tasks[-1].best_us)

    def search() -> str:
        scheduler.first_round(tasks, budget)
        if packing := [job for job in jobs if _packs_for_several_sizes(job)]:
            scheduler.search(tasks, budget, pause=_PACKING_SHARE)
        for job in packing:
            _settle_packing(session, job)
        return scheduler.search(tasks, budget)

    if tasks[0].search.device.source is Source.PREDICTED:
        budget.trials = 0
    session.tasks, session.closing_s = tasks, closing_s
    session.on_trial()
    return session.until_stopped(search)


def _packs_for_several_sizes(job: KernelJob) -> bool:
    sketches = job.space.sketches
    return len(job.tasks) > 1 and any(isinstance(s, NestSketch) and s.nest.setup for s in sketches)


def _settle_packing(session: Session, job: KernelJob) -> None:
    for task in job.tasks:
        task.guess_a_leader()
    if led := [task for task in job.tasks if task.leader]:
        packings = OperatorCover(job.workload, led, session.ranker).packings()
        for task in job.tasks:
            task.keep_to(packings)


def _cover(
    session: Session, job: KernelJob, devices: DeviceGroup, first: int
) -> tuple[list[Variant], Built | None]:
    """The schedules for a job's ranges, checked on its devices from `first` on, and any library."""
    setup, linker = job.setup, job.setup.backend.linker
    checks = [(each, devices.device(first + at)) for at, each in enumerate(job.checks)]
    # A CPU would spend any time on timing. A stand-in checks only what it has the time for.
    seconds = 0 if linker else checks[0][1].closing_seconds(0, session.budget.seconds)
    fault_of = partial(fault_at, devices=checks, seconds=seconds)
    variants = OperatorCover(job.workload, job.tasks, session.ranker).variants(fault_of)
    if linker is None:
        return variants, None
    with linker.builders(devices, setup.target, setup.options.timeout) as builders:
        library = linked(variants, builders)
    if setup.remote and setup.remote.cross_compiles:
        tuned = zip(job.anchors, (task.search.device for task in job.tasks), strict=True)
        check_on_boards(library, [*checks, *tuned])
    elif is_here(setup.target):
        check_linked(library, job.checks + job.anchors, setup.target, setup.seed)
    return variants, library


def _finish(task: KernelTask, stopped: str, end: float) -> SearchResult:
    """Finish a task. A first Ctrl-C during its race only hurries it, so the best is still saved."""
    try:
        return task.finish(stopped, end)
    except KeyboardInterrupt:
        if stopped == INTERRUPTED or not task.best_us:
            raise
    return task.finish(INTERRUPTED, end)


def _export(
    session: Session,
    job: KernelJob,
    findings: list[SearchResult],
    variants: Sequence[Variant],
    library: Built | None = None,
    kept: tuple[Record, list[Path]] | None = None,
    bundle: Path | None = None,
) -> None:
    setup, workload = job.setup, job.workload
    winners = winners_of(setup, workload, findings, variants, library)
    job.variants = variants
    if not job.is_exported:
        kept = winners.best.record, []
    record, files = kept or export(setup, job.anchors[-1], findings, winners, session.ranker.model)
    records = job.from_bundles + [r for task in job.tasks for r in task.records]
    effort = session.effort(records, len(job.from_bundles))
    job.result = KernelResult(
        workload,
        setup.target,
        setup.out,
        record,
        job.anchors,
        findings,
        winners.schedules,
        files,
        effort,
        setup.model == "pretrained",
        bundle,
    )
