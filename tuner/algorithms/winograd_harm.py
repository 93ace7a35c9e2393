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

# A patch of this side is whole tiles of every size.
_SIDE, _CHANNELS = 12, 24


def harmful(filters: Array, names: Container[str] = winograd.NAMES.values()) -> list[str]:
    """The algorithms among `names` that would harm filters of [3, 3, inputs, outputs]."""
    sizes = [m for m, name in winograd.NAMES.items() if name in names]
    if np.isfinite(filters).all() and not hand_made(filters):
        limit = ERROR_LIMITS[filters.dtype.name]
        with np.errstate(all="ignore"):
            sizes = [m for m, error in errors_of(filters, sizes).items() if not error <= limit]
    return [winograd.NAMES[m] for m in sizes]


def errors_of(filters: Array, sizes: Iterable[int] = winograd.NAMES) -> dict[int, float]:
    """Winograd's worst error for each tile size, with these filters on each kind of input.

    It is computed in their own type, for the strongest output channels and a spread of the others.
    """
    strongest = np.argsort(np.abs(filters).sum(axis=(0, 1, 2)))[::-1]
    spread = strongest[:: max(len(strongest) // _CHANNELS, 1)]
    filters = filters[..., np.union1d(strongest[: _CHANNELS // 3], spread)]
    (_, _, depth, count), rng = filters.shape, np.random.default_rng(0)
    patches = np.empty((len(FLOAT_KINDS), _SIDE + 2, _SIDE + 2, depth), filters.dtype)
    for patch, kind in zip(patches, FLOAT_KINDS, strict=True):
        fill(patch, kind, rng)
    by_tap = np.tensordot(patches.astype(np.float64), filters, (3, 2))
    right = sum(by_tap[:, i : i + _SIDE, j : j + _SIDE, i, j] for i, j in np.ndindex(3, 3))
    on_noise, errors = Expected(np.asarray(right)[0]).typical, {}
    for m in sizes:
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
