"""Bring the records of an earlier estimator up to today's, so that their trials are not lost."""

from dataclasses import replace

from measure.ascend import estimate
from nltsp.codegen.triton.source import launches
from nltsp.ir.nest import Nest
from nltsp.outcome import Source
from nltsp.records.record import Record
from tuner.backends.sketches import Sketches


def estimator_of(source: Source) -> int:
    """What a new record says of how its time was estimated."""
    return estimate.VERSION if source is Source.ESTIMATED else 0


def refreshed(record: Record, space: Sketches) -> Record | None:
    """The same trial with today's estimate, or None if its program can no longer be derived."""
    if record.estimator == estimator_of(record.outcome.source) or not record.latency_us:
        return record
    candidate = space.rebuild(record)
    if not (candidate and isinstance(candidate.program, Nest)):
        return None
    time_us = estimate.time_us(launches(candidate.program, space.target), space.target.chip)
    outcome = replace(record.outcome, times_us=(time_us,))
    return replace(record, target=space.target, outcome=outcome, estimator=estimate.VERSION)
