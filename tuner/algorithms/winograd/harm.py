"""Judge whether Winograd's rounding would harm a convolution. This needs only numpy."""

from collections.abc import Container, Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from measure.checks.compare import Expected, max_error
from measure.checks.filters import hand_made
from measure.checks.inputs import FLOAT_KINDS, fill
from measure.checks.verify import ERROR_LIMITS
from nltsp.runtime.arrays import Array
from tuner.algorithms import winograd
from tuner.algorithms.winograd import Sliding
from tuner.algorithms.winograd.toom_cook import transforms

# A patch of this side is whole tiles of every size.
_SIDE, _CHANNELS = 12, 24


def harmful(
    filters: Array, stride: int = 1, names: Container[str] = winograd.NAMES.values()
) -> list[str]:
    """The algorithms among `names` that would harm filters of [taps, taps, inputs, outputs]."""
    sizes = [m for m in Sliding(len(filters), stride).tiles if winograd.NAMES[m] in names]
    if np.isfinite(filters).all() and not hand_made(filters, len(filters)):
        limit = ERROR_LIMITS[filters.dtype.name]
        with np.errstate(all="ignore"):
            errors = errors_of(filters, stride, sizes)
        sizes = [m for m, error in errors.items() if not error <= limit]
    return [winograd.NAMES[m] for m in sizes]


def errors_of(filters: Array, stride: int, sizes: Iterable[int]) -> dict[int, float]:
    """Winograd's worst error for each tile size, with these filters on each kind of input.

    It is computed in their own type, for the strongest output channels and a spread of the others.
    """
    strongest = np.argsort(np.abs(filters).sum(axis=(0, 1, 2)))[::-1]
    spread = strongest[:: max(len(strongest) // _CHANNELS, 1)]
    filters = filters[..., np.union1d(strongest[: _CHANNELS // 3], spread)]
    # Phases that are taken as channels round as those that are apart, given the same padding.
    padding = -len(filters) % Sliding(len(filters), stride).phases
    filters = np.pad(filters, [(0, padding)] * 2 + [(0, 0)] * 2)
    (taps, _, depth, count), rng = filters.shape, np.random.default_rng(0)
    side = (_SIDE - 1) * stride + taps
    patches = np.empty((len(FLOAT_KINDS), side, side, depth), filters.dtype)
    for patch, kind in zip(patches, FLOAT_KINDS, strict=True):
        fill(patch, kind, rng)
    exact = patches.astype(np.float64)
    right = sum(
        exact[:, i::stride, j::stride][:, :_SIDE, :_SIDE] @ filters[i, j].astype(np.float64)
        for i, j in np.ndindex(taps, taps)
    )
    on_noise, errors = Expected(np.asarray(right)[0]).typical, {}
    for m in sizes:
        data, weights, result = (
            np.kron(*[np.array(each, filters.dtype)] * 2) for each in transforms(m, taps, stride)
        )
        span, step = (m - 1) * stride + taps, m * stride
        tiles = sliding_window_view(patches, (span, span), (1, 2))[:, ::step, ::step]
        left = (data @ tiles.reshape(-1, span**2).T).reshape(len(data), -1, depth)
        products = left @ (weights @ filters.reshape(taps**2, -1)).reshape(-1, depth, count)
        ours = (result @ products.reshape(len(data), -1)).reshape(m, m, *tiles.shape[:3], count)
        errors[m] = max(
            max_error(got, Expected(want, least=on_noise))
            for got, want in zip(ours.transpose(2, 3, 0, 4, 1, 5), np.asarray(right), strict=True)
        )
    return errors
