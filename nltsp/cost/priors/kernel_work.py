"""What one block of a GPU kernel asks of a core, counted alike for two forms of tree.

A tree of blocks, such as a Triton kernel gives, says what a block does and leaves the threads to a
compiler. The trees of our own tiled kernels spell the threads out. Because both come to the same
counts, what is learned from one holds for the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nltsp.cost.paths import Floats, Level, Mask, Paths
from nltsp.ir.chips.gpu import MAX_REGISTERS, REGISTERS_OF_A_CORE, VECTOR_BYTES, GpuChip
from nltsp.ir.nest import LoopKind
from nltsp.schedule.batch import Ints

_SECTOR_BYTES, _LINE_BYTES = 32, 128
_SPARE_REGISTERS = 24
_HOT_BYTES = 32 << 10
_REDUCING_BYTES = 4 << 10  # of shared memory, through which warps combine their results
_MOST_BLOCKS = 32  # on one core
# The results that one matrix instruction of a warp gives, and the rows of a warp group's.
_WARP_RESULTS, _GROUP_ROWS = 16 * 8, 64

Counts = dict[str, Floats]


@dataclass(frozen=True)
class BlockWork:
    """The work of one block in each of some kernels. Every array is [kernels].

    Work is summed over a block's whole run, and instructions are a warp's.
    """

    blocks: Floats
    warps: Floats
    stages: Floats
    # Resources, and how many blocks they let a core hold.
    shared_bytes: Floats
    least_shared_bytes: Floats  # with the most frugal of Triton's releases
    registers: Floats
    spilled: Floats
    spilled_data: Floats  # the registers that are lacking even for the data, without any address
    resident: Floats
    # Products.
    turns: Floats
    matrix_cycles: Floats
    by_groups: Floats  # whether warp groups multiply, straight from shared memory
    results: Floats
    depth_bytes: Floats
    operand_bytes: Floats  # of one element
    fragment_bytes: Floats
    # The plain lanes.
    instructions: Floats
    functions: Floats
    reductions: Floats
    # Global memory.
    loads: Floats
    loaded_bytes: Floats
    loaded_lines: Floats
    staged_bytes: Floats
    copied_bytes: Floats  # staged without passing the registers
    across_bytes: Floats  # staged from rows that do not run along the loop
    masked_bytes: Floats
    narrowest_bytes: Floats  # of one thread's load
    waits: Floats  # turns that wait for a load
    copy_waits: Floats  # turns that wait for a copy, which began `stages - 1` turns before
    stores: Floats
    stored_bytes: Floats
    array_bytes: Floats  # of the whole kernel, each byte once
    array_rows: Floats  # the pieces in which those are read
    written_rows: Floats
    hot_bytes: Floats  # read from arrays so small that all cores meet in a few lines of the L2
    ragged_lines: Floats
    plain_loads: Floats
    sharers: Floats


def kernels_in(groups: Sequence[Paths], chip: GpuChip) -> tuple[BlockWork, list[Ints]] | None:
    """The work of the pipelined kernels, and for each path its kernel's number, or -1 for none."""
    if not any(each.option("stages").any() or each.option("warps").any() for each in groups):
        return None
    parts = [_PathWork(paths, chip).counts() for paths in groups]
    sizes = [len(paths.owner) for paths in groups]
    counts = {
        name: np.concatenate(
            [np.broadcast_to(p[name], n) for p, n in zip(parts, sizes, strict=True)]
        )
        for name in parts[0]
    }
    # A tree of blocks is one kernel. Our own trees have one for each outermost loop.
    owner = np.concatenate([paths.owner for paths in groups])
    places = owner.astype(np.int64) << 20 | (counts["kernel"] + 1).astype(np.int64)
    kernel = np.unique(places, return_inverse=True)[1]
    is_pipelined = np.bincount(kernel, counts["is_pipelined"]) > 0
    if not is_pipelined.any():
        return None
    kernel = np.where(is_pipelined[kernel], np.cumsum(is_pipelined)[kernel] - 1, -1)
    order = np.flatnonzero(kernel >= 0)
    order = order[np.argsort(kernel[order], kind="stable")]
    starts = np.flatnonzero(np.diff(kernel[order], prepend=-1))
    table = np.array([*counts.values()], np.float32)[:, order]
    total, most = (
        dict(zip(counts, each.reduceat(table, starts, axis=1), strict=True))
        for each in (np.add, np.maximum)
    )
    return _block_work(total, most, chip), np.split(kernel, np.cumsum(sizes)[:-1])


