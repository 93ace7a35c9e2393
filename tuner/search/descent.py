"""Coordinate descent on the device: try the near neighbours of what measured best."""

from collections.abc import Sequence

import numpy as np

from nltsp.schedule.sketch import Candidate, Sketch
from tuner.backends.sketches import carried_over
from tuner.search.history import History
from tuner.search.ranking import Ranker

_CENTRES = 3
# A neighbour that the model puts this far behind its centre, in log time, is not worth a trial.
_HOPELESS = 0.25


def neighbours(
    sketches: Sequence[Sketch], ranker: Ranker, history: History, count: int
) -> list[Candidate]:
    """Untried programs one step from the best, in one hole or in the choice of sketch."""
    found: dict[int, Candidate] = {}
    for centre in history.best(_CENTRES):
        own = ranker.rank(centre.sketch, centre.population).scores[0]
        ranked = [ranker.rank(centre.sketch, _steps(centre))]
        ranked += [
            ranker.rank(s, carried_over(centre.decisions, s).population)
            for s in sketches
            if _is_sibling(s, centre.sketch)
        ]
        near = [entry for each in ranked for entry in each.top(count, history.tried)]
        for score, key, candidate in sorted(near, key=lambda entry: -entry[0]):
            if len(found) < count and score > own - _HOPELESS:
                found.setdefault(key, candidate)
        if len(found) == count:
            break
    return list(found.values())


def _steps(centre: Candidate) -> np.ndarray:
    rows = [centre.values]
    for column, hole in enumerate(centre.sketch.holes):
        at = hole.choices.index(centre.values[column])
        for value in hole.choices[max(at - 2, 0) : at + 3]:
            rows.append((*centre.values[:column], value, *centre.values[column + 1 :]))
    return np.array(rows, np.int64)


def _is_sibling(sketch: Sketch, other: Sketch) -> bool:
    return sketch is not other and sketch.family == other.family
