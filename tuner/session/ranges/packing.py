"""Let the schedules of a range share their packed weights, wherever that costs little."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product as combinations

import numpy as np

from nltsp.ir.index import Index, product
from nltsp.ir.nest import Nest, Node, indices_in, touched
from nltsp.runtime.arrays import Array
from nltsp.schedule.sketch import Candidate, Limit, NestSketch, Sketch
from tuner.backends.space import Space

# The weights may come to this share more than the smallest size would keep by itself. A further
# copy must gain this share of some call.
_MORE_BYTES, _LEAST_GAIN = 0.25, 0.02

# The loops that pack a program's weights. Programs with equal packings read the same copy.
Packing = tuple[Node, ...]


def packing_of(candidate: Candidate) -> Packing:
    names = _holes(candidate.sketch)
    return _packing(candidate.sketch, tuple(candidate.decisions[name] for name in names))


def confined(space: Space, packings: Collection[Packing]) -> Space:
    """The space without the programs that pack their weights in any other way."""
    sketches = list[Sketch]()
    for sketch in space.sketches:
        assert isinstance(sketch, NestSketch)
        holes = [hole for hole in sketch.holes if hole.name in _holes(sketch)]
        every = combinations(*(hole.choices for hole in holes))
        if allowed := [values for values in every if _packing(sketch, values) in packings]:
            gaps = [
                [Index.of(h.name) - v for h, v in zip(holes, each, strict=True)] for each in allowed
            ]
            other = product(sum((gap * gap for gap in each), Index()).min(1) for each in gaps)
            first = dict(zip(holes, allowed[0], strict=True))
            own = tuple(
                replace(hole, default=first.get(hole, hole.default)) for hole in sketch.holes
            )
            sketches.append(
                replace(sketch.limited(Limit("other packings", other, 0, False)), holes=own)
            )
    return replace(space, sketches=tuple(sketches))


@dataclass(frozen=True)
class Choices:
    """A task's packings, each with the time of all its `layers` at each of a network's sizes."""

    times_us: Mapping[Packing, Array]
    layers: int


def shared_packings(tasks: Sequence[Choices], weights_bytes: int) -> list[list[Packing]]:
    """For each task, the packings to keep. `weights_bytes` is the size of all before packing."""
    whole = sum((np.min([*task.times_us.values()], 0) for task in tasks), np.full(1, 1e-9))
    kept = [[min(t.times_us, key=lambda p: float((t.times_us[p] / whole).sum()))] for t in tasks]
    pairs = [*zip(tasks, kept, strict=True)]
    # The smallest size has the leanest packings, and larger sizes may favour bulkier ones.
    leanest = [min(t.times_us, key=lambda p: float(t.times_us[p][whole.argmin()])) for t in tasks]
    lean = sum(t.layers * size_bytes(p) for t, p in zip(tasks, leanest, strict=True))
    spent = sum(t.layers * size_bytes(p) for t, (p,) in pairs) - lean
    room = _MORE_BYTES * max(weights_bytes, lean) - max(spent, 0)
    while room < 0:
        swaps = [
            (float(((times - task.times_us[own[0]]) / whole).sum()) / saved, saved, own, packing)
            for task, own in pairs
            for packing, times in task.times_us.items()
            if (saved := task.layers * (size_bytes(own[0]) - size_bytes(packing))) > 0
        ]
        _, saved, own, packing = min(swaps, key=lambda swap: swap[0])
        own[0] = packing
        room += saved
    while True:
        offers = []
        for task, own in pairs:
            now = np.min([task.times_us[packing] for packing in own], 0)
            for packing, times in task.times_us.items():
                gains, cost = np.maximum(now - times, 0) / whole, task.layers * size_bytes(packing)
                # A small copy is worth a smaller gain.
                least = _LEAST_GAIN * min(1, 0.1 + 10 * cost / (1 + weights_bytes))
                if gains.max() > least and cost <= room:
                    offers.append((float(gains.sum()) / (1 + cost), cost, own, packing))
        if not offers:
            return kept
        _, cost, own, packing = max(offers, key=lambda offer: offer[0])
        own.append(packing)
        room -= cost


def size_bytes(packing: Packing) -> int:
    """The size of what the packing's last loops write, which is what the program reads."""
    written = [*touched(packing[-1:]).values()]
    return int(written[-1].size_bytes) if written else 0


@lru_cache(maxsize=1 << 10)
def _holes(sketch: Sketch) -> tuple[str, ...]:
    assert isinstance(sketch, NestSketch)
    used = {name for index in indices_in(sketch.nest.setup) for name in index.names}
    return tuple(hole.name for hole in sketch.holes if hole.name in used)


@lru_cache(maxsize=1 << 10)
def _packing(sketch: Sketch, values: tuple[int, ...]) -> Packing:
    assert isinstance(sketch, NestSketch)
    decisions = dict(zip(_holes(sketch), values, strict=True))
    return Nest((), (), sketch.nest.setup, ()).fill(decisions).setup
