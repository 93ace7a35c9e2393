"""Ansor's task scheduler: each round goes to the task that should gain the network the most."""

from collections.abc import Sequence
from statistics import fmean, median

from nltsp.records.record import Record
from tuner.search import store
from tuner.search.budget import Budget
from tuner.session.network.task import Task

# The model's guess, and the default schedule beside it.
_FIRST_TRIALS = 2
# A first round takes about this share off a task's time, and later ones ever less.
_FIRST_GAIN, _DECAY = 0.1, 1.5
# How much of a round's gain the next is expected to repeat.
_MOMENTUM = 0.15
_SIMILAR, _MAX_DISTANCE = 2, 8
_OTHER_TASKS, _RECORDS_OF_EACH = 3, 40


def first_round(tasks: Sequence[Task], budget: Budget) -> None:
    """Every task gets a trial before any gets more."""
    for done, task in enumerate(tasks):
        spare = budget.trials - budget.used_trials - sum(not t.is_plain for t in tasks[done + 1 :])
        task.start(budget.allow(_FIRST_TRIALS if spare >= _FIRST_TRIALS else 1), tasks[:done])


def search(tasks: Sequence[Task], budget: Budget) -> str:
    """Go on until the budget or every space is spent, and say which."""
    recent: list[Task] = []
    while budget.remains():
        if not (waiting := [task for task in tasks if task.is_open]):
            return "no task has anything left to try"
        twins = max(waiting, key=lambda each: _expected_gain(each, tasks)).twins
        task = min((t for t in twins if t.is_open), key=lambda t: len(t.gains) / t.count)
        recent = [other for other in recent if other is not task][-_OTHER_TASKS:]
        others = [record for other in recent for record in other.records[-_RECORDS_OF_EACH:]]
        task.step(others, _similar(task, tasks))
        recent.append(task)
    return "the time is up" if budget.allow(1) else "the trials are spent"


def _expected_gain(task: Task, tasks: Sequence[Task]) -> float:
    """In microseconds of the network's time, for a second of search.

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
    return sum(twin.count * twin.best_us for twin in task.twins) * share / round_s


def _kind(task: Task) -> str:
    return task.workload.spec.partition(":")[0]


def _speed(task: Task) -> float:
    return task.workload.problem.flops / task.best_us


def _similar(task: Task, tasks: Sequence[Task]) -> list[list[Record]]:
    """The best record of each of the nearest tasks that have been searched."""
    searched = [other for other in tasks if other is not task and other.gains and other.records]
    distances = {
        other: store.distance(task.workload.spec, other.workload.spec) for other in searched
    }
    near = sorted((t for t in searched if distances[t] <= _MAX_DISTANCE), key=distances.__getitem__)
    timed = [[r for r in other.records if r.latency_us] for other in near[:_SIMILAR]]
    return [sorted(each, key=lambda record: record.latency_us or 0)[:1] for each in timed]
