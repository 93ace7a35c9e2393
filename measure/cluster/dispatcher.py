"""Queues of work, and a thread for each slot that serves them. Nothing here depends on Ray."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from measure.cluster.core_lock import CoreClaim, CoreLock
from measure.cluster.hardware import own_cores
from nltsp.errors import TuningError
from nltsp.ir.program import Program
from nltsp.outcome import Failure, Status

logger = logging.getLogger(__name__)

# How long a slot is held before others get their turn, and how long it waits for more work. Ray
# ends idle lease processes that outnumber its CPUs, so devices are released less often.
_NODE_S, _DEVICE_S = (3.0, 0.3), (10.0, 10.0)
# Short trials are sent in one call, up to this much work.
_CALL_S, _MAX_TOGETHER = 0.25, 16
# Work that was running on this many nodes when they failed is taken to be the cause.
_MAX_LOSSES = 3
_TELL_S, PATIENCE_S = 15.0, 120.0
# A builder that has waited this long for its lease is no longer relied on.
_BLOCKED_S = 10.0
_BUILD, _MEASURE, _METHOD = "build", "measure", "method"

Call = Callable[..., Any]


class SlotLostError(Exception):
    """A slot's node or agent has gone. A slot that cannot work raises `TuningError` instead."""


class DeviceSlot(Protocol):
    """A part of a node that is leased as a unit, and runs on `cores`.

    It builds up to `builds` programs at once, or `times` programs, or does both.
    """

    name: str
    builds: int
    times: bool
    cores: frozenset[str]

    @property
    def node(self) -> object:
        """The slot's node. Slots of one node fail together."""

    def hold(self) -> AbstractContextManager[Call]:
        """Wait for the slot's lease. Yields a function that calls its `NodeWorker`'s methods."""


@dataclass(eq=False)
class WorkItem:
    """A trial of a `program`, or else one call of a `method`, for the problem of this `number`."""

    number: int
    program: Program | None = None
    method: str = ""
    arguments: tuple[Any, ...] = ()
    binary: Any = None
    result: Any = None
    is_submitted: bool = False
    is_done: bool = False
    is_wanted: bool = True
    failed_on: set[object] = field(default_factory=set)


