"""The search space of a workload on a target: the sketches that the rules derive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from nltsp.errors import InputError
from nltsp.ir.index import VariesError
from nltsp.ir.target import Target
from nltsp.schedule.sketch import Candidate, NestSketch, Sketch
from tuner.backends.backend import RuleOptions
from tuner.backends.kinds import backend_of
from tuner.backends.sketches import Recipe, Sketches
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
        return LazySpace(workload, target, RuleOptions(use_winograd, on_device)).of(lambda _: True)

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


class LazySpace:
    """A workload's space, of which each sketch is derived when it is first wanted."""

    def __init__(self, workload: Workload, target: Target, options: RuleOptions) -> None:
        self._workload, self._target, self._derived = workload, target, dict[Recipe, Sketch]()
        backend, problem = backend_of(target.kind), workload.problem
        algorithm = workload.unsized.algorithm
        with self._refusing_sizes():
            if isinstance(algorithm, Irregular):
                sketches = backend.irregular_sketches(algorithm, problem, target)
                self.recipes = [*map(Recipe.of, sketches)]
            else:
                self.recipes = [*backend.recipes(algorithm, problem, target, options)]

    def of(self, is_wanted: Callable[[Recipe], bool]) -> Space:
        """The space of the wanted sketches and of the first, which has the default schedule."""
        wanted = [each for at, each in enumerate(self.recipes) if not at or is_wanted(each)]
        with self._refusing_sizes():
            self._derived |= {each: each.derive() for each in wanted if each not in self._derived}
        sketches = tuple(self._derived[each] for each in wanted)
        return Space(self._workload, self._target, sketches).at(self._workload)

    @contextmanager
    def _refusing_sizes(self) -> Iterator[None]:
        try:
            yield
        except VariesError as error:
            raise InputError(
                f"{self._workload.unsized.spec} cannot be tuned for {self._target}, because "
                f"{error}. Give one size there."
            ) from error
