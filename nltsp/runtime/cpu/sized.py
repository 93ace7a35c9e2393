"""A plan's calls at the sizes of one run. A size that is new costs some tens of microseconds."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nltsp.errors import InputError, byte_size
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import evaluator, varies
from nltsp.runtime.arrays import Array, Tensor, aligned_empty
from nltsp.runtime.cpu.caches import CacheGroup
from nltsp.runtime.cpu.library import Library
from nltsp.runtime.cpu.operands import Operand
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
        plan, rows = library.plan, {0: 0}

        def places(sizes: Sequence[int]) -> list[int]:
            return [rows.setdefault(size, len(rows)) for size in sizes]

        each = [library.words(call, slots) for call in calls] + [[0]]
        words = [word for some in each for word in some]
        self._words = np.array([0 if varies(word) else word for word in words], np.int64)
        self._values = np.array(places([word if varies(word) else 0 for word in words]), np.intp)
        tests = [*dict.fromkeys([(), *(call.when for call in calls)])]
        most = max(map(len, tests))
        self._tests = np.array(
            [places([*when, *[0] * (most - len(when))]) for when in tests], np.intp
        )
        own = [tests.index(call.when) for call in calls] + [0]
        self._test_of_word = np.repeat(own, [*map(len, each)])
        plain = plan.without_caches(free)
        self._tensors = [(t, places(t.shape)) for t in (*plain, *plan.without_caches(plan.outputs))]
        self._count, self._tokens = len(plain), places([g.tokens for g in CacheGroup.of(plan)])
        self._scratch = places([tensor.size_bytes for tensor in plan.scratch])
        self._checks = places([check.place.offset for check in plan.checks])
        self._sizes, self._evaluate = (
            InputSizes(free, plan.ranges),
            evaluator([*rows], plan.ranges.names),
        )
        # For each outcome of the tests, the fixed words of its calls and the rows of the others.
        self._made = dict[bytes, tuple[Array, Array]]()
        self._remembered = dict[tuple[Shape, ...], SizedRun]()

    def at(self, shapes: tuple[Shape, ...]) -> SizedRun:
        if (run := self._remembered.get(shapes)) is None:
            if len(self._remembered) >= _REMEMBERED:
                self._remembered.clear()
            run = self._remembered[shapes] = self._run(shapes)
        return run

    def _run(self, shapes: tuple[Shape, ...]) -> SizedRun:
        values = self._evaluate(*self._sizes.of(shapes))
        try:
            numbers = np.array(values, np.int64)
        except OverflowError:
            raise _too_large(max(values)) from None
        holds = np.asarray((numbers[self._tests] >= 0).all(1))
        if (made := self._made.get(key := holds.tobytes())) is None:
            own = holds[self._test_of_word]
            made = self._made[key] = self._words[own], self._values[own]
        words = made[0] + numbers.take(made[1])
        operands = [
            _operand(t.name, t.dtype, tuple([values[at] for at in own])) for t, own in self._tensors
        ]
        rest = ([values[at] for at in some] for some in (self._scratch, self._checks, self._tokens))
        count = self._count
        return SizedRun(operands[:count], operands[count:], words, words.ctypes.data, *rest)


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
