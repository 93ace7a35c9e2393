"""What runs on a node for one tuner: its workshops, and the leases under which they are used."""

import pickle
import tempfile
import threading
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measure.cluster.hardware import NodeHardware, Wish, survey
from measure.cluster.workshops import AcceleratorTiming
from measure.kinds import device_kind
from measure.workshop import Order, Worker
from nltsp.scratch import scratch_folder


@dataclass
class _Lease:
    """`device` is the GPU or NPU that Ray gave, or nothing for the node's CPUs."""

    granted: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    device: str = ""


class NodeAgent:
    """An actor that holds no resources, so that its workers stay warm while others use the node.

    Its methods run in threads. A workshop has only one at a time, for Ray leases a device once.
    """

    def __init__(self) -> None:
        self._leases: dict[str, _Lease] = {}
        self._workshops: dict[str, Worker] = {}
        self._kept = ExitStack()

    def survey(self, wish: Wish, count: int) -> NodeHardware:
        self._hardware = survey(wish, count)
        return self._hardware

    def take(self, order: Order, times: bool) -> bool:
        """Serve this order from now on. Returns whether it can build for it."""
        self.clear()
        self._order, self._times = order, times
        self._folder = self._kept.enter_context(scratch_folder())
        return device_kind(order.target.kind).can_build(order.target)

    def hold(self, token: str, device: str) -> None:
        """For the task that has the resources. It returns when the tuner lets go."""
        lease = self._lease(token)
        lease.device = device
        lease.granted.set()
        lease.released.wait()
        del self._leases[token]

    def granted(self, token: str, seconds: float) -> bool:
        return self._lease(token).granted.wait(seconds)

    def release(self, token: str) -> None:
        self._lease(token).released.set()

    def call(self, token: str, packed: bytes) -> Any:
        """A workshop's method and its arguments come pickled."""
        method, *arguments = pickle.loads(packed)
        device, workshops = self._leases[token].device, self._workshops
        if device not in workshops:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            workshop = self.workshop(self._order, folder, device)
            workshops[device] = self._kept.enter_context(closing(workshop))
        return getattr(workshops[device], method)(*arguments)

    def workshop(self, order: Order, folder: Path, device: str) -> Worker:
        if device:
            assert self._hardware.devices
            return AcceleratorTiming(order, folder, self._hardware.devices, device)
        return device_kind(order.target.kind).workshop(order, folder, self._times)

    def clear(self) -> None:
        self._workshops = {}
        self._kept.close()

    def _lease(self, token: str) -> _Lease:
        return self._leases.setdefault(token, _Lease())
