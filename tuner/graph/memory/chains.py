"""Chains of layers that run band by band, so that what lies between them is never whole.

A chain is a run of consecutive calls, of which only the last has a result that others read. Its
bands are independent: each recomputes the few rows that it shares with its neighbours.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nltsp.ir.values.nodes import Buffer
from tuner.graph.memory.flow import MemoryFlow
from tuner.graph.memory.units import CALL_US, Unit
from tuner.graph.passes.bands import Span

_MAX_LAYERS = 10
_COUNTS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64)
# From `_TAPS` taps on, Winograd computes rows in tiles, and a partial tile costs a full one.
_TILE_ROWS, _TAPS = 4, 3


@dataclass(frozen=True)
class BandWindow:
    """The part of a buffer that each band holds: `length` grains of each slab, from `starts`.

    What lies outside the slab must be set to `fill`, unless that is None.
    """

    span: Span
    starts: tuple[int, ...]
    length: int
    fill: float | None = None

    @property
    def slabs(self) -> int:
        return self.span.slabs

    @property
    def slab(self) -> int:
        return self.span.extent * self.span.row_size

    @property
    def buffer(self) -> Buffer:
        return self.span.buffer

    @property
    def size_bytes(self) -> int:
        return self.length * self.span.grain_bytes

    def lies_within(self, band: int) -> bool:
        """Whether this band's window can be used in place in the buffer, with no copy."""
        return self.slabs == 1 and 0 <= self.starts[band] <= self.slab - self.length

    @cached_property
    def copies(self) -> int:
        last = self.slab - self.length if self.slabs == 1 else -1
        return sum(not 0 <= start <= last for start in self.starts)


