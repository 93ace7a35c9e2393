"""A compiled program, loaded into this process."""

import _ctypes
import ctypes
import functools
import tempfile
from collections.abc import Callable, Mapping

from measure.arrays import Array
from measure.cpu.chips import CHIPS, missing_features
from measure.cpu.interface import Interface
from measure.cpus import available_cpus
from measure.scratch import naming_a_full_disk
from nltsp.errors import InputError
from nltsp.target import Target


def set_threads(handle: ctypes.CDLL, threads: int) -> None:
    """A trial's library has no count of its own: it uses that of the runtime loaded before it."""
    if hasattr(handle, "nltsp_threads"):
        ctypes.c_int.in_dll(handle, "nltsp_threads").value = threads


def open_library(content: bytes, target: Target, threads: int | None = None) -> ctypes.CDLL:
    """Load an exported library, if this CPU can run it. By default it has the tuning's threads."""
    if lacking := missing_features(target.chip) if target.chip in CHIPS else [target.chip]:
        raise InputError(
            f"this kernel was tuned for {target} ({target.device}), and this CPU lacks "
            f"{', '.join(lacking)}. Load it on such a machine, or tune again on this one."
        )
    # The loader knows a library by its path, and would hand back the one from before a retune.
    with naming_a_full_disk(), tempfile.NamedTemporaryFile(prefix="nltsp-", suffix=".so") as copy:
        copy.write(content)
        copy.flush()
        try:
            handle = ctypes.CDLL(copy.name)
        except OSError as error:
            raise InputError(
                f"cannot load the kernel: {error}. It needs OpenMP (Debian and Ubuntu: "
                "apt install libgomp1), and a TMPDIR from which programs may run."
            ) from error
    set_threads(handle, threads or min(target.cores, available_cpus()))
    return handle


class Library:
    """Its functions take raw addresses, release the GIL, and check nothing."""

    def __init__(self, handle: ctypes.CDLL, interface: Interface) -> None:
        self.interface, self._handle = interface, handle
        self.run = self._function("nltsp_run", len(interface.run))
        if interface.setup:
            self.setup = self._function("nltsp_setup", len(interface.setup))

    def pack(self, arrays: Mapping[str, Array]) -> None:
        """Fill the packed arrays from the constant inputs."""
        if names := self.interface.setup:
            self.setup(*(arrays[name].ctypes.data for name in names))

    def bound(self, arrays: Mapping[str, Array]) -> Callable[[], int]:
        """A call on these arrays, with nothing in between."""
        pointers = [arrays[name].ctypes.data_as(ctypes.c_void_p) for name in self.interface.run]
        # Such a pointer keeps its array alive.
        return functools.partial(self.run, *pointers)

    def unload(self) -> None:
        """Free its code. Another library must hold on to OpenMP, whose threads live on."""
        _ctypes.dlclose(self._handle._handle)

    def _function(self, name: str, arity: int) -> Callable[..., int]:
        function = self._handle[name]
        function.argtypes = [ctypes.c_void_p] * arity
        return function
