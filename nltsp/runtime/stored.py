"""Plans as files store them, with a formula for each size that varies.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from nltsp.ir.dtype import DType
from nltsp.ir.sizes import formula, from_formula, varies
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Call, Check, Place, Plan, stray_checks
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
    """A stored `Call`. Without `offsets` it is on whole arrays. Its `options` are JSON."""

    kernel: str
    arguments: tuple[str, ...]
    sizes: tuple[Stored, ...] = ()
    when: tuple[Stored, ...] = ()
    blocks: Stored = 1
    threads: int = 1
    shared_bytes: int = 0
    offsets: tuple[Stored, ...] = ()
    views: tuple[StoredTensor, ...] = ()
    options: str = "{}"
    label: str = ""
    layer: int = 0


@dataclass(frozen=True)
class NamedCheck:
    array: str
    offset: Stored
    fault: str


@dataclass(frozen=True)
class NamedPlan:
    """The stored `Plan` of a package, or of an operator with ranges. Arrays go by their names."""

    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    calls: tuple[NamedCall, ...]
    weights: tuple[StoredTensor, ...] = ()
    setup: tuple[NamedCall, ...] = ()
    scratch: tuple[StoredTensor, ...] = ()
    stack_bytes: int = 0
    ranges: tuple[Range, ...] = ()
    requirements: tuple[StoredRequirement, ...] = ()
    checks: tuple[NamedCheck, ...] = ()

    @staticmethod
    def of(plan: Plan) -> NamedPlan:
        write = SizeWriter(plan.ranges)

        def call(own: Call) -> NamedCall:
            names, launch = tuple(p.array for p in own.arguments), (own.threads, own.shared_bytes)
            sizes, when = write.some(own.sizes), write.some(own.when)
            offsets = write.some(place.offset for place in own.arguments)
            seen = offsets if any(offsets) else (), write.tensors(own.views)
            rest = *launch, *seen, json.dumps(dict(own.options)), own.label, own.layer
            return NamedCall(own.kernel, names, sizes, when, write.one(own.blocks), *rest)

        checks = (each for each in plan.checks if each not in stray_checks(plan.scratch))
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
            tuple(NamedCheck(c.place.array, write.one(c.place.offset), c.fault) for c in checks),
        )

    def plan(self) -> Plan:
        """Raises `ValueError` for a formula that cannot be read."""
        read = SizeReader(self.ranges, self.requirements)

        def call(own: NamedCall) -> Call:
            offsets = read.some(own.offsets) or (0,) * len(own.arguments)
            places = tuple(map(Place._make, zip(own.arguments, offsets, strict=True)))
            if not isinstance(options := json.loads(own.options), dict):
                raise ValueError("a call's options have no names")
            launch = read.one(own.blocks), own.threads, own.shared_bytes, tuple(options.items())
            rest = read.some(own.when), read.tensors(own.views), own.layer
            return Call(own.kernel, places, own.label, read.some(own.sizes), *launch, *rest)

        checks = (Check(Place(c.array, read.one(c.offset)), c.fault) for c in self.checks)
        return Plan(
            read.tensors(self.inputs),
            read.tensors(self.outputs),
            tuple(map(call, self.calls)),
            read.tensors(self.weights),
            tuple(map(call, self.setup)),
            scratch := read.tensors(self.scratch),
            (*stray_checks(scratch), *checks),
            self.stack_bytes,
            read.ranges,
        )
