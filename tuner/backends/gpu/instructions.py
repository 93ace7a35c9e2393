"""How a warp multiplies: which lane holds what, for each instruction.

The order of the depth within an instruction is free, if both operands agree on it, and so is which
row or column of the tile each of its own stands for. The rules use both, so that a lane reads and
writes whole vectors, whichever way an operand lies, with no help from the other lanes.
"""

from dataclasses import dataclass, replace

from nltsp.ir.chips.gpu import GpuChip
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index


@dataclass(frozen=True)
class Instruction:
    """A warp's multiply instruction. Each pair of fields is for rows and for columns.

    The results lie over `lanes`, the columns' fastest, and each lane has `results`. An operand's
    depth is shared out among `depth_lanes`, which hold `depth` elements each. An instruction takes
    `row_tiles` of the rows' tiles at once.

    `skews` are the bytes of one row of shared memory that lanes read in one go: where the row runs
    along a side of the product, and where it runs along the depth. The `macro` of the headers is
    the chip's own for float16, unless it is given.
    """

    name: str
    dtype: DType
    lanes: tuple[int, int]
    results: tuple[int, int] = (1, 1)
    depth_lanes: int = 1
    depth: int = 1
    row_tiles: int = 1
    skews: tuple[int, int] = (0, 16)
    macro: str = ""

    @property
    def sums(self) -> DType:
        return DType.FLOAT32 if self.dtype.is_float else DType.INT32

    def side(self, which: int) -> int:
        """How many rows, or columns, a tile has."""
        return self.lanes[which] * self.results[which]

    def holder(self, side: Index, part: Index) -> Index:
        """The lane that holds a part of the depth of one row or column."""
        return side * 4 + part if self.name == "MMA" else part * 16 + side


def instruction(chip: GpuChip, dtype: DType) -> Instruction:
    """The instruction for operands of this type. Floats that the chip cannot take are widened."""
    plain = chip.lanes // 8, 8
    halves = {
        # mma.sync.m16n8k16, v_mfma_f32_16x16x16f16 and v_dot2_f32_f16
        "MMA": Instruction("MMA", DType.FLOAT16, (8, 4), (1, 2), 4, 4, row_tiles=2, skews=(32, 64)),
        "MFMA": Instruction("MFMA", DType.FLOAT16, (4, 16), (4, 1), 4, 4, skews=(64, 32)),
        "DOT2": Instruction("DOT2", DType.FLOAT16, plain, depth=2),
    }[chip.halves]
    if dtype.is_byte:
        # The same lanes hold the same words, with twice the elements in each.
        macro = "DOT4_BYTES" if halves.name == "DOT2" else f"{halves.name}_BYTES"
        return replace(halves, dtype=dtype, depth=2 * halves.depth, macro=macro)
    if dtype == DType.BFLOAT16 and chip.multiplies_bfloat16:
        return replace(halves, dtype=dtype, macro=f"{halves.name}_BF16")
    return halves if dtype == DType.FLOAT16 else Instruction("FMA", DType.FLOAT32, plain)
