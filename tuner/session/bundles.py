"""Tune for a device that this machine cannot reach: take results in, and pack the next round."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from measure.device_kind import Accelerator
from measure.workers.bundle import RESULTS_SUFFIX, Bundle, Entry, results_path
from measure.workers.job import add_harder, write_job
from nltsp.cost.models.model import CostModel
from nltsp.errors import InputError, TuningError
from nltsp.ir.nest import Nest
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from nltsp.records.tasks import learn
from nltsp.schedule.sketch import Candidate
from nltsp.scratch import scratch_folder
from tuner.artifacts.ownership import check_ours
from tuner.backends.space import Space
from tuner.search.descent import neighbours
from tuner.search.evolution import Evolution
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.session.finding import SearchResult
from tuner.session.options import Request

logger = logging.getLogger(__name__)

DEFAULT_CANDIDATES = 48
_BUNDLE = "bundle.zip"
# A bundle brings as many results as several rounds of a search would.
_UPDATES = 4
_FROM_A_DEVICE = (Source.MEASURED, Source.INTERPRETED)


def take_results(request: Request, logs: list[RecordLog]) -> list[Record]:
    """Move into the logs what is new in the files of results, and return it."""
    paths = sorted(request.out.glob(f"*{RESULTS_SUFFIX}"))
    paths += [results_path(request.bundle)] if request.bundle else []
    known = {record.to_json() for record in logs[0].read()} if paths else set()
    specs = {each.spec for each in request.workload.buckets or [request.workload]}
    found = {record.to_json(): record for path in paths for record in RecordLog(path).read()}
    new = [r for text, r in found.items() if text not in known and r.workload in specs]
    # Records that name only a GPU's chip say too little for the store, the second log.
    for log, records in zip(logs, (new, [r for r in new if r.target.names_its_part]), strict=False):
        if records:
            log.append(records)
    return new


def device_source(request: Request, log: RecordLog) -> Source | None:
    """How the folder's records of this target were timed, if a device timed any."""
    sources = {
        r.outcome.source for r in log.useful() if r.target.identity == request.target.identity
    }
    return next((source for source in _FROM_A_DEVICE if source in sources), None)


def exchange(
    request: Request, logs: list[RecordLog], model: CostModel, trials: float
) -> tuple[list[SearchResult], Path | None]:
    """The best that is known, and a bundle of what to try next, if anything is left to try."""
    accelerator, kept = request.backend.accelerator, len(request.backend.kernel_files)
    assert accelerator
    logs = logs if request.target.names_its_part else logs[:1]
    workloads = request.workload.buckets or (request.workload,)
    count = math.ceil((DEFAULT_CANDIDATES if math.isinf(trials) else trials) / len(workloads))
    source = device_source(request, logs[0]) or Source.MEASURED
    findings, entries = [], list[Entry]()
    with scratch_folder() as scratch:
        for at, workload in enumerate(workloads):
            space = Space.of(workload, request.target, on_device=True)
            history, ranker = History(space, source, logs), Ranker(model, request.target)
            # Even where nothing has worked, what the device found wrong is not offered again.
            wrong = [space.rebuild(r) for r in history.records if r.outcome.status is Status.WRONG]
            history.tried |= {candidate.key for candidate in wrong if candidate}
            only_checked = accelerator.route.runs_in_opencl and source is Source.INTERPRETED
            for _ in range(0 if only_checked else _UPDATES):
                learn(model, history.records)
            evolution = Evolution(space.sketches, ranker, np.random.default_rng(request.seed))
            best = history.best(len(history.records))
            if only_checked:  # OpenCL's times say nothing of a GPU's.
                best.sort(key=lambda each: -ranker.rank(each.sketch, each.population).scores[0])
            findings.append(_finding(best, kept, space, history, evolution, ranker))
            if candidates := _next_round(space, history, evolution, ranker, logs, count):
                job = Path(scratch, f"job{at}")
                add_harder(write_job(workload.problem, job, request.seed), job)
                entries += [
                    _entry(f"job{at}", accelerator, space, history, each) for each in candidates
                ]
        if not entries:
            return findings, None
        path = request.bundle or request.out / _BUNDLE
        try:
            check_ours(request.out, [] if request.bundle else [_BUNDLE])
            path.parent.mkdir(parents=True, exist_ok=True)
            Bundle(request.target.kind, request.target.device, tuple(entries)).write(scratch, path)
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}. Pass another --bundle."
            ) from error
    return findings, path


def _finding(
    ranked: list[Candidate],
    count: int,
    space: Space,
    history: History,
    evolution: Evolution,
    ranker: Ranker,
) -> SearchResult:
    """The best that were measured or, before any were, the model's own choices."""
    best = [(each, history.record_of(each)) for each in ranked[:count]]
    if not best:
        if failed := [r.outcome for r in history.records if r.outcome.reason]:
            logger.warning(
                "None of %d candidates worked. One %s: %s",
                len(failed),
                failed[-1].status,
                failed[-1].reason,
            )
        guess = Outcome(Status.OK, Source.PREDICTED)
        guesses = dict.fromkeys(history.hints + evolution.finalists(count, history))
        best = [(each, history.record(each, guess)) for each in guesses][:count]
    if not best:
        raise TuningError(f"no candidate fits {space.target} and works. Tune a smaller size.")
    return SearchResult(best, False, "", history, ranker)


def _next_round(
    space: Space,
    history: History,
    evolution: Evolution,
    ranker: Ranker,
    logs: list[RecordLog],
    count: int,
) -> list[Candidate]:
    first = [space.default, *_best_estimated(space, logs, count // 4)]
    found = history.unverified + history.hints
    found += [c for c in first if c.key not in history.tried and not c.excess()]
    found += neighbours(space.sketches, ranker, history, count // 3)
    found += evolution.finalists(count, history)
    return list({candidate.key: candidate for candidate in found}.values())[:count]


def _best_estimated(space: Space, logs: list[RecordLog], count: int) -> Iterator[Candidate]:
    """The tilings with the best estimates, with the compiler's default options."""
    plain, sketches = (
        Space.of(space.workload, space.target, on_device=False),
        {s.name: s for s in space.sketches},
    )
    for best in History(plain, Source.ESTIMATED, logs).best(count):
        sketch = sketches[best.sketch.name]
        yield Candidate(sketch, tuple((sketch.default.decisions | best.decisions).values()))


def _entry(
    job: str, accelerator: Accelerator, space: Space, history: History, candidate: Candidate
) -> Entry:
    assert isinstance(candidate.program, Nest)
    record = json.loads(history.record(candidate, Outcome(Status.OK, Source.PREDICTED)).to_json())
    del record["outcome"], record["at"]
    source = accelerator.source(candidate.program, space.workload.problem, space.target)
    return Entry(job, source, json.dumps(record))
