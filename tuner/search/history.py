"""All that is known of one workload on one target, from this run and from earlier ones."""

from __future__ import annotations

import copy
import heapq
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from nltsp.outcome import Outcome, Source, Status, Verified
from nltsp.records.log import RecordLog, append_to_each
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate, evaluate_together
from tuner.backends.sketches import Sketches, is_carried_over, was_renamed, without_id
from tuner.search.stale_estimates import estimator_of, refreshed

logger = logging.getLogger(__name__)

# Any other failure of a program that has worked came from the machine, and may have passed.
_LASTING = (Status.WRONG, Status.CRASH, Status.ILLEGAL)
# A program that is slower than the best by more than this factor is seldom needed again.
_WORTH_KEEPING = 1.1


class History:
    """The records of one workload, target and `source`. New records go to every log.

    Earlier records are read from the logs, unless they are given as `found`. `chosen` is the kernel
    that a network last took. `predictions` has the score and the time of each of the model's picks.

    A record under another fingerprint, or under a task's former name, counts if its decisions give
    the loop tree that it stored. A winner that gives another tree is only one of the `hints`.
    """

    def __init__(
        self,
        space: Sketches,
        source: Source,
        logs: Sequence[RecordLog],
        found: Sequence[Record] | None = None,
    ) -> None:
        self._space, self._logs = space, logs
        self.records: list[Record] = []
        self.tried: set[int] = set()
        self.chosen: tuple[Candidate, Record] | None = None
        self.predictions: list[tuple[float, float]] = []
        self._timed: dict[int, tuple[float, Candidate, Record]] = {}
        self._broken: set[int] = set()
        self._whole: History | None = None
        self.best_us: float | None = None
        found = _read(logs, space) if found is None else found
        task = without_id(space.spec), space.target.identity, source
        akin = [
            r
            for r in found
            if (without_id(r.workload), r.target.identity, r.outcome.source) == task
        ]
        named = [r for r in akin if r.workload == space.spec]
        renamed = [r for r in akin if r.workload != space.spec and was_renamed(r.workload)]
        pairs = zip(renamed, space.rebuild_each(renamed), strict=True)
        ours = [replace(record, workload=space.spec) for record, known in pairs if known] + named
        self._load([*filter(None, (refreshed(record, space) for record in ours))], source)
        self._hint = _hint(named, space) if any(r.latency_us for r in named) else _hint(akin, space)

    def _load(self, ours: list[Record], source: Source) -> None:
        worked = any(record.latency_us for record in ours)
        distinct = {(r.at, r.sketch, *sorted(r.decisions.items())): r for r in ours}.values()
        trials = [record for record in distinct if not record.chosen]
        rebuilt = [
            # Where nothing ever worked, the cause was outside the candidates, and may be mended.
            # A prediction leaves no record of working.
            candidate if worked or (source is Source.PREDICTED and status in _LASTING) else None
            for candidate, status in zip(
                self._space.rebuild_each(trials), (r.outcome.status for r in trials), strict=True
            )
        ]
        evaluate_together(filter(None, rebuilt), with_trees=False)
        for record, candidate in zip(trials, rebuilt, strict=True):
            self._note(_as_it_holds(record, candidate), candidate, earlier=True)
        self._earlier = len(self.records)
        # A fleet's chips may differ only in their features, and each keeps its own choice.
        features, choices = self._space.target.features, (r for r in ours if r.chosen)
        for record in sorted(choices, key=lambda r: (r.target.features == features, r.at))[-1:]:
            if (candidate := self._space.rebuild(record)) and candidate.key not in self._broken:
                self.chosen = candidate, _as_it_holds(record, candidate)

    @property
    def hints(self) -> list[Candidate]:
        """What comes nearest to an earlier winner that cannot be rebuilt, until it is tried."""
        hint = self._hint
        is_offered = hint and hint.sketch in self._space.sketches
        return [hint] if hint and is_offered and hint.key not in self.tried else []

    @property
    def unverified(self) -> list[Candidate]:
        """The fastest program, if only other rules' form of it was ever run."""
        return [each for each in self.best(1) if is_carried_over(self.record_of(each), each)]

    def widen(self, space: Sketches) -> None:
        """Go on in a space that has more sketches, of which none is on record."""
        self._space = space

    def within(self, space: Sketches) -> History:
        """A history of only some of the sketches. Records that it gains are added here too."""
        part = copy.copy(self)
        part._space, part._whole, part._earlier = space, self, len(self.records)
        part.records, part.tried, part._broken = [*self.records], {*self.tried}, {*self._broken}
        part._timed = {key: e for key, e in self._timed.items() if e[1].sketch in space.sketches}
        part._find_best()
        return part

    @property
    def new(self) -> list[Record]:
        return self.records[self._earlier :]

    @property
    def default_us(self) -> float | None:
        default = self._space.default
        return None if default.excess() else self._timed.get(default.key, [None])[0]

    def best(self, count: int, within: float = math.inf) -> list[Candidate]:
        """The fastest candidates that have never failed. The earlier one wins a tie."""
        ranked = heapq.nsmallest(count, self._timed.values(), key=lambda entry: entry[0])
        return [candidate for time_us, candidate, _ in ranked if time_us <= within * ranked[0][0]]

    def record(self, candidate: Candidate, outcome: Outcome) -> Record:
        space, sketch = self._space, candidate.sketch
        program = sketch.name, sketch.fingerprint, candidate.decisions, candidate.tree
        record = Record(space.spec, space.target, *program, outcome, round(time.time(), 3))
        return replace(record, estimator=estimator_of(outcome.source, space.target))

    def record_of(self, candidate: Candidate) -> Record:
        """The trial of one of the `best`."""
        _, _, record = self._timed[candidate.key]
        return record

    def time_us_of(self, candidate: Candidate) -> float | None:
        return self._timed[candidate.key][0] if candidate.key in self._timed else None

    def add(self, candidate: Candidate, outcome: Outcome) -> None:
        record = self.record(candidate, outcome)
        append_to_each(self._logs, [record])
        for history in filter(None, (self, self._whole)):
            history._note(record, candidate)
        if candidate.score is not None and record.latency_us:
            self.predictions.append((candidate.score, record.latency_us))

    def choose(self, candidate: Candidate, outcome: Outcome, everywhere: bool) -> None:
        """Record a network's choice, in the run's own log alone unless it holds `everywhere`."""
        self.chosen = candidate, replace(self.record(candidate, outcome), chosen=True)
        append_to_each(self._logs if everywhere else self._logs[:1], [self.chosen[1]])

    def _note(self, record: Record, candidate: Candidate | None, earlier: bool = False) -> None:
        self.records.append(record)
        if candidate is None:
            return
        self.tried.add(candidate.key)
        if record.outcome.status is not Status.OK and (
            not earlier or record.outcome.status in _LASTING
        ):
            self._broken.add(candidate.key)
            if self._timed.pop(candidate.key, None):
                self._find_best()
        elif record.latency_us is not None and candidate.key not in self._broken:
            key, latency_us = candidate.key, record.latency_us
            is_new, self.best_us = key not in self._timed, min(latency_us, self.best_us or math.inf)
            if latency_us > _WORTH_KEEPING * self.best_us:
                candidate.forget_program()
            self._timed[key] = latency_us, candidate, record
            if not is_new:
                self._find_best()

    def _find_best(self) -> None:
        self.best_us = min((latency_us for latency_us, _, _ in self._timed.values()), default=None)


