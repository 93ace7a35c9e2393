"""A kernel for a matrix product: tiles for blocks, warps and lanes, over a pipeline of chunks."""

from dataclasses import dataclass, replace

from nltsp.ir.chips.gpu import MAX_REGISTERS, REGISTERS_OF_A_CORE, VECTOR_BYTES, GpuChip
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import LoopKind, Node, Store, wrap
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Buffer, Const, Load, Select, apply, cast, uncast
from nltsp.schedule.draft import Draft, even_sizes, ladder
from nltsp.schedule.sketch import Limit
from tuner.backends.gpu import points
from tuner.backends.gpu.instructions import instruction
from tuner.backends.gpu.matrices import Matrices
from tuner.backends.gpu.staging import Staged
from tuner.backends.gpu.work import (
    GpuStage,
    Loops,
    coordinates,
    count_of,
    fused,
    powers,
    span,
    within,
)

_MIN_THREADS, _MAX_THREADS = 64, 512
_CHUNK_BYTES = {"FMA": (32, 64, 128), "DOT2": (32, 64, 128), "MMA": (64, 128), "MFMA": (64, 128)}
_MAX_UNROLLED = 2048  # instructions that multiply, in one chunk
_SPARE_REGISTERS = 32
_MAX_PARTS, _MIN_PART = 256, 64
# With this many results for each core, the smallest useful tiles keep every one busy.
_RESULTS_FOR_A_CORE = 128 * 128


@dataclass(frozen=True)
class Pipeline:
    """The pipeline's decisions, which hold for the whole program.

    With `copies`, operands bypass the registers if they can.
    """

    stages: Index
    copies: Index
    padded: Index

    @staticmethod
    def of(draft: Draft, chip: GpuChip) -> "Pipeline":
        stages = draft.hole("pipeline", "stages", range(1, 6 if chip.copies else 3), 1)
        copies = draft.hole("pipeline", "copies", (1, 2) if chip.copies else (1,), 1) - 1
        # Loads through registers allow at most two stages. Direct copies need at least two.
        draft.limits.append(Limit("stages", stages - 3 * copies, 2, False))
        draft.limits.append(Limit("stages too few to copy into", 1 + copies - stages, 0, False))
        return Pipeline(stages, copies, draft.hole("pipeline", "padded", (1, 2), 1) - 1)


