"""A real Ray cluster on this machine, for tests, benchmarks and the soak.

Ray's head asks cloud metadata addresses as it starts, and whoever reaches it can run code. So it is
started only in a network namespace that has nothing but loopback.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

ADDRESS = "ray://127.0.0.1:10001"
_ISOLATED = "NLTSP_ISOLATED"
_READY = "will now block"
_START_S, _STORE_BYTES = 120.0, 100 << 20
# gRPC's handlers for a fork abort some of the servers that the head forks for its clients.
_ON_NODES = {"PYTHONUNBUFFERED": "1", "GRPC_ENABLE_FORK_SUPPORT": "0"}
_HEAD = (
    "-m ray.scripts.scripts start --head --block --include-dashboard=false "
    "--node-ip-address=127.0.0.1"
)


def isolate() -> None:
    """Run this program again in such a namespace, with mounts and processes of its own too.

    A shell is the first process there, and reaps the orphans. When it ends, all the others end.
    """
    if os.environ.pop(_ISOLATED, None) is None:
        os.environ[_ISOLATED] = "1"
        own = "--net --mount --pid --fork --mount-proc --kill-child"
        if os.geteuid():
            own += " --user --map-root-user"
        shell = "sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && "$@"; exit $?', "sh"
        os.execvp("unshare", ["unshare", *own.split(), *shell, sys.executable, *sys.orig_argv[1:]])


def _interfaces(prefix: Sequence[str]) -> list[str]:
    table = subprocess.check_output([*prefix, "cat", "/proc/net/dev"], text=True)
    return [line.partition(":")[0].strip() for line in table.splitlines()[2:]]


class LocalCluster:
    """A Ray cluster in a namespace, which `prefix` enters. Its clients need the `environment`."""

    def __init__(self, prefix: Sequence[str] = ()) -> None:
        if _interfaces(prefix) != ["lo"]:
            raise RuntimeError("Ray is started only where there is nothing but loopback.")
        # A socket's path must be short.
        self._prefix, self._folder = prefix, Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self.nodes: list[psutil.Popen] = []
        self.environment = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(self._folder),
            "RAY_raylet_start_wait_time_s": str(int(_START_S)),
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_failure_threshold": "3",
        }

    def start(
        self, cpus: int = 1, gpus: int = 0, npus: int = 0, core: int | None = None, **variables: str
    ) -> psutil.Popen:
        """Start one more node, pinned to `core` if that is given. The first node is the head."""
        command = [__file__, *map(str, (cpus, gpus, npus))]
        if not self.nodes:
            command = [*_HEAD.split(), f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
            command += [f'--resources={{"NPU": {npus}}}', f"--object-store-memory={_STORE_BYTES}"]
        cores = sorted(os.sched_getaffinity(0))
        pinned = [] if core is None else ["taskset", "-c", str(cores[core % len(cores)])]
        words = [*self._prefix, *pinned, sys.executable, *command]
        variables = os.environ | self.environment | _ON_NODES | variables
        with tempfile.NamedTemporaryFile(dir=self._folder) as log:
            node = psutil.Popen(words, stdout=log, stderr=log, env=variables)
            self.nodes.append(node)
            end = time.monotonic() + _START_S
            while _READY not in (said := Path(log.name).read_text()):
                if node.poll() is not None or time.monotonic() > end:
                    raise RuntimeError(f"Ray did not start: {said}")
                time.sleep(0.1)
        return node

    def kill(self, node: psutil.Popen) -> None:
        """Kill a node and all its processes, as a power cut would."""
        self.nodes.remove(node)
        with suppress(psutil.NoSuchProcess):
            for process in [node, *node.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        node.wait()

    def close(self) -> None:
        for node in self.nodes[::-1]:
            self.kill(node)
        shutil.rmtree(self._folder, ignore_errors=True)


def _be_a_node(cpus: int, gpus: int, npus: int) -> None:
    """Run a node as `ray.cluster_utils` does, because `ray start` adds none on loopback."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    sizes = {"num_cpus": cpus, "num_gpus": gpus, "object_store_memory": _STORE_BYTES}
    ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    where = {"gcs_address": "127.0.0.1:6379", "node_ip_address": "127.0.0.1"}
    Node(RayParams(resources={"NPU": npus}, **sizes, **ports, **where), head=False)
    print(f"This node {_READY}.")
    signal.pause()


if __name__ == "__main__":
    _be_a_node(*map(int, sys.argv[1:]))
