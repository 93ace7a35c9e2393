"""Ascend's kernels in a package: their source, their estimated time, and their interpreter."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import replace

from measure.ascend import estimate, tools
from measure.ascend.estimate import KERNEL_CALL_US, OPERATOR_CALL_US
from measure.workers.pool import WorkerSpec
from nltsp.codegen.triton import launcher
from nltsp.codegen.triton.source import TritonKernel, launches, plan_with
from nltsp.ir.chips.ascend import cores_of
from nltsp.ir.dtype import DType
from nltsp.ir.nest import Nest
from nltsp.ir.sizes import Point
from nltsp.ir.target import Target
from tuner.backends.packaging.workers import handler
from tuner.backends.roles import PackagedSource, Prices
from tuner.workloads.workload import Workload

# A small operator is taken to start one core for so many bytes.
_TILE_BYTES = 8 << 10
# The interpreter's time for one step on a small block.
_STEP_S = 1.5e-3


class AscendPrices:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.operator_call_us, self.kernel_call_us = OPERATOR_CALL_US, KERNEL_CALL_US

    def kernels_us(self, program: Nest, functions: Collection[str], point: Point) -> float:
        kernels = _kernels(program, self._target, point)
        return estimate.time_us([k for k in kernels if k.function in functions], self._target.chip)

    def operator_us(self, read_bytes: int, written_bytes: int) -> float:
        moving_us = estimate.streaming_us(read_bytes, written_bytes, self._target.chip)
        programs = min(-(-max(read_bytes, written_bytes, 1) // _TILE_BYTES), cores_of(self._target))
        return estimate.start_us(programs) + moving_us

    def product_us(self, flops: int, item_bytes: int) -> float:
        return estimate.product_us(flops, item_bytes, self._target.chip)


class AscendPackager:
    channels_last, stand_in_name = False, "the vendor's interpreter"

    def source(self, program: Nest, workload: Workload, target: Target) -> PackagedSource:
        kernels = launches(program, target)
        parts = launcher.IMPORTS, *(each.text for each in kernels), launcher.START
        return PackagedSource(".py", "\n\n\n".join(parts) + "\n", plan_with(kernels))

    def prices(self, target: Target) -> Prices:
        return AscendPrices(target)

    def stand_in_seconds(self, program: Nest, workload: Workload, target: Target) -> float:
        kernels = _kernels(program, target, dict(workload.problem.point))
        return _STEP_S * sum(kernel.tiles * kernel.steps for kernel in kernels)

    def stand_in(self, sources: Sequence[PackagedSource]) -> WorkerSpec | str:
        if any(t.dtype is DType.BFLOAT16 for each in sources for t in each.plan.arrays):
            return "the vendor's interpreter cannot compute in bfloat16"
        try:
            found = tools.find()
        except tools.ToolsUnavailableError:
            return "the vendor's tools are not installed"
        if found.python != sys.executable:
            return "the vendor's interpreter runs under another Python, which has no torch"
        spec = WorkerSpec(handler("AscendInterpreterHost"), environment={"TRITON_INTERPRET": "1"})
        return replace(spec, path=(str(found.folder), *spec.path))


def _kernels(program: Nest, target: Target, point: Point) -> list[TritonKernel]:
    return [kernel.at(point) for kernel in launches(program, target)]
