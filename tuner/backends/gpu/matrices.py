"""A sum of products, seen as a batch of matrix products: implicit GEMM."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf

from nltsp.codegen.gpu.indices import byte_sharers, is_uniform, is_vector
from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.chips.gpu import VECTOR_BYTES
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import nominal, planned
from nltsp.ir.values.nodes import Apply, Const, Select, Value, cast, uncast
from nltsp.ir.values.queries import loads
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.patterns import factors, only_in, stride
from tuner.algorithms.narrow.blocks import weights_in_blocks
from tuner.backends.gpu.work import Sizes, coordinates, count_of, powers, sizes_of, within


@dataclass(frozen=True)
class MatrixOperand:
    """One operand of a matrix product.

    `side` has the axes that only this operand moves along. In memory the operand runs either along
    those axes or `along_depth`.
    """

    value: Value
    side: Sizes
    along_depth: bool

    @property
    def extent(self) -> int:
        return planned(count_of(self.side))

    @property
    def dtype(self) -> DType:
        """The value's type before any widening. A narrowing cast counts, because it rounds."""
        return _unwidened(self.value).dtype


@dataclass(frozen=True)
class Matrices:
    """A batch of matrix products.

    The first operand gives the rows. The second gives the columns, along which the result runs in
    memory.
    """

    operands: tuple[MatrixOperand, MatrixOperand]
    batch: Sizes
    depth: Sizes

    @staticmethod
    def of(stage: Stage) -> Matrices | None:
        """The stage as matrices, or None if it is no sum of products of that form.

        A depthwise convolution is not, because its result runs along an axis of the batch.
        """
        pair = factors(stage)
        are_floats = all(each.dtype.is_float for each in (stage.value, *map(uncast, pair)))
        return Matrices._with(stage, pair) if are_floats else None

    @staticmethod
    def of_quantized(stage: Stage, result: DType) -> Matrices | None:
        """As `of`, for a product of bytes, or of weights that are unpacked as they are read.

        Those weights are rounded to 16 bits only if their scales, the other operand and the
        `result` all have that type, as the network's own arithmetic then has.
        """
        if parts := weights_in_blocks(stage):
            row, weights = stage.value.operands
            if result.is_half and _unwidened(row).dtype == _unwidened(parts[3]).dtype == result:
                weights = cast(cast(weights, result), DType.FLOAT32)
            return Matrices._with(stage, (row, weights), is_packed=True)
        pair = factors(stage)
        are_bytes = all(_unwidened(each).dtype.is_byte for each in pair)
        return (
            Matrices._with(stage, pair) if are_bytes and stage.value.dtype == DType.INT32 else None
        )

    @staticmethod
    def _with(stage: Stage, pair: tuple[Value, ...], is_packed: bool = False) -> Matrices | None:
        depth_names = {axis.name for axis in stage.reduce}
        long = tuple(axis for axis in stage.axes if axis.extent != 1)
        if not (pair and long) or any(guard.names & depth_names for guard in stage.guards):
            return None
        if only_in(pair[0], pair[1], long[-1:]):
            pair = pair[::-1]
        sides = only_in(pair[0], pair[1], long), only_in(pair[1], pair[0], long)
        if long[-1] not in sides[1] or not all(map(loads, pair)):
            return None

        def step(value: Value, axis: Axis) -> float:
            return abs(nominal(stride(loads(value)[0], axis))) or inf if axis.extent != 1 else inf

        def operand(value: Value, side: list[Axis]) -> MatrixOperand:
            along = is_packed or not side or step(value, depth[-1]) <= step(value, side[-1])
            return MatrixOperand(value, sizes_of(side), along)

        depth = sorted(stage.reduce, key=lambda axis: -min(step(each, axis) for each in pair))
        depth = [*stage.reduce] if is_packed else depth
        left, right = map(operand, pair, sides)
        batch = [axis for axis in stage.axes if axis not in sides[0] + sides[1]]
        return Matrices((left, right), sizes_of(batch), sizes_of(depth))

    @property
    def length(self) -> int:
        return planned(count_of(self.depth))

    @property
    def dtype(self) -> DType:
        """The narrowest type that holds both operands. Bytes may differ in their signs."""
        left, right = (each.dtype for each in self.operands)
        return left if left.is_byte or (left == right and left.is_half) else DType.FLOAT32

    def element(self, operand: MatrixOperand, side: Index, depth: Index, dtype: DType) -> Select:
        """One element of an operand, which is zero past the matrix's edges."""
        at = coordinates(side, operand.side) | coordinates(depth, self.depth)
        value, zero = substitute(cast(_unwidened(operand.value), dtype), at), Const(0, dtype)
        guards = within(side, operand.side), within(depth, self.depth)
        if isinstance(value, Select) and value.otherwise == zero:
            return replace(value, guards=guards + value.guards)
        return Select(guards, value, zero)

    def vector(self, operand: MatrixOperand, dtype: DType) -> int:
        """How many of the operand's elements can always be loaded as one vector."""
        extents = {":across": Index.of(1 << 30), ":start": Index.of(1 << 30), **self.batch}
        units = {name: Index() for name, extent in self.batch.items() if extent == Index.of(1)}
        for width in reversed(powers(1, VECTOR_BYTES // dtype.item_bytes)):
            extents[":lane"] = Index.of(width)
            along, across = Index.of(":start") * width + Index.of(":lane"), Index.of(":across")
            side, depth = (across, along) if operand.along_depth else (along, across)
            element = substitute(self.element(operand, side, depth, dtype), units)
            assert isinstance(element, Select)
            if all(is_uniform(guard, ":lane", extents) for guard in element.guards) and all(
                (byte_sharers if first.dtype.is_byte else is_vector)(
                    first.address, ":lane", extents
                )
                for first in loads(element)[:1]
            ):
                return width
        return 1


def _unwidened(value: Value) -> Value:
    match value:
        case Apply("cast", (inner,), DType.FLOAT32) if inner.dtype.is_half:
            return inner
        case Apply("cast", (inner,), DType.INT32) if inner.dtype.is_byte:
            return inner
    return value
