"""Judge a quantized network by how far the original differs from itself.

One rounding that falls the other way changes the inputs of every later layer. So two right ways to
run such a network differ by far more than the rounding of floats.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from measure.checks.inputs import is_float, nudged
from nltsp.runtime.arrays import Array
from tuner.importers.original import Original
from tuner.session.checks.probes import attempt

# How much farther than the original's other runs ours may be, in the root mean square.
_FARTHER, _NUDGES = 2, 2


def is_as_near(
    ours: Sequence[Array], right: Sequence[Array], original: Original, inputs: Sequence[Array]
) -> bool:
    """Whether each of our results is as near the `right` one as the original's other runs are."""
    distances, allowed = _distances(ours, right), np.zeros(len(right))
    for other in filter(None, _other_runs(original, inputs)):
        allowed = np.maximum(allowed, _FARTHER * np.nan_to_num(_distances(other, right), posinf=0))
        if (distances <= allowed).all():
            return True
    return False


def _other_runs(original: Original, inputs: Sequence[Array]) -> Iterator[Sequence[Array] | None]:
    if original.optimised:
        yield attempt(original.optimised, inputs)
    for number in range(_NUDGES * any(map(is_float, inputs))):
        yield attempt(original.run, nudged(inputs, number))


def _distances(results: Sequence[Array], right: Sequence[Array]) -> Array:
    def distance(a: Array, b: Array) -> float:
        same = (a == b) | ((a != a) & (b != b))
        return float(np.linalg.norm(np.where(same, 0, a.astype(np.float64) - b.astype(np.float64))))

    with np.errstate(all="ignore"):
        return np.array([*map(distance, results, right)])
