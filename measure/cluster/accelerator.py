"""Time kernels on a GPU or an NPU that Ray has leased. This runs on a node, in its agent."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from measure.device import PeerTimes
from measure.kinds import accelerator_of
from measure.node_worker import NodeWorker, RunSpec, in_order
from measure.workers.carried import carry_code
from measure.workers.discovery import Devices
from measure.workers.remote import Workers, device_pools
from measure.workers.remote_device import RemoteDevice
from nltsp.ir.nest import Nest
from nltsp.outcome import Outcome


class AcceleratorTiming(NodeWorker):
    """Times kernels on one GPU or NPU, which `name` selects in the vendor's device variable."""

    def __init__(self, spec: RunSpec, folder: Path, devices: Devices, name: str) -> None:
        carry_code(folder)
        self._spec, self._folder, self._devices = spec, folder, dict[int, RemoteDevice]()
        one = replace(devices, count=1)
        self._workers = Workers(one, folder, spec.timeout_s, device_pools(one, folder, name))

    def measure(
        self, number: int, programs: Sequence[Nest], binaries: Sequence[Any], best_us: float | None
    ) -> list[Outcome]:
        with self._workers.adopted([*filter(None, binaries)]):
            return in_order(self._device(number).measure(programs, best_us, math.inf))

    def choose(
        self, number: int, finalists: Sequence[Nest], binaries: Sequence[Any], seconds: float
    ) -> dict[int, Outcome]:
        with self._workers.adopted([*filter(None, binaries)]):
            return self._device(number).choose(finalists, seconds)

    def peer_us(self, number: int, operators: Sequence[str]) -> PeerTimes | None:
        return self._device(number).peer_us(operators)

    def close(self) -> None:
        self._workers.close()

    def _device(self, number: int) -> RemoteDevice:
        if number not in self._devices:
            spec, folder = self._spec, self._folder / str(number)
            settings = spec.target, self._workers, folder, spec.seed
            accelerator = accelerator_of(spec.target.kind)
            self._devices[number] = RemoteDevice(accelerator, spec.problems[number], *settings)
        return self._devices[number]
