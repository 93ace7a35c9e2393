"""Sketches for CPUs.

A reduction gets Ansor's multi-level tiling, from the outside in: parallel blocks, perhaps a block
of the reduction, the tiles of one block, the reduction, and a tile of rows by vectors that stays
in registers. Any other stage is vectorised along its last axis.

An axis whose extent each call gives is taken to be long. Its tiles are fixed all the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind
from nltsp.ir.sizes import dimensions_of, nominal, varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Gather, Load, Scatter, Value, apart, operands_first, uncast
from nltsp.ir.values.queries import loads, names
from nltsp.runtime.planning import private_bytes
from nltsp.schedule.draft import Draft, divisors, even_sizes, ladder
from nltsp.schedule.epilogue import FusedStage
from nltsp.schedule.intrinsics import INTRINSICS
from nltsp.schedule.patterns import (
    factors,
    fuse,
    is_weight,
    iterations,
    long_axes,
    selectors,
)
from nltsp.schedule.sketch import Limit, NestSketch
from nltsp.schedule.steps import CacheWrite, ComputeAt, Pack, Tensorize

# Private buffers live on the stack, and a thread may have no more than 2 MiB of that.
STACK_BYTES = 1 << 20
# Below this many iterations a stage is over before other threads would have woken.
_PARALLEL_ITERATIONS = 1 << 14
_MAX_VECTORS = 8
_MAX_TILES_IN_BLOCK = 64
# Along an axis that varies, a tile is compiled once for each count of its rows.
_MAX_OPEN_ROWS, _MAX_OPEN_VECTORS = 14, 4
_OPEN_DEPTHS = (64, 128, 256, 512)
# A loop whose extent varies counts as this many iterations for threads to share.
_OPEN_ITERATIONS, _LONG_ROW_VECTORS = 8, 256

# Where a stage is computed: inside this loop of that stage.
Place = tuple[str, str]


@dataclass(frozen=True)
class Style:
    """The choices that change a tree's shape, each made once for the whole sketch.

    `producers` are computed at the `root`, `fused` into the last stage's parallel loop, or, if
    they only pad, `inline`. `outer` says whether blocks of `rows` or of `columns` come first.
    `packs` says which input is copied into panels as it is used: the `columns`, `rows`, or neither.
    A sketch that `is_serial` wakes no threads, and so suits the smallest sizes of a range.
    """

    producers: str
    outer: str
    blocks_reduction: bool
    packs: str
    is_serial: bool = False

    @property
    def words(self) -> tuple[str, ...]:
        """What follows the algorithm's name in the sketch's."""
        blocked, serial = "blocked" * self.blocks_reduction, "serial" * self.is_serial
        packed = self.packs and f"packed_{self.packs}"
        return (*filter(None, (self.producers, self.outer, blocked, packed, serial)),)


class CpuRules:
    """The rules that make one sketch of an algorithm, in one style."""

    def __init__(self, algorithm: Algorithm, target: Target, style: Style) -> None:
        first, self.stages = fuse(algorithm, inline_padding=style.producers == "inline")
        self.draft = Draft(algorithm, first)
        self.algorithm, self.target, self.style = algorithm, target, style
        self._given = algorithm.constant_buffers | {buffer.name for buffer in algorithm.inputs}

    def sketch(self) -> NestSketch:
        """Schedule consumers before their producers, which need to know what is read where."""
        style, constant = self.style, self.algorithm.constant_buffers
        block: Place | None = None
        inner: dict[str, Place] = {}
        for fused in reversed(self.stages):
            stage = fused.stage
            place = inner.get(stage.name) or (None if stage.name in constant else block)
            if place:
                self.draft.steps.append(ComputeAt(stage.name, *place))
            hosts = style.producers == "fused" and fused is self.stages[-1]
            count = iterations(stage)
            large = place is None and (varies(count) or count >= _PARALLEL_ITERATIONS)
            has_threads = large and self.target.cores > 1 and not style.is_serial
            outer = LoopKind.PARALLEL if has_threads else LoopKind.SERIAL
            if stage.reduce:
                last = self._tile(stage, outer, whole=place is None)
            else:
                last = self._vectorise(fused, outer, hosts, inner)
            block = (stage.name, last) if hosts else block
        sketch = self.draft.finish(*style.words)
        return sketch.limited(Limit("stack", private_bytes(sketch.nest.body), STACK_BYTES))

    def _vectorise(
        self, fused: FusedStage, kind: LoopKind, hosts: bool, inner: dict[str, Place]
    ) -> str:
        """Vectorise an elementwise stage, and return the loop that its producers are fused into.

        A producer that belongs further inside gets its place in `inner`.
        """
        stage, draft = fused.stage, self.draft
        unrolled = selectors(stage)
        first_half, window = self._first_half(stage)
        window = [axis for axis in window if axis not in unrolled]
        free = [axis for axis in stage.axes if axis not in unrolled + window]
        loops = {axis.name: axis.extent for axis in free}
        lanes: list[str] = []
        if long := long_axes(free):
            width = _up_to(loops.pop(long[-1].name), _lanes(stage, self.target))
            vectors, *lanes = draft.split(stage.name, long[-1].name, width)
            loops[vectors] = -(-long[-1].extent // width)
        order = list(loops)
        if hosts and len(long) > 1:
            rows = self._independent_rows(stage, long)
            at = order.index(rows.name)
            order[at : at + 1] = draft.split(stage.name, rows.name, self._block(stage, rows))
            shared = at + 1
        else:
            shared = _shared_loops([*loops.values()], 16 * self.target.cores)
        draft.arrange(
            stage.name,
            (kind, order[:shared]),
            (LoopKind.SERIAL, order[shared:] + [axis.name for axis in window]),
            (LoopKind.UNROLL, [axis.name for axis in unrolled]),
            (LoopKind.VECTOR, lanes),
        )
        if first_half and order:
            inner[first_half.name] = (stage.name, order[-1])
        return order[shared - 1] if order else ""

    def _independent_rows(self, stage: Stage, long: tuple[Axis, ...]) -> Axis:
        """The axis to cut into blocks, each of which computes its own part of the producers.

        It is the first. But a batch that varies may be 1, so then it is the last axis of rows.
        """
        sums = {fused.result.name for fused in self.stages if fused.stage.reduce}
        if not varies(*(axis.extent for axis in long)) or selectors(stage):
            return long[0]
        reads = [x for fused in self.stages for x in loads(fused.stage.value)]
        own = [names(x) for x in loads(stage.value) if x.buffer.name not in self._given]
        rank = min((len(x.index) for x in reads if x.buffer.name in sums), default=0)
        rows = [*takewhile(lambda axis: all(axis.name in each for each in own), long[:-1])]
        return rows[:rank][-1] if rows[:rank] else long[0]

    def _first_half(self, stage: Stage) -> tuple[Stage | None, list[Axis]]:
        """The stage that begins a separable transform which `stage` ends, and its axes, if any."""
        for producer in self.stages:
            first = producer.stage
            alone = [f.stage for f in self.stages if producer.result.name in f.reads] == [stage]
            if (
                alone
                and first.is_dense
                and selectors(first)
                and selectors(stage)
                and not producer.epilogue
            ):
                read = next(load for load in loads(stage.value) if load.buffer == first.buffer)
                used = {
                    name
                    for axis in selectors(first)
                    for name in read.index[first.axes.index(axis)].names
                }
                return first, [axis for axis in stage.axes if axis.name in used]
        return None, []

    def _block(self, stage: Stage, axis: Axis) -> Index:
        """How much of the axis is computed at a time: whole register tiles, if there are any."""
        tiled = [f.stage for f in self.stages if f.stage.reduce and _tile_axes(f.stage)[1]]
        tiled = [s for s in tiled if s.name in dict(self.algorithm.intrinsics)] or tiled
        unit = self._rows(tiled[0]) if tiled else Index.of(1)
        return unit * self.draft.hole(
            stage.name, "block", ladder(_up_to(axis.extent, _MAX_TILES_IN_BLOCK)), 2
        )

    def _rows(self, stage: Stage) -> Index:
        sizes = _tile_sizes(
            _tile_axes(stage)[1][-1].extent, self.target.registers - 2, _MAX_OPEN_ROWS
        )
        return self.draft.hole(stage.name, "rows", sizes, max(4 // _carried(stage), 1))

    def _tile(self, stage: Stage, kind: LoopKind, whole: bool) -> str:
        """Tile a reduction, in blocks if it is `whole`, and return its last parallel loop."""
        draft, name, target = self.draft, stage.name, self.target
        column, row_axes = _tile_axes(stage)
        intrinsic = INTRINSICS.get(dict(self.algorithm.intrinsics).get(name, ""))
        depth = [stage.reduce[-1].name] if intrinsic else []
        stage = by_instructions(stage, self.algorithm)

        def tiles_in_block(hole: str, tiles: Index, most: int) -> Index:
            if not whole:
                return tiles
            wanted = draft.hole(name, hole, ladder(_up_to(most, _MAX_TILES_IN_BLOCK)), 1)
            return tiles.ceil_div(tiles.ceil_div(wanted))

        # Each axis becomes a loop over blocks, one over the tiles of a block, and the tile's own.
        columns: list[list[str]] = []
        rows: list[list[str]] = []
        vectors = height = Index.of(1)
        if column:
            lanes = _lanes(stage, target)
            lanes = min(lanes, 1 << (_up_to(column.extent, lanes) - 1).bit_length())
            lanes = intrinsic.lanes if intrinsic else lanes
            most = -(-column.extent // lanes)
            vectors = draft.hole(
                name, "vectors", _tile_sizes(most, _MAX_VECTORS, _MAX_OPEN_VECTORS), 2
            )
            across = tiles_in_block("column_tiles", Index.of(most).ceil_div(vectors), most)
            if not (whole or factors(stage)) and varies(column.extent):
                across = Index.of(1)  # Its host's block may be a small part of the axis.
            columns.append(draft.split(name, column.name, across, vectors, lanes))
        if whole:
            for axis in row_axes[-2:-1]:
                down = tiles_in_block("lines", Index.of(axis.extent), axis.extent)
                rows.append(draft.split(name, axis.name, down))
        for axis in row_axes[-1:]:
            height = self._rows(stage)
            if whole:
                along = tiles_in_block(
                    "row_tiles", Index.of(axis.extent).ceil_div(height), axis.extent
                )
                rows.append(draft.split(name, axis.name, along, height))
            else:
                rows.append(["", *draft.split(name, axis.name, height)])
        # The value to broadcast is not counted: one spill can cost less than a smaller tile.
        held = height * vectors * _carried(stage) + vectors
        draft.limits.append(Limit("registers", held, target.registers, False))

        split = {loops[1].rpartition(".")[0] for loops in rows + columns}
        untiled = [axis for axis in stage.axes if axis.name not in split]
        batch = [axis.name for axis in untiled if axis not in row_axes]
        row_blocks = [axis.name for axis in untiled if axis in row_axes] + [
            r[0] for r in rows if r[0]
        ]
        column_blocks = [loops[0] for loops in columns]
        row_tiles, column_tiles = ([loops[1] for loops in each] for each in (rows, columns))
        if self.style.outer == "rows":
            blocks, tiles = batch + row_blocks + column_blocks, column_tiles + row_tiles
        else:
            blocks, tiles = batch + column_blocks + row_blocks, row_tiles + column_tiles
        chunks, steps, unrolled = self._split_reduction(stage, whole)
        draft.arrange(
            name,
            (kind, blocks),
            (LoopKind.SERIAL, chunks + tiles + steps),
            (LoopKind.UNROLL, unrolled + [loops[2] for loops in rows[-1:] + columns]),
            (LoopKind.VECTOR, [loops[3] for loops in columns]),
            (LoopKind.SERIAL, depth),
        )
        draft.steps += [CacheWrite(name, loop) for loop in chunks + steps[:1]]
        side, packed = self.style.packs, packable(stage, self.algorithm, self.style.packs)
        if intrinsic and column:
            draft.steps.append(Tensorize(name, depth[0], intrinsic.name))
            # The instruction needs its columns packed, ahead of time or else as they are used.
            side, packed = (
                "columns",
                [
                    position
                    for position, operand in enumerate(factors(stage))
                    if column.name in names(operand)
                    and not _is_packed_ahead(operand, stage, self.algorithm)
                ],
            )
        for position, operand in enumerate(factors(stage)):
            if _is_packed_ahead(operand, stage, self.algorithm):
                ahead, is_shared = self._ahead(stage, operand), bool(self.algorithm.dimensions)
                draft.steps.append(Pack(name, position, ahead_bytes=ahead, is_shared=is_shared))
        for position in packed:
            # A panel is packed inside its own loop over tiles, if that is the outer of the two.
            own = column_tiles if side == "columns" else row_tiles
            around = blocks + chunks + (own if tiles[: len(own)] == own else [])
            draft.steps += [Pack(name, position, loop, "local") for loop in around[-1:]]
        return blocks[-1] if blocks else ""

    def _ahead(self, stage: Stage, weights: Value) -> Index | None:
        """How many bytes ahead to prefetch weights that do not stay in the cache, or None.

        The search turns prefetching off by setting the hole to 1.
        """
        cache = self.target.memory("L1" if self.algorithm.cold else "L2")
        if int(loads(weights)[0].buffer.size_bytes) <= cache.size_bytes:
            return None
        wanted = self.draft.hole(stage.name, "prefetch", (1, 2), 2) - 1
        return wanted * (self.target.memory("L1").size_bytes // 4)

    def _split_reduction(self, stage: Stage, whole: bool) -> tuple[list[str], list[str], list[str]]:
        """The reduction's loops: those outside the tiles, those around one, and those unrolled."""
        axis = (long_axes(stage.reduce) or stage.reduce)[-1]
        others = [other.name for other in stage.reduce if other != axis]
        steps = [1] if varies(axis.extent) else divisors(axis.extent, 4)
        unroll = self.draft.hole(stage.name, "unroll", steps, 1)
        sizes = reduction_blocks(stage, self.target)
        if not (self.style.blocks_reduction and whole and sizes):
            outer, inner = self.draft.split(stage.name, axis.name, unroll)
            return [], [*others, outer], [inner]
        depth = self.draft.hole(stage.name, "depth", sizes, 64)
        self.draft.limits.append(
            Limit("unrolled steps past a block's end", depth % unroll, 0, False)
        )
        chunk, outer, inner = self.draft.split(
            stage.name, axis.name, depth.ceil_div(unroll), unroll
        )
        return [chunk], [*others, outer], [inner]