def _as_it_holds(record: Record, candidate: Candidate | None) -> Record:
    """A record that is carried over keeps its time, but nobody has verified today's program."""
    if candidate is None or not is_carried_over(record, candidate):
        return record
    return replace(record, outcome=replace(record.outcome, verified=Verified.NO, max_error=None))


def _hint(records: list[Record], space: Sketches) -> Candidate | None:
    """The candidate nearest to an earlier winner, if that winner cannot be rebuilt.

    The winner is the last that a network chose, or else the fastest by the latest estimator.
    """
    timed = [record for record in records if record.latency_us]
    timed.sort(key=lambda r: (not r.chosen, -r.estimator, -r.at if r.chosen else r.latency_us))
    if not timed or (timed[0].workload == space.spec and space.rebuild(timed[0])):
        return None
    return space.nearest(timed[0])


def _read(logs: Sequence[RecordLog], space: Sketches) -> list[Record]:
    """The logs' records. It warns if the first log has the workload on other targets only."""
    found = logs[0].useful() if logs else []
    targets = [record.target for record in found if record.workload == space.spec]
    if targets and space.target.identity not in {target.identity for target in targets}:
        ours, other = (f"{t} ({t.device}, cores={t.cores})" for t in (space.target, targets[0]))
        message = "%s has no record for %s. Those for %s are kept, and not used."
        logger.warning(message, logs[0].path, ours, other)
    return found + [record for log in logs[1:] for record in log.useful()]
