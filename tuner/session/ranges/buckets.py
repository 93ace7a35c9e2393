"""Use the records of release 0.1.0, which tuned a range of rows on Ascend in buckets.

A bucket's SPEC has its own range, as in `m=17..64`. Its programs were other than today's, so its
times no longer count, and its winner's decisions are only tried first.
"""

import re
from collections.abc import Iterable

from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate
from tuner.backends.space import Space
from tuner.workloads.workload import Workload

_ROWS = re.compile(r"(?<=:m=)([0-9]{1,10})\.\.([0-9]{1,10})")


def bucket_of(record: Record, anchor: Workload) -> range:
    """The rows of the record's bucket. It is empty unless that is of the anchor's workload."""
    found = _ROWS.search(record.workload)
    if found and anchor.general and _ROWS.sub(found[0], anchor.general.spec) == record.workload:
        return range(int(found[1]), int(found[2]) + 1)
    return range(0)


def bucket_winners(space: Space, records: Iterable[Record]) -> list[Candidate]:
    """What comes nearest to the winner of the bucket that has the space's size, if any does."""
    anchor, rows = space.workload, dict(space.workload.problem.point).get("m", 0)
    timed = [r for r in records if r.latency_us and r.target.identity == space.target.identity]
    own = sorted(
        (r for r in timed if rows in bucket_of(r, anchor)), key=lambda r: r.latency_us or 0
    )
    return [*filter(None, map(space.nearest, own[:1]))]
