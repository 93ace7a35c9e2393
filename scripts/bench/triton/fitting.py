"""Fit the rates of the prior for pipelined kernels to the synthetic products."""

import argparse
from dataclasses import astuple, fields

import numpy as np
from scipy.optimize import least_squares

from nltsp.cost.paths import Floats
from nltsp.cost.priors.kernel_time import RATES, GpuRates, kernel_times
from nltsp.cost.priors.kernel_work import BlockWork, kernels_in
from nltsp.cost.tasks import TimedTrees
from nltsp.ir.chips.gpu import figures_of
from scripts.data import triton_timings

# Most synthetic shapes are large and square, so only this many of each kind count.
_OF_A_KIND = 4
# How much of a shape's mean error is forgiven, because only ratios within a shape matter.
_FORGIVEN = 0.7


def fit(arguments: argparse.Namespace) -> None:
    """Print the rates that fit best near today's. Fast configurations count the most."""
    tasks = [
        t for n in triton_timings.TRAINING for t in _balanced(triton_timings.tasks(arguments, n))
    ]
    works, start = [*map(_work_of, tasks)], np.log(astuple(RATES))

    def errors(logs: Floats) -> Floats:
        found, rates = [logs - start], GpuRates(*np.exp(logs))
        for task, work in zip(tasks, works, strict=True):
            times_us, chip = np.array(task.latency_us), figures_of(task.target.chip)
            error = np.log(kernel_times(work, chip, task.target.cores, rates)[0] / times_us)
            weight = times_us.min() / times_us
            found.append(3 * weight * (error - _FORGIVEN * np.average(error, weights=weight**2)))
        return np.concatenate(found)

    best = least_squares(errors, start, loss="soft_l1", f_scale=0.3, diff_step=1e-3, max_nfev=12)
    for each, value in zip(fields(GpuRates), np.exp(best.x), strict=True):
        print(f"{each.name} = {value:.3g}  (now {getattr(RATES, each.name):g})")


def _work_of(task: TimedTrees) -> BlockWork:
    found = kernels_in(task.parts()[0][0], figures_of(task.target.chip))
    assert found
    return found[0]


def _balanced(tasks: list[TimedTrees]) -> list[TimedTrees]:
    kinds: dict[object, list[TimedTrees]] = {}
    for task in tasks:
        facts = dict(pair.split("=") for pair in task.workload.split(","))
        sizes = [int(facts[name]) for name in "mkn"]
        layout = facts["mat1_stride_0"] == "1", facts["mat2_stride_0"] == "1", facts["using_tf32"]
        kind = *(min(size.bit_length() // 2, 6) for size in sizes), all(s % 8 == 0 for s in sizes)
        if facts["using_tf32"] != "False":
            kinds.setdefault((kind, layout), []).append(task)
    return [task for alike in kinds.values() for task in alike[:_OF_A_KIND]]
