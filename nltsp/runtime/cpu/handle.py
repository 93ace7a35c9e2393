"""A shared library in this process, which is unloaded when nothing uses it any more.

`ctypes.CDLL` does not serve, because it never unloads a library, and each of its functions is a
reference cycle.
"""

import _ctypes
import ctypes
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from nltsp.ir.chips.cpu import system_file
from nltsp.scratch import naming_a_full_disk

_OPENMP = "GOMP_parallel", "omp_get_thread_num"
_FORKED_WITHOUT_EXEC = 0x40  # among a process's flags in /proc


class Handle:
    """An open shared library. The constructor raises `OSError` if the library cannot be loaded."""

    def __init__(self, path: str | Path, mode: int = os.RTLD_LOCAL) -> None:
        self._raw = _ctypes.dlopen(str(path), mode)
        # At exit, a daemon thread may still be running its code.
        weakref.finalize(self, _ctypes.dlclose, self._raw).atexit = False

    @classmethod
    def of(cls, content: bytes) -> Self:
        """Load a library from its bytes.

        The copy gets a new path, because the loader takes two libraries of one path for the same.
        """
        with (
            naming_a_full_disk(),
            tempfile.NamedTemporaryFile(prefix="nltsp-", suffix=".so") as copy,
        ):
            copy.write(content)
            copy.flush()
            return cls(copy.name)

    def address(self, name: str) -> int:
        """The address of a symbol, which is valid for as long as this handle lives."""
        return int(_ctypes.dlsym(self._raw, name))

    def has(self, name: str) -> bool:
        with suppress(OSError):
            return bool(self.address(name))
        return False

    def function(self, name: str, arity: int) -> Callable[..., int]:
        """A C function of `arity` pointers. It releases the GIL, and keeps the library loaded."""
        function: Any = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * arity)(
            self.address(name)
        )
        function.handle = self
        return function  # type: ignore[no-any-return]

    @property
    def threads(self) -> int:
        return ctypes.c_int.from_address(self.address("nltsp_threads")).value

    @threads.setter
    def threads(self, count: int) -> None:
        ctypes.c_int.from_address(self.address("nltsp_threads")).value = count

    def share_torchs_threads(self, shares: bool) -> None:
        """Set whether the next calls borrow PyTorch's threads, which are awake if PyTorch calls."""
        self._openmp.value = self._torchs_openmp[0] if shares else None

    @cached_property
    def _openmp(self) -> ctypes.c_void_p:
        if not self.has("nltsp_openmp"):
            return ctypes.c_void_p()
        return ctypes.c_void_p.from_address(self.address("nltsp_openmp"))

    @cached_property
    def _torchs_openmp(self) -> tuple[int | None, object]:
        """The address of runtime.c's `OpenMp` struct for PyTorch, and the object that owns it."""
        torch = Handle(sys.modules["torch"]._C.__file__)
        if is_forked() or not all(map(torch.has, _OPENMP)):
            return None, None
        functions = (ctypes.c_void_p * len(_OPENMP))(*map(torch.address, _OPENMP))
        return ctypes.addressof(functions), functions


def is_forked() -> bool:
    """Whether this process is a fork that has not called exec, or may be one.

    OpenMP's threads do not survive a fork, so such a child would wait for them for ever.
    """
    fields = system_file("/proc/self/stat").rpartition(")")[2].split()
    return not fields or bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
