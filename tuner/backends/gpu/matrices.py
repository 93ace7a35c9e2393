"""A sum of products, seen as a batch of matrix products: implicit GEMM."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf

from nltsp.codegen.gpu.indices import is_uniform, is_vector
from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.chips.gpu import VECTOR_BYTES
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import nominal, planned
from nltsp.ir.values.nodes import Const, Select, Value, cast, uncast
from nltsp.ir.values.queries import loads
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.patterns import factors, only_in, stride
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
        pair, depth_names = factors(stage), {axis.name for axis in stage.reduce}
        long = tuple(axis for axis in stage.axes if axis.extent != 1)
        if not (pair and long) or any(guard.names & depth_names for guard in stage.guards):
            return None
        if only_in(pair[0], pair[1], long[-1:]):
            pair = pair[::-1]
        sides = only_in(pair[0], pair[1], long), only_in(pair[1], pair[0], long)
        values = stage.value, *map(uncast, pair)
        if long[-1] not in sides[1] or not all(each.dtype.is_float for each in values):
            return None

        def step(value: Value, axis: Axis) -> float:
            return abs(nominal(stride(loads(value)[0], axis))) or inf if axis.extent != 1 else inf

        depth = sorted(stage.reduce, key=lambda axis: -min(step(each, axis) for each in pair))
        left, right = (
            MatrixOperand(v, sizes_of(side), not side or step(v, depth[-1]) <= step(v, side[-1]))
            for v, side in zip(pair, sides, strict=True)
        )
        batch = [axis for axis in stage.axes if axis not in sides[0] + sides[1]]
        return Matrices((left, right), sizes_of(batch), sizes_of(depth))

    @property
    def length(self) -> int:
        return planned(count_of(self.depth))

    @property
    def of_halves(self) -> bool:
        """Whether both operands are float16 before they are widened to float32.

        A cast to float16 on the way is not undone, because it rounds.
        """
        return all(_unwidened(each.value).dtype == DType.FLOAT16 for each in self.operands)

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
            if is_vector(loads(element)[0].address, ":lane", extents) and all(
                is_uniform(guard, ":lane", extents) for guard in element.guards
            ):
                return width
        return 1


def _unwidened(value: Value) -> Value:
    inner = uncast(value)
    return inner if value == cast(inner, DType.FLOAT32) else value
