"""How much a run may spend."""

import math
import time
from dataclasses import dataclass, field


@dataclass
class Budget:
    """The time and the trials that a run may spend.

    `seconds` count from `start`, on the monotonic clock, and the last `reserve_s` of them are
    kept for the work after the search. `is_default` says that the user named no budget.
    """

    seconds: float = math.inf
    trials: float = math.inf
    start: float = field(default_factory=time.monotonic)
    reserve_s: float = 0.0
    used_trials: int = 0
    is_default: bool = False
    # What the run took before `start`, for a fleet's older chips.
    earlier_s: float = 0.0

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self.start + self.earlier_s

    @property
    def started(self) -> float:
        """When the run began, in seconds since 1970."""
        return time.time() - self.spent_s

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def deadline(self) -> float:
        """When the last trial must be over."""
        return self.end - self.reserve_s

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    @property
    def grace(self) -> float:
        """When a run that has no result yet gives up.

        A run may overrun its time by 10% or 3 s, and this leaves half of that for closing.
        """
        return self.end + max(1.5, 0.05 * self.seconds)

    @property
    def progress(self) -> float:
        """The share that is spent, of the time or of the trials, whichever is larger."""
        by_time = (time.monotonic() - self.start) / max(self.seconds - self.reserve_s, 1e-9)
        return min(max(by_time, self.used_trials / self.trials if self.trials else 1), 1)

    @property
    def ending(self) -> str:
        """Why a search ends that has used up this budget."""
        if not self.trials:
            return "no search was asked for"
        return "the time is up" if self.allow(1) else "the trials are spent"

    def share(self, parts: float) -> "Budget":
        """A budget of what is left, divided by `parts`."""
        now, trials = time.monotonic(), self.trials - self.used_trials
        trials = trials if math.isinf(trials) else math.ceil(trials / parts)
        return Budget(max(self.end - now, 0.001) / parts, trials, now, is_default=self.is_default)

    def remains(self) -> bool:
        return self.progress < 1

    def allow(self, trials: int) -> int:
        """How many of these trials there is room for."""
        return int(min(trials, self.trials - self.used_trials))
