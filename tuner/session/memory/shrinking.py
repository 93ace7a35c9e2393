"""Once the search is over, take back the memory that buys next to no speed."""

from collections.abc import Sequence

import numpy as np

from tuner.session.memory.planning import Planned
from tuner.session.network.task import LayerTask

_LIMITS, _SLOWDOWN = 11, 1.02


def shrink(tasks: Sequence[LayerTask], planned: Planned) -> None:
    """Each task takes the fastest of its tuned kernels that fits the lowest limit that will do."""
    kernels = {task: found for task in tasks if (found := task.kernels())}
    most_us = _SLOWDOWN * sum(task.weight * found[0][1] for task, found in kernels.items())
    for limit in np.linspace(planned.rooms.least_bytes, planned.limit_bytes, _LIMITS)[:-1]:
        by_spec = planned.rooms.within(int(limit))
        rooms = {task: by_spec[task.workload.unsized.spec] for task in kernels}
        chosen = {
            task: fitting[0]
            for task, found in kernels.items()
            if (fitting := [each for each in found if rooms[task].holds(each[0])])
        }
        total_us = sum(task.weight * time_us for task, (_, time_us, _) in chosen.items())
        if len(chosen) == len(kernels) and total_us <= most_us:
            for task, (_, _, candidate) in chosen.items():
                task.shrink(rooms[task], candidate)
            return
