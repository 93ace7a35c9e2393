"""The time of a pipelined GPU kernel, from the work of its blocks, and what a model sees of it.

A core holds several blocks at once. They take as long as its busiest unit needs for all of them, or
as one of them needs alone with all its waiting, whichever is longer.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, fields

import numpy as np

from nltsp.cost.paths import Floats
from nltsp.cost.priors.kernel_work import BlockWork
from nltsp.ir.chips.gpu import GpuChip, figures_of

_SCHEDULERS = 4
_SHARED_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE = 128, 64  # of one core
_WARP_BYTES = 512  # that one instruction moves to or from shared memory
# A kernel that the compiler is likely to refuse counts as this much slower.
_DOUBT = 8


@dataclass(frozen=True)
class GpuRates:
    """The parameters that no data sheet gives, in cycles unless they say otherwise.

    `python -m scripts.bench.triton fit` fits them to measured products.
    """

    launch_us: float = 7.0
    block_cycles: float = 580.0
    dispatch_cycles: float = 110.0
    copy_latency: float = 1200.0
    turn_cycles: float = 8.5
    load_cycles: float = 5.0
    store_cycles: float = 9.7
    # Slots of a scheduler.
    turn_slots: float = 5.9
    spill_slots: float = 4.3
    line_cycles: float = 1.0
    ragged_cycles: float = 0.74
    hot_cycles: float = 0.05  # for each byte
    plain_load_cycles: float = 35.0
    # What each piece that is read from memory, or written to it, wastes in bytes.
    row_bytes: float = 25.0
    written_row_bytes: float = 12.0
    memory_share: float = 0.88
    # The powers of the norms that stand for a maximum: of units, and of a wave and the memory.
    units_power: float = 2.8
    wave_power: float = 4.0


RATES = GpuRates()
# No measurement shows these, so they are estimates.
_DRAINING, _IDLING = 0.05, 0.08
_SPILLS = 8  # three times as many registers in memory double a kernel's time
_LATENCY, _REDUCTION_CYCLES, _FUNCTION_CYCLES = 500.0, 150.0, 2.0


def kernel_times(
    work: BlockWork, chip: GpuChip, cores: int, rates: GpuRates = RATES
) -> tuple[Floats, dict[str, Floats]]:
    """Each kernel's time in microseconds, and its features by name."""
    turns = np.maximum(work.turns, np.maximum(work.waits, 1))
    through = work.staged_bytes - work.copied_bytes
    slots = work.instructions + work.loads + work.stores
    slots += (work.fragment_bytes * (1 - work.by_groups) + through) / _WARP_BYTES
    slots += work.warps * turns * (rates.turn_slots + rates.spill_slots * work.spilled)
    moved = work.loaded_bytes + work.stored_bytes
    units = {
        "matrix": work.matrix_cycles,
        "issue": slots / _SCHEDULERS + _FUNCTION_CYCLES * work.functions,
        "shared": (work.fragment_bytes + work.staged_bytes) / _SHARED_BYTES_PER_CYCLE,
        "accesses": rates.load_cycles * work.loads + rates.store_cycles * work.stores,
        "l2": moved / _L2_BYTES_PER_CYCLE
        + rates.line_cycles * work.loaded_lines
        + rates.ragged_cycles * work.ragged_lines
        + rates.hot_cycles * work.hot_bytes,
    }
    busy = _norm(rates.units_power, *units.values(), np.float32(rates.dispatch_cycles))

    computing = units["matrix"] + units["issue"]
    computing = computing * _SCHEDULERS / np.minimum(work.warps, _SCHEDULERS)
    computing += rates.turn_cycles * turns + _REDUCTION_CYCLES * work.reductions
    copying = rates.copy_latency * work.copy_waits / np.maximum(work.stages - 1, 1)
    waiting = _LATENCY * work.waits + rates.plain_load_cycles * work.plain_loads / work.warps
    alone = rates.block_cycles + waiting + _norm(rates.units_power, computing, copying)

    rounds = np.ceil(work.blocks / cores)
    together = np.minimum(work.resident, rounds)
    waves, rest = np.divmod(rounds, together)
    wave, last = (_norm(rates.wave_power, count * busy, alone) for count in (together, rest))
    on_cores = waves * wave + (rest > 0) * last
    # Blocks that run together fetch a tile once. Later ones find it only if the L2 has room.
    fetched = work.blocks * work.loaded_bytes / np.maximum(work.sharers, 1)
    is_refetched = (work.sharers > 0) & (work.array_bytes > chip.l2_mib << 19)
    fetched = np.where(is_refetched, np.sqrt(fetched * work.array_bytes), 0)
    bytes_per_cycle = rates.memory_share * chip.memory_gb_per_s / chip.clock_ghz
    wasted = rates.row_bytes * work.array_rows + rates.written_row_bytes * work.written_rows
    from_memory = (np.maximum(work.array_bytes, fetched) + wasted) / bytes_per_cycle
    # Memory idles while the last blocks finish, and while a core's few blocks all compute.
    from_memory *= 1 + _DRAINING * together / rounds + _IDLING / together
    running_us = _norm(rates.wave_power, on_cores, from_memory) / (1e3 * chip.clock_ghz)
    latency_us = running_us + rates.launch_us
    is_doubtful = work.shared_bytes > chip.shared_kib << 10
    latency_us *= np.where(is_doubtful, _DOUBT, 1) * np.sqrt(1 + work.spilled_data / _SPILLS)

    staged, threads = work.staged_bytes + 1, work.warps * chip.lanes
    columns = {
        **{name: _log(together * cycles / wave + 0.01) for name, cycles in units.items()},
        "alone": alone / wave,
        "computing": _log(computing / alone),
        "copying": _log(copying / alone + 0.01),
        "waiting": waiting / alone,
        "on_cores": on_cores / (running_us * 1e3 * chip.clock_ghz),
        "arrays": _log(work.array_bytes / bytes_per_cycle / on_cores + 0.001),
        "launch": rates.launch_us / latency_us,
        "fill": np.minimum(_log(work.blocks / cores), 0.75),
        "waves": np.minimum(_log(work.blocks / cores / together), 0.5),
        "tail": work.blocks / cores / together / np.ceil(rounds / together),
        "imbalance": work.blocks / cores / rounds,
        "together": _log(together),
        "resident": _log(work.resident),
        "active_warps": _log(together * work.warps),
        "warps": _log(work.warps),
        "stages": work.stages / 4,
        "turns": np.minimum(_log(turns), 1),
        "registers": work.registers / 256,
        "spilled": _log(1 + work.spilled),
        "shared_bytes": work.shared_bytes / (chip.shared_kib << 10),
        "results": _log(1 + work.results) / 2,
        "own_results": _log(1 + work.results / threads),
        "depth": _log(1 + work.depth_bytes),
        "operand": work.operand_bytes / 4,
        "multiplies": np.sign(work.turns),
        "on_matrix": np.sign(work.matrix_cycles),
        "by_groups": work.by_groups,
        "has_groups": np.full_like(staged, chip.group_products > 0),
        "copied": work.copied_bytes / staged,
        "across": work.across_bytes / staged,
        "masked": work.masked_bytes / staged,
        "narrowest": _log(work.narrowest_bytes),
        "line_use": np.minimum(work.loaded_bytes / (128 * work.loaded_lines + 1), 1),
        "overhang": _log(staged / (work.loaded_bytes + 1)).clip(-0.5, 0.5),
        "hot": work.hot_bytes / staged,
        "ragged": work.ragged_lines / (work.loaded_lines + 1),
        "wasted": wasted / (wasted + work.array_bytes + 1),
        "plain_loads": _log(1 + work.plain_loads / work.warps / turns),
        "stored": work.stored_bytes / (moved + 1),
        "stores": _log(1 + work.stores / work.warps),
    }
    return latency_us, {f"kernel.{name}": each for name, each in columns.items()}


@functools.cache
def kernel_columns() -> list[str]:
    """The names of a kernel's features."""
    ones = {each.name: np.ones(1, np.float32) for each in fields(BlockWork)}
    return [*kernel_times(BlockWork(**ones), figures_of(""), 1)[1]]


def _norm(power: float, *times: Floats | np.float32) -> Floats:
    """Nearly the longest of some times, and more where they are close."""
    return np.asarray(sum(np.asarray(each, np.float64) ** power for each in times) ** (1 / power))


def _log(values: Floats) -> Floats:
    return np.asarray(np.log2(values) / 8)
