"""The tiles of an attention kernel: their sizes, which are decisions, and what they take up."""

from math import gcd

from nltsp.ir.chips.gpu import VECTOR_BYTES, GpuChip
from nltsp.ir.index import Index
from nltsp.schedule.draft import Draft
from nltsp.schedule.sketch import Limit
from tuner.backends.gpu.attention.products import AttentionProducts
from tuner.backends.gpu.product import Pipeline
from tuner.backends.gpu.staging import ALL_BANKS_BYTES, Staged
from tuner.backends.gpu.tiles.warps import WarpTiles, limit_resources
from tuner.backends.gpu.work import Loops, powers, span

_MAX_UNROLLED = 4096  # instructions that multiply, for one chunk
_MAX_GROUP = 64  # columns. The skews of shared memory suit no more.


class AttentionTiles:
    """`queries` times a `chunk` of `keys` give the `dots`. `shares` times `values` give `mixed`.

    Each warp has queries of its own, so a step of the softmax needs only a few of its lanes. With
    matrix instructions the shares stay `in_registers`, and otherwise they pass through a tile.
    `resident` is how many blocks fit in a core.
    """

    def __init__(
        self,
        draft: Draft,
        make: Loops,
        products: AttentionProducts,
        chip: GpuChip,
        pipeline: Pipeline,
    ) -> None:
        self._draft, self._make, self._products, self._pipeline = draft, make, products, pipeline
        unit, own, other = products.unit, products.side, 1 - products.side
        self.in_registers = unit.depth_lanes > 1
        keys, values = products.dots.operands[other], products.mixed.operands[other]
        item, side, most = unit.dtype.item_bytes, unit.side(other), 128 if self.in_registers else 64
        self.chunk = draft.hole(make.stage, "keys", powers(16, min(keys.extent, most)), most // 2)
        held = vector = VECTOR_BYTES // item
        key_group = (self.chunk // side).min(vector)
        if self.in_registers:
            # A lane's scores in a group of tiles must be the keys that it holds of the values.
            held = unit.depth if keys.along_depth and not values.along_depth else vector
            key_group = Index.of(held // unit.results[other])
            rest = self.chunk % (held * unit.depth_lanes)
            draft.limits.append(Limit("keys past a step's end", rest, 0, False))
        depth = _row_length(products.dots.length, vector * unit.depth_lanes, item)
        width = _row_length(values.extent, side * 4 // item, item) // side
        self.queries, self.keys = self._pair(True, self.chunk // side, key_group, vector, depth)
        group = gcd(width, vector, _MAX_GROUP // side)
        self.shares, self.values = self._pair(False, width, group, held, self.chunk)
        order = slice(None, None, -1 if own else 1)
        self.dots = WarpTiles(make, "scores", [self.queries, self.keys][order], chip)
        self.mixed = WarpTiles(make, "mixed", [self.shares, self.values][order], chip)
        self.resident = self._limit(chip)

    def _pair(
        self, of_dots: bool, tiles: Index | int, group: Index | int, held: int, depth: Index | int
    ) -> tuple[Staged, Staged]:
        """One product's side for the queries, and its other side, which has these `tiles`."""
        products, own, one = self._products, self._products.side, Index.of(1)
        common = self._make, products.dots if of_dots else products.mixed, products.unit
        first, second = ("query", "key") if of_dots else ("share", "value")
        steps, padded = (held, Index.of(depth)), self._pipeline.padded
        sizes = one, Index.of(tiles), Index.of(group)
        return (
            Staged(*common, own, first, *self._query_holes(), one, *steps, one, padded),
            Staged(*common, 1 - own, second, *sizes, *steps, self._pipeline.stages, padded),
        )

    def _query_holes(self) -> tuple[Index, Index]:
        """How many warps a block has, and how many tiles of queries each of those has."""
        unit, own, name = self._products.unit, self._products.side, self._make.stage
        needed = -(-self._products.dots.operands[own].extent // unit.side(own))
        most = min(needed, 32 // unit.side(own) if self.in_registers else 4)
        tiles = powers(unit.row_tiles, most)
        warps = powers(1, min(max(needed // unit.row_tiles, 2), 8))
        return (
            self._draft.hole(name, "row_warps", warps, 4),
            self._draft.hole(name, "row_tiles", tiles, 16 // unit.side(own)),
        )

    def _limit(self, chip: GpuChip) -> Index:
        threads, staged = span(self.dots.threads), [self.keys, self.values]
        registers = self.dots.acc.shape[1] + self.mixed.acc.shape[1] + 3 * self.queries.tiles
        registers += sum((side.filling(threads, self._pipeline.copies) for side in staged), Index())
        # The two products take turns, and a compiler loads a long row of fragments piece by piece.
        registers += self.queries.words + self.keys.words.min(32)
        staged += [self.queries] if self.in_registers else [self.queries, self.shares]
        resident = limit_resources(self._draft, chip, threads, registers, staged)
        unrolled = self.dots.instructions(self.queries.depth) + self.mixed.instructions(self.chunk)
        self._draft.limits.append(Limit("unrolled instructions", unrolled, _MAX_UNROLLED, False))
        return resident


def _row_length(extent: int, least: int, item_bytes: int) -> int:
    """The elements in a tile's row: a power of two, or a multiple of all the banks."""
    line = ALL_BANKS_BYTES // item_bytes
    return powers(least, extent)[-1] if extent <= line else extent + -extent % line
