"""A stand-in for an Ascend NPU: the vendor's tools, and our estimate of the time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from measure.ascend import estimate
from measure.ascend.interpreter import InterpreterCheck
from measure.ascend.tools import Tools
from measure.ascend.vendor_workers import vendor_spec
from measure.checks.verify import Problem
from measure.predicted import PredictedDevice
from measure.workers.pool import Pool
from nltsp.codegen.triton.source import IMPORTS, TritonKernel, launches
from nltsp.cpus import available_cpus
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Outcome, Source, Status, Verified

_MAX_WORKERS = 8
TIMEOUT_S = 60.0
# The steps on a small block that the interpreter runs in about two seconds.
_STEPS = 1500
_FINALISTS = 6
_CONTENDING = 1.02


class VendorPools:
    """The vendor's compilers and interpreter, which start at once and serve many problems.

    The interpreter has room for arrays of `arrays_bytes`, and reads them from files in `folder`.
    """

    def __init__(self, tools: Tools, target: Target, folder: Path, arrays_bytes: int) -> None:
        self.folder, self.compilers = folder, compilers(tools, target, folder)
        self.interpreters = interpreters(tools, folder, arrays_bytes)

    def close(self) -> None:
        self.compilers.close()
        self.interpreters.close()


class EstimatedDevice(PredictedDevice):
    """A device that judges kernels with no NPU.

    The vendor's compiler says whether a kernel is legal, our estimate gives its time, and the
    vendor's interpreter checks its results.
    """

    source = Source.ESTIMATED

    def __init__(
        self,
        problem: Problem,
        target: Target,
        pools: VendorPools,
        seed: int,
        timeout_s: float | None,
    ) -> None:
        super().__init__(problem, target)
        self._timeout_s = timeout_s or TIMEOUT_S
        self.batch_size = max(8, 2 * min(available_cpus(), _MAX_WORKERS))
        self._compilers = pools.compilers
        self._interpreter = InterpreterCheck(
            pools.interpreters, problem, pools.folder, seed, self._timeout_s
        )
        self._estimates: dict[Nest, Outcome] = {}

    def measure(
        self, programs: Sequence[Nest], best_us: float | None, deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        """Estimate every program. Compiling is slow, so only those that could win are compiled."""
        kernels = [*map(self._kernels, programs)]
        times_us = [estimate.time_us(each, self._target.chip) for each in kernels]
        most_us = _CONTENDING * (best_us or math.inf)
        for at in (at for at, time_us in enumerate(times_us) if time_us > most_us):
            yield at, Outcome(Status.OK, self.source, (times_us[at],))
        contenders = [at for at, time_us in enumerate(times_us) if time_us <= most_us]
        calls = [([*map(_kernel, kernels[at])],) for at in contenders]
        for number, result in self._compilers.map("refusal", calls, self._timeout_s, deadline):
            at = contenders[number]
            if isinstance(result, Failure):
                outcome = Outcome(result.status, self.source, reason=result.reason)
            elif result:
                outcome = Outcome(Status.ILLEGAL, self.source, reason=result)
            else:
                outcome = Outcome(Status.OK, self.source, (times_us[at],), Verified.COMPILED)
            self._estimates[programs[at]] = outcome
            yield at, outcome

    def closing_seconds(self, best_us: float, budget_s: float) -> float:
        """The time to interpret the winner, and to take a shorter look at each runner-up."""
        return min(5 + self._problem.size_bytes / 1e8, max(0.3 * budget_s, 2.5))

    def choose(self, finalists: Sequence[Nest], seconds: float) -> dict[int, Outcome]:
        outcomes, steps = {}, int(_STEPS * min(max(seconds / 4, 0.1), 1))
        for at, program in enumerate(finalists[:_FINALISTS]):
            if program not in self._estimates:
                list(self.measure([program], None, math.inf))
            outcomes[at] = self._estimates[program]
            if outcomes[at].status is Status.OK:
                outcomes[at] = self._interpret(program, outcomes[at], steps)
            # If one finalist has timed out, the next one would too.
            if outcomes[at].status in (Status.OK, Status.TIMEOUT):
                break
        return outcomes

    def _kernels(self, program: Nest) -> list[TritonKernel]:
        return [each.at(dict(self._problem.point)) for each in launches(program, self._target)]

    def _interpret(self, program: Nest, estimated: Outcome, steps: int) -> Outcome:
        result = self._interpreter.check(self._kernels(program), steps)
        if isinstance(result, Failure):
            return Outcome(result.status, self.source, reason=result.reason)
        return replace(estimated, verified=Verified.INTERPRETER, max_error=result)


def compilers(tools: Tools, target: Target, folder: Path) -> Pool:
    spec = vendor_spec(tools, "VendorCompiler", target.chip)
    return Pool(spec, min(available_cpus(), _MAX_WORKERS), folder)


def interpreters(tools: Tools, folder: Path, arrays_bytes: int) -> Pool:
    spec = replace(vendor_spec(tools, "VendorInterpreter"), environment={"TRITON_INTERPRET": "1"})
    memory_bytes = spec.memory_bytes + 4 * arrays_bytes
    return Pool(replace(spec, raises=Status.RUN_ERROR, memory_bytes=memory_bytes), 1, folder)


def _kernel(launch: TritonKernel) -> tuple[str, tuple[str, ...], bool]:
    # The vendor's worker cannot import nltsp, so it gets the names of the types.
    types = [*(str(buffer.dtype) for buffer in launch.arguments), *["size"] * len(launch.sizes)]
    return f"{IMPORTS}\n{launch.text}", tuple(types), bool(launch.options.get("multibuffer", True))
