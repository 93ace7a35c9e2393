"""The main program of a worker: answer calls until the parent goes away.

It is run by its path and imports only the standard library, so that it also serves under another
Python, and so that the caller's own main module is never imported.
"""

import gc
import importlib
import os
import pickle
import runpy
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any


def serve(connection: Connection) -> None:
    """Answer each request with `(True, result)` or `(False, text)`.

    The first request makes the handler, and each later one calls a method of the handler.
    """
    handler = None
    while True:
        request = connection.recv_bytes()
        try:
            if handler is None:
                handler, result = _make_handler(*pickle.loads(request)), None
            else:
                method, arguments = pickle.loads(request)
                result = getattr(handler, method)(*arguments)
            connection.send((True, result))
        except Exception as error:  # Whatever a candidate raises is its result.
            connection.send((False, f"{type(error).__name__}: {error}"))


def _make_handler(path: list[str], blocked: list[str], name: str, arguments: bytes) -> Any:
    sys.path[:0] = path
    for module in blocked:
        sys.modules[module] = None  # type: ignore[assignment]
    source, _, attribute = name.rpartition(":")
    scope = (
        runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    )
    return scope[attribute](*pickle.loads(arguments))


def _follow(parent: int) -> None:
    """Exit when the parent does, even if the parent was killed while a kernel here hangs."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    gc.set_threshold(50_000)
    # Before Python 3.11, nothing keeps this folder's modules from hiding others of their names.
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]  # noqa: PTH120
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    try:
        serve(Connection(descriptor))
    except (EOFError, OSError):
        os._exit(0)
