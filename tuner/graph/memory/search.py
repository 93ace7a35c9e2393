"""Search the sequences of graph passes for the least memory, after OPass (Yu et al., 2026).

It starts from the sequence that suits speed. From the best sequence not yet expanded, it puts in
or takes out one pass at each place. A pass that changes nothing there is not followed up, and a
graph that has been seen is not arranged again.
"""

from __future__ import annotations

import heapq
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nltsp.ir.target import Target
from tuner.graph.graph import Graph, Opaque, written
from tuner.graph.memory.arrangement import Arrangement, Arranger, banded, ordered
from tuner.graph.passes.fusion import DEPTH
from tuner.graph.passes.sequence import FOR_SPEED, Pass, after_passes

logger = logging.getLogger(__name__)

# By the estimate, an arrangement may be slower than the one for speed by this factor.
SLOWDOWN = 1.12
# Each 1% of extra time must save this many percent of the memory.
_RATE = 4
# The search ends after `_PATIENCE` rounds in a row that each gain less than `_GAIN`.
_GAIN, _PATIENCE = 1.02, 2
# The estimate is rough, so a pass must gain this much in it to count as faster.
_TOLL = 1.003
_START: tuple[str, ...] = (*FOR_SPEED, "fold")
_DEPTHS = {f"fuse {depth}": depth for depth in (1, 2, 4, 16)}


@dataclass(eq=False)
class _Seen:
    """A graph, and where each pass that has been tried on it leads."""

    graph: Graph
    after: dict[str, _Seen] = field(default_factory=dict)


class PassSearch:
    """A best-first search over sequences of graph passes.

    `front` has the arrangements that no other beats in both memory and time, smallest first.
    `default` is how the graph would run if only speed mattered.
    """

    def __init__(self, graph: Graph, target: Target, passes: Mapping[str, Pass]) -> None:
        self._arranger, self._passes = Arranger(target), passes
        self.names = [*passes, *_DEPTHS]
        self.default = self._arranger.plain(after_passes(graph), DEPTH)
        self._first = ordered(replace(self.default, passes=(*FOR_SPEED, f"fuse {DEPTH}")))
        self.front = [self._first]
        self._graphs: dict[object, _Seen] = {}
        self._scores: dict[tuple[_Seen, int], float] = {}
        self._root = self._note(graph)

    @property
    def arranged(self) -> int:
        """How many graphs have been arranged."""
        return len(self._scores)

    @property
    def smallest(self) -> Arrangement:
        return self.front[0]

    def fastest(self, limit_bytes: float) -> Arrangement:
        """The fastest arrangement within the limit, or the smallest if none is within it."""
        return [self.smallest, *(a for a in self.front if a.peak_bytes <= limit_bytes)][-1]

    def thinned(self, limit_bytes: float) -> Arrangement:
        """The smallest arrangement, with bands added at any cost in time to reach the limit.

        If that falls short, the first is tried too, because a pass may have left less to cut.
        """
        found = self.smallest
        thinner = (each for one in (found, self._first) for each in banded(one, math.inf))
        while found.peak_bytes > limit_bytes and (each := next(thinner, None)):
            found = min(found, each, key=lambda one: one.peak_bytes)
        return found

    def run(self, deadline: float, enough_bytes: float = 0) -> None:
        """Search until the deadline, or until the fastest arrangement fits in `enough_bytes`."""
        waiting, idle = [(self.score(_START) or 0.0, 0, _START)], 0
        while waiting and idle < _PATIENCE:
            before, (*_, sequence) = self.smallest.peak_bytes, heapq.heappop(waiting)
            for each in self._neighbours(sequence):
                if time.monotonic() > deadline or self.front[-1].peak_bytes <= enough_bytes:
                    return
                if (score := self.score(each)) is not None:
                    heapq.heappush(waiting, (score, len(each), each))
            idle = 0 if _GAIN * self.smallest.peak_bytes < before else idle + 1

    def score(self, sequence: Sequence[str]) -> float | None:
        """The score of a sequence's best arrangement, lower being better.

        None if its graph is not new.
        """
        seen, depth, acted = self._root, DEPTH, list[str]()
        for name in sequence:
            depth = _DEPTHS.get(name, depth)
            if seen is not (seen := self._after(seen, name)):
                acted.append(name)
        if (seen, depth) in self._scores:
            return None
        most_us, found = SLOWDOWN * self.default.time_us, list[Arrangement]()
        try:
            plain = replace(
                self._arranger.plain(seen.graph, depth), passes=(*acted, f"fuse {depth}")
            )
            if plain.time_us <= most_us:
                found.append(ordered(plain))
                found += banded(found[0], most_us)
        except Exception:  # One graph's fault must not end the search.
            logger.debug("cannot arrange the graph after %s", acted, exc_info=True)
        self.front = _front([*self.front, *found])
        self._scores[seen, depth] = min(map(_score, found), default=math.inf)
        return self._scores[seen, depth]

    def _neighbours(self, sequence: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        seen = self._root
        for at in range(len(sequence) + 1):
            for name in self._passes:
                if self._after(seen, name) is not seen:
                    yield *sequence[:at], name, *sequence[at:]
            if at < len(sequence):
                yield sequence[:at] + sequence[at + 1 :]
                seen = self._after(seen, sequence[at])
        yield from ((*sequence, name) for name in _DEPTHS)

    def _after(self, seen: _Seen, name: str) -> _Seen:
        if name in self._passes and name not in seen.after:
            try:
                seen.after[name] = self._note(self._passes[name](seen.graph))
            except Exception:  # It counts as a pass that changes nothing.
                logger.debug("the pass %s failed", name, exc_info=True)
                seen.after[name] = seen
        return seen.after.get(name, seen)

    def _note(self, graph: Graph) -> _Seen:
        names = [*graph.constants, *(b.name for node in graph.nodes for b in written(node))]
        if len(set(names)) < len(names):
            raise ValueError("a pass that ran twice has used a name twice")
        key = frozenset((n.inputs, n.outputs) if isinstance(n, Opaque) else n for n in graph.nodes)
        return self._graphs.setdefault((key, *map(id, graph.constants.values())), _Seen(graph))


def _time_us(arrangement: Arrangement) -> float:
    return arrangement.time_us * _TOLL ** len(arrangement.passes)


def _score(arrangement: Arrangement) -> float:
    return arrangement.peak_bytes * _time_us(arrangement) ** _RATE


def _front(arrangements: list[Arrangement]) -> list[Arrangement]:
    found = [min(arrangements, key=_score)]
    for each in sorted(arrangements, key=lambda each: (each.peak_bytes, _time_us(each))):
        if _time_us(each) < _time_us(found[-1]) and each.peak_bytes >= found[-1].peak_bytes:
            found.append(each)
    return found
