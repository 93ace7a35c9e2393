"""The analytic prior: a roofline for each statement, from the tree and the target alone.

It only has to rank well enough to start the search. The network learns what it misses.
"""

from dataclasses import dataclass

import numpy as np

from nltsp.cost.llvm import Body, is_ragged, vector_loops
from nltsp.cost.paths import Floats, Level, Paths
from nltsp.ir.nest import LoopKind
from nltsp.ir.target import Target

# Common to the out-of-order cores of the last decade.
_VECTOR_PORTS = 2
_LOAD_PORTS = 2
_FMA_LATENCY = 4
_LOOP_EXIT_CYCLES = 4
_FORK_US = 1.0
_RAGGED = 3
# Divisions and library functions, in multiply-adds.
_DIVIDE, _FUNCTION = 6, 20
# The share of a resource's time that shows even while another resource is the bound.
_EXPOSED = 0.15

_CUBE_SIDE = 16
_BLOCK_STEP_CYCLES = 64
_VECTOR_START_CYCLES = 30
_VECTOR_CORES_PER_CUBE = 2
_LAUNCH_US = 2.0

_SCHEDULERS = 4  # in a GPU's multiprocessor
_SECTOR_BYTES = 32
_GLOBAL_LATENCY = 400
_MAX_WARPS = 32
_LANES, _BARRIER = 64, 15  # of float32 in a multiprocessor; cycles
# How much faster than those the matrix instructions are.
_MATRIX_GAINS = {"cuda": 16, "rocm": 8}


@dataclass(frozen=True)
class Roofline:
    """For each path: the time, the cycles of one core that bound it, and the cores' idleness."""

    latency_us: Floats
    compute_cycles: Floats
    memory_cycles: Floats
    imbalance: Floats


def roofline(paths: Paths, target: Target) -> Roofline:
    if target.kind == "ascend":
        return _ascend(paths, target)
    if target.kind != "cpu":
        return _gpu(paths, target)
    compute, memory = _cpu(paths, target)
    tasks = paths.span(paths.kind(LoopKind.PARALLEL, LoopKind.THREAD))
    share = np.ceil(tasks / target.cores) / tasks
    cycles = _overlapped(compute, memory) * share
    latency_us = cycles / (1e3 * target.clock_ghz) + _FORK_US * np.where(tasks > 1, 1, 0.01)
    return Roofline(latency_us.astype(np.float32), compute, memory, share * target.cores)


def ceilings(target: Target, item_bytes: int) -> tuple[float, float]:
    """Nominal flops and bytes in a microsecond, with all cores at work."""
    if target.kind == "cpu":
        multiply_adds = _VECTOR_PORTS * target.vector_bytes / item_bytes
    elif target.is_gpu:
        multiply_adds = _LANES * (_MATRIX_GAINS[target.kind] if item_bytes == 2 else 1)
    else:
        multiply_adds = _CUBE_SIDE**3 / (max(item_bytes, 2) / 2) ** 2
    outermost = target.memory("L1" if target.kind == "ascend" else "L2")
    cycles = 1e3 * target.clock_ghz * target.cores
    return 2 * multiply_adds * cycles, outermost.fill_bytes_per_cycle * cycles


def _overlapped(first: Floats, second: Floats) -> Floats:
    return np.maximum(first, second) + _EXPOSED * np.minimum(first, second)


