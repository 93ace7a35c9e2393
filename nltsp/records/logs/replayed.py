"""Read each of MetaSchedule's records once, and keep its tree in the cache."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from nltsp.cache.entries import users_cache
from nltsp.lines import Line
from nltsp.records.record import Record

if TYPE_CHECKING:
    from nltsp.records.logs.metaschedule import Database


class CachedDatabase:
    """As a `Database`, which is opened only for lines that have not been read before."""

    def __init__(self, workloads: Sequence[Line]) -> None:
        self._workloads, self._digests = workloads, [*map(_digest, workloads)]

    def records(self, lines: Sequence[Line]) -> Iterator[Record | Exception | None]:
        """An error is not kept, because it may have come from the machine."""
        cache, key = users_cache(), ("replayed", self._digests, [*map(_digest, lines)])
        known: dict[int, Record | None] = cache.get(key) or {}
        found = dict[int, Record | Exception | None](known)
        if new := [at for at in range(len(lines)) if at not in known]:
            found |= zip(new, self._database.records([lines[at] for at in new]), strict=True)
            right = {at: each for at, each in found.items() if not isinstance(each, Exception)}
            if len(right) > len(known):
                cache.put(key, right)
        return (found[at] for at in range(len(lines)))

    @functools.cached_property
    def _database(self) -> "Database":
        from nltsp.records.logs.metaschedule import Database  # It imports TVM.

        return Database(self._workloads)


def _digest(line: Line) -> bytes:
    return hashlib.sha256(line.content).digest()
