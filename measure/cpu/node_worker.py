"""Build and time CPU kernels on a cluster's node."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from measure.cpu.builders import Builders
from measure.cpu.device import CpuDevice
from measure.cpu.workers import CpuWorkers
from measure.device import DeviceSettings
from measure.node_worker import NodeWorker, RunSpec, in_order
from nltsp.ir.program import Program
from nltsp.outcome import Failure, Outcome
from nltsp.runtime.cpu.linking import BuiltLibrary


class CpuBuilding(NodeWorker):
    def __init__(self, builders: Builders) -> None:
        self._builders = builders
        builders.start()

    def start(self) -> None:
        self._builders.wait_until_ready()

    def build(self, number: int, programs: Sequence[Program]) -> list[BuiltLibrary | Failure]:
        found = dict(self._builders.build(programs, final=False))
        results = [found[at] for at in range(len(programs))]
        return [each if isinstance(each, Failure) else each.take() for each in results]

    def close(self) -> None:
        self._builders.close()


class CpuTiming(CpuBuilding):
    def __init__(self, spec: RunSpec, folder: Path) -> None:
        settings = spec.seed, spec.timeout_s, spec.cold_bytes
        self._workers = CpuWorkers(spec.problems, spec.target, DeviceSettings(folder, *settings))
        super().__init__(self._workers.builders)

    def start(self) -> None:
        super().start()
        self._workers.start().wait_until_ready()

    def measure(
        self,
        number: int,
        programs: Sequence[Program],
        binaries: Sequence[Any],
        best_us: float | None,
    ) -> list[Outcome]:
        with self._device(number, programs, binaries) as device:
            return in_order(device.measure(programs, best_us, math.inf))

    def race(
        self, number: int, finalists: Sequence[Program], binaries: Sequence[Any], seconds: float
    ) -> tuple[dict[int, Outcome], BuiltLibrary | None]:
        """Compare the finalists.

        Returns their outcomes, as `choose` does, and the winner's library.
        """
        with self._device(number, finalists, binaries) as device:
            outcomes = device.choose(finalists, seconds)
            winners = [finalists[at] for at, outcome in outcomes.items() if outcome.latency_us]
            return outcomes, device.library(winners[0]) if winners else None

    def survey(
        self, number: int, programs: Sequence[Program], rounds: int, seed: int
    ) -> list[Outcome]:
        with self._device(number, [], []) as device:
            return device.survey(programs, rounds, seed)

    def close(self) -> None:
        self._workers.close()

    @contextmanager
    def _device(
        self, number: int, programs: Sequence[Program], binaries: Sequence[BuiltLibrary | None]
    ) -> Iterator[CpuDevice]:
        device = CpuDevice(self._workers, number)
        for program, binary in zip(programs, binaries, strict=True):
            if binary:
                device.adopt(program, binary)
        yield device
        device.forget()
