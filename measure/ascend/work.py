"""Count what one tile of a kernel asks of a core: copies, vector instructions and cube cycles.

The counts follow what the vendor's compiler makes of the printed source. A block is one copy, an
operation on a block is one instruction or a fixed few, and nothing is computed twice. The cube and
the vector cores share no buffer, so a block that passes between them goes through the L2.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import ceil, gcd, log2, prod
from types import MappingProxyType
from typing import NamedTuple

from nltsp.codegen.triton.blocks import BLOCK_KINDS, cube_dtype, is_copied, is_hoisted, stride
from nltsp.codegen.triton.forms import folded, row_of, simpler
from nltsp.codegen.triton.values import is_global
from nltsp.ir.chips.ascend import FRACTAL, VECTOR_CORES_PER_CUBE, cube_slowness
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, stores
from nltsp.ir.operators import OPERATIONS, InTriton, Trait, having
from nltsp.ir.values.nodes import (
    Apply,
    Const,
    Gather,
    IndexValue,
    Load,
    Select,
    Value,
    apart,
    uncast,
)
from nltsp.ir.values.queries import accesses, gathers, loads, names, non_address_indices
from nltsp.ir.values.rewriting import substitute

LINE_BYTES = 512
# A row of a block starts at a multiple of this on the chip.
_ALIGNMENT_BYTES = 32
_FLOAT_BYTES, _LANES = 4, 64
# From L1 to the cube's two inputs, in a cycle.
_LEFT_BYTES, _RIGHT_BYTES = 256, 128
# This is assumed for a block that is loaded in the other order.
_TRANSPOSING = (2, 4)
# To sum the 64 elements that are left of a row.
_ROW_CYCLES = 7
# The scalar unit divides integers, and does all the work in 64 bits. Its cycles for an element are
# assumed.
_SCALAR_CYCLES = 4
# The compiler gathers this many steps of a loop before the cube and the vector cores change turns.
STEPS_IN_A_TURN = 4


class Pipe(Enum):
    """A core's copy engines. Each works through its own copies while the others run."""

    VECTOR_LOAD = auto()
    VECTOR_STORE = auto()
    CUBE_LOAD = auto()
    CUBE_STORE = auto()

    def cores(self, sharing: int) -> int:
        """How many cores divide a copy, where `sharing` vector cores serve one cube."""
        return sharing if self in (Pipe.VECTOR_LOAD, Pipe.VECTOR_STORE) else 1


@dataclass(frozen=True)
class Copy:
    """A block that is copied `times` in a tile. In memory it is `rows` separate runs of bytes.

    Each run starts at a multiple of `alignment_bytes`.
    """

    pipe: Pipe
    times: float
    rows: int
    row_bytes: int
    alignment_bytes: int = LINE_BYTES

    @property
    def lines(self) -> float:
        """How many of the L2's lines a row touches, on average."""
        whole = self.alignment_bytes * ceil(self.row_bytes / self.alignment_bytes)
        return (whole - self.alignment_bytes) / LINE_BYTES + 1

    @property
    def is_ragged(self) -> bool:
        """Whether each row must be shifted or padded on its way."""
        start = self.alignment_bytes if self.pipe is Pipe.CUBE_LOAD else 0
        return self.rows > 1 and gcd(self.row_bytes, start) % _ALIGNMENT_BYTES != 0

    @property
    def size_bytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass
