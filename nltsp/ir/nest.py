"""The loop nest that an algorithm's steps produce.

With holes in its extents it stands for a whole sketch. With the holes filled it is the program
that a device builds.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from itertools import pairwise

from nltsp.ir.index import Index
from nltsp.ir.sizes import Point, is_sure, marked
from nltsp.ir.values.nodes import Buffer, IndexValue, Load, Select, Value, apply
from nltsp.ir.values.queries import accesses, loads, non_address_indices
from nltsp.ir.values.rewriting import rewrite, substitute, substitute_all, substitute_load

BLOCKS, THREADS = "blockIdx.x", "threadIdx.x"


class LoopKind(StrEnum):
    SERIAL = "for"
    PARALLEL = "parallel"
    UNROLL = "unroll"
    VECTOR = "vector"
    TENSOR = "tensor"  # one dimension of a block that a single instruction handles
    THREAD = "thread"  # bound to a GPU's blocks or threads


@dataclass(frozen=True)
class Prefetch:
    """A prefetch of a buffer that is read in order, `ahead_bytes` ahead. Zero means none."""

    buffer: str
    ahead_bytes: Index


@dataclass(frozen=True)
class Store:
    """A statement: `write = value`, or `write = combine(write, value)`, if no guard is negative.

    A store with `more_writes` has `Several` values and no `combine`. All the values are computed
    before any is stored, so each may read what the others overwrite.
    An `intrinsic` names the instruction that does the statement with the two loops around it.
    """

    write: Load
    value: Value
    guards: tuple[Index, ...] = ()
    combine: str | None = None
    prefetch: Prefetch | None = None
    more_writes: tuple[Load, ...] = ()
    intrinsic: str = ""

    @staticmethod
    def of(writes: Sequence[Load], value: Value, guards: tuple[Index, ...] = ()) -> Store:
        return Store(writes[0], value, guards, more_writes=tuple(writes[1:]))

    @property
    def writes(self) -> tuple[Load, ...]:
        return self.write, *self.more_writes

    @property
    def stored(self) -> Value:
        """The whole right-hand side, including `combine`."""
        return apply(self.combine, self.write, self.value) if self.combine else self.value

    def substitute(self, values: dict[str, Index]) -> Store:
        write, value = substitute_load(self.write, values), substitute(self.value, values)
        prefetch = None
        if self.prefetch and (ahead := self.prefetch.ahead_bytes.substitute(values)).terms:
            prefetch = Prefetch(self.prefetch.buffer, ahead)
        more = tuple(substitute_load(each, values) for each in self.more_writes)
        guards = substitute_all(self.guards, values)
        return Store(write, value, guards, self.combine, prefetch, more, self.intrinsic)


@dataclass(frozen=True)
class For:
    """A loop from zero. `var` is `stage:name`, so that no loop hides another or a hole.

    Loops of the kind `THREAD` with the same `binding` are fused into one.
    """

    var: str
    extent: Index
    kind: LoopKind = LoopKind.SERIAL
    body: tuple[Node, ...] = ()
    binding: str = ""

    @property
    def name(self) -> str:
        return self.var.rpartition(":")[2]


@dataclass(frozen=True)
class Until(For):
    """A serial loop that ends early, after `stop` iterations, or at once if that is not positive.

    `stop` is an int64 that may depend on outer loops and on data. A loop tree has the whole
    `extent`. With an extent of 1 the loop is a condition. Only the CPU stops by data: elsewhere
    `stop` is an `IndexValue`, which in Triton must lie from 0 to the extent.
    """

    stop: Value = field(kw_only=True)


Node = For | Store


@dataclass(frozen=True)
class Nest:
    """A loop nest with its arrays: a sketch while it has holes, and a program once they are filled.

    `setup` reads only constants, and runs once for each set of weights. `body` runs on every call.
    `options` are for the device's own compiler.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    setup: tuple[Node, ...]
    body: tuple[Node, ...]
    options: tuple[tuple[str, Index], ...] = ()

    @cached_property
    def _hash(self) -> int:
        return hash(self.__reduce__())

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Nest], tuple[object, ...]]:
        return Nest, tuple(getattr(self, each.name) for each in fields(self))

    def fill(self, decisions: Mapping[str, int]) -> Nest:
        """The program for these decisions, without loops of extent 1 or guards that always hold."""
        values = {name: Index.of(value) for name, value in decisions.items()}
        setup, body = (_fill(nodes, values, {}) for nodes in (self.setup, self.body))
        options = tuple((name, value.substitute(values)) for name, value in self.options)
        return replace(self, setup=setup, body=body, options=options)

    def at(self, point: Point) -> Nest:
        """The program for these sizes alone."""
        inputs, outputs = ((*(b.sized(point) for b in x),) for x in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs, body=at_sizes(self.body, point))


