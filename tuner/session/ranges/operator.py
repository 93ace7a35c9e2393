"""A kernel that stands alone, for a range of sizes: its anchors, its schedules and their check."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from measure.checks.verify import Case
from measure.cpu.builders import Builders
from measure.device import Device
from measure.rpc.device import BoardDevice
from nltsp.errors import TuningError
from nltsp.ir.nest import Nest
from nltsp.ir.sizes import Point, dimension, value_at
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Status
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.library import Library, open_library
from nltsp.runtime.cpu.linking import BuiltLibrary
from nltsp.runtime.planning import branching
from nltsp.schedule.sketch import Candidate
from tuner.backends.backend import Backend
from tuner.backends.exported import Built
from tuner.search.ranking import Ranker
from tuner.search.task import Task
from tuner.session.ranges.anchors import MAX_ANCHORS, anchors_of, is_measurable
from tuner.session.ranges.cover import Variant
from tuner.session.ranges.family import Family
from tuner.session.ranges.packing import Choices, Packing, shared_packings
from tuner.workloads.workload import Workload

_POINTS = 64
# Sizes other than the least are checked only if that takes next to no time.
_QUICK_FLOPS, _QUICK_BYTES = 10**9, 32 << 20


def at_anchors(workload: Workload, backend: Backend, most: int = MAX_ANCHORS) -> list[Workload]:
    """The workload at each size that is measured, with the least work first."""
    if not (ranges := workload.ranges):
        return [workload]
    usable = is_measurable(workload, {name: dimension(name) for name in ranges.names}, ranges)
    # What takes a CPU too long is no trouble to an accelerator.
    usable |= backend.accelerator is not None
    work = 1 + ranges.values(workload.problem.flops)
    return [*map(workload.at, anchors_of(ranges, work, usable, most))]


def at_check_sizes(workload: Workload) -> list[Workload]:
    """The workload at sizes that find faults quickly, and that need not be within the ranges.

    They are the least that it allows, some odd ones, and the first beyond the ranges.
    """
    if not (ranges := workload.ranges):
        return []

    def is_quick(point: Point) -> bool:
        flops, size_bytes = workload.problem.flops, workload.problem.size_bytes
        return (
            value_at(flops, point) <= _QUICK_FLOPS and value_at(size_bytes, point) <= _QUICK_BYTES
        )

    least = next(filter(ranges.allows, [dict.fromkeys(ranges.names, 1), ranges.points[0]]))
    odd = [{name: n + 2 * at for at, name in enumerate(ranges.names)} for n in (37, 11, 3)]
    beyond = [{each.name: each.most + 1 for each in ranges.each}]
    points = [least]
    for some in (odd, beyond):
        points += [p for p in some if ranges.allows(p) and is_quick(p) and p not in points][:1]
    return [*map(workload.at, points)]


class OperatorCover:
    """Chooses among the programs of the `tasks`, which tune a workload at its anchors."""

    def __init__(self, workload: Workload, tasks: Sequence[Task], ranker: Ranker) -> None:
        self._workload, self._tasks = workload, tasks
        self._family = Family(tasks, workload.ranges.sample(_POINTS), ranker)

    def packings(self) -> list[Packing]:
        """The ways to pack the weights that the rest of the search should keep to."""
        self._family.compare_packings()
        return self._shared(self._family.best_of_each_packing())

    def variants(self, fault_of: Callable[[Candidate], Outcome | None]) -> list[Variant]:
        """The cover, of those leaders in which no fault is found. A fault is put on record."""
        pool, passed = self._family.winners(), list[Candidate]()
        while True:
            variants = self._family.variants(pool, self._shared(pool))
            if not (
                new := next((v.candidate for v in variants if v.candidate not in passed), None)
            ):
                return variants
            if (fault := fault_of(new)) is None:
                passed.append(new)
                continue
            for task in (t for t in self._tasks if t.leader and t.leader.program == new.program):
                task.search.note(task.leader or new, fault)
            if not (pool := [each for each in pool if each is not new]):
                raise TuningError(
                    f"the best kernel failed its last check: {fault.reason}. That is on record, "
                    "so run again to get the next best."
                )

    def _shared(self, pool: Sequence[Candidate]) -> list[Packing]:
        problem = self._workload.problem
        weights_bytes = sum(t.size_bytes for t in problem.inputs if t.name in problem.constants)
        return shared_packings([Choices(self._family.by_packing(pool), 1)], weights_bytes)[0]


def fault_at(
    candidate: Candidate, devices: Sequence[tuple[Workload, Device[Any]]], seconds: float
) -> Outcome | None:
    """The first failure of a program on these devices, each of which has its own size."""
    for workload, device in devices:
        for outcome in device.choose([candidate.program], seconds).values():
            if outcome.status is not Status.OK:
                return replace(outcome, reason=f"at {workload.sizes_text}, {outcome.reason}")
    return None


def linked(variants: Sequence[Variant], builders: Builders) -> Built:
    """One library of all the variants, with the plan that picks among them."""
    branches = [(p, v.when) for v in variants if isinstance(p := v.candidate.program, Nest)]
    programs = [*dict.fromkeys(program for program, _ in branches)]
    content, plans = builders.library(programs)
    return Built(content, branching(branches, dict(zip(programs, plans, strict=True))))


def check_linked(library: Built, sized: Sequence[Workload], target: Target, seed: int) -> None:
    """Call the library as a user does, on the workload at each of these sizes."""
    general = sized[0].general
    assert library.plan and general
    handle = open_library(library.content, target)
    call = Callee(Library(handle, general.plan_from(library.plan))).unbound()
    for workload in sized:
        inputs = [tensor.empty() for tensor in workload.problem.inputs]
        case, results = Case.first(workload.problem, inputs, seed, alone=False), call(*inputs)
        outputs = [*map(np.asarray, results if isinstance(results, tuple) else [results])]
        if isinstance(verdict := case.verdict(outputs), str):
            raise _wrong(workload, verdict)


def check_on_boards(library: Built, devices: Sequence[tuple[Workload, Device[Any]]]) -> None:
    """Run the library on these devices, each of which has its own size."""
    for workload, device in devices:
        assert library.plan and isinstance(device, BoardDevice)
        outcome = device.check(BuiltLibrary(library.content, library.plan))
        if outcome.status is not Status.OK:
            raise _wrong(workload, outcome.reason)


def _wrong(workload: Workload, reason: str) -> TuningError:
    return TuningError(
        f"the linked kernel is wrong at {workload.sizes_text}: {reason}. Tune for one size, and "
        "please report this."
    )
