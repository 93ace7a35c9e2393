"""The ways to run one graph: its layers in their best order, with more and more chains in bands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nltsp.ir.target import Target
from tuner.graph.graph import Graph
from tuner.graph.memory.chains import Chain, Chains
from tuner.graph.memory.flow import LayerUse, MemoryFlow
from tuner.graph.memory.ordering import best_order
from tuner.graph.memory.units import Unit, nodes_of
from tuner.graph.passes.fusion import groups_of

# Each further arrangement is smaller than the last by at least this factor.
_STEP = 0.97


@dataclass(frozen=True)
class Arrangement:
    """One way to run a graph: an order of its layers, and the chains that run in bands.

    `flow` has a call for each of the `units`. The figures are estimates, because no kernel is known
    yet.
    """

    graph: Graph
    units: Sequence[Unit]
    flow: MemoryFlow
    peak_bytes: int
    time_us: float
    passes: tuple[str, ...] = ()
    chains: tuple[Chain, ...] = ()

    def pieces(self) -> Iterator[tuple[Unit | Chain, str | None]]:
        """The units and chains in order, each with any buffer that its result overwrites."""
        starting, dying, end = {c.start: c for c in self.chains}, self.flow.dying(), 0
        for at, (unit, call) in enumerate(zip(self.units, self.flow.calls, strict=True)):
            if at in starting:
                end = starting[at].end
                yield starting[at], None
            elif at >= end:
                yield unit, min(call.spare & dying[at], default=None)


class Arranger:
    """Arranges graphs. It caches each group's unit, because a search's graphs share most groups."""

    def __init__(self, target: Target) -> None:
        self._target, self._units = target, dict[object, Unit]()

    def plain(self, graph: Graph, depth: int) -> Arrangement:
        """The arrangement in the graph's own order, with nothing computed in place."""
        units = []
        for group in groups_of(graph, depth):
            nodes = nodes_of(group)
            constants = frozenset(n for node in nodes for n in node.reads if n in graph.constants)
            if (unit := self._units.get(key := (group, constants))) is None:
                unit = self._units[key] = Unit(group, constants, self._target, graph.ranges)
            units.append(unit)
        sizes = {name: size for unit in units for name, size in unit.sizes.items()}
        # A check's four bytes would keep every later part of the graph from splitting.
        sizes |= dict.fromkeys(graph.checks, 0)
        calls = [LayerUse(u.call.reads, u.call.writes, u.call.scratch_bytes) for u in units]
        flow = MemoryFlow(calls, sizes, graph.results)
        return Arrangement(graph, units, flow, flow.peak_bytes, sum(u.time_us for u in units))


def ordered(plain: Arrangement) -> Arrangement:
    """The arrangement in its best order, with results overwriting inputs where they can."""
    flow = replace(plain.flow, calls=[unit.call for unit in plain.units])
    order, exact = best_order(flow)
    flow, units = flow.reordered(order), [plain.units[at] for at in order]
    in_place = any(call.spare & dying for call, dying in zip(flow.calls, flow.dying(), strict=True))
    passes = ["in-place"] if in_place else []
    if order != sorted(order):
        passes.append("order" if exact else "order by beam")
    return Arrangement(
        plain.graph, units, flow, flow.peak_bytes, plain.time_us, (*plain.passes, *passes)
    )


def banded(given: Arrangement, most_us: float) -> Iterator[Arrangement]:
    """Ever smaller arrangements with bands, for as long as they take at most `most_us`."""
    whole_us, peak_bytes = sum(unit.time_us for unit in given.units), given.peak_bytes
    passes = given.passes if given.chains else (*given.passes, "bands")
    for order in dict.fromkeys([(*range(len(given.units)),), _unbroken(given.units)]):
        units, flow = [given.units[at] for at in order], given.flow.reordered(order)
        chains = Chains(units, flow, most_us - whole_us)
        while peak_bytes and (found := chains.cheapest(int(_STEP * peak_bytes))):
            peak_bytes, extra_us, chosen = found
            time_us = whole_us + extra_us
            yield Arrangement(given.graph, units, flow, peak_bytes, time_us, passes, chosen)


def _unbroken(units: Sequence[Unit]) -> tuple[int, ...]:
    """An order in which a unit that has no bands goes ahead of the chain that it would break.

    Attention's values are such a unit, when only the heads have a fixed count.
    """
    order = list[int]()
    for at, unit in enumerate(units):
        place = len(order)
        while place and not unit.cuts and (before := units[order[place - 1]]).cuts:
            if not unit.call.reads.isdisjoint(before.call.writes):
                break
            place -= 1
        order.insert(place, at)
    return tuple(order)
