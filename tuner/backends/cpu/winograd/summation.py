"""A CPU kernel that sums by Winograd where that is accurate enough, and otherwise plainly."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.values.nodes import Load, uncast
from nltsp.runtime.arrays import Array, Tensor, as_bytes
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.library import Addresses, Library, Run
from nltsp.runtime.plan import Call, Place
from tuner.algorithms import winograd
from tuner.algorithms.winograd.harm import harmful
from tuner.backends.cpu.winograd.blas import NO_FORK
from tuner.backends.exported import Filters, KernelCall, StoredKernel

# The scratch array of Winograd's library that gets the greatest square of an input.
SQUARES = "nltsp_squares"
# Testing whether weights suit Winograd costs tens of calls. So for weights that are not prepared,
# only the first sets are tested, and then one set in so many calls. The rest are summed plainly.
_FIRST_SETS, _CALLS_FOR_A_SET = 32, 400
_MAX_SETS, _MAX_KEPT_BYTES, _PROBED = 64, 256 << 20, 16
# The limit on that square. An outlier, which would swamp its tile with rounding, counts as more.
MAX_SQUARES = 5e8**2

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def filters_of(direct: Algorithm) -> Filters | None:
    """The filters as a strided view of the weights, if Winograd applies and there is one."""
    if (found := winograd.filters(direct)) is None:
        return None
    table, depth, window = found
    if not isinstance(load := uncast(table.value), Load) or not load.address.is_affine:
        return None
    shape, strides = zip(*((a.extent, load.address.step(a.name)) for a in table.axes), strict=True)
    view = load.buffer.name, load.address.offset, shape, strides
    return Filters(*view, depth, table.value.dtype, window.stride)


def is_harmless(algorithms: Sequence[str], filters: Filters, weights: dict[str, Array]) -> bool:
    """Whether these Winograd algorithms are accurate enough for these weights."""
    array = weights[filters.input]
    strides = [stride * array.itemsize for stride in filters.strides]
    raw = as_bytes(array)
    view = np.ndarray(filters.shape, array.dtype, raw, filters.offset * array.itemsize, strides)
    taps = view.astype(filters.dtype).reshape(*filters.shape[:2], filters.depth, -1)
    with NO_FORK:
        return not harmful(taps, filters.window_stride, [*algorithms])


class Chooser:
    """A loaded kernel that picks Winograd's library or the plain one for each set of weights.

    `suits` says whether Winograd is accurate enough for a set.
    """

    def __init__(
        self,
        stored: StoredKernel,
        fast: Library,
        plain: Callee,
        suits: Callable[[dict[str, Array]], bool],
    ) -> None:
        self._plain, self._suits, self._plainly = plain, suits, plain.unbound()
        # The kernels for a range of sizes repair their own results.
        guarded = fast if fast.plan.ranges else _Guarded(fast, stored.constants, self._plainly)
        self._fast = Callee(guarded)
        self._weights = {
            at: operand
            for at, operand in enumerate(plain.inputs)
            if operand.tensor.name in stored.constants
        }
        self._free = [at for at in range(len(plain.inputs)) if at not in self._weights]
        kept = [*fast.plan.weights, *[each.tensor for each in self._weights.values()] * 2]
        self._most = min(_MAX_SETS, _MAX_KEPT_BYTES // sum(t.size_bytes for t in kept)) or 1
        self._known: dict[bytes, tuple[list[Array], KernelCall]] = {}
        self._credit = _FIRST_SETS * _CALLS_FOR_A_SET

    def bind(self, values: dict[str, Any]) -> KernelCall:
        weights = {o.tensor.name: o.dense(values[o.tensor.name]) for o in self._weights.values()}
        return (self._fast if self._suits(weights) else self._plain).bind(weights)

    def unbound(self) -> KernelCall:
        return self._call

    def _call(self, *inputs: Any, out: Any = None) -> Any:
        """Run on all the inputs, reusing the packed form of weights that were seen before.

        Such weights are recognised by comparing them with a copy, which costs less than packing.
        """
        if len(inputs) != len(self._plain.inputs):
            return self._plainly(*inputs, out=out)  # This raises the right error.
        arrays = [operand.dense(inputs[at]) for at, operand in self._weights.items()]
        probe = b"".join(a.reshape(-1)[:: a.size // _PROBED + 1].tobytes() for a in arrays)
        copies, call = self._known.get(probe, ((), None))
        if self._credit < _FIRST_SETS * _CALLS_FOR_A_SET:
            self._credit += 1
        if call is None or not all(map(_are_equal, arrays, copies)):
            if self._credit < _CALLS_FOR_A_SET:
                return self._plainly(*inputs, out=out)
            self._credit -= _CALLS_FOR_A_SET
            copies = [array.copy() for array in arrays]
            names = (operand.tensor.name for operand in self._weights.values())
            call = self.bind(dict(zip(names, copies, strict=True)))
            # Other threads may be reading the table, so it is replaced and not changed.
            self._known = dict([*self._known.items(), (probe, (copies, call))][-self._most :])
        return call(*map(inputs.__getitem__, self._free), out=out)


def _are_equal(first: Array, second: Array) -> bool:
    return not _memcmp(first.ctypes.data, second.ctypes.data, first.nbytes)


class _Guarded(Library):
    """Winograd's library, with a last call that reruns `plainly` after a NaN or a huge input."""

    def __init__(self, library: Library, constants: Sequence[str], plainly: KernelCall) -> None:
        plan = library.plan
        self._last = Call.on("plainly", (tensor.name for tensor in plan.inputs + plan.outputs))
        super().__init__(library.handle, replace(plan, calls=(*plan.calls, self._last)))
        self._plainly, self._data = plainly, [t for t in plan.inputs if t.name not in constants]

    def bound(self, calls: Sequence[Call], addresses: Addresses, ends_us: int = 0) -> Run:
        fast = super().bound([call for call in calls if call is not self._last], addresses, ends_us)
        if self._last not in calls:
            return fast
        plan, plainly, data, watch = self.plan, self._plainly, self._data, None
        if SQUARES in addresses.slots:  # A library of format 1 does not sum the squares.
            watch = ctypes.c_float.from_address(addresses.of(Place(SQUARES)))

        def run() -> None:
            fast()
            squares = _squares(arrays_at(addresses, data)) if watch is None else watch.value
            if not squares < MAX_SQUARES:
                outputs = arrays_at(addresses, plan.outputs)
                out = outputs if len(outputs) > 1 else outputs[0]
                plainly(*arrays_at(addresses, plan.inputs), out=out)

        return run


def _squares(arrays: Sequence[Array]) -> float:
    flat = (array.reshape(-1) for array in arrays)
    return sum(float(np.einsum("i,i", each, each)) for each in flat)  # without BLAS


def arrays_at(addresses: Addresses, tensors: Sequence[Tensor]) -> list[Array]:
    """Numpy views of these tensors, at their present addresses."""

    def view(tensor: Tensor) -> Array:
        memory = (ctypes.c_char * tensor.size_bytes).from_address(addresses.of(Place(tensor.name)))
        return np.frombuffer(memoryview(memory), tensor.dtype.numpy).reshape(tensor.shape)

    return [*map(view, tensors)]
