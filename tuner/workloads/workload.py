"""A workload, and what a named operator has to provide."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from measure.checks.verify import Problem
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.program import Signature
from nltsp.ir.sizes import Point, is_sure, point_text
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import InputSizes
from nltsp.runtime.plan import Plan
from nltsp.runtime.ranges import NO_RANGES, Ranges, Requirement
from tuner.workloads.in_torch import InTorch

Definition = tuple[Algorithm, Problem, InTorch]


@dataclass(frozen=True)
class Irregular:
    """A `PrimFunc` that is not a sequence of elementwise stages and reductions, and why not."""

    func: Any
    signature: Signature
    reason: str
    constants: frozenset[str]


@dataclass(frozen=True)
class Workload:
    """A computation to tune, with what is needed to check and to time it.

    `spec` identifies it in records, and `label` in folder names. `algorithm` is its plain
    definition, whose buffers may be other views of the arrays in `problem`.

    If the algorithm has dimensions, `ranges` says which of their sizes to tune for, and `sized`
    gives the workload at any. Such a one keeps the `general` workload, whose programs are the
    ones that it measures.
    """

    spec: str
    label: str
    algorithm: Algorithm | Irregular
    problem: Problem
    in_torch: InTorch | None
    sized: Callable[[Point], Workload] | None = field(default=None, compare=False)
    general: Workload | None = None
    ranges: Ranges = NO_RANGES

    def at(self, point: Point) -> Workload:
        """The workload with its dimensions at these sizes, or itself if it has none."""
        if self.sized is None:
            return self
        fixed = self.sized(point)
        problem = replace(fixed.problem, point=tuple(point.items()))
        if examples := self.problem.examples:
            pairs = zip(examples, problem.inputs, strict=True)
            problem = replace(problem, examples=tuple(np.resize(x, t.shape) for x, t in pairs))
        return replace(fixed, problem=problem, general=self)

    @property
    def unsized(self) -> Workload:
        """The workload whose programs this one runs: the `general` one, or else itself."""
        return self.general or self

    @property
    def sizes_text(self) -> str:
        """The sizes at which it is its `general` workload, as a SPEC spells them."""
        return point_text(dict(self.problem.point))

    def plan_from(self, plan: Plan) -> Plan:
        """A program's plan as a user calls it: on the problem's arrays, and with the ranges."""
        problem = self.problem
        return replace(plan, inputs=problem.inputs, outputs=problem.outputs, ranges=self.ranges)

    @staticmethod
    def of(
        spec: str,
        label: str,
        algorithm: Algorithm | Irregular,
        problem: Problem,
        in_torch: InTorch | None = None,
    ) -> Workload:
        constants = tuple(t.name for t in problem.inputs if t.name in algorithm.constants)
        return Workload(spec, label, algorithm, replace(problem, constants=constants), in_torch)


@dataclass(frozen=True)
class Operator:
    """A named workload. `define` takes its sizes, its options and `dtype` as keywords.

    `sizes` has each size's default. One whose default is None follows from the others, by `derive`.
    An option is one of a few words, by default the first. `arguments` is what `--list` says of
    the kernel's arguments. The kernel takes its weights last, so those are the last inputs.
    Any size may be given as a range, except those that are `fixed`. `define` then gets a `Size`.
    An `optional` size is left out of the workload's name while it has its default.
    Unless it `holds_stages`, the CPU computes it without storing what lies between.
    """

    name: str
    sizes: Mapping[str, int | None]
    define: Callable[..., Definition]
    arguments: str
    options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    derive: Callable[[dict[str, int]], dict[str, int]] = lambda sizes: {}
    fixed: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    holds_stages: bool = True


def with_nothing_empty(
    ranges: Ranges, inputs: Sequence[Tensor], extents: Iterable[tuple[str, int]]
) -> Ranges:
    """An operator's ranges, with the requirement that none of the named `extents` is zero."""
    for name, extent in (pair for pair in extents if not is_sure(pair[1] - 1)):
        ranges = ranges.requiring(Requirement(extent - 1, False, f"{name} would be empty"))
    try:
        InputSizes(inputs, ranges)
    except ValueError as error:
        raise InputError(f"{ranges} is impossible, because {error}. Give one size.") from error
    if not ranges.points:
        raise InputError(f"an array is empty at every size in {ranges}. Give larger sizes.")
    return ranges


def held_buffers(definition: Algorithm | Irregular) -> list[Buffer]:
    """The buffers held while tuning: arguments, packed copies of inputs, and intermediates."""
    if isinstance(definition, Irregular):
        return [*definition.signature.inputs, *definition.signature.outputs] * 2
    results = (write.buffer for stage in definition.stages for write in stage.writes)
    return [*definition.inputs * 2, *results]


def needed_bytes(definition: Algorithm | Irregular) -> int:
    return sum(int(buffer.size_bytes) for buffer in held_buffers(definition))
