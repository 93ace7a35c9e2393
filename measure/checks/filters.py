"""Tell a filter that a person wrote down from one that was trained.

A hand-made filter is there to cancel exactly, or to count, and Winograd's rounding spoils both.
"""

import numpy as np

from nltsp.runtime.arrays import Array

_FEW_VALUES, _SAMPLE = 32, 4096
# A symmetric window has at most one magnitude for so many of its taps.
_TAPS_FOR_A_VALUE = 3
# Training leaves some filters all but dead, with a few tiny values that repeat.
_NEGLIGIBLE = 1e-3


def hand_made(weights: Array, side: int = 3) -> bool:
    """Whether weights are whole numbers, take few values, or have a channel like Sobel's or a blur.

    The square window may be any two neighbouring dimensions. A scale for each channel, as from a
    batch norm, changes nothing.
    """
    sizes = np.abs(weights, dtype=np.float32 if weights.itemsize < 8 else None)
    few = min(_FEW_VALUES, sizes.size // 2)
    if len(np.unique(sizes.flat[:_SAMPLE])) <= few and len(np.unique(sizes)) <= few:
        return True
    if (sizes == np.rint(sizes)).all():
        return True
    pairs = [at for at in range(sizes.ndim - 1) if sizes.shape[at : at + 2] == (side, side)]
    return any(_has_patterns(np.moveaxis(sizes, (at, at + 1), (0, 1))) for at in pairs)


def _has_patterns(sizes: Array) -> bool:
    """Whether these magnitudes, whose first two dimensions are the window, look hand-made."""
    taps = np.ascontiguousarray(sizes).reshape(-1, *(sizes.shape[2:] or (1,)))
    counts = taps.max(axis=0) > _NEGLIGIBLE * taps.max()
    used = (taps > 0).sum(axis=0)
    distinct = sum((tap > 0) & (taps[:at] != tap).all(axis=0) for at, tap in enumerate(taps))
    simple = np.asarray(distinct <= len(taps) // _TAPS_FOR_A_VALUE)
    if simple[counts].all():
        return True
    patterned = simple & (distinct < used)
    for axis in range(counts.ndim):
        others = tuple(at for at in range(counts.ndim) if at != axis)
        whole = (patterned | ~counts).all(axis=others) & counts.any(axis=others)
        if whole.any():
            return True
    return False
