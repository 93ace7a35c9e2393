"""Hold some of the data out of training, to know when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from nltsp.cost.models.model import CostModel, Examples
from nltsp.cost.tasks import TimedTrees
from nltsp.errors import InputError

_HELD_OUT = 0.15
_MIN_WORKLOADS, _MIN_RECORDS = 4, 8


@dataclass(frozen=True)
class HeldOutSplit:
    """Training and validation data. Whole workloads are held out if `by_task`.

    With too few workloads to spare one, some records of each task are held out instead.
    """

    training: list[Examples]
    validation: list[Examples]
    by_task: bool

    @staticmethod
    def of(tasks: Sequence[TimedTrees], model: CostModel, seed: int) -> "HeldOutSplit":
        tasks = [task for task in tasks if len(set(task.latency_us)) > 1]
        examples, workloads = [*map(model.examples, tasks)], [task.workload for task in tasks]
        model.targets |= {task.target.kind for task in tasks}
        # A task with few records says too little to choose an epoch by, unless all tasks are as
        # small.
        large = [at for at, each in enumerate(examples) if len(each) >= _MIN_RECORDS]
        small = [each for each in examples if len(each) < _MIN_RECORDS]
        eligible = large or range(len(examples))
        if len(set(groups := [workloads[at] for at in eligible])) >= _MIN_WORKLOADS:
            split = HeldOutSplit.by_group([examples[at] for at in eligible], groups, seed)
            split.training.extend(small if large else ())
            return split
        split = HeldOutSplit(small, [], False)
        for each in (examples[at] for at in large):
            count = max(round(_HELD_OUT * len(each)), 3)
            kept, held = train_test_split(np.arange(len(each)), test_size=count, random_state=seed)
            split.training.append(each.take(kept))
            split.validation.append(each.take(held))
        if not split.validation:
            raise InputError(
                f"there is too little to learn from. Give {_MIN_RECORDS} records of one task, or "
                f"2 each of {_MIN_WORKLOADS} workloads, with times that differ."
            )
        return split

    @staticmethod
    def by_group(examples: Sequence[Examples], groups: Sequence[str], seed: int) -> "HeldOutSplit":
        splitter = GroupShuffleSplit(1, test_size=_HELD_OUT, random_state=seed)
        kept, held = next(splitter.split(groups, groups=groups))
        return HeldOutSplit([examples[at] for at in kept], [examples[at] for at in held], True)