class TileWork:
    """The work that one tile gives one core.

    `handoffs` counts the blocks passed between the cube and the vector cores outside the tile's
    loops, and `turns` the waits for those inside them. The copies in `once` come before the first
    tile, and serve all tiles.
    """

    once: list[Copy] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    instructions: float = 0
    vector_cycles: float = 0
    cube_cycles: float = 0
    feeding_cycles: float = 0
    handoffs: int = 0
    turns: float = 0

    def add_product(
        self, times: float, rows: int, depth: int, columns: int, item_bytes: int
    ) -> None:
        rows, depth, columns = (FRACTAL * ceil(side / FRACTAL) for side in (rows, depth, columns))
        self.cube_cycles += times * rows * depth * columns / FRACTAL**3 * cube_slowness(item_bytes)
        fed = depth * item_bytes * (rows / _LEFT_BYTES + columns / _RIGHT_BYTES)
        self.feeding_cycles += times * fed

    def add_instructions(
        self, times: float, count: int, cycles: float, extents: Sequence[int], sharing: int
    ) -> None:
        """Count vector instructions on a block, which `sharing` cores divide.

        Unaligned rows are padded, so no instruction spans two.
        """
        *rows, columns = 1, *extents
        if columns * _FLOAT_BYTES % _ALIGNMENT_BYTES:
            columns = _LANES * ceil(columns / _LANES)
        self.instructions += times * count
        self.vector_cycles += times * cycles * ceil(prod(rows) * columns / _LANES / sharing)

    def hand_over(
        self, times: float, out: Pipe, into: Pipe, size_bytes: int, sharing: int, turns: float = 0
    ) -> None:
        """Count a block that passes between the cube and the `sharing` vector cores.

        Inside a loop it passes in so many `turns`.
        """
        self.handoffs += not turns
        self.turns += turns
        for pipe in (out, into):
            self.copies.append(Copy(pipe, times, 1, size_bytes // pipe.cores(sharing)))


class Trips(NamedTuple):
    """The mean `steps` of a loop whose length differs from tile to tile, and its mean `turns`."""

    steps: float
    turns: float


def work_of(
    region: tuple[Node, ...], program: Nest, trips: Mapping[str, Trips] = MappingProxyType({})
) -> TileWork:
    """The work of a tile. `trips` has the loops that end early, by their variables."""
    counter = _Counter(region, program, trips)
    for path, store in stores(region):
        for write, value in zip(store.writes, apart(store.value), strict=True):
            counter.statement(path, Store(write, folded(value), store.guards, store.combine))
    return counter.work


class _Counter:
    def __init__(self, region: tuple[Node, ...], program: Nest, trips: Mapping[str, Trips]) -> None:
        self.work, self._region, self._program, self._trips = TileWork(), region, program, trips
        self._on_cube = any(f.kind is LoopKind.TENSOR for path, _ in stores(region) for f in path)
        self._sharing = VECTOR_CORES_PER_CUBE if self._on_cube else 1
        self._in_accumulators, self._done = set[str](), set[tuple[Value, ...]]()
        self._block: list[For] = []
        self._steps: list[For] = []

    def statement(self, path: tuple[For, ...], store: Store) -> None:
        self._block = [loop for loop in path if loop.kind in BLOCK_KINDS]
        self._steps = [loop for loop in path if loop.kind is LoopKind.SERIAL]
        write, value = store.write, store.value
        if not self._times:
            return
        if store.combine and self._block and self._block[0].kind is LoopKind.TENSOR:
            self._product(store)
        elif write.buffer.scope == "shared":
            self._operand(store)
        elif write.buffer.scope == "global" and self._is_accumulator(uncast(value)):
            self._copy(Pipe.CUBE_STORE, write, store.guards)
        else:
            self._value(value, store.guards)
            if store.combine:
                self._reduction(write)
            elif write.buffer.scope == "global":
                self._instructions(1, 1, names(write), write.dtype != value.dtype)
                self._copy(Pipe.VECTOR_STORE, write, store.guards)

    @property
    def _times(self) -> float:
        own = self._trips
        return prod(own[f.var].steps if f.var in own else int(f.extent) for f in self._steps)

    def _is_accumulator(self, value: Value) -> bool:
        return isinstance(value, Load) and value.buffer.name in self._in_accumulators

    def _product(self, store: Store) -> None:
        item_bytes = cube_dtype(store, self._region, self._program).item_bytes
        rows, depth, columns = (int(loop.extent) for loop in self._block)
        self.work.add_product(self._times, rows, depth, columns, item_bytes)
        self._in_accumulators.add(store.write.buffer.name)

    def _operand(self, store: Store) -> None:
        """Count a cube's operand. The cube loads it directly only if memory has it in that type."""
        dot = next(s for _, s in stores(self._region) if store.write.buffer in _buffers(s.value))
        dtype, source = cube_dtype(dot, self._region, self._program), accesses(store.value)[0]
        if is_copied(store.value) and source.buffer.scope == "global" and source.dtype == dtype:
            self._copy(Pipe.CUBE_LOAD, source, (*store.guards, *non_address_indices(store.value)))
            return
        self._value(store.value, store.guards)
        self._instructions(1, 1, names(store.write), source.dtype != dtype)
        self._hand_over(Pipe.VECTOR_STORE, Pipe.CUBE_LOAD, store.write, dtype.item_bytes)

    def _hand_over(self, out: Pipe, into: Pipe, block: Load, item_bytes: int) -> None:
        size_bytes = int(block.buffer.size) * item_bytes
        uneven = [self._trips[loop.var].turns for loop in self._steps if loop.var in self._trips]
        turns = sum(uneven) or ceil(self._times / STEPS_IN_A_TURN) * bool(self._steps)
        self.work.hand_over(self._times, out, into, size_bytes, self._sharing, turns)

    def _value(self, value: Value, guards: tuple[Index, ...]) -> None:
        # Stages name their loops apart, and the printed source has one variable for them all.
        lanes = {f.var: Index.of(f"{f.name.partition('.')[0]}{f.extent}") for f in self._block}
        if (key := (substitute(value, lanes),)) in self._done:
            return
        self._done.add(key)
        match value:
            case Load() if self._is_accumulator(value):
                self._in_accumulators.remove(value.buffer.name)
                self._hand_over(Pipe.CUBE_STORE, Pipe.VECTOR_LOAD, value, _FLOAT_BYTES)
            case Load() if value.buffer.scope == "global":
                self._copy(Pipe.VECTOR_LOAD, value, guards)
                steps = [step for loop in self._block if (step := stride(value, loop))]
                self._instructions(*_TRANSPOSING, names(value), steps != sorted(steps)[::-1])
            case Gather():
                self._value(row_of(value), guards)
                self._copy(Pipe.VECTOR_LOAD, value.place, guards, names(value.row))
            case IndexValue():
                self._instructions(3, 3, names(value))
            case Select():
                self._value(value.then, guards + value.guards)
                self._value(value.otherwise, guards)
                # Padding fills the block before the load. Any other `Select` is a `tl.where`.
                is_padding = is_global(uncast(value.then)) and isinstance(value.otherwise, Const)
                self._instructions(*((1, 1) if is_padding else (3, 5)), names(value))
            case Apply() if (plain := simpler(value)) is not None:
                self._value(plain, guards)
            case Apply():
                for operand in value.args:
                    self._value(operand, guards)
                self._operation(value)

    def _operation(self, value: Apply) -> None:
        own, vars_ = names(value), {loop.var for loop in self._block}
        blocks = [arg for arg in value.args if names(arg) & vars_]
        expansion = OPERATIONS[value.op].triton or InTriton("")
        cycles = expansion.cycles or max(len(blocks), 1)
        if value.dtype.is_integer and value.op != "cast":
            is_scalar = value.dtype is DType.INT64 or value.op in having(Trait.DIVIDES)
            cycles = _SCALAR_CYCLES * _LANES if is_scalar and blocks else cycles
        self._instructions(expansion.instructions, cycles, own)
        for arg in value.args:
            is_narrow = value.op != "cast" and isinstance(arg, Load) and arg.dtype != "float32"
            if is_narrow and (key := (arg, arg)) not in self._done:
                self._done.add(key)
                self._instructions(1, 1, names(arg))
        # A value for each row is first spread over the 32 bytes that an instruction can repeat.
        if self._block and any(self._block[-1].var not in names(arg) for arg in blocks):
            self._instructions(1, 1, own - {self._block[-1].var})

    def _reduction(self, total: Load) -> None:
        """Count a reduction: add halves until a row fits one instruction, and then sum each row."""
        every, kept = {loop.var for loop in self._block}, names(total)
        if gone := [loop for loop in self._block if loop.var not in kept]:
            along_rows = gone[-1] == self._block[-1]
            length = prod(int(loop.extent) for loop in gone) / (_LANES if along_rows else 1)
            self._instructions(max(ceil(log2(length)), 0) + 1, 2, every)
            rows = prod(int(loop.extent) for loop in self._block if loop not in gone)
            if along_rows:
                self.work.vector_cycles += self._times * rows * _ROW_CYCLES / self._sharing
        self._instructions(1, 2, kept, not gone or bool(self._steps))

    def _instructions(
        self, count: int, cycles: int, along: Collection[str], is_needed: bool = True
    ) -> None:
        if is_needed:
            extents = [int(loop.extent) for loop in self._block if loop.var in along]
            self.work.add_instructions(self._times, count, cycles, extents, self._sharing)

    def _copy(
        self, pipe: Pipe, access: Load, guards: tuple[Index, ...], by_data: Collection[str] = ()
    ) -> None:
        """Count a copy. A lookup makes one for each lane of the loops that it follows `by_data`."""
        item_bytes, row, rows, starts = access.dtype.item_bytes, 1, 1, access.address
        own = [loop for loop in self._block if loop.var in access.address.names - {*by_data}]
        copies = prod(int(loop.extent) for loop in self._block if loop.var in by_data)
        for loop in sorted(own, key=lambda loop: stride(access, loop)):
            is_padded = row > 1 and row * item_bytes % _ALIGNMENT_BYTES != 0
            if rows == 1 and stride(access, loop) == row and not is_padded:
                row, starts = row * _unmasked(loop, guards), starts.substitute({loop.var: 0})
            else:
                rows *= _unmasked(loop, guards)
        alignment = gcd(LINE_BYTES, *(weight * item_bytes for _, weight in starts.terms))
        cores = pipe.cores(self._sharing)
        rows, row = (ceil(rows / cores), row) if rows > 1 else (1, ceil(row / cores))
        copy = Copy(pipe, self._times * copies, rows, row * item_bytes, alignment)
        is_load = pipe in (Pipe.VECTOR_LOAD, Pipe.CUBE_LOAD) and not by_data
        if is_load and is_hoisted(access, guards, self._block):
            if own:  # A single number may even come with the launch.
                self.work.once.append(replace(copy, times=1))
        else:
            self.work.copies.append(copy)


def _as_load(gather: Gather) -> Load:
    """A load that touches as much as a lookup does whose rows all differ."""
    index = [*gather.place.index]
    index[gather.dimension] = sum(map(Index.of, names(gather.row)), Index())
    return gather.place.buffer.at(*index)


def _buffers(value: Value) -> set[object]:
    return {load.buffer for load in loads(value)}


def _unmasked(loop: For, guards: tuple[Index, ...]) -> int:
    """The lanes that the first tile copies. A block may be longer than its whole axis."""
    count = int(loop.extent)
    for guard in (g for g in guards if g.is_affine and g.step(loop.var) < 0):
        count = min(count, max(guard.offset // -guard.step(loop.var) + 1, 1))
    return count


def memory_bytes(
    region: tuple[Node, ...], cached: Collection[str], l2_bytes: int
) -> tuple[int, int]:
    """The bytes of device memory that a kernel reads and writes. The `cached` start in the L2.

    An element is fetched again if more than `l2_bytes` were touched since its last use.
    """
    places = {
        (access, tuple((loop.var, int(loop.extent)) for loop in path))
        for path, store in stores(region)
        for access in (*store.writes, *loads(store.value), *map(_as_load, gathers(store.value)))
        if access.buffer.scope == "global"
    }

    def touched(depth: int, weighted: bool = False) -> dict[str, int]:
        """For each buffer, the bytes that the loops from that depth on touch."""
        found: dict[str, dict[Index, int]] = {}
        for access, path in places:
            size = prod(n for var, n in path[depth:] if var in access.address.names)
            size = min(size * access.dtype.item_bytes, int(access.buffer.size_bytes))
            for at, (var, extent) in enumerate(path if weighted else ()):
                if var not in access.address.names and sum(touched(at + 1).values()) > l2_bytes:
                    size *= extent
            found.setdefault(access.buffer.name, {})[access.address] = size
        sizes = {access.buffer.name: int(access.buffer.size_bytes) for access, _ in places}
        return {
            name: max(*each.values(), min(sum(each.values()), sizes[name]))
            for name, each in found.items()
        }

    once = touched(0)
    moved = touched(0, weighted=True) if sum(once.values()) > l2_bytes else once
    moved = {name: size for name, size in moved.items() if name not in cached or size > l2_bytes}
    made = {write.buffer.name for _, store in stores(region) for write in store.writes}
    written = sum(moved.get(name, 0) for name in made)
    return sum(moved.values()) - written, written
