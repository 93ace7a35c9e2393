"""Our model: a small network that corrects the prior."""

from collections.abc import Sequence
from dataclasses import fields
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from nltsp.cost.features import Features, feature_names
from nltsp.cost.models.model import Arrays, Examples, Observer
from nltsp.cost.models.neural import NeuralModel, TrainingSettings, sum_by_tree
from nltsp.cost.models.ramps import Ramps
from nltsp.cost.models.stopping import NOISE
from nltsp.cost.paths import Floats, Mask
from nltsp.cost.priors.kernel_time import kernel_columns

_LOOP_WIDTH, _WIDTH, _INNER_LOOPS = 24, 64, 4
_PIECES = 1, 6  # ramps for a loop's feature, and for a statement's or a kernel's
_MAX_RAMPS, _RAMP_ROWS = 1 << 14, 100_000
_SHARPNESS = 16.0
_DROPOUT = 0.1


class RampLayer(nn.Linear):
    """A first layer: it turns rows of features into ramps, and applies a linear map."""

    def __init__(self, ramps: Ramps, names: list[str], width: int) -> None:
        super().__init__(len(ramps), width)
        self.ramps, self._columns = ramps, ramps.columns(names)

    def read(self, rows: Floats) -> Tensor:
        return self.forward(torch.from_numpy(self.ramps.of(rows.take(self._columns, axis=1))))


class KernelCorrection(nn.Module):
    """The network that gives a GPU's pipelined product one factor, from its kernel's features."""

    def __init__(self, ramps: Ramps) -> None:
        super().__init__()
        self.first = RampLayer(ramps, feature_names()[1], _WIDTH)
        self.second = nn.Linear(_WIDTH, _WIDTH)
        self.last = nn.Linear(_WIDTH, 1, bias=False)
        nn.init.zeros_(self.last.weight)

    def forward(self, rows: Floats, kept: Tensor | None) -> Tensor:
        hidden = self.first.read(rows).relu()
        hidden = hidden if kept is None else hidden * kept
        logs: Tensor = self.last(hidden + self.second(hidden).relu())
        return logs


