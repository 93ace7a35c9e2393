"""Call a library on a user's arrays. This needs numpy, and neither TVM nor torch."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from nltsp.errors import InputError
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.interface import STRAY_PREFIX, Interface
from nltsp.runtime.cpu.operands import Operand, is_torch


class Runnable(Protocol):
    """Its `run` takes addresses. If the interface has a setup, it is a whole `Library`."""

    interface: Interface
    handle: Handle

    @property
    def run(self) -> Callable[..., object]: ...


class Callee:
    """A library, and the arguments that its callers give and get."""

    def __init__(
        self, library: Runnable, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self.library: Any = library
        self.interface = library.interface
        self.inputs, self.outputs = [*map(Operand, inputs)], [*map(Operand, outputs)]
        self._scratch = _Arrays(self.interface.scratch)

    def bind(self, values: dict[str, Any]) -> "BoundKernel":
        """A call with the named inputs fixed, as they are now, and the constants packed."""
        free = [operand for operand in self.inputs if operand.tensor.name not in values]
        fixed = [operand for operand in self.inputs if operand not in free]
        given = {o.tensor.name: o.dense(values[o.tensor.name]) for o in fixed}
        kept = {tensor.name: tensor.empty() for tensor in self.interface.packed}
        self.library.pack(given | kept)
        for tensor in (o.tensor for o in fixed if o.tensor.name in self.interface.run):
            kept[tensor.name] = tensor.empty()
            kept[tensor.name][...] = given[tensor.name]
        kept = {name: array for name, array in kept.items() if name in self.interface.run}
        return BoundKernel(self, free, lambda: kept | self._scratch.arrays, packs=False)

    def unbound(self) -> "BoundKernel":
        """A call on all the inputs, which packs the constants every time."""
        packed = _Arrays(self.interface.packed)
        packs = bool(self.interface.setup)
        return BoundKernel(self, self.inputs, lambda: packed.arrays | self._scratch.arrays, packs)


class _Arrays(threading.local):
    """Arrays that each thread allocates for itself, once. Pages never touched cost nothing."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.arrays = {tensor.name: tensor.empty() for tensor in tensors}


class _Addresses(threading.local):
    """One thread's table of addresses, with those of its own arrays filled in."""

    def __init__(self, names: list[str], own: Callable[[], dict[str, Array]]) -> None:
        self._arrays = own()
        self.strays = [(n, flag) for n, flag in self._arrays.items() if n.startswith(STRAY_PREFIX)]
        self.table = [self._arrays[n].ctypes.data if n in self._arrays else 0 for n in names]


class BoundKernel:
    """A kernel that still takes the `free` inputs. This is the hot path: every step counts."""

    def __init__(
        self,
        kernel: Callee,
        free: list[Operand],
        own: Callable[[], dict[str, Array]],
        packs: bool,
    ) -> None:
        interface, self._library = kernel.interface, kernel.library
        self._free, self._outputs = free, kernel.outputs
        # The table starts with the free inputs, then the outputs.
        given = [operand.tensor.name for operand in free + kernel.outputs]
        names = list(dict.fromkeys([*given, *interface.run, *interface.setup]))
        self._addresses = _Addresses(names, own)
        self._setup = [names.index(name) for name in interface.setup] if packs else []
        self._run = [names.index(name) for name in interface.run]

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        free, table = self._free, self._addresses.table
        if len(inputs) != len(free):
            names = ", ".join(operand.tensor.name for operand in free)
            raise InputError(f"this call takes {len(free)} inputs ({names}), not {len(inputs)}.")
        copies, at = [], 0
        for value in inputs:
            if not (start := free[at].locate(value)):
                copies.append(free[at].dense(value))
                start = copies[-1].ctypes.data
            table[at] = start
            at += 1
        for_torch = at > 0 and type(inputs[0]) is not np.ndarray and is_torch(inputs[0])
        self._library.handle.share_torchs_threads(for_torch)
        if out is None:
            results, late = [], None
            for operand in self._outputs:
                result, table[at] = operand.fresh(for_torch)
                results.append(result)
                at += 1
            out = results[0] if len(results) == 1 else tuple(results)
        else:
            late = self._aim(out if len(self._outputs) > 1 else (out,), table, at)
        if self._setup:
            self._library.setup(*map(table.__getitem__, self._setup))
        self._library.run(*map(table.__getitem__, self._run))
        for name, flag in self._addresses.strays:
            if flag[0]:
                raise InputError(
                    f"an index in these inputs lies outside {name.removeprefix(STRAY_PREFIX)}. "
                    "Keep it from 0 to below that array's size, or clamp it in the function."
                )
        for array, result in late or ():
            array[...] = result
        return out

    def _aim(self, out: Any, table: list[int], at: int) -> list[tuple[Array, Array]]:
        """Write straight into `out` where that is safe. Returns what is to be copied there."""
        if not isinstance(out, (list, tuple)) or len(out) != len(self._outputs):
            raise InputError(f"out must be a tuple of {len(self._outputs)} arrays.")
        late, operands = [], self._free + self._outputs
        for value in out:
            operand = operands[at]
            start = operand.locate(value)
            for other in range(at):
                if -operand.size_bytes < start - table[other] < operands[other].size_bytes:
                    start = 0
            if not start:
                array = operand.as_array(value)
                repeats = any(
                    n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True)
                )
                own = isinstance(value, np.ndarray) or is_torch(value)
                if repeats or not own or not array.flags.writeable:
                    raise InputError("out is read-only or broadcast. Pass an array of its own.")
                result, start = operand.fresh(for_torch=False)
                late.append((array, result))
            if type(value) is not np.ndarray and is_torch(value):
                # Autograd must know, in case it has saved the tensor for a backward pass.
                sys.modules["torch"].autograd.graph.increment_version(value)
            table[at] = start
            at += 1
        return late
