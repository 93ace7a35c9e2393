"""Give each buffer a place in one block of memory. Those that never live together may share."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_CACHE_LINE = 64


class Lifetime(NamedTuple):
    """From one step to another, both included."""

    first: int
    last: int
    size_bytes: int


def whole_lines(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _CACHE_LINE


def offsets(lifetimes: Mapping[_Key, Lifetime]) -> tuple[dict[_Key, int], int]:
    """And the size of the block. The largest go first, each into the lowest gap that holds it."""
    found: dict[_Key, int] = {}
    placed: list[tuple[int, int, Lifetime]] = []
    for key, own in sorted(lifetimes.items(), key=lambda pair: -pair[1].size_bytes):
        size, offset = whole_lines(own.size_bytes), 0
        for start, end, _ in sorted(
            each for each in placed if each[2].first <= own.last and own.first <= each[2].last
        ):
            if start - offset >= size:
                break
            offset = max(offset, end)
        found[key] = offset
        placed.append((offset, offset + size, own))
    return found, max((end for _, end, _ in placed), default=0)
