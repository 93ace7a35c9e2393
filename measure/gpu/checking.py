"""The part that all GPU workers share: run a source on fenced arrays, verify it, and time it.

A fenced array has a margin of known bytes on each side. Bundles carry this module, so it keeps to
numpy and Python 3.10.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from measure.checks.compare import POISON_BYTE
from measure.workers.job import Job, cases_of
from nltsp.codec import encode
from nltsp.ir.dtype import DType
from nltsp.outcome import Outcome, Source, Status, Verified
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.gpu.launches import plan_in
from nltsp.runtime.plan import Plan

# The margin on each side of an array holds NaNs, so a read out of bounds shows, as a write does.
MARGIN_BYTES, _MARK = 4096, 0xFF
INSIDE = slice(MARGIN_BYTES, -MARGIN_BYTES)
LAUNCHES_IN_A_SAMPLE = 3
# Timing may take this long for each launch that is to be checked, so a slow trial is cut short.
_TIMING_US = 5000
_CHECKING_S = 2.0
# The limits on earlier jobs whose inputs stay on the device.
_KEPT_JOBS, _KEPT_BYTES = 128, 1 << 30
_STRAYS = "it writes outside its arrays"

# What is done before and after each launch.
Around = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Loaded:
    """A job with its fenced inputs on the device. A worker may keep the `expected` values too."""

    job: Job
    inputs: dict[str, Any]
    expected: list[Any] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.job.inputs + self.job.outputs)


class GpuChecker(ABC):
    """The base of the workers that verify and time GPU source. Subclasses drive the device.

    The methods that the tuner calls take and return builtin types. A fault of the device raises,
    and the process is then of no use. The device's arrays hold bytes, and are sliced, assigned and
    compared as numpy's are.
    """

    source: Source

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, int], Loaded] = {}

    def empty(self, size_bytes: int) -> Any:
        """An array on the host. A worker with a device overrides this and the next two."""
        return np.empty(size_bytes, np.uint8)

    def upload(self, raw: Array) -> Any:
        return raw

    def download(self, array: Any) -> Array:
        return np.asarray(array)

    @abstractmethod
    def bind(self, source: str, arrays: dict[str, Any]) -> Callable[[], None]:
        """A function that launches the source's kernels on these arrays, inside their margins."""

    @abstractmethod
    def finish(self) -> None:
        """Return once the device has done all that it was given."""

    @abstractmethod
    def times_us(self, call: Callable[[], object], count: int, around: Around) -> list[float]:
        """The time of each of up to `count` calls, without what is done `around` them."""

    def verdict(self, loaded: Loaded, outputs: Sequence[Any]) -> float | str:
        """The error of these outputs, which have no margins, or the reason that they are wrong."""
        pairs = zip(map(self.download, outputs), loaded.job.outputs, strict=True)
        return loaded.job.judge([_elements(raw, t).reshape(t.shape) for raw, t in pairs])

    def measure(self, job: str, source: str, samples: int, launches: int = 1) -> Any:
        """Verify and time a source. Returns its outcome as JSON values, untimed if `samples` is 0.

        One launch is compared with the reference on each of the job's cases. On the last case, the
        other `launches` and every timed one must then give the same bytes, because no kernel's
        order of summation depends on chance.
        """
        plan = plan_in(source)
        for folder in cases_of(job):
            loaded, written = self.load(folder), _Written(self.empty, plan)
            call = self.bind(source, loaded.inputs | written.fenced)
            took_us = self._wall_us(call)
            verdict = written.complaint() or self.verdict(loaded, written.outputs)
            if isinstance(verdict, str):
                return self._wrong(verdict, loaded)
            error = verdict
        end = time.monotonic() + _CHECKING_S
        made = 2 if samples else 1  # the launch above, and at least one that is timed
        for _ in range(launches - made):
            with written.again():
                call()
            self.finish()
            if time.monotonic() > end:
                break
        times = self._samples(call, samples, launches * _TIMING_US, took_us, written.again)
        if reason := written.complaint():
            return self._wrong(reason, loaded)
        verified = Verified.DEVICE if self.source is Source.MEASURED else Verified.INTERPRETER
        return encode(Outcome(Status.OK, self.source, times, verified, error))

    def load(self, folder: str) -> Loaded:
        """The job in this folder, with its inputs on the device. Recent jobs are cached."""
        key = folder, Path(folder, "job.json").stat().st_mtime_ns
        if (loaded := self._loaded.pop(key, None)) is None:
            kept = self._loaded
            while len(kept) > _KEPT_JOBS or sum(e.size_bytes for e in kept.values()) > _KEPT_BYTES:
                del kept[next(iter(kept))]
            job = Job(Path(folder))
            fenced = {t.name: _fenced(t, job.values(at)) for at, t in enumerate(job.inputs)}
            loaded = Loaded(job, {name: self.upload(raw) for name, raw in fenced.items()})
        self._loaded[key] = loaded
        return loaded

    def _wall_us(self, call: Callable[[], None]) -> float:
        self.finish()
        start = time.perf_counter()
        call()
        self.finish()
        return 1e6 * (time.perf_counter() - start)

    def _samples(
        self, call: Callable[[], None], samples: int, limit_us: int, took_us: float, around: Around
    ) -> tuple[float, ...]:
        count = samples * LAUNCHES_IN_A_SAMPLE
        if count * took_us > limit_us:
            # The host may have been the slow one, so the device's own clock decides.
            times = self.times_us(call, 1, around)
            if (count := min(count, int(limit_us / max(times[0], 1)))) < 2:
                return medians(times)
        return medians(self.times_us(call, count, around)) if count else ()

    def _wrong(self, reason: str, loaded: Loaded) -> Any:
        """The outcome of a wrong kernel.

        The job is dropped from the cache, because the kernel may have overwritten its inputs. All
        jobs are dropped if the kernel wrote outside its arrays.
        """
        kept = {} if reason == _STRAYS else self._loaded
        self._loaded = {key: each for key, each in kept.items() if each is not loaded}
        return encode(Outcome(Status.WRONG, self.source, reason=reason))


