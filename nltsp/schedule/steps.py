"""Scheduling steps, as plain data. `nltsp.schedule.apply` gives them their meaning.

A step names a stage by the buffer that the algorithm has it write, and a loop by its axis. Any
factor may mention holes.
"""

from dataclasses import dataclass

from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind


@dataclass(frozen=True)
class Inline:
    """Compute an elementwise stage wherever it is read."""

    stage: str


@dataclass(frozen=True)
class FuseConsumer:
    """Apply the elementwise `consumer` as the stage's result is stored, and store that instead.

    The step comes before the consumer's loops are touched. `nltsp.schedule.epilogue` says which
    consumers it takes.
    """

    stage: str
    consumer: str


@dataclass(frozen=True)
class Split:
    """Turn `loop` into `loop.0`, `loop.1` and so on, the inner ones of the extents `factors`.

    The factors need not divide the extent: `loop.0` is rounded up and the stage gets a guard.
    """

    stage: str
    loop: str
    factors: tuple[Index, ...]


@dataclass(frozen=True)
class Merge:
    """Turn two loops into the one loop `outer_inner`, in the place of `inner`.

    A guard may mention `outer` alone, and none may mention `inner`.
    """

    stage: str
    outer: str
    inner: str


@dataclass(frozen=True)
class Reorder:
    """Give the order of all the stage's loops, outermost first."""

    stage: str
    loops: tuple[str, ...]


@dataclass(frozen=True)
class Annotate:
    """Set the kind of some loops. Adjacent parallel loops are fused into one."""

    stage: str
    loops: tuple[str, ...]
    kind: LoopKind


@dataclass(frozen=True)
class ComputeAt:
    """Compute, inside a loop of `host`, just the part of the stage that is read there.

    It comes after the readers' loops are final, and before the stage's own are touched.
    """

    stage: str
    host: str
    loop: str
    scope: str = "local"


@dataclass(frozen=True)
class CacheWrite:
    """Accumulate a reduction in a buffer of its own, which lives around the loop `above`.

    Every reduction has one around all of its reduction loops, and may have more inside.
    """

    stage: str
    above: str
    scope: str = "local"


@dataclass(frozen=True)
class Pack:
    """Copy one operand of a sum of products into the order in which the loops read it.

    The copy is made inside `loop`. Without a loop the operand is constant, and is packed once,
    ahead of all calls. Whatever a tail or a padding leaves out is filled with zeros.
    If the operand is cast twice, the copy makes the first cast.
    The sum prefetches the copy `ahead_bytes` beyond where it reads, unless that is zero.

    A constant that `is_shared` is packed as panels of a register tile's width, whatever the blocks.
    So programs whose tiles are equally wide can read one copy.
    """

    stage: str
    operand: int
    loop: str | None = None
    scope: str = "global"
    ahead_bytes: Index | None = None
    is_shared: bool = False


@dataclass(frozen=True)
class Tensorize:
    """Do a sum's two innermost loops, the vector and the reduction's `loop`, by one instruction.

    `intrinsic` is one of `nltsp.schedule.intrinsics`. The operand that moves with the lanes must be
    packed, and the other must run along memory with `loop`.
    """

    stage: str
    loop: str
    intrinsic: str


@dataclass(frozen=True)
class CompilerOption:
    """Set an option of the device's own compiler, for the whole program."""

    name: str
    value: Index


Step = (
    Inline
    | FuseConsumer
    | Split
    | Merge
    | Reorder
    | Annotate
    | ComputeAt
    | CacheWrite
    | Pack
    | Tensorize
    | CompilerOption
)
