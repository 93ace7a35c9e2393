"""How well each model ranks the records of tasks that it has not seen."""

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nltsp.cost.metrics import Ranking, summary
from nltsp.cost.models.files import PRETRAINED, load_model, new_model
from nltsp.cost.models.model import CostModel, Examples, RandomModel
from nltsp.cost.paths import Floats
from nltsp.records.splits import HeldOutSplit
from scripts.bench.model import sets
from scripts.bench.model.figures import SEEDS, kept, spread
from scripts.bench.model.per_store import PerStoreModel
from scripts.bench.model.sets import Fold, Sample
from scripts.bench.tables import header, row
from scripts.collect import repeat_path

Maker = Callable[[int], CostModel]
Scored = list[tuple[Sample, Ranking]]

_PRIOR, _SHIPPED = "the prior alone", "the shipped weights"
_MODELS: dict[str, Maker] = {
    "random": RandomModel,
    _PRIOR: functools.partial(new_model, "nltsp"),
    "XGBoost on MetaSchedule's features, its loss": lambda seed: PerStoreModel(seed, False),
    "XGBoost on MetaSchedule's features, pairwise": lambda seed: PerStoreModel(seed, True),
    **{f"`{kind}`": functools.partial(new_model, kind) for kind in ("paper", "xgboost", "nltsp")},
}
FIGURES = {"top1": "top-1", "top5": "top-5", "kendall_tau": "tau"}


def cpu(arguments: argparse.Namespace) -> None:
    fold = sets.cpu(arguments.keep, "training"), sets.cpu(arguments.keep, "held-out")
    models = _MODELS | {_SHIPPED: functools.partial(load_model, PRETRAINED / "cpu.npz")}
    halves = [f"{half} half: top-1, top-5, tau" for half in ("random", "searched")]
    header("held-out networks", *FIGURES.values(), *halves)
    for name, make in _chosen(models, arguments):
        seeds = [scored(name, make, [fold], seed, arguments.keep / "cpu") for seed in SEEDS]
        row(name, *_cells(seeds), *_halves(seeds))
    for machine in sorted({sample.machine for sample in fold[1]}):
        held = [sample for sample in fold[1] if sample.machine == machine]
        shipped = scored(_SHIPPED, models[_SHIPPED], [fold], 0, arguments.keep / "cpu")
        _single(f"{_SHIPPED}, {machine} only", [each for each in shipped if each[0] in held])
        if repeat_path(machine).exists():
            again = json.loads(repeat_path(machine).read_text())
            repeat = [(s, _ranking(s, [-us for us in again[s.task.workload]])) for s in held]
            _single(f"a second timing, {machine} only", repeat)


def layers(arguments: argparse.Namespace) -> None:
    """Networks' layers with cold weights. The models also learn from the warm operators."""
    keep = arguments.keep
    training = sets.cpu(keep, "training") + sets.cpu(keep, "training", "layers")
    fold = training, sets.cpu(keep, "held-out", "layers")
    models = {name: _MODELS[name] for name in (_PRIOR, "`xgboost`", "`nltsp`")}
    models[_SHIPPED] = functools.partial(load_model, PRETRAINED / "cpu.npz")
    header("layers of held-out networks", *FIGURES.values())
    for name, make in _chosen(models, arguments):
        row(name, *_cells([scored(name, make, [fold], seed, keep / "layers") for seed in SEEDS]))


def _single(name: str, ranked: Scored) -> None:
    row(name, *(f"{each:.3f}" for (each,) in figures([ranked])), *_halves([ranked]))


def a100(arguments: argparse.Namespace) -> None:
    samples, keep = sets.a100(arguments), arguments.keep / "a100"
    header("A100, 4 folds", *FIGURES.values())
    for name, make in _chosen(_MODELS, arguments):
        row(name, *_cells([scored(name, make, sets.folds(samples, 4, s), s, keep) for s in SEEDS]))


def scored(name: str, make: Maker, folds: Sequence[Fold], seed: int, keep: Path) -> Scored:
    """Every held-out task of the folds, each ranked by a model trained on its fold's others."""

    def scores(training: list[Sample], held: list[Sample]) -> list[list[float]]:
        model = make(seed)

        def examples(sample: Sample) -> Examples:
            if isinstance(model, PerStoreModel):
                return Examples(sample.stores(), np.array(sample.task.latency_us))
            return model.examples(sample.task)

        if name not in ("random", _PRIOR, _SHIPPED):
            split = HeldOutSplit.by_group(
                [*map(examples, training)], [s.group for s in training], seed
            )
            model.fit(split.training, split.validation, lambda *_: None)
        return [model.ranking(examples(sample)).scores.tolist() for sample in held]

    found = []
    for at, fold in enumerate(folds):
        path = keep / f"{''.join(filter(str.isalnum, name))}-seed{seed}-fold{at}.json"
        each = zip(fold[1], kept(path, functools.partial(scores, *fold)), strict=True)
        found += [(sample, _ranking(sample, numbers)) for sample, numbers in each]
    return found


def figures(seeds: Sequence[Scored]) -> Floats:
    """Each figure for each seed, as an array of [figures, seeds]."""
    summaries = [summary([ranking for _, ranking in each]) for each in seeds]
    return np.array([[each[key] or 0 for each in summaries] for key in FIGURES])


def _cells(seeds: Sequence[Scored]) -> list[str]:
    return [*map(spread, figures(seeds))]


def _chosen(models: dict[str, Maker], arguments: argparse.Namespace) -> list[tuple[str, Maker]]:
    return [(name, make) for name, make in models.items() if arguments.only in name]


def _ranking(sample: Sample, scores: list[float]) -> Ranking:
    return Ranking(np.array(sample.task.latency_us), np.array(scores))


def _halves(seeds: Sequence[Scored]) -> list[str]:
    def half(each: Scored, which: int) -> dict[str, float | None]:
        arrays = [
            [np.split(a, [s.drawn])[which] for a in (r.latency_us, r.scores)] for s, r in each
        ]
        return summary([Ranking(*pair) for pair in arrays if len(pair[0])])

    parts = [[half(each, which) for each in seeds] for which in (0, 1)]
    return [
        ", ".join(f"{np.mean([each[key] or 0 for each in part]):.3f}" for key in FIGURES)
        for part in parts
    ]
