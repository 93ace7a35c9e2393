"""The interface of a cost model, and a model that ranks at random."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nltsp.cost.features import Features, extract
from nltsp.cost.metrics import Ranking, kendall_tau
from nltsp.cost.paths import Floats, Paths, paths_of
from nltsp.cost.tasks import TimedTrees
from nltsp.ir.target import Target
from nltsp.schedule.batch import Ints, Trees

MIN_RECORDS = 4
MAX_RECORDS = 512

Arrays = dict[str, NDArray[Any]]
# Called after each epoch, with the epochs done, the most there may be, and the validation's tau.
Observer = Callable[[int, int, float], None]


@dataclass(frozen=True)
class Examples:
    """One task's features, in the form that one kind of model reads, and its times."""

    features: Features
    latency_us: Floats

    def __len__(self) -> int:
        return len(self.latency_us)

    def take(self, chosen: Ints) -> Examples:
        return Examples(self.features.take(chosen), self.latency_us[chosen])


class CostModel(ABC):
    """Scores trees, and learns from their times.

    A higher score means faster, and scores can be compared only within a task. `targets` are the
    kinds of target that the model has learned from.
    """

    kind: ClassVar[str]

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self.targets: set[str] = set()
        self.has_adapted = False

    def features(self, groups: Sequence[Paths], trees: int, target: Target) -> Features:
        return extract(groups, trees, target)

    @abstractmethod
    def predict(self, features: Features) -> Floats: ...

    @abstractmethod
    def fit(
        self, training: Sequence[Examples], validation: Sequence[Examples], observer: Observer
    ) -> None:
        """Train while the validation improves. The best weights are kept, even after Ctrl-C."""

    @abstractmethod
    def adapt(self, tasks: Sequence[Examples]) -> None:
        """Learn a little more, quickly. The last task is the one that is being tuned."""

    @abstractmethod
    def state(self) -> Arrays:
        """All that the model has learned, as arrays."""

    @abstractmethod
    def restore(self, state: Arrays) -> None:
        """Load a state. Raises `ValueError` or `LookupError` if it is not such a model's."""

    def score(self, trees: Trees, target: Target) -> Floats:
        return self.predict(self.features(paths_of(trees), len(trees), target))

    def update(self, tasks: Sequence[TimedTrees]) -> None:
        """Adapt to all the trials so far."""
        tasks = [task for task in tasks if len(task) >= MIN_RECORDS]
        if tasks:
            self.adapt([self.examples(task) for task in tasks])
            self.targets |= {task.target.kind for task in tasks}
            self.has_adapted = True

    def examples(self, task: TimedTrees) -> Examples:
        # The paths are copied, so that what is cached on them is freed afterwards.
        parts = [self.features([*map(replace, each)], n, task.target) for each, n in task.parts()]
        return Examples(Features.joined(parts), np.array(task.latency_us))

    def ranking(self, examples: Examples) -> Ranking:
        pieces = np.array_split(np.arange(len(examples)), -(-len(examples) // MAX_RECORDS))
        scores = [self.predict(examples.features.take(piece)) for piece in pieces]
        return Ranking(examples.latency_us, np.concatenate(scores))

    def tau(self, tasks: Sequence[Examples]) -> float:
        return kendall_tau([self.ranking(each) for each in tasks]) or 0.0


class RandomModel(CostModel):
    """A model that ranks at random: the baseline that shows what another model is worth."""

    kind = "random"

    def score(self, trees: Trees, target: Target) -> Floats:
        return self._rng.random(len(trees), np.float32)

    def predict(self, features: Features) -> Floats:
        return self._rng.random(features.trees, np.float32)

    def fit(
        self, training: Sequence[Examples], validation: Sequence[Examples], observer: Observer
    ) -> None:
        pass

    def adapt(self, tasks: Sequence[Examples]) -> None:
        pass

    def state(self) -> Arrays:
        return {}

    def restore(self, state: Arrays) -> None:
        pass
