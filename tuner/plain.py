"""Find the plain kernel that an operator's export has beside a winner that is Winograd's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from measure.device import Device, Links
from tuner.budget import Budget
from tuner.finding import PlainKernel
from tuner.history import History
from tuner.ranking import Ranker
from tuner.search import Search
from tuner.space import Space
from tuner.watching import is_winograd, without_winograd

# One part in so many of the budget is for it.
_PARTS = 10
# To time it at the end, and to build and check it too.
_TIMING_S, _CLOSING_S = 0.2, 1.0


@dataclass(frozen=True)
class PlainSearch:
    """`space` and `history` are those of the whole search, whose trials these are too."""

    space: Space
    ranker: Ranker
    device: Device[Any]
    history: History
    seed: int

    @property
    def is_needed(self) -> bool:
        return any(map(is_winograd, self.space.sketches))

    def run(self, budget: Budget, on_trial: Callable[[], None]) -> None:
        def count() -> None:
            budget.used_trials += 1
            on_trial()

        self._search(budget.share(_PARTS), count).run()

    def closing_seconds(self, best_us: float) -> float:
        """How long `kernel` will take, if the best so far wins."""
        leads = self.is_needed and any(is_winograd(each.sketch) for each in self.history.best(1))
        return _CLOSING_S + 8e-6 * best_us if leads else 0.0

    def kernel(self) -> PlainKernel | None:
        """The fastest that works or, with no trial to go by, the model's first choice."""
        assert isinstance(self.device, Links)
        if (chosen := self._search(Budget(trials=0), lambda: None).choose(_TIMING_S)) is None:
            return None
        library = self.device.library(chosen[0].program)
        return PlainKernel(chosen[0], self.history.record(*chosen), library)

    def _search(self, budget: Budget, on_trial: Callable[[], None]) -> Search:
        space = without_winograd(self.space)
        known = self.history.within(space)
        return Search(space, self.ranker, self.device, known, budget, self.seed, on_trial)
