"""The chunks of keys that a block of queries needs, by the masks that depend on position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, Until
from nltsp.ir.values.nodes import IndexValue
from tuner.algorithms.attention.definition import KEY


@dataclass(frozen=True)
class KeyWalk:
    """A block's way through the keys, a `chunk` at a time.

    A key is hidden where one of the `margins` is negative. Those depend on `KEY`, and on loops
    with these `extents` that run over the block's queries.
    """

    stage: str
    margins: Sequence[Index]
    extents: Mapping[str, Index]
    chunk: Index

    def turns(self, first: Index, most: Index) -> tuple[For, Index]:
        """The loop over those of `most` chunks from `first` that are needed, and a turn's key."""
        end = first + most
        for margin in self.margins:
            greatest = margin.substitute({KEY: 0}).bounds(self.extents)[1]
            if margin.step(KEY) < 0:
                end = end.min(greatest // self.chunk + 1)
            else:
                first -= (first - -greatest // self.chunk).min(0)
        loop = Until(f"{self.stage}:k.1", most, stop=IndexValue(end - first, DType.INT64))
        return loop, (first + Index.of(loop.var)) * self.chunk

    def at_an_edge(self, start: Index) -> For:
        """The condition that the chunk from `start` may have a key that is hidden from a query."""
        extents = {**self.extents, KEY: self.chunk}
        moved = (margin.substitute({KEY: start + Index.of(KEY)}) for margin in self.margins)
        least = reduce(Index.min, (margin.bounds(extents)[0] for margin in moved))
        return Until(f"{self.stage}:edge", Index.of(1), stop=IndexValue(-least, DType.INT64))
