"""How the networks are trained."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from nltsp.cost.features import Features
from nltsp.cost.models.model import Arrays, CostModel, Examples, Observer
from nltsp.cost.models.stopping import EarlyStopping
from nltsp.cost.paths import Floats
from nltsp.cost.torch_modes import in_default_modes

_MIN_STEPS_IN_AN_EPOCH = 8
_PATIENCE = 12
_MAX_THREADS = 4  # A step is too small to keep more threads busy.
_STEPS_TO_ADAPT, _RECORDS_TO_ADAPT, _RATE_TO_ADAPT = 12, 64, 4e-3
# A trained model adapts in smaller steps, and each step pulls it back toward its weights a little.
_GENTLY, _PULL = 0.25, 0.04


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
    settings: ClassVar[TrainingSettings]

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._anchor: list[Tensor] = []
        self._seed = seed
        with self._seeded():
            self._use(self.make_network())

    @abstractmethod
    def make_network(self) -> nn.Module: ...

    def forward(self, features: Features) -> Tensor:
        """A score for each tree."""
        scores: Tensor = self.network(features)
        return scores

    def in_training(self, features: Features, adapting: bool) -> tuple[Tensor, Tensor | float]:
        """The scores during training, and a penalty that is added to their loss."""
        return self.forward(features), 0

    @abstractmethod
    def loss(self, scores: Tensor, latency_us: Tensor) -> Tensor:
        """The loss of one task's scores."""

    def predict(self, features: Features) -> Floats:
        with own_settings(), torch.no_grad():
            return np.asarray(self.forward(features).numpy())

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
        mean = [weight.detach().clone() for weight in self._weights]
        try:
            for epoch in range(1, settings.epochs + 1):
                with own_settings(min(torch.get_num_threads(), _MAX_THREADS)):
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
        with own_settings():
            for _ in range(_STEPS_TO_ADAPT):
                others = self._rng.permutation(len(tasks) - 1)[:1]
                self._step([tasks[-1], *(tasks[at] for at in others)], rate, adapting=True)
                with torch.no_grad():
                    for weight, anchor in zip(self._weights, self._anchor, strict=False):
                        weight.lerp_(anchor, _PULL)

    def state(self) -> Arrays:
        return {name: weight.numpy().copy() for name, weight in self.network.state_dict().items()}

    def restore(self, state: Arrays) -> None:
        with own_settings():
            try:
                self.network.load_state_dict({k: torch.from_numpy(v) for k, v in state.items()})
            except RuntimeError as error:
                raise ValueError("its weights do not fit the network") from error
            self._use(self.network)
            self._anchor = [weight.detach().clone() for weight in self._weights]

    @contextmanager
    def _averaged(self, mean: list[Tensor], share: float) -> Iterator[None]:
        """Add the weights to their running mean, which takes their place within this block."""
        own = [weight.data for weight in self._weights]
        for weight, average in zip(self._weights, mean, strict=True):
            weight.data = average.lerp_(weight.data, share)
        yield
        for weight, data in zip(self._weights, own, strict=True):
            weight.data = data

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Seed torch within this block, and leave the caller's random numbers as they were."""
        with torch.random.fork_rng(devices=[]), own_settings():
            torch.default_generator.manual_seed(self._seed)
            yield

    def _use(self, network: nn.Module) -> None:
        self.network = network
        self._weights: list[Tensor] = list(network.parameters())
        self._moments = [[torch.zeros_like(weight) for weight in self._weights] for _ in range(3)]
        self._steps = [torch.tensor(0.0) for _ in self._weights]

    def _step(self, tasks: Sequence[Examples], rate: float, adapting: bool) -> None:
        count = _RECORDS_TO_ADAPT if adapting else self.settings.records
        parts = [task.take(self._rng.permutation(len(task))[:count]) for task in tasks]
        scores, penalty = self.in_training(Features.joined([p.features for p in parts]), adapting)
        losses = [
            self.loss(each, _relative(part.latency_us))
            for each, part in zip(torch.split(scores, [*map(len, parts)]), parts, strict=True)
        ]
        loss = torch.stack(losses).mean() + penalty
        gradients = torch.autograd.grad(loss, self._weights, allow_unused=True)
        # A part of the network that these records do not reach stays as it is, without decay.
        used = [at for at, gradient in enumerate(gradients) if gradient is not None]
        weights, changes, means, squares, peaks, steps = (
            [each[at] for at in used]
            for each in (self._weights, gradients, *self._moments, self._steps)
        )
        # torch.optim.Adam imports torch._dynamo, which takes seconds. The function does not.
        with torch.no_grad():
            adam(
                weights,
                changes,
                means,
                squares,
                peaks if self.settings.amsgrad else [],
                steps,
                foreach=True,
                amsgrad=self.settings.amsgrad,
                beta1=0.9,
                beta2=self.settings.beta2,
                lr=rate,
                weight_decay=0 if adapting else self.settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )


def _relative(latency_us: Floats) -> Tensor:
    return torch.from_numpy(
        np.minimum(latency_us, 1e6 * latency_us.min()) / latency_us.min()
    ).float()


def sum_by_tree(rows: Tensor, features: Features) -> Tensor:
    totals = torch.zeros(features.trees, *rows.shape[1:])
    return totals.index_add(0, torch.from_numpy(features.owner), rows)


@contextmanager
def own_settings(threads: int = 1) -> Iterator[None]:
    """Run torch with our settings, whatever the caller has set, and restore the caller's after.

    We use one thread, because torch's idle threads spin, which spoils the timings that follow.
    Denormal numbers are flushed, because unused weights decay to them and Intel's CPUs are slow at
    them.
    """
    theirs, dtype = torch.get_num_threads(), torch.get_default_dtype()
    flushed = not sys.float_info.min / 2
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad(), in_default_modes():
            yield
    finally:
        torch.set_num_threads(theirs)
        torch.set_default_dtype(dtype)
        torch.set_flush_denormal(flushed)
