"""Real NPUs or GPUs as a device, through workers under the user's own Python."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from measure.job import harder_failure, write_job
from measure.remote import MANY_LAUNCHES, Workers
from measure.sources import source_of
from measure.verify import Problem
from nltsp.nest import Nest
from nltsp.outcome import Outcome
from nltsp.target import Target

_FINALISTS, _FINAL_SAMPLES = 6, 15
# Only a trial within this factor of the best is remembered.
_CONTENDING = 1.1


def closing_seconds(target: Target, best_us: float, budget_s: float) -> float:
    """For the trials that are under way at the deadline, and then for the finalists."""
    return min((4 if target.is_gpu else 10) + 2e-4 * best_us, 0.25 * budget_s)


class RemoteDevice:
    """The workers are its caller's, and go on to the next problem."""

    may_abandon = False

    def __init__(
        self, problem: Problem, target: Target, workers: Workers, folder: Path, seed: int
    ) -> None:
        self._problem, self._target, self._workers = problem, target, workers
        self.source, self.batch_size = workers.devices.source, workers.batch_size
        self._job, self._trials = folder / "job", dict[Nest, Outcome]()
        self._has_tried = False
        self._first = write_job(problem, self._job, seed)

    def measure(
        self, programs: Sequence[Nest], best_us: float | None, deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        """The first trial is waited for: a worker's cold start can outlast a short budget."""
        deadline = deadline if self._has_tried or best_us else math.inf
        for at, outcome in self._workers.measure(self._job, self._sources(programs), 5, deadline):
            self._has_tried, latency_us = True, outcome.latency_us
            if latency_us and latency_us <= _CONTENDING * (best_us or math.inf):
                self._trials[programs[at]], best_us = outcome, min(latency_us, best_us or math.inf)
            yield at, outcome

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        return closing_seconds(self._target, best_us, budget_s)

    def choose(self, finalists: Sequence[Nest], seconds: float) -> dict[int, Outcome]:
        """With no time left, a trial of this run stands, for it verified the very same source.

        The winner is always checked on the harder kinds of input.
        """
        tried = finalists[0] in self._trials
        deadline = time.monotonic() + seconds if tried else math.inf
        sources = self._sources(finalists[:_FINALISTS])
        found = dict(
            self._workers.measure(self._job, sources, _FINAL_SAMPLES, deadline, MANY_LAUNCHES)
        )
        found = found or {0: self._trials[finalists[0]]}
        timed = sorted((o.latency_us, at) for at, o in found.items() if o.latency_us)
        outcomes = {at: outcome for at, outcome in found.items() if not outcome.latency_us}
        for _, at in timed:
            failure = harder_failure(self._first, self._job, partial(self._check, sources[at]))
            outcomes[at] = failure or found[at]
            if failure is None:
                break
        return outcomes

    def _check(self, source: str, job: Path) -> Outcome:
        ((_, outcome),) = self._workers.measure(job, [source], samples=0)
        return outcome

    def peer_us(self, operators: Sequence[str]) -> float | None:
        return self._workers.peer_us(self._job, operators, _FINAL_SAMPLES)

    def close(self) -> None:
        pass

    def _sources(self, programs: Sequence[Nest]) -> list[str]:
        return [source_of(program, self._problem, self._target) for program in programs]
