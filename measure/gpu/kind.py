"""NVIDIA's or AMD's GPUs as a kind of device."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from measure.checks.verify import Problem
from measure.device import DeviceGroup, DeviceSettings, DevicesOnDemand
from measure.device_kind import Accelerator
from measure.gpu.device import CompiledDevice
from measure.gpu.node_worker import GpuBuilding
from measure.gpu.source import gpu_source
from measure.node_worker import NodeWorker, RunSpec
from measure.versions import version_and_path
from measure.workers.discovery import Devices
from nltsp.errors import InputError
from nltsp.ir.chips.gpu import CHIPS, DEFAULT_CHIPS, gpu_target, has_rules
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.runtime.gpu.compilers import CompilerMissingError, GpuCompiler
from nltsp.runtime.gpu.triton_home import TritonHome

_COMPILERS = {"cuda": "nvcc", "rocm": "clang for ROCm"}
# The feature of a real GPU on which Triton's kernels run.
_TRITON = "triton"


def has_triton(target: Target) -> bool:
    """Whether Triton can compile for a target: beside its real GPUs, or else on this machine."""
    if target.names_its_part:
        return _TRITON in target.features
    return target.kind == "cuda" and TritonHome.find() is not None


class GpuKind(Accelerator):
    tools_error, closing_s = CompilerMissingError, 4

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.tools_name = _COMPILERS[kind]

    def named_target(self, chip: str | None) -> Target:
        return gpu_target(self.kind, chip)

    def target_of(self, devices: Devices) -> Target:
        if not has_rules(devices.chip):
            raise InputError(
                f"The GPU here is a {devices.name} ({devices.chip}), for which there are no "
                f"rules. Use one of {', '.join(c for c in CHIPS if c[0] == devices.chip[0])}."
            )
        target = gpu_target(self.kind, devices.chip, devices.name, devices.cores)
        return replace(target, features=(_TRITON,)) if devices.triton else target

    def source(self, program: Nest, problem: Problem, target: Target) -> str:
        return gpu_source(program, problem, target)

    def stand_ins(
        self, problems: Sequence[Problem], target: Target, settings: DeviceSettings
    ) -> DeviceGroup:
        compiler = GpuCompiler.find(target.chip, False)

        def device(at: int) -> CompiledDevice:
            (own := settings.folder / str(at)).mkdir()
            return CompiledDevice(problems[at], target, compiler, own, settings.seed)

        return DevicesOnDemand(device)

    def found_tools(self, chip_here: str | None) -> str:
        found = GpuCompiler.find(chip_here or DEFAULT_CHIPS[self.kind], links=bool(chip_here))
        return f"{version_and_path(found.program)}, for {found.chip}"

    def can_build(self, target: Target) -> bool:
        try:
            GpuCompiler.find(target.chip, links=True)
        except CompilerMissingError:
            return False
        return True

    def node_worker(self, spec: RunSpec, folder: Path, times: bool) -> NodeWorker:
        return GpuBuilding(spec, folder)
