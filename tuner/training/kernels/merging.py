"""Merge formulas that go over the same data into one part, which then loads it once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations

from nltsp.ir.index import Index
from tuner.training.kernels.part import FusedKernel, strides
from tuner.training.kernels.terms import Terms


@dataclass(frozen=True)
class PartFormula:
    """`seen` has the buffer and address of each value that it loads or computes."""

    part: FusedKernel
    seen: tuple[tuple[int, Index], ...]

    def spanning(self) -> dict[tuple[int, int], Index]:
        """The addresses that tell all its points apart, by buffer and offset."""
        names = {name for name, _ in self.part.axes}
        return {(b, at.offset): at for b, at in self.seen if names and at.names == names}


def merged(formulas: Sequence[PartFormula], sums_apart: bool) -> list[FusedKernel]:
    found: list[PartFormula] = []
    for formula in formulas:
        for other in list(found):
            if both := _merge(other, formula, sums_apart):
                found.remove(other)
                formula = both
        found.append(formula)
    return [_tidied(formula.part) for formula in found]


def _merge(first: PartFormula, second: PartFormula, sums_apart: bool) -> PartFormula | None:
    ours, theirs = first.spanning(), second.spanning()
    if not (key := next((key for key in ours if key in theirs), None)):
        return None
    pairs = (first, ours[key]), (second, theirs[key])
    cuts = {s * n for f, at in pairs for name, s in strides(at) for n in (1, f.part.extents[name])}
    one, other = (_by_strides(formula, address, cuts) for formula, address in pairs)
    if not (one and other) or dict((a := one.part).axes) != dict((b := other.part).axes):
        return None
    if any(x and y and x != y for x, y in ((a.inner, b.inner), (a.summed, b.summed))):
        return None
    inner, summed = a.inner | b.inner, a.summed | b.summed
    if a.depth != b.depth or (sums_apart and bool(a.summed) != bool(b.summed)):
        return None
    terms, writes = Terms(), []
    for part in (a, b):
        moved = terms.take(part.terms, [write.term for write in part.writes])
        writes += [replace(w, term=at) for w, at in zip(part.writes, moved, strict=True)]
    rest = inner, summed, a.depth, a.programs or b.programs
    part = FusedKernel(a.axes, tuple(terms.terms), tuple(writes), *rest)
    # Partial sums are taken as whole rows go by, and the cube has one product at a time.
    if summed and inner and (summed <= inner or len(_tidied(part).inner) > 1):
        return None
    if sum(term.kind == "dot" for term in part.terms) > 1:
        return None
    return PartFormula(part, tuple(dict.fromkeys(one.seen + other.seen)))


def _by_strides(formula: PartFormula, address: Index, cuts: set[int]) -> PartFormula | None:
    """With axes that are split at the cuts, and named for their strides in the address."""
    values, extents = dict[str, Index](), dict[str, int]()
    for name, stride in strides(address):
        own = sorted(cut for cut in cuts if stride <= cut <= stride * formula.part.extents[name])
        if any(high % low or f"s{low}" in extents for low, high in pairwise(own)):
            return None
        extents |= {f"s{low}": high // low for low, high in pairwise(own)}
        values[name] = sum((Index.of(f"s{low}") * (low // stride) for low in own[:-1]), Index())
    seen = tuple((buffer, at.substitute(values)) for buffer, at in formula.seen)
    return PartFormula(formula.part.substituted(values, extents), seen)


def _tidied(part: FusedKernel) -> FusedKernel:
    """Axes that run on in memory become one. They are then named in the order of their strides."""
    indices = [*(access.address for access in part.accesses), *(t.index for t in part.terms)]
    steps = [dict(strides(index)) for index in indices]
    extents = dict(part.axes)
    for outer, inner in permutations(extents, 2):
        alike = all((outer in names) == (inner in names) for names in (part.inner, part.summed))
        if alike and all(s.get(outer, 0) == s.get(inner, 0) * extents[inner] for s in steps):
            extents[inner] *= extents.pop(outer)
            return _tidied(part.substituted({outer: Index()}, extents))
    order = sorted(
        extents, key=lambda name: [-s.get(name, 0) for s in sorted(steps, key=len)[::-1]]
    )
    names = {name: f"a{at}" for at, name in enumerate(order)}
    values = {old: Index.of(new) for old, new in names.items()}
    return part.substituted(values, {new: extents[old] for old, new in names.items()})
