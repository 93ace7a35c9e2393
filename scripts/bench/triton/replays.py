"""Replay the measured tables through `rank` and `autotune`, whose timer looks the times up."""

import argparse
import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from scipy.stats import kendalltau
from triton.runtime.errors import OutOfResources
from xgboost import XGBRanker

import nltsp
import tuner.triton
from nltsp.cost.models.files import save_model
from scripts.bench.model.figures import SEEDS, spread
from scripts.bench.tables import header, row
from scripts.data.pretrain import pretrained
from scripts.data.triton_timings import TimedShape, shapes_of
from scripts.product_tree import product_tree
from tuner.triton.space import knobs_of, text_of

SHAPES = 400  # that each seed draws from a table

# A shape's configurations, best first.
ShapeRanker = Callable[[TimedShape], Sequence[Any]]


def model_of(arguments: argparse.Namespace, seed: int) -> Path:
    """A model that is trained as the shipped one is: on no network's product, and no attention."""
    path: Path = arguments.keep / f"cuda-{seed}.npz"
    if not path.exists():
        save_model(pretrained(arguments, "cuda", seed), path)
    return path


def drawn(shapes: list[TimedShape], seed: int, count: int = SHAPES) -> list[TimedShape]:
    return random.Random(seed).sample(shapes, count)


def figures(shapes: Sequence[TimedShape], ranker: ShapeRanker) -> list[float]:
    """The means of top-1, top-2, top-3 and tau. A configuration that fails takes up its place."""
    found = []
    for shape in shapes:
        times = np.array([*map(shape.time_of, ranker(shape))])
        tops = [min(shape.latency_us) / times[:count].min() for count in (1, 2, 3)]
        ran = times[np.isfinite(times)]
        found.append([*tops, kendalltau(np.arange(len(ran)), ran).statistic])
    return [*np.nanmean(found, axis=0)]


def ours(model: str | Path, is_dense: bool = False) -> ShapeRanker:
    def ranker(shape: TimedShape) -> list[Any]:
        grid, args = shape.call(is_dense)
        return tuner.triton.rank(
            shape.kernel, shape.configs, grid, *args, target=shape.target, model=model
        )

    return ranker


def at_random(seed: int) -> ShapeRanker:
    lots = random.Random(seed)
    return lambda shape: lots.sample(shape.configs, len(shape.configs))


def _by_scores(scores: Callable[[TimedShape], Any]) -> ShapeRanker:
    return lambda shape: [shape.configs[at] for at in np.argsort(-scores(shape), kind="stable")]


def _fixed_order(training: Sequence[TimedShape]) -> ShapeRanker:
    speeds = defaultdict(list)
    for shape in training:
        for config, time_us in zip(shape.configs, shape.latency_us, strict=True):
            speeds[text_of(config)].append(min(shape.latency_us) / time_us)
    means = {name: mean(each) for name, each in speeds.items()}
    return _by_scores(lambda s: np.array([means.get(text_of(each), 0) for each in s.configs]))


def _boosted(training: Sequence[TimedShape], seed: int) -> ShapeRanker:
    def rows(shape: TimedShape) -> list[list[float]]:
        facts = [float(value) for value in shape.facts.values() if value.isdigit()]
        facts += [shape.facts["mat1_dtype"] == "torch.float32", shape.facts["using_tf32"] == "True"]
        return [[*facts, *knobs_of(config).values()] for config in shape.configs]

    speeds = [min(s.latency_us) / time_us for s in training for time_us in s.latency_us]
    model = XGBRanker(objective="rank:pairwise", n_estimators=300, subsample=0.8, random_state=seed)
    model.fit(
        [r for s in training for r in rows(s)], speeds, group=[len(s.configs) for s in training]
    )
    return _by_scores(lambda shape: model.predict(rows(shape)))


def _by_hand(model: Path, target: str) -> ShapeRanker:
    """`nltsp.Scorer` on the tree of the manual's example."""
    scorer = nltsp.Scorer(target, model)

    def scores(shape: TimedShape) -> Any:
        sizes = {key: int(value) for key, value in shape.facts.items() if value.isdigit()}
        return scorer.score(
            product_tree(
                (sizes["m"], sizes["n"], sizes["k"]),
                tuple(config.kwargs[f"BLOCK_{side}"] for side in "MNK"),
                config.num_warps,
                config.num_stages,
                shape.facts["mat1_dtype"].removeprefix("torch."),
                [sizes[f"mat{at}_stride_{d}"] for at in (1, 2) for d in (0, 1)],
            )
            for config in shape.configs
        )

    return _by_scores(scores)