def _shared_bytes(total: Counts, most: Counts, chip: GpuChip) -> tuple[Floats, Floats]:
    """The shared memory that a block is likely to take, and the least that it can."""
    # Loops that follow one another use the same memory.
    reused = np.where(most["staged_peak"] > 0, total["tile_bytes"] - most["staged_peak"], 0).clip(0)
    # Triton keeps one buffer fewer than it has stages, unless warp groups read them. Those cannot
    # transpose 32 bits, so such an operand passes the registers, into one buffer.
    plain = total["shared_bytes"] - reused * most["buffers"]
    for_groups = total["group_shared_bytes"] - reused * (most["buffers"] + (most["stages"] > 1))
    likely = np.where(most["by_groups"], for_groups, plain)
    # A tile that is loaded once, or not ahead, may stay in registers or take another's place.
    least = np.minimum(plain, likely) if chip.copies else total["tile_bytes"] - reused
    least = least - total["single_bytes"]
    scratch = most["scratch_bytes"] + _REDUCING_BYTES * most["reduces"]
    return np.maximum(likely, 0) + scratch, least


def _block_work(total: Counts, most: Counts, chip: GpuChip) -> BlockWork:
    threads = most["warps"] * chip.lanes
    held = np.maximum(total["result_bytes"], most["block_bytes"])
    held = np.where(most["held_bytes"] > 0, most["held_bytes"], held)
    for_data = _SPARE_REGISTERS + held / 4 / threads
    # Of loops that follow one another, only one holds addresses at a time.
    at_once = np.where(most["staged_peak"] > 0, most["staged_peak"] / (total["tile_bytes"] + 1), 1)
    needed = for_data + most["fragments"] + total["addresses"] * np.minimum(at_once, 1)
    limit = np.minimum(np.float32(MAX_REGISTERS), REGISTERS_OF_A_CORE * chip.lanes // 32 / threads)
    limit = np.where(most["most_registers"] > 0, np.minimum(most["most_registers"], limit), limit)
    registers = np.minimum(8 * np.ceil(needed / 8), limit)
    shared, least = _shared_bytes(total, most, chip)
    fitting = np.minimum(
        np.minimum(((chip.shared_kib + 1) << 10) / (shared + 1024), chip.threads / threads),
        REGISTERS_OF_A_CORE * chip.lanes // 32 / (registers * threads),
    )
    # Our own rules know what their kernels hold, and make none that spills.
    is_known = most["resident"] > 0
    resident = np.where(is_known, np.minimum(most["resident"], chip.threads // threads), fitting)
    maxima = (
        "blocks warps stages by_groups results depth_bytes operand_bytes waits copy_waits sharers"
    )
    sums = (
        "turns matrix_cycles fragment_bytes instructions functions reductions loads loaded_bytes "
        "loaded_lines staged_bytes copied_bytes across_bytes masked_bytes stores stored_bytes "
        "array_bytes array_rows written_rows hot_bytes ragged_lines plain_loads"
    )
    return BlockWork(
        shared_bytes=shared,
        least_shared_bytes=least,
        registers=registers,
        spilled=np.where(is_known, 0, np.maximum(needed - limit, 0)),
        spilled_data=np.where(is_known, 0, np.maximum(for_data - limit, 0)),
        resident=np.clip(np.floor(resident), 1, _MOST_BLOCKS),
        narrowest_bytes=VECTOR_BYTES - most["vector_shortfall"],
        **{name: most[name] for name in maxima.split()},
        **{name: total[name] for name in sums.split()},
    )


class _PathWork:
    """Counts the work of each statement for one block."""

    def __init__(self, paths: Paths, chip: GpuChip) -> None:
        self._paths, self._chip = paths, chip
        self._of_blocks = of_blocks = paths.option("warps") > 0
        self._grid = (paths.level == Level.BLOCK) | paths.kind(LoopKind.PARALLEL)
        serial = paths.kind(LoopKind.SERIAL)
        self._serial = np.where(of_blocks, serial | paths.kind(LoopKind.UNROLL), serial)
        self._inner = ~self._grid & ~self._serial & (paths.extent > 1)
        self._moves = self._inner & (paths.stride > 0)
        self._tile = paths.span(self._inner)
        self._runs = paths.span(self._serial) * (1 - paths.skipped)
        threads = paths.span(paths.level == Level.THREAD)
        self._warps = np.where(of_blocks, paths.option("warps"), np.ceil(threads / chip.lanes))
        self._stages = np.maximum(paths.option("stages"), 1)
        # Only a product has an operand that several results share.
        shares = (self._moves[0] & ~self._moves[1:3]).any(axis=1) & (paths.count[1:3] > 0)
        self._is_product = (paths.accumulates > 0) & (shares.sum(axis=0) == 2)
        self._is_product = np.where(of_blocks, self._is_product, paths.accumulates > 0)
        self._is_product &= (paths.arithmetic[1] > 0) & ((paths.count > 0).sum(axis=0) > 2)

    def counts(self) -> Counts:
        paths, of_blocks = self._paths, self._of_blocks
        is_tiled = self._is_product & (paths.option("stages") > 0)
        is_tiled &= ~(paths.scope("global") & (paths.count > 0)).any(axis=0)
        facts = ("held_bytes", "sharers", "most_registers", "resident")
        products, lanes = self._products(), self._lanes()
        return {
            **{name: paths.option(name) for name in facts},
            "staged_peak": paths.option("staged_bytes"),
            "kernel": np.where(of_blocks, -1, paths.kernel),
            "is_pipelined": (of_blocks | is_tiled).astype(np.float32),
            "blocks": paths.span(self._grid),
            "warps": self._warps,
            "stages": self._stages,
            **products,
            **lanes,
            "instructions": products["instructions"] + lanes["instructions"],
            **self._traffic(),
        }

    def _products(self) -> Counts:
        paths, chip, warps, holds = self._paths, self._chip, self._warps, self._is_product
        item = paths.item_bytes[1:2].max(axis=0, initial=1)
        results = paths.span(self._moves[0])
        depth, repeats = self._tile / results, self._runs * paths.arithmetic[1] * holds
        on_matrix = paths.span(paths.kind(LoopKind.TENSOR)) > 2
        rows = paths.span(self._moves[0] & ~self._moves[-1 if len(self._moves) < 3 else 2])
        columns = results / rows
        by_groups = self._of_blocks & on_matrix & holds & (chip.group_products > 0)
        by_groups &= (rows >= _GROUP_ROWS) & (warps % 4 == 0)
        # Warps that find no results of their own repeat another's.
        repeats = repeats * np.where(on_matrix, np.maximum(warps * _WARP_RESULTS / results, 1), 1)
        rate = np.where(by_groups, chip.group_products, chip.products) * 2 / item

        # A compiler lays the warps out as a square, or by rows if the left operand is in registers.
        is_held = paths.scope("local")[1:2].any(axis=0)
        square = np.exp2(np.round(np.log2(warps * rows / columns) / 2 + 0.01))
        down = np.clip(np.where(is_held | by_groups, warps, square), 1, np.maximum(rows / 16, 1))
        down = np.minimum(down, warps)
        across = warps / down
        read = rows * across * ~is_held + columns * np.where(by_groups, rows / _GROUP_ROWS, down)
        fragments = (rows / down + columns / across) / 8 * 2 * ~by_groups
        # Without matrix instructions, a thread holds its operands for the whole depth.
        side = np.sqrt(results / (warps * chip.lanes))
        read = np.where(on_matrix, read, 2 * side * warps * chip.lanes / 4)
        fragments = np.where(on_matrix, fragments, side * depth / 4)
        spelt_out = (paths.scope("shared")[1:] * paths.item_bytes[1:]).sum(axis=0) * self._tile
        matrix_steps = np.where(by_groups, 0, item / 2 / (_WARP_RESULTS * 16))
        return {
            "turns": self._runs * holds,
            "matrix_cycles": repeats * self._tile * on_matrix / rate,
            "instructions": repeats
            * self._tile
            * np.where(on_matrix, matrix_steps, 1 / chip.lanes),
            "by_groups": by_groups.astype(np.float32),
            "results": results * holds,
            "result_bytes": 4 * results * holds,
            # A computed operand of 32 bits changes its layout through shared memory.
            "scratch_bytes": rows * depth * item * (is_held & holds & self._of_blocks & (item > 2)),
            "depth_bytes": depth * item * holds,
            "operand_bytes": item * holds,
            "fragment_bytes": np.where(
                self._of_blocks, repeats * read * depth * item, self._runs * spelt_out
            ),
            "fragments": np.where(self._of_blocks, fragments, 16) * holds,
        }

    def _lanes(self) -> Counts:
        paths, lanes = self._paths, self._chip.lanes
        adds, multiplies, divides, simple, functions = paths.arithmetic * ~self._is_product
        each = self._runs * np.maximum(self._tile / lanes, self._warps)
        reduces = (paths.accumulates > 0) & ~self._is_product & paths.scope("local")[0]
        # A warp shuffles once for each halving, and for each row that it has a part of.
        rows = paths.span(self._moves[0])
        shuffles = 10 * np.maximum(np.where(rows < self._tile, rows / 4, rows / lanes), self._warps)
        work = np.maximum(adds, multiplies) + simple + 4 * divides + 2 * functions
        return {
            "instructions": each * work + self._runs * reduces * adds * shuffles,
            "functions": each * (divides + functions),
            "reduces": reduces * self._of_blocks,
            "reductions": self._runs * reduces * adds,
            "block_bytes": self._tile * paths.item_bytes[0] * ~self._is_product * self._of_blocks,
        }

    def _traffic(self) -> Counts:
        paths, runs, item = self._paths, self._runs * self._paths.count, self._paths.item_bytes
        is_global = paths.scope("global") & (paths.count > 0)
        is_read = is_global & (np.arange(len(item)) > 0)[:, None]
        tile = np.where(self._moves, paths.extent, 1).prod(axis=1)
        extents = np.where(self._moves, self._within_arrays(), 1)
        row = np.ones_like(tile)
        for _ in range(3):
            row = row * np.where(paths.stride == row[:, None], extents, 1).max(axis=1, initial=1)
        vector = self._vector(tile, row)
        row_bytes = row * item + np.where(vector * item < VECTOR_BYTES, _SECTOR_BYTES / 2, 0)
        rows = np.minimum(extents.prod(axis=1), paths.size) / row
        moved = runs * rows * np.maximum(row_bytes, _SECTOR_BYTES)
        each = np.maximum(tile / vector / self._chip.lanes, 1)

        to_shared = paths.scope("shared")[0]
        is_staged = is_read & (to_shared | self._is_product)
        buffers = np.where(to_shared, paths.size[0] / (tile * paths.count + 1e-9), self._stages)
        is_copied = is_staged & (vector * item >= 4) & (buffers > 1.5)
        # On AMD's GPUs, Triton loads ahead through the registers.
        is_copied &= self._chip.copies | (self._of_blocks & (self._chip.kind == "rocm"))
        is_copied &= self._of_blocks | (paths.option("copies") > 0)
        kept = np.where(is_copied, buffers - 1, 1)
        shared = np.where(self._of_blocks, kept * tile * paths.count, paths.size[0]) * item
        step = paths.innermost(self._serial, paths.stride)
        is_direct = is_copied & ((item < 4) | (step <= row))
        in_registers = np.where(is_staged & ~is_copied, tile * np.maximum(item / 4, 1 / vector), 0)
        threads = self._warps * self._chip.lanes
        addresses = (2 * np.minimum(tile / vector, 16 * threads) + in_registers) / threads
        # TMA moves a tile by one instruction, and needs no addresses. A block first waits for each
        # descriptor to be made. No measurement shows either, so these are estimates.
        by_tma = is_staged & (paths.option("descriptors") > 0)
        each, addresses = np.where(by_tma, 1, each), np.where(by_tma, 0, addresses)
        whole = runs * tile * item
        arrays = np.minimum(moved * paths.span(self._grid), paths.size * item)
        lines = runs * rows * np.ceil(row_bytes / _LINE_BYTES)
        is_atomic = is_global[0] & (paths.accumulates > 0)

        def over(chosen: Mask, values: Floats) -> Floats:
            return np.asarray((chosen * values).sum(axis=0))

        return {
            "shared_bytes": over(is_staged, shared),
            "group_shared_bytes": over(
                is_staged, np.where(is_direct, buffers, 1) * tile * paths.count * item
            ),
            "tile_bytes": over(is_staged, tile * paths.count * item),
            "single_bytes": over(is_staged & ~is_copied, shared),
            "buffers": (is_staged * kept).max(axis=0),
            "addresses": over(is_read & (self._serial.any(axis=0) | is_staged), addresses),
            "loads": over(is_read, runs * each),
            "loaded_bytes": over(is_read, moved),
            "loaded_lines": over(is_read, lines),
            "staged_bytes": over(is_staged, whole),
            "copied_bytes": over(is_copied, whole),
            "across_bytes": over(is_staged & (step > row), whole),
            "masked_bytes": over(is_staged & paths.guarded & ~by_tma, whole),
            "vector_shortfall": (is_read * (tile > threads) * (VECTOR_BYTES - vector * item)).max(
                0
            ),
            "waits": self._runs * (is_read & ~is_copied).any(axis=0) + paths.option("descriptors"),
            "copy_waits": self._runs * is_copied.any(axis=0),
            "stores": (is_global * runs * each)[0] * (1 + 3 * is_atomic),
            "stored_bytes": (is_global * moved)[0] * (1 + is_atomic),
            "array_bytes": over(is_global, arrays),
            "array_rows": over(is_read, arrays / np.maximum(row * item, _SECTOR_BYTES)),
            "written_rows": (is_global * arrays / np.maximum(row * item, _SECTOR_BYTES))[0],
            "hot_bytes": over(is_read, whole / (1 + paths.size * item / _HOT_BYTES)),
            "ragged_lines": over(is_read & self._is_ragged(row), lines),
            "plain_loads": over(is_read & ~is_copied, runs * each),
        }

    def _is_ragged(self, row: Floats) -> Mask:
        """[accesses, paths]: whether rows may start in the middle of a sector."""
        apart = np.where(self._moves & (self._paths.stride >= row[:, None]), self._paths.stride, 0)
        return np.asarray((apart * self._paths.item_bytes[:, None] % _SECTOR_BYTES).any(axis=1))

    def _within_arrays(self) -> Floats:
        """[accesses, depth, paths]: the extents, less the lanes that a mask must leave out.

        A block's side ends where the next larger stride begins, or else where the array does.
        """
        paths = self._paths
        if not self._of_blocks.any():
            return np.broadcast_to(paths.extent, paths.stride.shape)
        others = np.where(self._serial | (paths.extent == 1), 0, paths.stride)[:, None]
        ends = np.where(others > paths.stride[:, :, None], others, paths.size[:, None, None])
        room = np.ceil(ends.min(axis=2, initial=np.inf) / np.maximum(paths.stride, 1))
        return np.where(self._of_blocks, np.minimum(paths.extent, room), paths.extent)

    def _vector(self, tile: Floats, row: Floats) -> Floats:
        """[accesses, paths]: how many elements one thread moves at once."""
        paths = self._paths
        strides = np.where(self._moves & (paths.stride > 1), paths.stride, 16).astype(np.int64)
        aligned = np.where(row > 1, (strides & -strides).min(axis=1, initial=16), 1)
        most = np.where(paths.vector > 0, paths.vector, aligned).astype(np.float32)
        most = np.minimum(most, np.maximum(tile / (self._warps * self._chip.lanes), 1))
        most = np.where(self._of_blocks, most, paths.span(paths.kind(LoopKind.VECTOR)))
        return np.asarray(np.minimum(most, VECTOR_BYTES / np.maximum(paths.item_bytes, 1)))
