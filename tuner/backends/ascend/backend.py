"""The backend of Ascend's NPUs: kernels are Triton source, in a script that stands alone."""

from __future__ import annotations

import functools
import runpy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nltsp.errors import NltspError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Source
from tuner.backends.backend import AcceleratorBackend, RuleOptions
from tuner.backends.exported import (
    Export,
    KernelCall,
    LoadedKernel,
    SourceKernel,
    StoredKernel,
    Winners,
)

if TYPE_CHECKING:
    from measure.checks.verify import Problem
    from nltsp.schedule.sketch import Sketch
    from tuner.backends.roles import Formulas, Installer


class AscendBackend(AcceleratorBackend):
    # The runners-up are exported too, because an estimate can be wrong about their order.
    kernel_files = ("kernel.py", *(f"kernel_{rank}.py" for rank in range(2, 6)))
    default_dtype = "float16"

    def sketches(
        self, algorithm: Algorithm, problem: Problem, target: Target, options: RuleOptions
    ) -> Iterable[Sketch]:
        from tuner.backends.ascend import rules

        return rules.sketches(algorithm, target, options.on_device)

    def intrinsics(self, target: Target) -> tuple[str, ...]:
        return ("cube",)

    @property
    def formulas(self) -> Formulas:
        from tuner.backends.ascend.formulas import AscendFormulas

        return AscendFormulas()

    @property
    def installer(self) -> Installer:
        from measure.ascend import tools

        return tools

    def export(self, winners: Winners) -> Export:
        names = self.kernel_files[: max(len(each.finalists) for each in winners.schedules)]
        return Export({name: self._script(winners, at).encode() for at, name in enumerate(names)})

    def load(self, stored: StoredKernel) -> LoadedKernel:
        return _LoadedOnNpu(stored)

    def is_checked_as_float32(self, problem: Problem, outcome: Outcome) -> bool:
        """The vendor's interpreter cannot multiply bfloat16."""
        return problem.has_bfloat16 and outcome.source is Source.ESTIMATED

    def how_to_load(self, folder: Path, kernel: Path) -> str:
        return f"launch = runpy.run_path({str(kernel)!r})['launch']  # on the NPU"

    def _script(self, winners: Winners, rank: int) -> str:
        """The script with each schedule's kernel of this rank."""
        from tuner.backends.ascend.script import script_text
        from tuner.workloads.in_torch import stage_by_stage

        workload, target, about, branches = winners.workload, winners.target, [], []
        for (program, record, _), when in winners.ranked(rank):
            about += self.about(workload.problem, record)
            assert isinstance(program, Nest)
            branches.append((program, when))
        assert isinstance(workload.algorithm, Algorithm)
        operator = (workload.in_torch or stage_by_stage(workload.algorithm)).source()
        return script_text(branches, workload, target, about, operator)


class _LoadedOnNpu(SourceKernel):
    def run(self, inputs: Sequence[Any], out: Any) -> Any:
        result = self._launch(*inputs)
        return result if out is None else out.copy_(result)

    @functools.cached_property
    def _launch(self) -> KernelCall:
        path = self.stored.locate()
        try:
            launch: KernelCall = runpy.run_path(str(path))["launch"]
        except ImportError as error:
            raise NltspError(
                f"{path} runs on an Ascend NPU, and needs CANN, torch_npu and triton-ascend "
                f"({error}). Copy it to a machine that has them, and call its `launch`."
            ) from error
        return launch
