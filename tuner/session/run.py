"""One tuning run, from a workload and a target to an exported kernel."""

from __future__ import annotations

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure.checks.verify import Problem
from measure.device import Device, DeviceLostError
from measure.workers.bundle import RESULTS_SUFFIX
from measure.workers.remote import Workers
from nltsp.cost.models.files import open_model
from nltsp.cost.models.model import CostModel
from nltsp.errors import TuningError
from nltsp.outcome import Source, Status
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from nltsp.records.tasks import learn
from nltsp.scratch import scratch_folder
from tuner.backends.space import Space
from tuner.backends.targets import open_device, open_workers
from tuner.search import store
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.search.search import Search
from tuner.session import bundles
from tuner.session.finding import SearchResult
from tuner.session.folder import export, kept_export, open_logs
from tuner.session.options import Request
from tuner.session.winograd.plain import PlainSearch
from tuner.session.winograd.watching import is_winograd, may_use_winograd, watched, without_winograd
from tuner.workloads.workload import Workload

logger = logging.getLogger(__name__)

INTERRUPTED = "interrupted"
_STORED = "the store has it tuned already, so pass --time to search on"
_TUNED = 16  # timed candidates
# Told after each trial: the budget, the best time so far, how times are found, and the flops.
Observer = Callable[[Budget, float | None, Source, int], None]


@dataclass(frozen=True)
class Result:
    """`record` is the winner's, with its final time. `records` are the trials of this run.

    There is a finding for each bucket. `kernels` are the exported files, the winner first.
    """

    record: Record
    findings: list[SearchResult]
    kernels: list[Path]
    records: list[Record]
    trials: int
    bundle: Path | None = None

    @property
    def interrupted(self) -> bool:
        return any(finding.stopped == INTERRUPTED for finding in self.findings)

    @property
    def scored(self) -> int:
        return sum(finding.ranker.scored for finding in self.findings)

    @property
    def scoring_seconds(self) -> float:
        return sum(finding.ranker.seconds for finding in self.findings)


def failures(records: list[Record]) -> Counter[str]:
    return Counter(r.outcome.status.value for r in records if r.outcome.status is not Status.OK)


def tune(
    request: Request,
    budget: Budget,
    observer: Observer | None = None,
    epilogue_s: Callable[[float], float] = lambda best_us: 0.0,
) -> Result:
    """Ctrl-C ends the search, and the best so far is exported.

    `epilogue_s` says how much of the budget the caller wants left over, given the best time.
    """
    logs = open_logs(request)
    model = functools.cache(lambda: open_model(request.model, request.target, request.seed))
    taken = bundles.take_results(request, logs) if request.backend.accelerator else []
    if goes_by_bundle(request):
        findings, bundle = bundles.exchange(request, logs, model(), budget.trials)
        record, kernels = kept_export(request, findings) or export(request, findings)
        return Result(record, findings, kernels, taken, len(taken), bundle)
    workloads, findings = request.workload.buckets or (request.workload,), []
    with open_workers(request.devices, request.timeout_s) as workers:
        for done, workload in enumerate(workloads):
            share, is_last = budget.share(len(workloads) - done), done + 1 == len(workloads)
            if any(finding.stopped == INTERRUPTED for finding in findings):
                share.trials, share.seconds = 0, 0.001
            after = epilogue_s if is_last else lambda best_us: 0.0
            findings.append(
                _search(request, workload, logs, model, workers, share, observer, after)
            )
            budget.used_trials += share.used_trials
    record, kernels = export(request, findings)
    records = taken + [each for finding in findings for each in finding.history.new]
    return Result(record, findings, kernels, records, budget.used_trials + len(taken))


def goes_by_bundle(request: Request) -> bool:
    """A folder that a device's results have reached never goes back to estimates."""
    if request.bundle or request.has_devices or request.backend.accelerator is None:
        return request.bundle is not None
    files = [request.out / "records.jsonl", *request.out.glob(f"*{RESULTS_SUFFIX}")]
    return any(bundles.device_source(request, RecordLog(path)) for path in files)


