"""One round's trials on all the boards at once, with a thread for each board."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress

from measure.rpc.board import AbandonedError
from measure.rpc.boards import MAX_LOSSES, Boards
from measure.rpc.run import BoardJob, BoardRunner
from nltsp.outcome import Outcome
from nltsp.runtime.cpu.linking import BuiltLibrary

_POLL_S = 0.05
_GOODBYE_S = 1.0


class BoardPool:
    """Runs trials on boards.

    A board is borrowed once it has work, and kept until the round ends.
    """

    def __init__(
        self, boards: Boards, job: BoardJob, best_us: float | None, deadline: float
    ) -> None:
        self._boards, self._job, self._best_us, self._deadline = boards, job, best_us, deadline
        # Each library has its position, and the number of boards that were lost while running it.
        self._waiting = queue.Queue[tuple[int, BuiltLibrary, int]]()
        self._finished = queue.Queue[tuple[int, BuiltLibrary, Outcome] | Exception]()
        self._threads: list[threading.Thread] = []
        self._unfinished, self._is_closed = 0, False

    def add(self, position: int, library: BuiltLibrary) -> None:
        self._waiting.put((position, library, 0))
        self._unfinished += 1
        if len(self._threads) < min(self._unfinished, self._boards.count):
            self._threads.append(threading.Thread(target=self._work, daemon=True))
            self._threads[-1].start()

    def finished(self, wait: bool) -> Iterator[tuple[int, BuiltLibrary, Outcome]]:
        """The trials that have finished by now. With `wait`, all that finish by the deadline."""
        while self._unfinished:
            try:
                result = self._finished.get(wait, _POLL_S)
            except queue.Empty:
                if wait and self._is_wanted():
                    continue
                return
            if isinstance(result, Exception):
                raise result
            self._unfinished -= 1
            yield result

    def close(self) -> None:
        """End the round. A thread that still waits for a silent board is left to end by itself."""
        self._is_closed, end = True, time.monotonic() + _GOODBYE_S
        for thread in self._threads:
            thread.join(max(end - time.monotonic(), 0))

    def _is_wanted(self) -> bool:
        return not self._is_closed and time.monotonic() < self._deadline

    def _work(self) -> None:
        try:
            while True:
                with closing(self._boards.borrow(self._is_wanted)) as board:
                    try:
                        self._serve(BoardRunner(board, self._job))
                    except OSError as error:
                        self._boards.leave_out(board.address, error)
        except AbandonedError:
            pass
        except Exception as error:
            self._finished.put(error)

    def _serve(self, runner: BoardRunner) -> None:
        while self._is_wanted():
            with suppress(queue.Empty):
                position, library, losses = self._waiting.get(timeout=_POLL_S)
                try:
                    outcome = runner.measure(library, self._best_us)
                except OSError as error:
                    if losses + 1 == MAX_LOSSES:
                        raise self._boards.breaking_off() from error
                    self._waiting.put((position, library, losses + 1))
                    raise
                self._best_us = min(filter(None, (self._best_us, outcome.latency_us)), default=None)
                self._finished.put((position, library, outcome))
        raise AbandonedError
