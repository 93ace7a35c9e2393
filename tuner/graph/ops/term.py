"""A tensor as a formula for its elements, and elementwise arithmetic on such formulas."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import zip_longest
from math import prod

import numpy as np

from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.operators import OPERATIONS
from nltsp.ir.sizes import Size, is_sure, varies
from nltsp.ir.values.nodes import Apply, Buffer, Const, IndexValue, Select, Value, cast
from nltsp.ir.values.queries import accesses
from nltsp.runtime.arrays import Array
from tuner.graph.builder import GraphBuilder, UnsupportedError
from tuner.graph.shape_values import Ratio
from tuner.graph.views import dense_axes, position, renamed, shape_of

Place = Sequence[Index]
Shape = Sequence[int]


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor whose `element` gives the formula at a place. `held` is its buffer, if it has one.

    A formula is computed anew wherever it is used. `stored` makes it a stage, which is computed
    once unless a pass finds better, and a reader does that to each operator's result.
    """

    builder: GraphBuilder
    shape: tuple[int, ...]
    dtype: DType
    element: Callable[[Place], Value]
    held: Buffer | None = None

    @staticmethod
    def of(builder: GraphBuilder, buffer: Buffer) -> Term:
        shape, array = shape_of(buffer), builder.known.get(buffer.name)
        if array is not None and array.size == 1 and not isinstance(array.item(), Ratio):
            return replace(full(builder, shape, array.item(), buffer.dtype), held=buffer)
        return Term(builder, shape, buffer.dtype, lambda place: buffer.at(*place), buffer)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    @cached_property
    def buffer(self) -> Buffer:
        if self.held:
            return self.held
        if not self.size:
            empty = self.builder.constant(np.empty(0, self.dtype.numpy))
            return Buffer.of(empty.name, self.dtype, *self.shape)
        axes = dense_axes(self.shape)
        stage = Stage.of(self.builder.name(), axes, self.element(position(axes)))
        return self.builder.computed(renamed(stage))

    @property
    def stored(self) -> Term:
        return self if self.held else Term.of(self.builder, self.buffer)

    @property
    def array(self) -> Array | None:
        """The tensor's elements if they follow from constants alone, and otherwise None."""
        return self._among(self.builder.constants)

    @property
    def known(self) -> Array | None:
        """As `array`, but a small tensor that follows from sizes gives an array of objects."""
        return self._among(self.builder.known)

    def _among(self, known: Mapping[str, Array]) -> Array | None:
        read = accesses(self.element(position(dense_axes(self.shape)))) if self.size else []
        if varies(*self.shape) or any(load.buffer.name not in self.builder.known for load in read):
            return None
        array = known.get(self.buffer.name)
        return None if array is None else array.reshape(self.shape)

    def viewed(self, shape: Shape, source: Callable[[Place], Place]) -> Term:
        """The tensor of that shape which has, at each place, the element at `source(place)`."""

        def element(place: Place) -> Value:
            pairs = zip(source(place), self.shape, strict=True)
            return self.element([Index.of(index if extent != 1 else 0) for index, extent in pairs])

        return Term(self.builder, tuple(shape), self.dtype, element)

    def broadcast(self, shape: Shape) -> Term:
        if tuple(shape) == self.shape:
            return self
        pairs = zip(self.shape[::-1], shape[::-1], strict=False)
        if len(common_shape(self.builder, self.shape, shape)) > len(shape) or any(
            old != new == 1 for old, new in pairs
        ):
            raise UnsupportedError(f"the shape {self.shape} does not broadcast to {tuple(shape)}")
        return self.viewed(shape, lambda place: place[len(place) - self.rank :])

    def cast(self, dtype: DType) -> Term:
        """The tensor in another type, as C casts. Any nonzero is true, and short integers wrap."""
        if dtype == self.dtype:
            return self
        if dtype == DType.BOOL:
            return mapped("ne", self.wide, 0)
        x = self
        if x.dtype != DType.FLOAT32 != dtype and (x.dtype.is_half or dtype.is_half):
            return x.cast(DType.FLOAT32).cast(dtype)
        if x.is_float and dtype.is_integer and (dtype.bits < 32 or dtype == DType.UINT32):
            x = x.cast(DType.INT64 if dtype == DType.UINT32 else DType.INT32)
        return Term(x.builder, x.shape, dtype, lambda p: cast(x.element(p), dtype))

    @property
    def wide(self) -> Term:
        """The tensor in float32 if it is in half precision, which is only for storing."""
        return self.cast(self.dtype.accumulator)

    def constant(self, array: Array) -> Term:
        """Another tensor of the same graph."""
        return constant(self.builder, array)

    def filled(self, number: float) -> Term:
        return full(self.builder, self.shape, number, self.dtype)

    def __add__(self, other: Operand) -> Term:
        return mapped("add", self, other)

    def __radd__(self, other: float) -> Term:
        return mapped("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return mapped("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return mapped("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return mapped("mul", self, other)

    def __rmul__(self, other: float) -> Term:
        return mapped("mul", other, self)

    def __truediv__(self, other: Operand) -> Term:
        """Divide floats. `arithmetic.quotient` divides integers."""
        return mapped("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return mapped("div", other, self)

    def __neg__(self) -> Term:
        return self * -1 if self.is_float else 0 - self

    def __lt__(self, other: Operand) -> Term:
        return mapped("lt", self, other)

    def __le__(self, other: Operand) -> Term:
        return mapped("le", self, other)

    def __gt__(self, other: Operand) -> Term:
        return mapped("gt", self, other)

    def __ge__(self, other: Operand) -> Term:
        return mapped("ge", self, other)

    def equals(self, other: Operand) -> Term:
        return mapped("eq", self, other)

    def __and__(self, other: Operand) -> Term:
        return mapped("and" if self.dtype == DType.BOOL else "bitwiseand", self, other)

    def __or__(self, other: Operand) -> Term:
        return mapped("or" if self.dtype == DType.BOOL else "bitwiseor", self, other)

    def __xor__(self, other: Operand) -> Term:
        return mapped("ne" if self.dtype == DType.BOOL else "bitwisexor", self, other)

    def __invert__(self) -> Term:
        return mapped("not", self) if self.dtype == DType.BOOL else self ^ -1


Operand = Term | float


def constant(builder: GraphBuilder, array: Array) -> Term:
    return Term.of(builder, builder.constant(np.asarray(array)))


def of_sizes(builder: GraphBuilder, sizes: Sequence[int]) -> Term:
    """A vector of int64 that has these sizes."""
    if not varies(*sizes):
        return constant(builder, np.array(sizes, np.int64))

    def element(place: Place) -> Value:
        value = number_of(sizes[0], DType.INT64)
        for at, size in enumerate(sizes[1:], 1):
            value = Select((place[0] - at,), number_of(size, DType.INT64), value)
        return value

    return Term(builder, (len(sizes),), DType.INT64, element).stored


def number_of(number: float, dtype: DType) -> Value:
    """A number as a value, rounded or wrapped to the type. It may be a `Size`."""
    if isinstance(number, Size):
        whole = IndexValue(number.index, DType.INT64)
        return cast(cast(whole, DType.FLOAT32) if dtype.is_half else whole, dtype)
    if dtype.is_integer and isinstance(number, int):
        return Const(np.array(number % 2**64, np.uint64).astype(dtype).item(), dtype)
    with np.errstate(all="ignore"):
        return Const(np.array(number, np.float64).astype(dtype.numpy).item(), dtype)


def full(builder: GraphBuilder, shape: Shape, number: float, dtype: DType) -> Term:
    value = number_of(number, dtype)
    return Term(builder, tuple(shape), dtype, lambda _: value)


def counting(builder: GraphBuilder, shape: Shape, axis: int, dtype: DType = DType.INT64) -> Term:
    """A tensor in which each element is its own index along the axis."""
    return Term(builder, tuple(shape), dtype, lambda place: IndexValue(place[axis], dtype))


def common_shape(builder: GraphBuilder, *shapes: Shape) -> tuple[int, ...]:
    """The shape that these broadcast to. An extent that varies never does, even if it is 1."""
    found = []
    for extents in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        long = [*dict.fromkeys(extent for extent in extents if extent != 1)]
        if sum(not varies(extent) for extent in long) > 1 or any(is_sure(-1 - n) for n in long):
            raise UnsupportedError(f"the shapes {shapes} do not broadcast")
        ones = [n for n in long if builder.ranges.largest(n) == 1] if long[1:] else []
        if 0 < len(ones) < len(long):
            raise UnsupportedError(
                f"it broadcasts {ones[0]}, which varies, unless --input-shape fixes that to 1"
            )
        found.append(reduce(builder.same, long or [1]))
    return tuple(found[::-1])


def aligned(*operands: Operand) -> list[Term]:
    """The operands, broadcast to one shape. The tensors must share a type, and numbers take it."""
    first, *others = (each for each in operands if isinstance(each, Term))
    if strange := {each.dtype for each in others} - {first.dtype}:
        raise UnsupportedError(f"it mixes {first.dtype} and {strange.pop()}")
    shape = common_shape(first.builder, first.shape, *(each.shape for each in others))
    return [
        x.broadcast(shape) if isinstance(x, Term) else full(first.builder, shape, x, first.dtype)
        for x in operands
    ]


def mapped(op: str, *operands: Operand) -> Term:
    """Apply one of the `OPERATIONS` to each element."""
    terms = aligned(*operands)
    dtype = OPERATIONS[op].rule.result([term.dtype for term in terms])

    def element(place: Place) -> Value:
        return Apply(op, tuple(term.element(place) for term in terms), dtype)

    return Term(terms[0].builder, terms[0].shape, dtype, element)


def where(condition: Term, then: Operand, otherwise: Operand) -> Term:
    """`then` where the condition holds, else `otherwise`. At least one of them is a tensor."""
    sides = aligned(then, otherwise)
    shape, dtype = common_shape(condition.builder, condition.shape, sides[0].shape), sides[0].dtype
    terms = [term.broadcast(shape) for term in (condition.cast(DType.BOOL), *sides)]

    def element(place: Place) -> Value:
        return Apply("select", tuple(term.element(place) for term in terms), dtype)

    return Term(condition.builder, shape, dtype, element)