class Dispatcher:
    """Hands work to slots, and collects the results.

    The caller's own thread counts as a load on this machine's cores, except while it is in `wait`.
    """

    def __init__(self) -> None:
        self.best_us: dict[int, float] = {}
        self._slots: list[DeviceSlot] = []
        self._asked_at: dict[DeviceSlot, float] = {}
        # The names of slots that could not work, and the slots that have started.
        self._faulty, self._started = set[str](), set[DeviceSlot]()
        self._unbuilt, self._built, self._method_calls = (
            deque[WorkItem](),
            deque[WorkItem](),
            deque[WorkItem](),
        )
        lock = threading.RLock()
        self._queued, self._finished = threading.Condition(lock), threading.Condition(lock)
        self._cores, self._own = CoreLock(), CoreClaim(own_cores())
        self._cores.enter(self._own)
        self._trial_s, self._held = math.inf, 0
        self._served_at = self._had_device_at = time.monotonic()
        self._fault, self._ended, self._has_worked, self._has_told = "", "", False, False

    @property
    def width(self) -> int:
        """How many programs the slots can work on at once."""
        with self._queued:
            timing = sum(slot.times for slot in self._slots)
            return timing + min(sum(slot.builds for slot in self._slots), 8 * timing)

    def add(self, slot: DeviceSlot, on_loss: Callable[[str], None]) -> None:
        with self._queued:
            self._slots.append(slot)
        threading.Thread(target=self._serve, args=(slot, on_loss), daemon=True).start()

    def submit(self, works: Iterable[WorkItem]) -> None:
        with self._queued:
            self._served_at = time.monotonic() if self._is_idle() else self._served_at
            for work in works:
                work.is_submitted = True
                self._queue_of(work).append(work)
            self._queued.notify_all()

    def withdraw(self, works: Iterable[WorkItem]) -> None:
        with self._queued:
            for work in works:
                work.is_wanted = False
            for queue in (self._unbuilt, self._built):
                wanted = [work for work in queue if work.is_wanted]
                queue.clear()
                queue.extend(wanted)

    def wait(self, works: Iterable[WorkItem], deadline: float) -> list[WorkItem]:
        """The items that are done, as soon as there is one. Empty if the deadline comes first."""
        if done := [work for work in works if work.is_done]:
            return done
        self._cores.leave(self._own)
        with self._finished:
            while not (done := [work for work in works if work.is_done]):
                if (left := deadline - time.monotonic()) <= 0:
                    break
                self._check()
                if self._blocked():
                    self._queued.notify_all()
                self._finished.wait(min(left, 1))
        self._cores.enter(self._own, deadline)
        return done

    def end(self, reason: str = "the run is over") -> None:
        """Stop the slots' threads. `wait` then raises an error with this reason."""
        with self._queued:
            self._ended = self._ended or reason
            self._queued.notify_all()
        self._cores.leave(self._own)

    def _check(self) -> None:
        now, timers = time.monotonic(), [slot for slot in self._slots if slot.times]
        # A faulty node is retried again and again, so it counts only once it has started.
        if any(each in self._started or each.name not in self._faulty for each in timers):
            self._had_device_at = now
        self._served_at = now if self._held else self._served_at
        is_broken = self._fault and not (timers or self._has_worked)
        if self._ended or is_broken or now > self._had_device_at + PATIENCE_S:
            why = self._ended or self._fault or f"none has come back in {PATIENCE_S:g} s"
            raise TuningError(
                f"the cluster has no device to measure on: {why.rstrip('.')}. "
                "Finished trials are kept, and the same command resumes."
            )
        if now > self._served_at + _TELL_S and not self._has_told:
            self._has_told = True
            logger.warning("Waiting for the cluster to free a node. See `ray status`.")

    def _serve(self, slot: DeviceSlot, on_loss: Callable[[str], None]) -> None:
        slice_s, linger_s = _NODE_S if slot.builds else _DEVICE_S
        try:
            is_busy = True
            while (is_busy and not self._ended) or self._await_work(slot, None):
                with self._queued:
                    self._asked_at[slot] = time.monotonic()
                with slot.hold() as call:
                    with self._queued:
                        del self._asked_at[slot]
                    if slot not in self._started:
                        with self._cores.taken(CoreClaim(slot.cores)):
                            call("start")
                        self._started.add(slot)
                    end = time.monotonic() + slice_s
                    while (is_busy := self._await_work(slot, linger_s)) and time.monotonic() < end:
                        self._work(slot, call)
        except Exception as error:  # However one node fails, the others go on.
            with self._queued:
                self._slots.remove(slot)
                self._started.discard(slot)
                self._asked_at.pop(slot, None)
                if not isinstance(error, SlotLostError):
                    self._faulty.add(slot.name)
                    self._fault = f"{slot.name}: {error}"
                self._queued.notify_all()
            if not self._ended:
                on_loss(str(error))

    def _await_work(self, slot: DeviceSlot, seconds: float | None) -> bool:
        with self._queued:
            self._queued.wait_for(lambda: self._ended or self._next(slot)[1], seconds)
            return bool(self._next(slot)[1]) and not self._ended

    def _next(self, slot: DeviceSlot) -> tuple[str, deque[WorkItem]]:
        if slot.times and (self._method_calls or self._built):
            return (_METHOD, self._method_calls) if self._method_calls else (_MEASURE, self._built)
        if slot.builds:
            return _BUILD, self._unbuilt
        # A device builds its own kernels if no builder is available.
        blocked = self._blocked()
        is_helped = any(each.builds and each not in blocked for each in self._slots)
        return _MEASURE, deque() if is_helped else self._unbuilt

    def _blocked(self) -> set[DeviceSlot]:
        long_ago = time.monotonic() - _BLOCKED_S
        return {each for each, at in self._asked_at.items() if each.builds and at < long_ago}

    def _take(self, slot: DeviceSlot) -> tuple[str, list[WorkItem]]:
        """Take a slot's fair share of one problem's work.

        An item from a lost slot is taken alone.
        """
        job, queue = self._next(slot)
        peers = sum(bool(s.builds) if job == _BUILD else s.times for s in self._slots)
        most = {_BUILD: 2 * slot.builds, _MEASURE: _CALL_S / self._trial_s, _METHOD: 1}[job]
        most = min(most, _MAX_TOGETHER, math.ceil(len(queue) / peers))
        works = [queue.popleft()] if queue else []
        while queue and len(works) + 1 <= most and queue[0].number == works[0].number:
            if works[0].failed_on or queue[0].failed_on:
                break
            works.append(queue.popleft())
        return job, works

    def _work(self, slot: DeviceSlot, call: Call) -> None:
        with self._queued:
            job, works = self._take(slot)
            self._held += 1
        try:
            if works:
                with self._cores.taken(CoreClaim(slot.cores, job != _BUILD and slot.times)):
                    results = self._results(call, job, works)
                self._finish(job, works, results)
        except Exception as error:
            self._give_back(works, slot, error)
            raise
        finally:
            with self._queued:
                self._held -= 1

    def _results(self, call: Call, job: str, works: list[WorkItem]) -> list[Any]:
        first, programs, start = works[0], [work.program for work in works], time.monotonic()
        if job == _METHOD:
            return [call(first.method, first.number, *first.arguments)]
        if job == _BUILD:
            return list(call(job, first.number, programs))
        binaries, best_us = [work.binary for work in works], self.best_us.get(first.number)
        results = list(call(job, first.number, programs, binaries, best_us))
        self._trial_s = (time.monotonic() - start) / len(works)
        return results

    def _finish(self, job: str, works: list[WorkItem], results: list[Any]) -> None:
        with self._queued:
            for work, result in zip(works, results, strict=True):
                if job == _BUILD and not isinstance(result, Failure):
                    work.binary = result
                    if work.is_wanted:
                        self._built.append(work)
                        self._queued.notify_all()
                    continue
                if job == _MEASURE and (latency_us := result.latency_us):
                    self._has_worked = True
                    best_us = self.best_us.get(work.number, math.inf)
                    self.best_us[work.number] = min(latency_us, best_us)
                work.result, work.is_done = result, True
            self._finished.notify_all()

    def _give_back(self, works: list[WorkItem], slot: DeviceSlot, error: Exception) -> None:
        with self._queued:
            for work in reversed(works):
                work.failed_on.add(slot.node)
                reason = (
                    f"{len(work.failed_on)} nodes failed on the same work, the last with: {error}"
                )
                if len(work.failed_on) < _MAX_LOSSES:
                    if work.is_wanted:
                        self._queue_of(work).appendleft(work)
                elif work.method:
                    self._ended = self._ended or reason
                else:
                    work.result, work.is_done = Failure(Status.RUN_ERROR, reason), True
            self._finished.notify_all()

    def _queue_of(self, work: WorkItem) -> deque[WorkItem]:
        return self._method_calls if work.method else self._built if work.binary else self._unbuilt

    def _is_idle(self) -> bool:
        return not (self._unbuilt or self._built or self._method_calls or self._held)
