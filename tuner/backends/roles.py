"""The parts that only some backends have. `Backend` has an attribute for each, by default None."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from measure.cpu.workers import Builders
from measure.device import Device, DeviceGroup, PeerTimes
from nltsp.ir.target import Target
from nltsp.schedule.sketch import Candidate
from tuner.workloads.workload import Workload


class Formulas(Protocol):
    """Estimates a program's time with no device. Only estimates of one `version` are compared."""

    version: int

    def time_us(self, candidate: Candidate, target: Target) -> float: ...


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

    def builders(
        self, devices: DeviceGroup, target: Target, timeout_s: float | None
    ) -> AbstractContextManager[Builders]:
        """The workers that compile the network here, wherever its `devices` measure."""
