"""Conflicts in shared memory, for a whole population at once.

There are 32 banks of 4 bytes. Neighbouring lanes are served together, as many as ask for 128 bytes
and at most 32. Each further word that they want of one bank costs another turn: a conflict.
AMD serves 16-byte reads otherwise: lanes 0 to 3 with 20 to 23, 4 to 7 with 16 to 19, and so on.
"""

import numpy as np

from nltsp.ir.chips.gpu import VECTOR_BYTES
from nltsp.ir.index import Factor, Index, Number, product
from nltsp.ir.nest import THREADS, For, LoopKind, Nest, stores
from nltsp.ir.values.nodes import Load
from nltsp.ir.values.queries import loads
from nltsp.schedule.batch import Ints

_BANKS, _WORD_BYTES = 32, 4


class Conflicts:
    """Counts the bank conflicts of a sketch's candidates.

    The rules' layouts repeat, so the first 32 lanes at the first iteration stand for all.
    """

    def __init__(self, nest: Nest, on_amd: bool) -> None:
        found = list(stores(nest.body))
        read = [(path, x) for path, store in found for x in loads(store.value)]
        self._reads = [_SharedAccess(path, x, on_amd) for path, x in read if _is_shared(x)]
        self._writes = [
            _SharedAccess(path, s.write, False) for path, s in found if _is_shared(s.write)
        ]

    def of(self, holes: dict[Factor, Number], count: int) -> tuple[Ints, Ints]:
        """For each candidate, the most conflicts of any read, and the most of any write."""
        reads, writes = (
            np.max([np.zeros(count, np.int64), *(a.conflicts(holes, count) for a in each)], axis=0)
            for each in (self._reads, self._writes)
        )
        return reads, writes


def _is_shared(load: Load) -> bool:
    return load.buffer.scope == "shared"


class _SharedAccess:
    """One read or write of shared memory. With `crosses`, lanes are grouped as on AMD."""

    def __init__(self, path: tuple[For, ...], load: Load, crosses: bool) -> None:
        self._crosses = crosses
        self._threads = [loop for loop in path if loop.binding == THREADS]
        first = {loop.var: Index() for loop in path if loop.binding != THREADS}
        self._address = load.address.substitute(first) * load.dtype.item_bytes
        lanes = product(loop.extent for loop in path if loop.kind is LoopKind.VECTOR)
        self._bytes = lanes * load.dtype.item_bytes
        names = self._address.names.union(
            self._bytes.names, *(t.extent.names for t in self._threads)
        )
        self._holes = sorted(names - {loop.var for loop in path})
        self._known: dict[int, int] = {}

    def conflicts(self, holes: dict[Factor, Number], count: int) -> Ints:
        """Each candidate's conflicts. They are cached by the few holes that matter."""
        keys = np.zeros(count, np.int64)
        for name in self._holes:
            keys = keys * 1009 + holes[name]
        distinct, first, which = np.unique(keys, return_index=True, return_inverse=True)
        if new := [at for at, key in enumerate(distinct.tolist()) if key not in self._known]:
            counts = self._count({name: holes[name][first[new], None] for name in self._holes})
            counts = np.broadcast_to(counts, len(new))  # Not every hole moves the first lanes.
            self._known.update(zip(distinct[new].tolist(), counts.tolist(), strict=True))
        return np.array([self._known[key] for key in distinct.tolist()], np.int64)[which]

    def _count(self, values: dict[Factor, Number]) -> Ints:
        rest = lane = np.arange(_BANKS)[None]
        for loop in reversed(self._threads):
            rest, values[loop.var] = np.divmod(rest, np.maximum(loop.extent.evaluate(values), 1))
        unit = np.maximum(self._bytes.evaluate(values), _WORD_BYTES)
        together = _BANKS * _WORD_BYTES // unit
        wanted = self._address.evaluate(values) // unit
        crossed = (lane // 4 % 4) ^ (lane // 16)
        group = np.where((unit == VECTOR_BYTES) & self._crosses, crossed, lane // together)
        queue = group * together + wanted % together
        queue, wanted = np.divmod(np.sort((queue << 32) + wanted, axis=1), 1 << 32)
        is_new = (np.diff(wanted, prepend=-1) != 0) | (np.diff(queue, prepend=-1) != 0)
        turns = (is_new[..., None] & (queue[..., None] == lane)).sum(axis=1)
        return np.asarray(turns.max(axis=1) - 1)
