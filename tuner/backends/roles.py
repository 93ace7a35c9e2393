"""The parts that only some backends have. `Backend` has an attribute for each, by default None."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from measure.checks.verify import Problem
from measure.cpu.workers import Builders
from measure.device import Device, PeerTimes, RemoteBackend
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from tuner.workloads.workload import Workload

# The device of each problem by its number, and the builders of the whole network.
Harness = tuple[Callable[[int], Device[Any]], Builders]


class Formulas(Protocol):
    """Estimates a program's time with no device. Only estimates of one `version` are compared."""

    version: int

    def time_us(self, program: Program, target: Target) -> float: ...


class Peer(Protocol):
    """PyTorch on the kernel's own device. `libraries` names what it calls there."""

    libraries: str

    def times(self, device: Device[Any], workload: Workload) -> PeerTimes | None:
        """The times of PyTorch's operator, or None if this device or PyTorch cannot run it."""


class Installer(Protocol):
    """Installs the vendor's tools. Both functions raise `NltspError` with the remedy."""

    def announcement(self) -> str | None:
        """What `install` is about to do, or None if it has nothing to do."""

    def install(self) -> object: ...


class Linker(Protocol):
    """Joins a network's kernels into one library, which runs in this process."""

    def check_runs_here(self, target: Target) -> None:
        """Raise `InputError` if this machine is unlike the target that others measure for."""

    def harness(
        self,
        problems: Sequence[Problem],
        target: Target,
        site: RemoteBackend | None,
        seed: int,
        timeout_s: float | None,
        cold_bytes: int,
    ) -> AbstractContextManager[Harness]:
        """One set of workers for all of a network's problems, here or at the `site`."""
