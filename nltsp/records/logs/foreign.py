"""What the readers of other tuners' logs share: catching errors, and making records of trees."""

from collections.abc import Callable
from typing import TypeVar

from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.record import Record
from nltsp.schedule.tree import Tree

_T = TypeVar("_T")
_R = TypeVar("_R")


def attempt(function: Callable[[_T], _R], item: _T) -> _R | Exception:
    try:
        return function(item)
    except Exception as error:  # TVM, and code that unpacks a line, raise errors of any class.
        return error


def foreign_record(workload: str, target: Target, tree: Tree, times: tuple[float, ...]) -> Record:
    tree.check()
    target.check()
    return Record(workload, target, "", "", {}, tree, Outcome(Status.OK, Source.MEASURED, times), 0)
