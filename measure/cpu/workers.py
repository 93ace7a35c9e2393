"""The processes that build and time programs on this CPU, for one problem or for many."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from measure.checks.verify import Problem
from measure.cpu.run import CACHED_BYTES, LibraryFile
from measure.device import DeviceSettings
from measure.workers.pool import GROWTH_BYTES, Pool, WorkerSpec
from nltsp.cpus import available_cpus
from nltsp.errors import TuningError
from nltsp.ir.chips.cpu import pinning
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Status
from nltsp.runtime.cpu.linking import linked
from nltsp.runtime.cpu.toolchain import Runtime, Toolchain
from nltsp.runtime.plan import Plan

MAX_BUILDERS = 8
_BUILD_TIMEOUT_S = 30.0
# TVM imports these if it can, which takes three quarters of its start-up.
_UNWANTED = ("torch", "ml_dtypes")


class Builders:
    """A pool of build workers, which start at once and keep their files in `folder`.

    `timeout_s` can only raise the time limit of a build.
    """

    def __init__(
        self, chip: str, folder: Path, timeout_s: float | None, toolchain: Toolchain | None = None
    ) -> None:
        self.folder, self.count = folder, min(available_cpus(), MAX_BUILDERS)
        self.runtime = Runtime.compile(folder, toolchain)
        self._timeout_s = max(timeout_s or 0, _BUILD_TIMEOUT_S)
        self._compiled: dict[Program, Plan] = {}
        self._libraries = 0
        arguments = (chip, self.runtime, folder)
        spec = WorkerSpec(
            "measure.cpu.build:CpuBuilder", arguments, Status.BUILD_ERROR, blocked=_UNWANTED
        )
        self._pool = Pool(spec, self.count, folder)

    def build(
        self, programs: Sequence[Program], final: bool, deadline: float = math.inf
    ) -> Iterator[tuple[int, LibraryFile | Failure]]:
        """Yield each program's position and library as it finishes. See `CpuBuilder.build`."""
        calls = [(program, self.new_path(), final) for program in programs]
        for at, result in self._pool.map("build", calls, self._timeout_s, deadline):
            yield (
                at,
                result if isinstance(result, Failure) else LibraryFile(calls[at][1], result, final),
            )

    def compiled(self, programs: Sequence[Program]) -> list[Plan]:
        """Compile programs to object files, reusing those of trials, and return their plans."""
        new = [each for each in dict.fromkeys(programs) if each not in self._compiled]
        calls = [(program,) for program in new]
        for at, result in self._pool.map("compile", calls, self._timeout_s, math.inf):
            if isinstance(result, Failure):
                raise TuningError(f"a kernel could not be built: {result.reason}")
            self._compiled[new[at]] = result
        return [self._compiled[program] for program in programs]

    def library(self, programs: Sequence[Program]) -> tuple[bytes, list[Plan]]:
        """One library of all these programs, and the plan by which to call each."""
        plans, path = self.compiled(programs), self.folder / "network.so"
        failure = self._pool.call("link", plans, path, timeout_s=self._timeout_s * len(plans))
        if isinstance(failure, Failure):
            raise TuningError(f"the kernels could not be linked: {failure.reason}")
        return path.read_bytes(), [linked(plan, at) for at, plan in enumerate(plans)]

    def new_path(self) -> Path:
        """A new path for a library, because the loader takes two of one path for the same."""
        self._libraries += 1
        return self.folder / f"{self._libraries}.so"

    def wait_until_ready(self, deadline: float = math.inf) -> None:
        self._pool.wait_until_ready(deadline)

    def close(self) -> None:
        self._pool.close()


class CpuWorkers:
    """The build workers and the timing worker, which start at once."""

    def __init__(
        self, problems: Sequence[Problem], target: Target, settings: DeviceSettings
    ) -> None:
        folder, seed, cold_bytes = settings.folder, settings.seed, settings.cold_bytes
        self.problems, self.timeout_s = problems, settings.timeout_s
        self.builders = Builders(target.chip, folder, settings.timeout_s)
        growth_bytes = GROWTH_BYTES
        if len(problems) > 1:
            growth_bytes += CACHED_BYTES + cold_bytes
        running = WorkerSpec(
            "measure.cpu.run:Runners",
            (problems, self.builders.runtime.library, target.cores, seed, cold_bytes),
            memory_bytes=psutil.virtual_memory().available,
            blocked=_UNWANTED[:1] if any(each.has_bfloat16 for each in problems) else _UNWANTED,
            environment=pinning(target),
            growth_bytes=growth_bytes,
        )
        self.runner = Pool(running, 1, folder)

    def close(self) -> None:
        self.builders.close()
        self.runner.close()
