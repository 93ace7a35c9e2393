"""One board, for the length of a session, with `agent.c` loaded in its server."""

import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from measure.rpc.hardware import FILES, BoardHardware, architecture_of
from measure.rpc.session import RemoteError, RpcSession
from measure.rpc.tracker import Address
from nltsp.errors import InputError
from nltsp.outcome import Outcome, Source, Status
from nltsp.runtime.cpu.toolchain import Runtime, Toolchain
from nltsp.scratch import scratch_folder

_POLL_MS = 100
_PIECE_BYTES = 1 << 20


class KernelError(Exception):
    """The process that ran a kernel has ended. The board is fine."""

    def __init__(self, status: Status, reason: str) -> None:
        self.outcome = Outcome(status, Source.MEASURED, reason=reason)


class AbandonedError(Exception):
    """The work was given up, because nobody waits for its result any more."""


@dataclass(frozen=True)
class BoardAgent:
    """The code that is loaded on a board.

    `library` is `agent.c`, compiled. `runtime` is the kernels' runtime, which is loaded once to
    test that kernels will load.
    """

    architecture: str
    toolchain: Toolchain
    library: bytes
    runtime: bytes

    @staticmethod
    def compile(server: bytes) -> "BoardAgent":
        """Compile to match the `server` program, because a 64-bit CPU may run a 32-bit system."""
        if not (architecture := architecture_of(server)):
            raise InputError(
                "the board's RPC server is not a program for aarch64 or x86-64. "
                "Give it a 64-bit Linux."
            )
        toolchain, source = Toolchain.for_board(architecture), Path(__file__).with_name("agent.c")
        with scratch_folder() as folder:
            library, runtime = folder / "agent.so", Runtime.compile(folder, toolchain)
            toolchain.run("-O2", "-shared", "-fPIC", source, "-ldl", "-o", library)
            contents = library.read_bytes(), runtime.library.read_bytes()
        if architecture_of(contents[0]) != architecture:
            raise InputError(
                f"{toolchain.command[0]} does not compile for {architecture}. {toolchain.remedy}"
            )
        return BoardAgent(architecture, toolchain, *contents)


class Board:
    """A borrowed board. Its methods raise `OSError` for the board's faults, never a kernel's.

    Work is given up once it is no longer `wanted`.
    """

    def __init__(
        self, address: Address, session: RpcSession, agent: BoardAgent, wanted: Callable[[], bool]
    ) -> None:
        self.address, self._session, self._wanted, self._uploads = address, session, wanted, 0
        session.load("agent.so", agent.library, "shield", "files", "start", "exchange")
        session.call("shield")
        self._folder = session.call("workpath", ".")
        self.hardware = BoardHardware.of(agent.architecture, self._files(FILES))

    def free_bytes(self) -> float:
        found = re.search(
            r"MemAvailable:\s*(\d+) kB", "".join(self._files("/proc/meminfo").values())
        )
        return int(found[1]) << 10 if found else float("inf")

    def upload(self, library: bytes) -> str:
        """Upload a library and return its path, which is new because the loader caches by name."""
        self._uploads += 1
        self._session.call("upload", path := f"./kernel{self._uploads}.so", library)
        return path

    def restart(self) -> None:
        """Start a fresh process for kernels, in place of any other."""
        if code := self._session.call("start", self._folder):
            raise RemoteError(f"it cannot start a process: {os.strerror(code)}")

    def ask(self, commands: str, answer_bytes: int, timeout_s: float, data: bytes = b"") -> bytes:
        """Send commands and return the answer. The network's time is not part of `timeout_s`."""
        unsent, parts, silent_ms = memoryview(f"{commands} ".encode() + data + b"done "), [], 0
        missing = answer_bytes + 1
        while missing:
            if not self._wanted():
                raise AbandonedError
            piece, unsent = bytes(unsent[:_PIECE_BYTES]), unsent[_PIECE_BYTES:]
            most = 0 if unsent else min(missing, _PIECE_BYTES)
            part = self._session.call("exchange", piece, most, _POLL_MS)
            if isinstance(part, int):
                raise self._death(part)
            parts.append(part)
            missing -= len(part)
            if len(part) < most:
                silent_ms += _POLL_MS
            if silent_ms > timeout_s * 1000:
                self.restart()
                reason = f"no result in {timeout_s:g} s on the board; raise --timeout to allow more"
                raise KernelError(Status.TIMEOUT, reason)
        return b"".join(parts)[:-1]

    def close(self) -> None:
        self._session.close()

    def _files(self, pattern: str) -> dict[str, str]:
        texts = self._session.call("files", pattern).decode(errors="replace").split("\0")
        return dict(zip(texts[::2], texts[1::2], strict=False))

    def _death(self, wait_status: int) -> KernelError:
        said = "".join(self._files(f"{self._folder}/said.txt").values()).strip()[-400:]
        if (code := os.waitstatus_to_exitcode(wait_status)) >= 0:
            status = Status.OUT_OF_MEMORY if "out of memory" in said else Status.RUN_ERROR
            return KernelError(status, f"on the board: {said or f'exit status {code}'}")
        cause = signal.strsignal(-code) or f"signal {-code}"
        return KernelError(Status.CRASH, f"it died on the board ({cause}) {said}".strip())
