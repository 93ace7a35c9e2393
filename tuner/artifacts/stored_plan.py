"""A network's plan in the form that `network.json` stores, with kernels and arrays by number."""

from __future__ import annotations

from dataclasses import dataclass

from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.linking import RUN
from nltsp.runtime.plan import Call, Check, Place, Plan, block


@dataclass(frozen=True)
class StoredCall:
    """One stored call. Each argument is an array's position in `Plan.arrays`, and an offset."""

    label: str
    kernel: int
    arguments: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class StoredPlan:
    """A stored plan. `checks` maps each check's fault to its flag's offset in the arena."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    steps: tuple[StoredCall, ...]
    arena_bytes: int
    checks: dict[str, int]
    stack_bytes: int = 0

    @staticmethod
    def of(plan: Plan) -> StoredPlan:
        numbers, (arena,) = {tensor.name: at for at, tensor in enumerate(plan.arrays)}, plan.scratch

        def stored(call: Call) -> StoredCall:
            places = tuple((numbers[array], offset) for array, offset in call.arguments)
            return StoredCall(call.label, int(call.kernel.removeprefix(f"{RUN}_")), places)

        steps = tuple(map(stored, plan.calls))
        checks = {check.fault: check.place.offset for check in plan.checks}
        return StoredPlan(
            plan.inputs, plan.outputs, steps, arena.size_bytes, checks, plan.stack_bytes
        )

    def plan(self, weights_bytes: int) -> Plan:
        ends = self.inputs + self.outputs
        weights = block("weights", weights_bytes, ends)
        arena = block("arena", self.arena_bytes, ends)
        names = [tensor.name for tensor in (weights, arena, *ends)]

        def call(step: StoredCall) -> Call:
            places = tuple(Place(names[number], offset) for number, offset in step.arguments)
            return Call(f"{RUN}_{step.kernel}", places, step.label)

        return Plan(
            self.inputs,
            self.outputs,
            tuple(map(call, self.steps)),
            weights=(weights,),
            scratch=(arena,),
            checks=tuple(Check(Place(arena.name, at), fault) for fault, at in self.checks.items()),
            stack_bytes=self.stack_bytes,
        )
