"""Run a plan on a user's arrays. This needs numpy, and neither TVM nor torch."""

import ctypes
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.sizes import varies
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.library import Addresses, Library, Run
from nltsp.runtime.cpu.operands import Operand, is_torch
from nltsp.runtime.cpu.sized import GrowingScratch, SizedCalls, SizedRun
from nltsp.runtime.input_sizes import shape_of
from nltsp.runtime.plan import Check, Place, arrays_of

# The operands of the inputs and of the outputs, the table of addresses, the run, and the flags.
_Ready = tuple[list[Operand], list[Operand], Any, Run, list[tuple[ctypes.c_int32, Check]]]


class Callee:
    """Makes functions of arrays from a library. In each thread, they share one scratch."""

    def __init__(self, library: Library) -> None:
        self.library, self.plan = library, library.plan
        self.inputs = [*map(Operand, self.plan.inputs)]
        self.scratch = _Arrays(self.plan.scratch)

    def bind(self, values: dict[str, Any]) -> "BoundPlan":
        """A function with the named inputs fixed at their present values, and packed once."""
        fixed = [operand for operand in self.inputs if operand.tensor.name in values]
        given = {o.tensor.name: o.dense(values[o.tensor.name]) for o in fixed}
        kept = {tensor.name: tensor.empty() for tensor in self.plan.weights}
        self.library.pack(given | kept)
        used = arrays_of(self.plan.calls)
        for tensor in (o.tensor for o in fixed if o.tensor.name in used):
            kept[tensor.name] = tensor.empty()
            kept[tensor.name][...] = given[tensor.name]
        free = [operand for operand in self.inputs if operand not in fixed]
        return BoundPlan(self, free, {name: kept[name] for name in used if name in kept})

    def with_weights(self, *weights: Array) -> "BoundPlan":
        """A function of all the inputs, whose weights are already packed, as a network's are."""
        names = [tensor.name for tensor in self.plan.weights]
        return BoundPlan(self, self.inputs, dict(zip(names, weights, strict=True)))

    def unbound(self) -> "BoundPlan":
        """A function of all the inputs, which packs the constant ones on every call."""
        return BoundPlan(self, self.inputs, None)


class _Arrays(threading.local):
    """Arrays that each thread allocates for itself, once. Untouched pages take no memory."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.arrays = {t.name: t.empty() for t in tensors if not varies(t.size)}
        self.growing = {t.name: GrowingScratch() for t in tensors if varies(t.size)}


class _Runs(threading.local):
    """Each thread's table of addresses, the run that reads that table, and the checks' flags."""

    def __init__(
        self, callee: Callee, free: list[Operand], kept: Mapping[str, Array] | None
    ) -> None:
        plan, calls = callee.plan, callee.plan.calls
        if kept is None:
            kept, calls = {t.name: t.empty() for t in plan.weights}, plan.setup + calls
        outputs, self._growing = [*map(Operand, plan.outputs)], callee.scratch.growing
        given = [*(operand.tensor.name for operand in free + outputs), *self._growing]
        self._addresses = addresses = Addresses({**kept, **callee.scratch.arrays}, given)
        self._library, self.calls, self.slots = callee.library, calls, addresses.slots
        self.own: _Ready | None = None
        if not plan.ranges:
            flags = [(ctypes.c_int32.from_address(addresses.of(c.place)), c) for c in plan.checks]
            self.own = free, outputs, addresses.table, callee.library.bound(calls, addresses), flags

    def at(self, sized: SizedRun) -> _Ready:
        """What `own` is for fixed sizes."""
        plan, addresses = self._library.plan, self._addresses
        for tensor, size_bytes in zip(plan.scratch, sized.scratch_bytes, strict=True):
            if scratch := self._growing.get(tensor.name):
                addresses.table[self.slots[tensor.name]] = scratch.address(size_bytes)
        flags = [
            (ctypes.c_int32.from_address(addresses.of(Place(check.place.array, offset))), check)
            for check, offset in zip(plan.checks, sized.check_offsets, strict=True)
        ]

        def run() -> None:
            self._library.walk(sized.address, addresses)

        return sized.free, sized.outputs, addresses.table, run, flags


class BoundPlan:
    """An operator or a network as a function of its `free` inputs.

    It holds the `kept` arrays, which are the fixed inputs and the packed weights. If `kept` is
    None, each call packs the weights first. `__call__` is the hot path, so it is written for speed.
    """

    def __init__(
        self, callee: Callee, free: list[Operand], kept: Mapping[str, Array] | None
    ) -> None:
        self.library, self.plan, self.kept = callee.library, callee.plan, kept or {}
        self._free, self._runs = free, _Runs(callee, free, kept)
        self._sized = None
        if self.plan.ranges:
            tensors, runs = [operand.tensor for operand in free], self._runs
            self._sized = SizedCalls(self.library, runs.calls, tensors, runs.slots)

    def arrays(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """By name, the arrays of one run on these dense inputs, with new scratch and outputs."""
        given = {o.tensor.name: array for o, array in zip(self._free, inputs, strict=True)}
        fresh = {tensor.name: tensor.empty() for tensor in self.plan.scratch + self.plan.outputs}
        return {**self.kept, **given, **fresh}

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        if len(inputs) != len(free := self._free):
            names = ", ".join(operand.tensor.name for operand in free)
            raise InputError(f"this call takes {len(free)} inputs ({names}), not {len(inputs)}.")
        free, outputs, table, run, flags = self._runs.own or self._ready_for(inputs)
        copies, at = [], 0
        for value in inputs:
            if not (start := free[at].locate(value)):
                copies.append(free[at].dense(value))
                start = copies[-1].ctypes.data
            table[at] = start
            at += 1
        for_torch = at > 0 and type(inputs[0]) is not np.ndarray and is_torch(inputs[0])
        self.library.handle.share_torchs_threads(for_torch)
        if out is None:
            results, late = [], None
            for operand in outputs:
                result, table[at] = operand.fresh(for_torch)
                results.append(result)
                at += 1
            out = results[0] if len(results) == 1 else tuple(results)
        else:
            late = _aim(out if len(outputs) > 1 else (out,), free + outputs, table, at)
        run()
        for flag, check in flags:
            if flag.value:
                raise InputError(check.message)
        for array, result in late or ():
            array[...] = result
        return out

    def _ready_for(self, inputs: Sequence[Any]) -> _Ready:
        assert self._sized
        return self._runs.at(self._sized.at(tuple(map(shape_of, inputs))))


def _aim(out: Any, operands: list[Operand], table: Any, at: int) -> list[tuple[Array, Array]]:
    """Put the addresses of the outputs into `table`, from the slot `at` on.

    The kernel writes straight into an array of `out` if that is dense and overlaps no other
    argument, and otherwise into a temporary. Returns each such array with its temporary, to be
    copied after the run.
    """
    if not isinstance(out, (list, tuple)) or len(out) != len(operands) - at:
        raise InputError(f"out must be a tuple of {len(operands) - at} arrays.")
    late = []
    for value in out:
        operand = operands[at]
        start = operand.locate(value)
        for other in range(at):
            if -operand.size_bytes < start - table[other] < operands[other].size_bytes:
                start = 0
        if not start:
            array = operand.as_array(value)
            repeats = any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True))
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
