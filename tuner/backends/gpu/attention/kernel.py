"""The kernel: a block keeps a tile of queries, and a pipeline brings it the keys and values."""

from dataclasses import replace
from math import inf

from nltsp.ir.algorithm import identity
from nltsp.ir.chips.gpu import GpuChip
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import LoopKind, Node, Store, wrap
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Const, Load, Select, Value, apply, cast, together
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.draft import Draft, ladder
from nltsp.schedule.sketch import Limit
from tuner.algorithms.attention.definition import DOT, KEY, Attention, filled
from tuner.algorithms.attention.masks import without_band
from tuner.backends.gpu import points
from tuner.backends.gpu.attention import parts
from tuner.backends.gpu.attention.layout import AttentionTiles
from tuner.backends.gpu.attention.parts import LEAST, ZERO, fading, higher
from tuner.backends.gpu.attention.products import AttentionProducts
from tuner.backends.gpu.attention.reach import KeyWalk
from tuner.backends.gpu.product import Pipeline
from tuner.backends.gpu.tiles.warps import LaneResults
from tuner.backends.gpu.work import Loops, coordinates, fused, span, within

# A share is at most 1. In float16 it is scaled up, because some chips take a tiny one for zero.
_DOUBLINGS = {DType.FLOAT16: 14}

Nodes = tuple[Node, ...]


