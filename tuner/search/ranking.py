"""Score populations with the model, and keep count of the work."""

from __future__ import annotations

import functools
import hashlib
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np

from nltsp.cost.models.model import CostModel
from nltsp.cost.paths import Floats
from nltsp.ir.target import Target
from nltsp.schedule.batch import Ints, Trees
from nltsp.schedule.sketch import Candidate, Sketch


@dataclass(frozen=True)
class Ranked:
    """Legal and distinct programs of one sketch, best first."""

    sketch: Sketch
    population: Ints
    keys: Ints
    scores: Floats

    def top(self, count: int, skip: Container[int]) -> Iterable[tuple[float, int, Candidate]]:
        """Score, key and candidate of the best few that are not in `skip`."""
        for row, key in enumerate(self.keys.tolist()):
            if key not in skip:
                if (count := count - 1) < 0:
                    return
                score, values = float(self.scores[row]), tuple(self.population[row].tolist())
                yield score, key, Candidate(self.sketch, values, score)


class Ranker:
    """Ranks decisions by the model. It has `scored` so many programs, in so many `seconds`."""

    def __init__(self, model: CostModel, target: Target) -> None:
        self.model, self._target = model, target
        self.scored, self.seconds = 0, 0.0

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the model as it is when this is first asked for."""
        state = (each.tobytes() for _, each in sorted(self.model.state().items()))
        return hashlib.sha256(b"".join([self.model.kind.encode(), *state])).hexdigest()

    def scores(self, trees: Trees) -> Floats:
        self.scored += len(trees)
        return self.model.score(trees, self._target)

    def rank(self, sketch: Sketch, population: Ints) -> Ranked:
        start = time.perf_counter()
        population = population[sketch.legal(population)]
        trees = sketch.trees(population)
        keys, first = np.unique(trees.keys(), return_index=True)
        scores = (
            self.model.score(trees.take(first), self._target)
            if len(first)
            else np.zeros(0, np.float32)
        )
        order = np.argsort(-scores, kind="stable")
        self.scored += len(first)
        self.seconds += time.perf_counter() - start
        return Ranked(sketch, population[first[order]], keys[order], scores[order])
