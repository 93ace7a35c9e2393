"""Which epoch of training to keep, and when to stop."""

from dataclasses import dataclass

# About how far the tau of a few dozen tasks is from that of all tasks.
NOISE = 0.01


@dataclass
class EarlyStopping:
    """Early stopping that keeps the latest epoch within `slack` of the best, if it beats the start.

    With no slack, a chance peak in the first epochs would beat all that is learned later.
    """

    start: float
    patience: int
    slack: float

    def __post_init__(self) -> None:
        self._best, self._waited = self.start, 0

    def keeps(self, tau: float) -> bool:
        """Whether to keep an epoch. Call it with each epoch's tau in turn."""
        kept = tau > max(self.start, self._best - self.slack)
        self._best, self._waited = max(self._best, tau), 0 if kept else self._waited + 1
        return kept

    @property
    def due(self) -> bool:
        return self._waited >= self.patience
