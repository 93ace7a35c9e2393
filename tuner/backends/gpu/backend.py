"""The backend of NVIDIA's and AMD's GPUs: kernels are CUDA, HIP or Triton source."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.gpu import figures_of
from nltsp.ir.nest import Nest
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Verified
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.gpu.call import GpuCallee, NotCompiledError
from nltsp.runtime.gpu.compilers import (
    ASSEMBLIES,
    DCU_STAND_IN,
    DCUS,
    SOURCES,
    TRITON_SOURCE,
    assembly_of,
)
from tuner.backends.backend import AcceleratorBackend, RuleOptions
from tuner.backends.exported import (
    MARK,
    Built,
    Export,
    Finalist,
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

logger = logging.getLogger(__name__)

_TRITON_ASSEMBLY = "kernel_triton.ptx"
_LIBRARIES = {"cuda": "cuDNN or cuBLAS", "rocm": "MIOpen or rocBLAS"}
_MODEL_NOTES = {"rocm": "It has no records of AMD's GPUs: only its prior, and NVIDIA's."}


class GpuBackend(AcceleratorBackend):
    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.kernel_files, self.other_files = (SOURCES[kind],), (ASSEMBLIES[kind],)
        self.other_files += (TRITON_SOURCE, _TRITON_ASSEMBLY) if kind == "cuda" else ()
        self.has_source_for_tvm = kind == "cuda"
        self.model_note = _MODEL_NOTES.get(kind, "")

    def sketches(
        self, algorithm: Algorithm, problem: Problem, target: Target, options: RuleOptions
    ) -> Iterable[Sketch]:
        from measure.gpu.kind import has_triton
        from tuner.backends.gpu.in_triton.sketches import triton_sketches
        from tuner.backends.gpu.sketches import sketches

        yield from sketches(algorithm, target, options.on_device)
        if has_triton(target):
            yield from triton_sketches(algorithm, target, options.on_device)

    def intrinsics(self, target: Target) -> tuple[str, ...]:
        return (figures_of(target.chip).halves,)

    @property
    def peer(self) -> Peer:
        return TorchOnGpu(_LIBRARIES[self.kind])

    def stands_alone(self, sketch: Sketch) -> bool:
        from tuner.backends.gpu.in_triton.sketch import TritonSketch

        return not isinstance(sketch, TritonSketch)

    def built(self, device: Device[Any], program: Program) -> Built | None:
        from measure.gpu.device import CompiledDevice

        assert isinstance(program, Nest)
        if isinstance(device, CompiledDevice):
            return Built(device.assembly(program).encode())
        return None

    def export(self, winners: Winners) -> Export:
        """The C has a kernel for every size. A winner in Triton is a file beside that."""
        from measure.gpu.source import tolerance_of
        from nltsp.codegen.gpu.printer import module_text
        from nltsp.codegen.triton.nvidia import source as in_triton

        workload, target, problem = winners.workload, winners.target, winners.workload.problem
        head, chosen = f"Kernels for {target}, {MARK}.", winners.ranked(0)
        of_triton = [(each, when) for each, when in chosen if in_triton.is_triton(_nest(each))]
        about = [line for each, _ in chosen for line in self.about(problem, each.record)]
        branches, files = [(_nest(each), when) for each, when in chosen], {}
        if of_triton:
            own = [(_nest(each), when) for each, when in of_triton]
            text = in_triton.module_text(own, workload.plan_from, target, [head, *about, ""])
            files[TRITON_SOURCE] = text.encode()
            ready = None if chosen[1:] else winners.best.built
            if assembly := ready.content if ready else assembly_of(text).encode():
                files[_TRITON_ASSEMBLY] = assembly
            other, lines = self._beside_triton(winners)
            branches = [(other if in_triton.is_triton(p) else p, when) for p, when in branches]
            about += [
                "",
                f"What is Triton is in {TRITON_SOURCE}. In its place, this file has:",
                *lines,
            ]
        about = [head, *about, ""]
        source = module_text(branches, workload.plan_from, target, tolerance_of(problem), about)
        built = None if chosen[1:] else winners.best.built
        if of_triton:
            built = None if chosen[1:] else winners.plain and winners.plain.built
        files = {SOURCES[self.kind]: source.encode()} | files
        if assembly := built.content if built else assembly_of(source).encode():
            files[ASSEMBLIES[self.kind]] = assembly
        return Export(files)

    def _beside_triton(self, winners: Winners) -> tuple[Nest, list[str]]:
        """The best program in C, or else the default one, and some lines on it."""
        from tuner.backends.gpu.sketches import sketches

        if plain := winners.plain:
            return _nest(plain), self.about(winners.workload.problem, plain.record)[1:]
        algorithm = winners.workload.unsized.algorithm
        assert isinstance(algorithm, Algorithm)
        default = next(iter(sketches(algorithm, winners.target, False))).default
        assert isinstance(default.program, Nest)
        return default.program, [f"    {default.sketch.name}: the default, which was not checked"]

    def load(self, stored: StoredKernel) -> LoadedKernel:
        return _LoadedOnGpu(stored)

    def checks(self, problem: Problem, target: Target, outcome: Outcome) -> str:
        text = super().checks(problem, target, outcome)
        if outcome.verified is Verified.INTERPRETER:
            text = "checked through OpenCL on a CPU, with a warp's instructions emulated"
            text += "; or, if it is Triton, in Triton's interpreter" * (self.kind == "cuda")
        if target.chip in DCUS and outcome.verified not in (Verified.DEVICE, Verified.NO):
            text += f"; a public compiler takes it for a {DCU_STAND_IN}"
        return text


def _nest(finalist: Finalist) -> Nest:
    assert isinstance(finalist.program, Nest)
    return finalist.program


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
    """Calls the Triton winner, where there is one for the sizes and torch's settings, or else C."""

    def __init__(self, stored: StoredKernel) -> None:
        super().__init__(stored)
        self._triton_source = ""
        with suppress(FileNotFoundError):
            text = stored.locate().with_name(TRITON_SOURCE).read_bytes().decode(errors="replace")
            self._triton_source = text if MARK in text[:200] else ""

    def run(self, inputs: Sequence[Any], out: Any) -> Any:
        if (winner := self._in_triton) and winner.is_for(*inputs):
            try:
                return winner(*inputs, out=out)
            except NotCompiledError as error:
                logger.warning("The slower kernel in C is used, because in Triton %s", error)
                self._in_triton = None
        return self._callee(*inputs, out=out)

    def kept(self, tensor: Tensor, value: Any) -> Any:
        return self._callee.kept(tensor.name, value)

    @functools.cached_property
    def _in_triton(self) -> GpuCallee | None:
        return GpuCallee(self._triton_source, "cuda") if self._triton_source else None

    @functools.cached_property
    def _callee(self) -> GpuCallee:
        return GpuCallee(self.stored.source, self.stored.record.target.kind)
