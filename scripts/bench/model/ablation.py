"""Our model without one part at a time, on three folds of the CPU set's training networks."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nltsp.cost.features import Features, feature_names
from nltsp.cost.models.ours import NltspModel
from nltsp.cost.paths import Floats, Paths
from nltsp.ir.target import Target
from scripts.bench.model import sets
from scripts.bench.model.figures import SEEDS, spread
from scripts.bench.model.ranking import FIGURES, Maker, figures, scored
from scripts.bench.tables import header, row


class _WithoutFeatures(NltspModel):
    """A model that sees zeros for the features whose names start with one of `hidden`."""

    def __init__(self, seed: int, *hidden: str) -> None:
        super().__init__(seed)
        self._seen = [[not n.startswith(hidden) for n in names] for names in feature_names()]

    def features(self, groups: Sequence[Paths], trees: int, target: Target) -> Features:
        whole, (of_loops, of_statements) = super().features(groups, trees, target), self._seen
        return replace(
            whole, loops=whole.loops * of_loops, statements=whole.statements * of_statements
        )


class _WithoutPrior(_WithoutFeatures):
    caution = 0

    def scores(self, features: Features, logs: Floats) -> tuple[Floats, Floats]:
        return features.sum_by_tree(logs.sum(1)), np.ones_like(logs)


class _WithOneRamp(NltspModel):
    pieces = 1, 1


class _WithoutPenalty(NltspModel):
    caution = 0


_VARIANTS: dict[str, Maker] = {
    "a feature has one ramp": _WithOneRamp,
    "corrections cost nothing": _WithoutPenalty,
    "there is no prior": lambda seed: _WithoutPrior(seed, "prior."),
    "it sees no strides or footprints": lambda s: _WithoutFeatures(
        s, "stride.", "footprint.", "cache."
    ),
}


def ablation(arguments: argparse.Namespace) -> None:
    """Compare each variant with the whole model, fold by fold. Each fold has its own seed."""
    folds = sets.folds(sets.cpu(arguments.keep, "training"), len(SEEDS), seed=0)

    def of(name: str, make: Maker) -> Floats:
        keep = arguments.keep / "ablation"
        return figures([scored(name, make, [folds[s]], s, keep) for s in SEEDS])

    header("our model", *FIGURES.values())
    whole = of("whole", NltspModel)
    row("whole", *map(spread, whole))
    for name, make in _VARIANTS.items():
        row(f"the change if {name}", *map(spread, of(name, make) - whole))