def _cpu(paths: Paths, target: Target) -> tuple[Floats, Floats]:
    vector = vector_loops(paths)
    body = Body.of(paths, target, vector)
    in_tile = vector | body.unrolled
    lanes, tile = paths.span(vector), paths.span(in_tile)
    pieces = np.ceil(lanes * paths.item_bytes / target.vector_bytes)
    adds, multiplies, divides, simple, functions = paths.arithmetic
    work = np.maximum(adds, multiplies) + simple + _DIVIDE * divides + _FUNCTION * functions
    arithmetic = tile / lanes * pieces[0] * work / _VECTOR_PORTS

    # Within a tile each element is moved once, a whole vector at a time where it is contiguous.
    moving = (paths.stride > 0) & (paths.extent > 1)
    elements = np.where(moving & in_tile, paths.extent, 1).prod(axis=1)
    contiguous = (moving & vector & (paths.stride == 1)).any(axis=1)
    moves = np.where(contiguous, elements / lanes * pieces, elements) * paths.count
    resident = paths.scope("local") & (elements >= paths.size)
    resident &= paths.size * paths.item_bytes <= target.registers * target.vector_bytes
    resident[0] |= body.promoted
    held = moves[0] * resident[0] * paths.accumulates
    # Beside its accumulators a tile holds one step's vectors of an operand, and one more value.
    steps = np.where(moving & in_tile & ~moving[0], paths.extent, 1).prod(axis=1)
    operand = np.where(contiguous, moves / steps, held).min(axis=0)
    spilled = np.maximum(held + np.minimum(operand, held) + 1 - target.registers, 0)
    moves = np.where(resident, 0, moves)
    transfers = np.maximum(moves.sum(axis=0) / _LOAD_PORTS, moves[0])
    chain = _FMA_LATENCY * paths.accumulates * tile / elements[0] * body.exposed
    issue = np.maximum(_overlapped(arithmetic, transfers), chain) + 0.3 + body.cycles
    issue *= (1 + 0.05 * spilled) * body.slower * np.where(is_ragged(paths), _RAGGED, 1)

    serial = ~in_tile & (paths.extent > 1)
    exits = np.where(serial, paths.outer[:-1], 0).sum(axis=0) * _LOOP_EXIT_CYCLES
    compute = issue * paths.outer[-1] / tile + exits

    # What one iteration of a loop touches stays cached for the next iteration if it fits.
    traffic = paths.footprint_bytes * paths.outer
    memory = np.zeros_like(compute)
    for cache in target.memories:
        fits = paths.footprint_bytes[1:] <= 0.75 * cache.size_bytes
        filled = np.where(fits, traffic[:-1], traffic[-1]).min(axis=0, initial=np.inf)
        memory += np.minimum(filled, traffic[-1]) / cache.fill_bytes_per_cycle
    return compute * (1 + 0.02 * paths.prefetches), memory * (1 - 0.3 * paths.prefetches)


def _gpu(paths: Paths, target: Target) -> Roofline:
    across, warp = paths.level == Level.THREAD, target.vector_bytes / 4
    blocks, threads = paths.span(paths.level == Level.BLOCK), paths.span(across)
    steps, lanes = paths.outer[-1] / (blocks * threads), paths.span(paths.kind(LoopKind.VECTOR))
    rounds = np.ceil(blocks / target.cores)
    warps = rounds * np.ceil(threads / warp)

    # A thread that accumulates several outputs loads an operand once for all that share it.
    moving = paths.stride > 0
    tile = moving[0] & ~across & (paths.level != Level.BLOCK) & (paths.accumulates > 0)
    shared_by = np.where(tile & ~moving, paths.extent, 1).prod(axis=1)
    moves = paths.count / shared_by / lanes * ~paths.scope("local")
    adds, multiplies, divides, simple, functions = paths.arithmetic
    work = np.maximum(adds, multiplies) + simple + 4 * (divides + functions) + 2 * moves.sum(axis=0)
    compute = steps * (work + 0.1) * np.maximum(warps / _SCHEDULERS, 1) * 2

    apart = paths.innermost(across, paths.stride) * paths.item_bytes
    fetched = np.clip(apart * np.minimum(threads, warp), _SECTOR_BYTES, _SECTOR_BYTES * warp)
    outside = moves * paths.scope("global")
    streaming = warps * (outside * fetched).sum(axis=0) / target.memories[0].fill_bytes_per_cycle
    waiting = outside[1:].sum(axis=0) * _GLOBAL_LATENCY / 4 * np.maximum(warps / _MAX_WARPS, 1)
    memory = steps * np.maximum(streaming, waiting)
    if paths.option("stages").any():
        piped = (paths.option("stages") > 0) & ~paths.scope("global")[0]
        piped &= ~(paths.scope("global").any(axis=0) & paths.scope("local")[0])
        in_pipeline = _in_a_pipeline(paths, target, rounds, threads, steps, streaming)
        compute, memory = np.where(piped, in_pipeline, (compute, memory))
    latency_us = _overlapped(compute, memory) / (1e3 * target.clock_ghz)
    latency_us += _LAUNCH_US * paths.scope("global")[0]
    return Roofline(latency_us.astype(np.float32), compute, memory, rounds * target.cores / blocks)


