"""The tasks that tune a network's parts at their anchors, and the programs that come of them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from nltsp.ir.sizes import Point, value_at
from nltsp.runtime.arrays import Array
from nltsp.schedule.sketch import Candidate
from tuner.search.ranking import Ranker
from tuner.session.network.assembly import Branch
from tuner.session.network.part import Subgraph, workloads_of
from tuner.session.network.task import LayerTask
from tuner.session.ranges.anchors import MAX_ANCHORS, anchors_of, is_measurable
from tuner.session.ranges.family import Family
from tuner.session.ranges.packing import Choices, Packing, shared_packings
from tuner.workloads.workload import Workload

_POINTS, _HURRIED_ANCHORS = 64, 2


class _SizedLayers(NamedTuple):
    """The layers of one part that are one task at one size, and that size at the part's points."""

    part: int
    layers: int
    points: Sequence[Point]


class Coverage:
    """The sizes at which parts are tuned. `views` has all the parts at each of their anchors.

    The first view is of middling size, and is the one that a report shows. Parts of fixed sizes are
    their own only view. A run that `is_hurried` has fewer anchors.
    """

    def __init__(self, parts: Sequence[Subgraph], is_hurried: bool = False) -> None:
        most = _HURRIED_ANCHORS if is_hurried else MAX_ANCHORS
        self.parts, anchors = parts, [_anchors(part, most) for part in parts]
        self.has_ranges = any(part.ranges for part in parts)
        count = max(map(len, anchors))
        order = sorted(range(count), key=lambda at: abs(at - (count - 1) / 2))
        self.points = [[own[at * len(own) // count] for own in anchors] for at in order]
        self.views = [
            [part.at(point) for part, point in zip(parts, points, strict=True)]
            for points in self.points
        ]
        self.tasks: Sequence[LayerTask] = ()

    @cached_property
    def workloads(self) -> list[tuple[Workload, int]]:
        """The distinct tasks of all views, with how many layers each is in its first view."""
        found = dict[str, tuple[Workload, int]]()
        for workload, count in (pair for view in self.views for pair in workloads_of(view)):
            found.setdefault(workload.spec, (workload, count))
        return [*found.values()]

    def tasks_of(self, view: Sequence[Subgraph]) -> list[LayerTask]:
        specs = {layer.task.spec for part in view for layer in part.layers}
        return [task for task in self.tasks if task.spec in specs]

    def take(self, tasks: Sequence[LayerTask]) -> None:
        """Take a task for each of the `workloads`, and tell each of its kin."""
        self.tasks = tasks
        for members in self._members.values():
            for task in members:
                task.kin = members

    def weigh(self) -> None:
        """Give each view the same stake, however long it takes. Every task has a time by now."""
        counts = [Counter(k.task.spec for part in view for k in part.layers) for view in self.views]
        whole_us = [
            sum(own[task.spec] * task.best_us for task in self.tasks) or 1 for own in counts
        ]
        for task in self.tasks:
            pairs = zip(counts, whole_us, strict=True)
            task.weight = sum(own[task.spec] * whole_us[0] / total for own, total in pairs)

    def settle_packings(self, ranker: Ranker) -> None:
        """Choose how each task's weights are packed, and keep the rest of the search to that."""
        families = self._families(ranker)
        for family in families.values():
            family.compare_packings()
        pools = {spec: family.best_of_each_packing() for spec, family in families.items()}
        for spec, packings in self._packings(families, pools).items():
            for task in self._members[spec] if any(packings) else ():
                task.keep_to(packings, self.tasks)

    def programs(self, ranker: Ranker) -> dict[str, Sequence[Branch]]:
        """The programs of each of the parts' tasks, by its SPEC."""
        families = self._families(ranker)
        pools = {spec: family.winners() for spec, family in families.items()}
        found: dict[str, Sequence[Branch]] = {
            spec: [Branch(members[0].program)] for spec, members in self._members.items()
        }
        for spec, packings in self._packings(families, pools).items():
            variants = families[spec].variants(pools[spec], packings)
            found[spec] = [Branch(each.candidate.program, each.when) for each in variants]
        return found

    @cached_property
    def _members(self) -> dict[str, list[LayerTask]]:
        found = defaultdict[str, list[LayerTask]](list)
        for task in self.tasks:
            found[task.workload.unsized.spec].append(task)
        return dict(found)

    def _families(self, ranker: Ranker) -> dict[str, Family]:
        return {
            spec: Family(tuned, [p for use in self._uses[spec] for p in use.points], ranker)
            for spec, members in self._members.items()
            if (tuned := [task for task in members if task.workload.general and task.winner])
        }

    @cached_property
    def _uses(self) -> dict[str, list[_SizedLayers]]:
        found = defaultdict[str, list[_SizedLayers]](list)
        for at, part in enumerate(self.parts):
            points, is_step = part.ranges.sample(_POINTS), _steps(part)
            steps = [*compress(part.ranges.points, is_step)]
            points[_POINTS // 2 :] = (steps * _POINTS)[: _POINTS // 2] or points[_POINTS // 2 :]
            alike = Counter((k.task.spec, tuple(k.sizes.items())) for k in part.layers)
            for (spec, sizes), count in alike.items():
                own = [{name: value_at(size, point) for name, size in sizes} for point in points]
                found[spec].append(_SizedLayers(at, count, own))
        return dict(found)

    def _packings(
        self, families: Mapping[str, Family], pools: Mapping[str, Sequence[Candidate]]
    ) -> dict[str, list[Packing]]:
        def in_network(spec: str, times_us: Array) -> Array:
            whole = np.zeros((len(self.parts), _POINTS))
            for use, own in zip(self._uses[spec], times_us.reshape(-1, _POINTS), strict=True):
                whole[use.part] += use.layers * own
            return whole.ravel()

        choices = [
            Choices(
                {p: in_network(spec, us) for p, us in family.by_packing(pools[spec]).items()},
                sum(use.layers for use in self._uses[spec]),
            )
            for spec, family in families.items()
        ]
        kept = shared_packings(choices, sum(part.weights_bytes for part in self.parts))
        return dict(zip(families, kept, strict=True))


def _anchors(part: Subgraph, most: int) -> list[Point]:
    if not (ranges := part.ranges):
        return [{}]
    layers = {layer.kind: layer for layer in part.layers}
    counts = Counter(layer.kind for layer in part.layers)
    work, usable = np.ones(len(ranges.points)), np.ones(len(ranges.points), bool)
    for key, layer in layers.items():
        work += counts[key] * ranges.values(value_at(layer.task.problem.flops, layer.sizes))
        usable &= is_measurable(layer.task, layer.sizes, ranges)
    if (is_step := _steps(part) & usable).any() and (usable & ~is_step).any():
        prompts = anchors_of(ranges, work, usable & ~is_step, most // 2)
        return anchors_of(ranges, work, is_step, 1) + prompts
    return anchors_of(ranges, work, usable, most)


def _steps(part: Subgraph) -> Array:
    """For each of the points, whether a decoder makes one token there, as most of its calls do."""
    found = np.zeros(len(part.ranges.points), bool)
    for cache in part.caches[:1]:
        past, present = part.inputs[cache.past], part.outputs[cache.present]
        found = part.ranges.values(present.shape[cache.axis] - past.shape[cache.axis]) == 1
    return found
