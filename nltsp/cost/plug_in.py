"""Our cost model inside stock MetaSchedule."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.cost_model import PyCostModel
from tvm_ffi import structural_hash

from nltsp.cost.models.files import ModelName, models_named, resolve
from nltsp.cost.paths import paths_of_trees
from nltsp.cost.scorer import Scorer
from nltsp.cost.tir_reader import read_tree
from nltsp.cost.tvm_target import times_us
from nltsp.errors import InputError
from nltsp.schedule.tree import Tree

# MetaSchedule breeds candidates in proportion to their scores. Ours are speeds, to this power.
_SHARPNESS = 3
# LLVM takes about 2 ms for each unrolled copy of a statement, and so over a second for some
# candidates. A candidate must promise this much more speed for each copy to be worth the wait.
_COST_OF_A_COPY = 2e-4


@derived_object
class MetaScheduleModel(PyCostModel):  # type: ignore[misc]
    """A `cost_model=` for MetaSchedule's `tune_tir`, `tune_relax` and `tune_tasks`.

    Args:
        model: `"pretrained"` (the default), `"untrained"`, `"random"`, or a model file's path.
        seed: the seed of the model's random numbers.
    """

    def __init__(self, model: ModelName = None, *, seed: int = 0) -> None:
        super().__init__()
        self._model, self._seed = resolve(model), seed
        models_named(self._model, seed)  # A fault then shows now, and not in mid-search.
        self._scorers: dict[str, Scorer] = {}
        self._baselines: dict[int, float] = {}

    def load(self, path: str) -> None:
        self._model, self._scorers = resolve(path), {}

    def save(self, path: str) -> None:
        """Write the model of the target that was tuned last."""
        used = list(self._scorers.values()) or [Scorer("llvm", self._model, seed=self._seed)]
        used[-1].save(path)

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        trees = _trees(candidates)
        times = [times_us(results[at].run_secs) for at in trees]
        latency_us = [median(each) if each else None for each in times]
        self._scorer(context).update(trees.values(), latency_us, structural_hash(context.mod))
        self._baselines.clear()

    def predict(self, context: Any, candidates: Sequence[Any]) -> NDArray[np.float64]:
        """Each candidate's speed.

        Calls share a baseline until an update, so their results compare.
        """
        trees, speeds = _trees(candidates), np.zeros(len(candidates))
        if trees:
            scores = self._scorer(context).score(trees.values()).astype(np.float64)
            if context.target.kind.name == "llvm":
                scores -= _COST_OF_A_COPY * _copies([*trees.values()])
            baseline = self._baselines.setdefault(structural_hash(context.mod), scores.max())
            speeds[list(trees)] = np.exp(np.clip(_SHARPNESS * (scores - baseline), -50, 50))
        return speeds

    def _scorer(self, context: Any) -> Scorer:
        key = str(context.target)
        known = self._scorers.pop(key, None)
        self._scorers[key] = known or Scorer(context.target, self._model, seed=self._seed)
        return self._scorers[key]


def _trees(candidates: Sequence[Any]) -> dict[int, Tree]:
    """Each candidate's tree, by position.

    One with no fixed loops is left out, and so ranks last.
    """
    trees = {}
    for at, candidate in enumerate(candidates):
        with suppress(InputError):
            trees[at] = read_tree(candidate.sch.mod)
    return {at: tree for at, tree in trees.items() if tree.statements}


def _copies(trees: Sequence[Tree]) -> NDArray[Any]:
    (paths,) = paths_of_trees(trees)
    return np.bincount(paths.owner, paths.span(paths.unrolled), len(trees))
