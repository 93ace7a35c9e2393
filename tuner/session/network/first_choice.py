"""The model's first choice for a task, as a run with no trials has left it in the cache."""

from dataclasses import dataclass

from nltsp.cache.entries import users_cache
from nltsp.ir.algorithm import Algorithm
from nltsp.outcome import Outcome
from nltsp.schedule.sketch import Candidate
from tuner.backends.space import Space
from tuner.session.session import Session
from tuner.workloads.workload import Workload


@dataclass(frozen=True)
class FirstChoice:
    """A candidate that the model chose, and the `outcome` of its check on this kind of machine."""

    sketch: str
    values: tuple[int, ...]
    outcome: Outcome

    @staticmethod
    def recalled(key: object) -> "FirstChoice | None":
        found: FirstChoice | None = users_cache().get(key)
        return found

    @staticmethod
    def remember(key: object, candidate: Candidate, outcome: Outcome) -> None:
        users_cache().put(key, FirstChoice(candidate.sketch.name, candidate.values, outcome))

    def among(self, space: Space) -> Candidate | None:
        named = (sketch for sketch in space.sketches if sketch.name == self.sketch)
        return next((Candidate(sketch, self.values) for sketch in named), None)


def key_of(session: Session, workload: Workload, barred: frozenset[str]) -> object:
    """All that a choice depends on, where nothing limits the task's memory or its packing."""
    setup, algorithm = session.setup, workload.unsized.algorithm
    assert isinstance(algorithm, Algorithm)
    chooser = session.ranker.identity, setup.seed, setup.options.winograd, sorted(barred)
    return "first choice", algorithm.spelling, workload.spec, setup.target, chooser
