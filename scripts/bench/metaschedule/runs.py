"""Tune with stock MetaSchedule, and build again the kernels that led at some moment."""

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from measure.checks.inputs import InputKind, fill
from nltsp.ir.chips.cpu import cpu_target
from nltsp.runtime.arrays import Array
from scripts.bench.cpu.peers import Call, in_turns_us, paired_us
from scripts.bench.metaschedule import peer
from tuner.workloads.workload import Workload

# Seconds into a run, and the kernel that became its best then.
Leaders = list[tuple[float, Call]]


@dataclass(frozen=True)
class Curve:
    """A run's progress: seconds into the run, and µs of the kernel that became its best then."""

    points: list[tuple[float, float]]

    @property
    def best_us(self) -> float:
        return min(us for _, us in self.points)

    def reaches(self, goal_us: float) -> float:
        return next((at for at, us in self.points if us <= goal_us), math.inf)


def curves(*sides: Leaders, paired: bool = False) -> list[Curve]:
    """Each side's curve. All kernels are timed in turns, so no curve rests on a lucky timing.

    Kernels that share their threads can be `paired`, which is more precise.
    """
    calls = {f"{s}.{n}": call for s, side in enumerate(sides) for n, (_, call) in enumerate(side)}
    times = paired_us(calls, 10) if paired else in_turns_us(calls)
    return [
        Curve([(at, times[f"{s}.{n}"]) for n, (at, _) in enumerate(side)])
        for s, side in enumerate(sides)
    ]


def random_arrays(workload: Workload) -> list[Array]:
    arrays = [tensor.empty() for tensor in workload.problem.inputs + workload.problem.outputs]
    for array in arrays:
        fill(array, InputKind.NOISE, np.random.default_rng(0))
    return arrays


def leading(found: list[Any]) -> list[Any]:
    """The trials that are faster than all before them.

    Each trial starts with a moment and a time.
    """
    kept: list[Any] = []
    for trial in found:
        if not kept or trial[1] < kept[-1][1]:
            kept.append(trial)
    return kept


class _TimeIsUpError(RuntimeError):
    pass


def trials(
    workload: Workload,
    log: Path,
    seed: int,
    seconds: float,
    model: Callable[[], Any] = lambda: "xgb",
) -> list[Any]:
    """The moment, time and trace of each trial, read from `log` if it exists.

    The clock starts after the imports. The batch that is under way at the end counts too.
    """
    prepare()
    if not log.exists():
        log.parent.mkdir(parents=True, exist_ok=True)
        found = _tune(workload, log.with_suffix(""), seed, seconds, model)
        log.write_text(json.dumps(found, default=lambda number: number.value))
    return list(json.loads(log.read_text()))


def prepare() -> None:
    os.environ["TVM_NUM_THREADS"] = str(cpu_target().cores)
    peer.skip_intrinsics()
    cloudpickle.register_pickle_by_value(peer)


def builder(**options: float) -> Any:
    return meta_schedule.builder.LocalBuilder(initializer=peer.skip_intrinsics, **options)


def leaders(workload: Workload, found: list[Any], arrays: list[Array]) -> Leaders:
    """The kernels that led a run.

    Trials are reported in batches, so only a batch's best can lead.
    """
    best = {at: trace for at, _, trace in leading(found)}
    return [(at, _call(workload, trace, arrays)) for at, trace in best.items()]


def _tune(
    workload: Workload, folder: Path, seed: int, seconds: float, model: Callable[[], Any]
) -> list[Any]:
    found: list[Any] = []

    @derived_object
    class Watch(meta_schedule.measure_callback.PyMeasureCallback):  # type: ignore[misc]
        def apply(
            self, _scheduler: Any, _task: int, candidates: Any, _built: Any, ran: Any
        ) -> None:
            at = time.time() - start
            for candidate, result in zip(candidates, ran, strict=True):
                if result.run_secs:
                    us = 1e6 * float(np.mean([*map(float, result.run_secs)]))
                    found.append((at, us, candidate.sch.trace.as_json()))
            if at > seconds:
                raise _TimeIsUpError

    start = time.time()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            meta_schedule.tune_tir(
                peer.function(workload),
                peer.target(),
                str(folder),
                max_trials_global=10**6,
                seed=seed + 1,
                cost_model=model(),
                builder=builder(),
                measure_callbacks=[*meta_schedule.MeasureCallback.create("default"), Watch()],
            )
    except RuntimeError:  # TVM does not keep the class of an error that passes through it.
        if time.time() - start < seconds:
            raise
    return found


def _call(workload: Workload, trace: Any, arrays: list[Array]) -> Call:
    schedule = s_tir.Schedule(peer.function(workload))
    s_tir.schedule.Trace.apply_json_to_schedule(trace, schedule)
    built = meta_schedule.builder.local_builder.default_build(schedule.mod, peer.target(), None)
    return bound(built, schedule, arrays)


def bound(built: Any, schedule: Any, arrays: list[Array]) -> Call:
    """A call of a built schedule on the arrays. The weights are taken as already packed."""
    module = s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(schedule.mod)
    shapes = [tuple(map(int, param.shape)) for param in module["main"].params]
    tensors = [
        tvm.runtime.from_dlpack(a.reshape(shape)) for a, shape in zip(arrays, shapes, strict=True)
    ]
    return partial(built["main"], *tensors)
