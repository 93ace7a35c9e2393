"""What one program of a kernel does with blocks of data, in order."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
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
    """Where a block lies in the argument `array`, which is None if the pointer was data.

    The strides are in elements. One instruction moves at most `vector` elements. Among the programs
    that start together, `sharers` read each block.
    """

    array: str | None
    grid_strides: tuple[int, ...]
    loop_strides: tuple[int, ...]
    strides: tuple[int, ...]
    vector: int
    sharers: float
    is_masked: bool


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
    reach: Placement | None = None

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.item_bytes

    @property
    def origin(self) -> TracedStep:
        """The step that made this data, behind any views."""
        return self.inputs[0].origin if self.action is Action.VIEW and self.inputs else self


@dataclass(frozen=True)
class KernelTrace:
    """The steps of a typical program of the `grid`, and the elements in each array argument."""

    grid: tuple[int, ...]
    steps: list[TracedStep]
    sizes: dict[str, int]

    def arrays(self, *actions: Action) -> set[str | None]:
        """The arguments that such steps reach. None stands for any that is reached through data."""
        return {step.reach.array for step in self.steps if step.reach and step.action in actions}
