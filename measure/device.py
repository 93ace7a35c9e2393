"""The harness's interface: what the search asks of any device, and where devices are."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from measure.checks.verify import Problem
from nltsp.errors import TuningError
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Source
from nltsp.runtime.cpu.linking import BuiltLibrary

# The kinds of program that a device can build.
_Program = TypeVar("_Program", contravariant=True)


class DeviceLostError(TuningError):
    """No device is left to measure on, through no candidate's fault. `choose` may still work."""


@dataclass(frozen=True)
class DeviceSettings:
    """What the devices of one run are opened with. They keep their files in `folder`.

    `timeout_s` limits one build or one trial's runs, and by default grows with the workload.
    Between two calls of a kernel, `cold_bytes` of a network's other weights pass the caches.
    Workers that `may_be_idle` for the whole run need not start until they are asked for something.
    """

    folder: Path
    seed: int = 0
    timeout_s: float | None = None
    cold_bytes: int = 0
    may_be_idle: bool = False


class Device(Protocol[_Program]):
    """Deadlines are on the monotonic clock. Work that one cuts short gives no outcome."""

    source: Source
    may_abandon: bool  # whether it is cheap to walk away from a round

    @property
    def batch_size(self) -> int:
        """How many programs a round should bring."""

    def measure(
        self, programs: Sequence[_Program], best_us: float | None, deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield each program's position and outcome as it becomes known."""

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        """How long `choose` should get, in a run of `budget_s` seconds."""

    def choose(self, finalists: Sequence[_Program], seconds: float) -> dict[int, Outcome]:
        """Pick the winner of the best programs, given best first, in about `seconds`.

        Returns, by position, the outcomes of those that failed on this closer look and of the
        winner, which is verified as far as this device can.
        """

    def close(self) -> None: ...


@runtime_checkable
class Links(Protocol):
    """A CPU's device."""

    def library(self, program: Program) -> BuiltLibrary:
        """The library of a program that `choose` has passed."""


@dataclass(frozen=True)
class PeerTimes:
    """The times of torch's own operator on a GPU.

    `exact_us` is with TF32 off, as our kernels are. For float32, `usual_us` is with torch's
    default settings.
    """

    exact_us: float
    usual_us: float | None = None


@runtime_checkable
class HasPeer(Protocol):
    def peer_us(self, operators: Sequence[str]) -> PeerTimes | None:
        """The least times of torch's own operators on a GPU, given as source, if any ran."""


@runtime_checkable
class WorksAhead(Protocol):
    """A device that goes on by itself, once `measure` is called and until it is called again.

    What the next call names again is not begun anew. A `backlog` of programs keeps it busy for
    as long as the search takes to think of more.
    """

    @property
    def backlog(self) -> int: ...


@runtime_checkable
class BuildsAhead(Protocol):
    def build_ahead(self, program: Program) -> None:
        """Begin to build a program that will be measured, while the caller does other work."""


class DeviceGroup(Protocol):
    """The devices for the problems of one run, which share their workers."""

    def device(self, number: int) -> Device[Any]:
        """The device of the problem at this position. It is asked for at most once."""

    def close(self) -> None:
        """End the work of all the devices."""


class DevicesOnDemand:
    """A `DeviceGroup` that makes each device when it is asked for, and closes each at the end.

    The functions in `shared` close what the devices have in common.
    """

    def __init__(self, make: Callable[[int], Device[Any]], *shared: Callable[[], None]) -> None:
        self._make, self._closers = make, [*shared]

    def device(self, number: int) -> Device[Any]:
        device = self._make(number)
        self._closers.append(device.close)
        return device

    def close(self) -> None:
        while self._closers:
            self._closers.pop()()


class RemoteBackend(Protocol):
    """Devices on other machines, all of one `target`. `about` says how many, and where.

    If it `cross_compiles`, this machine builds for its devices whatever hardware they are.
    """

    target: Target
    about: str
    cross_compiles: bool

    def open(self, problems: Sequence[Problem], settings: DeviceSettings) -> DeviceGroup:
        """The devices for a run's problems. The caller closes them."""
