"""A Ray cluster as a remote backend: the group of nodes that measures, and their slots."""

from __future__ import annotations

import functools
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from measure.checks.verify import Problem
from measure.cluster import ray_calls
from measure.cluster.agent import NodeAgent
from measure.cluster.device import ClusterDevice, CpuClusterDevice
from measure.cluster.dispatcher import Call, Dispatcher, SlotLostError
from measure.cluster.hardware import (
    HardwareRequest,
    NodeHardware,
    chosen_group,
    described,
    resource_of,
)
from measure.cluster.nodes import LOOK_S, ClusterNode, Nodes
from measure.device import DeviceSettings
from measure.kinds import device_kind
from measure.node_worker import RunSpec
from nltsp.errors import InputError, TuningError
from nltsp.outcome import Source

logger = logging.getLogger(__name__)

_LEAVE_S = 4.0


@contextmanager
def open_cluster(
    address: object, request: HardwareRequest, agent: type = NodeAgent
) -> Iterator[Cluster]:
    address = _checked(address)
    kind = device_kind(request.kind)
    chip = request.chip and kind.chip_named(request.chip)
    with ray_calls.connected(address), closing(Cluster(request, agent)) as cluster:
        cluster.choose_group(chip, address)
        yield cluster


def _checked(given: object) -> str:
    address = str(given).strip().rstrip("/")
    if address.lower() == "auto":
        return "auto"
    found = re.fullmatch(r"(?i:ray://)([\w.-]{1,253}|\[[\w:.%]{2,60}\])(?::([0-9]{1,5}))?", address)
    with suppress(ValueError):
        if (
            found
            and urlsplit(f"//{found[1]}").hostname
            and 0 < (port := int(found[2] or ray_calls.CLIENT_PORT)) < 1 << 16
        ):
            return f"ray://{found[1]}:{port}"
    raise InputError(
        f"--cluster {address!r:.100} is not an address. Pass ray://HOST:{ray_calls.CLIENT_PORT}, "
        "or auto on a machine of the cluster."
    )


@dataclass(eq=False)
class _NodeSlot:
    name: str
    builds: int
    times: bool
    cores: frozenset[str]
    node: ClusterNode
    resource: str
    group: _ClusterDevices

    def hold(self) -> AbstractContextManager[Call]:
        amount = 1 if self.resource != "CPU" else self.node.cpus if self.times else self.builds
        return self.node.remote.leased(self.resource, amount, lambda: self.group.is_over)


class _ClusterDevices:
    def __init__(self, spec: RunSpec, like: NodeHardware) -> None:
        self.dispatcher, self.is_over = Dispatcher(), False
        self._spec, self._like, self._nodes = spec, like, set[ClusterNode]()
        self._kind = device_kind(spec.target.kind)
        # Whether the CPUs that build a kernel may also time it.
        self._times_on_cpus = self._kind.noun == "CPU"

    def device(self, number: int) -> ClusterDevice:
        target, devices = self._spec.target, self._like.devices
        kind = CpuClusterDevice if self._times_on_cpus else ClusterDevice
        source = devices.source if devices else Source.MEASURED
        return kind(self.dispatcher, number, target, source, self.close)

    def add_node(self, node: ClusterNode) -> None:
        if node not in self._nodes and node.hardware.done() and not node.lost:
            self._nodes = {each for each in self._nodes if not each.lost} | {node}
            threading.Thread(target=self._add_slots, args=(node,), daemon=True).start()

    def close(self) -> None:
        self.is_over = True
        self.dispatcher.end()

    def _add_slots(self, node: ClusterNode) -> None:
        target, hardware = self._spec.target, node.hardware.result()
        times = bool(hardware.target and hardware.target.identity == target.identity)
        try:
            can_build = node.remote.call("take", self._spec, times)
        except (SlotLostError, TuningError) as error:
            node.lose(str(error))
            return
        on_cpu = self._times_on_cpus
        can_build &= not on_cpu or hardware.machine == self._like.machine
        slots = []
        if can_build and (builds := min(int(node.cpus), self._kind.max_builders)):
            slots.append(
                _NodeSlot(node.name, builds, times and on_cpu, hardware.cores, node, "CPU", self)
            )
        if times and not on_cpu:
            resource = resource_of(target.kind)
            for _ in range(hardware.count):
                slots.append(_NodeSlot(node.name, 0, True, frozenset(), node, resource, self))
        for slot in slots:
            self.dispatcher.add(slot, node.lose)


class Cluster:
    """A connected cluster.

    A thread watches for new nodes, and adds their slots to the current run.
    """

    cross_compiles = False

    def __init__(self, request: HardwareRequest, agent: type) -> None:
        self._request, self._nodes = request, Nodes(request, agent)
        self._group: _ClusterDevices | None = None
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def choose_group(self, chip: str | None, address: str) -> None:
        choose = functools.partial(chosen_group, request=self._request, chip=chip)
        found = self._nodes.survey(lambda so_far: isinstance(choose(so_far), NodeHardware))
        if isinstance(like := choose(found), str):
            raise InputError(f"the cluster at {address} cannot be used: {like}")
        assert like.target
        self._like, self.target = like, like.target
        targets = [(each.target, each.count) for each in found if each.target]
        count = sum(n for target, n in targets if target.identity == self.target.identity)
        self.about = f"{count} × {self.target.device} in the cluster"
        self.about += f" ({like.devices.versions})" if like.devices else ""
        others = {described(t) for t, _ in targets if t.identity != self.target.identity}
        if others and not self._request.device:
            logger.warning(
                "The cluster's other devices time nothing in this run: %s. "
                "Choose among them with --cluster-device.",
                "; ".join(sorted(others)),
            )
        self._watcher.start()

    def open(self, problems: Sequence[Problem], settings: DeviceSettings) -> _ClusterDevices:
        spec = RunSpec(
            problems, self.target, settings.seed, settings.timeout_s, settings.cold_bytes
        )
        self._group = group = _ClusterDevices(spec, self._like)
        self._add_nodes()
        return group

    def close(self) -> None:
        self._closed.set()
        self._nodes.close()
        if self._watcher.is_alive():
            self._watcher.join(_LEAVE_S)

    def _watch(self) -> None:
        while not self._closed.wait(LOOK_S):
            try:
                self._add_nodes()
            except TuningError as error:
                if self._group:
                    self._group.dispatcher.end(str(error))

    def _add_nodes(self) -> None:
        nodes = self._nodes.look()
        with self._lock:
            if self._group and not self._group.is_over:
                for node in nodes.values():
                    self._group.add_node(node)
