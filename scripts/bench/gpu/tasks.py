"""The work on one workload: to check its kernels, to race it, or to collect its records."""

import re
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from measure.device import Device
from measure.kinds import accelerator_of
from measure.sources import source_of
from measure.workers.job import add_harder, write_job
from measure.workers.remote import MANY_LAUNCHES, Workers
from measure.workers.remote_device import RemoteDevice
from nltsp.cost.models.files import open_model
from nltsp.errors import TuningError
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Status
from nltsp.schedule.sketch import Candidate
from scripts.bench.gpu.kinds import (
    FAULTS,
    MAX_FAULTS,
    AvoidingRanker,
    KernelKind,
    candidates_to_check,
    is_among,
    pipeline_of,
)
from scripts.bench.gpu.results import Race, Results, Verdict
from scripts.bench.gpu.workloads import HELD_OUT
from scripts.data.sampling import drawn, population
from tuner.backends.kinds import backend_of
from tuner.backends.space import Space
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.search import Search
from tuner.workloads.spec import parse_spec

_FINALS_S = 5.0
_TMA = "triton.descriptors"


@dataclass(frozen=True)
class TaskContext:
    """What a task works with. Its temporary files go under `scratch`."""

    target: Target
    workers: Workers
    results: Results
    scratch: Path
    seed: int

    def rng(self, spec: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(spec.encode())])

    def allowed(self, space: Space, candidates: list[Candidate]) -> list[Candidate]:
        avoided = self.results.avoided()
        return [each for each in candidates if not is_among(avoided, space.spec, each)]


class _ReportingHistory(History):
    """A history that passes each outcome to the results, and gives up if kernels keep faulting.

    With no `split`, the outcomes are checks. Otherwise they are trials, and `lots` are the
    candidates of the random half.
    """

    def __init__(
        self, context: TaskContext, space: Space, split: str = "", lots: Sequence[Candidate] = ()
    ):
        super().__init__(space, context.workers.devices.source, [])
        self.space, self._results, self._split, self._faults = space, context.results, split, 0
        self._lots = {each.key for each in lots}

    def source(self, candidate: Candidate) -> str:
        assert isinstance(candidate.program, Nest)
        return source_of(candidate.program, self.space.workload.problem, self.space.target)

    def add(self, candidate: Candidate, outcome: Outcome) -> None:
        super().add(candidate, outcome)
        record = self.records[-1]
        spec, sketch, decisions = record.workload, record.sketch, record.decisions
        kind = KernelKind.of(spec, sketch, decisions)
        verdict = Verdict(kind, spec, pipeline_of(decisions), outcome.status)
        if self._split:
            device = "-".join(re.findall("[a-z0-9]+", record.target.device.lower()))
            half = "random" if candidate.key in self._lots else "searched"
            line = replace(record, at=round(record.at)).to_json()
            self._results.add_trial(verdict, Path(self._split, f"{device}.{half}.jsonl.gz"), line)
        else:
            self._results.add_check(verdict)
        # A kernel that spills its registers is rightly refused, and is not a failure.
        if outcome.status not in (Status.OK, Status.ILLEGAL):
            details = {"sketch": sketch, "decisions": decisions, "source": self.source(candidate)}
            self._results.add_failure(spec, f"{outcome.status}: {outcome.reason}", **details)
        self._faults += outcome.status in FAULTS
        if self._faults == MAX_FAULTS:
            raise TuningError(f"it was given up after {MAX_FAULTS} faults")


def check(context: TaskContext, spec: str, deadline: float, thorough: bool) -> None:
    """Check a workload's kernels on every kind of input, over many launches. Nothing is timed."""
    history = _ReportingHistory(context, space := Space.of(parse_spec(spec), context.target))
    candidates = candidates_to_check(space, thorough, rng := context.rng(spec)) + with_tma(
        space, rng
    )
    candidates = context.allowed(space, candidates)
    with TemporaryDirectory(dir=context.scratch) as folder:
        add_harder(write_job(space.workload.problem, job := Path(folder, "job"), context.seed), job)
        sources = [*map(history.source, candidates)]
        with closing(context.workers.measure(job, sources, 0, deadline, MANY_LAUNCHES)) as outcomes:
            for at, outcome in outcomes:
                history.add(candidates[at], outcome)


def with_tma(space: Space, rng: np.random.Generator) -> list[Candidate]:
    """For each sketch that can load by TMA, a few random candidates that do."""
    found = []
    for sketch in (each for each in space.sketches if _TMA in each.default.decisions):
        lots = (Candidate(sketch, tuple(row)) for row in population(sketch, rng, 40).tolist())
        found += [each for each in lots if each.decisions[_TMA] > 1][:2]
    return found


def race(context: TaskContext, spec: str, end: float, seconds: float, trials: float) -> None:
    """Tune a workload as a user would, and time torch's operator."""
    workload, budget = parse_spec(spec), Budget(min(seconds, end - time.monotonic()), trials)
    budget.reserve_s = min(_FINALS_S, budget.seconds / 4)
    history = _ReportingHistory(context, Space.of(workload, context.target), HELD_OUT)
    with _searching(context, history, budget) as (search, device):
        stopped = search.run()
        if (chosen := search.choose(_FINALS_S)) is None:
            raise TuningError(f"no candidate worked: {stopped}")
        in_torch = backend_of(context.target.kind).peer
        (winner, outcome), peer = chosen, in_torch.times(device, workload) if in_torch else None
    trial_us = history.record_of(winner).latency_us
    assert trial_us
    figures = workload.problem.flops, budget.used_trials, winner.sketch.name
    timed = [("triton" in r.sketch, r.latency_us) for r in history.records if r.latency_us]
    routes = [min((us for own, us in timed if own == each), default=None) for each in (False, True)]
    context.results.add_race(spec, Race(workload.spec, *figures, outcome, trial_us, peer, *routes))


def collect(context: TaskContext, spec: str, end: float, split: str, trials: int) -> None:
    """Collect records: half at random, and half from a search that learns from the first half."""
    space, budget = (
        Space.of(parse_spec(spec), context.target),
        Budget(end - time.monotonic(), trials),
    )
    lots = context.allowed(space, drawn(space, trials // 2, context.rng(spec)))
    with _searching(context, _ReportingHistory(context, space, split, lots), budget) as (
        search,
        device,
    ):
        search.measure(lots, budget.deadline, device.backlog)
        search.run()


@contextmanager
def _searching(
    context: TaskContext, history: _ReportingHistory, budget: Budget
) -> Iterator[tuple[Search, RemoteDevice]]:
    space, avoided = history.space, context.results.avoided()
    if is_among(avoided, space.spec, space.default):
        history.tried.add(space.default.key)
    ranker = AvoidingRanker(open_model("pretrained", context.target, context.seed), space, avoided)
    with TemporaryDirectory(dir=context.scratch) as folder:
        settings = context.target, context.workers, Path(folder), context.seed
        kind = accelerator_of(context.target.kind)
        with closing(RemoteDevice(kind, space.workload.problem, *settings)) as device:
            yield (
                Search(space, ranker, cast(Device[Any], device), history, budget, context.seed),
                device,
            )
