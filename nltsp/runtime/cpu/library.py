"""A compiled program, loaded into this process."""

import ctypes
import functools
from collections.abc import Callable, Mapping

from nltsp.cpus import available_cpus
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import CHIPS, missing_features
from nltsp.ir.target import Target
from nltsp.runtime.arrays import Array
from nltsp.runtime.cpu.adapter import adapted
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.interface import Interface

_NEEDS = "a TMPDIR from which programs may run, and perhaps a newer C library"


def open_library(content: bytes, target: Target, threads: int | None = None) -> Handle:
    """Load an exported library, if this CPU can run it. By default it has the tuning's threads."""
    if lacking := missing_features(target.chip) if target.chip in CHIPS else [target.chip]:
        raise InputError(
            f"this kernel was tuned for {target} ({target.device}), and this CPU lacks "
            f"{', '.join(lacking)}. Load it on such a machine, or tune again on this one."
        )
    threads = threads or min(target.cores, available_cpus())
    try:
        handle = Handle.of(content)
        if not handle.has("nltsp_openmp"):
            return adapted(handle, threads)
    except OSError as error:
        needs = "OpenMP (apt install libgomp1)" if "libgomp" in str(error) else _NEEDS
        raise InputError(f"cannot load the kernel: {error}. It needs {needs}.") from error
    handle.threads = threads
    return handle


class Library:
    """Its functions take raw addresses, release the GIL, and check nothing."""

    def __init__(self, handle: Handle, interface: Interface) -> None:
        self.interface, self.handle = interface, handle
        self.run = handle.function("nltsp_run", len(interface.run))
        if interface.setup:
            self.setup = handle.function("nltsp_setup", len(interface.setup))

    def pack(self, arrays: Mapping[str, Array]) -> None:
        """Fill the packed arrays from the constant inputs."""
        if names := self.interface.setup:
            self.setup(*(arrays[name].ctypes.data for name in names))

    def bound(self, arrays: Mapping[str, Array]) -> Callable[[], int]:
        """A call on these arrays, with nothing in between."""
        pointers = [arrays[name].ctypes.data_as(ctypes.c_void_p) for name in self.interface.run]
        # Such a pointer keeps its array alive.
        return functools.partial(self.run, *pointers)
