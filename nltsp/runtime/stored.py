"""Plans as files store them, with a formula for each size that varies.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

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


class SizeWriter:
    """Gives sizes, and what holds them, the form in which they are stored."""

    def __init__(self, ranges: Ranges) -> None:
        self.one = cache(lambda size: formula(size, ranges.names) if varies(size) else size)
        self.requirements = tuple(
            StoredRequirement(self.one(r.margin), r.is_exact, r.reason) for r in ranges.requirements
        )

    def some(self, sizes: Iterable[int]) -> tuple[Stored, ...]:
        return tuple(map(self.one, sizes))

    def tensors(self, tensors: Iterable[Tensor]) -> tuple[StoredTensor, ...]:
        return tuple(StoredTensor(t.name, t.dtype, self.some(t.shape)) for t in tensors)


class SizeReader:
    """Undoes a `SizeWriter`. Raises `ValueError` for a formula that cannot be read."""

    def __init__(self, each: tuple[Range, ...], needs: Sequence[StoredRequirement]) -> None:
        names = Ranges(each).names
        self._parsed = cache(lambda text: from_formula(text, names))
        own = (Requirement(self.one(r.margin), r.is_exact, r.reason) for r in needs)
        self.ranges = Ranges(each, tuple(own))

    def one(self, size: Stored) -> int:
        return self._parsed(size) if isinstance(size, str) else size

    def some(self, sizes: Iterable[Stored]) -> tuple[int, ...]:
        return tuple(map(self.one, sizes))

    def tensors(self, tensors: Iterable[StoredTensor]) -> tuple[Tensor, ...]:
        return tuple(Tensor(t.name, t.dtype, self.some(t.shape)) for t in tensors)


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
        write = SizeWriter(plan.ranges)

        def call(own: Call) -> NamedCall:
            names, launch = tuple(p.array for p in own.arguments), (own.threads, own.shared_bytes)
            sizes, when = write.some(own.sizes), write.some(own.when)
            return NamedCall(own.kernel, names, sizes, when, write.one(own.blocks), *launch)

        return NamedPlan(
            write.tensors(plan.inputs),
            write.tensors(plan.outputs),
            tuple(map(call, plan.calls)),
            write.tensors(plan.weights),
            tuple(map(call, plan.setup)),
            write.tensors(plan.scratch),
            plan.ranges.largest(plan.stack_bytes),
            plan.ranges.each,
            write.requirements,
        )

    def plan(self) -> Plan:
        """Raises `ValueError` for a formula that cannot be read."""
        read = SizeReader(self.ranges, self.requirements)

        def call(own: NamedCall) -> Call:
            places, launch = (*map(Place, own.arguments),), (own.threads, own.shared_bytes)
            sizes, when = read.some(own.sizes), read.some(own.when)
            return Call(own.kernel, places, "", sizes, read.one(own.blocks), *launch, when=when)

        return Plan(
            read.tensors(self.inputs),
            read.tensors(self.outputs),
            tuple(map(call, self.calls)),
            read.tensors(self.weights),
            tuple(map(call, self.setup)),
            scratch := read.tensors(self.scratch),
            stray_checks(scratch),
            self.stack_bytes,
            read.ranges,
        )
