"""A network's plan in the form that `network.json` stores, with kernels and arrays by number."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from nltsp.ir.sizes import formula, from_formula, varies
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.linking import RUN
from nltsp.runtime.plan import Call, Check, Place, Plan, block
from nltsp.runtime.ranges import Range, Ranges, Requirement
from nltsp.runtime.stored import Stored, StoredRequirement, StoredTensor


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

    @staticmethod
    def of(plan: Plan) -> StoredPlan:
        numbers, (arena,) = {tensor.name: at for at, tensor in enumerate(plan.arrays)}, plan.scratch

        @cache
        def one(size: int) -> Stored:
            return formula(size, plan.ranges.names) if varies(size) else size

        def some(sizes: Iterable[int]) -> tuple[Stored, ...]:
            return tuple(map(one, sizes))

        def call(own: Call) -> StoredCall:
            places = tuple((numbers[array], one(offset)) for array, offset in own.arguments)
            number = int(own.kernel.removeprefix(f"{RUN}_"))
            return StoredCall(own.label, number, places, some(own.sizes), some(own.when))

        inputs, outputs = (
            tuple(StoredTensor(t.name, t.dtype, some(t.shape)) for t in tensors)
            for tensors in (plan.inputs, plan.outputs)
        )
        return StoredPlan(
            inputs,
            outputs,
            tuple(map(call, plan.calls)),
            one(arena.size_bytes),
            {check.fault: one(check.place.offset) for check in plan.checks},
            one(plan.stack_bytes),
            plan.ranges.each,
            tuple(
                StoredRequirement(one(r.margin), r.is_exact, r.reason)
                for r in plan.ranges.requirements
            ),
        )

    def plan(self, weights_bytes: int) -> Plan:
        """Raises `ValueError` for a formula that cannot be read."""

        @cache
        def one(size: Stored) -> int:
            return from_formula(size, Ranges(self.ranges).names) if isinstance(size, str) else size

        def some(sizes: Iterable[Stored]) -> tuple[int, ...]:
            return tuple(map(one, sizes))

        inputs, outputs = (
            tuple(Tensor(t.name, t.dtype, some(t.shape)) for t in tensors)
            for tensors in (self.inputs, self.outputs)
        )
        weights = block("weights", weights_bytes, inputs + outputs)
        arena = block("arena", one(self.arena_bytes), inputs + outputs)
        names = [tensor.name for tensor in (weights, arena, *inputs, *outputs)]

        def call(step: StoredCall) -> Call:
            places = tuple(Place(names[at], offset) for at, offset in map(some, step.arguments))
            sizes, when = some(step.sizes), some(step.when)
            return Call(f"{RUN}_{step.kernel}", places, step.label, sizes, when=when)

        needs = (Requirement(one(r.margin), r.is_exact, r.reason) for r in self.requirements)
        return Plan(
            inputs,
            outputs,
            tuple(map(call, self.steps)),
            weights=(weights,),
            scratch=(arena,),
            checks=tuple(Check(Place(arena.name, one(at)), why) for why, at in self.checks.items()),
            stack_bytes=one(self.stack_bytes),
            ranges=Ranges(self.ranges, tuple(needs)),
        )
