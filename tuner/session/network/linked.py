"""Tune a network whose kernels are linked, from its parts to one library that is checked."""

import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from measure.cpu.run import rounded
from measure.device import DeviceGroup
from measure.timing import samples_us
from nltsp.errors import TuningError
from nltsp.outcome import Outcome, Source, Status, Verified
from tuner.report.facts import MemoryFacts, TaskFacts
from tuner.report.results import INTERRUPTED, NetworkResult
from tuner.search import scheduler
from tuner.session.checks.memo import NetworkMemo
from tuner.session.checks.verifier import Verifier
from tuner.session.memory.planning import Planned, plan
from tuner.session.memory.shrinking import shrink
from tuner.session.network.assembly import Assembly, Programs, assemble
from tuner.session.network.part import Subgraph, layers_by_task
from tuner.session.network.race import layer_times_us, race
from tuner.session.network.task import LayerTask
from tuner.session.ranges.coverage import Coverage
from tuner.session.session import Session
from tuner.session.winograd.summation import harmful_algorithms

logger = logging.getLogger(__name__)

# Weights grow when they are transformed, and share the caches with activations and other programs.
_CROWDING, MAX_COLD_BYTES = 4, 192 << 20
_RACE_SHARE, _MAX_RACE_S, _HEATS_WITHOUT_A_CLOCK = 0.15, 60.0, 6
# The share of the search after which the schedules of a range agree on how to pack the weights.
_SETTLING = 0.5
# At a size that takes longer than this, a network is not raced or timed, because trials hold there.
_MAX_RACED_US = 3e5
_TIMING_S, _SAMPLES, _CALL_US = 0.4, 15, 100
_UNCHECKED = (
    "The last check was interrupted, so the network has the kernels from before the search. "
    "To build it from the best on record, run again with the same --out and --trials 0."
)


@dataclass(frozen=True)
class Tuned:
    """The parts as they were linked, which passes for memory may have changed, and the `result`.

    `views` has the parts at each size that was timed. The `result` is of the first.
    `times` has what earlier runs have measured, if this run is in a hurry.
    """

    parts: Sequence[Subgraph]
    tasks: Sequence[LayerTask]
    assembly: Assembly
    result: NetworkResult
    views: Sequence[Sequence[Subgraph]]
    programs: Programs
    times: NetworkMemo


def tune_parts(
    session: Session,
    parts: Sequence[Subgraph],
    resumes: bool,
    epilogue_s: Callable[[Sequence[float]], float],
) -> Tuned:
    """Tune the parts together, and link them. Once every task has a kernel, Ctrl-C ends the search.

    A first Ctrl-C during the last check leaves the network that passed before the search.
    If the run `resumes`, a folder that has records is searched on. `epilogue_s` says how much of
    the budget the caller wants left over, given the network's time at each size that is timed.
    """
    setup, budget = session.setup, session.budget
    goal, target, linker = setup.memory, setup.target, setup.backend.linker
    assert linker
    planned = plan(parts, goal, target, budget) if goal else None
    parts, layouts = (planned.parts, planned.rooms.layouts) if planned else (parts, [])
    coverage = Coverage(parts, is_hurried=not budget.trials)
    problems = [workload.problem for workload, _ in coverage.workloads]
    cold_bytes = min(_CROWDING * sum(part.weights_bytes for part in parts), MAX_COLD_BYTES)
    # With no trials, a kernel is run alone only to be verified, and not even that if it is cached.
    cold_bytes, may_be_idle = (cold_bytes, False) if budget.trials else (0, True)
    with (
        session.devices(problems, cold_bytes, may_be_idle) as devices,
        linker.builders(devices, target, setup.options.timeout) as builders,
    ):
        coverage.take(tasks := _tasks(session, coverage, devices, planned, resumes))
        session.tasks = coverage.tasks_of(coverage.views[0])
        build = functools.partial(assemble, builders=builders, target=target, promised=layouts)
        budget.reserve_s = epilogue_s([0])
        scheduler.first_round(tasks, budget)
        builders.compiled([task.program for task in tasks])
        coverage.weigh()
        # A fault shows now, and not when the time is spent.
        start, verifier = time.monotonic(), Verifier(coverage, build, session)
        checked = verifier.checked()
        raced = _raced(coverage, verifier.assembly(checked.programs) if budget.trials else None)
        checked_s = time.monotonic() - start
        passed = [(task, task.winner, task.outcome) for task in tasks]
        heats_s = [checked.build_s + 18e-6 * time_us for time_us in raced.values()]
        after_s = checked_s + _TIMING_S + 10e-6 * raced[0] + epilogue_s([*raced.values()])
        race_s = min(_RACE_SHARE * budget.seconds, _MAX_RACE_S)
        race_s = race_s if np.isfinite(budget.seconds) else _HEATS_WITHOUT_A_CLOCK * sum(heats_s)
        budget.reserve_s = race_s + after_s

        def search() -> str:
            if coverage.has_ranges:
                scheduler.search(tasks, budget, pause=_SETTLING)
                coverage.settle_packings(session.ranker)
            stopped = scheduler.search(tasks, budget)
            if budget.used_trials:
                verifier.make_room()
            if planned and goal and goal.smallest and budget.used_trials:
                shrink(tasks, planned)
            end = min(time.monotonic() + race_s, budget.end - after_s)
            for done, (view, heat_s) in enumerate(zip(views, heats_s, strict=True)):
                now, own = time.monotonic(), functools.partial(build, view)
                share_s = (end - now) * heat_s / sum(heats_s[done:])
                race(view, coverage.tasks_of(view), own, heat_s, now + share_s)
            return stopped

        views = [coverage.views[at] for at in raced]
        stopped = session.until_stopped(search)
        try:
            if any(task.winner != winner for task, winner, _ in passed):
                checked = verifier.checked()
        except KeyboardInterrupt:
            if stopped == INTERRUPTED:
                raise
            logger.warning(_UNCHECKED)
            stopped = INTERRUPTED
            for task, winner, outcome in passed:
                task.winner, task.outcome = winner, outcome
        assembly = verifier.assembly(checked.programs)
    if goal and (peak_bytes := assembly.peak_bytes(target.cores)) > (goal.limit_bytes or np.inf):
        raise TuningError(
            f"no kernels that fit could be built, and those that work need {peak_bytes} bytes. "
            "Pass a larger --max-memory."
        )
    times = NetworkMemo() if budget.trials else checked.memo
    result = _finished(session, coverage, assembly, checked.error, times, stopped, resumes)
    return Tuned(parts, tasks, assembly, result, views, checked.programs, times)


