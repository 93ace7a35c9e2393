"""Give each buffer a place in one block of memory. Those that never live together may share."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_CACHE_LINE = 64
# How many pairs of neighbours may be looked at in all, and in how many attempts.
_EFFORT, _MAX_ATTEMPTS = 1_000_000, 100


class Lifetime(NamedTuple):
    """A buffer's size, and the first and last steps at which it is live."""

    first: int
    last: int
    size_bytes: int


def whole_lines(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _CACHE_LINE


def live_bytes(lifetimes: Iterable[Lifetime], steps: int) -> list[int]:
    """The bytes that are live at each step. Their maximum is a lower bound on the arena's size."""
    changes = [0] * (steps + 1)
    for life in lifetimes:
        changes[life.first] += whole_lines(life.size_bytes)
        changes[min(life.last + 1, steps)] -= whole_lines(life.size_bytes)
    return [*accumulate(changes[:steps])]


def gaps(taken: Iterable[tuple[int, int]], size_bytes: int) -> Iterator[tuple[int, int]]:
    """The start and the size of each gap between the `taken` spans, the lowest first."""
    offset = 0
    for start, end in (*sorted(taken), (size_bytes, size_bytes)):
        if (start := min(start, size_bytes)) >= offset:
            yield offset, start - offset
        offset = max(offset, whole_lines(end))


def offsets(
    lifetimes: Mapping[_Key, Lifetime], fixed: Mapping[_Key, int]
) -> tuple[dict[_Key, int], int]:
    """The offset of each buffer in the arena, and the arena's size.

    Buffers in `fixed` keep their offsets, and no buffer may span a fixed one of size 0. The largest
    are placed first, each in the lowest gap that holds it. Each further attempt places earlier
    those that ended too high.
    """
    neighbours = neighbours_of(lifetimes)
    sizes = {key: life.size_bytes for key, life in lifetimes.items()}
    steps = 1 + max((life.last for life in lifetimes.values()), default=0)
    least = max(
        *live_bytes(lifetimes.values(), steps), 0, *(at + sizes[k] for k, at in fixed.items())
    )
    urgency = {key: float(size) for key, size in sizes.items() if key not in fixed}
    pairs, best = 1 + sum(len(neighbours[key]) for key in urgency), None
    room = whole_lines(least) + sum(map(whole_lines, sizes.values()))
    for attempt in range(min(max(_EFFORT // pairs, 1), _MAX_ATTEMPTS)):
        spans = {key: (start, start + sizes[key]) for key, start in fixed.items()}
        for key in sorted(urgency, key=lambda key: -urgency[key]):
            free = gaps((spans[other] for other in neighbours[key] if other in spans), room)
            start = next(start for start, size in free if size >= sizes[key])
            spans[key] = start, start + sizes[key]
        top = whole_lines(max((end for _, end in spans.values()), default=0))
        if best is None or top < best[1]:
            best = {key: start for key, (start, _) in spans.items()}, top
        if top <= whole_lines(least):
            break
        for key in (key for key in urgency if spans[key][1] > least):
            urgency[key] *= 1.3 + 0.2 * (attempt % 3)
    assert best
    return best


def neighbours_of(lifetimes: Mapping[_Key, Lifetime]) -> dict[_Key, list[_Key]]:
    """For each buffer, the others whose lifetimes overlap its own."""
    found: dict[_Key, list[_Key]] = {}
    alive: list[_Key] = []
    for key, life in sorted(lifetimes.items(), key=lambda pair: pair[1].first):
        alive = [other for other in alive if lifetimes[other].last >= life.first]
        found[key] = alive.copy()
        for other in alive:
            found[other].append(key)
        alive.append(key)
    return found
