"""Compile GPU kernels on a cluster's node."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measure.gpu.source import gpu_source
from measure.workshop import Order, Worker
from nltsp.ir.nest import Nest
from nltsp.outcome import Failure
from nltsp.runtime.gpu.compilers import GpuCompiler


class GpuBuilding(Worker):
    def __init__(self, order: Order, folder: Path) -> None:
        self._order, self._folder = order, folder
        self._compiler = GpuCompiler.find(order.target.chip, links=True)

    def build(self, number: int, programs: Sequence[Nest]) -> list[Any]:
        problem, compiler = self._order.problems[number], self._compiler
        sources = [gpu_source(program, problem, self._order.target) for program in programs]
        results = zip(sources, [*compiler.build_all(sources, self._folder)], strict=True)
        return [
            built if isinstance(built, Failure) else (source, compiler.taken(source, self._folder))
            for source, built in results
        ]
