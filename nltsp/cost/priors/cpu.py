"""The prior of cores with vector registers and caches."""

from dataclasses import replace

import numpy as np

from nltsp.cost.paths import Floats, Mask, Paths
from nltsp.cost.priors.llvm import Body, is_ragged, vector_loops
from nltsp.cost.priors.prior import ColdReads, Prior, Roofline, overlapped
from nltsp.ir.nest import LoopKind
from nltsp.ir.target import Target
from nltsp.schedule.tree import Arithmetic

# Common to the out-of-order cores of the last decade.
_VECTOR_PORTS = 2
_LOAD_PORTS = 2
_FMA_LATENCY = 4
_LOOP_EXIT_CYCLES = 4
_FORK_US = 1.0
# What one core reads from memory while the others do so too.
COLD_BYTES_PER_CYCLE = 4.0
_RAGGED = 3
# The cost of a division and of a library function, in multiply-adds.
_DIVIDE, _FUNCTION = 6, 20
_MULTIPLY_ADD = np.array(Arithmetic(adds=1, multiplies=1), np.float32)[:, None]


class CpuPrior(Prior):
    """A CPU's prior.

    It reads only a target's numbers, so it also serves kinds that have no prior.
    """

    def __init__(self, pretrained: str | None = None) -> None:
        self.pretrained = pretrained

    def as_issued(self, paths: Paths) -> Paths:
        """A dot-product instruction counts as one multiply-add of words, as it costs."""
        if not (inner := paths.kind(LoopKind.TENSOR) & (paths.extent > 1)).any():
            return paths
        depth = np.where((paths.stride * inner).any(axis=1), paths.span(inner), np.float32(1))
        is_dot = inner.any(axis=0) & (paths.accumulates > 0)
        return replace(
            paths,
            extent=np.where(inner, np.float32(1), paths.extent),
            stride=np.ceil(paths.stride / depth[:, None]),
            size=np.ceil(paths.size / depth),
            item_bytes=paths.item_bytes * depth,
            arithmetic=np.where(is_dot, _MULTIPLY_ADD, paths.arithmetic),
        )

    def roofline(self, paths: Paths, target: Target) -> Roofline:
        compute, memory, in_tile = _cycles(paths, target)
        cold = _cold_reads(paths, target, in_tile, compute)
        tasks = paths.span(paths.kind(LoopKind.PARALLEL, LoopKind.THREAD))
        share = np.ceil(tasks / target.cores) / tasks
        cycles = (overlapped(compute, memory) + cold.waiting_cycles) * share
        latency_us = cycles / (1e3 * target.clock_ghz) + _FORK_US * np.where(tasks > 1, 1, 0.01)
        memory = memory + cold.waiting_cycles
        return Roofline(latency_us.astype(np.float32), compute, memory, share * target.cores, cold)

    def multiply_adds(self, target: Target, item_bytes: int) -> float:
        return _VECTOR_PORTS * target.vector_bytes / item_bytes


def _cold_reads(paths: Paths, target: Target, in_tile: Mask, compute: Floats) -> ColdReads:
    """Cold operands come from memory during the first pass over them, and only that can hide it."""
    if not paths.cold.any():
        return ColdReads()
    sizes = paths.footprint[:, 0] * paths.item_bytes * paths.cold
    is_largest, has_any = sizes >= sizes.max(axis=0), sizes.any(axis=0)
    moves = ((paths.stride > 0) & is_largest[:, None]).any(axis=0) & (paths.extent > 1)
    # Each core takes a run of the parallel iterations, so the outermost of them decide who reads.
    shared = paths.kind(LoopKind.PARALLEL) & (moves.cumsum(axis=0) == 0)
    readers, passes = np.minimum(paths.span(shared), target.cores), paths.span(~moves & ~in_tile)
    cycles = sizes.sum(axis=0) * np.sqrt(readers) / COLD_BYTES_PER_CYCLE
    first = compute * readers / passes
    waiting = np.where(paths.prefetches, overlapped(first, cycles) - first, cycles)
    return ColdReads(cycles, waiting, passes * has_any, readers * has_any)


def _cycles(paths: Paths, target: Target) -> tuple[Floats, Floats, Mask]:
    """The cycles of one core for computing and for filling its caches, and its register tile."""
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
    issue = np.maximum(overlapped(arithmetic, transfers), chain) + 0.3 + body.cycles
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
    return compute * (1 + 0.02 * paths.prefetches), memory * (1 - 0.3 * paths.prefetches), in_tile
