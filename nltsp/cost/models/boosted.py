"""Boosted trees over our features, pooled to one row for each tree."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
from xgboost import Booster, DMatrix, train  # By name, so that one that is gone shows at once.

from nltsp.cost.features import Features, feature_names
from nltsp.cost.models.model import Arrays, CostModel, Examples, Observer
from nltsp.cost.models.stopping import NOISE, EarlyStopping
from nltsp.cost.paths import Floats

_INNER_LOOPS = 4
_ROUNDS_IN_AN_EPOCH, _EPOCHS, _PATIENCE = 20, 40, 5
_SETTINGS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 8,
    "max_depth": 6,
    "eta": 0.1,
    "min_child_weight": 0.01,
    "colsample_bytree": 0.5,
}


def pooled(features: Features) -> Floats:
    """A row per tree: the prior, the mean statement, and the costliest one with its loops."""
    trees, owner = features.trees, features.owner
    total_us = np.bincount(owner, features.prior_us, trees)
    mean = np.zeros((trees, features.statements.shape[1]), np.float32)
    np.add.at(mean, owner, features.statements / np.bincount(owner)[owner, None])
    costliest = np.lexsort((features.prior_us, owner))[np.cumsum(np.bincount(owner)) - 1]
    end, depth = np.cumsum(features.depth)[costliest], features.depth[costliest]
    loops = np.pad(features.loops, ((0, 1), (0, 0)))
    inner = [loops[np.where(back <= depth, end - back, -1)] for back in range(1, _INNER_LOOPS + 1)]
    outermost = loops[np.where(depth > 0, end - depth, -1)]
    parts = np.log(total_us)[:, None], mean, features.statements[costliest], *inner, outermost
    return np.concatenate(parts, axis=1, dtype=np.float32)


def _pooled_names() -> list[str]:
    of_loops, of_statements = feature_names()
    places = [*(f"inner{back}" for back in range(_INNER_LOOPS)), "outermost"]
    return [
        "prior",
        *(f"{pool}.{name}" for pool in ("mean", "costliest") for name in of_statements),
        *(f"{place}.{name}" for place in places for name in of_loops),
    ]


def _crc32(trees: bytes | bytearray, names: Iterable[str]) -> str:
    """A checksum, because XGBoost crashes on trees that are damaged or made for other features."""
    return f"{zlib.crc32(trees + ' '.join(names).encode()):08x}"


class BoostedModel(CostModel):
    """XGBoost's trees, added to the prior's score. Each adaptation regrows its own trees."""

    kind = "xgboost"

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._settings = _SETTINGS | {"seed": seed % (1 << 31)}
        self._columns = list(range(len(_pooled_names())))
        self._trained: Booster | None = None
        self._booster: Booster | None = None

    def predict(self, features: Features) -> Floats:
        rows = pooled(features)
        if self._booster is None:
            return -rows[:, 0]
        return np.asarray(
            self._booster.inplace_predict(
                rows[:, self._columns], predict_type="margin", base_margin=-rows[:, 0]
            )
        )

    def fit(
        self, training: Sequence[Examples], validation: Sequence[Examples], observer: Observer
    ) -> None:
        matrix, stopping = (
            self._matrix(training),
            EarlyStopping(self.tau(validation), _PATIENCE, NOISE),
        )
        try:
            for epoch in range(1, _EPOCHS + 1):
                self._booster = train(
                    self._settings, matrix, _ROUNDS_IN_AN_EPOCH, xgb_model=self._booster
                )
                if stopping.keeps(tau := self.tau(validation)):
                    self._trained = self._booster
                observer(epoch, _EPOCHS, tau)
                if stopping.due:
                    break
        finally:
            self._booster = self._trained

    def adapt(self, tasks: Sequence[Examples]) -> None:
        settings = self._settings | {"nthread": 1}
        self._booster = train(
            settings, self._matrix(tasks), _ROUNDS_IN_AN_EPOCH, xgb_model=self._trained
        )

    def state(self) -> Arrays:
        trees = self._booster.save_raw("ubj") if self._booster else b""
        names = np.array(_pooled_names())[self._columns]
        return {
            "trees": np.frombuffer(trees, np.uint8),
            "names": names,
            "crc32": np.array(_crc32(trees, names)),
        }

    def restore(self, state: Arrays) -> None:
        today = _pooled_names()
        self._columns = [today.index(name) for name in state["names"]]
        trees = bytearray(state["trees"])
        if state["crc32"].tolist() != _crc32(trees, state["names"]):
            raise ValueError("its trees are damaged")
        self._trained = self._booster = Booster({"nthread": 1}, model_file=trees) if trees else None

    def _matrix(self, tasks: Sequence[Examples]) -> DMatrix:
        rows = np.concatenate([pooled(task.features) for task in tasks])
        speed = np.concatenate([task.latency_us.min() / task.latency_us for task in tasks])
        sizes = [len(task) for task in tasks]
        return DMatrix(rows[:, self._columns], speed, group=sizes, base_margin=-rows[:, 0])
