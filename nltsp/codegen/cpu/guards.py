"""Take a program's guards out of its inner loops.

A guard is hoisted to just inside the last loop that it depends on. One that depends on the
unrolled or vector loops of a tile cannot be, so the tile gets a version for each edge, in which
the guard is a constant that the compiler folds. This one mechanism peels the tails of tiles that
do not divide their axis, and skips the padding of a convolution.

Where the edges depend on a call's sizes, a tile that accumulates gets a version for each count of
rows, and a vector that is cut short is masked.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from nltsp.codegen.cpu.tails import MaskedCopy, partial_vector
from nltsp.ir.index import SIZE_MARK, Factor, Index, Number
from nltsp.ir.nest import For, LoopKind, Node, Store, adjacent, may_fail
from nltsp.ir.values.nodes import Const, Select, Value
from nltsp.ir.values.queries import accesses
from nltsp.ir.values.rewriting import rewrite

# Beyond these limits a guard stays where it is, and is tested at run time.
_MAX_VERSIONS = 8
_MAX_ITERATIONS = 1 << 22
_TILE_KINDS = (LoopKind.UNROLL, LoopKind.VECTOR)


@dataclass(frozen=True)
class Repeat:
    """A loop whose guards are resolved. `body` replaces `loop.body`, which is not used."""

    loop: For
    body: tuple[Resolved, ...]


@dataclass(frozen=True)
class Cases:
    """A chain of ifs, which runs the first branch that has no negative guard, if there is one."""

    branches: tuple[tuple[tuple[Index, ...], Resolved], ...]


@dataclass(frozen=True)
class InOrder:
    nodes: tuple[Resolved, ...]


Resolved = Store | Repeat | Cases | InOrder | MaskedCopy


def resolve(nodes: tuple[Node, ...], extents: dict[str, Index]) -> tuple[Resolved, ...]:
    """The same program with no guard left on a `Store`. `extents` are of the loops around it."""
    resolved: list[Resolved] = []
    for node in nodes:
        loops, (first, *others) = adjacent((node,), *LoopKind)
        if isinstance(first, Store) and not others:
            inside = extents | {loop.var: loop.extent for loop in loops}
            stores = _unmasked(_by_vectors(first, loops), loops)
            resolved += [_chain(loops, store, inside) for store in stores]
        else:
            assert isinstance(node, For)
            resolved.append(Repeat(node, resolve(node.body, extents | {node.var: node.extent})))
    return tuple(resolved)


def _by_vectors(store: Store, loops: list[For]) -> Store:
    """Drop the lane from `Select` guards that are uniform over a vector, as in a concatenation."""
    if not loops or loops[-1].kind is not LoopKind.VECTOR:
        return store
    lane, lanes = loops[-1].var, int(loops[-1].extent)

    def whole(guard: Index) -> Index:
        for sign in (1, -1):
            rest = guard - Index.of(lane) * sign
            weights = [weight for _, weight in (rest + (sign < 0)).terms]
            if lane not in rest.names and not any(weight % lanes for weight in weights):
                return rest
        return guard

    def without_lane(value: Value) -> Value:
        if isinstance(value, Select) and not isinstance(value.otherwise, Const):
            return replace(value, guards=tuple(map(whole, value.guards)))
        return value

    return replace(store, value=rewrite(store.value, without_lane))


def _unmasked(store: Store, loops: list[For]) -> list[Store]:
    """Split a store that is padded within a vector into a fill and a narrower copy.

    Both of those vectorise, whereas the padded store would go lane by lane.
    """
    value, lanes = store.value, {loop.var for loop in loops if loop.kind is LoopKind.VECTOR}
    if store.combine or not (isinstance(value, Select) and isinstance(value.otherwise, Const)):
        return [store]
    if all(guard.names.isdisjoint(lanes) for guard in value.guards):
        return [store]
    if store.write.buffer in (load.buffer for load in accesses(value)):
        return [store]  # The fill would overwrite what an update in place has yet to read.
    copy = replace(store, value=value.then, guards=store.guards + value.guards)
    return [replace(store, value=value.otherwise), copy]


def _chain(
    loops: list[For], store: Store, extents: dict[str, Index], tested: tuple[Index, ...] = ()
) -> Resolved:
    """Resolve loops that hold one statement. The `tested` guards are likely to fail in it."""
    inner = {loop.var for loop in loops}
    if ready := tuple(guard for guard in store.guards if guard.names.isdisjoint(inner)):
        return Cases(((ready, _chain(loops, _swap(store, ready, ()), extents, tested)),))
    if not loops:
        return store
    tile = {loop.var for loop in loops if loop.kind in _TILE_KINDS}
    for group in _groups(store.guards, tile):
        outer = frozenset().union(*(guard.names for guard in group)) - tile
        if not outer or not outer.isdisjoint(inner) or group[0] in tested:
            continue
        if not _is_open(group, extents):
            versions = _versions(group, tile, extents)
        elif store.write.buffer in (load.buffer for load in accesses(store.stored)):
            versions, tested = _open_versions(group, loops), tested + group
        else:
            continue
        if edges := [(when, _swap(store, group, left)) for when, left in versions]:
            return Cases(tuple((when, _chain(loops, e, extents, tested)) for when, e in edges))
    if loops[0].kind is LoopKind.VECTOR and store.guards and len(loops) == 1:
        if _is_open(store.guards, extents):
            return _open_lanes(loops[0], store, extents, set(store.guards) <= set(tested))
        return _some_lanes(loops[0], store)
    return Repeat(loops[0], (_chain(loops[1:], store, extents, tested),))


def _is_open(guards: tuple[Index, ...], extents: dict[str, Index]) -> bool:
    """Whether the places where the guards fail depend on a call's sizes."""
    return any(n not in extents or extents[n].names for guard in guards for n in guard.names)


