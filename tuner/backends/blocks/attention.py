"""Attention with an online softmax, as one kernel whose statements work on whole blocks.

A tile is a block of queries. It walks through the blocks of keys that its queries can see by
position. Masks that come from data are applied to the scores, and skip nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import inf

from nltsp.ir.algorithm import Algorithm, Axis
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Node, Store, Until, wrap
from nltsp.ir.sizes import is_sure, nominal
from nltsp.ir.values.nodes import Apply, Const, IndexValue, Load, Select, Value, apply
from nltsp.ir.values.queries import accesses, loads, names, walk
from nltsp.ir.values.rewriting import substitute
from tuner.algorithms.attention.definition import DEPTH, DOT, KEY, Attention, filled, placeholder
from tuner.algorithms.attention.finding import attention_of
from tuner.algorithms.attention.masks import without_band
from tuner.backends.blocks.writing import STAGE, BlockWriter, lanes, var

_FLOAT = DType.FLOAT32


@dataclass(frozen=True)
class BlockAttention:
    """An attention that suits blocks. The queries of a block lie along `row`."""

    attention: Attention
    row: Axis
    algorithm: Algorithm

    @staticmethod
    def of(algorithm: Algorithm) -> BlockAttention | None:
        """The algorithm's attention, or None if it is none or cannot be loaded in blocks."""
        found = attention_of(algorithm)
        if found is None or found.dtype is not _FLOAT or not found.queries:
            return None
        found = _with_plain_query(found)
        row = max(reversed(found.rows), key=lambda a: nominal(a.extent), default=found.queries[-1])
        axes = {row.name, KEY, DEPTH, found.widths[0].name}
        operands = [(found.query, row.name, DEPTH), (found.keys, KEY, DEPTH)]
        operands.append((found.values, KEY, found.widths[0].name))
        if any(not names(value) >= {*own} for value, *own in operands):
            return None
        if any(names(value) & (axes - {row.name, *own}) for value, *own in operands):
            return None
        parts = found.query, found.keys, found.values, found.score, found.result, found.write
        suits = all(_loads_in_blocks(part, axes) for part in parts)
        return BlockAttention(found, row, algorithm) if suits else None

    @property
    def rows(self) -> int:
        """How many queries can share a block, which may be a `Size`."""
        return self.row.extent if self.row in self.attention.rows else 1

    @cached_property
    def band(self) -> tuple[Index, ...]:
        """The margins that are negative where a key is hidden by its position."""
        return without_band(self.attention.score)[1]

    @property
    def can_peel(self) -> bool:
        """Whether a block's queries all see the first keys, as they do under a causal mask."""
        return bool(self.band) and all(margin.step(KEY) < 0 for margin in self.band)

    def kernel(
        self, rows: Index, keys: Index, padded: Callable[[int], int], peels: bool = False
    ) -> tuple[Node, ...]:
        """The kernel with blocks of so many `rows` and `keys`.

        A block holds a head's elements in `padded` of their number. If it `peels`, the blocks of
        keys that need no mask have a loop of their own.
        """
        return _Writer(self, rows, keys, padded).kernel(peels)


def _with_plain_query(attention: Attention) -> Attention:
    """Move a factor of the query to the score, so that the query is multiplied as it is stored."""
    match attention.query:
        case Apply("mul", (plain, Const() as factor)) | Apply("mul", (Const() as factor, plain)):
            score = filled(attention.score, DOT, apply("mul", placeholder(DOT, _FLOAT), factor))
            return _with_plain_query(replace(attention, query=plain, score=score))
    return attention


def _loads_in_blocks(value: Value, axes: set[str]) -> bool:
    """Whether each load is a box of its array, whose edges are ranges of single lanes."""
    indices = [index for load in accesses(value) for index in load.index]
    for node in walk(value):
        if isinstance(node, Select) and any(x.buffer.name != DOT for x in accesses(node)):
            indices += node.guards
    return all(len(index.names & axes) <= 1 and index.part(axes).is_affine for index in indices)


def _at_least_zero(index: Index) -> Index:
    return -(-index).min(0)


