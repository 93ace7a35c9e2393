"""Tune for a device that this machine cannot reach: take results in, and pack the next round."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from measure.predicted import DeferredDevice
from measure.workers.bundle import RESULTS_SUFFIX, Bundle, Entry, results_path
from measure.workers.job import add_harder, write_job
from nltsp.errors import InputError, TuningError
from nltsp.ir.nest import Nest
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate
from nltsp.scratch import scratch_folder
from tuner.artifacts.ownership import RECORDS, check_ours
from tuner.backends.space import Space
from tuner.report.results import PlainKernel, SearchResult
from tuner.search import scheduler
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.task import Task
from tuner.session.ranges.buckets import bucket_of, bucket_winners
from tuner.session.ranges.cover import Variant
from tuner.session.ranges.operator import OperatorCover
from tuner.session.session import Session
from tuner.session.setup import Setup
from tuner.session.winograd.plain import needs_plain
from tuner.workloads.workload import Workload

logger = logging.getLogger(__name__)

DEFAULT_CANDIDATES = 48
# A network has many tasks, and each candidate takes a device some seconds to compile.
_FOR_EACH_TASK = 12
_BUNDLE = "bundle.zip"
# A bundle brings as many results as several rounds of a search would.
_UPDATES = 4
_FROM_A_DEVICE = (Source.MEASURED, Source.INTERPRETED)


def read_results(setup: Setup) -> list[Record]:
    """The records in the files of results: in the run's folder, and beside a bundle."""
    paths = sorted(setup.out.glob(f"*{RESULTS_SUFFIX}"))
    paths += [results_path(setup.bundle)] if setup.bundle else []
    return [
        *{record.to_json(): record for path in paths for record in RecordLog(path).read()}.values()
    ]


def take_results(
    results: Sequence[Record], anchors: Sequence[Workload], logs: list[RecordLog]
) -> list[Record]:
    """Move into the logs those results that are of these anchors and are new, and return them."""
    known = {record.to_json() for record in logs[0].read()} if results else set()
    specs = {each.spec for each in anchors}
    new = [r for r in results if r.workload in specs or bucket_of(r, anchors[0])]
    new = [record for record in new if record.to_json() not in known]
    # Records that name only a GPU's chip say too little for the store, the second log.
    for log, records in zip(logs, (new, [r for r in new if r.target.names_its_part]), strict=False):
        if records:
            log.append(records)
    return new


def _device_source(setup: Setup, log: RecordLog) -> Source | None:
    """How the folder's records of this target were timed, if a device timed any."""
    sources = {r.outcome.source for r in log.useful() if r.target.identity == setup.target.identity}
    return next((source for source in _FROM_A_DEVICE if source in sources), None)


def goes_by_bundle(setup: Setup, folders: Sequence[Path] = ()) -> bool:
    """Whether the trials go by bundle. They do if a device's results are in the run's folder.

    A network's records are in the `folders` of its tasks.
    """
    if setup.bundle or setup.has_devices or setup.backend.accelerator is None:
        return setup.bundle is not None
    files = [folder / RECORDS for folder in {setup.out, *folders}]
    files += setup.out.glob(f"*{RESULTS_SUFFIX}")
    return any(_device_source(setup, RecordLog(path)) for path in files)


