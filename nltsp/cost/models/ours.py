"""Our model: the prior, and a small network that corrects it."""

from collections.abc import Sequence
from dataclasses import fields
from typing import ClassVar

import numpy as np

from nltsp.cost.features import Features
from nltsp.cost.models.correction import (
    WIDTH,
    PriorCorrection,
    column,
    kinds_of_rows,
    names_of_layers,
)
from nltsp.cost.models.model import Arrays, Examples, Observer
from nltsp.cost.models.neural import NeuralModel, TrainingSettings
from nltsp.cost.models.ramps import Ramps
from nltsp.cost.models.stopping import NOISE
from nltsp.cost.models.threads import on_one_thread
from nltsp.cost.paths import Floats

_PIECES = 1, 6  # ramps for a loop's feature, and for a statement's or a kernel's
_MAX_RAMPS, _RAMP_ROWS = 1 << 14, 100_000
_SHARPNESS = 16.0
_DROPOUT = 0.1
_MAX_LOG = 8


class NltspModel(NeuralModel):
    kind = "nltsp"
    settings = TrainingSettings(
        40,
        8e-3,
        0.95,
        period=1,
        weight_decay=1e-4,
        beta2=0.99,
        tasks=8,
        records=32,
        newest=0.15,
        slack=NOISE,
    )
    pieces: ClassVar[tuple[int, int]] = _PIECES
    # The penalty on a correction in training. It keeps the model near the prior where data is
    # scarce.
    caution: ClassVar[float] = 0.1

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._seed = seed
        self._start({layer: Ramps.unseen(names) for layer, names in names_of_layers().items()})

    def scores(self, features: Features, logs: Floats) -> tuple[Floats, Floats]:
        """Minus the logarithm of each tree's corrected total, and its slope by each of `logs`."""
        computing = features.prior_us * np.exp2(-4 * column(features, "prior.memory"))
        parts_us = np.stack([computing, features.prior_us - computing], axis=1)
        parts_us *= np.exp(logs.clip(-_MAX_LOG, _MAX_LOG))
        total_us = np.bincount(features.owner, parts_us.sum(1), features.trees).astype(np.float32)
        slopes = -parts_us / total_us[features.owner, None] * (np.abs(logs) < _MAX_LOG)
        return -np.log(total_us), slopes

    def predict(self, features: Features) -> Floats:
        if self.network.is_trained:
            with on_one_thread():
                return self.scores(features, self.network(features)[0])[0]
        total = np.bincount(features.owner, features.prior_us, features.trees)
        return -np.log(total, dtype=np.float32)

    def gradients(self, features: Features, times: Sequence[Floats], adapting: bool) -> Arrays:
        kept = None
        if not adapting:
            drawn = self._rng.random((len(features.owner), WIDTH), np.float32)
            kept = (drawn > _DROPOUT) / np.float32(1 - _DROPOUT)
        logs, backward = self.network(features, kept)
        scores, slopes = self.scores(features, logs)
        by_task = np.split(scores, np.cumsum([*map(len, times)])[:-1])
        by_score = np.concatenate([*map(_slope_of_loss, by_task, times)]) / len(times)
        caution = 0 if adapting else 2 * self.caution / logs.size
        return backward(slopes * by_score[features.owner, None] + caution * logs)

    def fit(
        self, training: Sequence[Examples], validation: Sequence[Examples], observer: Observer
    ) -> None:
        """Train.

        A fresh model first fits its ramps to the data; constant features get no weight.
        """
        if not self.network.is_trained:
            samples, names = self._samples(training), names_of_layers()
            pieces = (*self.pieces, self.pieces[1])
            ramps = map(Ramps.over, names.values(), samples, pieces)
            self._start(dict(zip(names, ramps, strict=True)))
            for (layer, own), rows in zip(self.network.ramps.items(), samples, strict=True):
                constant = np.ptp(rows, axis=0)[own.columns(names[layer])] == 0
                self.weights[f"{layer}.weight"][:, constant] = 0
        super().fit(training, validation, observer)

    def state(self) -> Arrays:
        return super().state() | {
            f"{layer}.{field.name}": getattr(ramps, field.name)
            for layer, ramps in self.network.ramps.items()
            for field in fields(Ramps)
        }

    def restore(self, state: Arrays) -> None:
        """Load a state. A feature or a part that is newer than the state gets no weight."""
        fresh, found = NltspModel(self._seed).state(), {}
        state = {n: a for n, a in fresh.items() if n.startswith(("pipelined", "kernel"))} | state
        for layer, today in names_of_layers().items():
            names, *numbers = (state.pop(f"{layer}.{field.name}") for field in fields(Ramps))
            stored = Ramps(
                names, *(each.astype(np.float32).reshape(names.shape) for each in numbers)
            )
            narrow = (stored.high - stored.low < 1e-6).any()
            if names.ndim != 1 or len(stored) > _MAX_RAMPS or narrow:
                raise ValueError("its ramps are inconsistent")
            newer = [Ramps.unseen([each]) for each in today if each not in names]
            found[layer] = Ramps.joined([stored, *newer])
            more = len(found[layer]) - len(stored)
            state[f"{layer}.weight"] = np.pad(state[f"{layer}.weight"], ((0, 0), (0, more)))
        self._start(found)
        super().restore(state)
        if not self.network.is_trained:
            self._anchor = {}

    def _start(self, ramps: dict[str, Ramps]) -> None:
        self.network = PriorCorrection(ramps, self._seed)
        self._use(self.network.weights)

    def _samples(self, tasks: Sequence[Examples]) -> list[Floats]:
        """Rows of the features that each first layer reads."""
        tables = [task.features.statements for task in tasks]
        kinds, split = [*map(kinds_of_rows, tables)], len(names_of_layers()["statement"])
        return [
            self._sample([task.features.loops for task in tasks]),
            self._sample(
                [t[~is_whole, :split] for t, (_, is_whole) in zip(tables, kinds, strict=True)]
            ),
            self._sample([t[chosen, split:] for t, (chosen, _) in zip(tables, kinds, strict=True)]),
        ]

    def _sample(self, tables: Sequence[Floats]) -> Floats:
        share = -(-_RAMP_ROWS // max(sum(len(each) > 0 for each in tables), 1))
        rows = np.concatenate([t[self._rng.permutation(len(t))[:share]] for t in tables])
        return rows if len(rows) else np.zeros((1, rows.shape[1]), np.float32)


def _slope_of_loss(scores: Floats, times: Floats) -> Floats:
    """The gradient of a pairwise logistic loss, weighted toward the fast end as LambdaRank is.

    The label of a pair is soft, by the ratio of its times, so that timing noise is not learned
    as an order, and the difference of two scores comes to estimate that ratio's logarithm.
    """

    def chances(values: Floats) -> Floats:
        return np.asarray(np.tanh(_SHARPNESS / 2 * (values[:, None] - values)) / 2)

    weight = np.maximum(1 / times[:, None], 1 / times) ** 2
    errors = (chances(scores) - chances(-np.log(times))) * weight
    return np.asarray(2 * _SHARPNESS * errors.sum(1) / weight.sum())
