"""What the sketches of attention share: the keys that queries need, and a step of the softmax."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, log

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import Store
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import (
    Buffer,
    Const,
    IndexValue,
    Load,
    Select,
    Value,
    apply,
    cast,
    together,
)
from nltsp.ir.values.queries import accesses, names
from nltsp.ir.values.rewriting import rewrite, substitute
from tuner.algorithms.attention.definition import DOT, KEY, Attention
from tuner.algorithms.attention.masks import NEGLIGIBLE, mask_of, without_band
from tuner.backends.cpu.templates.writer import Extent, Template, whole

Point = Mapping[str, Index]


@dataclass(frozen=True)
class Reach:
    """The places that hold the first key that some queries need, and the one after their last."""

    first: Load
    end: Load

    def count(self, start: Index, most: Extent) -> Value:
        """How many keys to take of the block from `start`. It is not positive if none is needed."""
        is_before = apply("le", whole(start + most), self.first)
        return apply("select", is_before, whole(0), apply("sub", self.end, whole(start)))


class OnlineSoftmax:
    """The base of a sketch. Its vectors of scores have a query in each lane.

    `score` lacks the masks by position, whose margins are the `band`. If other masks may hide
    keys, `mask` is what all of them add to a score.
    """

    def __init__(self, algorithm: Algorithm, attention: Attention, target: Target) -> None:
        self.attention, self.target, self.dtype = attention, target, attention.dtype
        self.nest, self.zero = Template(algorithm, target), Const(0, attention.dtype)
        self.lanes = target.vector_bytes // self.dtype.item_bytes
        (self.width,), self.keys = attention.widths, attention.key.extent
        score, self.band = without_band(attention.score)
        self.score = rewrite(cast(score, self.dtype), _without_a_branch)
        mask = mask_of(self.score, self.dtype)
        self.mask = self.banded(mask) if mask and KEY in names(mask) else None

    def banded(self, value: Value) -> Value:
        """The value, or -inf outside the band."""
        return _choice(self.band, value, Const(-inf, self.dtype)) if self.band else value

    def each(self, vectors: Extent, lanes: Extent = 0) -> Iterator[tuple[Index, Index]]:
        """The loops over some vectors. It yields once, and closes them when it goes on."""
        with (
            self.nest.unroll("v", vectors) as v,
            self.nest.vector("l", lanes or self.lanes) as lane,
        ):
            yield v, lane

    def find_reach(
        self, reach: Reach, mask: Value, lanes: Index, vectors: Extent, width: int
    ) -> None:
        """Store the reach of the queries in some vectors. `mask` has `lanes` for their number."""
        nest, index, (name,) = self.nest, DType.INT32, lanes.names
        best = nest.buffer("best", self.dtype, vectors, width)
        first, end = (nest.buffer(word, index, vectors, width) for word in ("first", "end"))
        start = Const(-inf, self.dtype), IndexValue(Index.of(self.keys), index), Const(0, index)
        for place in self.each(vectors, width):
            nest.add(Store.of([each.at(*place) for each in (best, first, end)], together(start)))
        with nest.serial("k", self.keys) as key:
            for v, lane in self.each(vectors, width):
                own = substitute(mask, {KEY: key, name: v * width + lane})
                nest.add(Store(best.at(v, lane), own, combine="max"))
        with nest.serial("k", self.keys) as key:
            for v, lane in self.each(vectors, width):
                own = substitute(mask, {KEY: key, name: v * width + lane})
                least = apply("sub", best.at(v, lane), Const(NEGLIGIBLE, self.dtype))
                old = first.at(v, lane), end.at(v, lane)
                new: list[Value] = [apply("min", old[0], IndexValue(key, index))]
                new.append(IndexValue(key + 1, index))
                pairs = zip(old, new, strict=True)
                kept = [apply("select", apply("lt", own, least), *pair) for pair in pairs]
                nest.add(Store.of(old, together(kept)))
        self.clear(reach)
        with nest.serial("v", vectors) as v, nest.serial("l", width) as lane:
            self.widen(reach, *(cast(each.at(v, lane), DType.INT64) for each in (first, end)))

    def clear(self, reach: Reach) -> None:
        self.nest.add(Store.of([reach.first, reach.end], together([whole(self.keys), whole(0)])))

    def widen(self, reach: Reach, first: Value, end: Value) -> None:
        both = apply("min", reach.first, first), apply("max", reach.end, end)
        self.nest.add(Store.of([reach.first, reach.end], together(both)))

    def band_of(self, at: Point, inner: Mapping[str, Index]) -> tuple[Value, Value]:
        """The reach by position of the queries `at` a place, while the `inner` loops run."""
        first, end = whole(0), whole(self.keys)
        for margin in self.band:
            most = margin.substitute({**at, KEY: 0}).bounds(inner)[1]
            if margin.step(KEY) < 0:
                end = apply("min", end, whole(most + 1))
            else:
                first = apply("max", first, whole(-most))
        return first, end

    def start(self, peak: Load, total: Load) -> None:
        """The peak is finite, so that a query which has seen only -inf has exponentials of zero."""
        values = Const(self.dtype.least, self.dtype), self.zero
        self.nest.add(Store.of([peak, total], together(values)))

    def step(
        self, scores: Buffer, state: Sequence[Buffer], slot: Sequence[Index], count: Value
    ) -> Buffer:
        """Turn `count` scores into exponentials, and add them to a slot of the peaks and totals.

        Returns the factors by which the earlier sums fade.
        """
        nest, (block, vectors, _) = self.nest, scores.shape
        top, part, fade = (
            nest.buffer(name, self.dtype, vectors, self.lanes) for name in ("top", "part", "fade")
        )
        for place in self.each(vectors):
            start = together([state[0].at(*slot, *place), self.zero])
            nest.add(Store.of([top.at(*place), part.at(*place)], start))
        with nest.serial("k", block, count) as key:
            for place in self.each(vectors):
                # This is one instruction. It skips a NaN, which reaches the total all the same.
                score, old = scores.at(key, *place), top.at(*place)
                nest.set(old, apply("select", apply("gt", score, old), score, old))
        with nest.serial("k", block, count) as key:
            for place in self.each(vectors):
                power = exponential(scores.at(key, *place), top.at(*place))
                both = power, apply("add", part.at(*place), power)
                nest.add(Store.of([scores.at(key, *place), part.at(*place)], together(both)))
        for place in self.each(vectors):
            peak, total = (each.at(*slot, *place) for each in state)
            factor = exponential(peak, top.at(*place))
            whole_sum = apply("add", apply("mul", total, factor), part.at(*place))
            values = together([factor, top.at(*place), whole_sum])
            nest.add(Store.of([fade.at(*place), peak, total], values))
        return fade

    def store(self, at: Point, mixed: Value, total: Value, *guards: Index) -> None:
        store = Store(self.attention.write, self.attention.finished(mixed, total), guards)
        self.nest.add(store.substitute(dict(at)))


def exponential(score: Value, peak: Value) -> Value:
    """exp(score - peak). A power of 2 is cheaper, and as exact where the result is not tiny."""
    return apply("exp2", apply("mul", apply("sub", score, peak), Const(1 / log(2), score.dtype)))


def _choice(guards: Sequence[Index], then: Value, otherwise: Value) -> Value:
    zero = Const(0, DType.INT32)
    tests = (apply("ge", IndexValue(guard, DType.INT32), zero) for guard in guards)
    return apply("select", reduce(lambda a, b: apply("and", a, b), tests), then, otherwise)


def _without_a_branch(node: Value) -> Value:
    """A selection by index as one by data, which is done for all lanes at once."""
    if isinstance(node, Select) and all(load.buffer.name == DOT for load in accesses(node)):
        return _choice(node.guards, node.then, node.otherwise)
    return node
