"""What runs on a node for one tuner: its workers, and the leases under which they are used."""

import pickle
import tempfile
import threading
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measure.cluster.accelerator import AcceleratorTiming
from measure.cluster.hardware import HardwareRequest, NodeHardware, survey
from measure.kinds import device_kind
from measure.node_worker import NodeWorker, RunSpec
from nltsp.scratch import scratch_folder


@dataclass
class _Lease:
    """`device` is the GPU or NPU that Ray gave, or nothing for the node's CPUs."""

    granted: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    device: str = ""


class NodeAgent:
    """An actor that holds no resources, so that its workers stay warm while others use the node.

    Its methods run in threads. A node_worker has only one at a time, for Ray leases a device once.
    """

    def __init__(self) -> None:
        self._leases: dict[str, _Lease] = {}
        self._workers: dict[str, NodeWorker] = {}
        self._kept = ExitStack()

    def survey(self, request: HardwareRequest, count: int) -> NodeHardware:
        self._hardware = survey(request, count)
        return self._hardware

    def take(self, spec: RunSpec, times: bool) -> bool:
        """Serve this spec from now on. Returns whether it can build for it."""
        self.clear()
        self._spec, self._times = spec, times
        self._folder = self._kept.enter_context(scratch_folder())
        return device_kind(spec.target.kind).can_build(spec.target)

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
        """A node_worker's method and its arguments come pickled."""
        method, *arguments = pickle.loads(packed)
        device, workers = self._leases[token].device, self._workers
        if device not in workers:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            node_worker = self.node_worker(self._spec, folder, device)
            workers[device] = self._kept.enter_context(closing(node_worker))
        return getattr(workers[device], method)(*arguments)

    def node_worker(self, spec: RunSpec, folder: Path, device: str) -> NodeWorker:
        if device:
            assert self._hardware.devices
            return AcceleratorTiming(spec, folder, self._hardware.devices, device)
        return device_kind(spec.target.kind).node_worker(spec, folder, self._times)

    def clear(self) -> None:
        self._workers = {}
        self._kept.close()

    def _lease(self, token: str) -> _Lease:
        return self._leases.setdefault(token, _Lease())
