"""Plans as files store them, with a formula for each size that varies.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from nltsp.ir.dtype import DType
from nltsp.ir.sizes import formula, from_formula, varies
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Call, Place, Plan, stray_checks
from nltsp.runtime.ranges import Range, Ranges, Requirement

# A number, or a formula in which `s0`, `s1` and so on are the sizes of the plan's ranges.
Stored = int | str


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: DType
    shape: tuple[Stored, ...]


@dataclass(frozen=True)
class StoredRequirement:
    margin: Stored
    is_exact: bool
    reason: str


@dataclass(frozen=True)
class NamedCall:
    """A stored `Call` on whole arrays."""

    kernel: str
    arguments: tuple[str, ...]
    sizes: tuple[Stored, ...] = ()
    when: tuple[Stored, ...] = ()
    blocks: Stored = 1
    threads: int = 1
    shared_bytes: int = 0


@dataclass(frozen=True)
class NamedPlan:
    """The stored `Plan` of an operator whose kernels take sizes. Its arrays go by their names."""

    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    calls: tuple[NamedCall, ...]
    weights: tuple[StoredTensor, ...] = ()
    setup: tuple[NamedCall, ...] = ()
    scratch: tuple[StoredTensor, ...] = ()
    stack_bytes: int = 0
    ranges: tuple[Range, ...] = ()
    requirements: tuple[StoredRequirement, ...] = ()

    @staticmethod
    def of(plan: Plan) -> NamedPlan:
        def one(size: int) -> Stored:
            return formula(size, plan.ranges.names) if varies(size) else size

        def tensors(some: Iterable[Tensor]) -> tuple[StoredTensor, ...]:
            return tuple(StoredTensor(t.name, t.dtype, (*map(one, t.shape),)) for t in some)

        def call(own: Call) -> NamedCall:
            names, launch = tuple(p.array for p in own.arguments), (own.threads, own.shared_bytes)
            sizes, when = (*map(one, own.sizes),), (*map(one, own.when),)
            return NamedCall(own.kernel, names, sizes, when, one(own.blocks), *launch)

        needs = plan.ranges.requirements
        return NamedPlan(
            tensors(plan.inputs),
            tensors(plan.outputs),
            tuple(map(call, plan.calls)),
            tensors(plan.weights),
            tuple(map(call, plan.setup)),
            tensors(plan.scratch),
            plan.ranges.largest(plan.stack_bytes),
            plan.ranges.each,
            tuple(StoredRequirement(one(r.margin), r.is_exact, r.reason) for r in needs),
        )

    def plan(self) -> Plan:
        """Raises `ValueError` for a formula that cannot be read."""

        def one(size: Stored) -> int:
            return from_formula(size, Ranges(self.ranges).names) if isinstance(size, str) else size

        def tensors(some: Iterable[StoredTensor]) -> tuple[Tensor, ...]:
            return tuple(Tensor(t.name, t.dtype, (*map(one, t.shape),)) for t in some)

        def call(own: NamedCall) -> Call:
            places, launch = (*map(Place, own.arguments),), (own.threads, own.shared_bytes)
            sizes, when = (*map(one, own.sizes),), (*map(one, own.when),)
            return Call(own.kernel, places, "", sizes, one(own.blocks), *launch, when=when)

        needs = (Requirement(one(r.margin), r.is_exact, r.reason) for r in self.requirements)
        return Plan(
            tensors(self.inputs),
            tensors(self.outputs),
            tuple(map(call, self.calls)),
            tensors(self.weights),
            tuple(map(call, self.setup)),
            scratch := tensors(self.scratch),
            stray_checks(scratch),
            self.stack_bytes,
            Ranges(self.ranges, tuple(needs)),
        )
