"""A workload, and what a named operator has to provide."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from measure.checks.verify import Problem
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.program import Signature
from nltsp.ir.sizes import Point
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.ranges import NO_RANGES, Ranges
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
    definition, whose buffers may be other views of the arrays in `problem`. A workload with
    a range of sizes is tuned as its `buckets`, the smallest first.

    If the algorithm has dimensions, `ranges` says which of their sizes to tune for, and `sized`
    gives the workload at any. Such a one keeps the `general` workload, whose programs are the
    ones that it measures.
    """

    spec: str
    label: str
    algorithm: Algorithm | Irregular
    problem: Problem
    in_torch: InTorch | None
    buckets: tuple[Workload, ...] = ()
    sized: Callable[[Point], Workload] | None = field(default=None, compare=False)
    general: Workload | None = None
    ranges: Ranges = NO_RANGES

    def at(self, point: Point) -> Workload:
        """The workload with its dimensions at these sizes, or itself if it has none."""
        if self.sized is None:
            return self
        fixed = self.sized(point)
        problem = replace(fixed.problem, point=tuple(point.items()))
        return replace(fixed, problem=problem, general=self)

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
    The size named `varying` may be given as a range. It is the first dimension of the first input
    and of the output.
    """

    name: str
    sizes: Mapping[str, int | None]
    define: Callable[..., Definition]
    arguments: str
    options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    derive: Callable[[dict[str, int]], dict[str, int]] = lambda sizes: {}
    varying: str = ""


def held_buffers(definition: Algorithm | Irregular) -> list[Buffer]:
    """The buffers held while tuning: arguments, packed copies of inputs, and intermediates."""
    if isinstance(definition, Irregular):
        return [*definition.signature.inputs, *definition.signature.outputs] * 2
    results = (write.buffer for stage in definition.stages for write in stage.writes)
    return [*definition.inputs * 2, *results]


def needed_bytes(definition: Algorithm | Irregular) -> int:
    return sum(int(buffer.size_bytes) for buffer in held_buffers(definition))
