"""Real NPUs or GPUs as a device, through workers under the user's own Python."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from measure.checks.verify import Problem
from measure.device import PeerTimes
from measure.workers.device_queue import finished
from measure.workers.job import harder_failure, write_job
from measure.workers.remote import FEW_LAUNCHES, MANY_LAUNCHES, Workers
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Status

_FINALISTS, _FINAL_SAMPLES = 6, 15
# Only a trial within this factor of the best is remembered.
_CONTENDING = 1.1


class TakesSource(Protocol):
    """What a `RemoteDevice` needs to know of its kind of device."""

    def source(self, program: Nest, problem: Problem, target: Target) -> str: ...

    def closing_seconds(self, best_us: float, budget_s: float) -> float: ...


class RemoteDevice:
    """Measures one problem on real devices. On GPUs it compiles ahead of the search.

    The workers belong to the caller, who goes on to use them for the next problem.
    """

    may_abandon = False

    def __init__(
        self,
        kind: TakesSource,
        problem: Problem,
        target: Target,
        workers: Workers,
        folder: Path,
        seed: int,
    ) -> None:
        self._kind, self._problem, self._target, self._workers = kind, problem, target, workers
        self.source, self.batch_size = workers.devices.source, workers.batch_size
        self._job, self._trials = folder / "job", dict[Nest, Outcome]()
        self.backlog, self._has_tried = workers.backlog, False
        self._under_way: dict[Nest, Future[Any]] = {}
        self._first = write_job(problem, self._job, seed)

    def measure(
        self, programs: Sequence[Nest], best_us: float | None, deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield outcomes. The first is awaited past the deadline, because a cold start is slow."""
        before, self._under_way, positions = self._under_way, {}, dict[Future[Any], int]()
        is_first = not (self._has_tried or best_us) and deadline > 0
        for at, program in enumerate(programs):
            future = before.pop(program, None)
            if future is None and (is_first or time.monotonic() < deadline):
                future = self._workers.begin(self._job, self._source(program))
            if future:
                self._under_way[program], positions[future] = future, at
        for future in before.values():
            future.cancel()
        return self._outcomes(programs, positions, best_us or math.inf, deadline, is_first)

    def _outcomes(
        self,
        programs: Sequence[Nest],
        positions: dict[Future[Any], int],
        best_us: float,
        deadline: float,
        is_first: bool,
    ) -> Iterator[tuple[int, Outcome]]:
        if is_first:
            wait(positions, return_when=FIRST_COMPLETED)
        for at, result in finished(positions, deadline):
            self._has_tried, outcome = True, self._workers.outcome(result)
            self._under_way.pop(programs[at], None)
            if (latency_us := outcome.latency_us) and latency_us <= _CONTENDING * best_us:
                self._trials[programs[at]], best_us = outcome, min(latency_us, best_us)
            yield at, outcome
        self.close()

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        return self._kind.closing_seconds(best_us, budget_s)

    def choose(self, finalists: Sequence[Nest], seconds: float) -> dict[int, Outcome]:
        """Time the finalists again. With no time left, the best trial of this run stands.

        The winner is always checked over many launches, and on the harder kinds of input.
        """
        self.close()
        tried = finalists[0] in self._trials
        deadline = time.monotonic() + seconds if tried else math.inf
        sources = [*map(self._source, finalists[:_FINALISTS])]
        found = dict(
            self._workers.measure(self._job, sources, _FINAL_SAMPLES, deadline, MANY_LAUNCHES)
        )
        if not found:
            checked = self._check(sources[0], self._job, MANY_LAUNCHES)
            found = {0: self._trials[finalists[0]] if checked.status is Status.OK else checked}
        timed = sorted((o.latency_us, at) for at, o in found.items() if o.latency_us)
        outcomes = {at: outcome for at, outcome in found.items() if not outcome.latency_us}
        for _, at in timed:
            failure = harder_failure(self._first, self._job, partial(self._check, sources[at]))
            outcomes[at] = failure or found[at]
            if failure is None:
                break
        return outcomes

    def _check(self, source: str, job: Path, launches: int = FEW_LAUNCHES) -> Outcome:
        ((_, outcome),) = self._workers.measure(job, [source], samples=0, launches=launches)
        return outcome

    def peer_us(self, operators: Sequence[str]) -> PeerTimes | None:
        times = self._workers.peer_us(self._job, operators, _FINAL_SAMPLES)
        return PeerTimes(*times) if times else None

    def close(self) -> None:
        """Cancel the trials that have not begun."""
        while self._under_way:
            self._under_way.popitem()[1].cancel()

    def _source(self, program: Nest) -> str:
        return self._kind.source(program, self._problem, self._target)
