"""Derive a program's plan, which is the same for every device."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from math import prod

from nltsp.ir.index import Index
from nltsp.ir.nest import Nest, Node, indices_in, regions, touched
from nltsp.ir.sizes import dimension, dimensions_of, greatest, indicator, size_of
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Call, Place, Plan, stray_checks


def plan_of(program: Nest) -> Plan:
    """The program's plan, which has a call for each of its `regions`, in their order.

    A code generator may rename the kernels, and adds how its device launches them.
    """
    given = program.inputs + program.outputs
    scratch = tuple(map(Tensor.of, scratch_of(program)))
    return Plan(
        inputs=tuple(map(Tensor.of, program.inputs)),
        outputs=tuple(map(Tensor.of, program.outputs)),
        calls=_calls("nltsp", program.body),
        weights=tuple(Tensor.of(each) for each in arguments(program.setup) if each not in given),
        setup=_calls("nltsp_pack", program.setup),
        scratch=scratch,
        checks=stray_checks(scratch),
        stack_bytes=greatest(0, *(size_of(private_bytes(each)) for each in regions(program.body))),
    )


def branching(branches: Sequence[tuple[Nest, tuple[int, ...]]], plans: Mapping[Nest, Plan]) -> Plan:
    """One plan that runs each program at the sizes where none of its margins is negative.

    Programs that pack their weights alike read one copy, and all of them share their scratch.
    """
    packers = {program.setup: program for program, _ in reversed(branches)}
    weights, setup, calls = list[Tensor](), list[Call](), list[Call]()
    needs = defaultdict[str, list[tuple[Tensor, int]]](list)
    for program, when in branches:
        plan, number = plans[program], [*packers].index(program.setup)
        places = {tensor.name: Place(tensor.name) for tensor in plan.arrays}
        places |= {tensor.name: Place(f"{tensor.name}.{number}") for tensor in plan.weights}
        if packers[program.setup] == program:
            weights += [replace(t, name=places[t.name].array) for t in plan.weights]
            setup += [call.at(places) for call in plan.setup]
        calls += [replace(call.at(places), when=when) for call in plan.calls]
        for tensor in plan.scratch:
            needs[tensor.name].append((tensor, prod(map(indicator, when))))

    def shared(uses: list[tuple[Tensor, int]]) -> Tensor:
        widest = max((tensor for tensor, _ in uses), key=lambda tensor: tensor.item_bytes)
        if [tensor for tensor, _ in uses] == [widest] * len(branches):
            return widest
        return replace(widest, shape=(sum(tensor.size * is_used for tensor, is_used in uses),))

    return replace(
        plan,
        calls=tuple(calls),
        weights=tuple(dict.fromkeys(weights)),
        setup=tuple(dict.fromkeys(setup)),
        scratch=tuple(map(shared, needs.values())),
        stack_bytes=greatest(*(each.stack_bytes for each in plans.values())),
    )


def _calls(prefix: str, nodes: tuple[Node, ...]) -> tuple[Call, ...]:
    def call(at: int, region: tuple[Node, ...]) -> Call:
        plain = Call.on(f"{prefix}_{at}", (buffer.name for buffer in arguments(region)))
        return replace(plain, sizes=tuple(map(dimension, dimensions_of(indices_in(region)))))

    return tuple(starmap(call, enumerate(regions(nodes))))


def arguments(nodes: tuple[Node, ...]) -> tuple[Buffer, ...]:
    """The arguments of a function that runs these nodes: their global buffers."""
    return tuple(buffer for buffer in touched(nodes).values() if buffer.scope == "global")


def scratch_of(nest: Nest) -> list[Buffer]:
    """The global buffers that the body uses, except inputs, outputs and packed weights."""
    kept = nest.inputs + nest.outputs + arguments(nest.setup)
    return [buffer for buffer in arguments(nest.body) if buffer not in kept]


def private_bytes(nodes: tuple[Node, ...]) -> Index:
    """The total size of the buffers that each thread keeps on its own stack."""
    return sum((b.size_bytes for b in touched(nodes).values() if b.scope != "global"), Index())
