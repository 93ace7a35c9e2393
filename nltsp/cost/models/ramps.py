"""How our network sees a feature: as a few ramps from 0 to 1, each over a part of its range.

A threshold, such as a cache's size, is then as easy to learn as a slope. And a value outside the
trained range, such as another machine may give, counts only as the end of that range.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from nltsp.cost.paths import Floats

# The knots of a feature that has not been seen to vary. Features are scaled to about this range.
_KNOTS = (-1, 0, 1, 2)


@dataclass(frozen=True)
class Ramps:
    """A set of ramps.

    Each has its feature's name, its two ends, and its mean, which is subtracted.
    """

    names: NDArray[np.str_]
    low: Floats
    high: Floats
    usual: Floats

    @staticmethod
    def over(names: Sequence[str], rows: Floats, pieces: int) -> Ramps:
        """Ramps at each feature's quantiles, so that each ramp covers equally many of the rows."""
        parts = []
        for name, values in zip(names, rows.T, strict=True):
            knots = np.unique(np.quantile(values, np.linspace(0, 1, pieces + 1)).round(3))
            knots = np.array(knots if len(knots) > 1 else _KNOTS, np.float32)
            low, high = knots[:-1], knots[1:]
            usual = np.clip((values[:, None] - low) / (high - low), 0, 1).mean(axis=0, dtype="d")
            parts.append(Ramps(np.full(len(low), name), low, high, usual.astype(np.float32)))
        return Ramps.joined(parts)

    @staticmethod
    def unseen(names: Sequence[str]) -> Ramps:
        return Ramps.over(names, np.zeros((1, len(names)), np.float32), 1)

    @staticmethod
    def joined(parts: Sequence[Ramps]) -> Ramps:
        return Ramps(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(Ramps)))

    def __len__(self) -> int:
        return len(self.names)

    def columns(self, names: Sequence[str]) -> NDArray[np.int64]:
        return np.array([names.index(name) for name in self.names], np.int64)

    def of(self, values: Floats) -> Floats:
        """The ramps' outputs. `values` has a column for each ramp, and is overwritten."""
        values -= self.low
        values *= 1 / (self.high - self.low)
        np.clip(values, 0, 1, out=values)
        values -= self.usual
        return values
