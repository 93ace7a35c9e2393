"""Assemble a network that passes its check, giving up kernels until it does."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nltsp.errors import InputError, TuningError
from nltsp.ir.sizes import Point
from tuner.graph.spilling import LARGE_BYTES, give_back_freed_memory
from tuner.session.checks.check import Mismatch, judge
from tuner.session.checks.memo import NetworkMemo
from tuner.session.network.assembly import Assembly, Branch, Programs
from tuner.session.network.part import Subgraph
from tuner.session.ranges.coverage import Coverage
from tuner.session.session import Session


class FailedCheckError(TuningError):
    """The network's `part` at this position differs from its original with every kernel."""

    def __init__(self, message: str, part: int = 0) -> None:
        super().__init__(message)
        self.part = part


@dataclass(frozen=True)
class Checked:
    """The programs of a network that passed, its greatest `error`, and the seconds of its build."""

    programs: Programs
    error: float
    build_s: float
    memo: NetworkMemo


class Verifier:
    def __init__(
        self,
        coverage: Coverage,
        build: Callable[[Sequence[Subgraph], Programs], Assembly],
        session: Session,
    ) -> None:
        self._coverage, self._build, self._session = coverage, build, session
        self._views = dict[str, list[Subgraph]]()
        self._last: tuple[Programs, Assembly] | None = None

    def assembly(self, programs: Programs) -> Assembly:
        """The network of these programs. It is built again only if it is not the last one."""
        if self._last is None or self._last[0] is not programs:
            self._last = None
            self._last = programs, self._build(self._coverage.parts, programs)
        return self._last[1]

    def make_room(self) -> None:
        """Let go of a large network, so that no more than two copies of its weights are held."""
        if sum(part.weights_bytes for part in self._coverage.parts) > LARGE_BYTES:
            self._last = None
            give_back_freed_memory()

    def checked(self) -> Checked:
        """The network of the tasks' winners.

        While it is wrong, a kernel that is to blame gives way to the default schedule, or else
        Winograd to plain summation.
        """
        coverage, tasks, setup = self._coverage, self._coverage.tasks, self._session.setup
        self._session.on_stage("checking the whole network")
        while True:
            programs, start = coverage.programs(self._session.ranker), time.monotonic()
            self.assembly(programs)
            build_s, winograd = time.monotonic() - start, any(t.uses_winograd for t in tasks)
            memo = NetworkMemo.of(coverage.parts, self.assembly(programs), setup.target)
            has_passed = bool(memo.recalled(question := ("passed", setup.seed)))
            verdict = self._judge(programs, winograd, has_passed)
            for part in coverage.parts:
                part.original.rest()
            if not isinstance(verdict, Mismatch):
                memo.remember(question, True)
                return Checked(programs, verdict, build_s, memo)
            blamed = [t for t in tasks if t.workload.unsized.spec == verdict.kernel]
            if sum(task.use_default() for task in blamed):
                continue
            if not winograd:
                raise FailedCheckError(verdict.message, verdict.part)
            for task in tasks:
                task.forgo_winograd()

    def _judge(self, programs: Programs, winograd: bool, has_passed: bool) -> float | Mismatch:
        """Check the network at the examples' sizes, and then each of its programs at small ones.

        If the very same network `has_passed` that in an earlier run, only the examples are tried.
        """
        parts, worst = self._coverage.parts, 0.0
        if has_passed:
            points = [part.original.point for part in parts]
            return judge(self._view(points), self.assembly(programs).at(points), None, winograd)
        distinct = {
            spec: [*dict.fromkeys(b.program for b in own)] for spec, own in programs.items()
        }
        count = max(map(len, distinct.values())) if self._coverage.has_ranges else 0
        for at in range(1 + count):
            points = [p.ranges.small_points(at + 1)[at] if at else p.original.point for p in parts]
            view = self._view(points)
            if at and count > 1:
                tasks = (layer.task for part in view for layer in part.layers)
                own = {task.spec: distinct[task.unsized.spec] for task in tasks}
                self.make_room()
                sized = self._build(view, {s: [Branch(p[at % len(p)])] for s, p in own.items()})
            else:
                sized = self.assembly(programs).at(points)
            verdict = judge(view, sized, self._session.setup.seed, winograd)
            del sized
            if isinstance(verdict, Mismatch):
                return verdict
            worst = max(worst, verdict)
        return self._fault_if_empty(self.assembly(programs), winograd) or worst

    def _fault_if_empty(self, assembly: Assembly, winograd: bool) -> Mismatch | None:
        """Check each dimension that may be 0 at that size, where many operators have no meaning."""
        parts, seed = self._coverage.parts, self._session.setup.seed
        for part in parts:
            for each, point in part.ranges.empty_points().items():
                points = [point if other is part else other.original.point for other in parts]
                name, _ = each.given
                what = f"where {name} is 0, the original"
                remedy = f"Start the range of {name} at 1."
                try:
                    view = self._view(points)
                except InputError as error:
                    raise InputError(f"{what} fails. {remedy}") from error
                if isinstance(found := judge(view, assembly.at(points), seed, winograd), Mismatch):
                    message = f"{what} gives only NaN, or other results than ours. {remedy}"
                    return replace(found, message=message)
        return None

    def _view(self, points: Sequence[Point]) -> list[Subgraph]:
        if (key := repr(points)) not in self._views:
            pairs = zip(self._coverage.parts, points, strict=True)
            self._views[key] = [part.at(point, runs_original=True) for part, point in pairs]
        return self._views[key]
