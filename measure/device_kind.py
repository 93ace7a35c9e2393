"""What each kind of device provides to the tuner, the cluster and the doctor."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from measure.checks.verify import Problem
from measure.device import DeviceGroup, DeviceSettings, DevicesOnDemand
from measure.node_worker import NodeWorker, RunSpec
from measure.predicted import PredictedDevice
from measure.workers.carried import carry_code
from measure.workers.discovery import Devices
from measure.workers.remote import MAX_COMPILERS, Workers
from measure.workers.remote_device import RemoteDevice
from measure.workers.routes import ROUTES
from nltsp.errors import NltspError
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.scratch import scratch_folder

logger = logging.getLogger(__name__)


class DeviceKind(ABC):
    """A kind of device, such as a CPU or a CUDA GPU.

    `noun` is what messages and Ray call such a device. A node runs up to `max_builders` compilers.
    """

    noun: str
    max_builders: int

    @abstractmethod
    def chip_named(self, typed: str) -> str:
        """The name of the chip that a user has typed, whether or not this machine has one."""

    @abstractmethod
    def survey(
        self, chip: str | None, threads: int | None, python: str | None, count: int
    ) -> tuple[Target, Devices | None]:
        """The target and devices of a node that has `count` of these.

        Raises `InputError` if unusable.
        """

    @abstractmethod
    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        """How long a device needs to choose the winner, in a run of `budget_s` seconds."""

    def can_build(self, target: Target) -> bool:
        """Whether this machine's CPUs can build kernels for a device elsewhere."""
        return False

    def node_worker(self, spec: RunSpec, folder: Path, times: bool) -> NodeWorker:
        """The worker for a node's CPUs, if it `can_build`.

        With `times`, the node has the target.
        """
        raise NotImplementedError

    def described(self, target: Target) -> str:
        """The description that tells one group of a cluster's devices from the others."""
        return f"{target}, {target.device}"

    def is_here(self, target: Target) -> bool:
        """Whether this process itself runs kernels at that target's speed."""
        return False


class Accelerator(DeviceKind):
    """A device that runs source code, through workers under the user's own Python.

    Its vendor's tools are called `tools_name`, and looking for them may raise `tools_error`.
    Choosing a winner takes `closing_s`, with the trials that are under way at the deadline.
    """

    max_builders = MAX_COMPILERS
    tools_name: str
    tools_error: type[NltspError]
    closing_s: float

    def __init__(self, kind: str) -> None:
        self.kind, self.route, self.noun = kind, ROUTES[kind], ROUTES[kind].noun

    @abstractmethod
    def named_target(self, chip: str | None) -> Target:
        """The target of the chip that a user typed after the colon, or of the default chip."""

    @abstractmethod
    def target_of(self, devices: Devices) -> Target:
        """The target of real devices. Raises `InputError` if there are no rules for them."""

    @abstractmethod
    def source(self, program: Nest, problem: Problem, target: Target) -> str:
        """The source that a worker is given for a program."""

    @abstractmethod
    def stand_ins(
        self, problems: Sequence[Problem], target: Target, settings: DeviceSettings
    ) -> DeviceGroup:
        """Devices that judge programs with the vendor's tools, where there is no real device."""

    @abstractmethod
    def found_tools(self, chip_here: str | None) -> str:
        """Where the vendor's tools are, for the doctor."""

    def find(self, python: str | None) -> tuple[Target, Devices]:
        """The target and devices that `python`, or else this Python, reaches.

        Raises an error unless there are rules for the devices, and a compiler for them here.
        """
        with scratch_folder() as folder:
            carry_code(folder)
            devices = Devices.find(python or sys.executable, self.kind, folder)
        target = self.target_of(devices)
        devices.compiler()
        return target, devices

    def on_devices(
        self,
        problems: Sequence[Problem],
        target: Target,
        settings: DeviceSettings,
        workers: Workers,
    ) -> DeviceGroup:
        """The real devices behind `workers`."""
        folder, seed = settings.folder, settings.seed
        return DevicesOnDemand(
            lambda at: RemoteDevice(self, problems[at], target, workers, folder / str(at), seed)
        )

    def without_devices(
        self, problems: Sequence[Problem], target: Target, settings: DeviceSettings
    ) -> DeviceGroup:
        """The best stand-ins that this machine has."""
        try:
            return self.stand_ins(problems, target, settings)
        except self.tools_error as error:
            logger.warning(
                "The kernel will be ranked by the cost model only, and not verified. %s", error
            )
            return DevicesOnDemand(lambda at: PredictedDevice(problems[at], target))

    def chip_named(self, typed: str) -> str:
        return self.named_target(typed).chip

    def survey(
        self, chip: str | None, threads: int | None, python: str | None, count: int
    ) -> tuple[Target, Devices | None]:
        target, devices = self.find(python)
        devices.check()
        return target, devices

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        return min(self.closing_s + 2e-4 * best_us, 0.25 * budget_s)
