"""An algorithm: the stages that compute a workload, before any scheduling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from math import inf

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import Point, dimensions_of, marked, size_of
from nltsp.ir.values.nodes import Buffer, Const, Load, Value, apart, apply, together
from nltsp.ir.values.queries import accesses, gathers, non_address_indices
from nltsp.ir.values.rewriting import reindexed, reindexed_load, replace_loads, rewrite, substitute

State = Sequence[Value]


@dataclass(frozen=True)
class Axis:
    """A loop from zero. Its `extent` may be a `Size`."""

    name: str
    extent: int

    @property
    def var(self) -> Index:
        return Index.of(self.name)


def axes(**extents: int) -> tuple[Axis, ...]:
    return tuple(Axis(name, extent) for name, extent in extents.items())


def identity(combine: str, dtype: DType) -> Const:
    """The identity element of one of the `COMBINERS`, from which a reduction starts."""
    if combine == "add":
        return Const(0, dtype)
    if dtype.is_integer:
        return Const(dtype.least if combine == "max" else dtype.most, dtype)
    return Const(-inf if combine == "max" else inf, dtype)


@dataclass(frozen=True)
class Reducer:
    """A reduction over a tuple of values, called its state. Each point contributes one state.

    `step` merges the `old` state and a `new` one. Schedules merge in any order and grouping, so up
    to rounding `step` must be associative and commutative, with `start` as its identity. `result`
    is what the stage stores, in terms of the `old` state after the last step.
    """

    start: tuple[Const, ...]
    step: Value
    result: Value

    @staticmethod
    def of(
        start: Sequence[Const],
        step: Callable[[State, State], Sequence[Value]],
        result: Callable[[State], Sequence[Value]] = tuple,
    ) -> Reducer:
        old, new = _placeholders("old", start), _placeholders("new", start)
        return Reducer(tuple(start), together(step(old, new)), together(result(old)))

    @property
    def old(self) -> tuple[Load, ...]:
        return _placeholders("old", self.start)

    @property
    def new(self) -> tuple[Load, ...]:
        return _placeholders("new", self.start)

    @property
    def unfinished(self) -> Reducer:
        """This reducer, storing its whole state so that another reduction can continue from it."""
        return replace(self, result=together(self.old))

    def merged(self, old: State, new: State) -> Value:
        return _filled(self.step, (*self.old, *self.new), (*old, *new))

    def finished(self, state: State) -> Value:
        return _filled(self.result, self.old, state)


def _placeholders(word: str, like: State) -> tuple[Load, ...]:
    """Loads that stand for a state. Their names have a colon, which no real buffer's name has."""
    return tuple(Buffer.of(f":{word}{at}", each.dtype).at() for at, each in enumerate(like))


def _filled(formula: Value, placeholders: State, values: State) -> Value:
    given = dict(zip(placeholders, values, strict=True))
    return rewrite(formula, lambda node: given.get(node, node))


