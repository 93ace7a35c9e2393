"""A plan's calls at the sizes of one run. A size that is new costs some tens of microseconds."""

import functools
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from nltsp.errors import InputError, byte_size
from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array, Tensor, aligned_empty
from nltsp.runtime.cpu.caches import CacheGroup
from nltsp.runtime.cpu.library import Library
from nltsp.runtime.cpu.operands import Operand
from nltsp.runtime.cpu.sizing import SizeScript
from nltsp.runtime.input_sizes import InputSizes, Shape
from nltsp.runtime.plan import Call

_REMEMBERED = 128
# Scratch shrinks once so many calls in a row have needed less than this share of it.
_SPARE_CALLS, _SPARE_SHARE, _LEAST_SPARE_BYTES = 32, 4, 8 << 20


class SizedRun(NamedTuple):
    """What a run needs at one size. `words` is the runtime's table of calls, at `address`.

    The operands are those that are no caches. `tokens` has the length of each group of those.
    """

    free: list[Operand]
    outputs: list[Operand]
    words: Array
    address: int
    scratch_bytes: Sequence[int]
    check_offsets: Sequence[int]
    tokens: Sequence[int]


class SizedCalls:
    """Makes a `SizedRun` for the shapes of the `free` inputs. `slots` are as in `Addresses`."""

    def __init__(
        self, library: Library, calls: Sequence[Call], free: list[Tensor], slots: Mapping[str, int]
    ) -> None:
        plan, self._free = library.plan, free
        self._ranges, self._ranks = plan.ranges, [len(tensor.shape) for tensor in free]
        script = SizeScript(free, plan.ranges, calls, slots)
        plain, places = plan.without_caches(free), script.places
        self._tensors = [(t, places(t.shape)) for t in (*plain, *plan.without_caches(plan.outputs))]
        self._count, self._tokens = len(plain), places(g.tokens for g in CacheGroup.of(plan))
        self._scratch = places(tensor.size_bytes for tensor in plan.scratch)
        self._checks = places(check.place.offset for check in plan.checks)
        # These are asked for so that an output of too many bytes is noticed.
        places(tensor.size_bytes for tensor in plan.outputs)
        self._lengths = script.value_count, script.table_words
        kernels = [*map(library.handle.address, script.kernels)]
        self._arrays = np.array(script.words(), np.int64), np.array(kernels, np.uintp)
        size = library.handle.function("nltsp_size", 4)
        self._size = functools.partial(size, *(each.ctypes.data for each in self._arrays))
        self._remembered = dict[tuple[Shape, ...], SizedRun]()

    def at(self, shapes: tuple[Shape, ...]) -> SizedRun:
        if (run := self._remembered.get(shapes)) is None:
            if len(self._remembered) >= _REMEMBERED:
                self._remembered.clear()
            run = self._remembered[shapes] = self._run(shapes)
        return run

    def _run(self, shapes: tuple[Shape, ...]) -> SizedRun:
        row, words = (np.empty(length, np.int64) for length in self._lengths)
        if are_ranks_right := [*map(len, shapes)] == self._ranks:
            row[: sum(self._ranks)] = [*chain.from_iterable(shapes)]
        if not are_ranks_right or self._size(row.ctypes.data, address := words.ctypes.data):
            InputSizes(self._free, self._ranges).of(shapes)  # It says which input does not fit.
            raise _too_large(1 << 63)
        value = row.item
        operands = [_operand(t.name, t.dtype, tuple(map(value, own))) for t, own in self._tensors]
        rest = ([*map(value, some)] for some in (self._scratch, self._checks, self._tokens))
        return SizedRun(operands[: self._count], operands[self._count :], words, address, *rest)


@functools.lru_cache(maxsize=1 << 10)
def _operand(name: str, dtype: DType, shape: Shape) -> Operand:
    return Operand(Tensor(name, dtype, shape))


class GrowingScratch:
    """One thread's copy of a scratch array, as large as its recent calls have needed."""

    def __init__(self) -> None:
        self._array, self._address, self._spare_calls = np.empty(0, np.uint8), 0, 0

    def address(self, size_bytes: int) -> int:
        held = self._array.size
        is_spare = held > _LEAST_SPARE_BYTES and held > _SPARE_SHARE * size_bytes
        self._spare_calls = self._spare_calls + 1 if is_spare else 0
        if size_bytes > held or self._spare_calls > _SPARE_CALLS:
            # The room to grow spares a run of rising sizes from touching new pages in each call.
            self._array, wanted = np.empty(0, np.uint8), size_bytes + size_bytes // 4
            try:
                self._array, self._address = aligned_empty((wanted,), self._array.dtype, wanted)
            except (MemoryError, ValueError):
                raise _too_large(size_bytes) from None
        return self._address


def _too_large(size_bytes: int) -> InputError:
    return InputError(
        f"these sizes need {byte_size(size_bytes)} of memory, which cannot be had. Give smaller "
        "inputs, such as a part of the batch."
    )
