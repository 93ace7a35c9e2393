"""Stock MetaSchedule with its own cost model, and with ours."""

import argparse
import functools
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import nltsp
from scripts.bench.cpu.suites import FOR_THE_PLUG_IN
from scripts.bench.metaschedule import runs
from scripts.bench.model.figures import SEEDS, kept, spread
from scripts.bench.tables import header, row
from tuner.workloads.spec import parse_spec

_SECONDS = 300


def plug_in(arguments: argparse.Namespace) -> None:
    """Time how soon each model comes within 3% of the default model's best after five minutes.

    A plug-in that never gets there is counted as taking ten minutes.
    """
    header(
        "workload",
        "seed",
        "the default's result, µs",
        "it got there after",
        "the plug-in after",
        "ratio",
        "the plug-in's best, µs",
    )
    ratios = np.zeros((len(SEEDS), len(FOR_THE_PLUG_IN)))
    for column, spec in enumerate(FOR_THE_PLUG_IN):
        for seed in SEEDS:
            stem = arguments.keep / "plug-in" / f"{parse_spec(spec).label}-seed{seed}"
            points = kept(Path(f"{stem}.json"), functools.partial(_race, spec, seed, stem))
            default, ours = map(runs.Curve, points)
            theirs_s, ours_s = (each.reaches(1.03 * default.best_us) for each in (default, ours))
            ratios[seed, column] = ratio = theirs_s / min(ours_s, 2 * _SECONDS)
            moments = (
                f"{theirs_s:.0f} s",
                f"{ours_s:.0f} s".replace("inf s", "never"),
                f"{ratio:.1f}×",
            )
            row(spec, seed, f"{default.best_us:.0f}", *moments, f"{ours.best_us:.0f}")
    means = [geometric_mean(each) for each in ratios]
    print(f"\nGeometric mean over the workloads: {spread(means, 1)}× sooner.")


def _race(spec: str, seed: int, stem: Path) -> list[list[tuple[float, float]]]:
    """The curves of the default model and of the plug-in, which gets two thirds of the time."""
    workload, model = parse_spec(spec), functools.partial(nltsp.MetaScheduleModel, seed=seed)
    sides = (
        runs.trials(workload, Path(f"{stem}-default.json"), seed, _SECONDS),
        runs.trials(workload, Path(f"{stem}-ours.json"), seed, _SECONDS / 1.5, model),
    )
    arrays = runs.random_arrays(workload)
    curves = runs.curves(*(runs.leaders(workload, side, arrays) for side in sides), paired=True)
    return [curve.points for curve in curves]
