"""Compile on every core while the devices run what has been compiled.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from queue import PriorityQueue
from threading import Thread
from typing import Any

from measure.workers.pool import Pool
from nltsp.errors import TuningError
from nltsp.outcome import Failure

_CLOSING, _AWAITED, _AHEAD = range(3)


@dataclass(frozen=True)
class DeviceCall:
    """A call to a method of a device's worker.

    `build` runs first, on this machine's cores. If it returns a `Failure`, that is the result.
    """

    method: str
    arguments: tuple[Any, ...]
    timeout_s: float
    build: Callable[[], object] | None = None


@dataclass(frozen=True, order=True)
class _Item:
    """An entry in a queue. An entry with no call ends the thread that takes it."""

    priority: int
    number: int
    call: DeviceCall | None = field(default=None, compare=False)
    future: Future[Any] = field(default_factory=Future, compare=False)


class DeviceQueue:
    """Queues calls to be built, and then to be run on devices. Any thread may submit.

    Each pool has one worker, so a device runs one call at a time.
    """

    def __init__(self, pools: Sequence[Pool], builders: int) -> None:
        self._pools, self._builders, self._numbers = pools, builders, count()
        self._to_build, self._to_run = PriorityQueue[_Item](), PriorityQueue[_Item]()
        self._threads = [Thread(target=self._build, daemon=True) for _ in range(builders)]
        self._threads += [Thread(target=self._run, args=[pool], daemon=True) for pool in pools]
        for thread in self._threads:
            thread.start()

    def submit(self, call: DeviceCall, ahead: bool = False) -> Future[Any]:
        """Queue a call, which can be cancelled until a device begins it.

        A call that is submitted `ahead` of need has a lower priority than the others.
        """
        item = _Item(_AHEAD if ahead else _AWAITED, next(self._numbers), call)
        (self._to_build if call.build else self._to_run).put(item)
        return item.future

    def close(self) -> None:
        for _ in range(self._builders):
            self._to_build.put(_Item(_CLOSING, 0))
        for pool in self._pools:
            self._to_run.put(_Item(_CLOSING, 0))
            pool.interrupt()
        for thread in self._threads:
            thread.join()
        for pool in self._pools:
            pool.close()

    def _build(self) -> None:
        while (item := self._to_build.get()).call:
            if item.future.cancelled():
                continue
            assert item.call.build
            try:
                built = item.call.build()
            except Exception as error:  # It is raised where the result is asked for.
                if item.future.set_running_or_notify_cancel():
                    item.future.set_exception(error)
                continue
            if not isinstance(built, Failure):
                self._to_run.put(item)
            elif item.future.set_running_or_notify_cancel():
                item.future.set_result(built)

    def _run(self, pool: Pool) -> None:
        with suppress(TuningError):  # The first call retries the start, and reports a failure.
            pool.wait_until_ready()
        while call := (item := self._to_run.get()).call:
            if item.future.set_running_or_notify_cancel():
                try:
                    result = pool.call(call.method, *call.arguments, timeout_s=call.timeout_s)
                except Exception as error:  # It is raised where the result is asked for.
                    item.future.set_exception(error)
                else:
                    item.future.set_result(result)


def finished(positions: Mapping[Future[Any], int], deadline: float) -> Iterator[tuple[int, Any]]:
    """Yield each call's position and result, as the calls finish.

    At the deadline, on the monotonic clock, calls that have not begun are cancelled. Those that
    have begun are waited for, unless the deadline is 0.
    """
    waiting = set(positions)
    while waiting:
        if (left_s := deadline - time.monotonic()) <= 0:
            waiting = {f for f in waiting if not f.cancel() and (deadline or f.done())}
        done, waiting = wait(waiting, left_s if 0 < left_s < math.inf else None, FIRST_COMPLETED)
        for future in sorted(done, key=positions.__getitem__):
            yield positions[future], future.result()
