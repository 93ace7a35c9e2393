"""A session with TVM's RPC server: the few messages of its protocol that a board needs.

Every fault of the connection is an `OSError`, and no call waits for more than 20 s.

`tvm.rpc.connect` is not used because it has no timeout, so a board that loses its power blocks the
calling thread for ever. Even releasing one of its functions waits for the board. Only killing a
worker process would end that wait, and each board would need a worker of its own, with about 2 s
of CPU and 180 MiB to import TVM, on the machine that compiles for all the boards. The code to keep
those workers would be nearly as long as this module. TVM's version is pinned, and the tests talk
to its real server, so a change in the protocol cannot go unseen.
"""

import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_MAGIC, _VERSION = 0xFF271, b"0.8.0"
_SHUTDOWN, _INIT, _CALL, _EXCEPTION, _GET_FUNCTION = 1, 2, 3, 5, 9
_NONE, _INTEGER, _POINTER, _TEXT, _BYTES, _MODULE = 0, 1, 4, 8, 9, 73
_CONNECT_S = 5.0
# No call keeps the board silent for long, because waiting for a kernel is done by polling.
_SILENCE_S = 20.0
_MAX_REPLY_BYTES = 1 << 30


class RemoteError(OSError):
    """The server could not do what a call asked."""


@dataclass(frozen=True)
class _Module:
    handle: int


def receive(connection: socket.socket, count: int, most: int = _MAX_REPLY_BYTES) -> bytes:
    if not 0 <= count <= most:
        raise ConnectionError("it does not speak TVM's protocol")
    parts = []
    while count:
        parts.append(connection.recv(min(count, 1 << 20)))
        if not parts[-1]:
            raise ConnectionError("it closed the connection")
        count -= len(parts[-1])
    return b"".join(parts)


def receive_int(connection: socket.socket, size: int = 4) -> int:
    return int.from_bytes(receive(connection, size), "little", signed=True)


class RpcSession:
    """A connection to one board's server, which serves nobody else until it is closed."""

    def __init__(self, host: str, port: int, match_key: str) -> None:
        self._socket = socket.create_connection((host, port), _CONNECT_S)
        self._functions: dict[str, int] = {}
        try:
            self._socket.settimeout(_SILENCE_S)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            key = f"client:{match_key}".encode()
            self._socket.sendall(struct.pack("<ii", _MAGIC, len(key)) + key)
            if receive_int(self._socket) != _MAGIC:
                raise ConnectionError("it refused the tracker's key")
            receive(self._socket, receive_int(self._socket))
            self._ask(_INIT, _sized(_VERSION) + _packed(()))
        except BaseException:
            self._socket.close()
            raise

    def call(self, name: str, *arguments: int | str | bytes | _Module) -> Any:
        """Call a function of a loaded library, or else the server's `tvm.rpc.server.NAME`."""
        if name not in self._functions:
            found = self._ask(_GET_FUNCTION, _packed([f"tvm.rpc.server.{name}"]))
            if not found:
                raise RemoteError(f"its server has no {name}, so it is not this version of TVM")
            self._functions[name] = found
        return self._ask(_CALL, struct.pack("<q", self._functions[name]) + _packed(arguments))

    def load(self, file: str, content: bytes, *functions: str) -> None:
        self.call("upload", file, content)
        module = _Module(self.call("load_module", file))
        for name in functions:
            self._functions[name] = self.call("ModuleGetFunction", module, name, 0)

    def close(self) -> None:
        with suppress(OSError), self._socket:
            self._socket.settimeout(0)
            self._socket.send(_sized(struct.pack("<i", _SHUTDOWN)))

    def _ask(self, code: int, body: bytes) -> Any:
        """Send a request, and return the last value of its reply."""
        self._socket.sendall(_sized(struct.pack("<i", code) + body))
        reply, value = receive(self._socket, receive_int(self._socket, 8)), None
        try:
            (code, count), at = struct.unpack_from("<ii", reply), 8
            for _ in range(count):
                value, at = _value(reply, at)
        except struct.error as error:
            raise ConnectionError("its server is not this version of TVM") from error
        if code == _EXCEPTION:
            raise RemoteError(str(value).strip().rpartition("\n")[2][-400:])
        return value


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def _packed(values: Any) -> bytes:
    parts = [struct.pack("<i", len(values))]
    for value in values:
        if isinstance(value, _Module):
            parts.append(struct.pack("<iq", _MODULE, value.handle))
        elif isinstance(value, int):
            parts.append(struct.pack("<iq", _INTEGER, value))
        else:
            kind, content = (_TEXT, value.encode()) if isinstance(value, str) else (_BYTES, value)
            parts.append(struct.pack("<i", kind) + _sized(content))
    return b"".join(parts)


def _value(reply: bytes, at: int) -> tuple[Any, int]:
    """The value at offset `at` of a reply, and the offset of the next value."""
    (kind,) = struct.unpack_from("<i", reply, at)
    if kind == _NONE:
        return None, at + 4
    (number,), at = struct.unpack_from("<q", reply, at + 4), at + 12
    if kind in (_INTEGER, _POINTER):
        return number, at
    if kind not in (_TEXT, _BYTES) or number < 0:
        raise struct.error
    content = reply[at : at + number]
    return content if kind == _BYTES else content.decode(errors="replace"), at + number
