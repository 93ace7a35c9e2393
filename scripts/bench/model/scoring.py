"""Time scoring for each candidate, in turns with MetaSchedule, on one computation."""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm.s_tir import meta_schedule

from nltsp.cost.features import extract
from nltsp.cost.models.files import open_model
from nltsp.cost.paths import paths_of
from nltsp.ir.chips.cpu import cpu_target
from nltsp.ir.chips.gpu import gpu_target
from nltsp.ir.target import Target
from nltsp.schedule.batch import Ints
from nltsp.schedule.sketch import Sketch
from scripts.bench.command import COMMAND
from scripts.bench.metaschedule import peer
from scripts.bench.model.figures import SEEDS, spread
from scripts.bench.tables import header, row
from tuner.backends.space import Space
from tuner.search.ranking import Ranker
from tuner.workloads.spec import parse_spec
from tuner.workloads.workload import Workload

_SPEC, _A100 = "conv2d", "nvidia/nvidia-a100"
_POPULATION, _PEER_CANDIDATES, _ROUNDS = 2048, 64, 5

# Does some work, and returns the number of candidates that it covered.
Work = Callable[[], int]


def scoring(_: argparse.Namespace) -> None:
    """Compare scoring rates. MetaSchedule has every core and runs no model; we have one thread."""
    workload = parse_spec(_SPEC)
    for target in (cpu_target(), gpu_target("cuda")):
        seeds = [_rates(_ours(workload, target, s) | _theirs(workload, target, s)) for s in SEEDS]
        header(f"`{_SPEC}` for `{target}`", "candidates a second", "× MetaSchedule's")
        for ours, theirs in [("ranks", "replay and features"), ("features", "features alone")]:
            row(f"MetaSchedule: {theirs}", spread((each[theirs] for each in seeds), 0), "")
            ratio = spread((each[ours] / each[theirs] for each in seeds), 0)
            row(f"ours: decisions to {ours}", spread((each[ours] for each in seeds), 0), ratio)
        row("ours, within a search", spread((_in_a_search(target, s) for s in SEEDS), 0), "")


def _rates(works: dict[str, Work]) -> dict[str, float]:
    def rate(work: Work) -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    rounds = [[*map(rate, works.values())] for _ in range(_ROUNDS)]
    return dict(zip(works, np.median(rounds, axis=0).tolist(), strict=True))


def _ours(workload: Workload, target: Target, seed: int) -> dict[str, Work]:
    """Our work, over all of the workload's sketches.

    A candidate that is drawn twice counts once.
    """
    rng = np.random.default_rng(seed)
    populations = {s: _population(s, rng) for s in Space.of(workload, target).sketches}
    ranker = Ranker(open_model("pretrained", target, seed), target)

    def features(sketch: Sketch, decisions: Ints) -> int:
        return extract(paths_of(sketch.trees(decisions)), len(decisions), target).trees

    return {
        "ranks": lambda: sum(len(ranker.rank(*each).keys) for each in populations.items()),
        "features": lambda: sum(features(*each) for each in populations.items()),
    }


def _population(sketch: Sketch, rng: np.random.Generator) -> Ints:
    drawn = np.stack([rng.choice(hole.choices, 4 * _POPULATION) for hole in sketch.holes], axis=1)
    return drawn[sketch.legal(drawn)][:_POPULATION]


def _theirs(workload: Workload, target: Target, seed: int) -> dict[str, Work]:
    peer.skip_intrinsics()
    rules = "cuda" if target.kind == "cuda" else "from-target"
    context = meta_schedule.TuneContext(
        peer.function(workload),
        target=tvm.target.Target(_A100) if target.kind == "cuda" else peer.target(),
        space_generator=meta_schedule.space_generator.PostOrderApply(None, rules, rules, rules),
        search_strategy="replay-trace",
        rand_state=seed + 1,
        num_threads=cpu_target().cores,
    )
    context.pre_tuning(10**6, _PEER_CANDIDATES)
    extractor = meta_schedule.feature_extractor.PerStoreFeature()

    def features(candidates: Any) -> int:
        return len(extractor.extract_from(context, candidates))

    return {
        "replay and features": lambda: features(context.generate_measure_candidates()),
        "features alone": partial(features, context.generate_measure_candidates()),
    }


def _in_a_search(target: Target, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        words = f"--workload {_SPEC} --trials 100 --seed {seed} --store none --json".split()
        words += ["--target", str(target), "--out", out]
        done = subprocess.run([*COMMAND, *words], capture_output=True, check=True)
    figures = json.loads(done.stdout)
    return float(figures["scored"] / figures["scoring_seconds"])
