"""Run a library of format 1, which release 0.1.0 built for OpenMP, on the present runtime."""

import _ctypes
import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nltsp.errors import TuningError
from nltsp.runtime.cpu.handle import Handle, is_forked
from nltsp.runtime.cpu.toolchain import MAX_SPREAD, Runtime
from nltsp.scratch import scratch_folder


class Adapter(Handle):
    """A loaded copy of `adapter.c`, through which the `old` library's functions are called."""

    old: Handle

    def address(self, name: str) -> int:
        is_kernel = name.startswith(("nltsp_run", "nltsp_setup", "nltsp_steps"))
        return self.old.address(name) if is_kernel else super().address(name)

    def function(self, name: str, arity: int) -> Callable[..., int]:
        if arity > MAX_SPREAD:
            return super().function(name, arity)
        call = super().function("nltsp_call", 2 + arity)
        return functools.partial(call, self.address(name), arity)


def adapted(old: Handle, threads: int) -> Handle:
    """A handle that runs the `old` library on our own threads.

    Without a C compiler for the adapter, the library keeps OpenMP's threads.
    """
    with suppress(OSError):  # OpenMP must outlive the library, because its threads do.
        _ctypes.dlopen("libgomp.so.1", os.RTLD_NOLOAD)
    if not (content := _compiled()):
        old.threads = 1 if is_forked() else threads
        return old
    adapter = Adapter.of(content)
    adapter.old, adapter.threads = old, threads
    launch = ctypes.c_void_p.from_address(old.address("__TVMBackendParallelLaunch"))
    launch.value = adapter.address("nltsp_launch")
    return adapter


@functools.cache
def _compiled() -> bytes | None:
    """The adapter as a shared library, or None if it cannot be compiled here."""
    with suppress(TuningError), scratch_folder() as folder:
        library = folder / "adapter.so"
        Runtime.compile(folder).link([Path(__file__).with_name("adapter.c")], library, True)
        return library.read_bytes()
    return None
