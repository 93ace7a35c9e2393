"""Attention for a few queries against many keys, as when a decoder makes one token.

Its time goes into reading the keys and values. So vectors run along their rows, the queries of a
group of heads share each load, and the threads share the keys. Each thread's part has sums of its
own, which a last stage merges.
"""

from collections.abc import Iterator
from math import gcd

from nltsp.ir.algorithm import Algorithm, Axis
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind, Prefetch, Store
from nltsp.ir.sizes import nominal, varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Buffer, Load, Value, apply, together
from nltsp.ir.values.queries import loads, names
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.draft import divisors
from nltsp.schedule.patterns import stride
from nltsp.schedule.sketch import Sketch
from tuner.algorithms.attention.definition import DEPTH, DOT, KEY, Attention, filled
from tuner.backends.cpu.templates.online_softmax import OnlineSoftmax, Reach, exponential
from tuner.backends.cpu.templates.writer import whole

_MAX_GROUP, _MAX_HEADS, _MAX_VECTORS = 8, 32, 8
_BLOCKS, _RUNS = (16, 32, 64, 128), (4, 8, 16)
_KEYS_AHEAD = 8
_NO_ROW, _NO_HEAD = Axis(":row", 1), Axis(":head", 1)


class FewQueries(OnlineSoftmax):
    """A task has some `heads`, each with a `group` of queries that share their keys."""

    def __init__(self, algorithm: Algorithm, attention: Attention, target: Target) -> None:
        super().__init__(algorithm, attention, target)
        nest = self.nest
        fixed = [a for a in attention.queries if not varies(a.extent) and a.extent > 1]
        rows = [axis for axis in fixed if axis in attention.rows]
        self._row = max(rows, key=lambda a: divisors(a.extent, _MAX_GROUP)[-1], default=_NO_ROW)
        self._head = next((a for a in reversed(fixed) if a not in rows), _NO_HEAD)
        # The place of a query in the task that is being written, in terms of `:h` and `:g`.
        self._place = dict[str, Index]()
        self._outer = [axis for axis in attention.queries if axis not in (self._row, self._head)]
        self._group = nest.hole("group", divisors(self._row.extent, _MAX_GROUP), _MAX_GROUP)
        # Where a token's heads lie together, a task that has them all reads memory in order.
        steps = [nominal(stride(loads(attention.keys)[0], a)) for a in (self._head, attention.key)]
        self._keys_first = steps[0] < steps[1]
        most = _MAX_HEADS if self._keys_first else 1
        self._heads = nest.hole("heads", divisors(self._head.extent, _MAX_HEADS), most)
        self._vectors = (self._heads * self._group).ceil_div(self.lanes)
        # A count of queries that varies may be one, and then only parts keep the cores busy.
        least = target.cores if varies(*(axis.extent for axis in self._outer)) else 1
        self._parts = nest.hole("parts", (least, target.cores, 2 * target.cores), target.cores)
        self._block = nest.hole("depth", _BLOCKS, 64)
        # In a network the keys come from memory, which a trial does not show.
        self._ahead = nest.hole("prefetch", (2,) if algorithm.cold else (1, 2), 2) - 1

    def sketch(self) -> Sketch:
        nest, attention = self.nest, self.attention
        found = self._find_reaches(self.mask) if self.mask else None
        shape = [*(Index.of(axis.extent) for axis in attention.queries), self._parts]
        parts = nest.buffer("parts", self.dtype, *shape, self.width.extent, scope="global")
        sums = nest.buffer("sums", self.dtype, *shape, 2, scope="global")
        with (
            nest.over(LoopKind.PARALLEL, self._outer) as outer,
            nest.parallel("part", self._parts) as part,
            nest.parallel("h.0", Index.of(self._head.extent) // self._heads) as heads,
            nest.parallel("g.0", Index.of(self._row.extent) // self._group) as group,
        ):
            self._place = {
                **outer,
                self._head.name: heads * self._heads + Index.of(":h"),
                self._row.name: group * self._group + Index.of(":g"),
            }
            self._task(part, found, parts, sums)
        self._merge(parts, sums)
        return nest.finish("keys")

    def _at(self, h: Index, g: Index | int) -> dict[str, Index]:
        return {name: at.substitute({":h": h, ":g": g}) for name, at in self._place.items()}

    def _queries(self) -> Iterator[tuple[Index, Index]]:
        with self.nest.serial("h", self._heads) as h, self.nest.serial("g", self._group) as g:
            yield h, g

    def _along(self, extent: int) -> Iterator[Index]:
        """The loops over a row, by the widest vectors that divide it."""
        lanes = gcd(extent, self.lanes)
        with self.nest.serial("d", extent // lanes) as d, self.nest.vector("l", lanes) as lane:
            yield d * lanes + lane

    def _find_reaches(self, mask: Value) -> tuple[Buffer, list[Axis]]:
        own = [axis for axis in self.attention.queries if axis.name in names(mask)]
        shape = *(axis.extent for axis in own), 2
        found = self.nest.buffer("reaches", DType.INT64, *shape, scope="global")
        with self.nest.over(LoopKind.SERIAL, own) as at:
            reach = Reach(*(found.at(*at.values(), end) for end in (0, 1)))
            self.find_reach(reach, substitute(mask, at), Index.of(":lane"), 1, 1)
        return found, own

    def _task(
        self, part: Index, found: tuple[Buffer, list[Axis]] | None, parts: Buffer, sums: Buffer
    ) -> None:
        nest, attention, tile = self.nest, self.attention, (self._vectors, self.lanes)
        own = self._heads, self._group
        queries = nest.buffer("queries", self.dtype, *own, attention.depth.extent)
        mixed = nest.buffer("mixed", self.dtype, *own, self.width.extent)
        scores = nest.buffer("scores", self.dtype, self._block, *tile)
        state = [nest.buffer(name, self.dtype, *tile) for name in ("peak", "total")]
        reach = Reach(*(nest.buffer(name, DType.INT64).at() for name in ("begins", "ends")))
        self.clear(reach)
        for h, g in self._queries():
            at = self._at(h, g)
            if found:
                where = [at[axis.name] for axis in found[1]]
                self.widen(reach, *(found[0].at(*where, end) for end in (0, 1)))
            else:
                self.widen(reach, *self.band_of(at, {}))
            for d in self._along(attention.depth.extent):
                nest.set(queries.at(h, g, d), substitute(attention.query, at | {DEPTH: d}))
            for e in self._along(self.width.extent):
                nest.set(mixed.at(h, g, e), self.zero)
        for place in self.each(self._vectors):
            self.start(*(each.at(*place) for each in state))
        with nest.serial("k", self._block) as key:  # The lanes without a query must hold numbers.
            for place in self.each(self._vectors):
                nest.set(scores.at(key, *place), self.zero)
        # The parts take turns, so that they stay even when a mask hides most of the keys.
        turn = self._block * self._parts
        with nest.serial("k.0", Index.of(self.keys).ceil_div(turn)) as block:
            start = block * turn + part * self._block
            with nest.serial("needed", 1, count := reach.count(start, self._block)):
                self._scores(start, count, queries, scores)
                self._mix(start, count, scores, self.step(scores, state, [], count), mixed)
        for h, g in self._queries():
            where = [*(self._at(h, g)[axis.name] for axis in attention.queries), part]
            for e in self._along(self.width.extent):
                nest.set(parts.at(*where, e), mixed.at(h, g, e))
            for at_end, each in enumerate(state):
                nest.set(sums.at(*where, at_end), each.at(0, h * self._group + g))

    def _prefetch(self, operand: Value) -> Prefetch | None:
        """A prefetch of the same place, a few keys on."""
        load = loads(operand)[0]
        step = stride(load, self.attention.key)
        if varies(step) or step <= 0 or not load.address.is_affine:
            return None
        ahead = self._ahead * _KEYS_AHEAD * step * load.dtype.item_bytes
        return Prefetch(load.buffer.name, ahead)

    def _keys_and_heads(self, count: Value) -> Iterator[tuple[Index, Index]]:
        keys, heads = self.nest.serial("k", self._block, count), self.nest.serial("h", self._heads)
        with keys if self._keys_first else heads as a, heads if self._keys_first else keys as b:
            yield (a, b) if self._keys_first else (b, a)

    def _scores(self, start: Index, count: Value, queries: Buffer, scores: Buffer) -> None:
        nest, attention = self.nest, self.attention
        lanes = gcd(attention.depth.extent, self.lanes)
        steps = attention.depth.extent // lanes
        unroll = divisors(steps, 2 * _MAX_VECTORS)[-1]
        for key, h in self._keys_and_heads(count):
            dots = nest.buffer("dots", self.dtype, self._group, lanes)
            for place in self.each(self._group, lanes):
                nest.set(dots.at(*place), self.zero)
            with nest.serial("d.0", steps // unroll) as outer, nest.unroll("d.1", unroll) as inner:
                for g, lane in self.each(self._group, lanes):
                    d = (outer * unroll + inner) * lanes + lane
                    own = substitute(attention.keys, self._at(h, 0) | {KEY: start + key, DEPTH: d})
                    term, ahead = (
                        apply("mul", own, queries.at(h, g, d)),
                        self._prefetch(attention.keys),
                    )
                    nest.add(Store(dots.at(g, lane), term, combine="add", prefetch=ahead))
            while lanes := lanes // 2:
                halves, dots = dots, nest.buffer("dots", self.dtype, self._group, lanes)
                for g, lane in self.each(self._group, lanes):
                    nest.set(
                        dots.at(g, lane),
                        apply("add", halves.at(g, lane), halves.at(g, lane + lanes)),
                    )
            with nest.unroll("g", self._group) as g:
                score = substitute(self.banded(self.score), self._at(h, g) | {KEY: start + key})
                nest.set(scores.at(key, 0, h * self._group + g), filled(score, DOT, dots.at(g, 0)))

    def _mix(self, start: Index, count: Value, scores: Buffer, fade: Buffer, mixed: Buffer) -> None:
        nest, values = self.nest, self.attention.values
        lanes = gcd(self.width.extent, self.lanes)
        steps = self.width.extent // lanes
        group = divisors(self._row.extent, _MAX_GROUP)[-1]
        fitting = max((self.target.registers - 1) // (group + 1) + (group > 1), 1)
        vectors = nest.hole("vectors", divisors(steps, _MAX_VECTORS), fitting)
        nest.limit("registers", self._group * vectors, self.target.registers)
        acc = nest.buffer("acc", self.dtype, self._group, vectors, lanes)

        def tile() -> Iterator[tuple[Index, Index, Load]]:
            with nest.unroll("g", self._group) as g:
                for v, lane in self.each(vectors, lanes):
                    yield g, (outer * vectors + v) * lanes + lane, acc.at(g, v, lane)

        for h, g in self._queries():
            for e in self._along(self.width.extent):
                own = mixed.at(h, g, e)
                nest.set(own, apply("mul", own, fade.at(0, h * self._group + g)))
        # A few keys at a time, because a core fetches ahead only what is read nearly in order.
        run = nest.hole("run", _RUNS, 8)
        with (
            nest.serial("k.1", self._block // run) as first,
            nest.serial("left", 1, left := apply("sub", count, whole(first * run))),
            nest.serial("h", self._heads) as h,
            nest.serial("e", Index.of(steps) // vectors) as outer,
        ):
            for g, e, own in tile():
                nest.set(own, mixed.at(h, g, e))
            with nest.serial("k.2", run, left) as inner:
                for g, e, own in tile():
                    key = first * run + inner
                    at = self._at(h, 0) | {KEY: start + key, self.width.name: e}
                    term = apply(
                        "mul", substitute(values, at), scores.at(key, 0, h * self._group + g)
                    )
                    nest.add(Store(own, term, combine="add", prefetch=self._prefetch(values)))
            for g, e, own in tile():
                nest.set(mixed.at(h, g, e), own)

    def _merge(self, parts: Buffer, sums: Buffer) -> None:
        nest = self.nest
        peak, total = (nest.buffer(name, self.dtype).at() for name in ("greatest", "whole"))
        shares = nest.buffer("shares", self.dtype, self._parts)
        with nest.over(LoopKind.SERIAL, self.attention.queries) as at:
            self.start(peak, total)
            with nest.unroll("part", self._parts) as part:
                nest.add(Store(peak, sums.at(*at.values(), part, 0), combine="max"))
            with nest.serial("part", self._parts) as part:
                own_peak, own_total = (sums.at(*at.values(), part, end) for end in (0, 1))
                share = exponential(own_peak, peak)
                both = share, apply("add", total, apply("mul", share, own_total))
                nest.add(Store.of([shares.at(part), total], together(both)))
            merged = nest.buffer("merged", self.dtype, self.width.extent)
            for e in self._along(self.width.extent):
                nest.set(merged.at(e), self.zero)
            with nest.serial("part", self._parts) as part:
                for e in self._along(self.width.extent):
                    term = apply("mul", shares.at(part), parts.at(*at.values(), part, e))
                    nest.accumulate(merged.at(e), term)
            for e in self._along(self.width.extent):
                self.store(at | {self.width.name: e}, merged.at(e), total)
