"""Attention for many queries, with one in each lane.

Both products then broadcast an element of the keys or values, so those may lie in any order, and
the softmax needs no step across lanes. Only the queries and the results are transposed.
"""

from collections.abc import Iterator

from nltsp.ir.algorithm import Algorithm, Axis
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind
from nltsp.ir.sizes import nominal, varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import (
    Buffer,
    Const,
    Gather,
    Load,
    Select,
    Value,
    apply,
    cast,
    operands_first,
)
from nltsp.ir.values.queries import names
from nltsp.ir.values.rewriting import rewrite, substitute
from nltsp.schedule.draft import divisors, even_sizes, ladder
from nltsp.schedule.sketch import Sketch
from tuner.algorithms.attention.definition import DEPTH, DOT, KEY, Attention, filled
from tuner.backends.cpu.templates.online_softmax import OnlineSoftmax, Point, Reach
from tuner.backends.cpu.templates.writer import whole

_MAX_VECTORS, _MAX_ROWS, _MAX_TILES = 4, 12, 16
_KEY_TILES = (4, 8, 12, 16, 24, 32, 48, 64)
_LANE = ":lane"


class ManyQueries(OnlineSoftmax):
    """A task has some tiles of queries, which share each block of keys. It `packs` those or not."""

    def __init__(
        self, algorithm: Algorithm, attention: Attention, target: Target, packs: bool
    ) -> None:
        super().__init__(algorithm, attention, target)
        nest, self._packs = self.nest, packs
        self._row = max(reversed(attention.rows), key=lambda axis: nominal(axis.extent))
        self._batch = [axis for axis in attention.queries if axis != self._row]
        across = -(-self._row.extent // self.lanes)
        most = _MAX_VECTORS if varies(across) else min(across, _MAX_VECTORS)
        self._vectors = nest.hole("vectors", range(1, most + 1), 2)
        self._tiles = Index.of(across).ceil_div(self._vectors)
        self._key_rows = nest.hole("keys", range(2, _MAX_ROWS + 1), 6)
        self._value_rows = nest.hole("rows", even_sizes(self.width.extent, _MAX_ROWS), 6)
        for rows in (self._key_rows, self._value_rows):
            nest.limit("registers", (rows + 1) * self._vectors + 1, target.registers)
        key_tiles = Index.of(self.keys).ceil_div(self._key_rows)
        self._key_tiles = nest.hole("depth", _KEY_TILES, 16).min(key_tiles)
        self._block = self._key_tiles * self._key_rows
        most = _MAX_TILES if varies(across) else min(across, _MAX_TILES)
        wanted = nest.hole("row_tiles", ladder(most), 4)
        self._in_task = self._tiles.ceil_div(self._tiles.ceil_div(wanted))
        self._copies = dict[Value, tuple[Buffer, list[Axis]]]()
        self._found: tuple[Buffer, list[Axis]] | None = None

    def sketch(self) -> Sketch:
        nest = self.nest
        for node in operands_first(self.score, _is_read):
            if _is_read(node) and self._row.name in names(node):
                self._transpose(node)
        if self.mask:
            self._find_reaches(self.mask)
        with (
            nest.over(LoopKind.PARALLEL, self._batch) as batch,
            nest.parallel("m.0", self._tiles.ceil_div(self._in_task)) as task,
        ):
            self._task(batch, task * self._in_task)
        return nest.finish("queries", "packed" * self._packs)

    def _query(self, tile: Index, v: Index, lane: Index | int) -> Index:
        return (tile * self._vectors + v) * self.lanes + lane

    def _own(self, value: Value) -> list[Axis]:
        return [axis for axis in self._batch if axis.name in names(value)]

    def _transpose(self, read: Value) -> None:
        """Copy an operand of the scores so that it has a query in each lane. Heads may share it."""
        nest, own, has_keys = self.nest, self._own(read), KEY in names(read)
        dtype = DType.UINT8 if read.dtype is DType.BOOL else read.dtype.accumulator
        keys, kind = (self.keys, LoopKind.PARALLEL) if has_keys else (1, LoopKind.SERIAL)
        outer = [axis.extent for axis in own]
        copy = nest.buffer(
            "turned", dtype, *outer, self._tiles, keys, self._vectors * self.lanes, scope="global"
        )
        with (
            nest.over(kind, own) as batch,
            nest.loop(kind, "m", self._tiles) as tile,
            nest.serial("k", keys) as key,
        ):
            for v, lane in self.each(self._vectors):
                row = self._query(tile, v, lane).min(self._row.extent - 1)
                value = substitute(read, {**batch, self._row.name: row, KEY: key})
                nest.set(
                    copy.at(*batch.values(), tile, key, v * self.lanes + lane), cast(value, dtype)
                )
        self._copies[read] = copy, own

    def _in_lanes(self, formula: Value, tile: Index) -> Value:
        """The formula for a tile, whose queries `_LANE` counts."""

        def copied(node: Value) -> Value:
            if node not in self._copies:
                return node
            (copy, own), key = self._copies[node], Index.of(KEY) * (KEY in names(node))
            load = copy.at(*(axis.var for axis in own), tile, key, Index.of(_LANE))
            if node.dtype is DType.BOOL:
                return apply("ne", load, Const(0, load.dtype))
            return cast(load, node.dtype)

        row = self._query(tile, Index(), Index.of(_LANE))
        return substitute(rewrite(formula, copied, _is_read), {self._row.name: row})

    def _find_reaches(self, mask: Value) -> None:
        nest, own, has_rows = self.nest, self._own(mask), self._row.name in names(mask)
        tiles, kind = (self._tiles, LoopKind.PARALLEL) if has_rows else (1, LoopKind.SERIAL)
        found = nest.buffer(
            "reaches", DType.INT64, *(a.extent for a in own), tiles, 2, scope="global"
        )
        with nest.over(kind, own) as batch, nest.loop(kind, "m", tiles) as tile:
            reach = Reach(*(found.at(*batch.values(), tile, end) for end in (0, 1)))
            vectors = (self._vectors, self.lanes) if has_rows else (1, 1)
            formula = substitute(self._in_lanes(mask, tile), batch)
            self.find_reach(reach, formula, Index.of(_LANE), *vectors)
        self._found = found, own

    def _reach(self, batch: Point, tile: Index) -> tuple[Value, Value]:
        if self.mask and self._found:
            (found, own), has_rows = self._found, self._row.name in names(self.mask)
            place = *(batch[axis.name] for axis in own), tile * has_rows
            return found.at(*place, 0), found.at(*place, 1)
        row = self._query(tile, Index(), Index.of(_LANE))
        return self.band_of({**batch, self._row.name: row}, {_LANE: self._vectors * self.lanes})

    def _own_tiles(self, first: Index) -> Iterator[Index]:
        with self.nest.serial("m.1", self._in_task, self._tiles - first) as slot:
            yield slot

    def _task(self, batch: Point, first: Index) -> None:
        nest, attention, row = self.nest, self.attention, self._row
        slots, tile = self._in_task, (self._vectors, self.lanes)
        queries = nest.buffer("queries", self.dtype, slots, attention.depth.extent, *tile)
        mixed = nest.buffer("mixed", self.dtype, slots, self.width.extent, *tile)
        state = [nest.buffer(name, self.dtype, slots, *tile) for name in ("peak", "total")]
        reaches = nest.buffer("reach", DType.INT64, slots + 1, 2)
        every = Reach(reaches.at(slots, 0), reaches.at(slots, 1))
        self.clear(every)
        for slot in self._own_tiles(first):
            ends = self._reach(batch, first + slot)
            for side, end in enumerate(ends):
                nest.set(reaches.at(slot, side), end)
            self.widen(every, *ends)
            with nest.serial("d", attention.depth.extent) as d:
                for v, lane in self.each(self._vectors):
                    own = self._query(first + slot, v, lane).min(row.extent - 1)
                    query = substitute(attention.query, {**batch, row.name: own, DEPTH: d})
                    nest.set(queries.at(slot, d, v, lane), query)
            with nest.serial("e", self.width.extent) as e:
                for place in self.each(self._vectors):
                    nest.set(mixed.at(slot, e, *place), self.zero)
            for place in self.each(self._vectors):
                self.start(*(each.at(slot, *place) for each in state))
        with nest.serial("k.0", Index.of(self.keys).ceil_div(self._block)) as block:
            start = block * self._block
            operands = self._operands(batch, start, every.count(start, self._block))
            for slot in self._own_tiles(first):
                count = Reach(reaches.at(slot, 0), reaches.at(slot, 1)).count(start, self._block)
                with nest.serial("needed", 1, count):
                    scores = self._scores(batch, first, slot, start, count, queries, operands[0])
                    fade = self.step(scores, state, [slot], count)
                    self._mix(first, slot, count, scores, fade, mixed, operands[1])
        for slot in self._own_tiles(first):
            left = row.extent - self._query(first + slot, Index(), 0)
            with (
                nest.serial("m.2", self._vectors * self.lanes, left) as own,
                nest.serial("e", -(-self.width.extent // self.lanes)) as vector,
                nest.vector("l", self.lanes) as lane,
            ):
                e = vector * self.lanes + lane
                at = {
                    **batch,
                    row.name: self._query(first + slot, Index(), own),
                    self.width.name: e,
                }
                sums = mixed.at(slot, e, 0, own), state[1].at(slot, 0, own)
                self.store(at, *sums, self.width.extent - 1 - e)

    def _operands(self, batch: Point, start: Index, count: Value) -> list[Value]:
        """The keys and the values of a block, in which `KEY` counts from its start."""
        nest, attention, found = self.nest, self.attention, list[Value]()
        key = start + Index.of(KEY)
        for name, value, axis in (
            ("keys", attention.keys, attention.depth),
            ("values", attention.values, self.width),
        ):
            # A tile of keys may reach past the last, which it then repeats.
            own, more = (key.min(self.keys - 1), self._key_rows) if name == "keys" else (key, 0)
            value = substitute(value, {**batch, KEY: own})
            if self._packs:
                copy = nest.buffer(name, self.dtype, self._block, axis.extent)
                with (
                    nest.serial("needed", 1, count),
                    nest.serial("k", self._block, apply("add", count, whole(more))) as k,
                    nest.serial("d", -(-axis.extent // self.lanes)) as vector,
                    nest.vector("l", self.lanes) as lane,
                ):
                    at = vector * self.lanes + lane
                    element = substitute(value, {KEY: k, axis.name: at})
                    nest.set(copy.at(k, at), element, axis.extent - 1 - at)
                value = copy.at(Index.of(KEY), axis.var)
            found.append(value)
        return found

    def _tile(self, rows: Index) -> Iterator[tuple[Index, Index, Index]]:
        with self.nest.unroll("r", rows) as r:
            for v, lane in self.each(self._vectors):
                yield r, v, lane

    def _has_queries(self, tile: Index, v: Index) -> Index:
        return self._row.extent - 1 - self._query(tile, v, 0)

    def _scores(
        self,
        batch: Point,
        first: Index,
        slot: Index,
        start: Index,
        count: Value,
        queries: Buffer,
        keys: Value,
    ) -> Buffer:
        nest, rows, tile = self.nest, self._key_rows, first + slot
        scores = nest.buffer("scores", self.dtype, self._block, self._vectors, self.lanes)
        dots = nest.buffer("dots", self.dtype, rows, self._vectors, self.lanes)
        stop = apply("div", apply("add", count, whole(rows - 1)), whole(rows))
        with nest.serial("k.1", self._key_tiles, stop) as key_tile:
            for place in self._tile(rows):
                nest.set(dots.at(*place), self.zero)
            for d in self._steps("d", self.attention.depth.extent):
                for r, v, lane in self._tile(rows):
                    key = substitute(keys, {KEY: key_tile * rows + r, DEPTH: d})
                    term = apply("mul", key, queries.at(slot, d, v, lane))
                    nest.accumulate(dots.at(r, v, lane), term, self._has_queries(tile, v))
            for r, v, lane in self._tile(rows):
                own = key_tile * rows + r
                at = {**batch, KEY: (start + own).min(self.keys - 1), _LANE: v * self.lanes + lane}
                score = substitute(self._in_lanes(self.banded(self.score), tile), at)
                nest.set(scores.at(own, v, lane), filled(score, DOT, dots.at(r, v, lane)))
        return scores

    def _steps(self, name: str, extent: int) -> Iterator[Index]:
        unroll = self.nest.hole("unroll", divisors(extent, 4), 2)
        with (
            self.nest.serial(f"{name}.0", Index.of(extent) // unroll) as outer,
            self.nest.unroll(f"{name}.1", unroll) as inner,
        ):
            yield outer * unroll + inner

    def _mix(
        self,
        first: Index,
        slot: Index,
        count: Value,
        scores: Buffer,
        fade: Buffer,
        mixed: Buffer,
        values: Value,
    ) -> None:
        nest, rows, last = self.nest, self._value_rows, self.width.extent - 1
        acc = nest.buffer("acc", self.dtype, rows, self._vectors, self.lanes)
        with nest.serial("e", Index.of(self.width.extent).ceil_div(rows)) as outer:
            for r, v, lane in self._tile(rows):
                e = outer * rows + r
                old = apply("mul", mixed.at(slot, e, v, lane), fade.at(v, lane))
                nest.set(acc.at(r, v, lane), old, last - e)
            with nest.serial("k", self._block, count) as key:
                for r, v, lane in self._tile(rows):
                    e = outer * rows + r
                    value = substitute(values, {KEY: key, self.width.name: e})
                    term = apply("mul", value, scores.at(key, v, lane))
                    guards = last - e, self._has_queries(first + slot, v)
                    nest.accumulate(acc.at(r, v, lane), term, *guards)
            for r, v, lane in self._tile(rows):
                e = outer * rows + r
                nest.set(mixed.at(slot, e, v, lane), acc.at(r, v, lane), last - e)


def _is_read(node: Value) -> bool:
    """Whether the node is an element from memory. A selection by index guards its loads."""
    return isinstance(node, Load | Gather | Select)