class OnlineAttention:
    """The rules for attention."""

    def __init__(
        self, draft: Draft, attention: Attention, chip: GpuChip, pipeline: Pipeline
    ) -> None:
        self._draft, self._attention, self._pipeline = draft, attention, pipeline
        self._make = Loops(attention.write.buffer.name)
        self._products = products = AttentionProducts.of(attention, chip)
        self.tiles = tiles = AttentionTiles(draft, self._make, products, chip, pipeline)
        self._own, self._other = products.side, 1 - products.side
        self._doublings = _DOUBLINGS.get(products.unit.dtype, 0)
        self._score, self._band = without_band(attention.score)
        self._threads, self._tile = tiles.dots.threads, tiles.dots.results(self._other).loops[0]
        self._peak, self._total = self._for_each_query("peak"), self._for_each_query("total")

    def kernels(self, most_parts: int) -> Nodes:
        """The kernel. If the keys are split into parts, a second kernel merges those."""
        make, attention, products = self._make, self._attention, self._products
        count = self._draft.hole(make.stage, "parts", ladder(most_parts)[most_parts > 1 :], 8)
        batch, part = (
            make.blocks("batch", product(products.batch.values())),
            make.blocks("k.0", count),
        )
        block = make.blocks(
            "m.0", product(products.rows.values()).ceil_div(self.tiles.queries.extent)
        )
        # Under a causal mask the last queries have the most keys, so they start first.
        number = block.extent - 1 - fused(block) if self._band else fused(block)
        image, row = coordinates(fused(batch), products.batch), number * self.tiles.queries.extent
        at, extents = products.over_rows(row, self.tiles.queries.extent)
        margins = [each.substitute(image | at) for each in self._margins]
        walk = KeyWalk(make.stage, margins, extents, self.tiles.chunk)
        chunks = Index.of(attention.key.extent).ceil_div(self.tiles.chunk)
        turn, key = walk.turns(fused(part) * chunks.ceil_div(count), chunks.ceil_div(count))
        if not varies(attention.key.extent):
            self._draft.limits += [
                Limit("empty parts", count - chunks.ceil_div(turn.extent), 0, False),
                Limit("stages past the last chunk", self._pipeline.stages - turn.extent, 0, False),
            ]
        threads, now = span(self._threads), fused(turn)
        each_turn = (
            *self.tiles.keys.fill(threads, now, key, Index(), image),
            *self.tiles.values.fill(threads, now, Index(), key, image),
            *self._dot(now),
            *self._scores(image, row, key, walk),
            *self._softmax(),
            *self._mix(now),
        )
        start = Store.of([self._peak, self._total], together([LEAST, ZERO]))
        body = (
            *self.tiles.queries.fill(threads, Index(), row, Index(), image),
            *wrap([*self._threads, self._tile], start),
            *self.tiles.mixed.clear(),
            *wrap([turn], *each_turn),
            *self._finish(image, row, count, fused(part)),
        )
        rest = points.kernel(self._draft, parts.merging(attention, count)) if most_parts > 1 else ()
        return wrap([batch, part, block], *body) + rest

    @property
    def _margins(self) -> tuple[Index, ...]:
        """What is negative for a hidden key. Those past the last are hidden too."""
        return *self._band, self._attention.key.extent - 1 - Index.of(KEY)

    def _for_each_query(self, name: str) -> Load:
        return self._make.registers(name, DType.FLOAT32, self._threads, self._tile)

    def _over(self, results: LaneResults, store: Store) -> Nodes:
        """A statement on each of a thread's results, which touches only registers."""
        loops = [replace(loop, kind=LoopKind.UNROLL) for loop in results.loops]
        return wrap([*self._threads, *loops], store)

    def _across_lanes(self, name: str, own: Load, combine: str) -> tuple[Nodes, Load]:
        """Combine a number among the lanes that share a query. Each of them gets the result."""
        whole, team = self._for_each_query(name), self.tiles.dots.lanes[self._other]
        other = self._make.of("k.6", team.extent, LoopKind.TENSOR)
        theirs, loops = substitute(own, {team.var: fused(other)}), [*self._threads, self._tile]
        first = wrap(loops, Store(whole, identity(combine, whole.dtype)))
        return first + wrap([*loops, other], Store(whole, theirs, combine=combine)), whole

    def _dot(self, turn: Index) -> Nodes:
        tiles, size = self.tiles.dots, self.tiles.queries.held * self._products.unit.depth_lanes
        step = tiles.step(Index.of(self._attention.depth.extent).ceil_div(size) * size)
        reads = *tiles.read(self._own, Index(), step), *tiles.read(self._other, turn, step)
        return tiles.clear() + wrap([step], *reads, *tiles.multiply())

    def _scores(self, image: dict[str, Index], row: Index, key: Index, walk: KeyWalk) -> Nodes:
        """Turn the products into scores. Past the last query or key, masks are read at the last."""
        each, rows, factor = (
            self.tiles.dots.results(self._other),
            self._products.rows,
            self._products.factor,
        )
        row, own = row + each.positions[self._own], key + each.positions[self._other]
        last = row.min(product(rows.values()) - 1), own.min(self._attention.key.extent - 1)
        score = substitute(self._score, image | coordinates(last[0], rows) | {KEY: last[1]})
        dot = apply("mul", each.load, Const(factor, DType.FLOAT32)) if factor != 1 else each.load
        score = cast(filled(score, DOT, dot), DType.FLOAT32)
        at = image | coordinates(row, rows) | {KEY: own}
        guards = tuple(margin.substitute(at) for margin in self._margins)
        hiding = Store(each.load, Select(guards, each.load, Const(-inf, DType.FLOAT32)))
        scoring = wrap([*self._threads, *each.loops], Store(each.load, score))
        return scoring + wrap([walk.at_an_edge(key)], *self._over(each, hiding))

    def _softmax(self) -> Nodes:
        """Turn the scores into shares, and fade the sums so far by how much the peak has risen."""
        scores, mixed = (
            tiles.results(self._other) for tiles in (self.tiles.dots, self.tiles.mixed)
        )
        best, fade = self._for_each_query("best"), self._for_each_query("fade")
        peak, total, queries = self._peak, self._total, [*self._threads, self._tile]
        sharing, top = self._across_lanes("top", best, "max")
        faded = together([factor := fading(peak, top), top, apply("mul", total, factor)])
        return (
            *wrap(queries, Store(best, peak)),
            *self._over(scores, Store(best, higher(scores.load, best))),
            *sharing,
            *wrap(queries, Store.of([fade, peak, total], faded)),
            *self._over(scores, Store(scores.load, fading(scores.load, peak, self._doublings))),
            *self._over(scores, Store(total, scores.load, combine="add")),
            *self._over(mixed, Store(mixed.load, apply("mul", mixed.load, fade))),
        )

    def _mix(self, turn: Index) -> Nodes:
        tiles, shares, first = self.tiles.mixed, self.tiles.shares, tuple[Node, ...]()
        step = tiles.step(self.tiles.chunk)
        if self.tiles.in_registers:
            lane, group = self._make.of("k.3", shares.held, LoopKind.VECTOR), self.tiles.keys.group
            query = fused(self._tile), Index()
            key = fused(step) * group + fused(lane) % group, fused(lane) // group
            score = self.tiles.dots.result(*((key, query) if self._own else (query, key)))
            register = shares.register(fused(self._tile), fused(lane))
            held = shares.fragments(span(self._threads)).at(fused(*self._threads), register)
            own = wrap([*self._threads, self._tile, lane], Store(held, cast(score, held.dtype)))
        else:
            each = self.tiles.dots.results(self._other)
            store = Store(shares.at(Index(), *each.positions), cast(each.load, shares.dtype))
            first = wrap([*self._threads, *each.loops], store)
            own = tiles.read(self._own, Index(), step)
        return first + wrap([step], *own, *tiles.read(self._other, turn, step), *tiles.multiply())

    def _finish(self, image: dict[str, Index], row: Index, count: Index, part: Index) -> Nodes:
        attention, each, rows = (
            self._attention,
            self.tiles.mixed.results(self._other),
            self._products.rows,
        )
        nodes, whole = self._across_lanes("whole", self._total, "add")
        mixed, total = (self._unscaled(load) for load in (each.load, whole))
        row, column = row + each.positions[self._own], each.positions[self._other]
        (width,) = attention.widths
        at = image | coordinates(row, rows) | {width.name: column}
        guards = within(row, rows), width.extent - 1 - column
        if count == Index.of(1):
            store = Store(attention.write, attention.finished(mixed, total), guards)
            return nodes + wrap([*self._threads, *each.loops], store.substitute(at))
        *state, place = parts.partial_sums(attention, count, part)
        by_the_first = Store.of(state, together([self._peak, total]), (guards[0], -column))
        nodes += self._over(each, by_the_first.substitute(at))
        return nodes + wrap(
            [*self._threads, *each.loops], Store(place, mixed, guards).substitute(at)
        )

    def _unscaled(self, load: Load) -> Value:
        scale = Const(2.0**-self._doublings, DType.FLOAT32)
        return apply("mul", load, scale) if self._doublings else load
