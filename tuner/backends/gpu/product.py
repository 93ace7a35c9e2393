"""A kernel for a matrix product: tiles for blocks, warps and lanes, over a pipeline of chunks."""

from dataclasses import dataclass, replace

from nltsp.ir.chips.gpu import VECTOR_BYTES, GpuChip
from nltsp.ir.index import Index, product
from nltsp.ir.nest import LoopKind, Node, Store, wrap
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Buffer, cast, uncast
from nltsp.schedule.draft import Draft, even_sizes, ladder
from nltsp.schedule.sketch import Limit
from tuner.backends.gpu import points
from tuner.backends.gpu.instructions import instruction
from tuner.backends.gpu.matrices import Matrices
from tuner.backends.gpu.staging import Staged
from tuner.backends.gpu.tiles.order import BlockOrder
from tuner.backends.gpu.tiles.warps import WarpTiles, limit_resources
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

_CHUNK_BYTES = {"FMA": (32, 64, 128), "DOT2": (32, 64, 128), "MMA": (64, 128), "MFMA": (64, 128)}
_MAX_UNROLLED = 2048  # instructions that multiply, in one chunk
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
    def of(draft: Draft, chip: GpuChip, most: int = 5) -> "Pipeline":
        stages = draft.hole("pipeline", "stages", range(1, (most if chip.copies else 2) + 1), 1)
        copies = draft.hole("pipeline", "copies", (1, 2) if chip.copies else (1,), 1) - 1
        # Loads through registers allow at most two stages. Direct copies need at least two.
        draft.limits.append(Limit("stages", stages - 3 * copies, 2, False))
        draft.limits.append(Limit("stages too few to copy into", 1 + copies - stages, 0, False))
        return Pipeline(stages, copies, draft.hole("pipeline", "padded", (1, 2), 1) - 1)

    @property
    def options(self) -> dict[str, Index]:
        """What the printer and the model must know of it."""
        return {"stages": self.stages, "copies": self.copies}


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
        self._unit = unit = instruction(chip, matrices.dtype)
        item = unit.dtype.item_bytes
        sizes = [size // item for size in _CHUNK_BYTES[unit.name]]
        sizes = [size for size in sizes if size == sizes[0] or size < 2 * matrices.length]
        self._depth = draft.hole(work.name, "depth", sizes, 64 // item)
        by_vectors = any(operand.along_depth for operand in matrices.operands)
        self._held = VECTOR_BYTES // item if by_vectors else unit.depth
        self._sides = self._side(0, "row"), self._side(1, "column")
        self._tiles = WarpTiles(self._make, "acc", self._sides, chip)
        self.order = BlockOrder(draft, self._make, matrices, [s.extent for s in self._sides], chip)
        threads, registers = span(self._tiles.threads), self._tiles.acc.shape[1]
        for side in self._sides:
            registers += side.filling(threads, pipeline.copies) + side.words
        self.resident = limit_resources(draft, chip, threads, registers, self._sides)
        unrolled = self._tiles.instructions(self._depth)
        draft.limits.append(Limit("unrolled instructions", unrolled, _MAX_UNROLLED, False))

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
        tiles, starts = self._tiles, self.order.starts
        image, threads = coordinates(fused(batch), matrices.batch), span(tiles.threads)
        fills = [
            node
            for side, start in zip(self._sides, starts, strict=True)
            for node in side.fill(
                threads, fused(turn), start, fused(part, turn) * self._depth, image
            )
        ]
        rest: tuple[Node, ...] = ()
        if most > 1:
            partial = Buffer(f"{work.name}.parts", self._unit.sums, (parts, *work.axes.values()))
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
        step = tiles.step(self._depth)
        reads = [node for which in (0, 1) for node in tiles.read(which, fused(turn), step)]
        body = (
            *tiles.clear(),
            *wrap([turn], *fills, *wrap([step], *reads, *tiles.multiply())),
            *self._finish(work, image),
        )
        return wrap([batch, part], *self.order.around(body)) + rest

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
        return Staged(self._make, self._matrices, unit, which, "ab"[which], *sizes, *pipeline)

    def _finish(self, work: GpuStage, image: dict[str, Index]) -> tuple[Node, ...]:
        each = self._tiles.results()
        m, n = (start + at for start, at in zip(self.order.starts, each.positions, strict=True))
        left, right = (operand.side for operand in self._matrices.operands)
        store = work.finish(cast(each.load, work.value.dtype))
        store = store.substitute(image | coordinates(m, left) | coordinates(n, right))
        store = replace(store, guards=(within(m, left), within(n, right), *store.guards))
        return wrap([*self._tiles.threads, *each.loops], store)
