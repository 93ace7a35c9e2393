"""The stand-in for a device where there is neither hardware nor a vendor's tool."""

from collections.abc import Iterator, Sequence

from measure.checks.verify import Problem
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Source, Status


class PredictedDevice:
    """A device that measures and verifies nothing, so the model's first choice is exported."""

    source = Source.PREDICTED
    batch_size = 1
    may_abandon = True

    def __init__(self, problem: Problem, target: Target) -> None:
        self._problem, self._target = problem, target

    def measure(
        self, programs: Sequence[Nest], best_us: float | None, deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        return iter(())

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        return 0.0

    def choose(self, finalists: Sequence[Nest], seconds: float) -> dict[int, Outcome]:
        return {0: Outcome(Status.OK, self.source)}

    def close(self) -> None:
        pass
