"""An operand's way from global memory to a lane's registers, through a tile in shared memory.

The tile's rows run as the operand does in global memory, so that filling it moves whole vectors.
They are ordered so that neighbouring lanes read neighbouring rows, and each row is shifted against
the last, by padding or by turning it around within 128 bytes, so that those lie in other banks.
"""

from dataclasses import dataclass
from functools import cached_property

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Node, Store, wrap
from nltsp.ir.values.nodes import Buffer, Load, Select, uncast
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.sketch import Limit
from tuner.backends.gpu.instructions import Instruction
from tuner.backends.gpu.matrices import Matrices, MatrixOperand
from tuner.backends.gpu.work import Loops, fused, span

ALL_BANKS_BYTES = 128


@dataclass(frozen=True)
class Staged:
    """One operand's tile in shared memory. `which` is 0 for the rows and 1 for the columns.

    A warp has `tiles` of the instruction's tiles along that side, interleaved in groups of `group`,
    so that a lane's own are neighbours. In one step a lane holds `held` elements of the depth.
    """

    make: Loops
    matrices: Matrices
    instruction: Instruction
    which: int
    name: str
    warps: Index
    tiles: Index
    group: Index
    held: int
    depth: Index
    stages: Index
    padded: Index

    @property
    def operand(self) -> MatrixOperand:
        return self.matrices.operands[self.which]

    @property
    def dtype(self) -> DType:
        return self.operand.dtype if self.instruction.dtype.is_byte else self.instruction.dtype

    @property
    def extent(self) -> Index:
        """How many rows, or columns, a block has."""
        return self.warps * self.tiles * self.instruction.side(self.which)

    def position(self, warp: Index, tile: Index, place: Index) -> Index:
        """The row or column of the block that a place in a warp's tile stands for."""
        side, group = self.instruction.side(self.which), self.group
        return warp * self.tiles * side + (tile // group * side + place) * group + tile % group

    def register(self, tile: Index, element: Index) -> Index:
        if self.operand.along_depth:
            return tile * self.held + element
        return (tile // self.group * self.held + element) * self.group + tile % self.group

    @cached_property
    def vector(self) -> int:
        return self.matrices.vector(self.operand, self.dtype)

    @cached_property
    def shared(self) -> Buffer:
        rows, columns = self._shape
        shape = self.stages, rows, columns + self.padded * self._skew
        return Buffer(f"{self.make.stage}.{self.name}", self.dtype, shape, "shared")

    def fragments(self, threads: Index) -> Buffer:
        shape = threads, self.tiles * self.held
        name = f"{self.make.stage}.{self.name}_held"
        return Buffer(name, self.dtype, shape, "local")

    def loads(self, threads: Index) -> Index:
        """How many loads each thread makes to fill the tile."""
        rows, columns = self._shape
        return rows.ceil_div(threads // (self._segment // self.vector)) * (columns // self._segment)

    @property
    def words(self) -> Index:
        """How many registers a thread's fragments take."""
        return self.tiles * (self.held * self.dtype.item_bytes // 4)

    def filling(self, threads: Index, copies: Index) -> Index:
        """About how many registers a thread needs to fill the tile."""
        source, item = uncast(self.operand.value), self.dtype.item_bytes
        can_copy = self.vector * item >= 4 and source.dtype == self.dtype
        words = (1 - (copies if can_copy else Index())) * max(self.vector * item // 4, 1)
        gathers = isinstance(source, Select) or len(self.operand.side) > 1
        return self.loads(threads) * (words + (4 if gathers else 2))

    def limits(self, threads: Index) -> list[Limit]:
        return [
            Limit("elements past a row's end", self._shape[1] % self._segment, 0, False),
            Limit("threads short of a row", self._segment // self.vector - threads, 0, False),
        ]

    def fill(
        self, threads: Index, turn: Index, start: Index, chunk: Index, batch: dict[str, Index]
    ) -> tuple[Node, ...]:
        """The loops in which a block copies the tile at `start`, and at `chunk` of the depth."""
        make, name, (rows, columns) = self.make, self.name, self._shape
        across = make.threads(f"{name}_column.1", self._segment // self.vector)
        down = make.threads(f"{name}_row.1", threads // across.extent)
        lane = make.of(f"{name}_column.2", self.vector, LoopKind.VECTOR)
        passes = make.of(f"{name}_row.0", rows.ceil_div(down.extent))
        segments = make.of(f"{name}_column.0", columns // self._segment)
        row, column = fused(passes, down), fused(segments, across, lane)
        if self.operand.along_depth:
            side, depth = _turned(row, self.group, self.instruction.side(self.which)), column
        else:
            side, depth = column, _turned(row, Index.of(self.held), self.instruction.depth_lanes)
        value = self.matrices.element(self.operand, start + side, chunk + depth, self.shared.dtype)
        store = Store(self.at(turn, row, column), substitute(value, batch), (rows - 1 - row,))
        return wrap([down, across, passes, segments, lane], store)

    def read(
        self, threads: list[For], turn: Index, step: Index, warp: Index, place: Index, part: Index
    ) -> tuple[Node, ...]:
        """The loops in which each thread loads its `part` of a step's depth, at its `place`."""
        make, name, lanes = self.make, self.name, self.instruction.depth_lanes
        if self.operand.along_depth:
            loops = [make.of(f"{name}.0", self.tiles), make.of("k.3", self.held, LoopKind.VECTOR)]
            row = (warp * self.tiles + fused(loops[0])) * self.instruction.side(self.which) + place
            column = (step * lanes + part) * self.held + fused(loops[1])
        else:
            groups, lane = make.of(f"{name}.0", self.tiles // self.group), self.group
            loops = [groups, make.of("k.3", self.held), make.of(f"{name}.1", lane, LoopKind.VECTOR)]
            row = (step * self.held + fused(loops[1])) * lanes + part
            column = self.position(warp, Index(), place) + fused(loops[2])
            column += fused(groups) * self.group * self.instruction.side(self.which)
        held = self.fragments(span(threads)).at(fused(*threads), fused(*loops))
        return wrap([*threads, *loops], Store(held, self.at(turn, row, column)))

    @property
    def _shape(self) -> tuple[Index, Index]:
        return (self.extent, self.depth) if self.operand.along_depth else (self.depth, self.extent)

    @property
    def _line(self) -> int:
        return ALL_BANKS_BYTES // self.instruction.dtype.item_bytes

    @property
    def _segment(self) -> Index:
        return self._shape[1].min(self._line)

    @property
    def _skew(self) -> int:
        skew_bytes = self.instruction.skews[self.operand.along_depth]
        return skew_bytes // self.instruction.dtype.item_bytes

    def at(self, turn: Index, row: Index, column: Index) -> Load:
        """An element of the tile for this turn of the pipeline."""
        if self._skew:
            segment, line = self._segment, row // (Index.of(self._line) // self._segment)
            turned = column + line * (1 - self.padded) * self._skew
            column = column // segment * segment + turned % segment
        return self.shared.at(turn % self.stages, row, column)


def _turned(row: Index, own: Index, lanes: int) -> Index:
    """The operand's row that a row of the tile holds, if each lane has `own` adjacent rows."""
    if own == Index.of(1) or lanes == 1:
        return row
    return (row // lanes // own * lanes + row % lanes) * own + row // lanes % own
