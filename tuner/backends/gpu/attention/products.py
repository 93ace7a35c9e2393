"""Attention's two products, seen as matrices."""

from dataclasses import dataclass
from math import inf

from nltsp.ir.algorithm import Axis
from nltsp.ir.chips.gpu import GpuChip
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import Apply, Const, Value
from nltsp.ir.values.queries import loads
from nltsp.schedule.patterns import stride
from tuner.algorithms.attention.definition import Attention
from tuner.backends.gpu.instructions import Instruction, instruction
from tuner.backends.gpu.matrices import Matrices, MatrixOperand
from tuner.backends.gpu.work import Sizes, sizes_of


@dataclass(frozen=True)
class AttentionProducts:
    """Queries times keys give the `dots`, short of a `factor`. Shares times values give `mixed`.

    The `rows` are all the queries that share their keys, with the longest axis first, so a group's
    heads read each key once. They are the `side` of both products, 0 or 1, on which a lane's
    results are those that it must hold of an operand. The shares then stay in their registers.
    """

    unit: Instruction
    side: int
    rows: Sizes
    batch: Sizes
    dots: Matrices
    mixed: Matrices
    factor: float

    @staticmethod
    def of(attention: Attention, chip: GpuChip) -> "AttentionProducts":
        (width,), key, depth = attention.widths, attention.key, attention.depth
        rows = sizes_of(sorted(attention.rows, key=lambda axis: -nominal(axis.extent)))
        batch = sizes_of(axis for axis in attention.queries if axis.name not in rows)
        query, factor = _unscaled(attention.query)
        queries = MatrixOperand(query, rows, True)
        keys, values = _operand(attention.keys, key, depth), _operand(attention.values, width, key)
        # The shares are rounded to the operands' type, which only a result as narrow can bear.
        types = {queries.dtype, keys.dtype, values.dtype, attention.write.dtype}
        unit = instruction(chip, types.pop() if len(types) == 1 else DType.FLOAT32)
        unit = unit if unit.dtype.is_float else instruction(chip, DType.FLOAT32)
        shares, side = MatrixOperand(Const(0, unit.dtype), rows, True), int(unit.name == "MFMA")
        dots, mixed = (
            Matrices((other, own) if side else (own, other), batch, sizes_of([axis]))
            for own, other, axis in ((queries, keys, depth), (shares, values, key))
        )
        return AttentionProducts(unit, side, rows, batch, dots, mixed, factor)

    def over_rows(self, start: Index, count: Index) -> tuple[dict[str, Index], dict[str, Index]]:
        """An index for the rows' axes and its loops' extents, which cover `count` rows or more."""
        inner, first = Index.of(1), [*self.rows][:1]
        for extent in [*self.rows.values()][1:]:
            inner *= extent
        at = dict.fromkeys(first, (start + Index.of(":row")) // inner)
        return at, {**self.rows, ":row": count}


def _operand(value: Value, side: Axis, depth: Axis) -> MatrixOperand:
    def step(axis: Axis) -> float:
        return next((abs(nominal(stride(x, axis))) for x in loads(value)), 0) or inf

    return MatrixOperand(value, sizes_of([side]), step(depth) <= step(side))


def _unscaled(query: Value) -> tuple[Value, float]:
    """The query without its constant factors, which would widen it, and their product."""
    match query:
        case Apply("mul", (plain, Const(number))) | Apply("mul", (Const(number), plain)):
            plain, factor = _unscaled(plain)
            if MatrixOperand(plain, {}, True).dtype.is_half:
                return plain, factor * number
    return query, 1
