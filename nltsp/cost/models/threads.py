"""Keep numpy's matrix products on one thread."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController

# The count of threads is the whole process's, so two callers would restore each other's.
_TURN = threading.RLock()


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Idle threads of the BLAS spin, which spoils the timings that follow.

    And where the cores are busy, a small product takes twenty times as long on several threads.
    """
    with _TURN, _libraries().limit(limits=1):
        yield


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
