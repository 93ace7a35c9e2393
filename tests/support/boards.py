"""TVM's own RPC tracker and servers in a network with only loopback, and an Arm board in qemu."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from measure.rpc.board import KernelError
from measure.rpc.hardware import BoardHardware
from measure.workers.pool import Pool, WorkerSpec
from nltsp.outcome import Failure, Status
from nltsp.runtime.cpu.toolchain import Toolchain
from tests.support.namespace import Namespace
from tests.support.runs import ROOT
from tests.support.warm import WarmPools

# These are what `python -m tvm.exec.rpc_tracker` and `rpc_server` run. TVM is imported only once.
_LAUNCHER = """
import json, os, sys, threading, time
sys.modules["torch"] = sys.modules["ml_dtypes"] = None
from tvm import rpc
from tvm.rpc.server import PopenRPCServerState
from tvm.rpc.tracker import PopenTrackerServerState

for host, port, key, cpus in map(json.loads, sys.stdin):
    if os.fork():
        continue
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cpus])
    sys.stdin = None
    if key is None:
        PopenTrackerServerState(host, port, port + 1, silent=True)
    else:
        server = PopenRPCServerState(host, 9300, 9400, False, (host, port), key, silent=True)
        tracker = rpc.connect_tracker(host, port)
        while [host, server.port] not in [s["addr"] for s in tracker.summary()["server_info"]]:
            time.sleep(0.01)
    print(os.getpid(), flush=True)
    threading.Event().wait()
"""


class Farm(Namespace):
    def __init__(self, folder):
        if not importlib.util.find_spec("tornado"):
            pytest.skip("needs TVM's tracker: pip install tornado")
        super().__init__()
        self._launcher = self.start(
            [sys.executable, "-c", _LAUNCHER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(folder)},
        )
        python = *self.prefix, sys.executable, "-P"
        spec = WorkerSpec(f"{__name__}:Inside", (folder,), python=python, growth_bytes=2 << 30)
        self._inside, self._port = Pool(spec, 1, folder), 9190

    def tracker(self, *boards, host="127.0.0.1"):
        """A new one, with a board `b` on each of so many CPUs, or on all for None.

        Returns what `--rpc` takes, and the ids of the tracker and of each board's server.
        """
        self._port += 1
        servers = [(None, None), *(("b", cpus) for cpus in boards)]
        pids = [self._launch(host, self._port, key, cpus) for key, cpus in servers]
        return f"{f'[{host}]' if ':' in host else host}:{self._port}/b", *pids

    def servers(self):
        """The ids of the trackers and servers, and of all that they have forked."""
        found = set()
        for pid in self.pids():
            with suppress(psutil.NoSuchProcess):
                found |= {pid} if _LAUNCHER in psutil.Process(pid).cmdline() else set()
        assert self._launcher.pid in found
        return found

    def inside(self, function, *arguments):
        """Call a module's function in this network, from the present folder."""
        result = self._inside.call("call", Path.cwd(), function, arguments, timeout_s=300)
        assert not isinstance(result, Failure), result
        assert result[0], result[1]
        return result[1]

    def close(self):
        self._inside.close()
        super().close()
        self._launcher.communicate()

    def _launch(self, *settings):
        print(json.dumps(settings), file=self._launcher.stdin, flush=True)
        return int(self._launcher.stdout.readline())


class Inside:
    def __init__(self, folder):
        from measure.cpu import builders

        (home := folder / "warm").mkdir()
        builders.Pool, builders.MAX_BUILDERS = WarmPools(lambda: home), 1

    def call(self, folder, function, arguments):
        os.chdir(folder)
        try:
            return True, function(*arguments)
        except Exception:
            return False, traceback.format_exc()


def switch_off(pid, how=signal.SIGKILL):
    """A server, with its session and whatever runs in that."""
    server = psutil.Process(pid)
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(how)


class EmulatedBoard:
    """Stands in for `Board`, with the agent's child under qemu and no TVM in between."""

    hardware = BoardHardware.of("aarch64", {"/proc/self/status": "Cpus_allowed_list: 0-7"})

    def __init__(self, folder, cpu="cortex-a53"):
        """By default it is the oldest core that a board is likely to have."""
        self._cpu = cpu
        self.toolchain = Toolchain.for_board("aarch64")
        if not (shutil.which("qemu-aarch64") and shutil.which(self.toolchain.command[0])):
            pytest.skip("needs Arm's tools: apt install qemu-user gcc-aarch64-linux-gnu")
        self._folder, self._process, self._uploads = folder, None, 0
        main = "int main(void) { commands = stdin; answers = stdout; obey(); }"
        (folder / "child.c").write_text(f'#include "{ROOT}/measure/rpc/agent.c"\n{main}\n')
        self.toolchain.run("-O1", folder / "child.c", "-o", folder / "child")

    def restart(self):
        self.close()
        command = ["qemu-aarch64", "-cpu", self._cpu, "-L", "/usr/aarch64-linux-gnu", "child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, cwd=self._folder, **pipes)

    def upload(self, library):
        self._uploads += 1
        (self._folder / f"{self._uploads}.so").write_bytes(library)
        return f"./{self._uploads}.so"

    def ask(self, commands, answer_bytes, timeout_s, data=b""):
        self._process.stdin.write(f"{commands} ".encode() + data + b"done ")
        self._process.stdin.flush()
        if len(answer := self._process.stdout.read(answer_bytes + 1)) <= answer_bytes:
            raise KernelError(Status.CRASH, f"exit status {self._process.wait()}")
        return answer[:-1]

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None
