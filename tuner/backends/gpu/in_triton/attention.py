"""Attention with an online softmax, as one Triton kernel."""

from __future__ import annotations

from dataclasses import replace

from nltsp.codegen.triton.blocks import cube_dtype
from nltsp.codegen.triton.nvidia.printer import operands_of
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.gpu import VECTOR_BYTES, GpuChip
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind, Nest, stores
from nltsp.ir.sizes import planned, varies
from nltsp.schedule.draft import Draft
from nltsp.schedule.sketch import Limit
from tuner.backends.blocks.attention import BlockAttention
from tuner.backends.blocks.writing import STAGE
from tuner.backends.gpu.in_triton.sketch import (
    GROUP_ROWS,
    LEAST_SIDE,
    MAX_SIDE,
    MAX_UNROLLED,
    SPARE_REGISTERS,
    TritonSketch,
    descriptors,
    most_registers,
    shared_memory,
    with_tf32,
)
from tuner.backends.gpu.work import powers

_MAX_KEYS = 128


def has_small_heads(found: BlockAttention) -> bool:
    """Whether a block can hold a whole head of each of its queries."""
    extents = found.attention.depth.extent, found.attention.widths[0].extent
    return not varies(*extents) and max(extents) <= MAX_SIDE


def type_of_products(algorithm: Algorithm, found: BlockAttention) -> DType:
    """The widest type in which either of the two products is made."""
    body = found.kernel(Index.of(LEAST_SIDE), Index.of(LEAST_SIDE), _padded)
    nest = Nest(algorithm.inputs, algorithm.outputs, (), body)
    dots = (store for path, store in stores(body) if path[-1].kind is LoopKind.TENSOR)
    return max((cube_dtype(dot, body, nest) for dot in dots), key=lambda dtype: dtype.bits)


def attention_sketch(
    algorithm: Algorithm, found: BlockAttention, chip: GpuChip, peels: bool, setting: str = ""
) -> TritonSketch:
    """The sketch. If it `peels`, the blocks of keys that need no mask have a loop of their own."""
    draft, attention = Draft(replace(algorithm, name="online"), ()), found.attention
    item = type_of_products(algorithm, found).item_bytes
    on_units = item < 4 or bool(setting)
    by_groups = on_units and chip.group_products > 0
    heights = powers(GROUP_ROWS if by_groups else LEAST_SIDE, min(planned(found.rows), MAX_SIDE))
    rows = draft.hole(STAGE, "rows", heights, 64 if on_units else LEAST_SIDE)
    lengths = powers(LEAST_SIDE, min(planned(attention.key.extent), _MAX_KEYS))
    keys = draft.hole(STAGE, "keys", lengths, 32 if on_units else LEAST_SIDE)
    warps = draft.hole("triton", "warps", (4, 8) if by_groups else (1, 2, 4, 8), 4)
    stages = draft.hole("triton", "stages", range(1, 5), 1)
    nest = Nest(algorithm.inputs, algorithm.outputs, (), found.kernel(rows, keys, _padded, peels))
    by_tma = descriptors(draft, nest, chip) if on_units else Index()

    depth, width = (_padded(each.extent) for each in (attention.depth, attention.widths[0]))
    threads, streamed = warps * chip.lanes, keys * (depth + width)
    # The scores, their powers as an operand, and the sums.
    held_bytes = rows * (keys * (4 + item) + 4 * width)
    vectors = {x.buffer.name: _vector(x.buffer.shape[-1], item) for x in operands_of(nest.body)}
    registers = held_bytes // 4 // threads + SPARE_REGISTERS
    registers += (1 - by_tma.min(1)) * 3 * streamed // threads // min(vectors.values())
    if not by_groups:  # The queries stay in registers.
        registers += rows * depth * item // 4 // threads
    buffers = stages if by_groups else stages - (stages - 1).min(1)
    limits = [
        shared_memory((rows * depth + buffers * streamed) * item, chip),
        Limit("registers", registers - most_registers(threads), 0, False),
    ]
    if not varies(count := attention.key.extent):
        turns = Index.of(count).ceil_div(keys)
        limits.append(Limit("stages past the last keys", stages - turns, 0, False))
    if on_units:  # Warps that shared a query would have to exchange its scores.
        limits.append(Limit("warps without queries", LEAST_SIDE * warps - rows, 0, False))
    else:
        limits.append(
            Limit("unrolled instructions", rows * streamed // threads, MAX_UNROLLED // 4, False)
        )
    options = {"warps": warps, "stages": stages, "descriptors": by_tma, "held_bytes": held_bytes}
    options |= {"staged_bytes": (rows * depth + streamed) * item} | with_tf32(setting)
    name = draft.name("triton" + "_tf32" * bool(setting) + "_peeled" * peels)
    nest = replace(nest, options=tuple(options.items()))
    return TritonSketch(
        name, draft.holes, draft.algorithm, nest, tuple(limits), on_units, chip, vectors
    )


def _padded(extent: int) -> int:
    return powers(LEAST_SIDE, extent)[-1]


def _vector(row: Index, item_bytes: int) -> int:
    """The most elements that can be loaded at once from rows of this length."""
    return 1 if row.names else min(int(row) & -int(row), VECTOR_BYTES // item_bytes)