def by_instructions(stage: Stage, algorithm: Algorithm) -> Stage:
    """The stage without the axis that one instruction sums along, if it has one."""
    has_one = stage.name in dict(algorithm.intrinsics)
    return replace(stage, reduce=stage.reduce[:-1]) if has_one else stage


def _up_to(extent: int, most: int) -> int:
    return most if varies(extent) else min(extent, most)


def _tile_sizes(extent: int, most: int, most_if_open: int) -> Sequence[int]:
    return range(1, min(most, most_if_open) + 1) if varies(extent) else even_sizes(extent, most)


def _shared_loops(extents: list[int], enough: int) -> int:
    """How many of an elementwise stage's outer loops the threads share."""
    counts = [_OPEN_ITERATIONS if varies(extent) else extent for extent in extents]
    most = len(extents)
    if varies(*extents[:-1]) and nominal(extents[-1]) < _LONG_ROW_VECTORS:
        most -= 1  # A task would be one vector, and finding it would take a division.
    return next((n for n in range(most) if prod(counts[:n]) >= enough), most)


def _is_packed_ahead(operand: Value, stage: Stage, algorithm: Algorithm) -> bool:
    """Whether a factor is constant, and the same part of it is read whatever the sizes."""
    extents = [axis.extent for axis in stage.axes + stage.reduce if axis.name in names(operand)]
    is_fixed = not (varies(*extents) or dimensions_of(map(Index.of, names(operand))))
    return is_weight(operand, algorithm.constant_buffers) and is_fixed


