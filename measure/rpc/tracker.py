"""TVM's RPC tracker, which lists boards and queues those who want one.

Every fault of the connection is an `OSError`.

`tvm.rpc.connect_tracker` is not used because its `request` queues and connects in one call. It does
not say which board it got, so a board that is broken or of other hardware could be neither named
nor left out. It also cannot leave the queue, and it tries for a minute to reach a wrong address.
"""

import json
import re
import select
import socket
import struct
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from measure.rpc.session import receive, receive_int
from nltsp.errors import InputError

_MAGIC, _REQUEST, _SUMMARY = 0x2F271, 4, 6
_ANSWER_S = 5.0
_MAX_MESSAGE_BYTES = 1 << 20
_ADDRESS = r"(?:\[([\w:.%]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)):([0-9]{1,5})/(\S+)"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse(text: object) -> tuple[Address, str]:
    """The tracker and the key of `HOST:PORT/KEY`."""
    match = re.fullmatch(_ADDRESS, text.strip(), re.ASCII) if isinstance(text, str) else None
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise InputError(
            f"--rpc {text!r:.100} is not HOST:PORT/KEY. Give the tracker's address and the "
            "boards' key, such as 127.0.0.1:9190/pi5 or [::1]:9190/pi5."
        )
    return Address(match[1] or match[2], int(match[3])), match[4]


class Tracker:
    """A connection to a tracker."""

    def __init__(self, address: Address) -> None:
        self._socket = socket.create_connection((address.host, address.port), _ANSWER_S)
        try:
            self._socket.sendall(struct.pack("<i", _MAGIC))
            if receive_int(self._socket) != _MAGIC:
                raise ConnectionError("it is not a TVM RPC tracker")
        except BaseException:
            self.close()
            raise

    def boards(self) -> dict[str, set[Address]]:
        """The addresses of the boards under each key, whether free or busy."""
        self._send(_SUMMARY)
        found = defaultdict[str, set[Address]](set)
        match self._answer():
            case {"server_info": [*servers]}:
                for server in servers:
                    match server:
                        case {"key": str(key), "addr": [str(host), port]} if str(port).isdecimal():
                            found[key.removeprefix("server:")].add(Address(host, int(port)))
        return dict(found)

    def queue_for(self, key: str) -> None:
        self._send(_REQUEST, key, "nltsp", 1)

    def turn(self, seconds: float) -> tuple[Address, str] | None:
        """A board's address and the key to its session, if our turn comes within `seconds`."""
        if not select.select([self._socket], [], [], seconds)[0]:
            return None
        match self._answer():
            case [str(host), int(port), str(match_key)]:
                return Address(host, port), match_key
        raise ConnectionError("it named no board")

    def leave(self) -> tuple[Address, str] | None:
        """Leave the queue. A turn that came meanwhile must be taken, or its board idles for 8 s."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            return self.turn(_ANSWER_S)
        return None

    def close(self) -> None:
        self._socket.close()

    def _send(self, *message: object) -> None:
        text = json.dumps(message).encode()
        self._socket.sendall(struct.pack("<i", len(text)) + text)

    def _answer(self) -> Any:
        text = receive(self._socket, receive_int(self._socket), _MAX_MESSAGE_BYTES)
        try:
            _, answer = json.loads(text)
        except (ValueError, TypeError, RecursionError) as error:
            raise ConnectionError("it is not a TVM RPC tracker") from error
        return answer
