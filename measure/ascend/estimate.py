"""Estimate a program's time on an Ascend chip, from the work of its tiles.

The time is that of a call inside a model: its arguments come from the device's memory, and only
what its own kernels hand each other stays in the L2. `scripts/bench/ascend/estimates.py` fits
`Rates` to public measurements, and checks them against others.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from measure.ascend.work import (
    LINE_BYTES,
    STEPS_IN_A_TURN,
    Copy,
    Pipe,
    TileWork,
    Trips,
    memory_bytes,
    work_of,
)
from measure.checks.verify import Problem
from nltsp.codegen.triton.blocks import trips_of
from nltsp.codegen.triton.source import TritonKernel
from nltsp.ir.chips.ascend import CHIPS, FRACTAL, L0C, L1, UB, AscendChip, cube_slowness
from nltsp.ir.index import Factor, Number
from nltsp.ir.nest import LoopKind, Until, adjacent, stores, touched

# Records hold this version, so that estimates from other formulas or rates are never compared.
VERSION = 2
# The host's time to queue one of the vendor's operators, and a Triton kernel. On a 910B2's host,
# `torch.add` took 12.1 µs and Triton's C launcher 23.7. The rest is assumed for Triton's Python.
OPERATOR_CALL_US, KERNEL_CALL_US = 12.0, 35.0
# The share of the L2 that is available to data. This is an assumption.
_L2_SHARE = 0.5
# The wait at each hand-off between the cube and the vector cores. It is the idle time of a measured
# flash attention, divided by its nine hand-offs.
_HANDOFF_US = 1.4
# The compiler pipelines at least this many tiles between the cube and the vector cores.
_TILES_IN_FLIGHT = 2
# The start-up of a vector instruction, from the profiles of four Triton kernels' vector pipes.
_INSTRUCTION_CYCLES = 22
_BYTES_PER_CYCLE = {
    Pipe.VECTOR_LOAD: UB.fill_bytes_per_cycle,
    Pipe.VECTOR_STORE: UB.fill_bytes_per_cycle,
    Pipe.CUBE_LOAD: L1.fill_bytes_per_cycle,
    Pipe.CUBE_STORE: L0C.fill_bytes_per_cycle,
}


@dataclass(frozen=True)
class Rates:
    """The estimate's parameters that no data sheet gives. They are fitted to measurements."""

    # The cost of a launch on the device: per kernel, per program, and extra per program when the
    # caches are cold.
    launch_us: float = 1.0
    program_us: float = 0.042
    cold_program_us: float = 0.1
    # The share of the memory's nominal rate that is reached. The last writes stay in the L2.
    read_share: float = 0.98
    write_share: float = 0.85
    absorbed_mib: float = 4.0
    # One core's rate from memory, as a share of its rate from the L2.
    cold_share: float = 0.53
    # A copy's start-up. Each row costs at least `line_share` of the L2 lines that it touches.
    copy_cycles: float = 150.0
    line_share: float = 0.8
    ragged_row_cycles: float = 45.0
    # When pipes overlap, the busiest counts in full and the others by a share. The three shares are
    # for a vector core's pipes, a cube core's pipes, and the cores against the memory.
    exposed_share: float = 0.23
    cube_exposed_share: float = 0.094
    contended_share: float = 0.11


RATES = Rates()


@dataclass(frozen=True)
class KernelWork:
    """The work of one kernel.

    Its `programs` divide its `tiles` among them. Each tile does `work`, in `steps` that can
    overlap.
    """

    work: TileWork
    programs: int
    tiles: int
    steps: float
    read_bytes: int
    written_bytes: int
    options: Mapping[str, object]


def kernels_of(launches: Sequence[TritonKernel], chip: AscendChip) -> list[KernelWork]:
    """The work of each kernel. Scratch, and what an earlier kernel has read, count as in the L2."""
    program, found = launches[0].program, []
    cached = touched(program.body).keys() - {b.name for b in program.inputs + program.outputs}
    for launch in launches:
        moved = memory_bytes(launch.region, cached, int(_L2_SHARE * (chip.l2_mib << 20)))
        cached |= touched(launch.region).keys()
        trips = _trips(launch)
        steps = max(sum(each.steps for each in trips.values()), 1) if trips else launch.steps
        work = work_of(launch.region, program, trips)
        found.append(KernelWork(work, launch.programs, launch.tiles, steps, *moved, launch.options))
    return found


