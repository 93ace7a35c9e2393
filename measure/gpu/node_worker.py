"""Compile GPU kernels on a cluster's node."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measure.gpu.source import gpu_source
from measure.node_worker import NodeWorker, RunSpec
from nltsp.ir.nest import Nest
from nltsp.outcome import Failure
from nltsp.runtime.gpu.compilers import GpuCompiler


class GpuBuilding(NodeWorker):
    def __init__(self, spec: RunSpec, folder: Path) -> None:
        self._spec, self._folder = spec, folder
        self._compiler = GpuCompiler.find(spec.target.chip, links=True)

    def build(self, number: int, programs: Sequence[Nest]) -> list[Any]:
        problem, compiler = self._spec.problems[number], self._compiler
        sources = [gpu_source(program, problem, self._spec.target) for program in programs]
        results = zip(sources, [*compiler.build_all(sources, self._folder)], strict=True)
        return [
            built if isinstance(built, Failure) else (source, compiler.taken(source, self._folder))
            for source, built in results
        ]
