"""Tune kernels that stand alone, each in a folder: an operator's, or those of a network's tasks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measure.device import Device
from nltsp.errors import NltspError, TuningError
from nltsp.outcome import Source
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from tuner.backends.space import Space
from tuner.report.results import INTERRUPTED, KernelResult, SearchResult, failures
from tuner.search import scheduler
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.task import Task
from tuner.session import bundles
from tuner.session.folder import export, kept_export, open_logs
from tuner.session.session import CHARTS_S, Session
from tuner.session.setup import Setup
from tuner.session.winograd.plain import PlainSearch
from tuner.session.winograd.watching import is_winograd, may_use_winograd, watched, without_winograd
from tuner.workloads.workload import Workload

_STORED = "the store has it tuned already, so pass --time to search on"
# With this many timed candidates on record, a workload counts as tuned.
_TUNED = 16
_HURRIED_S, _EXPORT_S = 0.2, 0.2
# However many tasks must be checked and exported, the search has the rest of the time.
_MAX_CLOSING_SHARE = 0.6


@dataclass(eq=False)
class KernelJob:
    """A workload whose kernel goes to `setup.out`: an operator, or so many `layers` of a network.

    In the end it has a `result`, or else the `error` that left it without one.
    """

    workload: Workload
    setup: Setup
    layers: int = 0
    result: KernelResult | None = None
    error: NltspError | None = None
    logs: list[RecordLog] = field(default_factory=list)
    from_bundles: list[Record] = field(default_factory=list)
    tasks: list[KernelTask] = field(default_factory=list)
    _spaces: dict[str, Space] = field(default_factory=dict)

    def space_of(self, bucket: Workload) -> Space:
        """The space of the workload or of a bucket, derived once. The rules may refuse it."""
        if bucket.spec not in self._spaces:
            rules = self.setup.options.winograd, self.setup.has_devices
            self._spaces[bucket.spec] = Space.of(bucket, self.setup.target, *rules)
        return self._spaces[bucket.spec]

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """One job's error does not end the others."""
        try:
            yield
        except NltspError as error:
            self.error = error


class KernelTask(Task):
    """The search for one kernel: a job's workload, or one bucket of it if a size is a range.

    A task `is_alone` if its run has no other, as for an operator of one size.
    """

    def __init__(
        self,
        session: Session,
        job: KernelJob,
        bucket: Workload,
        device: Device[Any],
        is_alone: bool,
    ) -> None:
        setup = session.setup
        super().__init__(bucket.spec, bucket.problem.flops, job.layers or 1, setup.store)
        self._session, self._workload, self.is_alone = session, bucket, is_alone
        self._is_bucket = bool(job.workload.buckets)
        space = job.space_of(bucket)
        if any(map(is_winograd, space.sketches)):
            space = watched(space) if may_use_winograd(bucket) else without_winograd(space)
        history = History(space, device.source, job.logs)
        self._plain = PlainSearch(space, session.ranker, device, history, setup.seed)
        self.search = session.new_search(space, device, history)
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
        """All buckets have the same stake, because a call may come in any of them."""
        return 1 if self._is_bucket else super().stake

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
        if (chosen := search.choose(seconds, may_guess=not self.is_alone)) is None:
            raise TuningError(self._why_nothing(stopped))
        # A runner-up is not begun if it would take time from the tasks that follow.
        until = budget.end if self.is_alone else end - (time.monotonic() - start)
        if history.new and not is_hurried:
            search.learn()  # For the model that is saved.
        best, built, peer, plain = [chosen], backend.built(device, chosen[0].program), None, None
        if is_winograd(chosen[0].sketch) and not (plain := self._plain.kernel()):
            raise TuningError(self._why_nothing(stopped))
        if backend.peer and self.is_alone and not is_hurried:
            peer = backend.peer.times(device, self._workload)
        if (others := len(backend.kernel_files) - 1) and not is_hurried:
            try:
                best += search.runners_up(chosen[0], others, until)
            except KeyboardInterrupt:
                stopped = INTERRUPTED
        is_default = not space.default.excess() and chosen[0].key == space.default.key
        recorded = [(candidate, history.record(candidate, outcome)) for candidate, outcome in best]
        stopped = INTERRUPTED if is_hurried else stopped
        return SearchResult(recorded, is_default, stopped, history, built, peer, plain)

    def _why_nothing(self, stopped: str) -> str:
        space, records = self.search.space, self.search.history.new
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
            _open(session, job)
    pairs = [
        (job, bucket)
        for job in jobs
        if not (job.error or job.result)
        for bucket in job.workload.buckets or [job.workload]
    ]
    if not pairs:
        return False
    with session.devices([bucket.problem for _, bucket in pairs]) as devices:
        for at, (job, bucket) in enumerate(pairs):
            with job.keeping_errors():
                is_alone = len(pairs) == 1 and not job.layers
                job.tasks.append(KernelTask(session, job, bucket, devices.device(at), is_alone))
        searched = [job for job in jobs if job.tasks and not job.error]
        if not (tasks := [task for job in searched for task in job.tasks]):
            return False
        stopped = _search(session, tasks, epilogue_s)
        end, waiting = session.budget.end - CHARTS_S - epilogue_s(tasks[-1].best_us), len(tasks)
        for job in searched:
            if stopped == INTERRUPTED and not any(task.best_us for task in job.tasks):
                continue
            with job.keeping_errors():
                findings = []
                for done, task in enumerate(job.tasks):
                    now = time.monotonic()
                    findings.append(_finish(task, stopped, now + (end - now) / (waiting - done)))
                    stopped = INTERRUPTED if findings[-1].stopped == INTERRUPTED else stopped
                _export(session, job, findings)
            waiting -= len(job.tasks)
            on_done(job)
    return stopped == INTERRUPTED


