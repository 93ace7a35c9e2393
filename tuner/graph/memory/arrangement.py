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
    """`flow` has a call for each of the `units`. With no kernel known, the figures are rough."""

    graph: Graph
    units: Sequence[Unit]
    flow: MemoryFlow
    peak_bytes: int
    time_us: float
    passes: tuple[str, ...] = ()
    chains: tuple[Chain, ...] = ()

    def pieces(self) -> Iterator[tuple[Unit | Chain, str | None]]:
        """What runs, each with the buffer whose place its result takes, if there is one."""
        starting, dying, end = {c.start: c for c in self.chains}, self.flow.dying(), 0
        for at, (unit, call) in enumerate(zip(self.units, self.flow.calls, strict=True)):
            if at in starting:
                end = starting[at].end
                yield starting[at], None
            elif at >= end:
                yield unit, min(call.spare & dying[at], default=None)


class Arranger:
    """It remembers each group that it has met, for most graphs of a search differ in few."""

    def __init__(self, target: Target) -> None:
        self._target, self._units = target, dict[object, Unit]()

    def plain(self, graph: Graph, depth: int) -> Arrangement:
        """In the graph's own order, and with nothing in place."""
        units = []
        for group in groups_of(graph, depth):
            nodes = nodes_of(group)
            constants = frozenset(n for node in nodes for n in node.reads if n in graph.constants)
            if (unit := self._units.get(key := (group, constants))) is None:
                unit = self._units[key] = Unit(group, constants, self._target)
            units.append(unit)
        sizes = {name: size for unit in units for name, size in unit.sizes.items()}
        # A check's four bytes would keep every later part of the graph from splitting.
        sizes |= dict.fromkeys(graph.checks, 0)
        calls = [LayerUse(u.call.reads, u.call.writes, u.call.scratch_bytes) for u in units]
        flow = MemoryFlow(calls, sizes, graph.results)
        return Arrangement(graph, units, flow, flow.peak_bytes, sum(u.time_us for u in units))


def ordered(plain: Arrangement) -> Arrangement:
    """With results in the place of inputs where that can be, and in the order that suits it."""
    flow = replace(plain.flow, calls=[unit.call for unit in plain.units])
    order, exact = best_order(flow)
    flow, units = flow.reordered(order), [plain.units[at] for at in order]
    in_place = any(call.spare & dying for call, dying in zip(flow.calls, flow.dying(), strict=True))
    passes = ["in-place"] * in_place + ["order" if exact else "order by beam"] * (
        order != sorted(order)
    )
    return Arrangement(
        plain.graph, units, flow, flow.peak_bytes, plain.time_us, (*plain.passes, *passes)
    )


def banded(given: Arrangement, most_us: float) -> Iterator[Arrangement]:
    """Ever smaller ones, for as long as they take no more than `most_us`."""
    whole_us, peak_bytes = sum(unit.time_us for unit in given.units), given.peak_bytes
    chains = Chains(given.units, given.flow, most_us - whole_us)
    passes = (*given.passes, *["bands"] * (not given.chains))
    while peak_bytes and (found := chains.cheapest(int(_STEP * peak_bytes))):
        peak_bytes, extra_us, chosen = found
        time_us = whole_us + extra_us
        yield replace(given, peak_bytes=peak_bytes, time_us=time_us, passes=passes, chains=chosen)
