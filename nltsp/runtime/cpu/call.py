"""Run a plan on a user's arrays. This needs numpy, and neither TVM nor torch."""

import ctypes
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.sizes import varies
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.caches import CacheGroup, CacheMemory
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
        kind = _BoundDecoder if self.plan.caches else BoundPlan
        return kind(self, self.inputs, dict(zip(names, weights, strict=True)))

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
        free = [*map(Operand, plan.without_caches(operand.tensor for operand in free))]
        outputs = [*map(Operand, plan.without_caches(plan.outputs))]
        self._growing = callee.scratch.growing
        given = [*(operand.tensor.name for operand in free + outputs), *self._growing]
        given += [name for group in CacheGroup.of(plan) for name in group.names]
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
        if len(inputs) != len(self._free):
            raise self._miscount(inputs)
        return self._run(self._runs.own or self._ready_for(inputs), inputs, out)

    def _miscount(self, inputs: Sequence[Any]) -> InputError:
        names = ", ".join(operand.tensor.name for operand in self._free)
        return InputError(f"this call takes {len(self._free)} inputs ({names}), not {len(inputs)}.")

    def _run(self, ready: _Ready, inputs: Sequence[Any], out: Any) -> Any:
        free, outputs, table, run, flags = ready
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


class _BoundDecoder(BoundPlan):
    """A network with caches, which it extends in place where it can."""

    def __init__(self, callee: Callee, free: list[Operand], kept: Mapping[str, Array]) -> None:
        super().__init__(callee, free, kept)
        plan, self._groups = self.plan, CacheGroup.of(self.plan)
        self._plain_inputs, self._plain_outputs = (
            [*map(some.index, plan.without_caches(some))] for some in (plan.inputs, plan.outputs)
        )

    def arrays(self, inputs: Sequence[Array]) -> dict[str, Array]:
        arrays = super().arrays(inputs)
        for cache in self.plan.caches:
            past, present = (
                np.moveaxis(arrays[n], cache.axis, 0) for n in (cache.past, cache.present)
            )
            arrays[cache.present] = present = arrays[cache.present].reshape(present.shape)
            present[: len(past)] = past
        return arrays

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        if len(inputs) != len(self._free):
            raise self._miscount(inputs)
        shapes, runs, for_torch = tuple(map(shape_of, inputs)), self._runs, is_torch(inputs[0])
        sized = self._sized.at(shapes) if self._sized else None
        ready = runs.at(sized) if sized else runs.own
        assert ready
        lengths = sized.tokens if sized else [group.tokens for group in self._groups]
        taken = list[tuple[CacheGroup, CacheMemory, int]]()
        for group, tokens in zip(self._groups, lengths, strict=True):
            pasts, slot = [inputs[at] for at in group.pasts], runs.slots[group.names[0]]
            memory = group.take(pasts, shapes[group.pasts[0]], tokens, for_torch)
            ready[2][slot : slot + len(pasts)] = memory.addresses
            taken.append((group, memory, tokens))
        plain = self._run(ready, [inputs[at] for at in self._plain_inputs], None)
        found = dict(
            zip(self._plain_outputs, plain if type(plain) is tuple else [plain], strict=True)
        )
        for group, memory, tokens in taken:
            group.offer(memory, views := group.views(memory, tokens))
            found.update(zip(group.presents, views, strict=True))
        results = tuple(map(found.__getitem__, range(len(found))))
        if out is None:
            return results if results[1:] else results[0]
        copy_out(results, out if results[1:] else (out,), self.plan.outputs)
        return out


def copy_out(results: Sequence[Any], out: Any, tensors: Sequence[Tensor]) -> None:
    """Copy results, which have the types of the `tensors`, into the caller's arrays."""
    _check_count(out, len(results))
    operands = [
        Operand(replace(t, shape=shape_of(y))) for t, y in zip(tensors, results, strict=True)
    ]
    arrays = [*map(_writable, operands, out)]
    for operand, result, value, array in zip(operands, results, out, arrays, strict=True):
        array[...] = operand.as_array(result)
        _mark_written(value)


def _check_count(out: Any, count: int) -> None:
    if not isinstance(out, (list, tuple)) or len(out) != count:
        raise InputError(f"out must be a tuple of {count} arrays.")


def is_broadcast(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return any(n > 1 and not s for n, s in zip(shape, strides, strict=True))


def _writable(operand: Operand, value: Any) -> Array:
    array = operand.as_array(value)
    if (
        is_broadcast(array.shape, array.strides)
        or not (isinstance(value, np.ndarray) or is_torch(value))
        or not array.flags.writeable
    ):
        raise InputError("out is read-only or broadcast. Pass an array of its own.")
    return array


def _mark_written(value: Any) -> None:
    """Autograd must know, in case it has saved the tensor for a backward pass."""
    if is_torch(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def _aim(out: Any, operands: list[Operand], table: Any, at: int) -> list[tuple[Array, Array]]:
    """Put the addresses of the outputs into `table`, from the slot `at` on.

    The kernel writes straight into an array of `out` if that is dense and overlaps no other
    argument, and otherwise into a temporary. Returns each such array with its temporary, to be
    copied after the run.
    """
    _check_count(out, len(operands) - at)
    late = []
    for value in out:
        operand = operands[at]
        start = operand.locate(value)
        for other in range(at):
            if -operand.size_bytes < start - table[other] < operands[other].size_bytes:
                start = 0
        if not start:
            array = _writable(operand, value)
            result, start = operand.fresh(for_torch=False)
            late.append((array, result))
        if type(value) is not np.ndarray:
            _mark_written(value)
        table[at] = start
        at += 1
    return late
