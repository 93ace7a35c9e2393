"""The parts that only some backends have. `Backend` has an attribute for each, by default None."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from measure.cpu.builders import Builders
from measure.device import Device, DeviceGroup, PeerTimes
from measure.workers.pool import WorkerSpec
from nltsp.ir.nest import Nest
from nltsp.ir.sizes import Point
from nltsp.ir.target import Target
from nltsp.runtime.plan import Plan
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


class PackagedSource(NamedTuple):
    """A program's file in a package, by its `suffix`, and a plan with a call for each region.

    A file of Python has a function `start(kernel, blocks, *tensors, *sizes, **options)`.
    """

    suffix: str
    text: str
    plan: Plan


class Prices(Protocol):
    """Estimated times on a device, and the host's time to launch a kernel and an operator."""

    kernel_call_us: float
    operator_call_us: float

    def kernels_us(self, program: Nest, functions: Collection[str], point: Point) -> float:
        """The time of those of a program's kernels that have these names."""

    def operator_us(self, read_bytes: int, written_bytes: int) -> float:
        """The time of an operator that only streams its operands."""

    def product_us(self, flops: int, item_bytes: int) -> float:
        """The time of a product at the device's peak."""


class Packager(Protocol):
    """Puts a network's kernels into a package, which runs them through torch on the device.

    `channels_last` says how the vendor's convolutions want their filters. `stand_in_name` names
    what runs the kernels where there is no device.
    """

    channels_last: bool
    stand_in_name: str

    def source(self, program: Nest, workload: Workload, target: Target) -> PackagedSource: ...

    def prices(self, target: Target) -> Prices | None: ...

    def stand_in(self, sources: Sequence[PackagedSource]) -> WorkerSpec | str:
        """The worker that can run a package with these sources here, or why there is none."""

    def stand_in_seconds(self, program: Nest, workload: Workload, target: Target) -> float:
        """About how long that worker takes for a program, at the workload's sizes."""
