"""An algorithm: the stages that compute a workload, before any scheduling."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from nltsp.ir.expression import Buffer, Load, Value, loads, replace_loads, substitute
from nltsp.ir.index import Index


@dataclass(frozen=True)
class Axis:
    name: str
    extent: int

    @property
    def var(self) -> Index:
        return Index.of(self.name)


def axes(**extents: int) -> tuple[Axis, ...]:
    return tuple(Axis(name, extent) for name, extent in extents.items())


@dataclass(frozen=True)
class Stage:
    """For every point of `axes` where no guard is negative, `write = value`.

    With `reduce` axes, the values over them are combined by `combine`: add, max or min.
    """

    write: Load
    axes: tuple[Axis, ...]
    value: Value
    reduce: tuple[Axis, ...] = ()
    combine: str = "add"
    guards: tuple[Index, ...] = ()

    @staticmethod
    def of(name: str, axes: tuple[Axis, ...], value: Value, reduce: tuple[Axis, ...] = ()) -> Stage:
        """The stage that fills a new buffer of the axes' shape."""
        buffer = Buffer.of(name, value.dtype, *(axis.extent for axis in axes))
        return Stage(buffer.at(*(axis.var for axis in axes)), axes, value, reduce)

    @property
    def buffer(self) -> Buffer:
        return self.write.buffer

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def is_dense(self) -> bool:
        """Whether its axes are its buffer's dimensions, so that it can be inlined or moved."""
        own = Stage.of(self.name, self.axes, self.write).write
        reducing = {axis.name for axis in self.reduce}
        return self.write == own and all(guard.names & reducing for guard in self.guards)

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(load.buffer.name for load in loads(self.value))

    def inlined_into(self, value: Value) -> Value:
        """`value`, computing this stage wherever it loads the stage's buffer."""
        own = [axis.name for axis in self.axes]
        return replace_loads(
            value,
            self.name,
            lambda load: substitute(self.value, dict(zip(own, load.index, strict=True))),
        )


@dataclass(frozen=True)
class Algorithm:
    """Stages in an order that can run. `constants` names the inputs that are weights.

    The first dimension of the buffers in `varying` is only a bound: each call gives its own.
    With `cold`, the weights have left the caches before each call, as a network's have.
    The `kept` stages are copies that are made for their order in memory, and are never inlined.
    """

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    constants: frozenset[str] = frozenset()
    varying: tuple[str, ...] = ()
    cold: bool = False
    kept: frozenset[str] = frozenset()

    def replacing(self, old: Stage, *new: Stage, name: str) -> Algorithm:
        at = self.stages.index(old)
        return replace(self, name=name, stages=(*self.stages[:at], *new, *self.stages[at + 1 :]))

    def consumers(self, stage: Stage) -> list[Stage]:
        return [other for other in self.stages if stage.name in other.reads]

    @property
    def constant_buffers(self) -> frozenset[str]:
        """The weights, and the results of stages that read nothing else."""
        known = set(self.constants)
        for stage in self.stages:
            if stage.reads and stage.reads <= known and stage.buffer not in self.outputs:
                known.add(stage.name)
        return frozenset(known)
