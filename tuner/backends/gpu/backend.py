"""The backend of NVIDIA's and AMD's GPUs: kernels are CUDA or HIP source."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.gpu import figures_of
from nltsp.ir.nest import Nest
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Verified
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.gpu.call import GpuCallee
from nltsp.runtime.gpu.compilers import ASSEMBLIES, DCU_STAND_IN, DCUS, SOURCES, assembly_of
from tuner.backends.backend import AcceleratorBackend, RuleOptions
from tuner.backends.exported import (
    MARK,
    Built,
    Export,
    LoadedKernel,
    SourceKernel,
    StoredKernel,
    Winners,
)

if TYPE_CHECKING:
    from measure.checks.verify import Problem
    from measure.device import Device, PeerTimes
    from nltsp.schedule.sketch import Sketch
    from tuner.backends.roles import Peer
    from tuner.workloads.workload import Workload

_LIBRARIES = {"cuda": "cuDNN or cuBLAS", "rocm": "MIOpen or rocBLAS"}
_MODEL_NOTES = {"rocm": "It has no records of AMD's GPUs: only its prior, and NVIDIA's."}


class GpuBackend(AcceleratorBackend):
    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.kernel_files, self.other_files = (SOURCES[kind],), (ASSEMBLIES[kind],)
        self.model_note = _MODEL_NOTES.get(kind, "")

    def sketches(
        self, algorithm: Algorithm, problem: Problem, target: Target, options: RuleOptions
    ) -> Iterable[Sketch]:
        from tuner.backends.gpu.sketches import sketches

        return sketches(algorithm, target, options.on_device)

    def intrinsics(self, target: Target) -> tuple[str, ...]:
        return (figures_of(target.chip).halves,)

    @property
    def peer(self) -> Peer:
        return TorchOnGpu(_LIBRARIES[self.kind])

    def built(self, device: Device[Any], program: Program) -> Built | None:
        from measure.gpu.device import CompiledDevice

        assert isinstance(program, Nest)
        if isinstance(device, CompiledDevice):
            return Built(device.assembly(program).encode())
        return None

    def export(self, winners: Winners) -> Export:
        from measure.gpu.source import tolerance_of
        from nltsp.codegen.gpu.printer import module_text

        workload, problem, chosen = winners.workload, winners.workload.problem, winners.ranked(0)
        about = [line for each, _ in chosen for line in self.about(problem, each.record)]
        about = [f"Kernels for {winners.target}, {MARK}.", *about, ""]
        branches = [(each.program, when) for each, when in chosen if isinstance(each.program, Nest)]
        source = module_text(
            branches, workload.plan_from, winners.target, tolerance_of(problem), about
        )
        built = None if chosen[1:] else winners.best.built
        files = {SOURCES[self.kind]: source.encode()}
        if assembly := built.content if built else assembly_of(source).encode():
            files[ASSEMBLIES[self.kind]] = assembly
        return Export(files)

    def load(self, stored: StoredKernel) -> LoadedKernel:
        return _LoadedOnGpu(stored)

    def checks(self, problem: Problem, target: Target, outcome: Outcome) -> str:
        text = super().checks(problem, target, outcome)
        if outcome.verified is Verified.INTERPRETER:
            text = "checked through OpenCL on a CPU, with a warp's instructions emulated"
        if target.chip in DCUS and outcome.verified not in (Verified.DEVICE, Verified.NO):
            text += f"; a public compiler takes it for a {DCU_STAND_IN}"
        return text


class TorchOnGpu:
    def __init__(self, libraries: str) -> None:
        self.libraries = libraries

    def times(self, device: Device[Any], workload: Workload) -> PeerTimes | None:
        from measure.device import HasPeer

        # PyTorch multiplies no integers on a GPU.
        if workload.in_torch is None or workload.problem.inputs[0].dtype.is_integer:
            return None
        operators = workload.in_torch.in_each_layout()
        return device.peer_us(operators) if isinstance(device, HasPeer) else None


class _LoadedOnGpu(SourceKernel):
    def run(self, inputs: Sequence[Any], out: Any) -> Any:
        return self._callee(*inputs, out=out)

    def kept(self, tensor: Tensor, value: Any) -> Any:
        return self._callee.kept(tensor.name, value)

    @functools.cached_property
    def _callee(self) -> GpuCallee:
        return GpuCallee(self.stored.source, self.stored.record.target.kind)
