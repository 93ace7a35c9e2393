"""The tasks that tune one workload at several sizes, and so search among the same programs."""

from collections.abc import Collection, Sequence
from math import prod

import numpy as np

from nltsp.ir.sizes import Point, dimension, value_at
from nltsp.runtime.arrays import Array
from nltsp.schedule.sketch import Candidate
from tuner.backends.space import Space
from tuner.search.ranking import Ranker
from tuner.search.task import Task
from tuner.session.ranges.cover import Variant, cover, predicted
from tuner.session.ranges.packing import Packing, packing_of
from tuner.workloads.workload import Workload

_RIVAL_PACKINGS = 3


class Family:
    """Tasks that each have a `leader`, and the `points` that their programs are to cover."""

    def __init__(self, tasks: Sequence[Task], points: Sequence[Point], ranker: Ranker) -> None:
        self._tasks, self._ranker = tasks, ranker
        self._anchors = [dict(_workload(task).problem.point) for task in tasks]
        general = _workload(tasks[0]).general
        assert general
        self._problem = general.problem
        extents = {n for t in self._problem.inputs + self._problem.outputs for n in t.shape}
        extents |= {*map(dimension, self._anchors[0])}
        # Where there is nothing to compute, there is nothing to score, and any schedule will do.
        least = min(self._anchors, key=lambda anchor: prod(anchor.values()))
        self._points = [
            point if min(value_at(n, point) for n in extents) > 0 else least for point in points
        ]

    def winners(self) -> list[Candidate]:
        return _distinct([task.leader for task in self._tasks if task.leader])

    def best_of_each_packing(self) -> list[Candidate]:
        """The winners, and at each anchor the fastest trial of each way to pack the weights."""
        found = self.winners()
        for history in (task.search.history for task in self._tasks):
            found += {packing_of(c): c for c in history.best(len(history.tried))[::-1]}.values()
        return _distinct(found)

    def compare_packings(self) -> None:
        """Give the likeliest packings a trial at each anchor, where the budget allows."""
        pool = self.best_of_each_packing()
        times = self.by_packing(pool)
        least = np.min([*times.values()], 0)
        rivals = sorted(times, key=lambda p: float(np.log(times[p] / least).mean()))
        for packing in rivals[:_RIVAL_PACKINGS] if rivals[1:] else ():
            own = [candidate for candidate in pool if packing_of(candidate) == packing]
            for task, times_here in zip(
                self._tasks, self._predicted(own, self._anchors).T, strict=True
            ):
                task.try_like(own[int(times_here.argmin())])

    def by_packing(self, pool: Sequence[Candidate]) -> dict[Packing, Array]:
        """For each packing in the pool, the least time that is predicted for it at each point."""
        found = dict[Packing, Array]()
        for candidate, times_us in zip(
            pool, np.exp(self._predicted(pool, self._points)), strict=True
        ):
            packing = packing_of(candidate)
            found[packing] = np.minimum(found.get(packing, np.inf), times_us)
        return found

    def variants(self, pool: Sequence[Candidate], packings: Collection[Packing]) -> list[Variant]:
        pool = [candidate for candidate in pool if packing_of(candidate) in packings]
        return cover(pool, self._predicted(pool, self._points), self._points, self._problem.flops)

    def _predicted(self, pool: Sequence[Candidate], points: Sequence[Point]) -> Array:
        times = [
            {at: us for at, task in enumerate(self._tasks) if (us := task.time_us_like(candidate))}
            for candidate in pool
        ]
        return predicted(pool, times, self._anchors, points, self._ranker)


def _workload(task: Task) -> Workload:
    assert isinstance(task.search.space, Space)
    return task.search.space.workload


def _distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    return [*{(each.sketch.name, each.values): each for each in candidates}.values()]
