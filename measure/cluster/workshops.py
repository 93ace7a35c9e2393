"""The local harness, as a station uses it. This runs on a node, in its agent."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from measure.checks.verify import Problem
from measure.cpu.device import CpuDevice
from measure.cpu.run import BuiltLibrary
from measure.cpu.workers import Builders, CpuWorkers
from measure.device import PeerTimes
from measure.sources import source_of
from measure.workers.carried import carry_code
from measure.workers.discovery import Devices
from measure.workers.remote import Workers, device_pools
from measure.workers.remote_device import RemoteDevice
from nltsp.ir.nest import Nest
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Outcome
from nltsp.runtime.cpu.interface import Interface
from nltsp.runtime.gpu.compilers import GpuCompiler

Library = tuple[bytes, Interface]


@dataclass(frozen=True)
class Order:
    """All that a node must know of a run. The fields are the arguments of `CpuWorkers`."""

    problems: Sequence[Problem]
    target: Target
    seed: int
    timeout_s: float | None
    cold_bytes: int


class Worker:
    """One that builds turns programs into parcels. One that times takes them, or None for each."""

    def start(self) -> None:
        """Return once its workers are warm."""

    def close(self) -> None:
        pass


class CpuBuilding(Worker):
    def __init__(self, builders: Builders) -> None:
        self._builders = builders

    def start(self) -> None:
        self._builders.wait_until_ready()

    def build(self, number: int, programs: Sequence[Program]) -> list[Library | Failure]:
        found = dict(self._builders.build(programs, final=False))
        return [_packed(found[at]) for at in range(len(programs))]

    def close(self) -> None:
        self._builders.close()


def _packed(built: BuiltLibrary | Failure) -> Library | Failure:
    if isinstance(built, Failure):
        return built
    content = built.library.read_bytes()
    built.library.unlink()
    return content, built.interface


class CpuTiming(CpuBuilding):
    def __init__(self, order: Order, folder: Path) -> None:
        settings = order.seed, order.timeout_s, order.cold_bytes
        self._workers = CpuWorkers(order.problems, order.target, folder, *settings)
        super().__init__(self._workers.builders)

    def start(self) -> None:
        super().start()
        self._workers.runner.wait_until_ready()

    def measure(
        self,
        number: int,
        programs: Sequence[Program],
        parcels: Sequence[Any],
        best_us: float | None,
    ) -> list[Outcome]:
        with self._device(number, programs, parcels) as device:
            return _in_order(device.measure(programs, best_us, math.inf))

    def race(
        self, number: int, finalists: Sequence[Program], parcels: Sequence[Any], seconds: float
    ) -> tuple[dict[int, Outcome], Library | None]:
        """What `choose` gives, and the winner's library."""
        with self._device(number, finalists, parcels) as device:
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
        self, number: int, programs: Sequence[Program], parcels: Sequence[Library | None]
    ) -> Iterator[CpuDevice]:
        device = CpuDevice(self._workers, number)
        for program, parcel in zip(programs, parcels, strict=True):
            if parcel:
                device.adopt(program, *parcel)
        yield device
        device.forget()


class GpuBuilding(Worker):
    def __init__(self, order: Order, folder: Path) -> None:
        self._order, self._folder = order, folder
        self._compiler = GpuCompiler.find(order.target.chip, links=True)

    def build(self, number: int, programs: Sequence[Nest]) -> list[Any]:
        problem, compiler = self._order.problems[number], self._compiler
        sources = [source_of(program, problem, self._order.target) for program in programs]
        results = zip(sources, [*compiler.build_all(sources, self._folder)], strict=True)
        return [
            built if isinstance(built, Failure) else (source, compiler.taken(source, self._folder))
            for source, built in results
        ]


class AcceleratorTiming(Worker):
    """On the one GPU or NPU that has the `name` in the vendor's variable."""

    def __init__(self, order: Order, folder: Path, devices: Devices, name: str) -> None:
        carry_code(folder)
        self._order, self._folder, self._devices = order, folder, dict[int, RemoteDevice]()
        one = replace(devices, count=1)
        self._workers = Workers(one, folder, order.timeout_s, device_pools(one, folder, name))

    def measure(
        self, number: int, programs: Sequence[Nest], parcels: Sequence[Any], best_us: float | None
    ) -> list[Outcome]:
        with self._workers.adopted([*filter(None, parcels)]):
            return _in_order(self._device(number).measure(programs, best_us, math.inf))

    def choose(
        self, number: int, finalists: Sequence[Nest], parcels: Sequence[Any], seconds: float
    ) -> dict[int, Outcome]:
        with self._workers.adopted([*filter(None, parcels)]):
            return self._device(number).choose(finalists, seconds)

    def peer_us(self, number: int, operators: Sequence[str]) -> PeerTimes | None:
        return self._device(number).peer_us(operators)

    def close(self) -> None:
        self._workers.close()

    def _device(self, number: int) -> RemoteDevice:
        if number not in self._devices:
            order, folder = self._order, self._folder / str(number)
            settings = order.target, self._workers, folder, order.seed
            self._devices[number] = RemoteDevice(order.problems[number], *settings)
        return self._devices[number]


def _in_order(outcomes: Iterator[tuple[int, Outcome]]) -> list[Outcome]:
    return [outcome for _, outcome in sorted(outcomes, key=lambda pair: pair[0])]
