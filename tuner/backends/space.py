"""The search space of a workload on a target: the sketches that the rules derive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nltsp.errors import InputError
from nltsp.ir.index import VariesError
from nltsp.ir.target import Target
from nltsp.schedule.sketch import Candidate, NestSketch, Sketch
from tuner.backends.backend import RuleOptions
from tuner.backends.kinds import backend_of
from tuner.backends.sketches import Sketches
from tuner.workloads.workload import Irregular, Workload


@dataclass(frozen=True)
class Space(Sketches):
    workload: Workload
    target: Target
    sketches: tuple[Sketch, ...]

    @staticmethod
    def of(
        workload: Workload, target: Target, use_winograd: bool = True, on_device: bool = True
    ) -> Space:
        backend, problem = backend_of(target.kind), workload.problem
        algorithm = workload.unsized.algorithm
        if isinstance(algorithm, Irregular):
            return Space(
                workload, target, (*backend.irregular_sketches(algorithm, problem, target),)
            )
        options = RuleOptions(use_winograd, on_device)
        try:
            sketches = (*backend.sketches(algorithm, problem, target, options),)
        except VariesError as error:
            raise InputError(
                f"{workload.unsized.spec} cannot be tuned for {target}, because "
                f"{error}. Give one size there."
            ) from error
        return Space(workload, target, sketches).at(workload)

    def at(self, workload: Workload) -> Space:
        """The same programs, judged at the sizes of another workload of the same `general` one."""
        if not (point := dict(workload.problem.point)):
            return self
        sketches = tuple(s.at(point) for s in self.sketches if isinstance(s, NestSketch))
        return replace(self, workload=workload, sketches=sketches)

    @property
    def spec(self) -> str:
        return self.workload.spec

    @property
    def is_cold(self) -> bool:
        return not isinstance(self.workload.algorithm, Irregular) and self.workload.algorithm.cold

    def by_estimate(self, guesses: Sequence[Candidate] = ()) -> list[Candidate]:
        if (formulas := backend_of(self.target.kind).formulas) is None:
            return []
        every = {each.key: each for each in (*guesses, *(s.default for s in self.sketches))}
        legal = [each for each in every.values() if not each.excess()]
        return sorted(legal, key=lambda each: formulas.time_us(each, self.target))
