"""The sketches of one task, and the candidates that its records stand for."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nltsp.ir import fingerprint
from nltsp.ir.target import Target
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate, Hole, Sketch, evaluate_together

_ID = re.compile(r"(?<=[:,]id=)[^,]*")


@dataclass(frozen=True)
class Recipe:
    """A sketch that may not be derived yet. A first choice is sought where one `is_likely`."""

    name: str
    derive: Callable[[], Sketch]
    is_likely: bool = True

    @staticmethod
    def of(sketch: Sketch) -> "Recipe":
        return Recipe(sketch.name, lambda: sketch)

    @property
    def family(self) -> str:
        return self.name.partition("/")[0]


class Sketches(ABC):
    """The candidates for something that records name by its `spec`."""

    target: Target
    sketches: tuple[Sketch, ...]

    @property
    @abstractmethod
    def spec(self) -> str: ...

    @property
    def default(self) -> Candidate:
        """The schedule that a person would write first."""
        return self.sketches[0].default

    @property
    def is_cold(self) -> bool:
        """Whether the weights come from memory at each call, as a network's do."""
        return False

    def by_estimate(self, guesses: Sequence[Candidate] = ()) -> list[Candidate]:
        """The guesses and each sketch's default, fastest first, if formulas can estimate them."""
        return []

    def narrowed(self, refused: Candidate, reason: str) -> "Sketches":
        """The space without the candidates that a compiler would refuse for the same reason."""
        return self

    def rebuild(self, record: Record) -> Candidate | None:
        """The program that the record's time is of, or None if today's rules no longer derive it.

        If the fingerprint has changed, it is the program that has the record's very loop tree.
        The time then still ranks it, but it must be verified again: see `is_carried_over`.
        """
        return self.rebuild_each([record])[0]

    def rebuild_each(self, records: Sequence[Record]) -> list[Candidate | None]:
        """`rebuild` for many records, whose trees are worked out together."""
        pairs = [(record, self._readings(record)) for record in records]
        evaluate_together(c for r, found in pairs for c in found if is_carried_over(r, c))
        return [
            next((c for c in found if not is_carried_over(r, c) or c.tree == r.tree), None)
            for r, found in pairs
        ]

    def nearest(self, record: Record) -> Candidate | None:
        """The legal candidate that comes nearest to the record's decisions. No time is known."""
        sketch = self._sketch_of(record)
        candidate = carried_over(record.decisions, sketch) if sketch else None
        return candidate if candidate and not candidate.excess() else None

    def _readings(self, record: Record) -> list[Candidate]:
        """The legal candidates that have the record's decisions.

        A hole that is newer than the record may be at its default, or switched off.
        """
        if (sketch := self._sketch_of(record)) is None:
            return []
        unknown = [{}] if sketch.fingerprint == record.fingerprint else _guesses(sketch)
        found = []
        for guess in unknown:
            decisions = guess | record.decisions
            if all(decisions.get(hole.name) in hole.choices for hole in sketch.holes):
                found.append(Candidate(sketch, tuple(decisions[h.name] for h in sketch.holes)))
        return [each for each in dict.fromkeys(found) if each.excess() is None]

    def _sketch_of(self, record: Record) -> Sketch | None:
        named = [sketch for sketch in self.sketches if sketch.name == record.sketch]
        return min(named, key=lambda each: each.fingerprint != record.fingerprint, default=None)


def _guesses(sketch: Sketch) -> list[dict[str, int]]:
    return [sketch.default.decisions, {hole.name: hole.choices[0] for hole in sketch.holes}]


def is_carried_over(record: Record, candidate: Candidate) -> bool:
    """Whether the record was made by other rules, so that its verdict may not hold any more."""
    return record.fingerprint != candidate.sketch.fingerprint


def carried_over(decisions: Mapping[str, int], sketch: Sketch) -> Candidate:
    """The sketch's nearest choices to decisions that were made for another.

    Holes that agree in all but the names of their stages go by their order. A sum is named as the
    result only where it has no epilogue.
    """
    names = [hole.name for hole in sketch.holes]
    if [*map(_without_stage, names)] == [*map(_without_stage, decisions)]:
        decisions = dict(zip(names, decisions.values(), strict=True)) | dict(decisions)

    def nearest(hole: Hole) -> int:
        wanted = decisions.get(hole.name, hole.default)
        return min(hole.choices, key=lambda choice: abs(choice - wanted))

    return Candidate(sketch, tuple(map(nearest, sketch.holes)))


def _without_stage(hole: str) -> str:
    return hole.rpartition(".")[2]


def without_id(spec: str) -> str:
    """What a network's task is called apart from its fingerprint. Any other SPEC stays whole."""
    return _ID.sub("", spec)


def was_renamed(spec: str) -> bool:
    """Whether it is a network's task under a name that this release no longer gives."""
    found = _ID.search(spec)
    return found is not None and not fingerprint.is_current(found[0])
