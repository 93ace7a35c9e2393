"""Decide for each task of a network which of Winograd's tile sizes would do its layers no harm."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from measure.arrays import Array
from measure.compare import Expected, max_error
from measure.filters import hand_made
from measure.inputs import FLOAT_KINDS, fill
from measure.verify import ERROR_LIMITS
from nltsp.algorithm import Algorithm
from tuner.algorithms import winograd
from tuner.graph.evaluate import evaluate
from tuner.graph.layers import Layer
from tuner.network.flow import Flow
from tuner.network.part import Part

# A patch of this side is whole tiles of every size.
_SIDE, _CHANNELS = 12, 24


def harmful_algorithms(parts: Sequence[Part]) -> dict[str, frozenset[str]]:
    """By a task's SPEC, the names of the algorithms that would harm any of its layers."""
    found, judged = dict[str, frozenset[str]](), dict[int, frozenset[str]]()
    for part in parts:
        compared = Flow(part.layers).compared_sums
        for at, layer in enumerate(part.layers):
            if id(layer.weights) not in judged:
                judged[id(layer.weights)] = frozenset(_harmful(layer))
            harmful = judged[id(layer.weights)]
            if at in compared and _filters(layer) is not None:
                harmful = frozenset(winograd.NAMES.values())
            found[layer.task.spec] = found.get(layer.task.spec, frozenset()) | harmful
    return found


def _filters(layer: Layer) -> Array | None:
    """As [3, 3, input channels, output channels], if Winograd applies to the layer."""
    algorithm = layer.task.algorithm
    found = winograd.filters(algorithm) if isinstance(algorithm, Algorithm) else None
    if found is None:
        return None
    table, depth = found
    return evaluate(table, layer.weights).reshape(3, 3, depth, -1)


def _harmful(layer: Layer) -> Iterator[str]:
    if (filters := _filters(layer)) is None:
        return
    if not np.isfinite(filters).all() or hand_made(filters):
        yield from winograd.NAMES.values()
        return
    limit = ERROR_LIMITS[filters.dtype.name]
    yield from (winograd.NAMES[m] for m, error in errors_of(filters).items() if error > limit)


def errors_of(filters: Array) -> dict[int, float]:
    """By tile size, Winograd's worst error with these filters on a patch of each kind of input.

    It is computed in their own type, for the strongest output channels and a spread of the others.
    """
    strongest = np.argsort(np.abs(filters).sum(axis=(0, 1, 2)))[::-1]
    spread = strongest[:: max(len(strongest) // _CHANNELS, 1)]
    filters = filters[..., np.union1d(strongest[: _CHANNELS // 3], spread)]
    (_, _, depth, count), rng = filters.shape, np.random.default_rng(0)
    patches = np.empty((len(FLOAT_KINDS), _SIDE + 2, _SIDE + 2, depth), filters.dtype)
    for patch, kind in zip(patches, FLOAT_KINDS, strict=True):
        fill(patch, kind, rng)
    wide = patches.astype(np.float64)
    taps = np.ndindex(3, 3)
    right = sum(wide[:, i : i + _SIDE, j : j + _SIDE] @ filters[i, j] for i, j in taps)
    on_noise, errors = Expected(np.asarray(right)[0]).typical, {}
    for m in winograd.NAMES:
        data, weights, result = (
            np.kron(*[np.array(each, filters.dtype)] * 2) for each in winograd.transforms(m)
        )
        tiles = sliding_window_view(patches, (m + 2, m + 2), (1, 2))[:, ::m, ::m]
        left = (data @ tiles.reshape(-1, len(data)).T).reshape(len(data), -1, depth)
        products = left @ (weights @ filters.reshape(9, -1)).reshape(-1, depth, count)
        ours = (result @ products.reshape(len(data), -1)).reshape(m, m, *tiles.shape[:3], count)
        errors[m] = max(
            max_error(got, Expected(want, least=on_noise))
            for got, want in zip(ours.transpose(2, 3, 0, 4, 1, 5), np.asarray(right), strict=True)
        )
    return errors
