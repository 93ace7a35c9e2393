"""A library in this process, and the plan by which its kernels are called."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from nltsp.cpus import available_cpus
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import CHIPS, missing_features, needs_mark
from nltsp.ir.target import Target
from nltsp.runtime.arrays import Array
from nltsp.runtime.cpu.adapter import adapted
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.linking import RUN
from nltsp.runtime.plan import Call, Place, Plan

_NEEDS = "a TMPDIR from which programs may run, and perhaps a newer C library"

Run = Callable[[], object]


def extras_used(content: bytes, target: Target) -> list[str]:
    """The features beyond its chip's that a library needs. Its target may list more."""
    return [name for name in CHIPS[target.chip].extras if needs_mark(name).encode() in content]


def lacking_for(content: bytes, target: Target) -> list[str]:
    """The features that this CPU would need to run a library."""
    if target.chip not in CHIPS:
        return [target.chip]
    return missing_features(target.chip, extras_used(content, target))


def default_threads(target: Target) -> int:
    """As many as a library was tuned for, if this process has so many CPUs."""
    return min(target.cores, available_cpus())


def open_library(content: bytes, target: Target, threads: int | None = None) -> Handle:
    """Load an exported library, or raise `InputError` if this CPU cannot run it."""
    if lacking := lacking_for(content, target):
        raise InputError(
            f"this kernel was tuned for {target} ({target.device}), and this CPU lacks "
            f"{', '.join(lacking)}. Load it on such a machine, or tune again on this one."
        )
    threads = threads or default_threads(target)
    try:
        handle = Handle.of(content)
        if not handle.has("nltsp_openmp"):
            return adapted(handle, threads)
    except OSError as error:
        needs = "OpenMP (apt install libgomp1)" if "libgomp" in str(error) else _NEEDS
        raise InputError(f"cannot load the kernel: {error}. It needs {needs}.") from error
    handle.threads = threads
    return handle


class Addresses:
    """A `table` of the arrays' addresses, which a run reads. It keeps the `arrays` alive.

    The table starts with a slot for each of the `unknown` arrays, which the caller fills in before
    each run. It ends with a zero, to which a size is added as if it were an offset.
    """

    def __init__(self, arrays: Mapping[str, Array], unknown: Sequence[str] = ()) -> None:
        self.slots = {name: at for at, name in enumerate([*unknown, *arrays])}
        self.table = _words([0] * len(unknown) + [x.ctypes.data for x in arrays.values()] + [0])
        self._arrays = arrays

    def of(self, place: Place) -> int:
        return int(self.table[self.slots[place.array]]) + place.offset

    def pointer(self, array: str) -> ctypes.c_void_p:
        """A pointer that is the array's slot itself, and so changes when the table does."""
        start = ctypes.addressof(self.table) + self.slots[array] * ctypes.sizeof(ctypes.c_void_p)
        return ctypes.c_void_p.from_address(start)


class Library:
    """A loaded library with its plan. Its runs take raw addresses, and check nothing.

    A run releases the GIL. A trial's library holds only its stages, so the shared `runtime` library
    makes the calls for it.
    """

    def __init__(self, handle: Handle, plan: Plan, runtime: Handle | None = None) -> None:
        self.handle, self.plan = handle, plan
        self._walk: Callable[..., int] | None = None
        if runtime and not plan.calls[0].kernel.startswith(RUN):
            self._walk = runtime.function("nltsp_stages", 3)
        elif handle.has("nltsp_steps"):
            self._walk = handle.function("nltsp_steps", 3)

    def bound(self, calls: Sequence[Call], addresses: Addresses, ends_us: int = 0) -> Run:
        """A function that makes these calls, with no Python between them.

        `ends_us` is 0, or the address of doubles that get the time of the start and of each call's
        end.
        """
        if self._walk is None:
            return self._in_format_1(calls, addresses)
        table = _words([*(word for call in calls for word in self._call(call, addresses.slots)), 0])
        # ctypes passes a `c_void_p` faster than an array or a number.
        pointers = map(ctypes.c_void_p, map(ctypes.addressof, (table, addresses.table)))
        run = functools.partial(self._walk, *pointers, ends_us or None)
        run.alive = table, addresses, self.handle  # type: ignore[attr-defined]
        return run

    def _call(self, call: Call, slots: Mapping[str, int]) -> list[int]:
        """A call as the runtime's table has it. See `nltsp_steps` in walk.h."""
        pairs = [(slots[array], offset) for array, offset in call.arguments]
        pairs += [(len(slots), size) for size in call.sizes]
        return [self.handle.address(call.kernel), len(pairs), *chain.from_iterable(pairs)]

    def walk(self, words: int, addresses: Addresses) -> None:
        """Make the calls in the table of `words` that lies at this address."""
        assert self._walk
        self._walk(words, ctypes.addressof(addresses.table), None)

    def pack(self, arrays: Mapping[str, Array]) -> None:
        """Fill the weights from the constant inputs."""
        if self.plan.setup:
            self.bound(self.plan.setup, Addresses(arrays))()

    def times_us(self, arrays: Mapping[str, Array], runs: int) -> Array:
        """The time of each call, with a row for each of the `runs`, after one run to warm up."""
        ends, rows = np.zeros(len(self.plan.calls) + 1), []
        run = self.bound(self.plan.calls, Addresses(arrays), ends.ctypes.data)
        for _ in range(runs + 1):
            run()
            rows.append(ends.copy())
        return np.diff(rows[1:])

    def _in_format_1(self, calls: Iterable[Call], addresses: Addresses) -> Run:
        """Make the calls from Python, because format 1 has only `nltsp_run` and `nltsp_setup`."""
        functions = []
        for call in calls:
            function = self.handle.function(call.kernel.removesuffix("_0"), len(call.arguments))
            pointers = (addresses.pointer(place.array) for place in call.arguments)
            functions.append(functools.partial(function, *pointers))

        def run(alive: object = addresses) -> None:
            for function in functions:
                function()

        return run


def _words(values: Sequence[int]) -> "ctypes.Array[ctypes.c_size_t]":
    return (ctypes.c_size_t * len(values))(*values)
