"""How well scores rank the records of each task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nltsp.cost.paths import Floats


@dataclass(frozen=True)
class Ranking:
    """One task's times, and a score for each. A higher score means faster."""

    latency_us: Floats
    scores: Floats

    def best_of_top(self, count: int) -> float:
        """The best time among the `count` highest scores.

        Ties are broken at random, not by order.
        """
        lots = np.random.default_rng(0).random(len(self.scores))
        return float(self.latency_us[np.lexsort((lots, -self.scores))[:count]].min())

    def tau(self) -> float | None:
        """Kendall's tau, or None if the times are all equal, which leaves nothing to rank."""
        from scipy.stats import kendalltau

        if np.ptp(self.latency_us) == 0:
            return None
        if np.ptp(self.scores) == 0:
            return 0.0
        return float(kendalltau(self.scores, -self.latency_us).statistic)


def top(rankings: Sequence[Ranking], count: int) -> float:
    """TenSet's top-k: the sum of the tasks' best times, over that of their best among `count`."""
    best = sum(float(ranking.latency_us.min()) for ranking in rankings)
    return best / sum(ranking.best_of_top(count) for ranking in rankings)


def kendall_tau(rankings: Sequence[Ranking]) -> float | None:
    """The mean of Kendall's tau over the tasks that have one."""
    taus = [tau for ranking in rankings if (tau := ranking.tau()) is not None]
    return float(np.mean(taus)) if taus else None


def summary(rankings: Sequence[Ranking]) -> dict[str, float | None]:
    return {
        "records": sum(len(ranking.scores) for ranking in rankings),
        "tasks": len(rankings),
        "top1": top(rankings, 1),
        "top5": top(rankings, 5),
        "kendall_tau": kendall_tau(rankings),
    }
