"""What one program of a kernel does with blocks of data, in order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import prod

from nltsp.ir.dtype import DType
from tuner.triton.reading.probes import Probed


class Action(Enum):
    LOAD = auto()
    STORE = auto()
    ATOMIC = auto()
    PRODUCT = auto()
    REDUCE = auto()
    SCAN = auto()
    MAP = auto()  # one operation on every lane
    VIEW = auto()  # the same data under another shape
    CARRY = auto()  # what a loop hands from turn to turn
    GIVEN = auto()  # a constant, an argument or a program's number


ACCESSES = (Action.LOAD, Action.STORE, Action.ATOMIC)


@dataclass(eq=False)
class TracedLoop:
    """A loop that takes `turns` in a typical program. It may set its own number of `stages`.

    `end` is the position in the trace after its last step.
    """

    turns: int
    stages: int | None = None
    end: int = 0
    is_innermost: bool = True


@dataclass(frozen=True)
class Placement:
    """Where a block lies in the argument `array`, which is None if that is not known.

    The strides are in elements. One instruction moves at most `vector` elements. Among the programs
    that start together, `sharers` read each block. It `is_inside` if no probe lies past the array.
    """

    array: str | None
    grid_strides: tuple[int, ...]
    loop_strides: tuple[int, ...]
    strides: tuple[int, ...]
    vector: int
    sharers: float
    is_masked: bool
    is_inside: bool


@dataclass(eq=False, slots=True)
class TracedStep:
    """A step, and the block that it gives. A store has the shape of what it writes.

    `cost` is the field of `Arithmetic` that a map counts in. `axis` is the one that is reduced or
    scanned. A product takes `passes` of the matrix units, or none if it runs on the plain lanes.
    A step that `is_skipped` is compiled, but these arguments never reach it.
    """

    action: Action
    shape: tuple[int, ...]
    dtype: DType
    inputs: list[TracedStep] = field(default_factory=list)
    probed: Probed | None = None
    loops: tuple[TracedLoop, ...] = ()
    is_skipped: bool = False
    cost: str = ""
    axis: int = 0
    passes: int = 1
    rounding: float = 0.0
    reach: Placement | None = None

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.item_bytes

    @property
    def origin(self) -> TracedStep:
        """The step that made this data, behind any views."""
        return self.inputs[0].origin if self.action is Action.VIEW and self.inputs else self


@dataclass(frozen=True)
class ArrayUse:
    """What a kernel does to its arrays, by their names. None stands for any of them.

    It may reach past the ends of those in `exceeded`. For each array that it writes, `roundings`
    has the spacing near 1 of the narrowest float that is computed on the way there.
    """

    read: frozenset[str | None]
    roundings: Mapping[str | None, float]
    exceeded: frozenset[str | None]

    @property
    def written(self) -> frozenset[str | None]:
        return frozenset(self.roundings)

    @staticmethod
    def joined(uses: Iterable[ArrayUse]) -> ArrayUse:
        read, roundings, exceeded = set[str | None](), dict[str | None, float](), set[str | None]()
        for use in uses:
            read, exceeded = read | use.read, exceeded | use.exceeded
            roundings |= {n: max(each, roundings.get(n, 0)) for n, each in use.roundings.items()}
        return ArrayUse(frozenset(read), roundings, frozenset(exceeded))


# Of a kernel that cannot be read. It may round to float16, as TF32 does.
ANY_USE = ArrayUse(frozenset([None]), {None: 2.0**-10}, frozenset([None]))


@dataclass(frozen=True)
class KernelTrace:
    """The steps of a typical program of the `grid`, and the elements in each array argument.

    If it `loses_pointers`, one is made an integer or goes to an operation that we do not know.
    """

    grid: tuple[int, ...]
    steps: list[TracedStep]
    sizes: dict[str, int]
    loses_pointers: bool

    @cached_property
    def use(self) -> ArrayUse:
        places = [(step, step.reach) for step in self.steps if step.reach]
        writes: dict[str | None, list[TracedStep]] = {}
        for step, place in places:
            if step.action is not Action.LOAD:
                writes.setdefault(place.array, []).append(step)
        own = ArrayUse(
            frozenset(place.array for step, place in places if step.action is not Action.STORE),
            {name: max(each.rounding for each in behind(ends)) for name, ends in writes.items()},
            frozenset(place.array for _, place in places if not place.is_inside),
        )
        return ArrayUse.joined([own, ANY_USE]) if self.loses_pointers else own


def sources_of(step: TracedStep) -> list[TracedStep]:
    """The data that a step reads. An access's last input is its address, which is no data."""
    return step.inputs[:-1] if step.action in ACCESSES else step.inputs


def behind(ends: Iterable[TracedStep], within: Sequence[Action] = tuple(Action)) -> set[TracedStep]:
    """The steps and all that their data comes from, through steps of the kinds `within`."""
    found = set(waiting := [*ends])
    while waiting:
        for source in sources_of(waiting.pop()):
            if source not in found:
                found.add(source)
                waiting += [source] * (source.action in within)
    return found