@dataclass(frozen=True)
class Stage:
    """One loop nest's computation: `write = value` at each point of `axes` with no negative guard.

    With `reduce` axes, the values over them are combined by `combine`: add, max, min or a
    `Reducer`. The value may be `Several`. Results after the first go to `more_writes`.
    """

    write: Load
    axes: tuple[Axis, ...]
    value: Value
    reduce: tuple[Axis, ...] = ()
    combine: str | Reducer = "add"
    guards: tuple[Index, ...] = ()
    more_writes: tuple[Load, ...] = ()

    @staticmethod
    def of(
        name: str,
        axes: tuple[Axis, ...],
        value: Value,
        reduce: tuple[Axis, ...] = (),
        combine: str | Reducer = "add",
    ) -> Stage:
        """The stage that fills new buffers of the axes' shape: `name`, then `name_1` and so on."""
        shape = tuple(Index.of(axis.extent) for axis in axes)
        first, *more = (
            Buffer(f"{name}_{at}" if at else name, each.dtype, shape).at(*(a.var for a in axes))
            for at, each in enumerate(apart(value if isinstance(combine, str) else combine.result))
        )
        return Stage(first, axes, value, reduce, combine, more_writes=tuple(more))

    @property
    def writes(self) -> tuple[Load, ...]:
        return self.write, *self.more_writes

    @property
    def buffer(self) -> Buffer:
        return self.write.buffer

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def operation(self) -> str | None:
        """The name in `combine`, or None if the stage has several results or a `Reducer`."""
        return None if self.more_writes or isinstance(self.combine, Reducer) else self.combine

    @property
    def reducer(self) -> Reducer:
        """`combine` as a `Reducer`. An operation's name combines each of the values by itself."""
        if isinstance(op := self.combine, Reducer):
            return op
        start = [identity(op, each.dtype) for each in apart(self.value)]
        return Reducer.of(start, lambda old, new: [*map(partial(apply, op), old, new)])

    @property
    def is_dense(self) -> bool:
        """Whether the axes are the buffers' dimensions, so the stage can be inlined or moved."""
        own = (Stage.of(write.buffer.name, self.axes, write).write for write in self.writes)
        reducing = {axis.name for axis in self.reduce}
        return self.writes == tuple(own) and all(guard.names & reducing for guard in self.guards)

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(load.buffer.name for load in accesses(self.value))

    @cached_property
    def tables(self) -> frozenset[str]:
        """The names of the buffers that the stage gathers from."""
        return frozenset(gather.place.buffer.name for gather in gathers(self.value))

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        """Every extent, shape, index and guard in the stage."""
        used = [*self.writes, *accesses(self.value)]
        return (
            *(Index.of(axis.extent) for axis in self.axes + self.reduce),
            *(index for load in used for index in (*load.buffer.shape, *load.index)),
            *self.guards,
            *non_address_indices(self.value),
        )

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the sizes that the stage depends on."""
        return dimensions_of(self.indices)

    def with_indices(self, change: Callable[[Index], Index]) -> Stage:
        """The stage with `change` applied to each of its `indices`."""

        def resized(some: tuple[Axis, ...]) -> tuple[Axis, ...]:
            return tuple(Axis(a.name, size_of(change(Index.of(a.extent)))) for a in some)

        write, *more = (reindexed_load(each, change) for each in self.writes)
        value, guards = reindexed(self.value, change), tuple(map(change, self.guards))
        axes, reduce = resized(self.axes), resized(self.reduce)
        return Stage(write, axes, value, reduce, self.combine, guards, tuple(more))

    def at(self, point: Point) -> Stage:
        """The stage for these sizes alone."""
        values = marked(point)
        return self.with_indices(lambda index: index.substitute(values)) if point else self

    def inlined_into(self, value: Value) -> Value:
        """`value`, with each load of this stage's buffer replaced by the stage's expression."""
        assert not self.more_writes, "several results would be computed once for each"
        own = [axis.name for axis in self.axes]
        return replace_loads(
            value,
            self.name,
            lambda load: substitute(self.value, dict(zip(own, load.index, strict=True))),
        )


@dataclass(frozen=True)
class Algorithm:
    """The stages that compute a workload, in an order that can run.

    `constants` names the inputs that are weights.
    With `cold`, the weights have left the caches before each call, as a network's have.
    The `kept` stages are copies that are made for their order in memory, and are never inlined.
    A stage that writes one of the `inputs` updates it in place, and leaves the rest of it as it is.
    The `small` constants are bytes, of which no two neighbours along a sum can saturate 16 bits.
    `intrinsics` pairs a stage with the instruction that sums along its last axis of reduction.
    """

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    constants: frozenset[str] = frozenset()
    cold: bool = False
    kept: frozenset[str] = frozenset()
    small: frozenset[str] = frozenset()
    intrinsics: tuple[tuple[str, str], ...] = ()

    @cached_property
    def spelling(self) -> str:
        """All its fields as text, which is the same in every process."""
        values = (getattr(self, each.name) for each in fields(self))
        return repr([sorted(each) if isinstance(each, frozenset) else each for each in values])

    def replacing(self, old: Stage, *new: Stage, name: str) -> Algorithm:
        at = self.stages.index(old)
        return replace(self, name=name, stages=(*self.stages[:at], *new, *self.stages[at + 1 :]))

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the sizes that each call gives."""
        shapes = [extent for buffer in self.inputs for extent in buffer.shape]
        return dimensions_of([*shapes, *(index for s in self.stages for index in s.indices)])

    def with_indices(self, change: Callable[[Index], Index]) -> Algorithm:
        inputs, outputs = ((*(b.resized(change) for b in x),) for x in (self.inputs, self.outputs))
        stages = tuple(stage.with_indices(change) for stage in self.stages)
        return replace(self, inputs=inputs, outputs=outputs, stages=stages)

    def at(self, point: Point) -> Algorithm:
        """The algorithm for these sizes alone."""
        values = marked(point)
        return self.with_indices(lambda index: index.substitute(values))

    def consumers(self, stage: Stage) -> list[Stage]:
        written = {write.buffer.name for write in stage.writes}
        return [other for other in self.stages if not written.isdisjoint(other.reads)]

    @cached_property
    def tables(self) -> frozenset[str]:
        """The buffers that are gathered from. Any of their elements may be read."""
        return frozenset().union(*(stage.tables for stage in self.stages))

    def is_update(self, stage: Stage) -> bool:
        """Whether the stage writes into one of the inputs."""
        return any(write.buffer in self.inputs for write in stage.writes)

    def is_output(self, stage: Stage) -> bool:
        """Whether the caller sees any of the stage's results: as an output, or in an input."""
        return self.is_update(stage) or any(write.buffer in self.outputs for write in stage.writes)

    @property
    def constant_buffers(self) -> frozenset[str]:
        """The weights, and the results of stages that read nothing else."""
        known = set(self.constants)
        for stage in self.stages:
            is_fixed = stage.reads and stage.reads <= known and not stage.dimensions
            if is_fixed and not self.is_output(stage):
                known.update(write.buffer.name for write in stage.writes)
        return frozenset(known)
