"""Make calls that may crash or hang in forked processes, because TVM trusts all that it reads."""

import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

MAX_CPU_S = 30.0

_T = TypeVar("_T")
_R = TypeVar("_R")


def map_forked(
    function: Callable[[_T], _R], items: Sequence[_T], processes: int = 1
) -> Generator[_R | Exception]:
    """Each item's result or error, in order. A crash costs only the item that caused it."""
    with ExitStack() as stack:
        lanes = [
            stack.enter_context(closing(_lane(function, items[at::processes])))
            for at in range(processes)
        ]
        for at in range(len(items)):
            yield next(lanes[at % processes])


def _lane(function: Callable[[_T], _R], items: Sequence[_T]) -> Generator[_R | Exception]:
    done = 0
    while done < len(items):
        reader, writer = Pipe(duplex=False)
        # Python warns of a fork while threads run. That is safe here: the child takes none of their
        # locks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            reader.close()
            _serve(function, items[done:], writer)
        writer.close()
        try:
            while done < len(items):
                done += 1
                yield reader.recv()
        except (EOFError, OSError):
            yield ValueError(f"reading it crashes, or takes over {MAX_CPU_S:g} s")
        finally:
            reader.close()
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(function: Callable[[_T], _R], items: Sequence[_T], writer: Connection) -> NoReturn:
    try:
        # A crash is expected here, so it leaves neither a backtrace nor a core file.
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        for item in items:
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
            try:
                writer.send(function(item))
            except Exception as error:  # Only the plain classes are sure to be unpickled.
                kind = ValueError if isinstance(error, ValueError) else RuntimeError
                writer.send(kind(str(error)))
    finally:
        os._exit(0)