@dataclass(frozen=True)
class Link:
    """One layer of a chain. Each band computes `rows` rows, from the windows in `reads`."""

    unit: Unit
    spans: Mapping[str, Span]
    rows: int
    result: BandWindow
    reads: Mapping[str, BandWindow]

    @property
    def extra_us(self) -> float:
        own, bands = self.result.span, len(self.result.starts)
        slides = any((s.stride, s.high - s.low + 1) == (1, _TAPS) for s in self.spans.values())
        tile = _TILE_ROWS if slides and self.unit.weights_us else 1
        rows, whole = (-(-n // tile) for n in (self.rows, own.extent))
        again_us = (bands - 1) * (self.unit.weights_us + CALL_US)
        return self.unit.work_us * max(bands * rows / whole - 1, 0) + again_us


@dataclass(frozen=True)
class Chain:
    """The calls from `start` on, run in bands. `inputs` are the windows that they read."""

    start: int
    links: tuple[Link, ...]
    inputs: Mapping[str, BandWindow]
    scratch_bytes: int
    extra_us: float

    @property
    def bands(self) -> int:
        return len(self.links[-1].result.starts)

    @property
    def end(self) -> int:
        return self.start + len(self.links)


class Chains:
    """The chains of one order of calls that cost no more than `most_us` each."""

    def __init__(self, units: Sequence[Unit], flow: MemoryFlow, most_us: float) -> None:
        self._units, self._flow, self._most_us = units, flow, most_us
        self._live = flow.live_bytes()
        self._last = {name: at for at, call in enumerate(flow.calls) for name in call.reads}
        self._ending: dict[int, list[tuple[int, Chain]]] = {}

    def cheapest(self, limit_bytes: int) -> tuple[int, float, tuple[Chain, ...]] | None:
        """The peak, the extra time and the chains that keep to the limit, if any do."""
        best: list[tuple[float, int, tuple[Chain, ...]] | None] = [(0.0, 0, ())]
        over = -_MAX_LAYERS
        for at, (_, during) in enumerate(self._live):
            over = at if during > limit_bytes else over
            ways = [(b[0], max(b[1], during), b[2]) for b in best[-1:] if b and over != at]
            for peak, chain in self._ending_at(at) if at - over < _MAX_LAYERS else ():
                if peak <= limit_bytes and chain.start <= over and (b := best[chain.start]):
                    ways.append((b[0] + chain.extra_us, max(b[1], peak), (*b[2], chain)))
            way = min(ways, key=lambda way: way[:2], default=None)
            best.append(way if way and way[0] <= self._most_us else None)
            if not any(best[-_MAX_LAYERS:]):
                return None
        return best[-1] and (best[-1][1], best[-1][0], best[-1][2])

    def _ending_at(self, end: int) -> list[tuple[int, Chain]]:
        """The chains whose last call is `end`, each with its peak."""
        if end not in self._ending:
            self._ending[end] = found = list[tuple[int, Chain]]()
            unit = self._units[end]
            for spans in unit.cuts:
                own = spans[name := unit.call.writes[0]]
                for rows in _heights(own.extent):
                    firsts = (min(row, own.extent - rows) for row in range(0, own.extent, rows))
                    starts = tuple(row * own.row_size for row in firsts)
                    result = BandWindow(own, starts, rows * own.row_size)
                    for chain in self._grown(end, _link(unit, spans, result)):
                        held = self._live[chain.start][0] + self._flow.sizes[name]
                        found.append((held + chain.scratch_bytes, chain))
        return self._ending[end]

    def _grown(self, end: int, last: Link) -> Iterator[Chain]:
        """Ever longer chains that end in `last`, each with one more earlier call."""
        links, needs, whole = [last], defaultdict[str, list[BandWindow]](list), set[str]()
        extra_us = 0.0
        for at in range(end, max(end - _MAX_LAYERS, -1), -1):
            unit = self._units[at]
            if at < end:
                name = unit.call.writes[0]
                inner = name not in self._flow.kept | whole and self._last.get(name, at) <= end
                if not (inner and name in needs and (link := _feeding(unit, needs.pop(name)))):
                    return
                links.insert(0, link)
            for name, window in links[0].reads.items():
                needs[name].append(window)
            whole |= unit.call.reads - links[0].reads.keys()
            if (extra_us := extra_us + links[0].extra_us) > self._most_us:
                return
            inputs = {name: both for name, some in needs.items() if (both := _covering(some))}
            if at < end and len(inputs) == len(needs):
                copied = sum(w.copies * w.size_bytes for w in (*inputs.values(), last.result))
                total_us = extra_us + 2 * copied / unit.bytes_a_us
                yield Chain(at, tuple(links), inputs, _scratch(links, inputs), total_us)


def _heights(extent: int) -> list[int]:
    """The band heights to try: near-even divisions of `extent`, also rounded up to whole tiles."""
    even = {-(-extent // count) for count in _COUNTS}
    return sorted(rows for rows in even | {n + -n % _TILE_ROWS for n in even} if rows < extent)


def _link(unit: Unit, spans: Mapping[str, Span], result: BandWindow) -> Link:
    row_size = result.span.row_size
    rows, reads = result.length // row_size, {}
    for name in unit.call.reads & spans.keys():
        span = spans[name]
        firsts = (start // row_size * span.stride + span.low for start in result.starts)
        starts = tuple(row * span.row_size for row in firsts)
        # Winograd mixes a tile's rows, so even one that no kept result needs must be a number.
        fill = 0 if span.fill is None and span.high - span.low >= span.stride else span.fill
        reads[name] = BandWindow(span, starts, span.rows(rows) * span.row_size, fill)
    return Link(unit, spans, rows, result, dict(sorted(reads.items())))


def _feeding(unit: Unit, needs: list[BandWindow]) -> Link | None:
    for spans in unit.cuts:
        own = spans[unit.call.writes[0]]
        is_alike = (own.slabs, own.grain) == (needs[0].slabs, needs[0].span.grain)
        if is_alike and (w := _covering(needs, own.row_size)):
            return _link(unit, spans, BandWindow(own, w.starts, w.length, w.fill))
    return None


def _covering(needs: list[BandWindow], row_size: int = 1) -> BandWindow | None:
    """One window of whole rows that covers all the `needs`, or None if there is none.

    A reader can use a part of the window only if that part is contiguous.
    """
    first, fills = needs[0], {need.fill for need in needs} - {None}
    if len(needs) == row_size == 1:
        return first
    lows = [min(each) for each in zip(*(need.starts for need in needs), strict=True)]
    starts = tuple(low - low % row_size for low in lows)
    length = max(
        own + need.length - start
        for need in needs
        for own, start in zip(need.starts, starts, strict=True)
    )
    length += -length % row_size
    alike = all((need.starts, need.length) == (starts, length) for need in needs)
    slabs = {need.slabs for need in needs}
    if len(fills) > 1 or any(need.span.grain != first.span.grain for need in needs):
        return None
    if not (slabs == {1} or (alike and len(slabs) == 1)):
        return None
    return BandWindow(first.span, starts, length, next(iter(fills), None))


def _scratch(links: Sequence[Link], inputs: Mapping[str, BandWindow]) -> int:
    """The most that the windows of one band hold at once."""
    held = {name: window.size_bytes for name, window in inputs.items() if window.copies}
    held |= {link.result.buffer.name: link.result.size_bytes for link in links[:-1]}
    steps = [0] * len(links)
    if links[-1].result.copies:
        steps[-1] = links[-1].result.size_bytes
    for name, size_bytes in held.items():
        users = [at for at, k in enumerate(links) if name in k.reads or name in k.unit.sizes]
        for at in range(users[0], users[-1] + 1):
            steps[at] += size_bytes
    return max(step + link.unit.call.scratch_bytes for step, link in zip(steps, links, strict=True))
