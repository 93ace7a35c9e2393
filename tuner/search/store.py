"""The user's library of records across runs: a file for each workload."""

import hashlib
import math
import re
from contextlib import suppress
from pathlib import Path

from nltsp.errors import InputError
from nltsp.lines import lines_of
from nltsp.outcome import Source
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from tuner.backends.sketches import Sketches, was_renamed, without_id
from tuner.workloads.spec import keys_of

_SIMILAR = 3
_RECORDS_OF_EACH = 128
# Where the nearest are of other targets, only so many files are read in vain.
_FILES_READ = 8


def log_path(store: Path, spec: str) -> Path:
    return store / f"{hashlib.sha256(spec.encode()).hexdigest()[:16]}.jsonl"


def similar(store: Path | None, space: Sketches, source: Source) -> list[list[Record]]:
    """Timed records of the same operator at other sizes: the nearest first, each fastest first."""
    spec, found = space.spec, list[list[Record]]()
    paths = sorted(store.glob("*.jsonl")) if store else []
    distances = {path: distance(spec, _spec_in(path)) for path in paths}
    near = sorted((p for p in paths if 0 < distances[p] < math.inf), key=distances.__getitem__)
    for path in near[:_FILES_READ]:
        with suppress(InputError):
            wanted = space.target.identity, source
            records = RecordLog(path).useful()
            timed = [
                r
                for r in records
                if not r.chosen and (r.target.identity, r.outcome.source) == wanted
            ]
            newest = max((r.estimator for r in timed), default=0)
            timed = [r for r in timed if r.estimator == newest]
            timed = sorted((r for r in timed if r.latency_us), key=lambda r: r.latency_us or 0)
            found += [timed[:: math.ceil(len(timed) / _RECORDS_OF_EACH)]] if timed else []
        if len(found) == _SIMILAR:
            break
    return found


def under_former_names(store: Path | None, spec: str) -> list[Record]:
    """The records that an earlier release may have stored for this task of a network."""
    found = list[Record]()
    for path in sorted(store.glob("*.jsonl")) if store else ():
        if was_renamed(theirs := _spec_in(path)) and without_id(theirs) == without_id(spec):
            with suppress(InputError):
                found += RecordLog(path).useful()
    return found


def _spec_in(path: Path) -> str:
    with suppress(OSError, InputError), path.open("rb") as file:
        for line in lines_of(file):
            with suppress(ValueError, LookupError, TypeError):
                return str(line.value()["workload"])
    return ""


def distance(spec: str, other: str) -> float:
    """How unlike two workloads are, in doublings of their sizes.

    A word that differs counts as two doublings, and another operator is infinitely far.
    """
    (name, ours), (other_name, theirs) = keys_of(spec), keys_of(other)
    if name != other_name or "dtype" not in ours:
        return math.inf
    total = 0.0
    for key in ours | theirs:
        first, second = ours.get(key, "0"), theirs.get(key, "0")
        if all(re.fullmatch("[0-9]{1,10}", each) for each in (first, second)):
            total += abs(math.log2((1 + int(first)) / (1 + int(second))))
        else:
            total += 2 * (first != second)
    return total
