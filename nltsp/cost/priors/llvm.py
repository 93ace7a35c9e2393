"""What LLVM makes of loops that a schedule leaves to it, as MetaSchedule's and Ansor's do.

The figures are fitted to the training part of `datasets/metaschedule`.
"""

from dataclasses import dataclass

import numpy as np

from nltsp.cost.paths import Floats, Mask, Paths
from nltsp.ir.nest import LoopKind
from nltsp.ir.target import Target

_MIN_LANES, _MAX_UNROLLED = 8, 16
_TRIP_CYCLES, _SPILL_CYCLES = 5, 1.5  # for a vector of sums: around a loop, and within one
_IN_FLIGHT = 64  # vector operations
# Past this many operations, each doubling of an unrolled body makes it this much slower.
_LONG_BODY, _PER_DOUBLING = 64, 0.35
_GUARDED = 2.5


def is_ragged(paths: Paths) -> Mask:
    """Whether a path's vector length is not a power of two, for which LLVM makes slow code."""
    return np.asarray(np.log2(paths.span(paths.kind(LoopKind.VECTOR))) % 1 > 0)


def vector_loops(paths: Paths) -> Mask:
    """The loops that are vectorized: those marked so, and a simple innermost one."""
    vector, live = paths.kind(LoopKind.VECTOR) & (paths.extent > 1), paths.extent > 1
    if vector.any(axis=0).all():
        return np.asarray(vector)
    last = live & (live[::-1].cumsum(axis=0)[::-1] == 1) & paths.kind(LoopKind.SERIAL)
    plain = (paths.stride[0] == 1) & (paths.stride <= 1).all(axis=0)
    return np.asarray(vector | (last & plain & (paths.extent >= _MIN_LANES)))


@dataclass(frozen=True)
class Body:
    """The body of an innermost loop as LLVM compiles it, which includes the `unrolled` loops.

    Sums that a schedule keeps in memory may be `promoted` to registers. Moving them takes `cycles`,
    only the `exposed` share of their latency shows, and the whole body is `slower` by a factor.
    """

    unrolled: Mask
    promoted: Mask | bool = False
    cycles: Floats | float = 0
    exposed: Floats | float = 1
    slower: Floats | float = 1

    @staticmethod
    def of(paths: Paths, target: Target, vector: Mask) -> "Body":
        in_memory = (paths.accumulates > 0) & ~paths.scope("local")[0]
        if not in_memory.any():
            return Body(paths.unrolled)
        loops, of_sums = (paths.extent > 1) & ~vector, paths.stride[0] > 0
        steps = np.where(loops, paths.extent, 1)[::-1].cumprod(axis=0)[::-1]
        short = (steps <= _MAX_UNROLLED) & paths.kind(LoopKind.SERIAL) & (paths.common == 0)
        unrolled = (paths.unrolled | (short & in_memory)) & loops
        rolled = loops & ~unrolled
        turns = paths.span(rolled & ((rolled & of_sums)[::-1].cumsum(axis=0)[::-1] == 0))

        pieces = np.ceil(paths.span(vector) * paths.item_bytes[0] / target.vector_bytes)
        within = (unrolled & ~of_sums).cumsum(axis=0) > 0
        operations, sums, at_once = (
            pieces * paths.span(unrolled & each) for each in (True, of_sums, of_sums & within)
        )
        promoted = in_memory & (turns > 1) & (sums < target.registers)
        spilled = np.where(at_once < target.registers, sums, operations)
        cycles = np.where(promoted, _TRIP_CYCLES * sums / turns, _SPILL_CYCLES * spilled)
        exposed = np.minimum(turns * operations / _IN_FLIGHT, 1)
        slower = 1 + _PER_DOUBLING * np.log2(np.maximum(operations / _LONG_BODY, 1))
        slower *= np.where(paths.guarded, _GUARDED, 1)
        factors = (np.where(in_memory, each, 1) for each in (exposed, slower))
        return Body(unrolled, promoted, cycles * in_memory, *factors)
