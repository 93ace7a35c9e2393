"""The stand-in for a device where there is neither hardware nor a vendor's tool."""

from collections.abc import Iterator, Sequence
from typing import Any

from measure.checks.verify import Problem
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
        self, programs: Sequence[Any], best_us: float | None, deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        return iter(())

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        return 0.0

    def choose(self, finalists: Sequence[Any], seconds: float) -> dict[int, Outcome]:
        return {0: Outcome(Status.OK, self.source)}

    def close(self) -> None:
        pass


class DeferredDevice(PredictedDevice):
    """A device whose trials are made by someone else, such as a bundle, or for many tasks at once.

    A search only proposes for it, and is told the outcomes, which come from this `source`.
    """

    def __init__(self, source: Source, batch_size: int) -> None:
        self.source, self.batch_size = source, batch_size
