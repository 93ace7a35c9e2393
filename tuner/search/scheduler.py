"""The task scheduler: share a run's budget among its tasks.

As in Ansor, each round goes to the task that should gain the run the most. Where trials of
different tasks can be made side by side, every task that wants a round has one at once.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, median

from nltsp.outcome import Outcome
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate
from tuner.search import store
from tuner.search.budget import Budget
from tuner.search.task import Task

# The model's guess, and the default schedule beside it.
_FIRST_TRIALS = 2
# A first round takes about this share off a task's time, and later ones ever less.
_FIRST_GAIN, _DECAY = 0.1, 1.5
# How much of a round's gain the next is expected to repeat.
_MOMENTUM = 0.15
_SIMILAR, _MAX_DISTANCE = 2, 8
_OTHER_TASKS, _RECORDS_OF_EACH = 3, 40

# Makes the trials of many tasks, and gives each one's position and outcome as it becomes known.
JointTrials = Callable[[Sequence[tuple[Task, Candidate]]], Iterable[tuple[int, Outcome]]]


def first_round(tasks: Sequence[Task], budget: Budget) -> None:
    """Start the tasks. Every task gets a trial before any gets more."""
    for done, task in enumerate(tasks):
        task.prepare(tasks[:done])
    for done, task in enumerate(tasks):
        spare = budget.trials - budget.used_trials - sum(not t.is_plain for t in tasks[done + 1 :])
        task.start(budget.allow(_FIRST_TRIALS if spare >= _FIRST_TRIALS else 1), tasks[:done])


def search(
    tasks: Sequence[Task],
    budget: Budget,
    jointly: JointTrials | None = None,
    pause: float = math.inf,
) -> str:
    """Give out rounds until no task wants another, and say why that is.

    It also returns once the share `pause` of the budget is spent.
    """
    recent: list[Task] = []
    while budget.progress < pause and (waiting := [t for t in tasks if t.wants_a_round(budget)]):
        if jointly:
            proposed = [(task, candidate) for task in waiting for candidate in task.proposals()]
            for at, outcome in jointly(proposed) if proposed else ():
                proposed[at][0].search.count(proposed[at][1], outcome)
            continue
        twins = max(waiting, key=lambda each: _expected_gain(each, tasks)).twins
        task = min((t for t in twins if t.is_open), key=lambda t: len(t.gains) / t.count)
        recent = [other for other in recent if other is not task][-_OTHER_TASKS:]
        others = [record for other in recent for record in other.records[-_RECORDS_OF_EACH:]]
        task.step(others, _similar(task, tasks))
        recent.append(task)
    return "no task has anything left to try" if budget.remains() else budget.ending


def _expected_gain(task: Task, tasks: Sequence[Task]) -> float:
    """How much of the task's `stake` a second of search should gain.

    It looks back at the last round, and ahead to the speed that tasks of its kind have reached.
    Twins share what they find, and so count as one.
    """
    if not task.best_us:
        return float("inf")
    kind, rounds = _kind(task), sum(len(twin.gains) for twin in task.twins)
    fastest = max(_speed(other) for other in tasks if other.best_us and _kind(other) == kind)
    hope = _FIRST_GAIN * (2 - _speed(task) / fastest) / (1 + rounds) ** _DECAY
    share: float = hope + _MOMENTUM * fmean(sum(twin.gains[-1:]) for twin in task.twins)
    usual_s = median([each.seconds / len(each.gains) for each in tasks if each.gains] or [1])
    round_s = (usual_s + sum(twin.seconds for twin in task.twins)) / (1 + rounds)
    return sum(twin.stake for twin in task.twins) * share / round_s


def _kind(task: Task) -> str:
    return task.spec.partition(":")[0]


def _speed(task: Task) -> float:
    return task.flops / task.best_us


def _similar(task: Task, tasks: Sequence[Task]) -> list[list[Record]]:
    """The best record of each of the nearest tasks that have been searched."""
    searched = [other for other in tasks if other is not task and other.gains and other.records]
    distances = {other: store.distance(task.spec, other.spec) for other in searched}
    near = sorted((t for t in searched if distances[t] <= _MAX_DISTANCE), key=distances.__getitem__)
    timed = [[r for r in other.records if r.latency_us] for other in near[:_SIMILAR]]
    return [sorted(each, key=lambda record: record.latency_us or 0)[:1] for each in timed]
