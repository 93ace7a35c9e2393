"""A part: one loop nest of a fused kernel, before it is tiled. A launch runs one or several."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index

# The axis of a product's sum, and the number of the program that takes a partial sum.
DEPTH, PROGRAM = "k", "p"
REDUCING = {"sum": "add", "amax": "max", "amin": "min"}
# So many elements of half precision fill a line of the L2.
_SHORT_RUN = 256


@dataclass(frozen=True)
class PartAccess:
    buffer: int
    dtype: str
    address: Index


@dataclass(frozen=True)
class PartTerm:
    """A float32 value. `args` are the positions of earlier terms, and truth is 1 or 0.

    A `load` has an `access`, an `iota` an `index`, and a `number` a `number`. The kinds in
    `REDUCING` run over the part's inner axes, and a `dot` over `DEPTH`.
    """

    kind: str
    args: tuple[int, ...] = ()
    access: PartAccess | None = None
    index: Index = Index()  # noqa: RUF009
    number: float = 0.0


@dataclass(frozen=True)
class Write:
    """One that is `partial` has the sum over the `summed` axes, of one program's share."""

    term: int
    access: PartAccess
    partial: bool = False


@dataclass(frozen=True)
class FusedKernel:
    """`axes` have their extents, and `depth` is that of `DEPTH`. `programs` take partial sums."""

    axes: tuple[tuple[str, int], ...]
    terms: tuple[PartTerm, ...]
    writes: tuple[Write, ...]
    inner: frozenset[str] = frozenset()
    summed: frozenset[str] = frozenset()
    depth: int = 0
    programs: int = 0

    @cached_property
    def extents(self) -> dict[str, int]:
        return dict(self.axes) | {DEPTH: self.depth, PROGRAM: self.programs}

    @property
    def size(self) -> int:
        return prod(extent for _, extent in self.axes)

    @cached_property
    def loads(self) -> list[PartAccess]:
        return [term.access for term in self.terms if term.access]

    @cached_property
    def accesses(self) -> list[PartAccess]:
        return [*self.loads, *(write.access for write in self.writes)]

    @cached_property
    def buffers(self) -> list[int]:
        return list(dict.fromkeys(access.buffer for access in self.accesses))

    @cached_property
    def reads(self) -> set[int]:
        return {access.buffer for access in self.loads}

    @cached_property
    def made(self) -> set[int]:
        return {write.access.buffer for write in self.writes}

    @cached_property
    def along(self) -> list[frozenset[str]]:
        """The axes that each term depends on."""
        found: list[frozenset[str]] = []
        for term in self.terms:
            names = (term.access.address if term.access else term.index).names
            gone = self.inner if term.kind in REDUCING else {DEPTH} if term.kind == "dot" else ()
            found.append(names.union(*(found[at] for at in term.args)).difference(gone))
        return found

    @property
    def shared(self) -> str:
        """The axis that the programs share out: the longest, unless that cuts runs too short."""
        names = sorted(self.summed - self.inner)
        runs = {name for x in self.loads for name, step in strides(x.address) if step == 1}
        least = {name: self.programs * (_SHORT_RUN if name in runs else 0.5) for name in names}
        return max(names, key=lambda name: (self.extents[name] >= least[name], self.extents[name]))

    def count(self, access: PartAccess) -> int:
        return prod(self.extents[name] for name in access.address.names)

    def size_bytes(self, access: PartAccess) -> int:
        return self.count(access) * DType(access.dtype).item_bytes

    def changed(
        self, change: Callable[[PartAccess], PartAccess], index: Callable[[Index], Index]
    ) -> FusedKernel:
        terms = [
            replace(term, access=term.access and change(term.access), index=index(term.index))
            for term in self.terms
        ]
        writes = [replace(write, access=change(write.access)) for write in self.writes]
        return replace(self, terms=tuple(terms), writes=tuple(writes))

    def renumbered(self, number: Callable[[int], int]) -> FusedKernel:
        return self.changed(lambda a: replace(a, buffer=number(a.buffer)), lambda index: index)

    def substituted(self, values: Mapping[str, Index], extents: Mapping[str, int]) -> FusedKernel:
        """With other axes, in terms of which `values` gives those of today."""

        def moved(names: frozenset[str]) -> frozenset[str]:
            return frozenset(n for old in names for n in values.get(old, Index.of(old)).names)

        part = self.changed(
            lambda access: replace(access, address=access.address.substitute(values)),
            lambda index: index.substitute(values),
        )
        sets = {"inner": moved(self.inner), "summed": moved(self.summed)}
        return replace(part, axes=tuple(extents.items()), **sets)  # type: ignore[arg-type]

    @cached_property
    def plain(self) -> FusedKernel:
        """With each buffer numbered by its place in `buffers`. Like parts are then equal."""
        return self.renumbered(self.buffers.index)

    @cached_property
    def fingerprint(self) -> str:
        own = self.plain
        sets = sorted(own.inner), sorted(own.summed)
        text = repr((own.axes, own.terms, own.writes, sets, own.depth, own.programs))
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def share_of(extent: int, programs: int) -> int:
    """How much of an axis each program takes, rounded up so that some tiles divide it."""
    unit = 1 << max((extent // programs // 16).bit_length() - 1, 0)
    return ceil(extent / programs / unit) * unit


def strides(index: Index) -> Iterator[tuple[str, int]]:
    return ((str(names[0]), weight) for names, weight in index.terms if names)
