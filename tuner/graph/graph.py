"""A network: stages in an order that can run, each with one result.

A buffer is known by its name. A load may see it in any shape of the same size, so a reshape costs
nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from nltsp.ir.algorithm import Stage
from nltsp.ir.sizes import size_of
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Array
from nltsp.runtime.plan import Cache
from nltsp.runtime.ranges import NO_RANGES, Ranges
from tuner.workloads.workload import Irregular


@dataclass(frozen=True, eq=False)
class Opaque:
    """A call, on the graph's buffers, of a function that stages cannot express, such as a scan."""

    function: Irregular
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]

    @property
    def reads(self) -> frozenset[str]:
        return frozenset(buffer.name for buffer in self.inputs)

    @property
    def dimensions(self) -> tuple[str, ...]:
        from nltsp.codegen.tir_sizes import sizes_taken  # It loads TVM, which takes seconds.

        return tuple(sizes_taken(self.function.func))


Node = Stage | Opaque


def written(node: Node) -> tuple[Buffer, ...]:
    return node.outputs if isinstance(node, Opaque) else (node.buffer,)


@dataclass(frozen=True)
class Graph:
    """A network's nodes, in an order that can run. Each output has a stage of its own.

    `labels` has the user's name for a buffer.
    Each of `checks` is one int32 that is not zero after a wrong call, and the message for that.
    If it `finds_small`, its layers say which of their weights no two products can saturate with.
    `ranges` has the dimensions that any extent may depend on.
    The stage of one of the `caches` has only its new tokens, and readers see them after the past.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, Array]
    labels: Mapping[str, str]
    checks: Mapping[str, str]
    ranges: Ranges = NO_RANGES
    finds_small: bool = False
    caches: tuple[Cache, ...] = ()

    @property
    def results(self) -> frozenset[str]:
        return frozenset([*(buffer.name for buffer in self.outputs), *self.checks])

    @cached_property
    def stored(self) -> frozenset[str]:
        """The buffers that must be whole in memory, and so are computed inside no other stage."""
        return self.results.union(*(n.tables for n in self.nodes if isinstance(n, Stage)))

    def past_bytes(self, name: str) -> int:
        """How much of a buffer is filled before a call. It is 0 unless the buffer is a cache."""
        pasts = {cache.past for cache in self.caches if cache.present == name}
        return sum(size_of(past.size_bytes) for past in self.inputs if past.name in pasts)

    def label(self, name: str) -> str:
        """The user's name for a buffer. One that was derived from `t1` is named `t1.something`."""
        return self.labels.get(name.partition(".")[0], "")

    def unused(self, name: str) -> str:
        """A free buffer name that starts with `name`. The same pass may have run before."""
        return self.unused(f"{name}_") if name in self._names else name

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset([*self.constants, *(b.name for n in self.nodes for b in written(n))])

    def elementwise(self) -> dict[str, Stage]:
        """The stages that reduce nothing, by name."""
        return {n.name: n for n in self.nodes if isinstance(n, Stage) and not n.reduce}

    def having(self, nodes: Iterable[Node]) -> Graph:
        """The graph with these nodes, without those whose results nothing needs."""
        needed, kept = set(self.results), list[Node]()
        for node in reversed(list(nodes)):
            if any(buffer.name in needed for buffer in written(node)):
                needed |= node.reads
                kept.append(node)
        constants = {name: array for name, array in self.constants.items() if name in needed}
        return replace(self, nodes=tuple(reversed(kept)), constants=constants)

    def replacing(self, changed: Mapping[str, Iterable[Node]]) -> Graph:
        """The graph with other nodes in the place of the stages that have these names."""
        return self.having(
            each
            for node in self.nodes
            for each in (changed.get(node.name, [node]) if isinstance(node, Stage) else [node])
        )

    def readers(self) -> defaultdict[str, set[int]]:
        """For each buffer, the positions of the nodes that read it."""
        found = defaultdict[str, set[int]](set)
        for at, node in enumerate(self.nodes):
            for name in node.reads:
                found[name].add(at)
        return found
