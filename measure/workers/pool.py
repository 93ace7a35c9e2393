"""Warm worker processes, with limits on each call's time and memory.

Bundles carry this module, so it keeps to the standard library of Python 3.10.
"""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from nltsp.errors import TuningError, byte_size
from nltsp.outcome import Failure, Status
from nltsp.scratch import full_disk, is_full

_SERVE = Path(__file__).with_name("serve.py")
_POLL_S = 0.25
_START_TIMEOUT_S = 600.0
# Abandoning a call kills its worker, and starting another worker takes about this long.
_OVERRUN_S = 0.5
GROWTH_BYTES = 400 << 20
_MAX_KILLED_STARTS = 3
_GROWTH_ON_A_DEVICE = 8 << 30  # A device's libraries take gigabytes as they load.


@dataclass(frozen=True)
class WorkerSpec:
    """How to start a worker.

    `handler` is `module:Class` or `file.py:Class`, and is called with `arguments`. The modules in
    `blocked` cannot be imported. A call that raises has the status `raises`. A worker that owns a
    `device` gets its number as a last argument, and is replaced after any call that raises. A
    worker that has grown by `growth_bytes` since its first call is replaced between calls.
    """

    handler: str
    arguments: tuple[Any, ...] = ()
    raises: Status = Status.RUN_ERROR
    memory_bytes: int = 2 << 30
    python: tuple[str, ...] = (sys.executable, "-P")
    path: tuple[str, ...] = field(default_factory=lambda: tuple(map(os.path.abspath, sys.path)))
    blocked: tuple[str, ...] = ()
    device: bool = False
    program: Path = _SERVE
    environment: Mapping[str, str] = field(default_factory=dict)
    growth_bytes: int = GROWTH_BYTES


class Pool:
    """A pool of workers, numbered from `first`.

    The workers start immediately, in the background. A worker that crashes or times out is
    replaced.
    """

    def __init__(self, spec: WorkerSpec, size: int, folder: Path, first: int = 0) -> None:
        self._spec, self._folder, self._is_interrupted = spec, folder, False
        self._workers = [_Worker(spec, folder, first + number) for number in range(size)]

    def map(
        self,
        method: str,
        calls: Sequence[tuple[Any, ...]],
        timeout_s: float,
        deadline: float = math.inf,
    ) -> Iterator[tuple[int, Any]]:
        """Yield each call's position, and its result or `Failure`, as the calls finish.

        Starting a worker and waiting for one do not count toward `timeout_s`. No call starts after
        `deadline`, on the monotonic clock. A call that is not done soon after that is abandoned and
        yields nothing, except on a device, where another worker would take long to start.

        A call gets a second try if its worker is killed from outside, or exits, as LLVM does when
        the disk is full for a moment.
        """
        waiting, retried = deque(enumerate(calls)), set[int]()
        end = math.inf if self._spec.device else deadline + _OVERRUN_S
        try:
            while self._has_until(end):
                if time.monotonic() >= deadline:
                    waiting.clear()
                self._workers = [self._live(worker) for worker in self._workers]
                for worker in self._workers:
                    if waiting and worker.idle:
                        position, arguments = waiting.popleft()
                        worker.send(position, method, arguments, timeout_s)
                if not waiting and all(worker.call is None for worker in self._workers):
                    return
                busy = [worker for worker in self._workers if not worker.idle]
                wait([w.connection for w in busy], _POLL_S)
                for worker in busy:
                    if (finished := worker.poll()) is None:
                        continue
                    position, result = finished
                    has_exited = (worker.process.returncode or 0) > 0
                    if (worker.was_killed or has_exited) and position not in retried:
                        retried.add(position)
                        waiting.appendleft((position, calls[position]))
                        continue
                    if isinstance(result, Failure) and (
                        os.strerror(errno.ENOSPC) in result.reason or is_full(self._folder)
                    ):
                        raise full_disk(self._folder)
                    yield finished
        finally:
            for worker in self._workers:
                if worker.call is not None:
                    worker.stop()

    def call(
        self, method: str, *arguments: Any, timeout_s: float, deadline: float = math.inf
    ) -> Any:
        """One call's result or `Failure`. None if the deadline came first."""
        return dict(self.map(method, [arguments], timeout_s, deadline)).get(0)

    def wait_until_ready(self, deadline: float = math.inf) -> None:
        """Return once no worker is still starting, because a starting worker uses a core."""
        while self._has_until(deadline) and (
            starting := [w for w in self._workers if w.alive and not w.idle]
        ):
            wait([w.connection for w in starting], min(_POLL_S, deadline - time.monotonic()))
            for worker in starting:
                worker.poll()

    def interrupt(self) -> None:
        """Make the thread that is waiting for this pool give up, so that it can be closed."""
        self._is_interrupted = True

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _has_until(self, deadline: float) -> bool:
        return time.monotonic() < deadline and not self._is_interrupted

    def _live(self, worker: _Worker) -> _Worker:
        """The worker, or a new one if it has been stopped or was killed between calls."""
        if worker.idle and worker.process.poll() is not None:
            worker.stop()
        if worker.alive:
            return worker
        shutil.rmtree(worker.home, ignore_errors=True)
        return _Worker(self._spec, self._folder, worker.number, worker.killed_starts)


