"""An OpenAI-compatible endpoint on the loopback interface, with scripted answers."""

import json
import time
from collections.abc import Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


@dataclass(frozen=True)
class Raw:
    """A whole HTTP reply. With a pause, its body trickles a byte at a time."""

    body: bytes = b""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    pause_s: float = 0


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send("/v1/models", self.server.listing)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        reply = self.server.answer(request)
        if not isinstance(reply, Raw):
            reply = _json({"choices": [{"message": {"role": "assistant", "content": reply}}]})
        self._send("/v1/chat/completions", reply)

    def _send(self, path, reply):
        self.server.headers.append(self.headers)
        reply = reply if self.path == path else Raw(status=404)
        # The client hangs up on a reply that is too long or too slow.
        with suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            step = 1 if reply.pause_s else 1 << 16
            for at in range(0, len(reply.body), step):
                self.wfile.write(reply.body[at : at + step])
                time.sleep(reply.pause_s)

    def log_message(self, *_):
        pass


def _json(value):
    return Raw(json.dumps(value).encode())


@contextmanager
def chat_server(answer, models=("scripted",)):
    """`answer(request)` gives a message's content or a `Raw`, and `models` is names or a `Raw`.

    The server has a `url`, the chat `requests` as JSON, and the `headers` of every request.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.answer, server.requests, server.headers = answer, [], []
        server.listing = (
            models if isinstance(models, Raw) else _json({"data": [{"id": m} for m in models]})
        )
        Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
