"""The processes that build and time programs on this CPU, for one problem or for many."""

from collections.abc import Sequence

import psutil

from measure.checks.verify import Problem
from measure.cpu.builders import UNWANTED, Builders
from measure.cpu.run import CACHED_BYTES
from measure.device import DeviceSettings
from measure.workers.pool import GROWTH_BYTES, Pool, WorkerSpec
from nltsp.ir.chips.cpu import pinning
from nltsp.ir.target import Target


class CpuWorkers:
    """The build workers and the timing worker. They start at once, unless they `may_be_idle`."""

    def __init__(
        self, problems: Sequence[Problem], target: Target, settings: DeviceSettings
    ) -> None:
        self._folder, seed, cold_bytes = settings.folder, settings.seed, settings.cold_bytes
        self.problems, self.timeout_s = problems, settings.timeout_s
        self.builders = Builders(target.chip, settings.folder, settings.timeout_s)
        growth_bytes = GROWTH_BYTES
        if len(problems) > 1:
            growth_bytes += CACHED_BYTES + cold_bytes
        self._running = WorkerSpec(
            "measure.cpu.run:Runners",
            (problems, self.builders.runtime.library, target.cores, seed, cold_bytes),
            memory_bytes=psutil.virtual_memory().available,
            blocked=UNWANTED[:1] if any(each.has_bfloat16 for each in problems) else UNWANTED,
            environment=pinning(target),
            growth_bytes=growth_bytes,
        )
        self._runner: Pool | None = None
        if not settings.may_be_idle:
            self.start()

    def start(self) -> Pool:
        """Start any workers that have not started, and give the one that times."""
        self.builders.start()
        self._runner = self._runner or Pool(self._running, 1, self._folder)
        return self._runner

    def close(self) -> None:
        self.builders.close()
        if self._runner:
            self._runner.close()
