"""How `TunePass` tunes the parts of a module, for each kind of target that TVM compiles for."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from nltsp.codegen.tir_nodes import Tir
from nltsp.codegen.triton.nvidia.source import is_triton
from nltsp.errors import InputError
from nltsp.schedule.sketch import NestSketch, Sketch
from tuner.backends.backend import Backend
from tuner.graph.builder import GraphBuilder
from tuner.integrations.relax.calls import Emitter
from tuner.integrations.relax.cpu import CpuEmitter
from tuner.integrations.relax.cuda import CudaEmitter, require_kernels
from tuner.search.budget import Budget
from tuner.session.network.part import Subgraph
from tuner.session.network.run import tune_in_memory
from tuner.session.package.in_memory import packages_of
from tuner.session.setup import Setup


class TunedModule(NamedTuple):
    """The `emitter` can write the `parts`. `untuned` has a line for each task that is not tuned."""

    emitter: Emitter
    parts: Collection[Subgraph]
    untuned: Sequence[str]
    peak_bytes: int


class ModuleTuning(NamedTuple):
    """`require` raises `UnsupportedError` if TVM must keep any of a builder's later nodes."""

    tune: Callable[[Tir, list[Subgraph], Setup, Budget, Sequence[str]], TunedModule]
    require: Callable[[GraphBuilder, int], None] = lambda builder, first: None


def _for_the_cpu(
    module: Tir, parts: list[Subgraph], setup: Setup, budget: Budget, skipped: Sequence[str]
) -> TunedModule:
    # The module is compiled later, by TVM, for a target that may lack the features.
    setup = replace(setup, target=replace(setup.target, features=()))
    tuned = tune_in_memory("relax", parts, setup, budget, skipped, True)
    untuned = [(task.workload.unsized, task.untuned) for task in tuned.tasks]
    lines = {each.spec: f"{each.label}: {reason}" for each, reason in untuned if reason}
    peak_bytes = tuned.assembly.peak_bytes(setup.target.cores)
    return TunedModule(CpuEmitter(module, parts, tuned), parts, [*lines.values()], peak_bytes)


def _for_cuda(
    module: Tir, parts: list[Subgraph], setup: Setup, budget: Budget, skipped: Sequence[str]
) -> TunedModule:
    """A part in which any task has no kernel stays as it was."""
    setup = replace(setup, admits=_is_in_c, uses_torch=False)
    made = dict(zip(parts, packages_of("relax", parts, setup, budget, skipped), strict=True))
    packages = {part: each.contents for part, each in made.items() if not each.result.left}
    lines = {
        f"the calls around {layer.label}: {reason}": None
        for part, each in made.items()
        for layer in part.layers
        if (reason := each.result.left.get(layer.task.spec))
    }
    peak_bytes = max((each.plan.peak_bytes(0) for each in packages.values()), default=0)
    return TunedModule(CudaEmitter(module, packages), packages, [*lines], peak_bytes)


def _is_in_c(sketch: Sketch) -> bool:
    return isinstance(sketch, NestSketch) and not is_triton(sketch.nest)


def tuning_for(backend: Backend) -> ModuleTuning:
    if backend.linker:
        return ModuleTuning(_for_the_cpu)
    if backend.has_source_for_tvm:
        return ModuleTuning(_for_cuda, require_kernels)
    raise InputError(
        f"TunePass tunes for the CPU and for CUDA. For {backend.kind}, tune an .onnx or .pt2 file."
    )
