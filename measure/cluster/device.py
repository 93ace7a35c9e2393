"""All of a cluster's devices, presented to the search as one device."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from measure.cluster.dispatcher import Dispatcher, WorkItem
from measure.device import PeerTimes
from measure.kinds import device_kind
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Outcome, Source
from nltsp.runtime.cpu.linking import BuiltLibrary

_MIN_BATCH, _MAX_BATCH = 12, 512
_KEPT_BINARIES = 64


class ClusterDevice:
    """The device for the problem of this `number`. Its finalists are compared on a single slot."""

    may_abandon = False

    def __init__(
        self,
        dispatcher: Dispatcher,
        number: int,
        target: Target,
        source: Source,
        close: Callable[[], None],
    ) -> None:
        self._dispatcher, self._number, self._target = dispatcher, number, target
        self.source, self.close = source, close
        self._under_way: dict[Program, WorkItem] = {}
        self._fastest: dict[Program, WorkItem] = {}

    @property
    def batch_size(self) -> int:
        return min(max(_MIN_BATCH, 2 * self._dispatcher.width), _MAX_BATCH)

    @property
    def backlog(self) -> int:
        return self._dispatcher.width + self.batch_size

    def measure(
        self, programs: Sequence[Program], best_us: float | None, deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        before, self._under_way, positions = self._under_way, {}, dict[WorkItem, int]()
        for at, program in enumerate(programs):
            work = before.pop(program, None) or WorkItem(self._number, program)
            self._under_way[program], positions[work] = work, at
        self._dispatcher.withdraw(before.values())
        if best_us:
            self._dispatcher.best_us[self._number] = best_us
        self._dispatcher.submit([work for work in positions if not work.is_submitted])
        return self._outcomes(positions, deadline)

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        return device_kind(self._target.kind).closing_seconds(best_us, budget_s)

    def choose(self, finalists: Sequence[Program], seconds: float) -> dict[int, Outcome]:
        return dict(self._call_method("choose", finalists, self._binaries(finalists), seconds))

    def peer_us(self, operators: Sequence[str]) -> PeerTimes | None:
        found: PeerTimes | None = self._call_method("peer_us", operators)
        return found

    def _outcomes(
        self, waiting: dict[WorkItem, int], deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        while waiting and (done := self._dispatcher.wait(waiting, self._patience(deadline))):
            for work in done:
                assert work.program is not None
                self._under_way.pop(work.program, None)
                if isinstance(outcome := work.result, Failure):
                    outcome = Outcome(outcome.status, self.source, reason=outcome.reason)
                elif outcome.latency_us:
                    self._keep(work.program, work)
                yield waiting.pop(work), outcome
        self._dispatcher.withdraw(waiting)
        self._under_way = {}

    def _patience(self, deadline: float) -> float:
        """The deadline to wait until.

        There is none before the first time has come, because the wait in Ray's queue can outlast
        the budget. A deadline of 0, which only polls, is kept.
        """
        return deadline if deadline == 0 or self._number in self._dispatcher.best_us else math.inf

    def _keep(self, program: Program, work: WorkItem) -> None:
        self._fastest[program] = work
        if len(self._fastest) > 2 * _KEPT_BINARIES:
            ranked = sorted(self._fastest.items(), key=lambda item: item[1].result.latency_us)
            self._fastest = dict(ranked[:_KEPT_BINARIES])

    def _binaries(self, programs: Sequence[Program]) -> list[Any]:
        return [work and work.binary for work in map(self._fastest.get, programs)]

    def _call_method(self, method: str, *arguments: Any) -> Any:
        self.measure([], None, 0)
        self._dispatcher.submit(
            [work := WorkItem(self._number, method=method, arguments=arguments)]
        )
        self._dispatcher.wait([work], math.inf)
        return work.result


class CpuClusterDevice(ClusterDevice):
    _winner: BuiltLibrary

    def choose(self, finalists: Sequence[Program], seconds: float) -> dict[int, Outcome]:
        # A slow kernel leaves time to compare only a few finalists.
        runs = 1e6 * seconds / self._dispatcher.best_us.get(self._number, 1)
        finalists = finalists[: max(int(min(runs, 1e3)) - 2, 1)]
        outcomes, self._winner = self._call_method(
            "race", finalists, self._binaries(finalists), seconds
        )
        return dict(outcomes)

    def library(self, program: Program) -> BuiltLibrary:
        return self._winner

    def survey(self, programs: Sequence[Program], rounds: int, seed: int) -> list[Outcome]:
        return list(self._call_method("survey", programs, rounds, seed))