def _in_a_pipeline(
    paths: Paths, target: Target, rounds: Floats, threads: Floats, steps: Floats, streaming: Floats
) -> tuple[Floats, Floats]:
    """Filling a tile, reading it, and multiplying. They overlap, so the first two show in part."""
    warp, fills = target.vector_bytes / 4, paths.scope("shared")[0]
    together = np.clip(paths.option("resident"), 1, rounds)
    # With few warps, a scheduler often has none that is ready.
    for_each = together * threads / warp / _SCHEDULERS
    issued = steps * rounds * threads / _LANES * np.maximum(1 + 0.15 / for_each, 1.15 / for_each)
    at_once = np.minimum(paths.span(paths.kind(LoopKind.TENSOR)), _MATRIX_GAINS[target.kind])
    lanes, conflicts = paths.span(paths.kind(LoopKind.VECTOR)), 1 + paths.option("bank_conflicts")
    filling = (2 + 3 * paths.guarded + 2 * conflicts * (paths.option("copies") == 0)) / lanes
    work = np.where(paths.accumulates, 1 / at_once, np.where(fills, filling, 0.4 + 0.8 / lanes))

    turns = rounds * paths.span((paths.common > 0) & paths.kind(LoopKind.SERIAL))
    stages = np.maximum(paths.option("stages"), 1)
    each_turn = _GLOBAL_LATENCY / 4 / np.maximum(stages - 1, 1) + _BARRIER * (1 + (stages == 1))
    waiting = (turns * each_turn + rounds * _GLOBAL_LATENCY) / together
    return issued * work, (streaming + waiting) * fills


def _ascend(paths: Paths, target: Target) -> Roofline:
    in_block = paths.kind(LoopKind.TENSOR, LoopKind.VECTOR)
    block = paths.span(in_block)
    steps = paths.outer[-1] / block
    on_cube = (paths.kind(LoopKind.TENSOR) & (paths.extent > 1)).any(axis=0)
    fractals = np.where(in_block, np.ceil(paths.extent / _CUBE_SIDE), 1).prod(axis=0)
    # The cube takes float32 in half as deep a step, and each takes twice as long.
    cube = fractals * paths.accumulates * (paths.item_bytes[1:].max(axis=0, initial=2) / 2) ** 2
    adds, multiplies, divides, simple, functions = paths.arithmetic
    work = adds + multiplies + simple + 2 * (divides + functions)
    vector = work * (block * 4 / target.vector_bytes + _VECTOR_START_CYCLES)
    compute = steps * (np.where(on_cube, cube, vector) + _BLOCK_STEP_CYCLES)

    def cycles(chosen: Floats, name: str) -> Floats:
        return np.asarray(chosen.sum(axis=0) / target.memory(name).fill_bytes_per_cycle)

    moved = np.where((paths.stride > 0) & in_block, paths.extent, 1).prod(axis=1) * paths.item_bytes
    outside, staged = moved * paths.scope("global"), moved * paths.scope("shared")
    to_cube = cycles(outside[1:], "L1") + cycles(outside[:1], "L0C") + cycles(staged[1:], "L0")
    memory = steps * np.where(on_cube, to_cube, cycles(outside, "UB"))
    cores = target.cores * np.where(on_cube, 1, _VECTOR_CORES_PER_CUBE)
    tasks = paths.span(paths.kind(LoopKind.PARALLEL))
    share = np.ceil(tasks / cores) / tasks
    multibuffer = paths.option("multibuffer") > 0
    total = np.where(multibuffer, _overlapped(compute, memory), compute + memory) * share
    # A kernel ends with its one store to global memory.
    latency_us = total / (1e3 * target.clock_ghz) + _LAUNCH_US * paths.scope("global")[0]
    return Roofline(latency_us.astype(np.float32), compute, memory, share * cores)
