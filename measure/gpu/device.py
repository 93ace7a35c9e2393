"""The device where there is no GPU: the vendor's compiler, and a check on the CPU."""

import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from math import prod
from pathlib import Path

from measure.checks.verify import KINDS, Case, Problem
from measure.gpu.source import gpu_source
from measure.predicted import PredictedDevice
from measure.workers.carried import carry_code
from measure.workers.discovery import Devices
from measure.workers.job import harder_failure, write_job
from measure.workers.remote import Workers
from measure.workers.routes import ROUTES
from nltsp.codegen.triton.nvidia.source import is_triton
from nltsp.cpus import available_cpus
from nltsp.errors import TuningError
from nltsp.ir.nest import LoopKind, Nest, stores
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Outcome, Source, Status, Verified
from nltsp.runtime.gpu.compilers import GpuBinary, GpuCompiler
from nltsp.runtime.planning import arguments

logger = logging.getLogger(__name__)

# About how many operations OpenCL does in a second, when it emulates a warp's instructions.
_EMULATED_FLOPS = 10**9
# The seconds that Triton's interpreter takes for a statement with addresses, for one without, and
# for each element.
_ADDRESSING_S, _STATEMENT_S, _ELEMENT_S = 2e-3, 3e-4, 2e-8
_CHECK_S = 20.0


class CompiledDevice(PredictedDevice):
    """Takes the first of the model's choices that compiles, does not spill, and is correct."""

    def __init__(
        self, problem: Problem, target: Target, compiler: GpuCompiler, folder: Path, seed: int
    ) -> None:
        super().__init__(problem, target)
        self._compiler, self._folder, self._seed = compiler, folder, seed
        self.batch_size = min(available_cpus(), 4)
        self._first: Case | None = None

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        return min(_CHECK_S, budget_s)

    def choose(self, finalists: Sequence[Nest], seconds: float) -> dict[int, Outcome]:
        sources, outcomes = [*map(self._source, finalists)], {}
        for at, built in enumerate(self._compiler.build_all(sources, self._folder)):
            if isinstance(built, Failure):
                outcomes[at] = Outcome(built.status, self.source, reason=built.reason)
                continue
            compiled = Outcome(Status.OK, self.source, verified=Verified.COMPILED)
            outcomes[at] = self._check(finalists[at], seconds - 3) or compiled
            if outcomes[at].status is Status.OK:
                break
        return outcomes

    def assembly(self, program: Nest) -> str:
        built = self._compiler.build(self._source(program), self._folder)
        assert isinstance(built, GpuBinary)
        return built.assembly

    def _source(self, program: Nest) -> str:
        return gpu_source(program, self._problem, self._target)

    def _check(self, program: Nest, seconds: float) -> Outcome | None:
        """The outcome under OpenCL, or in Triton's interpreter.

        It is None if that is missing, fails, or would take too long.
        """
        source, route, run_s = (
            self._source(program),
            "opencl",
            self._problem.flops / _EMULATED_FLOPS,
        )
        if is_triton(program):
            route, run_s = "triton", _interpreted_s(program.at(dict(self._problem.point)))
        run_s += self._problem.size_bytes / 1e8
        if 2 + run_s > seconds:
            return None
        try:
            outcome = self._on_the_cpu(route, source, seconds, 2 + len(KINDS) * run_s <= seconds)
        except TuningError:
            logger.warning("To check the kernel's results too, get %s.", ROUTES[route].needs)
            return None
        if outcome.status in (Status.OK, Status.WRONG, Status.CRASH):
            return replace(outcome, source=Source.PREDICTED)
        logger.warning("The kernel could not be checked on the CPU: %s", outcome.reason)
        return None

    def _on_the_cpu(self, route: str, source: str, seconds: float, on_every_kind: bool) -> Outcome:
        job, devices = self._folder / "job", Devices(sys.executable, route, "", 1, self.source)
        carry_code(self._folder)
        with closing(Workers(devices, self._folder, seconds)) as workers:

            def check(folder: Path) -> Outcome:
                ((_, outcome),) = workers.measure(folder, [source], samples=0)
                return outcome

            self._first = self._first or write_job(self._problem, job, self._seed)
            if (outcome := check(job)).status is Status.OK and on_every_kind:
                return harder_failure(self._first, job, check) or outcome
        return outcome


def _interpreted_s(program: Nest) -> float:
    seconds = 0.0
    for path, store in stores(program.body):
        runs, elements = (
            prod(int(loop.extent) for loop in path if loop.kind in kinds)
            for kinds in ((LoopKind.PARALLEL, LoopKind.SERIAL), (LoopKind.VECTOR,))
        )
        own_s = _ADDRESSING_S if arguments((store,)) else _STATEMENT_S
        seconds += runs * (own_s + elements * _ELEMENT_S)
    return seconds