class _BundleTask(Task):
    """The search for one anchor, which has one round in each run: the round that is packed."""

    def __init__(
        self, session: Session, anchor: Workload, device: DeferredDevice, logs: list[RecordLog]
    ) -> None:
        super().__init__(anchor.spec)
        setup, self._ranker, self.anchor = session.setup, session.ranker, anchor
        self._winner: Candidate | None = None
        space = Space.of(anchor, setup.target, on_device=True)
        history = History(space, device.source, logs)
        # Even where nothing has worked, what the device found wrong is not offered again.
        wrong = [space.rebuild(r) for r in history.records if r.outcome.status is Status.WRONG]
        history.tried |= {candidate.key for candidate in wrong if candidate}
        self.begin(session.new_search(space, device, history))
        self._earlier = bucket_winners(space, logs[0].useful()) if anchor.general else []
        self.search.hint(self._earlier)
        self.search.hint(_best_estimated(space, logs, device.batch_size // 4))
        accelerator = setup.backend.accelerator
        is_opencl = accelerator and accelerator.route.runs_in_opencl
        # OpenCL's times say nothing of a GPU's.
        self._has_times = not (is_opencl and device.source is Source.INTERPRETED)
        for _ in range(_UPDATES if self._has_times else 0):
            self.search.learn()

    @property
    def leader(self) -> Candidate | None:
        return self._winner

    def wants_a_round(self, budget: Budget) -> bool:
        return self.is_open

    def proposals(self) -> list[Candidate]:
        self.is_open = False
        return self.search.propose(self.round_size, is_only_round=True)

    def result(self, count: int) -> SearchResult:
        """The best that were measured or, before any were, the model's own choices."""
        history = self.search.history
        ranked = history.best(len(history.records))
        if not self._has_times:
            ranked.sort(key=lambda c: -self._ranker.rank(c.sketch, c.population).scores[0])
        best = [(each, history.record_of(each)) for each in ranked[:count]]
        if not best:
            if failed := [r.outcome for r in history.records if r.outcome.reason]:
                message = "None of %d candidates worked. One %s: %s"
                logger.warning(message, len(failed), failed[-1].status, failed[-1].reason)
            guess = Outcome(Status.OK, Source.PREDICTED)
            guesses = dict.fromkeys(history.hints + self._earlier + self.search.guesses(count))
            best = [(each, history.record(each, guess)) for each in guesses][:count]
        if not best:
            target = self.search.space.target
            raise TuningError(f"no candidate fits {target} and works. Tune a smaller size.")
        self._winner = best[0][0]
        plain, space = None, self.search.space
        if needs_plain(space, self._winner.sketch):
            timed = (each for each in ranked if not needs_plain(space, each.sketch))
            plain = next((PlainKernel(each, history.record_of(each), None) for each in timed), None)
        return SearchResult(best, False, "", history, plain=plain)


class Exchange:
    """One round by bundle, for workloads that each have some `anchors`. They share the trials."""

    def __init__(
        self, session: Session, anchors: Sequence[Sequence[Workload]], is_network: bool
    ) -> None:
        usual = _FOR_EACH_TASK * len(anchors) if is_network else DEFAULT_CANDIDATES
        trials = usual if math.isinf(session.budget.trials) else session.budget.trials
        self._session, self._count = session, math.ceil(trials / sum(map(len, anchors)))
        self._tasks = list[_BundleTask]()

    def best_known(
        self, anchors: Sequence[Workload], logs: list[RecordLog]
    ) -> tuple[list[SearchResult], list[Variant]]:
        """Take one workload into the round, and give the best that is known of it."""
        session, setup = self._session, self._session.setup
        logs = logs if setup.target.names_its_part else logs[:1]
        device = DeferredDevice(_device_source(setup, logs[0]) or Source.MEASURED, self._count)
        tasks = [_BundleTask(session, anchor, device, logs) for anchor in anchors]
        findings = [task.result(len(setup.backend.kernel_files)) for task in tasks]
        variants = [Variant(findings[0].best[0][0])]
        if general := anchors[0].general:
            variants = OperatorCover(general, tasks, session.ranker).variants(lambda _: None)
        self._tasks += tasks
        return findings, variants

    def next_bundle(self) -> Path | None:
        """Write a bundle of what to try next, if anything is left to try."""
        packed = list[Path]()

        def pack(proposed: Sequence[tuple[Task, Candidate]]) -> list[tuple[int, Outcome]]:
            """The outcomes come back in a later run."""
            by_task = {task: [c for own, c in proposed if own is task] for task in self._tasks}
            packed.append(_write(self._session.setup, by_task))
            return []

        scheduler.search(self._tasks, self._session.budget, pack)
        return packed[0] if packed else None


def _write(setup: Setup, candidates: Mapping[_BundleTask, Sequence[Candidate]]) -> Path:
    path, entries = setup.bundle or setup.out / _BUNDLE, list[Entry]()
    with scratch_folder() as scratch:
        for at, (task, own) in enumerate(candidates.items()):
            if own:
                job = Path(scratch, f"job{at}")
                add_harder(write_job(task.anchor.problem, job, setup.seed), job)
                entries += [_entry(job.name, setup, task, candidate) for candidate in own]
        try:
            check_ours(setup.out, [] if setup.bundle else [_BUNDLE])
            path.parent.mkdir(parents=True, exist_ok=True)
            Bundle(setup.target.kind, setup.target.device, tuple(entries)).write(scratch, path)
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}. Pass another --bundle."
            ) from error
    return path


def _best_estimated(space: Space, logs: list[RecordLog], count: int) -> Iterator[Candidate]:
    """The tilings with the best estimates, with the compiler's default options."""
    plain, sketches = (
        Space.of(space.workload, space.target, on_device=False),
        {s.name: s for s in space.sketches},
    )
    for best in History(plain, Source.ESTIMATED, logs).best(count):
        sketch = sketches[best.sketch.name]
        yield Candidate(sketch, tuple((sketch.default.decisions | best.decisions).values()))


def _entry(job: str, setup: Setup, task: _BundleTask, candidate: Candidate) -> Entry:
    accelerator, guess = setup.backend.accelerator, Outcome(Status.OK, Source.PREDICTED)
    assert accelerator and isinstance(candidate.program, Nest)
    record = json.loads(task.search.history.record(candidate, guess).to_json())
    del record["outcome"], record["at"]
    source = accelerator.source(candidate.program, task.anchor.problem, setup.target)
    return Entry(job, source, json.dumps(record))
