"""Tune a network whose kernels are linked, from its parts to one library that is checked."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from measure.device import DeviceGroup
from measure.timing import samples_us
from nltsp.errors import TuningError
from nltsp.outcome import Outcome, Source, Status, Verified
from tuner.report.facts import MemoryFacts, TaskFacts
from tuner.report.results import INTERRUPTED, NetworkResult
from tuner.search import scheduler
from tuner.session.checks.check import Mismatch, judge
from tuner.session.memory.planning import Planned, plan
from tuner.session.memory.shrinking import shrink
from tuner.session.network.assembly import Assembly, assemble
from tuner.session.network.part import Subgraph, layers_by_task, workloads_of
from tuner.session.network.race import layer_times_us, race
from tuner.session.network.task import LayerTask
from tuner.session.session import Session
from tuner.session.winograd.summation import harmful_algorithms

logger = logging.getLogger(__name__)

# Weights grow when they are transformed, and share the caches with activations and other programs.
_CROWDING, _MAX_COLD_BYTES = 4, 192 << 20
_RACE_SHARE, _MAX_RACE_S, _HEATS_WITHOUT_A_CLOCK = 0.15, 60.0, 6
_TIMING_S, _SAMPLES = 0.4, 15
_UNCHECKED = (
    "The last check was interrupted, so the network has the kernels from before the search. "
    "To build it from the best on record, run again with the same --out and --trials 0."
)


@dataclass(frozen=True)
class Tuned:
    """The parts as they were linked, which passes for memory may have changed, and the `result`."""

    parts: Sequence[Subgraph]
    tasks: Sequence[LayerTask]
    assembly: Assembly
    result: NetworkResult


def tune_parts(
    session: Session, parts: Sequence[Subgraph], resumes: bool, epilogue_s: Callable[[float], float]
) -> Tuned:
    """Tune the parts together, and link them. Once every task has a kernel, Ctrl-C ends the search.

    A first Ctrl-C during the last check leaves the network that passed before the search.
    If the run `resumes`, a folder that has records is searched on. `epilogue_s` says how much of
    the budget the caller wants left over, given the network's time.
    """
    setup, budget = session.setup, session.budget
    goal, target, linker = setup.memory, setup.target, setup.backend.linker
    assert linker
    planned = plan(parts, goal, target, budget) if goal else None
    parts, layouts = (planned.parts, planned.rooms.layouts) if planned else (parts, [])
    problems = [workload.problem for workload, _ in workloads_of(parts)]
    cold_bytes = min(_CROWDING * sum(part.weights_bytes for part in parts), _MAX_COLD_BYTES)
    with (
        session.devices(problems, cold_bytes) as devices,
        linker.builders(devices, target, setup.options.timeout) as builders,
    ):
        session.tasks = tasks = _tasks(session, parts, devices, planned, resumes)
        build = functools.partial(
            assemble, parts, builders=builders, target=target, promised=layouts
        )
        budget.reserve_s = epilogue_s(0)
        scheduler.first_round(tasks, budget)
        builders.compiled([task.program for task in tasks])
        # A fault shows now, and not when the time is spent.
        start = time.monotonic()
        assembly, error, build_s = _checked(parts, tasks, build, setup.seed)
        first_us = float(layer_times_us(parts, assembly).sum())
        checked_s = time.monotonic() - start
        passed = [(task, task.winner, task.outcome) for task in tasks]
        heat_s = build_s + 18e-6 * first_us
        after_s = checked_s + _TIMING_S + 10e-6 * first_us + epilogue_s(first_us)
        race_s = min(_RACE_SHARE * budget.seconds, _MAX_RACE_S)
        race_s = race_s if np.isfinite(budget.seconds) else _HEATS_WITHOUT_A_CLOCK * heat_s
        budget.reserve_s = race_s + after_s

        def search() -> str:
            stopped = scheduler.search(tasks, budget)
            if planned and goal and goal.smallest and budget.used_trials:
                shrink(tasks, planned)
            race(parts, tasks, build, heat_s, min(time.monotonic() + race_s, budget.end - after_s))
            return stopped

        stopped = session.until_stopped(search)
        try:
            if any(task.winner != winner for task, winner, _ in passed):
                assembly, error, _ = _checked(parts, tasks, build, setup.seed)
        except KeyboardInterrupt:
            if stopped == INTERRUPTED:
                raise
            logger.warning(_UNCHECKED)
            stopped = INTERRUPTED
            for task, winner, outcome in passed:
                task.winner, task.outcome = winner, outcome
    if goal and (peak_bytes := assembly.peak_bytes(target.cores)) > (goal.limit_bytes or np.inf):
        raise TuningError(
            f"no kernels that fit could be built, and those that work need {peak_bytes} bytes. "
            "Pass a larger --max-memory."
        )
    result = _finished(session, parts, tasks, assembly, error, stopped, resumes)
    return Tuned(parts, tasks, assembly, result)


def _tasks(
    session: Session,
    parts: Sequence[Subgraph],
    devices: DeviceGroup,
    planned: Planned | None,
    resumes: bool,
) -> list[LayerTask]:
    searches_on = bool(session.earlier) and resumes and session.budget.trials > 0
    limits = planned.rooms.within(planned.limit_bytes) if planned else {}
    harmful, tasks = harmful_algorithms(parts) if session.setup.options.winograd else {}, []
    for at, (workload, count) in enumerate(workloads_of(parts)):
        own = limits.get(workload.spec), harmful.get(workload.spec, frozenset())
        tasks.append(LayerTask(session, workload, count, devices.device(at), searches_on, *own))
    return tasks


def _finished(
    session: Session,
    parts: Sequence[Subgraph],
    tasks: Sequence[LayerTask],
    assembly: Assembly,
    error: float,
    stopped: str,
    resumes: bool,
) -> NetworkResult:
    """Time the network, and record each task's winner with its time in the network."""
    outcome, layers_us = _timed(parts, assembly, error)
    layers, facts = layers_by_task(parts, layers_us), []
    for task in tasks:
        own = layers[task.spec]
        winner = task.finish(median(layers_us[at] for at, _, _ in own), stopped != INTERRUPTED)
        facts.append(TaskFacts(task.workload, own, task.history, winner, task.untuned))
    live = [size_bytes for layout in assembly.layouts for size_bytes in layout.live_bytes]
    arranged = [part.arranged for part in parts if part.arranged]
    before = [step for each in arranged for step in each.before]
    return NetworkResult(
        target=session.setup.target,
        out=session.setup.out,
        tasks=facts,
        outcome=outcome,
        effort=session.effort([record for task in tasks for record in task.records]),
        stopped=stopped,
        stored_tasks=sum(task.is_stored for task in tasks),
        resumes=resumes,
        peak_bytes=assembly.peak_bytes(session.setup.target.cores),
        weights_bytes=assembly.weights_bytes,
        arranged=arranged,
        memory=MemoryFacts([*zip(layers_us, live, strict=True)], before),
    )


def _checked(
    parts: Sequence[Subgraph], tasks: Sequence[LayerTask], build: Callable[..., Assembly], seed: int
) -> tuple[Assembly, float, float]:
    """A network that passes its check, with its error and the seconds that building it took.

    While the network is wrong, a kernel that is to blame gives way to the default schedule, or
    else Winograd to plain summation.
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
    """Time the whole network as a user calls it, and then each of its layers."""

    def call() -> None:
        for part, network in zip(parts, assembly.networks, strict=True):
            network(*part.examples)

    call()
    times = samples_us(call, _TIMING_S / 2, _SAMPLES)
    runs = int(np.clip(_TIMING_S / 2 * 1e6 / median(times), 3, 100))
    layers_us = np.maximum(np.median(layer_times_us(parts, assembly, runs), axis=0), 0.001)
    rounded = tuple(float(f"{time_us:.5g}") for time_us in times)
    return Outcome(Status.OK, Source.MEASURED, rounded, Verified.DEVICE, error), layers_us.tolist()
