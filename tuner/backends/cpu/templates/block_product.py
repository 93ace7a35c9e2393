"""Sketches for a product whose weights have a few bits, and a scale for each block.

The weights stay packed in memory. A register tile sums a chunk of a block without any scale, in
integers if the rows are bytes, and then adds that to its floats:

    y += (dots - zero * sum of the rows) * (scale of the rows * scale of the weights)

A `panel` sketch unpacks a tile's columns once for a whole block of rows. An `inline` one unpacks
them in registers as it goes, which suits a few rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind, Prefetch, Store
from nltsp.ir.sizes import varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Buffer, Const, Load, Value, apply, cast, uncast
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.draft import even_sizes, ladder
from nltsp.schedule.intrinsics import Intrinsic, intrinsics_of
from nltsp.schedule.sketch import Sketch
from tuner.algorithms.narrow.blocks import BLOCK, COLUMN, ROW, WITHIN, BlockProduct
from tuner.backends.cpu.templates.writer import Template

_FLOAT, _ZERO = DType.FLOAT32, Const(0, DType.FLOAT32)
# So many products of signed bytes with 4 bits fit in two sums of 16 bits.
_CHUNK = 32
_PLANES, _AHEAD_BYTES = 4, 2048
_MAX_ROWS, _MAX_VECTORS, _MAX_TILES_IN_BLOCK = 12, 4, 64


@dataclass(frozen=True)
class _Arithmetic:
    """How a tile multiplies: the operands' types, and the instruction if there is one.

    Weights are packed into `unit`s. A lane takes `depth` of those at a time.
    """

    rows: DType
    columns: DType
    unit: DType
    lanes: int
    intrinsic: Intrinsic | None = None

    @staticmethod
    def of(product: BlockProduct, target: Target) -> "_Arithmetic":
        for each in intrinsics_of(target) if product.row_scale else ():
            if each.rows is DType.INT16:
                return _Arithmetic(DType.INT16, DType.INT16, DType.UINT8, each.lanes, each)
            is_exact = product.bits < 8 or (each.rows is DType.UINT8 and not each.halves)
            if each.rows.is_byte and is_exact:
                return _Arithmetic(DType.INT8, each.rows, DType.UINT8, each.lanes, each)
        return _Arithmetic(_FLOAT, _FLOAT, DType.UINT32, target.vector_bytes // 4)

    @property
    def depth(self) -> int:
        return self.intrinsic.depth if self.intrinsic else 1

    @property
    def sums(self) -> DType:
        return self.intrinsic.sums if self.intrinsic else _FLOAT


def sketches(algorithm: Algorithm, product: BlockProduct, target: Target) -> Iterator[Sketch]:
    arithmetic = _Arithmetic.of(product, target)
    algorithm = replace(algorithm, name="blocks")
    for style in ("inline",) if product.rows == 1 else ("inline", "panel"):
        yield _BlockTemplate(algorithm, product, arithmetic, target, style).sketch()


class _BlockTemplate:
    def __init__(
        self,
        algorithm: Algorithm,
        product: BlockProduct,
        arithmetic: _Arithmetic,
        target: Target,
        style: str,
    ) -> None:
        self._product, self._arithmetic, self._target = product, arithmetic, target
        self._style, self._nest = style, Template(algorithm, target)
        nest, lanes = self._nest, arithmetic.lanes
        # A block is some chunks, a chunk some slots, and a slot has some fields in each unit.
        self._chunk = min(product.block, _CHUNK)
        self._chunks, self._fields = (
            product.block // self._chunk,
            arithmetic.unit.bits // product.bits,
        )
        self._slots = self._chunk // (self._fields * arithmetic.depth)
        self._planes = min(self._slots, _PLANES)
        rows = product.rows
        heights = range(1, _MAX_ROWS + 1) if varies(rows) else even_sizes(rows, _MAX_ROWS)
        self._height = nest.hole("rows", heights, 4 if style == "panel" else 1)
        across = -(-product.columns // lanes)
        self._vectors = nest.hole("vectors", range(1, min(across, _MAX_VECTORS) + 1), 2)
        self._down = Index.of(rows).ceil_div(self._height)
        self._across = Index.of(across).ceil_div(self._vectors)
        nest.limit("registers", (self._height + 1) * self._vectors + 2, target.registers)
        self._ahead_bytes = (nest.hole("prefetch", (1, 2), 2) - 1) * _AHEAD_BYTES

    def sketch(self) -> Sketch:
        nest, product = self._nest, self._product
        with nest.setup():
            self._scales = self._packed_by_blocks("scales", product.scale)
            is_fixed = isinstance(product.zero, Const)
            self._zeros = None if is_fixed else self._packed_by_blocks("zeros", product.zero)
            self._steps = self._packed_steps()
        self._copy_rows()
        wide = self._tiles_in_block("column_tiles", self._across, product.columns, 4)
        tall = self._tiles_in_block("row_tiles", self._down, product.rows, 32)
        with (
            nest.parallel("m.0", self._down.ceil_div(tall)) as row_block,
            nest.parallel("n.0", self._across.ceil_div(wide)) as column_block,
            nest.serial("n.1", wide, self._across - column_block * wide) as column_tile,
        ):
            across = column_block * wide + column_tile
            panel = self._panel(across) if self._style == "panel" else None
            with nest.serial("m.1", tall, self._down - row_block * tall) as row_tile:
                self._tile(row_block * tall + row_tile, across, panel)
        intrinsic = self._arithmetic.intrinsic
        return nest.finish(intrinsic.name if intrinsic else "floats", self._style)

    def _tiles_in_block(self, name: str, tiles: Index, extent: int, default: int) -> Index:
        most = _MAX_TILES_IN_BLOCK if varies(extent) else min(extent, _MAX_TILES_IN_BLOCK)
        return tiles.ceil_div(tiles.ceil_div(self._nest.hole(name, ladder(most), default)))

    def _column(self, across: Index, vector: Index, lane: Index) -> Index:
        return (across * self._vectors + vector) * self._arithmetic.lanes + lane

    def _slot(self, across: Index, block: Index, chunk: Index, slot: Index) -> tuple[Index, ...]:
        """A slot's place among the packed weights. A core reads several planes faster than one."""
        return slot % self._planes, across, block, chunk, slot // self._planes

    def _packed_by_blocks(self, name: str, value: Value) -> Buffer:
        nest, product, lanes = self._nest, self._product, self._arithmetic.lanes
        value, shape = uncast(value), (self._across, product.blocks, self._vectors, lanes)
        packed = nest.buffer(name, value.dtype, *shape, scope="global")
        with (
            nest.serial("n", self._across) as across,
            nest.serial("b", product.blocks) as block,
            nest.serial("v", self._vectors) as v,
            nest.serial("l", lanes) as lane,
        ):
            column = self._column(across, v, lane).min(product.columns - 1)
            at = {COLUMN: column, BLOCK: block}
            nest.set(packed.at(across, block, v, lane), substitute(value, at))
        return packed

    def _packed_steps(self) -> Buffer:
        nest, product, arithmetic = self._nest, self._product, self._arithmetic
        slots, unit, depth = self._slots, arithmetic.unit, arithmetic.depth
        outer = self._planes, self._across, product.blocks, self._chunks, slots // self._planes
        packed = nest.buffer(
            "steps", unit, *outer, self._vectors, arithmetic.lanes * depth, scope="global"
        )
        with (
            nest.parallel("n", self._across) as across,
            nest.serial("v", self._vectors) as v,
            nest.serial("l", arithmetic.lanes) as lane,
            nest.serial("b", product.blocks) as block,
            nest.serial("c", self._chunks) as chunk,
            nest.serial("s", slots) as slot,
            nest.unroll("d", depth) as d,
        ):
            at = {COLUMN: self._column(across, v, lane).min(product.columns - 1), BLOCK: block}
            word: Value = Const(0, unit)
            for field in range(self._fields):
                within = chunk * self._chunk + (slot * self._fields + field) * depth + d
                step = cast(substitute(product.steps, at | {WITHIN: within}), unit)
                step = apply("lshift", step, Const(field * product.bits, unit))
                word = apply("bitwiseor", word, step)
            nest.set(packed.at(*self._slot(across, block, chunk, slot), v, lane * depth + d), word)
        return packed

    def _copy_rows(self) -> None:
        """Lay the rows out tile by tile, with each chunk's sum and scale. The last row repeats."""
        nest, product, arithmetic = self._nest, self._product, self._arithmetic
        shape = self._down, product.blocks, self._chunks, self._height
        self._rows = nest.buffer("rows", arithmetic.rows, *shape, self._chunk, scope="global")
        self._facts = nest.buffer("facts", _FLOAT, *shape, 2, scope="global")
        total = nest.buffer("total", arithmetic.sums).at()
        # One share wakes no other thread.
        most = 1 if product.rows == 1 else 4 * self._target.cores
        shares = nest.hole("shares", (1, most), most if self._style == "panel" else 1)
        each = self._down.ceil_div(shares)
        with (
            nest.parallel("share", shares) as share,
            nest.serial("m", each, self._down - share * each) as tile,
            nest.serial("r", self._height) as r,
            nest.serial("b", product.blocks) as block,
            nest.serial("c", self._chunks) as chunk,
        ):
            down = share * each + tile
            place = down, block, chunk, r
            at = {ROW: (down * self._height + r).min(product.rows - 1), BLOCK: block}
            with nest.vector("k", self._chunk) as k:
                row = substitute(product.row, at | {WITHIN: chunk * self._chunk + k})
                nest.set(self._rows.at(*place, k), cast(row, arithmetic.rows))
            nest.set(total, Const(0, total.dtype))
            with nest.unroll("k", self._chunk) as k:
                nest.accumulate(total, cast(self._rows.at(*place, k), total.dtype))
            # A zero that all the weights share is multiplied here.
            whole = cast(total, _FLOAT)
            whole = whole if self._zeros else apply("mul", whole, product.zero)
            nest.set(self._facts.at(*place, 0), whole)
            if product.row_scale:
                nest.set(self._facts.at(*place, 1), substitute(product.row_scale, at))

    def _unpack(self, into: Buffer, place: tuple[Index, ...], source: tuple[Index, ...]) -> None:
        """Unpack a slot, whose place among the packed weights is `source`."""
        nest, arithmetic, bits = self._nest, self._arithmetic, self._product.bits
        unit = arithmetic.unit
        for field in range(self._fields):
            with (
                nest.unroll("v", self._vectors) as v,
                nest.vector("l", arithmetic.lanes * arithmetic.depth) as lane,
            ):
                step = apply(
                    "rshift",
                    self._steps.at(*self._slot(*source), v, lane),
                    Const(field * bits, unit),
                )
                step = apply("bitwiseand", step, Const(2**bits - 1, unit))
                # x86 converts only signed integers to floats.
                whole = step if arithmetic.intrinsic else cast(step, DType.INT32)
                ahead = (
                    None if field else Prefetch(self._steps.name, self._ahead_bytes // self._planes)
                )
                write = into.at(*place, field, v, lane)
                nest.add(Store(write, cast(whole, arithmetic.columns), prefetch=ahead))

    def _unpacked(self, *outer: int) -> Buffer:
        arithmetic = self._arithmetic
        slot = self._fields, self._vectors, arithmetic.lanes * arithmetic.depth
        return self._nest.buffer("unpacked", arithmetic.columns, *outer, *slot)

    def _panel(self, across: Index) -> Buffer:
        nest, blocks = self._nest, self._product.blocks
        panel = self._unpacked(blocks, self._chunks, self._slots)
        with (
            nest.serial("b", blocks) as block,
            nest.serial("c", self._chunks) as chunk,
            nest.unroll("s", self._slots) as slot,
        ):
            self._unpack(panel, (block, chunk, slot), (across, block, chunk, slot))
        return panel

    def _each(self) -> Iterator[tuple[Index, Index, Index]]:
        """The loops over a register tile. It yields once, and closes them when it goes on."""
        nest = self._nest
        with (
            nest.unroll("r", self._height) as r,
            nest.unroll("v", self._vectors) as v,
            nest.vector("l", self._arithmetic.lanes) as lane,
        ):
            yield r, v, lane

    def _tile(self, down: Index, across: Index, panel: Buffer | None) -> None:
        nest, product = self._nest, self._product
        acc = nest.buffer("acc", _FLOAT, self._height, self._vectors, self._arithmetic.lanes)
        for place in self._each():
            nest.set(acc.at(*place), _ZERO)
        with nest.serial("b", product.blocks) as block, nest.serial("c", self._chunks) as chunk:
            dots = self._dots((down, block, chunk), across, panel)
            for r, v, lane in self._each():
                total, row_scale = (self._facts.at(down, block, chunk, r, at) for at in (0, 1))
                own, offset = (across, block, v, lane), cast(total, _FLOAT)
                if self._zeros:
                    offset = apply("mul", total, cast(self._zeros.at(*own), _FLOAT))
                scale = cast(self._scales.at(*own), _FLOAT)
                scale = apply("mul", scale, row_scale) if product.row_scale else scale
                term = apply("mul", apply("sub", cast(dots.at(r, v, lane), _FLOAT), offset), scale)
                ahead = Prefetch(self._scales.name, self._ahead_bytes // 4)
                nest.add(Store(acc.at(r, v, lane), term, combine="add", prefetch=ahead))
        for r, v, lane in self._each():
            row, column = down * self._height + r, self._column(across, v, lane)
            store = product.store(acc.at(r, v, lane)).substitute({ROW: row, COLUMN: column})
            nest.add(replace(store, guards=(product.rows - 1 - row, product.columns - 1 - column)))

    def _dots(self, rows: tuple[Index, ...], across: Index, panel: Buffer | None) -> Buffer:
        """Sum the products of one chunk, whose place among the copied rows is `rows`."""
        nest, arithmetic, (_, block, chunk) = self._nest, self._arithmetic, rows
        name = arithmetic.intrinsic.name if arithmetic.intrinsic else ""
        has_pairs = bool(arithmetic.intrinsic and arithmetic.intrinsic.halves)
        shape = self._height, self._vectors, arithmetic.lanes
        dots = nest.buffer("dots", arithmetic.sums, *shape)
        pairs = nest.buffer("pairs", DType.INT16, *shape[:2], 2 * arithmetic.lanes)
        for r, v, lane in self._each():
            nest.set(dots.at(r, v, lane), Const(0, dots.dtype))
        if has_pairs:
            with (
                nest.unroll("r", self._height) as r,
                nest.unroll("v", self._vectors) as v,
                nest.vector("l", 2 * arithmetic.lanes) as lane,
            ):
                nest.set(pairs.at(r, v, lane), Const(0, pairs.dtype))
        with nest.loop(LoopKind.UNROLL if has_pairs else LoopKind.SERIAL, "s", self._slots) as s:
            place = block, chunk, s
            if not (unpacked := panel):
                self._unpack(unpacked := self._unpacked(), (), (across, *place))
            with nest.unroll("f", self._fields) as field:
                for r, v, lane in self._each():
                    with nest.loop(LoopKind.TENSOR, "d", depth := arithmetic.depth) as d:
                        row = self._rows.at(*rows, r, (s * self._fields + field) * depth + d)
                        step = unpacked.at(*(place if panel else ()), field, v, lane * depth + d)
                        sums = (
                            pairs.at(r, v, 2 * lane + d // 2) if has_pairs else dots.at(r, v, lane)
                        )
                        nest.add(_summing(sums, name, row, step))
        for r, v, lane in self._each() if has_pairs else ():
            with nest.loop(LoopKind.TENSOR, "d", 2) as d:
                nest.add(_summing(dots.at(r, v, lane), name, pairs.at(r, v, 2 * lane + d)))
        return dots


def _summing(sums: Load, intrinsic: str, *operands: Load) -> Store:
    first, *second = (cast(operand, sums.dtype) for operand in operands)
    term = apply("mul", first, *second) if second else first
    return Store(sums, term, combine="add", intrinsic=intrinsic)
