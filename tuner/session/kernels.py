"""Tune kernels that stand alone, each in a folder: an operator's, or those of a network's tasks."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from measure.device import DeviceGroup
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import is_here
from nltsp.outcome import Source
from nltsp.records.record import Record
from nltsp.schedule.sketch import NestSketch
from tuner.backends.exported import Built
from tuner.report.results import INTERRUPTED, KernelResult, SearchResult
from tuner.search import scheduler
from tuner.session import bundles
from tuner.session.folder import export, kept_export, open_logs, winners_of
from tuner.session.kernel_task import KernelJob, KernelTask
from tuner.session.ranges.cover import Variant
from tuner.session.ranges.operator import (
    OperatorCover,
    check_linked,
    check_on_boards,
    fault_at,
    linked,
)
from tuner.session.session import CHARTS_S, Session
from tuner.workloads.workload import Workload

_EXPORT_S = 0.2
# However many tasks must be checked and exported, the search has the rest of the time.
_MAX_CLOSING_SHARE = 0.6
# For a range of sizes: the share of the budget after which the packing of the weights is settled,
# and the time to check one anchor's winner at other sizes, on a CPU and elsewhere.
_PACKING_SHARE, _COVERING_S, _SLOW_COVERING_S = 0.35, 1.0, 3.0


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
