"""Bring the records of an earlier estimator up to today's, so that their trials are not lost."""

from dataclasses import replace

from nltsp.ir.target import Target
from nltsp.outcome import Source
from nltsp.records.record import Record
from tuner.backends.kinds import backend_of
from tuner.backends.sketches import Sketches


def estimator_of(source: Source, target: Target) -> int:
    """What a new record says of how its time was estimated."""
    formulas = backend_of(target.kind).formulas if source is Source.ESTIMATED else None
    return formulas.version if formulas else 0


def refreshed(record: Record, space: Sketches) -> Record | None:
    """The same trial with today's estimate, or None if its program can no longer be derived."""
    target = space.target
    if record.estimator == estimator_of(record.outcome.source, target) or not record.latency_us:
        return record
    formulas, candidate = backend_of(target.kind).formulas, space.rebuild(record)
    if not (formulas and candidate):
        return None
    outcome = replace(record.outcome, times_us=(formulas.time_us(candidate, target),))
    return replace(record, target=target, outcome=outcome, estimator=formulas.version)