def medians(times_us: Sequence[float]) -> tuple[float, ...]:
    """Group the launches' times into samples, and give the median of each."""
    starts = range(0, len(times_us), LAUNCHES_IN_A_SAMPLE)
    return tuple(float(f"{median(times_us[at : at + LAUNCHES_IN_A_SAMPLE]):.5g}") for at in starts)


class _Written:
    """The arrays that a candidate writes. They are poisoned and compared on the device."""

    def __init__(self, empty: Callable[[int], Any], plan: Plan) -> None:
        self._empty, self._tensors = empty, plan.outputs + plan.scratch
        self.fenced = {t.name: empty(t.size_bytes + 2 * MARGIN_BYTES) for t in self._tensors}
        for array in self.fenced.values():
            array[:MARGIN_BYTES] = array[-MARGIN_BYTES:] = _MARK
        self.outputs = [self.fenced[tensor.name][INSIDE] for tensor in plan.outputs]
        self._first: list[Any] = []
        self._launches = 1
        self._differing: Any = 0  # It stays on the device, so that no launch waits for the host.
        self._poison()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Wrap a further launch: poison the arrays before, and compare with the first after."""
        for output in self.outputs[len(self._first) :]:
            self._first.append(copy := self._empty(len(output)))
            copy[:] = output
        self._poison()
        yield
        pairs = zip(self.outputs, self._first, strict=True)
        self._differing += sum((output != first).any() for output, first in pairs) > 0
        self._launches += 1

    def complaint(self) -> str:
        """The reason that the launches so far were wrong, or ""."""
        ends = slice(MARGIN_BYTES), slice(-MARGIN_BYTES, None)
        if sum((array[end] != _MARK).any() for array in self.fenced.values() for end in ends):
            return _STRAYS
        if differing := int(self._differing):
            return f"{differing} of its {self._launches} launches gave another result"
        return ""

    def _poison(self) -> None:
        for tensor in self._tensors:
            self.fenced[tensor.name][INSIDE] = _MARK if tensor.dtype.is_float else POISON_BYTE


def _fenced(tensor: Tensor, values: Array) -> Array:
    raw = np.full(tensor.size_bytes + 2 * MARGIN_BYTES, _MARK, np.uint8)
    if tensor.dtype is DType.BFLOAT16:
        raw[INSIDE].view("u2")[...] = values.astype("f4").reshape(-1).view("u4") >> 16
    else:
        raw[INSIDE].view(tensor.dtype).reshape(tensor.shape)[...] = values
    return raw


def _elements(raw: Array, tensor: Tensor) -> Array:
    """A tensor's bytes as numbers. numpy has no bfloat16, which is the upper half of a float32."""
    if tensor.dtype is DType.BFLOAT16:
        return np.asarray(raw.view("u2").astype("u4") << 16).view("f4")
    # As bytes, a truth that is neither 0 nor 1 shows.
    return raw.view("u1" if tensor.dtype is DType.BOOL else tensor.dtype)
