"""The prior of NVIDIA's and AMD's GPUs."""

from collections.abc import Sequence

import numpy as np

from nltsp.cost.paths import Floats, Level, Paths
from nltsp.cost.priors.kernel_time import kernel_times
from nltsp.cost.priors.kernel_work import kernels_in
from nltsp.cost.priors.prior import LAUNCH_US, Prior, Roofline, WholeKernels, overlapped
from nltsp.ir.chips.gpu import figures_of
from nltsp.ir.nest import LoopKind
from nltsp.ir.target import Target

_SCHEDULERS = 4  # in a GPU's multiprocessor
_SECTOR_BYTES = 32
_GLOBAL_LATENCY = 400
_MAX_WARPS = 32
_LANES, _BARRIER = 64, 15  # of float32 in a multiprocessor; cycles
# How many times faster the matrix instructions are than the float32 lanes.
_MATRIX_GAINS = {"cuda": 16, "rocm": 8}


class GpuPrior(Prior):
    # There are no records of AMD's GPUs, so they use the model that was trained on NVIDIA's.
    pretrained = "cuda"

    def roofline(self, paths: Paths, target: Target) -> Roofline:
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
        work = (
            np.maximum(adds, multiplies)
            + simple
            + 4 * (divides + functions)
            + 2 * moves.sum(axis=0)
        )
        compute = steps * (work + 0.1) * np.maximum(warps / _SCHEDULERS, 1) * 2

        apart = paths.innermost(across, paths.stride) * paths.item_bytes
        fetched = np.clip(apart * np.minimum(threads, warp), _SECTOR_BYTES, _SECTOR_BYTES * warp)
        outside = moves * paths.scope("global")
        streaming = (
            warps * (outside * fetched).sum(axis=0) / target.memories[0].fill_bytes_per_cycle
        )
        waiting = outside[1:].sum(axis=0) * _GLOBAL_LATENCY / 4 * np.maximum(warps / _MAX_WARPS, 1)
        memory = steps * np.maximum(streaming, waiting)
        if paths.option("stages").any():
            piped = (paths.option("stages") > 0) & ~paths.scope("global")[0]
            piped &= ~((outside > 0).any(axis=0) & paths.scope("local")[0])
            in_pipeline = _in_a_pipeline(paths, target, rounds, threads, steps, streaming)
            compute, memory = np.where(piped, in_pipeline, (compute, memory))
        latency_us = overlapped(compute, memory) / (1e3 * target.clock_ghz)
        latency_us += LAUNCH_US * paths.scope("global")[0]
        return Roofline(
            latency_us.astype(np.float32), compute, memory, rounds * target.cores / blocks
        )

    def whole_kernels(self, groups: Sequence[Paths], target: Target) -> WholeKernels | None:
        if not (found := kernels_in(groups, chip := figures_of(target.chip))):
            return None
        return WholeKernels(found[1], *kernel_times(found[0], chip, target.cores))

    def multiply_adds(self, target: Target, item_bytes: int) -> float:
        return _LANES * (_MATRIX_GAINS[target.kind] if item_bytes == 2 else 1)


def _in_a_pipeline(
    paths: Paths, target: Target, rounds: Floats, threads: Floats, steps: Floats, streaming: Floats
) -> tuple[Floats, Floats]:
    """The compute and memory cycles of a pipelined kernel's statements.

    Filling a tile, reading it and multiplying overlap, so the first two count only in part.
    """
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
