"""A network with nothing but loopback, for servers that would otherwise reach past the machine."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

_HOLD = "ip link set lo up && ip -brief link && echo && exec cat"


class Namespace:
    """Skips the test if it cannot be made. `prefix` goes before a command that is to run in it."""

    def __init__(self):
        path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
        if not all(shutil.which(tool, path=path) for tool in ("unshare", "nsenter", "ip")):
            pytest.skip("needs a network namespace: apt install iproute2 util-linux")
        root = os.geteuid() == 0
        # The holder waits on its input, so it also ends if the test's process is killed.
        self._holder = subprocess.Popen(
            [
                "unshare",
                "--net",
                *([] if root else ["--user", "--map-root-user"]),
                "sh",
                "-c",
                _HOLD,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"PATH": path},
        )
        lines = []
        while (line := self._holder.stdout.readline()).strip():
            lines.append(line.strip())
        interfaces = [each.split()[0] for each in lines]
        if not line or interfaces != ["lo"]:
            self._holder.communicate()
            pytest.skip(f"cannot make a network namespace with only loopback: {'; '.join(lines)}")
        self._network = Path(f"/proc/{self._holder.pid}/ns/net").readlink()
        # `close` ends whatever is in this network.
        assert self._network != Path("/proc/self/ns/net").readlink()
        user = [] if root else ["--user", "--preserve-credentials"]
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--net", *user, "--"]
        self._started = []

    def start(self, command, **options):
        """Like `subprocess.Popen`. The id of the process is the command's own."""
        process = subprocess.Popen([*self.prefix, *map(str, command)], **options)
        self._started.append(process)
        return process

    def run(self, command, **options):
        """Like `subprocess.run`, with the output captured as text."""
        words = [*self.prefix, *map(str, command)]
        return subprocess.run(words, capture_output=True, text=True, check=False, **options)

    def pids(self):
        """The processes that were started here and still live, with all their descendants."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (entry / "ns" / "net").readlink() == self._network:
                    found.append(int(entry.name))
        return [pid for pid in found if pid != self._holder.pid]

    def close(self):
        while pids := self.pids():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        for process in self._started:
            process.kill()
            process.wait()
        self._holder.communicate()