def _lanes(stage: Stage, target: Target) -> int:
    """How many elements fill a vector. The row of a gather or a scatter is an address, not data."""
    value = stage.value.value if isinstance(stage.value, Scatter) else stage.value
    nodes = operands_first(value, stop=lambda node: isinstance(node, Gather))
    widest = max(node.dtype.item_bytes for node in nodes)
    return target.vector_bytes // widest


def _carried(stage: Stage) -> int:
    """How many accumulators each result of a reduction takes."""
    return len(apart(stage.value))


def _tile_axes(stage: Stage) -> tuple[Axis | None, list[Axis]]:
    """The axis to vectorise, and the axes along which a loaded vector is used again."""
    if not long_axes(stage.axes):
        return None, []
    *axes, column = long_axes(stage.axes)
    vectors = [names(load) for load in loads(stage.value) if column.name in names(load)]
    reusing = [axis for axis in axes if any(axis.name not in moving for moving in vectors)]
    # Without reuse, a tile of rows still gives independent sums to hide latency behind.
    return column, reusing or axes[-1:]


def reduction_blocks(stage: Stage, target: Target) -> list[int]:
    """Sizes for a block of the reduction, if two vectors along all of it would crowd the L1."""
    depth = prod(axis.extent for axis in stage.reduce)
    if varies(depth):
        is_open = varies(long_axes(stage.reduce)[-1].extent) and factors(stage)
        return [*_OPEN_DEPTHS] if is_open and long_axes(stage.axes) else []
    if (
        not long_axes(stage.axes)
        or 2 * depth * target.vector_bytes <= target.memory("L1").size_bytes
    ):
        return []
    extent = long_axes(stage.reduce)[-1].extent
    return [size for size in divisors(extent, min(extent - 1, 1024)) if size * depth >= 64 * extent]


def packable(stage: Stage, algorithm: Algorithm, side: str) -> list[int]:
    """The operand of a sum of products, if any, that varies and gives just that side of a tile."""
    column, rows = _tile_axes(stage)
    if not (column and rows and side):
        return []
    own, other = (column, rows[-1]) if side == "columns" else (rows[-1], column)
    return [
        position
        for position, load in enumerate(map(uncast, factors(stage)))
        if isinstance(load, Load)
        and load.buffer.name not in algorithm.constant_buffers
        and names(load) & {own.name, other.name} == {own.name}
    ]
