"""Find the plain kernel that an operator's export has beside Winograd's winner or Triton's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from measure.device import Device
from nltsp.outcome import Status
from nltsp.schedule.sketch import Sketch
from tuner.backends.kinds import backend_of
from tuner.backends.sketches import Sketches
from tuner.backends.space import Space
from tuner.report.results import PlainKernel
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.search.search import Search
from tuner.session.winograd.watching import is_winograd

# The plain kernel gets a tenth of the budget, unless that is too short for a round.
_PARTS, _ROUND_S = 10, 1.5
# With few trials, the model's choice joins the final race. With many, no more are made.
_FEW, _MANY = 4, 96
# The seconds to time the plain kernel at the end, and to build, check and time it.
_TIMING_S, _CLOSING_S = 0.2, 1.0


def needs_plain(space: Sketches, sketch: Sketch) -> bool:
    """Whether a winner of this sketch has a plain kernel beside it."""
    return is_winograd(sketch) or not backend_of(space.target.kind).stands_alone(sketch)


def only_plain(space: Space) -> Space:
    return replace(space, sketches=tuple(s for s in space.sketches if not needs_plain(space, s)))


@dataclass(frozen=True)
class PlainSearch:
    """The one search, confined to the plain sketches.

    `space` and `history` are those of the whole task, so these trials count for it too.
    """

    space: Space
    ranker: Ranker
    device: Device[Any]
    history: History
    seed: int

    @property
    def is_needed(self) -> bool:
        return 0 < len(only_plain(self.space).sketches) < len(self.space.sketches)

    def run(self, budget: Budget, on_trial: Callable[[], None]) -> None:
        def count() -> None:
            budget.used_trials += 1
            on_trial()

        share, known = budget.share(_PARTS), self._known()
        if share.seconds >= _ROUND_S and len(known.best(_MANY)) < _MANY:
            self._search(known, share, count).run()

    def closing_seconds(self, best_us: float) -> float:
        """How long `kernel` will take, if the best so far wins."""
        leads = self.is_needed and any(
            needs_plain(self.space, each.sketch) for each in self.history.best(1)
        )
        return _CLOSING_S + 8e-6 * best_us if leads else 0.0

    def kernel(self, seconds: float = 0) -> PlainKernel | None:
        """The fastest plain kernel that works, or None. A slow check may take `seconds`."""
        search, chosen = self._search(known := self._known(), Budget(trials=0), lambda: None), None
        if 0 < len(timed := known.best(_FEW)) < _FEW:
            finalists = [*timed, *search.guesses(1)]
            outcomes = self.device.choose([each.program for each in finalists], _TIMING_S)
            right = (at for at, outcome in outcomes.items() if outcome.status is Status.OK)
            chosen = next(((finalists[at], outcomes[at]) for at in right), None)
        if (chosen := chosen or search.choose(max(seconds, _TIMING_S))) is None:
            return None
        built = backend_of(self.space.target.kind).built(self.device, chosen[0].program)
        return PlainKernel(chosen[0], self.history.record(*chosen), built)

    def _known(self) -> History:
        return self.history.within(only_plain(self.space))

    def _search(self, known: History, budget: Budget, on_trial: Callable[[], None]) -> Search:
        space = only_plain(self.space)
        return Search(space, self.ranker, self.device, known, budget, self.seed, on_trial)
