"""Derive a program's plan, which is the same for every device."""

from dataclasses import replace
from itertools import starmap

from nltsp.ir.index import Index
from nltsp.ir.nest import Nest, Node, indices_in, regions, touched
from nltsp.ir.sizes import dimension, dimensions_of, greatest, size_of
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Call, Plan, stray_checks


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
