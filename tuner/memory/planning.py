"""From a goal for memory to parts that are arranged for it, and the room for their kernels."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nltsp.errors import TuningError, byte_size
from nltsp.target import Target
from tuner.budget import Budget
from tuner.memory.arrangement import Arrangement
from tuner.memory.goal import Goal
from tuner.memory.rooms import Rooms
from tuner.memory.search import PassSearch, graph_passes
from tuner.memory.unrolling import layers_of
from tuner.network.part import Arranged, Part

_SEARCH_SHARE, _MAX_SEARCH_S = 0.15, 60.0
# The peak with fast kernels, over that with the leanest. Those have no room for Winograd's tiles.
_HEADROOM = 1.25
# With this much of the limit left over, another arrangement would not make the kernels faster.
_AMPLE = 2


@dataclass(frozen=True)
class Planned:
    parts: Sequence[Part]
    rooms: Rooms
    limit_bytes: int


def search_seconds(budget_s: float) -> float:
    return min(_SEARCH_SHARE * budget_s, _MAX_SEARCH_S)


def plan(parts: Sequence[Part], goal: Goal, target: Target, budget: Budget) -> Planned:
    limit = goal.limit_bytes or math.inf
    end, searches = time.monotonic() + search_seconds(budget.seconds), []
    for at, part in enumerate(parts):
        assert part.graph
        start = time.monotonic()
        search = PassSearch(part.graph, target, graph_passes())
        search.run(
            start + (end - start) / (len(parts) - at), 0 if goal.smallest else limit / _AMPLE
        )
        searches.append((search, time.monotonic() - start))
    for wanted in (0,) if goal.smallest else (limit / _HEADROOM, 0):
        arranged = [
            _arranged(part, search.fastest(wanted), search, seconds)
            for part, (search, seconds) in zip(parts, searches, strict=True)
        ]
        if (rooms := Rooms(arranged, target)).least_bytes <= limit:
            ceiling = _HEADROOM * rooms.least_bytes if goal.smallest else math.inf
            return Planned(arranged, rooms, int(min(limit, ceiling)))
    raise TuningError(
        f"nothing fits in {byte_size(limit)}: the least that this network was found to need is "
        f"{byte_size(rooms.least_bytes)} ({rooms.least_bytes} bytes). "
        f"Pass --max-memory {-(-rooms.least_bytes // 1024)}KiB or more."
    )


def _arranged(part: Part, chosen: Arrangement, search: PassSearch, seconds: float) -> Part:
    before = search.default
    steps = [
        (u.time_us, live)
        for u, (_, live) in zip(before.units, before.flow.live_bytes(), strict=True)
    ]
    story = Arranged(part.specs, chosen.passes, steps, search.arranged, seconds)
    return replace(part, layers=layers_of(chosen), graph=None, arranged=story)
