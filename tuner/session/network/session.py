"""One run that tunes a network for the CPU, from its parts to a library that is checked."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from measure.timing import samples_us
from nltsp.cost.models.files import open_model
from nltsp.errors import TuningError
from nltsp.outcome import Outcome, Source, Status, Verified
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from tuner.search import scheduler
from tuner.search.budget import Budget
from tuner.search.ranking import Ranker
from tuner.session.checks.check import Mismatch, judge
from tuner.session.memory.planning import plan
from tuner.session.memory.shrinking import shrink
from tuner.session.network.assembly import Assembly, assemble
from tuner.session.network.part import Subgraph, workloads_of
from tuner.session.network.race import layer_times_us, race
from tuner.session.network.task import Shared, Task
from tuner.session.options import Options
from tuner.session.run import INTERRUPTED, Observer
from tuner.session.winograd.summation import harmful_algorithms

# Weights grow when they are transformed, and share the caches with activations and other programs.
_CROWDING, _MAX_COLD_BYTES = 4, 192 << 20
_RACE_SHARE, _MAX_RACE_S, _HEATS_WITHOUT_A_CLOCK = 0.15, 60.0, 6
_TIMING_S, _SAMPLES = 0.4, 15


@dataclass(frozen=True)
class Tuned:
    """`outcome` is of all the parts together, and `layers_us` has the time of each of their layers.

    `winners` go with the tasks.
    """

    parts: Sequence[Subgraph]
    tasks: Sequence[Task]
    winners: Sequence[Record | None]
    assembly: Assembly
    outcome: Outcome
    layers_us: Sequence[float]
    ranker: Ranker
    stopped: str
    resumes: bool


def tune_parts(
    parts: Sequence[Subgraph],
    options: Options,
    budget: Budget,
    log: RecordLog,
    resumes: bool = True,
    observer: Observer | None = None,
    epilogue_s: Callable[[float], float] = lambda latency_us: 0.0,
) -> Tuned:
    """Ctrl-C ends the search, once every task has a kernel.

    If it `resumes`, a folder that has records is searched on. `epilogue_s` says how much of the
    budget the caller wants left over, given the network's time.
    """
    goal, target = options.memory, options.target
    planned = plan(parts, goal, target, budget) if goal else None
    parts, layouts = (planned.parts, planned.rooms.layouts) if planned else (parts, [])
    rooms = planned.rooms.within(planned.limit_bytes) if planned else {}
    workloads, tasks = workloads_of(parts), list[Task]()
    flops = sum(workload.problem.flops * count for workload, count in workloads)
    problems = [workload.problem for workload, _ in workloads]
    cold_bytes = min(_CROWDING * sum(part.weights_bytes for part in parts), _MAX_COLD_BYTES)

    def on_trial() -> None:
        if observer:
            whole = all(t.best_us or t.is_plain for t in tasks)
            best_us = sum(t.count * t.best_us for t in tasks) if whole else None
            observer(budget, best_us, Source.MEASURED, flops)

    linker = options.backend.linker
    assert linker
    settings = target, options.site, options.seed, options.timeout_s, cold_bytes
    with linker.harness(problems, *settings) as (device_of, builders):
        ranker = Ranker(open_model(options.model, target, options.seed), target)
        earlier = defaultdict[str, list[Record]](list)
        for record in log.useful():
            earlier[record.workload].append(record)
        searches_on = resumes and bool(earlier) and budget.trials > 0
        shared = Shared(options, log, earlier, ranker, budget, searches_on, on_trial)
        harmful = harmful_algorithms(parts) if options.winograd else {}
        for at, (workload, count) in enumerate(workloads):
            limits = rooms.get(workload.spec), harmful.get(workload.spec, frozenset())
            tasks.append(Task(workload, count, device_of(at), shared, *limits))
        build = functools.partial(
            assemble, parts, builders=builders, target=target, promised=layouts
        )

        budget.reserve_s = epilogue_s(0)
        scheduler.first_round(tasks, budget)
        builders.compiled([task.program for task in tasks])
        # A fault shows now, and not when the time is spent.
        start = time.monotonic()
        assembly, error, build_s = _checked(parts, tasks, build, options.seed)
        first_us = float(layer_times_us(parts, assembly).sum())
        checked_s, winners = time.monotonic() - start, [task.winner for task in tasks]
        heat_s = build_s + 18e-6 * first_us
        after_s = checked_s + _TIMING_S + 10e-6 * first_us + epilogue_s(first_us)
        race_s = min(_RACE_SHARE * budget.seconds, _MAX_RACE_S)
        race_s = race_s if np.isfinite(budget.seconds) else _HEATS_WITHOUT_A_CLOCK * heat_s
        budget.reserve_s = race_s + after_s
        try:
            stopped = scheduler.search(tasks, budget)
            if planned and goal and goal.smallest and budget.used_trials:
                shrink(tasks, planned)
            race(parts, tasks, build, heat_s, min(time.monotonic() + race_s, budget.end - after_s))
        except KeyboardInterrupt:
            stopped = INTERRUPTED
        if winners != [task.winner for task in tasks]:
            del assembly
            assembly, error, _ = _checked(parts, tasks, build, options.seed)
    if goal and (peak_bytes := assembly.peak_bytes(target.cores)) > (goal.limit_bytes or np.inf):
        raise TuningError(
            f"no kernels that fit could be built, and those that work need {peak_bytes} bytes. "
            "Pass a larger --max-memory."
        )
    outcome, layers_us = _timed(parts, assembly, error)
    by_task = defaultdict[str, list[float]](list)
    for layer, us in zip((each for p in parts for each in p.layers), layers_us, strict=True):
        by_task[layer.task.spec].append(us)
    remember = stopped != INTERRUPTED
    records = [task.finish(median(by_task[task.workload.spec]), remember) for task in tasks]
    return Tuned(parts, tasks, records, assembly, outcome, layers_us, ranker, stopped, resumes)


def _checked(
    parts: Sequence[Subgraph], tasks: Sequence[Task], build: Callable[..., Assembly], seed: int
) -> tuple[Assembly, float, float]:
    """With its error, and the seconds that building it took.

    While it is wrong, Winograd gives way to plain summation, and a kernel that is to blame to the
    default schedule.
    """
    while True:
        start = time.monotonic()
        assembly = build({task.workload.spec: task.program for task in tasks})
        build_s, winograd = time.monotonic() - start, [t for t in tasks if t.uses_winograd]
        if not isinstance(verdict := judge(parts, assembly, seed, bool(winograd)), Mismatch):
            return assembly, verdict, build_s
        blamed = [task for task in tasks if task.workload.spec == verdict.kernel]
        if any(task.use_default() for task in blamed):
            continue
        if not winograd:
            raise TuningError(verdict.message)
        for task in tasks:
            task.forgo_winograd()


def _timed(
    parts: Sequence[Subgraph], assembly: Assembly, error: float
) -> tuple[Outcome, list[float]]:
    """The whole as a user calls it, and each layer."""

    def call() -> None:
        for part, network in zip(parts, assembly.networks, strict=True):
            network(*part.examples)

    call()
    times = samples_us(call, _TIMING_S / 2, _SAMPLES)
    runs = int(np.clip(_TIMING_S / 2 * 1e6 / median(times), 3, 100))
    layers_us = np.maximum(np.median(layer_times_us(parts, assembly, runs), axis=0), 0.001)
    rounded = tuple(float(f"{time_us:.5g}") for time_us in times)
    return Outcome(Status.OK, Source.MEASURED, rounded, Verified.DEVICE, error), layers_us.tolist()
