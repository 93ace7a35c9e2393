"""A sketch while its rules are being applied."""

from collections.abc import Iterable, Sequence

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind
from nltsp.schedule import steps
from nltsp.schedule.apply import schedule
from nltsp.schedule.sketch import Hole, Limit, NestSketch


class Draft:
    """The steps, holes and limits that rules have gathered so far for one sketch."""

    def __init__(self, algorithm: Algorithm, first: Iterable[steps.Step]) -> None:
        self.algorithm = algorithm
        self.steps = list(first)
        self.limits: list[Limit] = []
        self._holes: dict[str, Hole] = {}

    def hole(self, stage: str, name: str, choices: Iterable[int], default: int) -> Index:
        """A number for the search to choose. The default moves to the nearest choice below it."""
        ordered = tuple(sorted(set(choices)))
        if len(ordered) == 1:
            return Index.of(ordered[0])
        nearest = max((choice for choice in ordered if choice <= default), default=ordered[0])
        full = f"{stage}.{name}"
        return Index.of(self._holes.setdefault(full, Hole(full, ordered, nearest)).name)

    def split(self, stage: str, loop: str, *factors: Index | int) -> list[str]:
        """Split a loop, and return the names of the new loops, outermost first."""
        self.steps.append(steps.Split(stage, loop, tuple(map(Index.of, factors))))
        return [f"{loop}.{level}" for level in range(len(factors) + 1)]

    def arrange(self, stage: str, *bands: tuple[LoopKind, Sequence[str]]) -> None:
        """Order all the stage's loops, outermost first, and give each band of them its kind."""
        self.steps.append(steps.Reorder(stage, tuple(loop for _, loops in bands for loop in loops)))
        marked = [(kind, loops) for kind, loops in bands if loops and kind is not LoopKind.SERIAL]
        self.steps += [steps.Annotate(stage, tuple(loops), kind) for kind, loops in marked]

    def name(self, *words: str) -> str:
        return "/".join(filter(None, [self.algorithm.name, *words]))

    @property
    def holes(self) -> tuple[Hole, ...]:
        return tuple(self._holes.values())

    def finish(self, *words: str) -> NestSketch:
        nest = schedule(self.algorithm, tuple(self.steps))
        return NestSketch(self.name(*words), self.holes, self.algorithm, nest, tuple(self.limits))


def even_sizes(extent: int, most: int) -> list[int]:
    """The tile sizes up to `most` that leave the least waste for their number of tiles."""
    return [
        size for size in range(1, min(extent, most) + 1) if -(-extent // -(-extent // size)) == size
    ]


def ladder(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, to the first that reaches `most`."""
    rungs = [1, 2, 3]
    while rungs[-1] < most:
        rungs.append(2 * rungs[-2])
    return [rung for at, rung in enumerate(rungs) if at == 0 or rungs[at - 1] < most]


def divisors(extent: int, most: int) -> list[int]:
    return [size for size in range(1, min(extent, most) + 1) if extent % size == 0]
