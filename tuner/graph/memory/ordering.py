"""Order a graph's calls for the lowest peak.

What is live depends only on the set of calls that have run, so dynamic programming over those sets
is exact. Where every order passes through one set, the graph splits, and the next part starts
afresh. A part with too many sets keeps only the best at each step, which is a beam search.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuner.graph.memory.flow import MemoryFlow

WIDTH = 400


class _State(NamedTuple):
    """The best way found to run one set of calls.

    `area` is the live bytes summed over the steps, and breaks ties. `path` is a linked list of the
    calls, the last first.
    """

    peak: int
    area: int
    live: int
    ready: int
    path: tuple[int, Any] | None


def best_order(flow: MemoryFlow, width: int = WIDTH) -> tuple[list[int], bool]:
    """The order with the lowest peak found, and whether that is proved optimal.

    It is never worse than the given order.
    """
    graph, exact = _Dependencies(flow), True
    first = sum(1 << at for at, needs in enumerate(graph.needs) if not needs)
    states = {0: _State(0, 0, 0, first, None)}
    for _ in flow.calls:
        after: dict[int, _State] = {}
        for done, state in states.items():
            for key, each in graph.moves(
                done, state._replace(peak=0) if len(states) == 1 else state
            ):
                if key not in after or each[:2] < after[key][:2]:
                    after[key] = each
        if len(after) > width:
            after, exact = dict(heapq.nsmallest(width, after.items(), key=_promise)), False
        states = after
    order, path = [], next(iter(states.values())).path
    while path:
        order.append(path[0])
        path = path[1]
    order.reverse()
    worse = not exact and flow.reordered(order).peak_bytes > flow.peak_bytes
    return sorted(order) if worse else order, exact


def _promise(pair: tuple[int, _State]) -> tuple[int, int]:
    return pair[1].peak, pair[1].live


class _Dependencies:
    """Which calls need which. A set of calls is an integer, with a bit for each."""

    def __init__(self, flow: MemoryFlow) -> None:
        makers = {name: at for at, call in enumerate(flow.calls) for name in call.writes}
        users = defaultdict[str, int](int)
        self.needs, self._next = [0] * len(flow.calls), [set[int]() for _ in flow.calls]
        for at, call in enumerate(flow.calls):
            for name in call.reads & makers.keys():
                self.needs[at] |= 1 << makers[name]
                self._next[makers[name]].add(at)
            for name in (*call.reads, *call.writes):
                users[name] |= 1 << at
        self._scratch = [call.scratch_bytes for call in flow.calls]
        self._made = [sum(flow.sizes[name] for name in call.writes) for call in flow.calls]
        self._freed = [
            [
                (users[name], flow.sizes[name], name in call.spare)
                for name in {*call.reads, *call.writes} & makers.keys() - flow.kept
            ]
            for call in flow.calls
        ]

    def moves(self, done: int, state: _State) -> Iterator[tuple[int, _State]]:
        """The states that one more call leads to.

        A call that raises neither the peak nor the live bytes is the only move, because delaying it
        never helps.
        """
        choices, rest = [], state.ready
        while rest:
            at = (rest & -rest).bit_length() - 1
            rest, after = rest & rest - 1, done | 1 << at
            during = live = state.live + self._made[at]
            for users, size, spare in self._freed[at]:
                if users & after == users:
                    live -= size
                    during = state.live if spare else during
            choices.append((at, after, during + self._scratch[at], live))
            if choices[-1][2] <= state.peak and live <= state.live:
                del choices[:-1]
                break
        for at, after, during, live in choices:
            freed = sum(1 << n for n in self._next[at] if self.needs[n] & after == self.needs[n])
            ready, peak = state.ready ^ 1 << at | freed, max(state.peak, during)
            yield after, _State(peak, state.area + during, live, ready, (at, state.path))
