"""Merge formulas that go over the same data into one kernel, which then loads that data once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, permutations

from nltsp.ir.index import Index
from tuner.backends.ascend.fused.group import StageGroup, strides
from tuner.training.kernels.fused_kernel import FusedKernel, number_of
from tuner.training.kernels.values import NewAxes, StageBuilder


@dataclass(frozen=True, eq=False)
class KernelDraft:
    """The stages of a kernel that may yet be merged with another.

    `seen` has the buffer and address of each value that they load or compute.
    """

    group: StageGroup
    seen: tuple[tuple[int, Index], ...]

    @cached_property
    def reads(self) -> set[int]:
        return {number_of(load.buffer) for load in self.group.loads}

    @cached_property
    def spanning(self) -> dict[tuple[int, int], Index]:
        """The addresses that differ at every point of the draft, by buffer and offset."""
        names = {*self.group.axes}
        return {(b, at.offset): at for b, at in self.seen if names and at.names == names}


def merged(drafts: Sequence[KernelDraft], programs: int, sums_apart: bool) -> list[FusedKernel]:
    found: list[KernelDraft] = []
    for draft in drafts:
        for other in list(found):
            if both := _merge(other, draft, sums_apart):
                found.remove(other)
                draft = both
        found.append(draft)
    return [FusedKernel.of(each.group, _tidy_axes(each.group), programs) for each in found]


def _merge(first: KernelDraft, second: KernelDraft, sums_apart: bool) -> KernelDraft | None:
    a, b = first.group, second.group
    if not (key := next((key for key in first.spanning if key in second.spanning), None)):
        return None
    pairs = (a, first.spanning[key]), (b, second.spanning[key])
    cuts = {
        s * n for group, at in pairs for name, s in strides(at) for n in (1, group.extents[name])
    }
    one, other = (_by_strides(group, address, cuts) for group, address in pairs)
    if not (one and other) or one.extents != other.extents:
        return None
    inners = one.moved(a.inner), other.moved(b.inner)
    sums = one.moved(a.summed), other.moved(b.summed)
    if any(x and y and x != y for x, y in (inners, sums)):
        return None
    if sums_apart and bool(a.summed) != bool(b.summed):
        return None
    builder = StageBuilder(one.extents)
    group = builder.group([*builder.take(a, one), *builder.take(b, other)])
    # Partial sums are taken as whole rows go by, and the cube has one product at a time.
    summed, inner = group.summed, group.inner
    if summed and inner and (summed <= inner or len(_tidy_axes(group).moved(inner)) > 1):
        return None
    if group.on_cube and len(group.reductions) > 1:
        return None
    seen = [
        (buffer, at.substitute(axes.old))
        for draft, axes in ((first, one), (second, other))
        for buffer, at in draft.seen
    ]
    return KernelDraft(group, tuple(dict.fromkeys(seen)))


def _by_strides(group: StageGroup, address: Index, cuts: set[int]) -> NewAxes | None:
    """Axes that are split at the cuts, and named for their strides in the address."""
    old, extents = dict[str, Index](), dict[str, int]()
    for name, stride in strides(address):
        own = sorted(cut for cut in cuts if stride <= cut <= stride * group.extents[name])
        if any(high % low or f"s{low}" in extents for low, high in pairwise(own)):
            return None
        extents |= {f"s{low}": high // low for low, high in pairwise(own)}
        old[name] = sum((Index.of(f"s{low}") * (low // stride) for low in own[:-1]), Index())
    return NewAxes(extents | _depth(group), old)


def _tidy_axes(group: StageGroup) -> NewAxes:
    """Merge axes that are contiguous in memory, and name all in the order of their strides."""
    steps = [dict(strides(index)) for index in group.indices]
    extents = {name: group.extents[name] for name in group.axes}

    def runs_on(outer: str, inner: str) -> bool:
        alike = all((outer in names) == (inner in names) for names in (group.inner, group.summed))
        return alike and all(s.get(outer, 0) == s.get(inner, 0) * extents[inner] for s in steps)

    while pair := next((pair for pair in permutations(extents, 2) if runs_on(*pair)), None):
        outer, inner = pair
        extents[inner] *= extents.pop(outer)
        steps = [{name: step for name, step in s.items() if name != outer} for s in steps]
    longest_first = sorted(steps, key=len)[::-1]
    order = sorted(extents, key=lambda name: [-s.get(name, 0) for s in longest_first])
    names = {name: f"a{at}" for at, name in enumerate(order)}
    old = {name: Index.of(names.get(name, 0)) for name in group.axes}
    return NewAxes({new: extents[name] for name, new in names.items()} | _depth(group), old)


def _depth(group: StageGroup) -> dict[str, int]:
    return {group.depth: group.extents[group.depth]} if group.depth else {}
