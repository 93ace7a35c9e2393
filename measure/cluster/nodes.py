"""A cluster's nodes as they come and go, each with an agent."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress

from measure.cluster import ray_calls
from measure.cluster.dispatcher import PATIENCE_S, SlotLostError
from measure.cluster.hardware import HardwareRequest, NodeHardware, release, resource_of
from nltsp.errors import TuningError

logger = logging.getLogger(__name__)

LOOK_S, _MAX_PAUSE_S = 1.0, 60.0
# A node that is slower than this to describe itself is not waited for, if the others will do.
_STRAGGLING_S, _SURVEY_S = 20.0, 360.0
_CLEAR_S = 2.0


class ClusterNode:
    """One node and its agent.

    `hardware` is known once the agent has started. The node `is_unheard` if it was lost before
    that.
    """

    def __init__(
        self, request: HardwareRequest, agent: type, key: str, name: str, has: Mapping[str, float]
    ):
        self.name, self.cpus = name, has.get("CPU", 0)
        count = int(has.get(resource_of(request.kind), 0))
        self.hardware, self.lost, self.is_unheard = Future[NodeHardware](), "", False
        self.remote = ray_calls.RemoteAgent(agent, key, threads=8 + 4 * count)
        threading.Thread(target=self._survey, args=(request, count), daemon=True).start()

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        self.remote.end()

    def clear(self) -> None:
        with suppress(SlotLostError, TuningError):
            self.remote.call("clear", seconds=_CLEAR_S)
        self.remote.end()
        self.remote.settle()

    def _survey(self, request: HardwareRequest, count: int) -> None:
        try:
            found = self.remote.call("survey", request, count, seconds=_SURVEY_S)
            if found.release != release():
                raise TuningError(f"it has {found.release}. Install {release()} there.")
            self.hardware.set_result(found)
        except (SlotLostError, TuningError) as error:
            self.is_unheard = isinstance(error, SlotLostError)
            self.lose(str(error))
            self.hardware.set_result(NodeHardware(self.name, "", "", frozenset(), reason=self.lost))


class Nodes:
    """The cluster's nodes that have CPUs, or devices of the requested kind."""

    def __init__(self, request: HardwareRequest, agent: type) -> None:
        self._request, self._agent = request, agent
        self._nodes: dict[str, ClusterNode] = {}
        self._retries: dict[str, tuple[float, float]] = {}
        self._is_closed, self._lock = False, threading.Lock()

    def look(self) -> dict[str, ClusterNode]:
        """The current nodes, by Ray's id.

        A new node gets an agent. A node that has lost its agent gets another after a pause.
        """
        alive, now = ray_calls.nodes(), time.monotonic()
        with self._lock:
            if self._is_closed:
                return {}
            for key, node in [*self._nodes.items()]:
                if key not in alive or node.lost:
                    node.lose("it has left")
                    logger.warning("Going on without the node %s: %s", node.name, node.lost)
                    del self._nodes[key]
                    pause = min(2 * self._retries.get(key, (0, 0.5))[1], _MAX_PAUSE_S)
                    self._retries[key] = now + pause, pause
            self._retries = {key: each for key, each in self._retries.items() if key in alive}
            for key, (name, has) in alive.items():
                is_useful = has.get("CPU") or has.get(resource_of(self._request.kind))
                if key not in self._nodes and is_useful and now >= self._retries.get(key, (0,))[0]:
                    with suppress(SlotLostError, TuningError):
                        self._nodes[key] = ClusterNode(self._request, self._agent, key, name, has)
            return dict(self._nodes)

    def survey(self, will_do: Callable[[list[NodeHardware]], bool]) -> list[NodeHardware]:
        """The nodes' hardware.

        Until `will_do` accepts it, this also waits for new agents on nodes that were lost unheard.
        """
        start, asked = time.monotonic(), dict[str, ClusterNode]()
        while True:
            waited_s = time.monotonic() - start
            if is_patient := waited_s < PATIENCE_S:
                for key, node in self.look().items():
                    if key not in asked or asked[key].is_unheard:
                        asked[key] = node
            answers = [node.hardware for node in asked.values()]
            done, pending = wait(answers, LOOK_S)
            found = [answer.result() for answer in answers if answer in done]
            if will_do(found) and (not pending or waited_s > _STRAGGLING_S):
                return found
            if not pending:
                if not (is_patient and any(node.is_unheard for node in asked.values())):
                    return found
                time.sleep(LOOK_S)

    def close(self) -> None:
        with self._lock:
            self._is_closed, nodes = True, [*self._nodes.values()]
        clearing = [threading.Thread(target=node.clear, daemon=True) for node in nodes]
        for thread in clearing:
            thread.start()
        end = time.monotonic() + 3 * _CLEAR_S
        for thread in clearing:
            thread.join(max(end - time.monotonic(), 0))
        for node in nodes:
            node.remote.is_ended = True
