"""What the readers of other tuners' logs share: times in seconds, and trees made records."""

from collections.abc import Iterable
from typing import Any

from nltsp.outcome import Outcome, Source, Status
from nltsp.record import Record
from nltsp.target import Target
from nltsp.tree import Tree

# TVM's tuners store a failure as 1e10 seconds.
NEVER_US = 1e15


def times_us(seconds: Iterable[Any] | None) -> tuple[float, ...]:
    """Empty for a failure."""
    times = tuple(1e6 * float(each) for each in seconds or ())
    return times if all(0 < each < NEVER_US for each in times) else ()


def foreign_record(workload: str, target: Target, tree: Tree, times: tuple[float, ...]) -> Record:
    tree.check()
    return Record(workload, target, "", "", {}, tree, Outcome(Status.OK, Source.MEASURED, times), 0)
