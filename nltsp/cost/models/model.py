"""What every cost model does, and the one that ranks at random."""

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
# Told after each epoch: how many are done, the most there may be, and the validation's tau.
Observer = Callable[[int, int, float], None]


@dataclass(frozen=True)
class Examples:
    """One task, as one kind of model reads it."""

    features: Features
    latency_us: Floats

    def __len__(self) -> int:
        return len(self.latency_us)

    def take(self, chosen: Ints) -> Examples:
        return Examples(self.features.take(chosen), self.latency_us[chosen])


class CostModel(ABC):
    """A higher score says faster. Scores can be compared only within a task.

    `targets` are the kinds of target that it has learned from.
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
        """Learn for as long as the validation gains. After Ctrl-C, too, it keeps its best."""

    @abstractmethod
    def adapt(self, tasks: Sequence[Examples]) -> None:
        """Learn a little more, quickly. The last task is the one that is being tuned."""

    @abstractmethod
    def state(self) -> Arrays:
        """All that it has learned."""

    @abstractmethod
    def restore(self, state: Arrays) -> None:
        """Raises `ValueError` or `LookupError` if that is not the state of such a model."""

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
        # Copies of the paths, so that what is computed from them is let go again.
        parts = [self.features([*map(replace, each)], n, task.target) for each, n in task.parts()]
        return Examples(Features.joined(parts), np.array(task.latency_us))

    def ranking(self, examples: Examples) -> Ranking:
        pieces = np.array_split(np.arange(len(examples)), -(-len(examples) // MAX_RECORDS))
        scores = [self.predict(examples.features.take(piece)) for piece in pieces]
        return Ranking(examples.latency_us, np.concatenate(scores))

    def tau(self, tasks: Sequence[Examples]) -> float:
        return kendall_tau([self.ranking(each) for each in tasks]) or 0.0


class RandomModel(CostModel):
    """The baseline that shows what a model is worth."""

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
