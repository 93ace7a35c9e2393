"""The agent that runs on a node for one tuner, with its workers and their leases."""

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
    """A hold on a node's resources. `device` is the GPU or NPU that Ray gave, or "" for CPUs."""

    granted: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    device: str = ""


class NodeAgent:
    """A node's Ray actor. It holds no resources, so its workers can stay warm between leases.

    Its methods run in threads. Each `NodeWorker` is used by one thread at a time, because Ray
    leases a device to only one holder.
    """

    def __init__(self) -> None:
        self._leases: dict[str, _Lease] = {}
        self._workers: dict[str, NodeWorker] = {}
        self._kept = ExitStack()

    def survey(self, request: HardwareRequest, count: int) -> NodeHardware:
        self._hardware = survey(request, count)
        return self._hardware

    def take(self, spec: RunSpec, times: bool) -> bool:
        """Serve this run from now on. Returns whether this node can build its kernels."""
        self.clear()
        self._spec, self._times = spec, times
        self._folder = self._kept.enter_context(scratch_folder())
        return device_kind(spec.target.kind).can_build(spec.target)

    def hold(self, token: str, device: str) -> None:
        """Block until the tuner releases the lease.

        The Ray task that has the resources calls this.
        """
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
        """Call a method of the lease's `NodeWorker`. Its name and arguments come pickled."""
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
