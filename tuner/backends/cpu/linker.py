"""What linking a whole network for the CPU needs of this machine."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from measure.cpu.builders import Builders
from measure.cpu.device import CpuDevices
from measure.device import DeviceGroup
from measure.rpc.backend import BoardDevices
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import is_here
from nltsp.ir.target import Target
from nltsp.scratch import scratch_folder


class CpuLinker:
    def check_runs_here(self, target: Target) -> None:
        if not is_here(target):
            raise InputError(
                "a network's layers are chosen, and the whole is checked, on this machine, which "
                f"is unlike those that measure ({target.device}). Run this on one of them."
            )

    @contextmanager
    def builders(
        self, devices: DeviceGroup, target: Target, timeout_s: float | None
    ) -> Iterator[Builders]:
        if isinstance(devices, CpuDevices):  # Its builders have each trial's object file already.
            yield devices.workers.builders
            return
        if isinstance(devices, BoardDevices):
            yield devices.builders
            return
        with scratch_folder() as folder, closing(Builders(target.chip, folder, timeout_s)) as own:
            yield own