def most_parts(work: GpuStage, matrices: Matrices, chip: GpuChip) -> int:
    """How many parts the depth may be split into, where the results cannot fill the cores."""
    if varies(count_of(matrices.depth)):
        return 1
    # Where a call gives the sizes, parts are for the small ones.
    results = product(work.axes.values())
    results = results.substitute(dict.fromkeys(results.names, 1))
    wanted = 4 * chip.cores * _RESULTS_FOR_A_CORE // max(int(results), 1)
    return min(wanted if wanted >= 4 else 1, matrices.length // _MIN_PART, _MAX_PARTS)


class Product:
    """The rules for one tiled matrix product. `resident` is how many blocks fit in a core."""

    def __init__(
        self, draft: Draft, work: GpuStage, matrices: Matrices, chip: GpuChip, pipeline: Pipeline
    ) -> None:
        self._draft, self._work, self._matrices, self._chip = draft, work, matrices, chip
        self._make, self._pipeline = Loops(work.name), pipeline
        self._unit = unit = instruction(chip, matrices.of_halves)
        item = unit.dtype.item_bytes
        sizes = [size // item for size in _CHUNK_BYTES[unit.name]]
        sizes = [size for size in sizes if size == sizes[0] or size < 2 * matrices.length]
        self._depth = draft.hole(work.name, "depth", sizes, 64 // item)
        by_vectors = any(operand.along_depth for operand in matrices.operands)
        self._held = VECTOR_BYTES // item if by_vectors else unit.depth
        self._sides = self._side(0, "row"), self._side(1, "column")
        self._warps = [
            self._make.threads(f"{n}.1", s.warps) for n, s in zip("mn", self._sides, strict=True)
        ]
        self._lanes = [
            self._make.threads(f"{n}.3", s) for n, s in zip("mn", unit.lanes, strict=True)
        ]
        self._threads = self._warps + self._lanes
        results = product(side.tiles for side in self._sides) * unit.results[0] * unit.results[1]
        self._acc = Buffer(
            f"{work.name}.acc", DType.FLOAT32, (span(self._threads), results), "local"
        )
        self.resident = self._limit()

    def kernels(self, splits: bool) -> tuple[Node, ...]:
        """The product's kernel. If it `splits` the depth, a second kernel adds the parts up."""
        make, work, matrices, draft = self._make, self._work, self._matrices, self._draft
        most = most_parts(work, matrices, self._chip) if splits else 1
        parts = draft.hole(work.name, "parts", ladder(most)[1:], 2) if most > 1 else Index.of(1)
        chunks = product(matrices.depth.values()).ceil_div(self._depth)
        part, turn = (
            make.blocks("k.0", parts),
            make.of("k.1", chunks.ceil_div(parts), LoopKind.SERIAL),
        )
        if not varies(count_of(matrices.depth)):  # A fetch past the last chunk only gives zeros.
            draft.limits += [
                Limit("empty parts", parts - chunks.ceil_div(turn.extent), 0, False),
                Limit("stages past the last chunk", self._pipeline.stages - turn.extent, 0, False),
            ]
        batch = make.blocks("batch", product(matrices.batch.values()))
        blocks = [
            make.blocks(f"{name}.0", product(side.operand.side.values()).ceil_div(side.extent))
            for name, side in zip("mn", self._sides, strict=True)
        ]
        starts = [fused(block) * s.extent for block, s in zip(blocks, self._sides, strict=True)]
        image, threads = coordinates(fused(batch), matrices.batch), span(self._threads)
        fills = [
            node
            for side, start in zip(self._sides, starts, strict=True)
            for node in side.fill(
                threads, fused(turn), start, fused(part, turn) * self._depth, image
            )
        ]
        rest: tuple[Node, ...] = ()
        if most > 1:
            partial = Buffer(f"{work.name}.parts", DType.FLOAT32, (parts, *work.axes.values()))
            own = [Index.of(axis) for axis in work.axes]
            adding = replace(
                work,
                name=f"{work.name}_sum",
                reduce={":part": parts},
                value=partial.at(Index.of(":part"), *own),
                finish=lambda total: self._work.finish(cast(total, self._work.value.dtype)),
            )
            rest = points.kernel(draft, adding)
            work = replace(
                work, finish=lambda acc: Store(partial.at(fused(part), *own), uncast(acc))
            )
        each = make.of("acc", self._acc.shape[1])
        zero = Store(self._acc.at(fused(*self._threads), fused(each)), Const(0, DType.FLOAT32))
        body = (
            *wrap([*self._threads, each], zero),
            *wrap([turn], *fills, *self._steps(fused(turn))),
            *self._finish(work, starts, image),
        )
        return wrap([batch, part, *blocks], *body) + rest

    def _side(self, which: int, word: str) -> Staged:
        unit, operand = self._unit, self._matrices.operands[which]
        name, item = self._work.name, unit.dtype.item_bytes
        needed = -(-operand.extent // unit.side(which))
        most = min(needed, 64 // unit.side(which) if unit.depth_lanes > 1 else 16)
        grouped = which == 1 or not operand.along_depth
        if grouped:
            counts = powers(4 // item, most)
        else:
            units = -(-needed // unit.row_tiles)
            counts = [unit.row_tiles * n for n in even_sizes(units, -(-most // unit.row_tiles))]
        tiles = self._draft.hole(name, f"{word}_tiles", counts, 32 // unit.side(which))
        warps = self._draft.hole(name, f"{word}_warps", powers(1, min(max(needed, 2), 8)), 2)
        group = tiles.min(VECTOR_BYTES // item) if grouped else Index.of(1)
        sizes = warps, tiles, group, self._held, self._depth
        pipeline = self._pipeline.stages, self._pipeline.padded
        return Staged(self._make, self._matrices, unit, which, *sizes, *pipeline)

    def _limit(self) -> Index:
        """Add the limits on resources, and return how many blocks fit in a core."""
        threads, item, unit = span(self._threads), self._unit.dtype.item_bytes, self._unit
        registers = self._acc.shape[1] + _SPARE_REGISTERS
        for side in self._sides:
            source, words = uncast(side.operand.value), max(side.vector * item // 4, 1)
            can_copy = side.vector * item >= 4 and source.dtype == unit.dtype
            passes = self._pipeline.copies if can_copy else Index()
            gathers = isinstance(source, Select) or len(side.operand.side) > 1
            registers += side.loads(threads) * ((1 - passes) * words + (4 if gathers else 2))
            registers += side.tiles * (self._held * item // 4)
            self._draft.limits += side.limits()
        shared = sum((side.shared.size_bytes for side in self._sides), Index())
        unrolled = self._acc.shape[1] * self._depth // (unit.depth * unit.depth_lanes)
        self._draft.limits += [
            Limit("shared memory", shared, self._chip.shared_kib << 10),
            Limit("threads", threads, _MAX_THREADS, False),
            Limit("threads short of the least", _MIN_THREADS - threads, 0, False),
            Limit("registers", registers, MAX_REGISTERS, False),
            Limit("registers of a block", registers * threads, REGISTERS_OF_A_CORE, False),
            Limit("unrolled instructions", unrolled, _MAX_UNROLLED, False),
        ]
        by_memory = Index.of(self._chip.shared_kib << 10) // shared
        return by_memory.min(Index.of(REGISTERS_OF_A_CORE) // (registers * threads))

    def _steps(self, turn: Index) -> tuple[Node, ...]:
        """The loop over one chunk: each lane loads its fragments, and the warp multiplies them."""
        make, unit, nodes = self._make, self._unit, list[Node]()
        step = make.of("k.2", self._depth // (self._held * unit.depth_lanes))
        for which, side in enumerate(self._sides):
            lanes, place, part = self._lanes, fused(self._lanes[which]), Index()
            if unit.depth_lanes > 1:
                lanes = [
                    make.threads("place", unit.side(which)),
                    make.threads("part", unit.depth_lanes),
                ]
                place, part = map(fused, lanes)
                lanes = lanes if unit.name == "MMA" else lanes[::-1]
            warp = fused(self._warps[which])
            nodes += side.read(self._warps + lanes, turn, fused(step), warp, place, part)
        return wrap([step], *nodes, *self._multiply())

    def _multiply(self) -> tuple[Node, ...]:
        make, unit, (rows, columns) = self._make, self._unit, self._sides
        outer = [
            make.of("k.3", self._held // unit.depth),
            make.of("m.2", rows.tiles // unit.row_tiles),
            make.of("n.2", columns.tiles),
        ]
        sizes = unit.row_tiles, *unit.results, unit.depth_lanes, unit.depth
        names = "m.5", "m.4", "n.4", "k.4", "k.5"
        inner = [make.of(*each, LoopKind.TENSOR) for each in zip(names, sizes, strict=True)]
        tiles, thread = (fused(outer[1], inner[0]), fused(outer[2])), fused(*self._threads)
        operands = []
        for which, side in enumerate(self._sides):
            holder = thread
            if unit.depth_lanes > 1:
                place = fused(self._lanes[which], inner[1 + which])
                holder = fused(*self._warps) * self._chip.lanes + unit.holder(
                    place, fused(inner[3])
                )
            register = side.register(tiles[which], fused(outer[0], inner[4]))
            operands.append(
                cast(side.fragments(span(self._threads)).at(holder, register), DType.FLOAT32)
            )
        acc = self._result(tiles[0], fused(inner[1]), tiles[1], fused(inner[2]))
        return wrap(
            [*self._threads, *outer, *inner], Store(acc, apply("mul", *operands), (), "add")
        )

    def _result(self, row_tile: Index, row: Index, column_tile: Index, column: Index) -> Load:
        """One of the accumulators that a lane holds."""
        rows, columns = self._unit.results
        tile = row_tile * self._sides[1].tiles + column_tile
        return self._acc.at(fused(*self._threads), (tile * rows + row) * columns + column)

    def _finish(
        self, work: GpuStage, starts: list[Index], image: dict[str, Index]
    ) -> tuple[Node, ...]:
        make, (rows, columns), group = self._make, self._unit.results, self._sides[1].group
        tile, row = make.of("m.2", self._sides[0].tiles), make.of("m.4", rows)
        groups = make.of("n.2", self._sides[1].tiles // group)
        lane = make.of("n.4", group * columns, LoopKind.VECTOR)
        warps, lanes = [*map(fused, self._warps)], [*map(fused, self._lanes)]
        first_tile = fused(groups) * group
        m = starts[0] + self._sides[0].position(warps[0], fused(tile), lanes[0] * rows + fused(row))
        n = starts[1] + self._sides[1].position(warps[1], Index(), lanes[1] * columns)
        n += first_tile * self._unit.side(1) + fused(lane)
        column_tile, column = first_tile + fused(lane) % group, fused(lane) // group
        own = cast(self._result(fused(tile), fused(row), column_tile, column), work.value.dtype)
        left, right = (operand.side for operand in self._matrices.operands)
        store = work.finish(own).substitute(image | coordinates(m, left) | coordinates(n, right))
        store = replace(store, guards=(within(m, left), within(n, right), *store.guards))
        return wrap([*self._threads, tile, row, groups, lane], store)
