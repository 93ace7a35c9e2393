"""What the readers of other tuners' logs share: times in seconds, and trees made records."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from nltsp.outcome import Outcome, Source, Status
from nltsp.record import Record
from nltsp.target import Target
from nltsp.tree import Tree

# TVM's tuners store a failure as 1e10 seconds.
NEVER_US = 1e15

_T = TypeVar("_T")
_R = TypeVar("_R")


def attempt(function: Callable[[_T], _R], item: _T) -> _R | Exception:
    try:
        return function(item)
    except Exception as error:  # TVM, and code that unpacks a line, raise errors of any class.
        return error


def times_us(seconds: Iterable[Any] | None) -> tuple[float, ...]:
    """Empty for a failure."""
    times = tuple(1e6 * float(each) for each in seconds or ())
    return times if all(0 < each < NEVER_US for each in times) else ()


def foreign_record(workload: str, target: Target, tree: Tree, times: tuple[float, ...]) -> Record:
    tree.check()
    target.check()
    return Record(workload, target, "", "", {}, tree, Outcome(Status.OK, Source.MEASURED, times), 0)
