"""The rival: XGBoost on MetaSchedule's own features, which adds up a score for each store."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xgboost
from scipy.special import expit
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig

from nltsp.cost.features import Features
from nltsp.cost.models.model import Arrays, CostModel, Examples, Observer
from nltsp.cost.paths import Floats

_ROUNDS_IN_AN_EPOCH, _EPOCHS, _PATIENCE = 20, 40, 5
_PAIRS = 8


def features(schedules: Callable[[], Iterable[Any]], target: Any, path: Path) -> Features:
    """MetaSchedule's features, with a row of `statements` for each store, cached in `path`."""
    if not path.exists():
        # The public constructor first imports every tensor intrinsic, which takes a minute.
        context = meta_schedule._ffi_api.TuneContext(None, target, None, None, "main", 1, 1, None)
        extractor = meta_schedule.feature_extractor.PerStoreFeature()
        tables = [
            extractor.extract_from(context, [meta_schedule.MeasureCandidate(each, [])])[0].numpy()
            for each in schedules()
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(
            path, rows=np.concatenate(tables, dtype="f"), counts=[*map(len, tables)]
        )
    with np.load(path) as file:
        rows, counts = file["rows"], file["counts"]
    owner, depth = np.repeat(np.arange(len(counts)), counts), np.zeros(len(rows), np.int64)
    return Features(len(counts), rows[:0], depth, rows, np.ones(len(rows), np.float32), owner)


class PerStoreModel(CostModel):
    """XGBoost with MetaSchedule's settings, and its loss or a better `pairwise` one."""

    kind = "per-store"

    def __init__(self, seed: int, pairwise: bool) -> None:
        super().__init__(seed)
        self._pairwise, self._booster = pairwise, xgboost.Booster()
        self._settings = XGBConfig(seed=seed).to_dict() | {"base_score": 0}
        if pairwise:
            self._settings |= {"max_depth": 6, "eta": 0.1, "colsample_bytree": 0.5}

    def predict(self, features: Features) -> Floats:
        stores = self._booster.inplace_predict(features.statements)
        return np.bincount(features.owner, stores, features.trees).astype(np.float32)

    def fit(
        self, training: Sequence[Examples], validation: Sequence[Examples], observer: Observer
    ) -> None:
        joined, sizes = Features.joined([t.features for t in training]), [*map(len, training)]
        speed = np.concatenate([task.latency_us.min() / task.latency_us for task in training])
        first, size = np.repeat(np.cumsum(sizes) - sizes, sizes), np.repeat(sizes, sizes)

        def objective(stores: Floats, _: object) -> tuple[Floats, Floats]:
            score = np.bincount(joined.owner, stores, joined.trees)
            slope, curve = (score - speed) * speed, speed
            if self._pairwise:
                other = first + self._rng.integers(size, size=(_PAIRS, len(size)))
                ahead, wanted = expit(score - score[other]), np.sign(speed - speed[other]) / 2 + 0.5
                slope, curve = (ahead - wanted).sum(axis=0), 2 * (ahead * (1 - ahead)).sum(axis=0)
            return slope[joined.owner], curve[joined.owner]

        matrix, epochs = xgboost.DMatrix(joined.statements), list[tuple[float, xgboost.Booster]]()
        while len(epochs) < _EPOCHS:
            so_far = self._booster if epochs else None
            self._booster = xgboost.train(
                self._settings, matrix, _ROUNDS_IN_AN_EPOCH, obj=objective, xgb_model=so_far
            )
            epochs.append((self.tau(validation), self._booster))
            best = max(epochs, key=lambda epoch: epoch[0])
            if best not in epochs[-_PATIENCE:]:
                break
        self._booster = best[1]

    def adapt(self, tasks: Sequence[Examples]) -> None:
        raise NotImplementedError

    def state(self) -> Arrays:
        raise NotImplementedError

    def restore(self, state: Arrays) -> None:
        raise NotImplementedError
