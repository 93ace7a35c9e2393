"""Boards as a device: candidates are built here while others are timed there.

Every trial runs the standalone library, so the best so far can be exported with no board at hand.
"""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from measure.cpu.builders import Builders
from measure.cpu.device import CpuDevice
from measure.device import DeviceLostError
from measure.rpc.board import AbandonedError
from measure.rpc.boards import MAX_LOSSES, Boards
from measure.rpc.pool import BoardPool
from measure.rpc.run import BoardJob, BoardRunner
from nltsp.ir.program import Program
from nltsp.outcome import Failure, Outcome, Source
from nltsp.runtime.cpu.linking import BuiltLibrary

logger = logging.getLogger(__name__)

_REBUILT = 6
_CONTENDING = 1.5
# If the trials can stand in for the race, it waits for a board this many times its own length.
_PATIENCE = 10


class BoardDevice:
    source = Source.MEASURED
    may_abandon = True
    closing_seconds = staticmethod(CpuDevice.closing_seconds)

    def __init__(self, boards: Boards, builders: Builders, job: BoardJob) -> None:
        self._boards, self._builders, self._job = boards, builders, job
        self._built: dict[Program, BuiltLibrary] = {}
        self._trials: dict[Program, Outcome] = {}
        self._lost: DeviceLostError | None = None
        self.batch_size = max(12, 3 * builders.count, 3 * boards.count)

    def measure(
        self, programs: Sequence[Program], best_us: float | None, deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield each program's outcome. The deadline does not apply before there is a best time."""
        deadline = deadline if best_us else math.inf
        self._boards.recount()
        try:
            with closing(BoardPool(self._boards, self._job, best_us, deadline)) as pool:
                for at, built in self._build(programs, deadline):
                    if isinstance(built, Outcome):
                        yield at, built
                    else:
                        pool.add(at, built)
                    yield from self._noted(programs, pool.finished(wait=False))
                yield from self._noted(programs, pool.finished(wait=True))
        except DeviceLostError as error:
            self._lost = error
            raise

    def choose(self, finalists: Sequence[Program], seconds: float) -> dict[int, Outcome]:
        """Race the finalists on one board.

        If none comes free, the best trial of this run stands.
        """
        tried = [at for at, program in enumerate(finalists) if program in self._trials]
        standing = {at: self._trials[finalists[at]] for at in tried[:1]}
        if 0 in standing and 2 * (standing[0].latency_us or 0) > seconds * 1e6:
            finalists = finalists[:1]
        try:
            if self._lost:
                raise self._lost
            return self._race(finalists, seconds, _PATIENCE * seconds if tried else math.inf)
        except AbandonedError:
            logger.warning("No board came free for the finalists' race, so their trials stand.")
        except DeviceLostError as error:
            if not tried:
                raise
            if not self._lost:
                logger.warning("The finalists' trials stand, with no race: %s", error)
        return standing

    def check(self, library: BuiltLibrary) -> Outcome:
        """The outcome of a library that was linked from several programs."""
        return self._on_one_board([library], 0, math.inf)[0]

    def library(self, program: Program) -> BuiltLibrary:
        return self._built[program]

    def close(self) -> None:
        self._builders.close()

    def _build(
        self, programs: Sequence[Program], deadline: float
    ) -> Iterator[tuple[int, BuiltLibrary | Outcome]]:
        for at, built in self._builders.build(programs, True, deadline):
            if isinstance(built, Failure):
                yield at, Outcome(built.status, self.source, reason=built.reason)
            else:
                yield at, built.take()

    def _noted(
        self, programs: Sequence[Program], finished: Iterable[tuple[int, BuiltLibrary, Outcome]]
    ) -> Iterator[tuple[int, Outcome]]:
        """Pass the outcomes on, and keep the libraries that may still win."""
        for at, library, outcome in finished:
            if outcome.latency_us:
                self._built[programs[at]], self._trials[programs[at]] = library, outcome
                times = {each: trial.latency_us or 0 for each, trial in self._trials.items()}
                limit_us = _CONTENDING * min(times.values())
                for program in [each for each in times if times[each] > limit_us]:
                    del self._built[program], self._trials[program]
            yield at, outcome

    def _race(
        self, finalists: Sequence[Program], seconds: float, patience_s: float
    ) -> dict[int, Outcome]:
        found: dict[int, Outcome] = {}
        new = [at for at, each in enumerate(finalists[:_REBUILT]) if each not in self._built]
        for job, built in self._build([finalists[at] for at in new], math.inf):
            if isinstance(built, Outcome):
                found[new[job]] = built
            else:
                self._built[finalists[new[job]]] = built
        entrants = [at for at, program in enumerate(finalists) if program in self._built]
        libraries = [self._built[finalists[at]] for at in entrants]
        for place, outcome in self._on_one_board(libraries, seconds, patience_s).items():
            found[entrants[place]] = outcome
        return found

    def _on_one_board(
        self, libraries: list[BuiltLibrary], seconds: float, patience_s: float
    ) -> dict[int, Outcome]:
        def is_wanted() -> bool:
            return time.monotonic() < end

        for _ in range(MAX_LOSSES):
            end = time.monotonic() + patience_s
            with closing(self._boards.borrow(is_wanted)) as board:
                end = math.inf
                try:
                    return BoardRunner(board, self._job).final(libraries, seconds)
                except OSError as error:
                    self._boards.leave_out(board.address, error)
        raise self._boards.breaking_off()
