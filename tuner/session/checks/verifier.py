"""Assemble a network that passes its check, giving up kernels until it does."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nltsp.errors import TuningError
from nltsp.ir.sizes import Point
from nltsp.runtime.plan import Plan
from tuner.session.checks.check import Mismatch, judge
from tuner.session.network.assembly import Assembly, Programs
from tuner.session.network.part import Subgraph
from tuner.session.ranges.coverage import Coverage
from tuner.session.session import Session

# A network with ranges is checked at this many sizes at the least.
_LEAST_SIZES = 2


@dataclass(frozen=True)
class Checked:
    """A network that passed, with its greatest `error`, and the seconds that building it took."""

    assembly: Assembly
    programs: Programs
    error: float
    build_s: float


class Verifier:
    def __init__(
        self,
        coverage: Coverage,
        build: Callable[[Sequence[Subgraph], Programs], Assembly],
        session: Session,
    ) -> None:
        self._coverage, self._build, self._session = coverage, build, session
        self._views = dict[int, list[Subgraph]]()

    def checked(self) -> Checked:
        """The network of the tasks' winners.

        While it is wrong, a kernel that is to blame gives way to the default schedule, or else
        Winograd to plain summation.
        """
        coverage, tasks = self._coverage, self._coverage.tasks
        while True:
            programs, start = coverage.programs(self._session.ranker), time.monotonic()
            assembly = self._build(coverage.parts, programs)
            build_s, winograd = time.monotonic() - start, any(t.uses_winograd for t in tasks)
            if not isinstance(verdict := self._judge(assembly, winograd), Mismatch):
                return Checked(assembly, programs, verdict, build_s)
            blamed = [t for t in tasks if (t.workload.general or t.workload).spec == verdict.kernel]
            if sum(task.use_default() for task in blamed):
                continue
            if not winograd:
                raise TuningError(verdict.message)
            for task in tasks:
                task.forgo_winograd()

    def _judge(self, assembly: Assembly, winograd: bool) -> float | Mismatch:
        """Check every call of the plans. Those for large sizes are checked at small ones too."""
        parts, worst = self._coverage.parts, 0.0
        choices = [[*_choosing_points(network.plan)] for network in assembly.networks]
        count = max(_LEAST_SIZES if self._coverage.has_ranges else 1, *map(len, choices))
        for at in range(count):
            points = [p.ranges.small_points(at + 1)[at] if at else p.original.point for p in parts]
            if at not in self._views:
                pairs = zip(parts, points, strict=True)
                self._views[at] = [part.at(point, runs_original=True) for part, point in pairs]
            sized = assembly.at(points, [own[at % len(own)] for own in choices])
            verdict = judge(self._views[at], sized, self._session.setup.seed, winograd)
            if isinstance(verdict, Mismatch):
                return verdict
            worst = max(worst, verdict)
        return worst


def _choosing_points(plan: Plan) -> Iterator[Point]:
    """A few sizes that between them choose every call that any size in the ranges does."""
    ranges = plan.ranges
    tests = dict.fromkeys(call.when for call in plan.calls)
    everywhere = np.zeros(len(ranges.points))
    made = np.array([np.min([everywhere, *map(ranges.values, when)], 0) >= 0 for when in tests])
    while made.any():
        yield ranges.points[best := int(made.sum(0).argmax())]
        made = made[~made[:, best]]
