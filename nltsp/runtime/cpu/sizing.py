"""Write the script from which the runtime works out a call's sizes. `sizing.h` runs it."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

from nltsp.ir.index import SIZE_MARK, Factor, Index, IndexCall, Monomial
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import shown, source_of
from nltsp.runtime.plan import Call
from nltsp.runtime.ranges import Ranges


class _Code(enum.IntEnum):
    NUMBER = 0
    ADD = 1
    MULTIPLY = 2
    DIVIDE = 3
    REMAINDER = 4
    LEAST = 5
    MUST_BE_ZERO = 6
    MUST_NOT_BE_NEGATIVE = 7


_CODES = {"//": _Code.DIVIDE, "%": _Code.REMAINDER, "min": _Code.LEAST}


class SizeScript:
    """Operations on a row of values, and calls whose offsets and sizes are among those values.

    The row starts with the extents of the `inputs`, and each operation adds a value. The first
    operations test the extents, and `faults` has the reason for each test, from test 1 on. A call
    names an array by its slot, and its kernel by its place in `kernels`. The slot after the last
    holds zero, so that a size is passed as an offset from it.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        ranges: Ranges,
        calls: Sequence[Call],
        slots: Mapping[str, int],
    ) -> None:
        self.faults, self.kernels = list[str](), [*dict.fromkeys(call.kernel for call in calls)]
        self._extents = sum(len(tensor.shape) for tensor in inputs)
        self._operations = dict[tuple[int, int, int], int]()
        self._known = dict[Factor | Index, int]()
        self._read(inputs, ranges)
        self._calls, self.table_words = [len(calls)], 1
        for call in calls:
            pairs = [(slots[array], offset) for array, offset in call.arguments]
            pairs += [(len(slots), size) for size in call.sizes]
            self._calls += [len(call.when), *self.places(call.when)]
            self._calls += [self.kernels.index(call.kernel), len(pairs)]
            self._calls += [word for slot, size in pairs for word in (slot, self.place(size))]
            self.table_words += 2 + 2 * len(pairs)

    @property
    def value_count(self) -> int:
        return self._extents + len(self._operations)

    def words(self) -> list[int]:
        """The script. It computes only the sizes whose `place` has been asked for by now."""
        operations = (word for operation in self._operations for word in operation)
        return [self._extents, len(self._operations), *operations, *self._calls]

    def place(self, size: int | Index) -> int:
        """Where in the row of values a size will be."""
        if (index := Index.of(size)) not in self._known:
            terms = [self._term(*term) for term in index.terms] or [self._number(0)]
            self._known[index] = reduce(lambda a, b: self._add(_Code.ADD, a, b), terms)
        return self._known[index]

    def places(self, sizes: Iterable[int]) -> list[int]:
        return [*map(self.place, sizes)]

    def _read(self, inputs: Sequence[Tensor], ranges: Ranges) -> None:
        """Find the dimensions in the inputs' extents, and test all that is required of them."""
        axes = [(at, axis) for at, tensor in enumerate(inputs) for axis in range(len(tensor.shape))]
        for each in ranges.each:
            at, axis, scale, shift = source_of(each.name, inputs)
            shifted = self._add(_Code.ADD, axes.index((at, axis)), self._number(-shift))
            own = self._add(_Code.DIVIDE, shifted, self._number(scale))
            self._known[SIZE_MARK + each.name] = own
            fault = f"the shape of {inputs[at].name} makes {each.given[0]} too small"
            self._test(self._add(_Code.ADD, own, self._number(-1)), False, fault)
        for given, (at, axis) in enumerate(axes):
            tensor = inputs[at]
            fault = f"{tensor.name} must have the shape {shown(tensor.shape)}"
            self._test(self._add(_Code.ADD, given, self.place(-tensor.shape[axis])), True, fault)
        for need in ranges.requirements:
            self._test(self.place(need.margin), need.is_exact, need.reason)

    def _test(self, margin: int, is_exact: bool, fault: str) -> None:
        if self.faults[-1:] != [fault]:
            self.faults.append(fault)
        code = _Code.MUST_BE_ZERO if is_exact else _Code.MUST_NOT_BE_NEGATIVE
        self._add(code, margin, len(self.faults))

    def _term(self, monomial: Monomial, weight: int) -> int:
        factors = [*map(self._factor, monomial)]
        if weight != 1 or not factors:
            factors.append(self._number(weight))
        return reduce(lambda a, b: self._add(_Code.MULTIPLY, a, b), factors)

    def _factor(self, factor: Factor) -> int:
        if factor not in self._known:
            assert isinstance(factor, IndexCall), f"{factor} is no dimension"
            sides = self.place(factor.left), self.place(factor.right)
            self._known[factor] = self._add(_CODES[factor.op], *sides)
        return self._known[factor]

    def _number(self, number: int) -> int:
        return self._add(_Code.NUMBER, number, 0)

    def _add(self, code: _Code, left: int, right: int) -> int:
        return self._operations.setdefault((code, left, right), self.value_count)