class ReplayedKernel:
    """A wrapper of a kernel that launches nothing, and a timer that looks the last launch up."""

    def __init__(self, shape: TimedShape) -> None:
        self.fn, self.shape, self._time_us = shape.kernel, shape, math.inf

    def run(self, *args: Any, grid: Any, warmup: bool, **knobs: Any) -> None:
        (config,) = (each for each in self.shape.configs if each.all_kwargs() == knobs)
        self._time_us = self.shape.time_of(config)
        if math.isinf(self._time_us):
            raise OutOfResources(0, 0, "shared memory")

    def do_bench(self, launch: Callable[[], None], quantiles: Any) -> list[float]:
        launch()
        return [self._time_us / 1e3] * len(quantiles)


def tuned(
    shapes: Sequence[TimedShape], model: Path, trials: int, carries: bool, is_dense: bool = False
) -> float:
    """The mean of the best time over the winner's. If it `carries`, one tuner serves all shapes."""
    replayed, kernel, found = ReplayedKernel(shapes[0]), None, []
    for shape in shapes:
        replayed.shape = shape
        if kernel is None or not carries:
            kernel = tuner.triton.autotune(
                shape.configs,
                key=[],
                prune_configs_by={"early_config_prune": lambda *_, **__: replayed.shape.configs},
                do_bench=replayed.do_bench,
                trials=trials,
                target=shape.target,
                store=None,
                model=model,
            )(replayed)
        grid, args = shape.call(is_dense)
        kernel.cache.clear()
        kernel[grid](*args)
        found.append(min(shape.latency_us) / shape.time_of(kernel.best_config))
    return mean(found)


def products(arguments: argparse.Namespace) -> None:
    training = shapes_of(arguments.timings, "a100-synthetic")
    fixed, boosted = _fixed_order(training), [_boosted(training, seed) for seed in SEEDS]
    models = [model_of(arguments, seed) for seed in SEEDS]
    for gpu in ("a100", "h100"):
        shapes = shapes_of(arguments.timings, f"{gpu}-networks")
        rankers: dict[str, Sequence[ShapeRanker]] = {
            "random": [*map(at_random, SEEDS)],
            "one fixed order": [fixed] * len(SEEDS),
            "XGBoost on sizes and knobs": boosted,
            "the prior alone": [ours("untrained")] * len(SEEDS),
            "`nltsp.Scorer`, on the manual's tree": [_by_hand(m, shapes[0].target) for m in models],
            "`rank`": [*map(ours, models)],
        }
        header(gpu.upper(), "top-1", "top-3", "tau")
        for name, seeded in rankers.items():
            first, _, third, tau = zip(
                *(figures(drawn(shapes, seed), seeded[seed]) for seed in SEEDS), strict=True
            )
            row(name, spread(first), spread(third), spread(tau))
        for name, carries in (("each key alone", False), ("one key after another", True)):
            found = [tuned(drawn(shapes, seed), models[seed], 3, carries) for seed in SEEDS]
            row(f"`autotune`, 3 trials, {name}", "", spread(found), "")


def attention(arguments: argparse.Namespace) -> None:
    shapes = shapes_of(arguments.timings, "attention")
    samples, models = (
        [drawn(shapes, seed) for seed in SEEDS],
        [model_of(arguments, s) for s in SEEDS],
    )
    header("of 8 configurations", "1 trial", "2 trials")
    found = [figures(samples[seed], at_random(seed))[:2] for seed in SEEDS]
    row("random", *map(spread, zip(*found, strict=True)))
    for mask, is_dense in (("empty mask", False), ("full mask", True)):
        found = [figures(samples[seed], ours(models[seed], is_dense))[:2] for seed in SEEDS]
        row(f"{mask}, `rank`", *map(spread, zip(*found, strict=True)))
        for name, carries in (("each key alone", False), ("one key after another", True)):
            second = [tuned(samples[seed], models[seed], 2, carries, is_dense) for seed in SEEDS]
            row(f"{mask}, `autotune`, {name}", "", spread(second))
