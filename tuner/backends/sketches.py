"""The sketches of one task, and the candidates that its records stand for."""

from abc import ABC, abstractmethod

from nltsp.ir.target import Target
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate, Sketch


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

    def rebuild(self, record: Record) -> Candidate | None:
        """The record's very program, or None if today's rules no longer derive it."""
        for sketch in self.sketches:
            if sketch.name == record.sketch and sketch.fingerprint == record.fingerprint:
                values = tuple(record.decisions.get(hole.name, 0) for hole in sketch.holes)
                offered = all(
                    v in hole.choices for v, hole in zip(values, sketch.holes, strict=True)
                )
                candidate = Candidate(sketch, values)
                return candidate if offered and candidate.excess() is None else None
        return None
