"""CPUs as a kind of device."""

from dataclasses import replace
from pathlib import Path

from measure.cpu.builders import MAX_BUILDERS, Builders
from measure.cpu.device import CpuDevice
from measure.cpu.node_worker import CpuBuilding, CpuTiming
from measure.device_kind import DeviceKind
from measure.node_worker import NodeWorker, RunSpec
from nltsp.errors import InputError
from nltsp.ir.chips import cpu
from nltsp.ir.target import Target


class CpuKind(DeviceKind):
    noun, max_builders = "CPU", MAX_BUILDERS

    def chip_named(self, typed: str) -> str:
        return cpu.chip_named(typed)

    def survey(
        self, chip: str | None, threads: int | None, python: str | None, count: int
    ) -> tuple[Target, None]:
        target = cpu.cpu_target(chip, threads)
        if (threads or 0) > count:
            raise InputError(f"Ray gives it fewer than {threads} CPUs.")
        return replace(target, cores=min(target.cores, count)), None

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        return CpuDevice.closing_seconds(best_us, budget_s)

    def can_build(self, target: Target) -> bool:
        return True

    def node_worker(self, spec: RunSpec, folder: Path, times: bool) -> NodeWorker:
        if times:
            return CpuTiming(spec, folder)
        return CpuBuilding(Builders(spec.target.chip, folder, spec.timeout_s))

    def described(self, target: Target) -> str:
        return f"{super().described(target)}, {target.cores} cores"

    def is_here(self, target: Target) -> bool:
        return cpu.is_here(target)
