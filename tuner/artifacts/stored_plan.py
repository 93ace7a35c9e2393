"""A network's plan in the form that `network.json` stores, with kernels and arrays by number."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import starmap

from nltsp.runtime.cpu.linking import RUN
from nltsp.runtime.plan import Cache, Call, Check, Place, Plan, block
from nltsp.runtime.ranges import Range
from nltsp.runtime.stored import SizeReader, SizeWriter, Stored, StoredRequirement, StoredTensor


@dataclass(frozen=True)
class StoredCall:
    """One stored call. Each argument is an array's position in `Plan.arrays`, and an offset."""

    label: str
    kernel: int
    arguments: tuple[tuple[Stored, ...], ...]
    sizes: tuple[Stored, ...] = ()
    when: tuple[Stored, ...] = ()


@dataclass(frozen=True)
class StoredPlan:
    """A stored plan. `checks` maps each check's fault to its flag's offset in the arena."""

    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    steps: tuple[StoredCall, ...]
    arena_bytes: Stored
    checks: dict[str, Stored]
    stack_bytes: Stored = 0
    ranges: tuple[Range, ...] = ()
    requirements: tuple[StoredRequirement, ...] = ()
    caches: tuple[Cache, ...] = ()

    @staticmethod
    def of(plan: Plan) -> StoredPlan:
        numbers, (arena,) = {tensor.name: at for at, tensor in enumerate(plan.arrays)}, plan.scratch

        write = SizeWriter(plan.ranges)

        def call(own: Call) -> StoredCall:
            places = tuple((numbers[array], write.one(offset)) for array, offset in own.arguments)
            number = int(own.kernel.removeprefix(f"{RUN}_"))
            return StoredCall(
                own.label, number, places, write.some(own.sizes), write.some(own.when)
            )

        return StoredPlan(
            write.tensors(plan.inputs),
            write.tensors(plan.outputs),
            tuple(map(call, plan.calls)),
            write.one(arena.size_bytes),
            {check.fault: write.one(check.place.offset) for check in plan.checks},
            write.one(plan.stack_bytes),
            plan.ranges.each,
            write.requirements,
            plan.caches,
        )

    def plan(self, weights_bytes: int) -> Plan:
        """Raises `ValueError` for a formula that cannot be read."""
        read = SizeReader(self.ranges, self.requirements)
        inputs, outputs = read.tensors(self.inputs), read.tensors(self.outputs)
        weights = block("weights", weights_bytes, inputs + outputs)
        arena = block("arena", read.one(self.arena_bytes), inputs + outputs)
        names = [tensor.name for tensor in (weights, arena, *inputs, *outputs)]

        def call(layer: int, step: StoredCall) -> Call:
            places = tuple(
                Place(names[at], offset) for at, offset in map(read.some, step.arguments)
            )
            sizes, when = read.some(step.sizes), read.some(step.when)
            return Call(f"{RUN}_{step.kernel}", places, step.label, sizes, when=when, layer=layer)

        return Plan(
            inputs,
            outputs,
            tuple(starmap(call, enumerate(self.steps))),
            weights=(weights,),
            scratch=(arena,),
            checks=tuple(
                Check(Place(arena.name, read.one(at)), why) for why, at in self.checks.items()
            ),
            stack_bytes=read.one(self.stack_bytes),
            ranges=read.ranges,
            caches=self.caches,
        )