def _trips(launch: TritonKernel) -> dict[str, Trips]:
    """For each loop that ends early, its mean length in the program that has the most steps."""
    loops = {f.var: f for path, _ in stores(launch.region) for f in path if isinstance(f, Until)}
    if not loops:
        return {}
    outer, tiles = adjacent(launch.region, LoopKind.PARALLEL)[0], np.arange(launch.tiles)
    place = np.unravel_index(tiles, [int(loop.extent) for loop in outer]) if outer else ()
    at: dict[Factor, Number] = {loop.var: own for loop, own in zip(outer, place, strict=True)}
    steps = np.array([trips_of(loop).evaluate(at) + 0 * tiles for loop in loops.values()])
    busiest = np.bincount(tiles % launch.programs, steps.sum(axis=0)).argmax()
    own, rounds = steps[:, busiest :: launch.programs], ceil(launch.tiles / launch.programs)
    return {
        var: Trips(each.sum() / rounds, np.ceil(each / STEPS_IN_A_TURN).sum() / rounds)
        for var, each in zip(loops, own, strict=True)
    }


def time_us(launches: Sequence[TritonKernel], chip: str) -> float:
    kernels = kernels_of(launches, CHIPS[chip])
    return round(float(sum(kernel_us(kernel, CHIPS[chip]) for kernel in kernels)), 4)


def kernel_us(kernel: KernelWork, chip: AscendChip, rates: Rates = RATES) -> float:
    """A kernel's time: its launch, and then the longer of the busiest core's and memory's time."""
    work, rounds = kernel.work, ceil(kernel.tiles / kernel.programs)
    copied = kernel.tiles * sum(copy.times * copy.size_bytes for copy in work.copies)
    copied += kernel.programs * sum(copy.size_bytes for copy in work.once)
    cold = min((kernel.read_bytes + kernel.written_bytes) / max(copied, 1), 1)
    cycles = dict.fromkeys(Pipe, 0.0)
    for copy in work.copies:
        cycles[copy.pipe] += copy.times * _copy_cycles(copy, cold, rates)
    vector = work.instructions * _INSTRUCTION_CYCLES + work.vector_cycles
    cube = max(work.cube_cycles, work.feeding_cycles)
    if not kernel.options.get("unit_flag"):
        cube += cycles.pop(Pipe.CUBE_STORE)  # The cube waits until its accumulators are stored.
    # Nothing overlaps the first step's loads, or the last one's store.
    exposed = rates.cube_exposed_share if cube else rates.exposed_share
    exposed += (1 - exposed) / (rounds * kernel.steps)
    core_us = rounds * _overlapped([*cycles.values(), vector, cube], exposed) / chip.clock_ghz / 1e3
    core_us += sum(_copy_cycles(copy, cold, rates) for copy in work.once) / chip.clock_ghz / 1e3
    waits: float = work.handoffs * (ceil(rounds / _TILES_IN_FLIGHT) if work.handoffs > 1 else 1)
    waits += work.turns * rounds
    memory_us = _memory_us(kernel.read_bytes, kernel.written_bytes, chip, rates)
    busy = [core_us + waits * _HANDOFF_US, memory_us]
    return start_us(kernel.programs, cold > 0, rates) + _overlapped(busy, rates.contended_share)


def start_us(programs: int, is_cold: bool = True, rates: Rates = RATES) -> float:
    """The time that a launch takes on the device."""
    return rates.launch_us + programs * (rates.program_us + rates.cold_program_us * is_cold)


def _copy_cycles(copy: Copy, cold: float, rates: Rates) -> float:
    """The cycles of one copy. `cold` is the share of the kernel's copies that reach memory."""
    row_bytes = max(copy.row_bytes, rates.line_share * copy.lines * LINE_BYTES)
    moving = row_bytes / _BYTES_PER_CYCLE[copy.pipe] * (1 - cold + cold / rates.cold_share)
    return rates.copy_cycles + copy.rows * max(moving, rates.ragged_row_cycles * copy.is_ragged)


def _overlapped(times: Sequence[float], exposed: float) -> float:
    return max(times) + exposed * (sum(times) - max(times))


def _memory_us(read_bytes: int, written_bytes: int, chip: AscendChip, rates: Rates) -> float:
    reaching = max(written_bytes - rates.absorbed_mib * 2**20, 0)
    weighted = read_bytes / rates.read_share + reaching / rates.write_share
    return weighted / chip.memory_gb_per_s / 1e3


def streaming_us(read_bytes: int, written_bytes: int, chip: str) -> float:
    """The time to move these bytes on all cores and in large blocks, without the launch."""
    return _memory_us(read_bytes, written_bytes, CHIPS[chip], RATES) * (1 + RATES.contended_share)


def roofline_us(problem: Problem, chip: str) -> float:
    """The time at the cubes' peak, or to move each whole argument once, whichever is longer."""
    cubes_us = product_us(problem.flops, problem.inputs[0].item_bytes, chip)
    return max(cubes_us, problem.size_bytes / CHIPS[chip].memory_gb_per_s / 1e3)


def product_us(flops: int, item_bytes: int, chip: str) -> float:
    """The time of a matrix product at the cubes' peak rate."""
    flops_per_us = CHIPS[chip].cube_cores * 2 * FRACTAL**3 * CHIPS[chip].clock_ghz * 1e3
    return flops * cube_slowness(item_bytes) / flops_per_us
