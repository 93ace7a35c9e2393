"""Choose a few schedules that together cover a range, and the sizes at which a call takes each.

Schedules are timed at the anchors only. The model scores them everywhere else, and is put right by
how far it was off at the anchors nearby. A small tree of thresholds on the sizes then picks one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nltsp.ir.sizes import Point, dimension, value_at
from nltsp.runtime.arrays import Array
from nltsp.schedule.sketch import Candidate, NestSketch
from tuner.search.ranking import Ranker

# In log time. A threshold must gain this much on average over the sizes that it divides.
_WORTH_A_TEST = 0.012
_MAX_DEPTH = 2
# What a schedule is taken to lose at an anchor where it has no trial.
_UNTRIED = 0.05


@dataclass(frozen=True)
class Variant:
    """A schedule, and the margins over a task's dimensions that are not negative where it runs."""

    candidate: Candidate
    when: tuple[int, ...] = ()


def predicted(
    candidates: Sequence[Candidate],
    times_us: Sequence[Mapping[int, float]],
    anchors: Sequence[Point],
    points: Sequence[Point],
    ranker: Ranker,
) -> Array:
    """The logarithm of each candidate's time at each point.

    `times_us` has each candidate's measured times, by the position of their anchor.
    """
    every = [*anchors, *points]
    scores = np.array([_scores(candidate, every, ranker) for candidate in candidates], float)
    errors = np.full((len(candidates), len(anchors)), np.nan)
    for row, times in enumerate(times_us):
        for at, time_us in times.items():
            errors[row, at] = np.log(time_us) + scores[row, at]
    known = np.ma.masked_invalid(errors)
    usual = known.mean(0).filled(0)
    own = (known - usual).mean(1).filled(0)
    errors = np.where(np.isnan(errors), usual + own[:, None] + _UNTRIED, errors)
    places = np.log([[*point.values()] for point in every])
    gaps = places[len(anchors) :, None] - places[: len(anchors)]
    # Sizes with the same product are more alike than their distance says.
    weights = 1 / (1e-6 + 0.2 * (gaps**2).sum(2) + gaps.sum(2) ** 2) ** 2
    return np.asarray(
        errors @ (weights / weights.sum(1, keepdims=True)).T - scores[:, len(anchors) :]
    )


def _scores(candidate: Candidate, points: Sequence[Point], ranker: Ranker) -> Array:
    sketch = candidate.sketch
    assert isinstance(sketch, NestSketch)
    return ranker.scores(sketch.trees_over(candidate, points))


def cover(
    candidates: Sequence[Candidate], log_times: Array, points: Sequence[Point], work: int
) -> list[Variant]:
    """The variants, of which exactly one holds at any size. `work` is a `Size` of the task."""
    features = {
        size: np.array([value_at(size, point) for point in points], float)
        for size in dict.fromkeys([work, *map(dimension, points[0])])
    }
    losses = log_times - log_times.min(0)

    def grown(rows: Array, depth: int) -> list[Variant]:
        whole = losses[:, rows].sum(1)
        best: tuple[float, int, int, Array] | None = None
        for size, values in features.items() if depth < _MAX_DEPTH else ():
            order = rows[np.argsort(values[rows], kind="stable")]
            below = np.cumsum(losses[:, order], 1)[:, :-1]
            totals = below.min(0, initial=np.inf) + (whole[:, None] - below).min(0, initial=np.inf)
            totals[np.diff(values[order]) == 0] = np.inf
            least = best[0] if best else whole.min() - _WORTH_A_TEST * len(rows)
            if len(totals) and totals[at := int(totals.argmin())] < least:
                edge = int(np.ceil(np.sqrt(values[order[at]] * values[order[at + 1]] + 1)))
                best = float(totals[at]), size, edge, values[rows] < edge
        if best is None:
            return [Variant(candidates[int(whole.argmin())])]
        _, size, edge, is_below = best
        sides = (rows[is_below], edge - 1 - size), (rows[~is_below], size - edge)
        return [
            replace(variant, when=(margin, *variant.when))
            for some, margin in sides
            for variant in grown(some, depth + 1)
        ]

    return grown(np.arange(len(points)), 0)