class _Writer:
    def __init__(
        self, found: BlockAttention, rows: Index, keys: Index, padded: Callable[[int], int]
    ) -> None:
        self._found, self._out = found, BlockWriter(found.algorithm)
        self._attention = attention = found.attention
        (width,), row = attention.widths, found.row
        self._row, self._key = lanes("row", rows), lanes("key", keys)
        self._depth = lanes("depth", padded(attention.depth.extent))
        self._width = lanes("width", padded(width.extent))
        shares = row in attention.rows
        outer = [axis for axis in attention.queries if not (shares and axis == row)]
        self._tiles = [For(f"{STAGE}:{a.name}.0", Index.of(a.extent)) for a in outer]
        self._head = {a.name: var(loop) for a, loop in zip(outer, self._tiles, strict=True)}
        self._head |= {DEPTH: var(self._depth), width.name: var(self._width)}
        first = Index()
        if shares:
            blocks = For(f"{STAGE}:row.0", Index.of(row.extent).ceil_div(rows))
            # Under a causal mask the last rows have the most keys, and so they start first.
            first = (blocks.extent - 1 - var(blocks) if found.can_peel else var(blocks)) * rows
            self._tiles.insert(0 if found.can_peel else len(outer), blocks)
        self._at = self._head | {row.name: self._head.get(row.name, first) + var(self._row)}
        self._in_rows = found.rows - 1 - first - var(self._row)
        self._in_depth = attention.depth.extent - 1 - var(self._depth)
        self._in_width = width.extent - 1 - var(self._width)

    def kernel(self, peels: bool) -> tuple[Node, ...]:
        attention, row, width = self._attention, self._row, self._width
        guards = self._in_rows, self._in_depth
        query = substitute(attention.query, self._at)
        self._query, body = self._out.staged("queries", query, (row, self._depth), guards)
        self._peak, self._total = self._out.local("peak", row), self._out.local("total", row)
        self._mixed = self._out.local("mixed", row, width)
        # The peak is finite, so that a query which has seen only -inf has exponentials of zero.
        body += wrap([row], Store(self._peak, Const(_FLOAT.least, _FLOAT)))
        body += self._out.cleared(self._total, row) + self._out.cleared(self._mixed, row, width)
        keys = self._key.extent
        first, whole, end = self._reach()
        most = Index.of(attention.key.extent).ceil_div(keys)
        if peels:
            body += self._steps("whole", Index(), whole, most, is_masked=False)
            spans = [high - low for low, high in self._margins()]
            edge = most.min(sum(spans, Index()).ceil_div(keys) + 2)
            body += self._steps("edge", whole, end - whole, edge)
        else:
            body += self._steps(
                "key", first, _at_least_zero(end - first) if first.terms else end, most
            )
        result = attention.finished(self._mixed, self._total)
        store = Store(attention.write, result, (self._in_rows, self._in_width))
        body += wrap([row, width], store.substitute(self._at))
        return wrap([replace(loop, kind=LoopKind.PARALLEL) for loop in self._tiles], *body)

    def _margins(self) -> list[tuple[Index, Index]]:
        """The least and the greatest of each margin at the first key, over a block's queries."""
        rows = {self._row.var: self._row.extent}
        return [m.substitute(self._at | {KEY: Index()}).bounds(rows) for m in self._found.band]

    def _reach(self) -> tuple[Index, Index, Index]:
        """The first block of keys to read, the end of those with no mask, and the end of all."""
        keys, count = self._key.extent, Index.of(self._attention.key.extent)
        pairs = [*zip(self._found.band, self._margins(), strict=True)]
        above = [bounds for margin, bounds in pairs if margin.step(KEY) < 0]
        below = [most for margin, (_, most) in pairs if margin.step(KEY) > 0]
        whole, end = (reduce(Index.min, (each[at] + 1 for each in above), count) for at in (0, 1))
        if not all(is_sure(m.substitute({KEY: 0}) + 1) for m, _ in pairs if m.step(KEY) < 0):
            whole, end = _at_least_zero(whole), _at_least_zero(end)
        first = -reduce(Index.min, below, Index())
        return first // keys, whole // keys, end.ceil_div(keys)

    def _steps(
        self, name: str, first: Index, count: Index, most: Index, is_masked: bool = True
    ) -> tuple[Node, ...]:
        """The loop over `count` blocks of keys, from the block `first`."""
        attention, row, key, width = self._attention, self._row, self._key, self._width
        loop = For(f"{STAGE}:{name}.0", most)
        if self._found.band:
            loop = Until(loop.var, most, stop=IndexValue(count, DType.INT64))
        block = first + var(loop)
        if first.terms:  # This changes no block, and shows where a last one needs no mask.
            block = block.min(Index.of(attention.key.extent).ceil_div(key.extent) - 1)
        place = {KEY: block * key.extent + var(key)}
        tail = (attention.key.extent - 1 - place[KEY],) if is_masked else ()

        keys, values = (
            substitute(x, self._head | place) for x in (attention.keys, attention.values)
        )
        staged, body = self._out.staged("keys", keys, (self._depth, key), (*tail, self._in_depth))
        dots, multiplying = self._product("dots", self._query, staged, (row, self._depth, key))
        score = substitute(without_band(attention.score)[0], self._at | place)
        scores = self._out.local("scores", row, key)
        guards = (self._in_rows, *tail) if loads(score)[1:] or names(score) else ()
        body += multiplying + wrap([row, key], Store(scores, filled(score, DOT, dots), guards))
        if is_masked:
            band = (margin.substitute(self._at | place) for margin in self._found.band)
            seen, scores = (
                Select((*band, *tail), scores, Const(-inf, _FLOAT)),
                self._out.local("seen", row, key),
            )
            body += wrap([row, key], Store(scores, seen))

        top, fade, powers = (
            self._out.local("top", row),
            self._out.local("fade", row),
            self._out.local("powers", row, key),
        )
        body += wrap([row], Store(top, self._peak))
        body += wrap([row, key], Store(top, scores, combine="max"))
        body += wrap([row, key], Store(powers, apply("exp", apply("sub", scores, top))))
        body += wrap([row], Store(fade, apply("exp", apply("sub", self._peak, top))))
        body += wrap([row], Store(self._peak, top))
        body += wrap([row], Store(self._total, apply("mul", self._total, fade)))
        body += wrap([row, key], Store(self._total, powers, combine="add"))

        shares, sharing = self._out.staged("shares", powers, (row, key), ())
        staged, staging = self._out.staged("values", values, (key, width), (*tail, self._in_width))
        part, multiplying = self._product("part", shares, staged, (row, key, width))
        faded = apply("add", apply("mul", self._mixed, fade), part)
        body += sharing + staging + multiplying + wrap([row, width], Store(self._mixed, faded))
        return wrap([loop], *body)

    def _product(
        self, name: str, left: Load, right: Load, block: tuple[For, For, For]
    ) -> tuple[Load, tuple[Node, ...]]:
        total, out = self._out.local(name, *block[::2]), self._out
        return total, out.cleared(total, *block[::2]) + out.product(total, left, right, block)
