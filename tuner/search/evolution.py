"""Evolve decision arrays under the model, and pick the finalists that are worth measuring."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from nltsp.schedule.batch import Ints
from nltsp.schedule.sketch import Candidate, Sketch
from tuner.search.history import History
from tuner.search.ranking import Ranked, Ranker

_ELITE = 24
# Each round evolves the most promising sketches, and some of the others.
_LEADING, _OTHERS = 3, 2
_EXPLORATION = 0.15
# A glance at a sketch is one in so many of a generation. Then so many leaders get one each.
_GLANCE, _HALVING = 3, (3, 1)
# What a finalist loses, in log time, for each one already picked that it equals in every decision.
_CROWDING = 0.04
_EMPTY_ROUNDS = 3
# What an algorithm that has had no trial is given, in log time, until one of its own is picked.
_UNTRIED = 0.5
# What an algorithm is given after a single trial, which may have been unlucky.
_DOUBT = 0.2


class Evolution:
    """Each sketch keeps its own population from round to round.

    A round is one large generation, which finds as much as two small ones and is scored sooner.

    Where weights are `cold`, the machine's memory may make the model misjudge whole algorithms. So
    each gets an early trial, and its scores are then lifted by how far the model was off.
    """

    def __init__(
        self,
        sketches: Sequence[Sketch],
        ranker: Ranker,
        rng: np.random.Generator,
        cold: bool = False,
    ) -> None:
        self._sketches, self._ranker, self._rng = sketches, ranker, rng
        self._ranked: dict[Sketch, Ranked] = {}
        self._cold, self._lifts = cold, dict[str, float]()

    def finalists(self, count: int, history: History) -> list[Candidate]:
        """Up to `count` programs that were never tried. If there are none, the space is spent."""
        parents = history.best(8)
        if self._cold:
            self._lifts = self._misjudged(history)
            # The model has learned since, and a lift holds for its scores of today.
            self._ranked = {
                s: self._ranker.rank(s, old.population[:_ELITE]) for s, old in self._ranked.items()
            }
        for sketch in self._promising(parents):
            self._evolve(sketch, [parent.values for parent in parents if parent.sketch is sketch])
        for _ in range(_EMPTY_ROUNDS):
            if picked := self._pick(count, history.tried):
                return picked
            self._ranked = {
                s: self._ranker.rank(s, self._sample(s, s.sweep)) for s in self._sketches
            }
        return self._pick(count, history.tried)

    def first_choices(self, count: int, history: History) -> list[Candidate]:
        """The model's best few. Every sketch gets a glance, and only the leaders a longer look."""
        for sketch in self._sketches:
            glance = sketch.default.population, self._sample(sketch, sketch.generation // _GLANCE)
            self._ranked[sketch] = self._ranker.rank(sketch, np.concatenate(glance))
        for leaders in _HALVING:
            for sketch in self._by_score()[:leaders]:
                self._evolve(sketch, [])
        return self._pick(count, history.tried) or self.finalists(count, history)

    def _by_score(self) -> list[Sketch]:
        return sorted(
            self._sketches,
            key=lambda s: -self._ranked[s].scores.max(initial=-np.inf) - self._lift(s),
        )

    def _misjudged(self, history: History) -> dict[str, float]:
        """By algorithm: the logarithm of its fastest trial's speed over the predicted one."""
        timed, lifts = history.best(len(history.tried)), dict[str, float]()
        for family, trials in Counter(each.sketch.family for each in timed).items():
            best = next(each for each in timed if each.sketch.family == family)
            score = float(self._ranker.rank(best.sketch, best.population).scores[0])
            latency_us = history.record_of(best).latency_us or 1
            lifts[family] = _DOUBT / trials - math.log(latency_us) - score
        return lifts

    def _lift(self, sketch: Sketch) -> float:
        hope = max(self._lifts.values(), default=0) + _UNTRIED * bool(self._lifts)
        return self._lifts.get(sketch.family, hope)

    def _promising(self, parents: list[Candidate]) -> Sequence[Sketch]:
        if not self._ranked:
            return self._sketches
        leading = list(dict.fromkeys([p.sketch for p in parents[:2]] + self._by_score()))[:_LEADING]
        others = [sketch for sketch in self._sketches if sketch not in leading]
        return leading + [others[at] for at in self._rng.permutation(len(others))[:_OTHERS]]

    def _evolve(self, sketch: Sketch, parents: list[tuple[int, ...]]) -> None:
        if sketch.size <= sketch.generation:
            self._ranked[sketch] = self._ranker.rank(sketch, self._sample(sketch, sketch.size))
            return
        measured = np.array([sketch.default.values, *parents], np.int64)
        if sketch not in self._ranked:
            self._ranked[sketch] = self._ranker.rank(
                sketch, self._sample(sketch, sketch.generation)
            )
        elite = np.concatenate([self._ranked[sketch].population[:_ELITE], measured])
        newcomers = self._sample(sketch, sketch.generation // 5)
        generation = np.concatenate([elite, self._offspring(sketch, elite), newcomers])
        self._ranked[sketch] = self._ranker.rank(sketch, generation)

    def _sample(self, sketch: Sketch, count: int) -> Ints:
        """`count` random rows of decisions, or the whole space if it holds no more."""
        if sketch.size <= count:
            return np.array([*product(*(hole.choices for hole in sketch.holes))], np.int64)
        return np.stack([self._rng.choice(hole.choices, count) for hole in sketch.holes], axis=1)

    def _offspring(self, sketch: Sketch, elite: Ints) -> Ints:
        """Cross pairs of the elite, then move a hole or two, mostly to a neighbouring choice."""
        rng, shape = self._rng, (sketch.generation, len(sketch.holes))
        first, second = elite[rng.integers(len(elite), size=(2, shape[0]))]
        children: Ints = np.where(rng.random(shape) < 0.2, second, first)
        moves = (
            rng.geometric(0.55, shape)
            * rng.choice([-1, 1], shape)
            * (rng.random(shape) < 1.5 / shape[1])
        )
        for column, hole in enumerate(sketch.holes):
            place = np.searchsorted(hole.choices, children[:, column]) + moves[:, column]
            children[:, column] = np.take(hole.choices, place, mode="clip")
        return children

    def _pick(self, count: int, tried: set[int]) -> list[Candidate]:
        """Pick the best candidates, spread over unlike programs, and a few at random."""
        pool = {
            key: (score + self._lift(r.sketch), c)
            for r in self._ranked.values()
            for score, key, c in r.top(3 * count, tried)
        }
        scores = np.array([score for score, _ in pool.values()])
        candidates = [candidate for _, candidate in pool.values()]
        traits = _traits(candidates)
        sizes = traits.sum(axis=0)
        picked: list[Candidate] = []
        while len(picked) < min(count, len(pool)):
            explores = bool(picked) and self._rng.random() < _EXPLORATION
            at = int(
                np.argmax(scores + self._rng.gumbel(size=len(pool)) * (0.3 if explores else 0.003))
            )
            picked.append(candidates[at])
            scores -= _CROWDING * (traits[traits[:, at]].sum(axis=0) / sizes) ** 2
            scores[at] = -np.inf
            if self._lifts and (family := picked[-1].sketch.family) not in self._lifts:
                scores -= _UNTRIED * np.array([each.sketch.family == family for each in candidates])
        return picked


def _traits(candidates: Sequence[Candidate]) -> NDArray[np.bool_]:
    """A row for each sketch and each value of a hole, which says what candidates have it."""
    rows = defaultdict[tuple[str, object], list[int]](list)
    for at, each in enumerate(candidates):
        for trait in (*each.decisions.items(), ("sketch", each.sketch.name)):
            rows[trait].append(at)
    table = np.zeros((len(rows), len(candidates)), np.bool_)
    for row, columns in zip(table, rows.values(), strict=True):
        row[columns] = True
    return table
