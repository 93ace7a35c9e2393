"""Find, by data flow alone, the GPU kernel that does the work of each of our nodes.

Decomposing, fusing and recomputing change nearly every node, but not the inputs, the products, or
which of them feed which. So those are matched first, and any other node is known by where it lies
between them. A set of inputs or products is an integer, with a bit for each place in the evidence.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tuner.training.evidence.flow import Evidence, FlowNode, Role


class _Upstream(NamedTuple):
    """What reaches a node through no matched product.

    `reductions` is the most on any way there, of those in the node's own direction.
    """

    products: int = 0
    inputs: int = 0
    reductions: int = 0
    backward: bool = False


class _Site(NamedTuple):
    """Where a node lies. `progress` is the share of the reductions around it that come before."""

    backward: bool
    before: int
    after: int
    inputs: int
    elements: int
    reduces: bool
    progress: float


def align(ours: Sequence[FlowNode], evidence: Evidence) -> list[int | None]:
    """For each of our nodes, a position in `evidence.kernels`.

    None for inputs, products and what has no counterpart. Where the GPU spreads a node's work over
    several kernels, it is the one that does most of it, or else the first.
    """
    matches = _match_products(ours, evidence.nodes)
    first: dict[int, int] = {}
    for position, kernel in enumerate(evidence.kernels):
        for at in kernel.nodes:
            first.setdefault(at, position)
    kernels = defaultdict[_Site, list[int | None]](list)
    for at, site in _sites(evidence.nodes, {at: at for at in matches.values()}).items():
        kernels[site].append(first.get(at))
    near = defaultdict[tuple[bool, int], list[_Site]](list)
    for site in kernels:
        for landmark in {*_landmarks(site), site.inputs.bit_length()}:
            near[site.backward, landmark].append(site)

    def choose(site: _Site) -> int | None:
        others = {other for each in _landmarks(site) for other in near[site.backward, each]}
        if not site.before | site.after | site.inputs:
            others = {other for other in others if other.elements == site.elements}
        distances = {other: _distance(site, other) for other in others}
        least = min(distances.values(), default=0)
        nearest = (other for other in others if distances[other] == least)
        votes = Counter(each for other in nearest for each in kernels[other] if each is not None)
        return min(votes, key=lambda each: (-votes[each], each), default=None)

    sites = _sites(ours, matches)
    chosen = {site: choose(site) for site in set(sites.values())}
    return [chosen[sites[at]] if at in sites else None for at in range(len(ours))]


def _match_products(ours: Sequence[FlowNode], theirs: Sequence[FlowNode]) -> dict[int, int]:
    """Match our products to theirs in order, so that what feeds a product is matched first.

    Twins pair off in order. Two of ours may share one of theirs, which was a common subexpression.
    """
    candidates = defaultdict[tuple[bool, int], dict[int, int]](dict)
    passed: list[_Upstream] = []
    for at, node in enumerate(theirs):
        if node.role is Role.PRODUCT:
            candidates[node.backward, node.elements][at] = _operands(node, passed)
        passed.append(_passed_on(at, node, passed, at if node.role is Role.PRODUCT else None))
    matches: dict[int, int] = {}
    taken, passed = set[int](), []
    for at, node in enumerate(ours):
        if node.role is Role.PRODUCT:
            operands = _operands(node, passed)
            ranks = [
                ((operands ^ others).bit_count(), place in taken, place)
                for place, others in candidates[node.backward, node.elements].items()
                if operands & others or operands == others
            ]
            if ranks:
                matches[at] = min(ranks)[-1]
                taken.add(matches[at])
        passed.append(_passed_on(at, node, passed, matches.get(at)))
    return matches


def _operands(node: FlowNode, passed: Sequence[_Upstream]) -> int:
    """The products behind each operand, or else its inputs.

    The graphs disagree on the inputs that join along the way: a bias may leave its product.
    """
    return _union(passed[at].products or passed[at].inputs for at in node.reads)


def _passed_on(
    at: int, node: FlowNode, passed: Sequence[_Upstream], match: int | None
) -> _Upstream:
    if node.role is Role.INPUT:
        return _Upstream(inputs=1 << at)
    if match is not None:
        return _Upstream(products=1 << match)
    reads = [passed[each] for each in node.reads]
    done = max((each.reductions for each in reads if each.backward == node.backward), default=0)
    return _Upstream(
        _union(each.products for each in reads),
        _union(each.inputs for each in reads),
        done + node.reduces,
        node.backward,
    )


def _sites(nodes: Sequence[FlowNode], matches: Mapping[int, int]) -> dict[int, _Site]:
    """The sites of the nodes that are neither inputs nor products."""
    passed: list[_Upstream] = []
    for at, node in enumerate(nodes):
        passed.append(_passed_on(at, node, passed, matches.get(at)))
    sites, after, to_come = {}, [0] * len(nodes), [0] * len(nodes)
    for at, node in reversed(list(enumerate(nodes))):
        if node.role is Role.OTHER:
            before, inputs, done, _ = passed[at]
            progress = (done - node.reduces / 2) / max(done + to_come[at], 1)
            sites[at] = _Site(
                node.backward, before, after[at], inputs, node.elements, node.reduces, progress
            )
        if at in matches:
            after[at], to_come[at] = 1 << matches[at], 0
        # Which forward values the backward reads is each compiler's own choice.
        for read in node.reads:
            if nodes[read].backward == node.backward:
                after[read] |= after[at]
                to_come[read] = max(to_come[read], to_come[at] + node.reduces)
    return sites


def _landmarks(site: _Site) -> list[int]:
    """The last product before and the first after, or else the last input.

    A counterpart shares one. They count from 1, and the product after is negative.
    """
    products = [site.before.bit_length(), -(site.after & -site.after).bit_length()]
    return [each for each in products if each] or [site.inputs.bit_length()]


def _distance(ours: _Site, theirs: _Site) -> float:
    """How far apart two sites are. Products are counted, and not taken as a share of all.

    That is because a residual stream gathers one product for every layer.
    """
    strays = (ours.before ^ theirs.before).bit_count() + (ours.after ^ theirs.after).bit_count()
    inputs = (ours.inputs ^ theirs.inputs).bit_count()
    return (
        2 * strays
        + 1.5 * (ours.elements != theirs.elements)
        + (ours.reduces != theirs.reduces)
        + inputs / max((ours.inputs | theirs.inputs).bit_count(), 1)
        + 2 * abs(ours.progress - theirs.progress)
    )


def _union(sets: Iterable[int]) -> int:
    union = 0
    for each in sets:
        union |= each
    return union
