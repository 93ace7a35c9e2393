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
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from nltsp.target import Target
from tuner.graph.branches import combined, recomputed
from tuner.graph.cleaning import constants_folded, narrowed, shared, simplified
from tuner.graph.fusion import DEPTH, inline
from tuner.graph.graph import Graph, Opaque, written
from tuner.graph.layers import for_speed
from tuner.graph.layout import laid_out
from tuner.memory.arrangement import Arrangement, Arranger, banded, ordered

logger = logging.getLogger(__name__)

# An arrangement may take so much longer than the one for speed, by the estimate.
SLOWDOWN = 1.06
# One that is smaller by less than this is not worth its time, or its other tasks.
_TIE = 1.02
_PATIENCE = 2
_START: tuple[str, ...] = ("simplify", "fold", "layout", "inline", "fold")
_DEPTHS = {f"fuse {depth}": depth for depth in (1, 2, 4, 16)}

Pass = Callable[[Graph], Graph]


def graph_passes() -> dict[str, Pass]:
    """Each also drops the stages that nothing reads any more."""
    return {
        "simplify": simplified,
        "fold": partial(constants_folded, known={}),
        "share": shared,
        "narrow": narrowed,
        "split": partial(narrowed, apart=True),
        "views": partial(laid_out, reorders=False),
        "layout": laid_out,
        "inline": inline,
        "combine": combined,
        "recompute": recomputed,
    }


@dataclass(eq=False)
class _Seen:
    """A graph, and where each pass that has been tried on it leads."""

    graph: Graph
    after: dict[str, _Seen] = field(default_factory=dict)


class PassSearch:
    """`front` has the arrangements that no other beats in both memory and time, smallest first.

    `default` is how the graph would run if only speed mattered.
    """

    def __init__(self, graph: Graph, target: Target, passes: Mapping[str, Pass]) -> None:
        self._arranger, self._passes = Arranger(target), passes
        self.names = [*passes, *_DEPTHS]
        self.default = self._arranger.plain(for_speed(graph), DEPTH)
        self.front = [ordered(replace(self.default, passes=(*_START[:4], f"fuse {DEPTH}")))]
        self._graphs: dict[object, _Seen] = {}
        self._scores: dict[tuple[_Seen, int], tuple[float, float]] = {}
        self._root = self._note(graph)

    @property
    def arranged(self) -> int:
        """How many graphs have been."""
        return len(self._scores)

    @property
    def smallest(self) -> Arrangement:
        return self.fastest(_TIE * self.front[0].peak_bytes)

    def fastest(self, limit_bytes: float) -> Arrangement:
        """Of those within the limit, or else the smallest."""
        fitting = [each for each in self.front if each.peak_bytes <= limit_bytes]
        return fitting[-1] if fitting else self.smallest

    def run(self, deadline: float, enough_bytes: float = 0) -> None:
        """It ends early if the fastest arrangement needs no more than `enough_bytes`."""
        waiting, idle = [(self.score(_START) or (0.0, 0.0), 0, _START)], 0
        while waiting and idle < _PATIENCE:
            before, (*_, sequence) = self.front[0].peak_bytes, heapq.heappop(waiting)
            for each in self._neighbours(sequence):
                if time.monotonic() > deadline or self.front[-1].peak_bytes <= enough_bytes:
                    return
                if score := self.score(each):
                    heapq.heappush(waiting, (score, len(each), each))
            idle = 0 if _TIE * self.front[0].peak_bytes < before else idle + 1

    def score(self, sequence: Sequence[str]) -> tuple[float, float] | None:
        """The least peak that the sequence allows, and its time. None if its graph is not new."""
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
        score = (found[-1].peak_bytes, found[-1].time_us) if found else (math.inf, math.inf)
        self._scores[seen, depth] = score
        return score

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


def _front(arrangements: list[Arrangement]) -> list[Arrangement]:
    """Of equals, the one with the fewest passes stays."""
    found: list[Arrangement] = []
    for each in sorted(arrangements, key=lambda a: (a.peak_bytes, round(a.time_us), len(a.passes))):
        if not found or round(each.time_us) < round(found[-1].time_us):
            found.append(each)
    return found