class PriorCorrection(nn.Module):
    """The network that gives each statement two factors: for the prior's compute and memory times.

    It reads the sum of all the loops on a statement's path, its innermost few loops one by one, and
    a sum over the tree's other statements.

    The last layer starts at zero, so an untrained network ranks exactly as the prior does. A GPU's
    pipelined kernels have a last layer of their own, because what is learned from other programs
    does not hold for them. Those that multiply matrices also get the factor of `kernel`, and a tree
    of blocks gets that alone.
    """

    def __init__(self, of_loops: Ramps, of_statements: Ramps, of_kernels: Ramps) -> None:
        super().__init__()
        self.loop = RampLayer(of_loops, feature_names()[0], _LOOP_WIDTH)
        self.statement = RampLayer(of_statements, feature_names()[1], _WIDTH)
        self.path = nn.Linear((1 + _INNER_LOOPS) * _LOOP_WIDTH, _WIDTH, bias=False)
        self.context = nn.Linear(2 * _WIDTH, _WIDTH)
        self.correction = nn.Linear(_WIDTH, 2, bias=False)
        self.pipelined = nn.Linear(_WIDTH, 2, bias=False)
        for layer in (self.correction, self.pipelined):
            nn.init.zeros_(layer.weight)
        self.kernel = KernelCorrection(of_kernels)

    @property
    def is_trained(self) -> bool:
        return any(e.weight.any() for e in (self.correction, self.pipelined, self.kernel.last))

    def forward(self, features: Features, kept: Tensor | None = None) -> Tensor:
        """The logarithms of the factors. `kept` scales the hidden units, for dropout."""
        multiplies, is_whole = _kinds_of_rows(features.statements)
        logs = torch.zeros(len(is_whole), 2)
        if not is_whole.all():
            logs = self.of_statements(features, kept) * torch.from_numpy(~is_whole)[:, None]
        if multiplies.any():
            rows = torch.from_numpy(np.flatnonzero(multiplies))
            factors = self.kernel(
                features.statements[multiplies], None if kept is None else kept[rows]
            )
            logs = logs.index_add(0, rows, factors.expand(-1, 2))
        return logs

    def of_statements(self, features: Features, kept: Tensor | None) -> Tensor:
        path = self.read_paths(self.loop.read(features.loops).relu(), features)
        hidden = (path + self.statement.read(features.statements)).relu()
        hidden = hidden if kept is None else hidden * kept
        others = sum_by_tree(hidden, features).index_select(0, torch.from_numpy(features.owner))
        hidden = hidden + self.context(torch.cat([hidden, (others - hidden) / 4], 1)).relu()
        marks = _column(features, "option.stages") + _column(features, "kernel.whole")
        stages = torch.from_numpy(marks)
        return torch.where(stages[:, None] > 0, self.pipelined(hidden), self.correction(hidden))

    def read_paths(self, loops: Tensor, features: Features) -> Tensor:
        depth, back = features.depth, np.arange(1, _INNER_LOOPS + 1)
        path = torch.from_numpy(np.repeat(np.arange(len(depth)), depth))
        total = torch.zeros(len(depth), _LOOP_WIDTH).index_add(0, path, loops) / 3
        places = np.where(back <= depth[:, None], np.cumsum(depth)[:, None] - back, len(loops))
        padded = nn.functional.pad(loops, (0, 0, 0, 1))
        inner = padded.index_select(0, torch.from_numpy(places.ravel())).view(len(depth), -1)
        read: Tensor = self.path(torch.cat([total, inner], 1))
        return read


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
    network: PriorCorrection

    def make_network(self, *ramps: Ramps) -> PriorCorrection:
        return PriorCorrection(*(ramps or map(Ramps.unseen, names_of_layers())))

    def scores(self, features: Features, logs: Tensor) -> Tensor:
        """Minus the logarithm of the statements' corrected total."""
        computing = features.prior_us * np.exp2(-4 * _column(features, "prior.memory"))
        parts_us = torch.from_numpy(np.stack([computing, features.prior_us - computing], axis=1))
        return -sum_by_tree((parts_us * logs.clamp(-8, 8).exp()).sum(1), features).log()

    def forward(self, features: Features) -> Tensor:
        return self.scores(features, self.network(features))

    def in_training(self, features: Features, adapting: bool) -> tuple[Tensor, Tensor | float]:
        if adapting:
            return self.forward(features), 0
        kept = self._rng.random((len(features.owner), _WIDTH), np.float32) > _DROPOUT
        logs = self.network(features, torch.from_numpy(kept) / (1 - _DROPOUT))
        return self.scores(features, logs), self.caution * logs.square().mean()

    def loss(self, scores: Tensor, latency_us: Tensor) -> Tensor:
        """A pairwise logistic loss, weighted toward the fast end as LambdaRank is.

        The label of a pair is soft, by the ratio of its times, so that timing noise is not learned
        as an order, and the difference of two scores comes to estimate that ratio's logarithm.
        """
        speed = latency_us.min() / latency_us
        wanted = torch.sigmoid(_SHARPNESS * (speed.log()[:, None] - speed.log()))
        weight = torch.maximum(speed[:, None], speed) ** 2
        gaps = _SHARPNESS * (scores[:, None] - scores)
        losses = nn.functional.binary_cross_entropy_with_logits(gaps, wanted, reduction="none")
        return (losses * weight).sum() / weight.sum()

    def predict(self, features: Features) -> Floats:
        if self.network.is_trained:
            return super().predict(features)
        total = np.bincount(features.owner, features.prior_us, features.trees)
        return -np.log(total, dtype=np.float32)

    def fit(
        self, training: Sequence[Examples], validation: Sequence[Examples], observer: Observer
    ) -> None:
        """Train.

        A fresh model first fits its ramps to the data; constant features get no weight.
        """
        if not self.network.is_trained:
            samples, pieces = self._samples(training), (*self.pieces, self.pieces[1])
            with self._seeded():
                self._use(self.make_network(*map(Ramps.over, names_of_layers(), samples, pieces)))
            for layer, rows, names in zip(
                self._layers().values(), samples, names_of_layers(), strict=True
            ):
                constant = np.ptp(rows, axis=0)[layer.ramps.columns(names)] == 0
                layer.weight.data[:, torch.from_numpy(constant)] = 0
        super().fit(training, validation, observer)

    def state(self) -> Arrays:
        return super().state() | {
            f"{name}.{field.name}": getattr(layer.ramps, field.name)
            for name, layer in self._layers().items()
            for field in fields(Ramps)
        }

    def restore(self, state: Arrays) -> None:
        """Load a state. A feature or a part that is newer than the state gets no weight."""
        with self._seeded():
            self.network = self.make_network()
        newer_parts = {
            n: a for n, a in self.state().items() if n.startswith(("pipelined", "kernel"))
        }
        state, found = newer_parts | state, []
        for name, today in zip(self._layers(), names_of_layers(), strict=True):
            names, *numbers = (state.pop(f"{name}.{field.name}") for field in fields(Ramps))
            stored = Ramps(
                names, *(each.astype(np.float32).reshape(names.shape) for each in numbers)
            )
            narrow = (stored.high - stored.low < 1e-6).any()
            if names.ndim != 1 or len(stored) > _MAX_RAMPS or narrow:
                raise ValueError("its ramps are inconsistent")
            newer = [Ramps.unseen([each]) for each in today if each not in names]
            found.append(Ramps.joined([stored, *newer]))
            more = len(found[-1]) - len(stored)
            state[f"{name}.weight"] = np.pad(state[f"{name}.weight"], ((0, 0), (0, more)))
        with self._seeded():
            self.network = self.make_network(*found)
        super().restore(state)
        if not self.network.is_trained:
            self._anchor = []

    def _layers(self) -> dict[str, RampLayer]:
        network = self.network
        return {
            "loop": network.loop,
            "statement": network.statement,
            "kernel.first": network.kernel.first,
        }

    def _samples(self, tasks: Sequence[Examples]) -> list[Floats]:
        """Rows of the features that each layer reads."""
        tables = [task.features.statements for task in tasks]
        kinds, split = [*map(_kinds_of_rows, tables)], len(names_of_layers()[1])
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


def names_of_layers() -> tuple[list[str], list[str], list[str]]:
    """The features of the loops, the statements and the kernels. The last two share a table."""
    of_loops, of_rows = feature_names()
    return of_loops, of_rows[: -len(kernel_columns())], kernel_columns()


def _kinds_of_rows(rows: Floats) -> tuple[Mask, Mask]:
    """The statements of pipelined products, and those that stand for a whole tree of blocks."""
    multiplies, of_blocks = (
        rows[:, feature_names()[1].index(name)] > 0
        for name in ("kernel.multiplies", "statement.of_blocks")
    )
    return multiplies, multiplies & of_blocks


def _column(features: Features, name: str) -> Floats:
    return features.statements[:, feature_names()[1].index(name)]
