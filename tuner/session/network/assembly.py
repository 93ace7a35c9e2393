"""Assemble a network from its tasks' programs: link them, plan the memory, and pack the weights."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest
from typing import NamedTuple

from measure.cpu.builders import Builders
from nltsp.errors import InputError
from nltsp.ir.nest import Nest
from nltsp.ir.program import Program
from nltsp.ir.sizes import Point
from nltsp.ir.target import Target
from nltsp.runtime.arrays import Array
from nltsp.runtime.cpu.call import BoundPlan, Callee
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.library import Addresses, Library, open_library
from nltsp.runtime.plan import Plan
from tuner.session.memory.layout import ArenaLayout
from tuner.session.network.linking import Layout, Routine, link
from tuner.session.network.part import Subgraph


class Branch(NamedTuple):
    """A task's program, which runs at the sizes where none of `when` is negative."""

    program: Program
    when: tuple[int, ...] = ()


# The branches of each task, by its SPEC.
Programs = Mapping[str, Sequence[Branch]]
# The plan of each program as an operator, which is one call.
Kernels = Mapping[Program, Plan]


@dataclass(frozen=True)
class Assembly:
    """A linked library, with a network and an arena's layout for each part.

    At any one size, a network has one call for each of its part's layers.
    """

    library: bytes
    networks: Sequence[BoundPlan]
    kernels: Kernels
    layouts: Sequence[Layout]

    @property
    def weights_bytes(self) -> int:
        return sum(tensor.size_bytes for each in self.networks for tensor in each.plan.weights)

    def peak_bytes(self, threads: int) -> int:
        return max(network.plan.peak_bytes(threads) for network in self.networks)

    def at(self, points: Sequence[Point]) -> "Assembly":
        """Each network for one size alone."""
        networks = [
            Callee(Library(n.library.handle, n.plan.at(point))).with_weights(*n.kept.values())
            if point
            else n
            for n, point in zip(self.networks, points, strict=True)
        ]
        layouts = [layout.at(point) for layout, point in zip(self.layouts, points, strict=True)]
        return Assembly(self.library, networks, self.kernels, layouts)


@dataclass(frozen=True)
class LinkedNetwork:
    """One of an assembly's networks at one size, in the form that a check takes."""

    network: BoundPlan
    layout: Layout

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        results = self.network(*inputs)
        return results if isinstance(results, tuple) else [results]

    def up_to_its_checks(self, *inputs: Array) -> Sequence[Array]:
        """Raise as a call would. It runs only the layers that it must, so has no results."""
        plan, addresses = self.network.plan, Addresses(self.blocks(inputs))
        flags = {check.place for check in plan.checks}
        ends = [at for at, call in enumerate(plan.calls, 1) if not flags.isdisjoint(call.arguments)]
        self.network.library.bound(plan.calls[: max(ends, default=0)], addresses)()
        for check in plan.checks:
            if ctypes.c_int32.from_address(addresses.of(check.place)).value:
                raise InputError(check.message)
        return ()

    def blocks(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return self.network.arrays(inputs)

    def run_layer(self, position: int, blocks: Mapping[str, Array]) -> None:
        self.network.library.bound([self.network.plan.calls[position]], Addresses(blocks))()


def assemble(
    parts: Sequence[Subgraph],
    programs: Programs,
    builders: Builders,
    target: Target,
    promised: Sequence[ArenaLayout] = (),
) -> Assembly:
    """Link the programs, and make each part a network. They must fit any `promised` layouts."""
    distinct = [*dict.fromkeys(b.program for branches in programs.values() for b in branches)]
    library, plans = builders.library(distinct)
    handle, kernels = open_library(library, target), dict(zip(distinct, plans, strict=True))
    networks, layouts = list[BoundPlan](), list[Layout]()
    routines = _routines(programs, kernels, handle)
    for part, before in zip_longest(parts, promised):
        plan, weights, layout = link(part, routines, before)
        layouts.append(layout)
        networks.append(Callee(Library(handle, plan)).with_weights(weights))
    return Assembly(library, networks, kernels, layouts)


def _routines(programs: Programs, kernels: Kernels, handle: Handle) -> dict[str, list[Routine]]:
    def routine(program: Program, when: tuple[int, ...]) -> Routine:
        packing = program.setup if isinstance(program, Nest) else ()
        return Routine(kernels[program], when, packing, Library(handle, kernels[program]).pack)

    return {spec: [*starmap(routine, branches)] for spec, branches in programs.items()}
