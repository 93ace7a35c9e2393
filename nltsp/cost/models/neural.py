"""How the networks are trained."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nltsp.cost.features import Features
from nltsp.cost.models.model import Arrays, CostModel, Examples, Observer
from nltsp.cost.models.stopping import EarlyStopping
from nltsp.cost.models.threads import on_one_thread
from nltsp.cost.paths import Floats

_MIN_STEPS_IN_AN_EPOCH = 8
_PATIENCE = 12
_STEPS_TO_ADAPT, _RECORDS_TO_ADAPT, _RATE_TO_ADAPT = 12, 64, 4e-3
# A trained model adapts in smaller steps, and each step pulls it back toward its weights a little.
_GENTLY, _PULL = 0.25, 0.04
_BETA1, _EPSILON = 0.9, 1e-8
# Unused weights would decay to denormal numbers, at which Intel's CPUs are slow.
_TINY = 1e-15


@dataclass(frozen=True)
class TrainingSettings:
    """How a network is trained.

    The learning rate is multiplied by `decay` every `period` epochs. A step takes `records` records
    from each of `tasks` tasks. The weights that are kept are a running mean over the epochs, in
    which the last epoch has the share `newest`. `slack` is passed to `EarlyStopping`.
    """

    epochs: int
    learning_rate: float
    decay: float
    period: int
    weight_decay: float
    beta2: float
    amsgrad: bool = False
    tasks: int = 4
    records: int = 64
    newest: float = 1
    slack: float = 0


class NeuralModel(CostModel):
    """A network whose `weights` are changed in place, by Adam."""

    settings: ClassVar[TrainingSettings]

    @abstractmethod
    def gradients(self, features: Features, times: Sequence[Floats], adapting: bool) -> Arrays:
        """The gradients of some tasks' mean loss. Each task's `times` are relative to its least.

        A part of the network that these records do not reach has none, and so does not decay.
        """

    def fit(
        self, training: Sequence[Examples], validation: Sequence[Examples], observer: Observer
    ) -> None:
        """Train. With no validation, every epoch is run and the last is kept."""
        settings, sizes = self.settings, np.array([len(each) for each in training])
        steps = max(sizes.sum() // (settings.records * settings.tasks), _MIN_STEPS_IN_AN_EPOCH)
        chances = np.sqrt(sizes) / np.sqrt(sizes).sum()
        rate = settings.learning_rate * (_GENTLY if self._anchor else 1)
        stopping, state = (
            EarlyStopping(self.tau(validation), _PATIENCE, settings.slack),
            self.state(),
        )
        mean = self._copy()
        try:
            for epoch in range(1, settings.epochs + 1):
                with on_one_thread():
                    for drawn in self._rng.choice(len(sizes), (steps, settings.tasks), p=chances):
                        self._step([training[at] for at in drawn], rate, adapting=False)
                rate *= 1 if epoch % settings.period else settings.decay
                with self._averaged(mean, max(1 / epoch, settings.newest)):
                    if stopping.keeps(tau := self.tau(validation)) or not validation:
                        state = self.state()
                observer(epoch, settings.epochs, tau)
                if stopping.due and validation:
                    break
        finally:
            self.restore(state)

    def adapt(self, tasks: Sequence[Examples]) -> None:
        rate = _RATE_TO_ADAPT * (_GENTLY if self._anchor else 1)
        with on_one_thread():
            for _ in range(_STEPS_TO_ADAPT):
                others = self._rng.permutation(len(tasks) - 1)[:1]
                self._step([tasks[-1], *(tasks[at] for at in others)], rate, adapting=True)
                for name, anchor in self._anchor.items():
                    self.weights[name] += _PULL * (anchor - self.weights[name])

    def state(self) -> Arrays:
        return self._copy()

    def restore(self, state: Arrays) -> None:
        if {n: a.shape for n, a in state.items()} != {n: a.shape for n, a in self.weights.items()}:
            raise ValueError("its weights do not fit the network")
        self._take({name: a * (np.abs(a) > _TINY) for name, a in state.items()})
        self._use(self.weights)
        self._anchor = self._copy()

    @contextmanager
    def _averaged(self, mean: Arrays, share: float) -> Iterator[None]:
        """Add the weights to their running mean, which takes their place within this block."""
        own = self._copy()
        for name, average in mean.items():
            average += share * (own[name] - average)
        self._take(mean)
        yield
        self._take(own)

    def _copy(self) -> Arrays:
        return {name: weight.copy() for name, weight in self.weights.items()}

    def _take(self, values: Arrays) -> None:
        for name, weight in self.weights.items():
            weight[...] = values[name]

    def _use(self, weights: Arrays) -> None:
        """Start training anew, from these weights."""
        self.weights, self._anchor, self._steps = weights, Arrays(), Counter[str]()
        self._moments = {name: np.zeros((3, *w.shape), np.float32) for name, w in weights.items()}

    def _step(self, tasks: Sequence[Examples], rate: float, adapting: bool) -> None:
        settings = self.settings
        count = _RECORDS_TO_ADAPT if adapting else settings.records
        parts = [task.take(self._rng.permutation(len(task))[:count]) for task in tasks]
        features = Features.joined([part.features for part in parts])
        times = [_relative(part.latency_us) for part in parts]
        for name, gradient in self.gradients(features, times, adapting).items():
            weight, (mean, square, peak) = self.weights[name], self._moments[name]
            self._steps[name] += 1
            if not adapting:
                gradient = gradient + settings.weight_decay * weight * (np.abs(weight) > _TINY)
            mean += (1 - _BETA1) * (gradient - mean)
            square += (1 - settings.beta2) * (gradient * gradient - square)
            size = np.maximum(peak, square, out=peak) if settings.amsgrad else square
            first, second = (1 - beta ** self._steps[name] for beta in (_BETA1, settings.beta2))
            weight -= rate / first * mean / (np.sqrt(size / second) + _EPSILON)


def _relative(latency_us: Floats) -> Floats:
    least_us = latency_us.min()
    return np.asarray(np.minimum(latency_us, 1e6 * least_us) / least_us, np.float32)