class _Worker:
    def __init__(self, spec: WorkerSpec, folder: Path, number: int, killed_starts: int = 0) -> None:
        self._spec, self.number, self.killed_starts = spec, number, killed_starts
        arguments = pickle.dumps((*spec.arguments, number) if spec.device else spec.arguments)
        self.home = home = Path(tempfile.mkdtemp(prefix="worker-", dir=folder))
        self._log = home / "output.txt"
        self.connection: Connection
        self.connection, theirs = Pipe()
        program = spec.program
        with theirs, self._log.open("wb") as log:
            # With its own session, the worker sees no Ctrl-C, and its children can be ended with
            # it.
            self.process = subprocess.Popen(
                [*spec.python, program, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=home,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **spec.environment},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.alive, self.idle, self.was_killed = True, False, False
        self.call: int | None = None
        self._settled_bytes: int | None = None
        self._request(
            (list(spec.path), list(spec.blocked), spec.handler, arguments), _START_TIMEOUT_S
        )

    def send(
        self, position: int, method: str, arguments: tuple[Any, ...], timeout_s: float
    ) -> None:
        self.call = position
        self._request((method, arguments), timeout_s)

    def poll(self) -> tuple[int, Any] | None:
        """The current call's position and result, if the call has ended."""
        result = self._receive() if self.connection.poll() else self._check_limits()
        if self.alive and not self.idle:
            return None
        position, self.call = self.call, None
        if position is not None:
            return position, result
        self.killed_starts = self.killed_starts + 1 if self.was_killed else 0
        if isinstance(result, Failure) and not 0 < self.killed_starts < _MAX_KILLED_STARTS:
            self.stop()
            raise TuningError(f"the worker {self._spec.handler} could not start: {result.reason}")
        return None

    def stop(self) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.connection.close()
        self.alive = self.idle = False

    def _request(self, message: object, timeout_s: float) -> None:
        self.idle, self._timeout_s, self._sent = False, timeout_s, time.monotonic()
        with contextlib.suppress(ConnectionError):  # A dead worker shows when it is next polled.
            self.connection.send(message)

    def _receive(self) -> Any:
        try:
            succeeded, result = self.connection.recv()
        except (EOFError, ConnectionError):
            return self._crash()
        self.idle = True
        if self.call is not None:
            resident = self._resident_bytes()
            self._settled_bytes = self._settled_bytes or resident
            growth = _GROWTH_ON_A_DEVICE if self._spec.device else self._spec.growth_bytes
            if resident > self._settled_bytes + growth:
                self.stop()
        if succeeded:
            return result
        if self._spec.device:
            self.stop()  # After a fault, a device fails every later call from this process.
        exhausted = "MemoryError" in result[:24] or "out of memory" in result[:80]
        status = Status.OUT_OF_MEMORY if exhausted else self._spec.raises
        return Failure(status, result.strip()[:1000])

    def _check_limits(self) -> Failure | None:
        if time.monotonic() - self._sent > self._timeout_s:
            self.stop()
            return Failure(
                Status.TIMEOUT, f"no result in {self._timeout_s:g} s; raise --timeout to allow more"
            )
        if (resident := self._resident_bytes()) > self._spec.memory_bytes:
            self.stop()
            limit = byte_size(self._spec.memory_bytes)
            return Failure(
                Status.OUT_OF_MEMORY,
                f"it took {byte_size(resident)} of memory; the limit is {limit}",
            )
        return None

    def _crash(self) -> Failure:
        self.stop()
        code = self.process.returncode
        self.was_killed = -code in (signal.SIGKILL, signal.SIGTERM)
        cause = (
            (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit status {code}"
        )
        said = self._log.read_bytes()[-400:].decode(errors="replace").strip()
        return Failure(Status.CRASH, f"the worker died ({cause})" + (f": {said}" if said else ""))

    def _resident_bytes(self) -> int:
        try:
            return (
                int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
            )
        except (OSError, IndexError):
            return 0
