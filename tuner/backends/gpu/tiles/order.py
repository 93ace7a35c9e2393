"""The order in which a product's blocks start, which decides what they find in the L2.

Row by row, the blocks that run together share one row of tiles and read all the columns, so large
operands come from memory again for each row. If a group of rows goes through the columns together,
those blocks cover something nearer a square.
"""

from collections.abc import Sequence

from nltsp.ir.chips.gpu import GpuChip
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import Node, Until, wrap
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import IndexValue
from nltsp.ir.values.queries import loads
from nltsp.schedule.draft import Draft
from nltsp.schedule.sketch import Limit
from tuner.backends.gpu.matrices import Matrices
from tuner.backends.gpu.work import Loops, fused

_GROUPS = (1, 2, 4, 8, 16)
# A shorter side has so few tiles that the blocks which run together cover all of it.
_LEAST_SIDE = 512


class BlockOrder:
    """The `loops` over the blocks of one matrix, whose `tiles` have so many rows and columns.

    A block begins at the `starts`. If the order is a decision, `sharers` is how many of the blocks
    that start together read each byte.
    """

    def __init__(
        self, draft: Draft, make: Loops, matrices: Matrices, tiles: Sequence[Index], chip: GpuChip
    ) -> None:
        sides = (product(operand.side.values()) for operand in matrices.operands)
        rows, columns = (side.ceil_div(tile) for side, tile in zip(sides, tiles, strict=True))
        is_open = _outgrow_the_l2(matrices, chip)
        group = draft.hole(make.stage, "row_group", _GROUPS if is_open else (1,), 8)
        self.loops = [make.blocks("m.0", rows.ceil_div(group)), make.blocks("n.0", columns)]
        row, self._make = fused(self.loops[0]), make
        self.sharers: Index | None = None
        if is_open:
            self.loops.append(make.blocks("m.group", group))
            row = fused(self.loops[0], self.loops[2])
            self.sharers = _sharers(rows, columns, group, tiles, chip.cores)
            if not rows.names - {hole.name for hole in draft.holes}:
                draft.limits.append(Limit("rows short of a group", group - rows * 2 + 1, 0, False))
        self.starts, self._left = [row * tiles[0], fused(self.loops[1]) * tiles[1]], rows - row

    def around(self, body: Sequence[Node]) -> tuple[Node, ...]:
        """The blocks, with their work. The last group's blocks past the last row do nothing."""
        if self.sharers is None:
            return wrap(self.loops, *body)
        stop = IndexValue(self._left, DType.INT64)
        return wrap(
            [*self.loops, Until(f"{self._make.stage}:inside", Index.of(1), stop=stop)], *body
        )


def _outgrow_the_l2(matrices: Matrices, chip: GpuChip) -> bool:
    """Whether one product's operands take over half the L2. A large one is two caches in effect."""
    buffers = {load.buffer for operand in matrices.operands for load in loads(operand.value)}
    size_bytes = sum(nominal(buffer.size_bytes) for buffer in buffers)
    size_bytes //= nominal(product(matrices.batch.values()))
    is_wide = min(operand.extent for operand in matrices.operands) >= _LEAST_SIDE
    return is_wide and size_bytes > chip.l2_mib << 19


def _sharers(
    rows: Index, columns: Index, group: Index, tiles: Sequence[Index], cores: int
) -> Index:
    together = (rows * columns).min(cores)
    down = (together.ceil_div(group * columns) * group).min(rows)
    across = together.ceil_div(group.min(rows)).min(columns)
    return (together * (tiles[0] + tiles[1])).ceil_div(down * tiles[0] + across * tiles[1])