def _tasks(
    session: Session,
    coverage: Coverage,
    devices: DeviceGroup,
    planned: Planned | None,
    resumes: bool,
) -> list[LayerTask]:
    searches_on = bool(session.earlier) and resumes and session.budget.trials > 0
    limits = planned.rooms.within(planned.limit_bytes) if planned else {}
    harmful = harmful_algorithms(coverage.parts) if session.setup.options.winograd else {}
    tasks = []
    for at, (workload, count) in enumerate(coverage.workloads):
        spec = workload.unsized.spec
        own = limits.get(spec), harmful.get(spec, frozenset())
        tasks.append(LayerTask(session, workload, count, devices.device(at), searches_on, *own))
    return tasks


def _raced(coverage: Coverage, assembly: Assembly | None) -> dict[int, float]:
    """The time of each view that is quick enough to race, by its position. The first always is.

    With no assembly to time, it is the sum of the kernels' times.
    """
    found = {}
    for at, (view, points) in enumerate(zip(coverage.views, coverage.points, strict=True)):
        trials_us = sum(task.count * task.best_us for task in coverage.tasks_of(view))
        if not at or trials_us <= _MAX_RACED_US:
            timed_us = layer_times_us(view, assembly.at(points)).sum() if assembly else trials_us
            found[at] = float(timed_us)
    return found


def _finished(
    session: Session,
    coverage: Coverage,
    whole: Assembly,
    error: float,
    times: NetworkMemo,
    stopped: str,
    resumes: bool,
) -> NetworkResult:
    """Time the network, and record each task's winner with its time in the network."""
    view, tasks, remembers = coverage.views[0], coverage.tasks, stopped != INTERRUPTED
    session.on_stage("timing the network")
    assembly = whole.at(coverage.points[0])
    (samples, layers_us), is_recalled = times.kept(
        ("times", coverage.points[0]),
        lambda: _timed(view, assembly, session.timing_share),
        _is_steady,
    )
    outcome = Outcome(Status.OK, Source.MEASURED, samples, Verified.DEVICE, error)
    layers, facts = layers_by_task(view, layers_us), []
    for task in tasks:
        if own := layers.get(task.spec):
            winner = task.finish(median(layers_us[at] for at, _, _ in own), remembers)
            facts.append(TaskFacts(task.workload, own, task.history, winner, task.untuned))
        else:
            task.finish(task.best_us, remembers)
    live = [size_bytes for layout in assembly.layouts for size_bytes in layout.live_bytes]
    arranged = [part.arranged for part in view if part.arranged]
    before = [step for each in arranged for step in each.before]
    ranges = ",".join(
        dict.fromkeys(str(each) for part in coverage.parts for each in part.ranges.each)
    )
    return NetworkResult(
        target=session.setup.target,
        out=session.setup.out,
        tasks=facts,
        outcome=outcome,
        effort=session.effort([record for task in tasks for record in task.records]),
        stopped=stopped,
        stored_tasks=sum(task.is_stored for task in coverage.tasks_of(view)),
        resumes=resumes,
        peak_bytes=whole.peak_bytes(session.setup.target.cores),
        weights_bytes=assembly.weights_bytes,
        arranged=arranged,
        memory=MemoryFacts([*zip(layers_us, live, strict=True)], before),
        ranges=ranges,
        precision=next(filter(None, (part.precision for part in view)), None),
        is_quantized=any(part.is_quantized for part in view),
        point=coverage.points[0][0],
        schedules=len(whole.kernels),
        is_recalled=is_recalled,
    )


def _is_steady(times_us: tuple[Sequence[float], Sequence[float]]) -> bool:
    """Whether the times of whole calls agree with those of the layers, which were taken later."""
    return math.isclose(median(times_us[0]), sum(times_us[1]), rel_tol=0.1, abs_tol=_CALL_US)


def _timed(
    parts: Sequence[Subgraph], assembly: Assembly, share: float
) -> tuple[tuple[float, ...], list[float]]:
    """Time the whole network as a user calls it, and then each layer, for a share of the usual.

    If the machine's speed changes meanwhile, the rest of the usual time goes to trying again.
    """
    seconds = share * _TIMING_S

    def call() -> None:
        for part, network in zip(parts, assembly.networks, strict=True):
            network(*part.examples)

    call()
    for _ in range(math.ceil(1 / share)):
        times = samples_us(call, seconds / 2, _SAMPLES)
        runs = int(np.clip(seconds / 2 * 1e6 / median(times), 3 * share, 100))
        layers_us = np.maximum(np.median(layer_times_us(parts, assembly, runs), axis=0), 0.001)
        if _is_steady(found := (rounded(times), layers_us.tolist())):
            break
    return found
