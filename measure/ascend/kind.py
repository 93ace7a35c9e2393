"""Ascend's NPUs as a kind of device."""

import re
from collections.abc import Sequence
from dataclasses import replace

from measure.ascend import tools
from measure.ascend.device import EstimatedDevice, VendorPools
from measure.checks.verify import Problem
from measure.device import DeviceGroup, DeviceSettings, DevicesOnDemand
from measure.device_kind import Accelerator
from measure.workers.discovery import Devices
from nltsp.codegen.triton.source import module_text
from nltsp.errors import InputError
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target


class AscendKind(Accelerator):
    tools_name, tools_error, closing_s = "Ascend tools", tools.ToolsUnavailableError, 10

    def named_target(self, chip: str | None) -> Target:
        """The target of a chip's name, which may end in a number of cube cores: `910B3:10`."""
        name, _, cores = (chip or "").partition(":")
        if cores and not re.fullmatch("[1-9][0-9]{0,2}", cores):
            raise InputError(
                f"{cores!r:.20} is not a number of cube cores. Write it as in 910B3:20."
            )
        return _with_cores(name, int(cores or 0))

    def target_of(self, devices: Devices) -> Target:
        return _with_cores(devices.name, devices.cores)

    def source(self, program: Nest, problem: Problem, target: Target) -> str:
        ends, point = (problem.inputs, problem.outputs), dict(problem.point)
        return module_text([(program, ())], *ends, target, point=point)

    def stand_ins(
        self, problems: Sequence[Problem], target: Target, settings: DeviceSettings
    ) -> DeviceGroup:
        most_bytes = max(problem.size_bytes for problem in problems)
        pools = VendorPools(tools.find(), target, settings.folder, most_bytes)
        seed, timeout_s = settings.seed, settings.timeout_s
        return DevicesOnDemand(
            lambda at: EstimatedDevice(problems[at], target, pools, seed, timeout_s), pools.close
        )

    def found_tools(self, chip_here: str | None) -> str:
        return str(tools.find().folder)


def _with_cores(name: str, cores: int) -> Target:
    target = ascend_target(name or None)
    return replace(target, cores=cores or target.cores)
