"""The prior of Ascend's cube and vector cores."""

import numpy as np

from nltsp.cost.paths import Floats, Paths
from nltsp.cost.priors.prior import LAUNCH_US, Prior, Roofline, overlapped
from nltsp.ir.nest import LoopKind
from nltsp.ir.target import Memory, Target

_CUBE_SIDE = 16
_BLOCK_STEP_CYCLES = 64
_VECTOR_START_CYCLES = 30
_VECTOR_CORES_PER_CUBE = 2


class AscendPrior(Prior):
    pretrained = "ascend"

    def roofline(self, paths: Paths, target: Target) -> Roofline:
        in_block = paths.kind(LoopKind.TENSOR, LoopKind.VECTOR)
        block = paths.span(in_block)
        steps = paths.outer[-1] / block
        on_cube = (paths.kind(LoopKind.TENSOR) & (paths.extent > 1)).any(axis=0)
        fractals = np.where(in_block, np.ceil(paths.extent / _CUBE_SIDE), 1).prod(axis=0)
        # A cube's step in float32 is half as deep as in float16, and takes twice as long.
        cube = fractals * paths.accumulates * (paths.item_bytes[1:].max(axis=0, initial=2) / 2) ** 2
        adds, multiplies, divides, simple, functions = paths.arithmetic
        work = adds + multiplies + simple + 2 * (divides + functions)
        vector = work * (block * 4 / target.vector_bytes + _VECTOR_START_CYCLES)
        compute = steps * (np.where(on_cube, cube, vector) + _BLOCK_STEP_CYCLES)

        def cycles(chosen: Floats, name: str) -> Floats:
            return np.asarray(chosen.sum(axis=0) / target.memory(name).fill_bytes_per_cycle)

        moved = (
            np.where((paths.stride > 0) & in_block, paths.extent, 1).prod(axis=1) * paths.item_bytes
        )
        outside, staged = moved * paths.scope("global"), moved * paths.scope("shared")
        to_cube = cycles(outside[1:], "L1") + cycles(outside[:1], "L0C") + cycles(staged[1:], "L0")
        memory = steps * np.where(on_cube, to_cube, cycles(outside, "UB"))
        cores = target.cores * np.where(on_cube, 1, _VECTOR_CORES_PER_CUBE)
        tasks = paths.span(paths.kind(LoopKind.PARALLEL))
        share = np.ceil(tasks / cores) / tasks
        multibuffer = paths.option("multibuffer") > 0
        total = np.where(multibuffer, overlapped(compute, memory), compute + memory) * share
        # A kernel ends with its one store to global memory.
        latency_us = total / (1e3 * target.clock_ghz) + LAUNCH_US * paths.scope("global")[0]
        return Roofline(latency_us.astype(np.float32), compute, memory, share * cores)

    def multiply_adds(self, target: Target, item_bytes: int) -> float:
        return _CUBE_SIDE**3 / (max(item_bytes, 2) / 2) ** 2

    def outer_memory(self, target: Target) -> Memory:
        return target.memory("L1")
