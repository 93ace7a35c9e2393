"""A GPU's kernels in a package: their source in C or Triton, and what runs them without a GPU."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from measure.gpu.source import tolerance_of
from measure.workers.pool import WorkerSpec
from nltsp.codegen.gpu.printer import module_text
from nltsp.codegen.triton.nvidia.source import PREAMBLE, triton_program
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.runtime.gpu.compilers import SOURCES
from nltsp.runtime.gpu.triton_home import TritonHome
from nltsp.runtime.plan import Plan
from tuner.backends.packaging.workers import handler
from tuner.backends.roles import PackagedSource
from tuner.workloads.workload import Workload

# About what OpenCL does in a second without optimisation, and how long it takes to build a source.
_EMULATED_FLOPS, _EMULATED_BYTES, _BUILD_S = 2e8, 2e7, 0.5


class GpuPackager:
    channels_last, stand_in_name = True, "OpenCL or Triton's interpreter, on a CPU"

    def __init__(self, kind: str) -> None:
        self._file = SOURCES[kind]

    def source(self, program: Nest, workload: Workload, target: Target) -> PackagedSource:
        if found := triton_program(program, target):
            text = "\n\n\n".join([PREAMBLE, found.source, "start = start_on_gpu\n"])
            return PackagedSource(".py", text, found.plan)
        plans = list[Plan]()

        def as_called(plan: Plan) -> Plan:
            plans.append(plan)
            return workload.plan_from(plan)

        text = module_text([(program, ())], as_called, target, tolerance_of(workload.problem))
        return PackagedSource(Path(self._file).suffix, text, plans[0])

    def prices(self, target: Target) -> None:
        """Without a GPU the model only ranks, and gives no time."""

    def stand_in_seconds(self, program: Nest, workload: Workload, target: Target) -> float:
        problem = workload.problem
        return _BUILD_S + problem.flops / _EMULATED_FLOPS + problem.size_bytes / _EMULATED_BYTES

    def stand_in(self, sources: Sequence[PackagedSource]) -> WorkerSpec | str:
        in_triton = [each.suffix == ".py" for each in sources]
        if any(in_triton) and TritonHome.find() is None:
            return "Triton is not installed"
        if not all(in_triton) and find_spec("pyopencl") is None:
            return "pyopencl is not installed"
        return WorkerSpec(handler("GpuStandInHost"), (not all(in_triton), any(in_triton)))
