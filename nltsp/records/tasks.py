"""Sort records into tasks, for a model to learn from."""

from collections.abc import Iterable, Sequence

from nltsp.cost.models.model import MAX_RECORDS, CostModel
from nltsp.cost.tasks import TimedTrees
from nltsp.records.record import Record


def tasks_of(records: Iterable[Record]) -> list[TimedTrees]:
    """The records grouped into tasks. Only trials that have a time are used."""
    tasks: dict[object, TimedTrees] = {}
    for record in records:
        if (latency_us := record.latency_us) and not record.chosen:
            key = record.workload, record.target.identity, record.outcome.source, record.estimator
            if key not in tasks:
                tasks[key] = TimedTrees(record.workload, record.target, record.outcome.source)
            tasks[key].add(record.tree, latency_us)
    return list(tasks.values())


def learn(model: CostModel, records: Sequence[Record]) -> None:
    """Adapt the model to the latest of a search's records."""
    model.update(tasks_of(records[-MAX_RECORDS:]))