def _open(session: Session, job: KernelJob) -> None:
    """Check the job's folder. If its trials go by bundle, that is all that this run does for it."""
    setup, workload = job.setup, job.workload
    job.logs = open_logs(setup, workload)
    if setup.backend.accelerator:
        job.from_bundles = bundles.take_results(setup, workload, job.logs)
    if bundles.goes_by_bundle(setup):
        findings, bundle = bundles.exchange(session, setup, workload, job.logs)
        _export(session, job, findings, kept_export(setup, findings), bundle)


def _search(
    session: Session, tasks: Sequence[KernelTask], epilogue_s: Callable[[float], float]
) -> str:
    budget = session.budget

    def closing_s() -> float:
        if not tasks[0].is_alone:
            share_s = budget.seconds / len(tasks)
            all_s = sum(task.closing_seconds(share_s) + _EXPORT_S for task in tasks)
            own_s = min(all_s, _MAX_CLOSING_SHARE * budget.seconds)
        elif tasks[0].best_us:
            own_s = tasks[0].closing_seconds(budget.seconds)
        else:  # Until it has a first result, an operator needs all the time that there is.
            return 0.0
        return own_s + CHARTS_S + epilogue_s(tasks[-1].best_us)

    def search() -> str:
        scheduler.first_round(tasks, budget)
        return scheduler.search(tasks, budget)

    if tasks[0].search.device.source is Source.PREDICTED:
        budget.trials = 0
    session.tasks, session.closing_s = tasks, closing_s
    session.on_trial()
    return session.until_stopped(search)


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
    kept: tuple[Record, list[Path]] | None = None,
    bundle: Path | None = None,
) -> None:
    setup, workload = job.setup, job.workload
    record, files = kept or export(setup, workload, findings, session.ranker.model)
    records = job.from_bundles + [r for task in job.tasks for r in task.search.history.new]
    effort = session.effort(records, len(job.from_bundles))
    where, is_pretrained = (workload, setup.target, setup.out), setup.model == "pretrained"
    job.result = KernelResult(*where, record, findings, files, effort, is_pretrained, bundle)