def _open_versions(
    guards: tuple[Index, ...], loops: list[For]
) -> list[tuple[tuple[Index, ...], tuple[Index, ...]]]:
    """As `_versions`, for any sizes. The last version may keep the guards, to test as it runs."""
    tile = {loop.var: loop.extent for loop in loops if loop.kind in _TILE_KINDS}
    whole = tuple(guard.bounds(tile)[0] for guard in guards)
    part = guards[0].part(tile)
    rows = [loop for loop in loops if loop.kind is LoopKind.UNROLL and {loop.var} == part.names]
    if len(guards) > 1 or not (rows and part.is_affine) or (step := -part.step(rows[0].var)) < 0:
        return [(whole, ()), ((Index(),), guards)]
    margins = range(step * (int(rows[0].extent) - 2), -1, -step)
    return [(whole, ()), *(((guards[0] - part - m,), (part + m,)) for m in margins)]


def _open_lanes(loop: For, store: Store, extents: dict[str, Index], is_edge: bool) -> Resolved:
    """A vector loop whose guards depend on a call's sizes. At an edge, few vectors are whole."""
    plain, own = replace(store, guards=()), {loop.var: loop.extent}
    whole = tuple(guard.bounds(own)[0] for guard in store.guards), Repeat(loop, (plain,))
    last = store.guards[0] + Index.of(loop.var)
    is_tail = len(store.guards) == 1 and loop.var not in last.names
    if is_tail and (parts := partial_vector(loop, plain, last, extents)):
        some = (last,), InOrder((*parts[0], Repeat(loop, (parts[1],)), *parts[2]))
        return Cases((some,) if is_edge else (whole, some))
    one_by_one = Repeat(replace(loop, kind=LoopKind.SERIAL), (Cases(((store.guards, plain),)),))
    return Cases((whole, ((Index(),), one_by_one)))


def _swap(store: Store, old: tuple[Index, ...], new: tuple[Index, ...]) -> Store:
    return replace(store, guards=tuple(g for g in store.guards if g not in old) + new)


def _groups(guards: tuple[Index, ...], tile: set[str]) -> list[tuple[Index, ...]]:
    """The tile's guards in groups, so that guards that share an outer loop are in one group."""
    groups: list[tuple[Index, ...]] = []
    for guard in guards:
        if not guard.names.isdisjoint(tile) and guard.part(tile).names <= tile:
            outer = {name for name in guard.names - tile if not name.startswith(SIZE_MARK)}
            linked = [g for g in groups if any(other.names & outer for other in g)]
            groups = [group for group in groups if group not in linked]
            groups.append((*(other for group in linked for other in group), guard))
    return groups


def _versions(
    guards: tuple[Index, ...], tile: set[str], extents: dict[str, Index]
) -> list[tuple[tuple[Index, ...], tuple[Index, ...]]]:
    """Each version of a tile: the condition under which it runs, and the guards left in it."""
    inner = [guard.part(tile) for guard in guards]
    outer = [guard - part for guard, part in zip(guards, inner, strict=True)]
    names = sorted(frozenset().union(*(part.names for part in outer)))
    shape = [int(extents[name]) for name in names]
    if np.prod(shape, dtype=float) > _MAX_ITERATIONS:
        return []
    grid: dict[Factor, Number] = dict(zip(names, np.indices(shape, sparse=True), strict=True))
    # From `clean` up a guard holds all over the tile; below `empty`, nowhere in it.
    clean, empty = np.array([[-int(end) for end in part.bounds(extents)] for part in inner]).T
    margins = np.stack([np.broadcast_to(part.evaluate(grid), shape).ravel() for part in outer], 1)
    margins = np.minimum(margins, clean)
    edges = margins[(margins != clean).any(axis=1) & (margins >= empty).all(axis=1)]
    kinds = [*np.unique(edges, axis=0)]
    if (margins == clean).all(axis=1).any():
        kinds.insert(0, clean)
    if len(kinds) > _MAX_VERSIONS:
        return []
    versions = []
    for kind in kinds:
        when, left = list[Index](), list[Index]()
        for start, part, margin, whole in zip(outer, inner, kind.tolist(), clean, strict=True):
            when += [start - margin] if margin == whole else [start - margin, margin - start]
            left += [] if margin == whole else [part + margin]
        versions.append((may_fail(tuple(when), extents) or (Index(),), tuple(left)))
    return versions


def _some_lanes(loop: For, store: Store) -> Resolved:
    """Narrow a vector loop to the lanes that its guards leave, if those are consecutive."""
    plain = replace(store, guards=())
    if all(guard.names == {loop.var} for guard in store.guards):
        lanes: dict[Factor, Number] = {loop.var: np.arange(int(loop.extent))}
        live = np.flatnonzero(np.min([guard.evaluate(lanes) for guard in store.guards], 0) >= 0)
        if len(live) and live[-1] - live[0] == len(live) - 1:
            shifted = plain.substitute({loop.var: Index.of(loop.var) + int(live[0])})
            kind = LoopKind.VECTOR if len(live) > 1 else LoopKind.SERIAL
            narrow = Repeat(For(loop.var, Index.of(len(live)), kind), (shifted,))
            # The whole vector comes first and is never taken, because the loop tree is read from
            # first branches.
            return Cases((((Index.of(-1),), Repeat(loop, (plain,))), ((Index(),), narrow)))
    return Repeat(loop, (Cases(((store.guards, plain),)),))
