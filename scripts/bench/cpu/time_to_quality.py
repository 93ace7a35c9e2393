"""Race the tuner against MetaSchedule, for `scripts.bench.cpu.kernels metaschedule`.

Each side tunes alone. Then every kernel that was either side's best at some moment is built again
and timed in turns with all the others, so that neither curve rests on a lucky timing. Our clock
starts with the process; MetaSchedule's starts after its imports.
"""

import contextlib
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from measure.cpu.build import CpuBuilder
from nltsp.records.log import RecordLog
from nltsp.runtime.arrays import Array
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.library import Library, open_library
from nltsp.runtime.cpu.toolchain import Runtime
from scripts.bench.command import run_command
from scripts.bench.metaschedule import runs
from scripts.bench.metaschedule.runs import Curve, Leaders
from tuner.artifacts.kernel import Kernel
from tuner.backends.space import Space
from tuner.workloads.spec import parse_spec
from tuner.workloads.workload import Workload

OUR_SECONDS, THEIR_SECONDS = 20, 600


@dataclass(frozen=True)
class QualityRace:
    workload: Workload
    name: str
    ours: Curve
    theirs: Curve
    trials: int


def race(spec: str, keep: Path, seed: int) -> QualityRace:
    """Race on one workload. MetaSchedule's trials are reused from `keep`; ours are always new."""
    workload = parse_spec(spec)
    log = keep / f"{workload.label}-metaschedule{seed}.json"
    trials = runs.trials(workload, log, seed, THEIR_SECONDS)
    arrays = runs.random_arrays(workload)
    ours, theirs = runs.curves(
        _our_leaders(workload, keep / f"{workload.label}-ours", seed, arrays),
        runs.leaders(workload, trials, arrays),
    )
    return QualityRace(workload, spec, ours, theirs, len(trials))


def _our_leaders(workload: Workload, out: Path, seed: int, arrays: list[Array]) -> Leaders:
    """Each kernel that was our best at some moment. The last is the one that was exported."""
    shutil.rmtree(out, ignore_errors=True)
    run = run_command(workload.spec, OUR_SECONDS, out, "--no-winograd", f"--seed={seed}")
    records = RecordLog(out / "records.jsonl").read()
    (x, w, y), problem, target = arrays, workload.problem, records[0].target
    space, found = Space.of(workload, target, use_winograd=False), Leaders()
    timed = [(r.at - run.start, r.latency_us, space.rebuild(r)) for r in records if r.latency_us]
    with contextlib.chdir(out):
        builder = CpuBuilder(target.chip, Runtime.compile(out), out)
        for at, _, candidate in runs.leading(timed):
            path = out / f"leader{len(found)}.so"
            plan = builder.build(candidate.program, path, True)
            plan = replace(plan, inputs=problem.inputs, outputs=problem.outputs)
            library = Library(open_library(path.read_bytes(), target), plan)
            call = Callee(library).bind({"w": w})
            found.append((at, partial(call, x, out=y)))
    return [*found, (run.wall_s, partial(Kernel(out).prepare(w), x, out=y))]


def plot(races: list[QualityRace], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(races), 3), layout="constrained")
    for axes, each in zip(figure.subplots(1, len(races), squeeze=False)[0], races, strict=True):
        curves = ("nltsp", each.ours, OUR_SECONDS), ("MetaSchedule", each.theirs, THEIR_SECONDS)
        for name, curve, end in curves:
            moments, times_us = map(np.array, zip(*curve.points, strict=True))
            gflops = np.maximum.accumulate(each.workload.problem.flops / times_us / 1e3)
            edges = [moments[0], *moments, max(end, moments[-1])]
            axes.step(edges, [0, *gflops, gflops[-1]], where="post", label=name)
        axes.set(xscale="log", xlabel="seconds of tuning", xlim=(2, 800), ylim=(0, None))
        axes.set_title(each.name, fontsize=9)
    figure.axes[0].set_ylabel("GFLOPS of the best so far")
    figure.axes[0].legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
