"""A Ray cluster as a site: its nodes as they come and go, and their stations for each run."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from measure.accelerators import named_target
from measure.cluster import rays
from measure.cluster.agent import Agent
from measure.cluster.device import CpuFarmDevice, FarmDevice
from measure.cluster.farm import Call, Farm, StationLostError
from measure.cluster.hardware import Hardware, Wish, chosen_group, described, release, resource_of
from measure.cluster.workshops import Order
from measure.cpu.chips import CHIPS
from measure.cpu.workers import MAX_BUILDERS
from measure.remote import MAX_COMPILERS
from measure.verify import Problem
from nltsp.errors import InputError, TuningError, unknown
from nltsp.outcome import Source

logger = logging.getLogger(__name__)

_WATCH_S, _MAX_PAUSE_S = 1.0, 60.0
# A node that is slower than this to describe itself has no say in the choice of a group.
_STRAGGLING_S, _SURVEY_S = 20.0, 360.0
_CLEAR_S = 2.0


@contextmanager
def open_cluster(address: object, wish: Wish, agent: type = Agent) -> Iterator[Cluster]:
    address = _checked(address)
    if wish.kind == "cpu" and wish.chip and wish.chip not in CHIPS:
        raise unknown("CPU chip", wish.chip, CHIPS)
    chip = wish.chip and (
        wish.chip if wish.kind == "cpu" else named_target(wish.kind, wish.chip).chip
    )
    with rays.connected(address), closing(Cluster(wish, agent)) as cluster:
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
            and 0 < (port := int(found[2] or rays.CLIENT_PORT)) < 1 << 16
        ):
            return f"ray://{found[1]}:{port}"
    raise InputError(
        f"--cluster {address!r:.100} is no address. Pass ray://HOST:{rays.CLIENT_PORT}, "
        "or auto on a machine of the cluster."
    )


class _Node:
    """`hardware` is known once its agent has started."""

    def __init__(self, cluster: Cluster, key: str, name: str, resources: Mapping[str, float]):
        self.name, self.cpus = name, resources.get("CPU", 0)
        count = int(resources.get(resource_of(cluster.wish.kind), 0))
        self.hardware, self.lost = Future[Hardware](), ""
        self.remote = rays.Remote(cluster.agent, key, threads=8 + 4 * count)
        threading.Thread(target=self._survey, args=(cluster.wish, count), daemon=True).start()

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        self.remote.end()

    def _survey(self, wish: Wish, count: int) -> None:
        try:
            found = self.remote.call("survey", wish, count, seconds=_SURVEY_S)
            if found.release != release():
                raise TuningError(f"it has {found.release}. Install {release()} there.")
            self.hardware.set_result(found)
        except (StationLostError, TuningError) as error:
            self.lose(str(error))
            self.hardware.set_result(Hardware(self.name, "", "", frozenset(), reason=str(error)))


@dataclass(eq=False)
class _Station:
    name: str
    builds: int
    times: bool
    cores: frozenset[str]
    node: _Node
    resource: str
    bench: _Bench

    def hold(self) -> AbstractContextManager[Call]:
        amount = 1 if self.resource != "CPU" else self.node.cpus if self.times else self.builds
        return self.node.remote.leased(self.resource, amount, lambda: self.bench.is_over)


class _Bench:
    def __init__(self, order: Order, like: Hardware) -> None:
        self.farm, self.is_over = Farm(), False
        self._order, self._like, self._nodes = order, like, set[_Node]()

    def device(self, number: int) -> FarmDevice:
        target, devices = self._order.target, self._like.devices
        kind = CpuFarmDevice if target.kind == "cpu" else FarmDevice
        source = devices.source if devices else Source.MEASURED
        return kind(self.farm, number, target, source, self.close)

    def employ(self, node: _Node) -> None:
        if node not in self._nodes and node.hardware.done() and not node.lost:
            self._nodes = {each for each in self._nodes if not each.lost} | {node}
            threading.Thread(target=self._add_stations, args=(node,), daemon=True).start()

    def close(self) -> None:
        self.is_over = True
        self.farm.end()

    def _add_stations(self, node: _Node) -> None:
        target, hardware = self._order.target, node.hardware.result()
        times = bool(hardware.target and hardware.target.identity == target.identity)
        try:
            can_build = node.remote.call("take", self._order, times)
        except (StationLostError, TuningError) as error:
            node.lose(str(error))
            return
        on_cpu = target.kind == "cpu"
        can_build &= not on_cpu or hardware.machine == self._like.machine
        stations = []
        if can_build and (builds := min(int(node.cpus), MAX_BUILDERS if on_cpu else MAX_COMPILERS)):
            stations.append(
                _Station(node.name, builds, times and on_cpu, hardware.cores, node, "CPU", self)
            )
        if times and not on_cpu:
            resource = resource_of(target.kind)
            for _ in range(hardware.count):
                stations.append(_Station(node.name, 0, True, frozenset(), node, resource, self))
        for station in stations:
            self.farm.add(station, node.lose)


class Cluster:
    """A thread looks for new nodes, and gives one whose agent was lost another."""

    def __init__(self, wish: Wish, agent: type) -> None:
        self.wish, self.agent = wish, agent
        self._nodes: dict[str, _Node] = {}
        self._retries: dict[str, tuple[float, float]] = {}
        self._bench: _Bench | None = None
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def choose_group(self, chip: str | None, address: str) -> None:
        self._look()
        futures = [node.hardware for node in self._nodes.values()]
        done, _ = wait(futures, _STRAGGLING_S)
        if not any(each.result().target for each in done):
            done, _ = wait(futures)
        found = [each.result() for each in futures if each in done]
        if isinstance(like := chosen_group(found, self.wish, chip), str):
            raise InputError(f"the cluster at {address} is of no use: {like}")
        assert like.target
        self._like, self.target = like, like.target
        targets = [(each.target, each.count) for each in found if each.target]
        count = sum(n for target, n in targets if target.identity == self.target.identity)
        self.about = f"{count} × {self.target.device} in the cluster"
        others = {described(t) for t, _ in targets if t.identity != self.target.identity}
        if others and not self.wish.device:
            logger.warning(
                "The cluster's other devices time nothing in this run: %s. "
                "Choose among them with --cluster-device.",
                "; ".join(sorted(others)),
            )
        self._watcher.start()

    def open(
        self,
        problems: Sequence[Problem],
        folder: Path,
        seed: int,
        timeout_s: float | None,
        cold_bytes: int = 0,
    ) -> _Bench:
        order = Order(problems, self.target, seed, timeout_s, cold_bytes)
        self._bench = bench = _Bench(order, self._like)
        self._look()
        return bench

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            nodes = [*self._nodes.values()]
        ending = [threading.Thread(target=_clear, args=(node,), daemon=True) for node in nodes]
        for thread in ending:
            thread.start()
        end = time.monotonic() + 3 * _CLEAR_S
        for thread in filter(threading.Thread.is_alive, [*ending, self._watcher]):
            thread.join(max(end - time.monotonic(), 0))
        for node in nodes:
            node.remote.is_ended = True

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_S):
            try:
                self._look()
            except TuningError as error:
                if self._bench:
                    self._bench.farm.end(str(error))

    def _look(self) -> None:
        alive, now = rays.nodes(), time.monotonic()
        with self._lock:
            if self._closed.is_set():
                return
            for key, node in [*self._nodes.items()]:
                if key not in alive or node.lost:
                    node.lose("it has left")
                    logger.warning("Going on without the node %s: %s", node.name, node.lost)
                    del self._nodes[key]
                    pause = min(2 * self._retries.get(key, (0, 0.5))[1], _MAX_PAUSE_S)
                    self._retries[key] = now + pause, pause
            self._retries = {key: each for key, each in self._retries.items() if key in alive}
            for key, (name, resources) in alive.items():
                is_useful = resources.get("CPU") or resources.get(resource_of(self.wish.kind))
                if key not in self._nodes and is_useful and now >= self._retries.get(key, (0,))[0]:
                    with suppress(StationLostError, TuningError):
                        self._nodes[key] = _Node(self, key, name, resources)
            if self._bench and not self._bench.is_over:
                for node in self._nodes.values():
                    self._bench.employ(node)


def _clear(node: _Node) -> None:
    with suppress(StationLostError, TuningError):
        node.remote.call("clear", seconds=_CLEAR_S)
    node.remote.end()
    node.remote.settle()
