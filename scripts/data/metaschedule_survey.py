"""Records of MetaSchedule's own programs, timed as those of the CPU set are."""

import shutil
from contextlib import redirect_stdout
from pathlib import Path
from sys import stderr
from typing import Any

import numpy as np
import tvm
from tvm.s_tir import meta_schedule
from tvm_ffi import structural_hash

import nltsp
from measure.timing import survey_us
from nltsp.cost.tir_reader import read_tree
from nltsp.cost.tvm_target import describe
from nltsp.records.logs.foreign import foreign_record
from nltsp.records.record import Record
from scripts.bench.metaschedule import peer, runs
from tuner.workloads.workload import Workload

# For each model: how many programs it finds, and with how many generations of MetaSchedule's
# search.
_GUIDES = {"random": (12, 0), "untrained": (36, 3), "pretrained": (48, 3)}
_POPULATION, _ROUNDS = 96, 8


def survey(workload: Workload, seed: int) -> list[Record]:
    """Time the programs that each model picks. A search meets a model's errors among its picks."""
    runs.prepare()
    function, target = (
        peer.function(workload, seed % 2 == 0),
        peer.target(),
    )
    with redirect_stdout(stderr):
        found = [each for guide in _GUIDES for each in _found(function, guide, seed)]
        schedules = [*{structural_hash(each.mod): each for each in found}.values()]
        inputs = [meta_schedule.builder.BuilderInput(each.mod, target) for each in schedules]
        paths = [each.artifact_path for each in runs.builder(timeout_sec=4).build(inputs)]
    arrays, calls, trees = runs.random_arrays(workload), [], []
    for schedule, path in zip(schedules, paths, strict=True):
        if path:
            calls.append(runs.bound(tvm.runtime.load_module(path), schedule, arrays))
            trees.append(read_tree(schedule.mod))
            shutil.rmtree(Path(path).parent)
    name, described = f"metaschedule:{workload.label}", describe(target.export())
    return [
        foreign_record(name, described, tree, tuple(float(f"{us:.4g}") for us in times))
        for tree, times in zip(trees, survey_us(calls, _ROUNDS, seed), strict=True)
    ]


def _found(function: Any, guide: str, seed: int) -> list[Any]:
    """A random half of one model's best programs, because the very best are much alike."""
    count, generations = _GUIDES[guide]
    context = meta_schedule.TuneContext(
        function,
        target=peer.target(),
        space_generator="post-order-apply",
        search_strategy=meta_schedule.search_strategy.EvolutionarySearch(
            population_size=_POPULATION if generations else 2 * count,
            init_min_unmeasured=2 * count,
            genetic_num_iters=generations,
            eps_greedy=0,
        ),
        rand_state=(seed + count) % 2**30 + 1,
    )
    context.pre_tuning(2 * count, 2 * count, cost_model=nltsp.MetaScheduleModel(guide))
    best = context.generate_measure_candidates() or []
    return [best[int(at)].sch for at in np.random.default_rng(seed).permutation(len(best))[:count]]