def at_sizes(nodes: tuple[Node, ...], point: Point) -> tuple[Node, ...]:
    """The nodes with these sizes filled in. Unlike `Nest.fill`, it keeps every loop and guard."""
    values = marked(point)
    return tuple(
        node.substitute(values)
        if isinstance(node, Store)
        else replace(_substituted(node, values), body=at_sizes(node.body, point))
        for node in nodes
    )


def _substituted(loop: For, values: dict[str, Index]) -> For:
    loop = replace(loop, stop=substitute(loop.stop, values)) if isinstance(loop, Until) else loop
    return replace(loop, extent=loop.extent.substitute(values))


def stores(nodes: tuple[Node, ...]) -> Iterator[tuple[tuple[For, ...], Store]]:
    """Every statement in order, with the loops around it."""
    for node in nodes:
        if isinstance(node, Store):
            yield (), node
        else:
            for path, store in stores(node.body):
                yield (node, *path), store


def indices_in(nodes: tuple[Node, ...]) -> Iterator[Index]:
    """Every extent, shape, index and guard in the nodes."""
    for node in nodes:
        if isinstance(node, Store):
            for load in (*node.writes, *accesses(node.value)):
                yield from (*load.buffer.shape, *load.index)
            yield from (*node.guards, *non_address_indices(node.value))
        else:
            yield node.extent
            if isinstance(node, Until):
                yield from (i for x in loads(node.stop) for i in (*x.buffer.shape, *x.index))
                yield from non_address_indices(node.stop)
            yield from indices_in(node.body)


def touched(nodes: tuple[Node, ...]) -> dict[str, Buffer]:
    """The buffers read or written, in the order of their first use."""
    found = [*stores(nodes)]
    used = [load for _, store in found for load in (*accesses(store.value), *store.writes)]
    stops = dict.fromkeys(f.stop for path, _ in found for f in path if isinstance(f, Until))
    used += [load for stop in stops for load in loads(stop)]
    return {load.buffer.name: load.buffer for load in used}


def regions(nodes: tuple[Node, ...]) -> list[tuple[Node, ...]]:
    """The top-level nodes in groups, so that nodes that share a private buffer are in one group.

    A stage is one node, unless all of its outer loops had the extent 1.
    """
    private = [{n for n, b in touched((node,)).items() if b.scope != "global"} for node in nodes]
    ends = [
        end
        for end in range(1, len(nodes) + 1)
        if set().union(*private[:end]).isdisjoint(set().union(*private[end:]))
    ]
    return [nodes[start:end] for start, end in pairwise([0, *ends])]


def adjacent(body: tuple[Node, ...], *kinds: LoopKind) -> tuple[list[For], tuple[Node, ...]]:
    """The perfectly nested loops of these kinds that `body` starts with, and what is in them."""
    loops = []
    while len(body) == 1 and isinstance(body[0], For) and body[0].kind in kinds:
        loops.append(body[0])
        body = body[0].body
    return loops, body


def wrap(loops: list[For], *body: Node) -> tuple[Node, ...]:
    """`body` inside the given loops, outermost first."""
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def may_fail(guards: tuple[Index, ...], extents: Mapping[str, Index]) -> tuple[Index, ...]:
    """The guards of a program that are not sure to hold on every iteration."""
    return tuple(guard for guard in guards if not is_sure(guard.bounds(extents)[0]))


def _fill(
    nodes: tuple[Node, ...], values: dict[str, Index], extents: dict[str, Index]
) -> tuple[Node, ...]:
    def prune(value: Value) -> Value:
        if not isinstance(value, Select):
            return value
        guards = may_fail(value.guards, extents)
        return replace(value, guards=guards) if guards else value.then

    filled: list[Node] = []
    for node in nodes:
        if isinstance(node, Store):
            store = node.substitute(values)
            value, guards = rewrite(store.value, prune), may_fail(store.guards, extents)
            filled.append(replace(store, value=value, guards=guards))
            continue
        loop = _substituted(node, values)
        if isinstance(loop, Until) and _never_stops(loop, extents):
            loop = For(loop.var, loop.extent)
        if loop.extent == Index.of(1) and not isinstance(loop, Until):
            filled += _fill(node.body, values | {node.var: Index()}, extents)
        else:
            body = _fill(node.body, values, extents | {node.var: loop.extent})
            filled.append(replace(loop, body=body))
    return tuple(filled)


def _never_stops(loop: Until, extents: Mapping[str, Index]) -> bool:
    stop = loop.stop
    return isinstance(stop, IndexValue) and not may_fail((stop.index - loop.extent,), extents)
