"""From a goal for memory to parts that are arranged for it, and the room for their kernels."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nltsp.errors import TuningError, byte_size
from nltsp.ir.target import Target
from tuner.graph.memory.arrangement import Arrangement
from tuner.graph.memory.goal import Goal
from tuner.graph.memory.search import PassSearch
from tuner.graph.memory.unrolling import unrolled
from tuner.graph.passes.sequence import graph_passes
from tuner.report.results import Arranged
from tuner.search.budget import Budget
from tuner.session.memory.rooms import MemoryLimits
from tuner.session.network.part import Subgraph

_SEARCH_SHARE, _MAX_SEARCH_S = 0.15, 60.0
# The peak with fast kernels, over that with the leanest. Those have no room for Winograd's tiles.
_HEADROOM = 1.25
# With this much of the limit left over, another arrangement would not make the kernels faster.
_AMPLE = 2


@dataclass(frozen=True)
class Planned:
    parts: Sequence[Subgraph]
    rooms: MemoryLimits
    limit_bytes: int


def search_seconds(budget_s: float) -> float:
    return min(_SEARCH_SHARE * budget_s, _MAX_SEARCH_S)


def plan(parts: Sequence[Subgraph], goal: Goal, target: Target, budget: Budget) -> Planned:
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
    if goal.smallest:
        choices = [(PassSearch.fastest, 0.0)]
        choices += [(PassSearch.thinned, wanted) for wanted in (limit / _HEADROOM, 0)]
    else:
        choices = [(PassSearch.fastest, wanted) for wanted in (limit / _HEADROOM, 0)]
    least = math.inf
    for choose, wanted in choices:
        arranged = [
            _arranged(part, choose(search, wanted), search, seconds)
            for part, (search, seconds) in zip(parts, searches, strict=True)
        ]
        if (least := min(least, (rooms := MemoryLimits(arranged, target)).least_bytes)) <= limit:
            ceiling = _HEADROOM * least if goal.smallest else math.inf
            return Planned(arranged, rooms, int(min(limit, ceiling)))
    slower = "" if goal.smallest else ", or add --objective memory to give up speed for less"
    raise TuningError(
        f"nothing fits in {byte_size(limit)}: the least that this network was found to need is "
        f"{byte_size(least)} ({least} bytes). "
        f"Pass --max-memory {math.ceil(least / 1024)}KiB or more{slower}."
    )


def _arranged(part: Subgraph, chosen: Arrangement, search: PassSearch, seconds: float) -> Subgraph:
    before = search.default
    steps = [
        (u.time_us, live)
        for u, (_, live) in zip(before.units, before.flow.live_bytes(), strict=True)
    ]
    story = Arranged(part.specs, chosen.passes, steps, search.arranged, seconds)
    return replace(part, layers=unrolled(chosen), graph=None, arranged=story)