def _search(
    request: Request,
    workload: Workload,
    logs: list[RecordLog],
    model: Callable[[], CostModel],
    workers: Workers | None,
    budget: Budget,
    observer: Observer | None,
    epilogue_s: Callable[[float], float],
) -> SearchResult:
    target, backend, is_new = request.target, request.backend, not logs[0].path.stat().st_size
    with (
        scratch_folder() as scratch,
        closing(_open(request, workload.problem, workers, scratch)) as device,
    ):
        # The workers are starting meanwhile.
        space = Space.of(workload, target, request.winograd, on_device=request.has_devices)
        if any(map(is_winograd, space.sketches)):
            space = watched(space) if may_use_winograd(workload) else without_winograd(space)
        history, ranker = History(space, device.source, logs), Ranker(model(), target)
        beside = PlainSearch(space, ranker, device, history, request.seed)
        # The same folder again resumes. A new one gets what the store has, if that is enough.
        is_stored = budget.is_default and is_new and len(history.best(_TUNED)) == _TUNED
        if device.source is Source.PREDICTED or is_stored:
            budget.trials = 0

        def after_s(best_us: float) -> float:
            return beside.closing_seconds(best_us) + epilogue_s(best_us)

        def run() -> str:
            if len(history.records) < _TUNED:
                search.start_from(store.similar(request.store, space, device.source))
            if beside.is_needed and budget.trials and not history.tried:
                search.step(1)  # The default schedule comes first, however long it takes.
            if beside.is_needed and history.best_us and budget.remains():
                beside.run(budget, on_trial)
            return search.run()

        def on_trial() -> None:
            if best_us := history.best_us:
                closing_s = device.closing_seconds(best_us, budget.seconds)
                budget.reserve_s = closing_s + after_s(best_us)
            if observer:
                observer(budget, best_us, device.source, workload.problem.flops)

        search = Search(space, ranker, device, history, budget, request.seed, on_trial)
        on_trial()
        stopped = _STORED if is_stored else _until_stopped(run, history)
        best_us, hurried = history.best_us or 0, stopped == INTERRUPTED
        left = 0.2 if hurried else budget.end - after_s(best_us) - time.monotonic()
        chosen = search.choose(min(device.closing_seconds(best_us, budget.seconds), left))
        if chosen is None:
            raise TuningError(_why_nothing(space, history.new, stopped))
        if history.new and not hurried:
            learn(ranker.model, history.records)  # For the model that is saved.
        best, built, peer, plain = [chosen], backend.built(device, chosen[0].program), None, None
        if is_winograd(chosen[0].sketch) and not (plain := beside.kernel()):
            raise TuningError(_why_nothing(space, history.new, stopped))
        if backend.peer and not hurried:
            peer = backend.peer.times(device, workload)
        if (others := len(backend.kernel_files) - 1) and not hurried:
            try:
                best += search.runners_up(chosen[0], others)
            except KeyboardInterrupt:
                stopped = INTERRUPTED
    is_default = not space.default.excess() and chosen[0].key == space.default.key
    recorded = [(candidate, history.record(candidate, outcome)) for candidate, outcome in best]
    return SearchResult(recorded, is_default, stopped, history, ranker, built, peer, plain)


def _until_stopped(run: Callable[[], str], history: History) -> str:
    """Says why it stopped. Once there is a result, neither Ctrl-C nor a lost device loses it."""
    try:
        return run()
    except KeyboardInterrupt:
        if history.best_us is None:
            raise
        return INTERRUPTED
    except DeviceLostError as error:
        if history.best_us is None:
            raise
        logger.warning("The search ends early, with the best so far: %s", error)
        return "the devices went away"


def _open(request: Request, problem: Problem, workers: Workers | None, folder: Path) -> Device[Any]:
    if request.site:
        return request.site.open([problem], folder, request.seed, request.timeout_s).device(0)
    return open_device(problem, request.target, workers, folder, request.seed, request.timeout_s)


def _why_nothing(space: Space, records: list[Record], stopped: str) -> str:
    if counts := failures(records):
        causes = ", ".join(f"{count} {cause}" for cause, count in counts.most_common())
        commonest = counts.most_common(1)[0][0]
        example = next(r.outcome.reason for r in records if r.outcome.status == commonest)
        return f"no candidate worked ({causes}). One {commonest}: {example}"
    if excess := space.default.excess():
        return f"no candidate fits {space.target}. For example, {excess}. Tune a smaller size."
    return (
        f"no candidate was timed before the search stopped: {stopped}. Starting up, computing the "
        "reference and one run of the kernel must all fit, so raise --time."
    )
