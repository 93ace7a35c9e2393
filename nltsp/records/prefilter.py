"""Choose the lines of a long file of records that a search needs, without decoding them all."""

import heapq
import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from nltsp.lines import Line

# A task with no more than `_ALL` lines is read whole.
_ALL, _LATEST, _OF_A_SKETCH = 1024, 128, 8
_HEAD = re.compile(
    rb'{"format":1,("workload":"[^"]*","target":[^]]*]}),'
    rb'("sketch":"[^"]*","fingerprint":"[^"]*"),"decisions":({[^}]*})'
)
_TAIL = re.compile(rb'"outcome":{"status":"\w+","source":("\w+")(?:,"times_us":\[([-+.,e\d]+)])?')

_Numbered = tuple[int, Line]
_Programs = dict[Hashable, tuple[float, _Numbered]]


class _LineSummary(NamedTuple):
    """What the filter reads of a record's line.

    A record's `task` is its workload, target and source. A failure's `time_us` is 0.
    """

    task: Hashable
    sketch: Hashable
    decisions: Hashable
    time_us: float
    chosen: bool


def useful_lines(lines: Iterable[Line]) -> list[Line]:
    """The lines to keep, in order.

    They are each task's latest, and each sketch's fastest, last failed and last chosen.
    """
    counts = Counter[Hashable]()
    latest = defaultdict[Hashable, deque[_Numbered]](lambda: deque(maxlen=_ALL))
    untimed = defaultdict[Hashable, deque[_Numbered]](lambda: deque(maxlen=_OF_A_SKETCH))
    timed = defaultdict[Hashable, _Programs](dict)
    for numbered in enumerate(lines):
        task, sketch, decisions, time_us, chosen = _summary(numbered[1])
        counts[task] += 1
        latest[task].append(numbered)
        if chosen or not time_us:
            untimed[task, sketch, chosen].append(numbered)
            continue
        (programs := timed[task, sketch])[decisions] = time_us, numbered
        if len(programs) > _LATEST:
            timed[task, sketch] = _fastest(programs)
    kept = dict(each for group in untimed.values() for each in group)
    kept.update(each for programs in timed.values() for _, each in _fastest(programs).values())
    for task, group in latest.items():
        kept.update([*group][-_LATEST:] if counts[task] > _ALL else group)
    return [kept[at] for at in sorted(kept)]


def _fastest(programs: _Programs) -> _Programs:
    return dict(heapq.nsmallest(_OF_A_SKETCH, programs.items(), key=lambda item: item[1][0]))


def _summary(line: Line) -> _LineSummary:
    """Summarize a line. If it is spelt as we write it, its tree, the bulk of it, is not parsed."""
    text = line.content
    try:
        if (head := _HEAD.match(text)) and (tail := _TAIL.match(text, text.rfind(b'"outcome":'))):
            times, chosen = (tail[2] or b"0").split(b","), text.endswith(b'"chosen":true}')
            return _LineSummary((head[1], tail[1]), head[2], head[3], _middle(times), chosen)
        record = line.value()
        outcome, program = record["outcome"], (record["fingerprint"], record["decisions"])
        task = record["format"], record["workload"], record["target"], outcome["source"]
        time_us, chosen = _middle(outcome.get("times_us") or [0]), bool(record.get("chosen"))
        return _LineSummary(repr(task), repr(program[0]), repr(program[1]), time_us, chosen)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return _LineSummary(None, None, None, 0, False)  # The log reports the fault.


def _middle(times: Iterable[bytes | float]) -> float:
    ordered = sorted(map(float, times))
    return ordered[len(ordered) // 2]
