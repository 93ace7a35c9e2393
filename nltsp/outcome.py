"""The outcome of a program on a device. Bundles carry this module, so it keeps to Python 3.10."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from statistics import median

# From a picosecond to thirty years.
_LEAST_US, _MOST_US = 1e-6, 1e15


class _Word(str, Enum):  # noqa: UP042
    def __str__(self) -> str:
        return str(self.value)


class Status(_Word):
    OK = "ok"
    ILLEGAL = "illegal"  # the device's compiler found that it does not fit
    BUILD_ERROR = "build_error"
    RUN_ERROR = "run_error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    WRONG = "wrong_result"


class Source(_Word):
    MEASURED = "measured"  # on the device
    ESTIMATED = "estimated"  # by formulas that are fitted to measurements
    PREDICTED = "predicted"  # ranked by our model only, so there is no time
    INTERPRETED = "interpreted"  # a device's worker ran it in an interpreter, and timed that


class Verified(_Word):
    DEVICE = "device"
    INTERPRETER = "interpreter"
    COMPILED = "compiled"
    NO = "no"


@dataclass(frozen=True)
class Failure:
    """What a build or a call returns in place of its result when it fails."""

    status: Status
    reason: str


@dataclass(frozen=True)
class Outcome:
    """The outcome of a program's trial. A failure has a `reason`, and no times.

    On an NPU, `times_us` are the device's times, and `wall_us` is that of a whole call from Python.
    """

    status: Status
    source: Source
    times_us: tuple[float, ...] = ()
    verified: Verified = Verified.NO
    max_error: float | None = None
    reason: str = ""
    wall_us: float | None = None

    @property
    def latency_us(self) -> float | None:
        """The median time, or None for a failure or for times that cannot be true."""
        times = self.times_us
        if self.status is Status.OK and times and _LEAST_US <= min(times) <= max(times) < _MOST_US:
            return median(times)
        return None
