"""Follow values through a network's layers: which are compared or rounded, and what integers do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isfinite

import numpy as np

from measure.checks.inputs import LARGE_KINDS, ZERO_KINDS, InputKind
from nltsp.ir.algorithm import Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.operators import Trait, TypeRule, having
from nltsp.ir.values.nodes import Apply, Buffer, Const, Load, Value, apart
from nltsp.ir.values.queries import accesses, fold, gathers, loads, non_address_indices, walk
from nltsp.ir.values.rewriting import rewrite
from nltsp.schedule.patterns import factors
from tuner.graph.evaluate import evaluate
from tuner.graph.layers import Layer
from tuner.workloads.workload import Irregular

_COMPARISONS, _DIVISIONS = having(TypeRule.COMPARISON), having(Trait.DIVIDES)
_ROUNDINGS, _POLES, _CHOICES = map(having, (Trait.STEPS, Trait.HAS_POLE, Trait.CHOOSES))

# A buffer of the graph by its name, or one that is a layer's own with the layer's position.
Key = str | tuple[int, str]


def _is_float(value: Value | Buffer) -> bool:
    return value.dtype.is_float


def jumps(value: Value) -> list[Value]:
    """The floats at which the value is discontinuous: those that it compares or rounds.

    A select between formulas that meet at the edge, as in a leaky ReLU, has none.
    """

    def found(node: Value, below: list[list[Value]]) -> list[Value]:
        if isinstance(node, Apply) and _is_step(node):
            below = [[*node.args], *below]
        elif isinstance(node, Apply) and _is_seamless(node, below[0]):
            below = below[1:]
        return [*dict.fromkeys(each for group in below for each in group)]

    return fold(value, found)


def _is_step(value: Apply) -> bool:
    if not _is_float(value.args[0]):
        return False
    if value.op in _COMPARISONS:
        tests_infinity = any(isinstance(a, Const) and not isfinite(a.number) for a in value.args)
        return value.args[0] != value.args[1] and not tests_infinity
    return value.op in _ROUNDINGS or (value.op == "cast" and not _is_float(value))


def _is_seamless(value: Apply, edges: list[Value]) -> bool:
    """Whether a select's branches agree wherever its condition flips, by sweeping one operand.

    `edges` are the `jumps` of the condition.
    """
    if value.op != "select" or not _is_float(value) or non_address_indices(value) or gathers(value):
        return False
    if not (swept := next((k for each in edges for k in loads(each)), None)):
        return False
    positive = np.geomspace(1e-6, 1e6, 4000)
    sweep = np.concatenate([-positive[::-1], [0], positive])
    (axis,) = axes(i=len(sweep))
    own = {
        k: Buffer.of(f"x{at}", k.dtype, len(sweep)).at(axis.var)
        for at, k in enumerate(loads(value))
    }
    arrays = {
        new.buffer.name: sweep if k == swept else np.full(len(sweep), 1.3 + 0.4 * at)
        for at, (k, new) in enumerate(own.items())
    }
    arrays |= {
        new.buffer.name: np.ones(len(sweep), k.dtype.numpy)
        for k, new in own.items()
        if not _is_float(k)
    }

    def swept_along(part: Value) -> Value:
        return rewrite(part, lambda node: own[node] if isinstance(node, Load) else node)

    holds, then, otherwise = (
        evaluate(Stage.of("y", (axis,), swept_along(part)), arrays, wide=True)
        for part in value.args
    )
    (turns,) = np.nonzero(holds[1:] != holds[:-1])
    with np.errstate(all="ignore"):
        before, after = (then[at] - otherwise[at] for at in (turns, turns + 1))
        near = np.abs(before) <= 2 * np.abs(after - before) + 1e-6 * np.abs(then[turns])
    return bool(turns.size and near.all())


def _rounds(value: Value) -> bool:
    """Whether the value computes a new float, which may be rounded."""
    return any(
        isinstance(node, Apply) and _is_float(node) and node.op not in _CHOICES | _ROUNDINGS
        for node in walk(value)
        if not (isinstance(node, Apply) and node.op == "cast")
    )


@dataclass(frozen=True)
class _Computation:
    """One stage of a layer, or with `stage` None a function that is not made of stages."""

    layer: int
    stage: Stage | None
    reads: Mapping[str, Key]
    writes: Sequence[Key]
    gives_floats: bool
    edges: Sequence[tuple[Key, bool]]  # each float that it jumps on, and if it is rounded first


@dataclass(frozen=True)
class Uses:
    """What becomes of an integer input.

    It `reaches` these buffers as an integer, through these `operations`. "opaque" stands for a
    lookup or a function that is not made of stages, "power" for a product with itself, and
    "divisor" for use as a divisor.
    """

    reaches: frozenset[Key]
    operations: frozenset[str]
    becomes_float: bool


class ValueFlow:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self._steps = [step for at, layer in enumerate(layers) for step in _steps(at, layer)]

    @property
    def has_jumps(self) -> bool:
        return any(step.edges for step in self._steps)

    @cached_property
    def has_near_ties(self) -> bool:
        """Whether a rounded float is compared or rounded, and so may rightly fall either way."""
        rounded = set[Key]()
        for step in self._steps:
            if any(is_rounded or key in rounded for key, is_rounded in step.edges):
                return True
            stage = step.stage
            makes = stage is None or _rounds(_formula(stage))
            if step.gives_floats and (makes or rounded.intersection(step.reads.values())):
                rounded.update(step.writes)
        return False

    @cached_property
    def _casts_to_integers(self) -> bool:
        """Whether a float becomes an integer, which it may not fit."""
        return any(
            node.op == "cast" and _is_float(node.args[0]) and node.dtype.is_integer
            for step in self._steps
            for node in _operations(step)
        )

    @cached_property
    def _has_poles(self) -> bool:
        """Whether a zero among its floats can give an infinity or a NaN."""
        return any(
            node.op in _POLES
            or (node.op == "div" and _is_float(node) and bool(loads(node.args[1])))
            for step in self._steps
            for node in _operations(step)
        )

    @property
    def kinds_to_avoid(self) -> tuple[InputKind, ...]:
        """The kinds of input on which a float that is cast to an integer may overflow it."""
        with_zeros = ZERO_KINDS if self._has_poles else ()
        return LARGE_KINDS + with_zeros if self._casts_to_integers else ()

    @cached_property
    def divides_integers(self) -> bool:
        nodes = (node for step in self._steps for node in _operations(step))
        return any(node.op in _DIVISIONS and not _is_float(node) for node in nodes)

    @property
    def chooses_floats(self) -> bool:
        """Whether any layer takes a maximum or a minimum of floats, or selects among them."""
        return any(
            node.op in ("max", "min", "select") and (step.gives_floats or _is_float(node))
            for step in self._steps
            for node in _operations(step)
        )

    @cached_property
    def compared_sums(self) -> frozenset[int]:
        """The layers whose sum of products is compared or rounded, with no other such between."""
        compared, found = set[Key](), set[int]()
        for step in reversed(self._steps):
            compared.update(key for key, _ in step.edges)
            if compared.isdisjoint(step.writes):
                continue
            if step.stage and len({k.buffer for f in factors(step.stage) for k in loads(f)}) > 1:
                found.add(step.layer)
            else:
                compared.update(step.reads.values())
        return frozenset(found)

    def uses_of(self, name: str) -> Uses:
        reached, operations, becomes_float = set[Key]([name]), set[str](), False
        for step in self._steps:
            if not (own := {n for n, key in step.reads.items() if key in reached}):
                continue
            if step.stage is None or any(_carries(k.row, own) for k in gathers(step.stage.value)):
                operations.add("opaque")
            for node in _operations(step):
                places = [at for at, arg in enumerate(node.args) if _carries(arg, own)]
                if places and not _is_float(node):
                    operations.add(node.op)
                    if node.op == "mul" and len(places) == 2:
                        operations.add("power")
                    if node.op in _DIVISIONS and 1 in places:
                        operations.add("divisor")
                is_cast = node.op == "cast" and node.args[0].dtype != DType.BOOL
                becomes_float |= bool(places) and is_cast and _is_float(node)
            if not step.gives_floats:
                reached.update(step.writes)
        return Uses(frozenset(reached), frozenset(operations), becomes_float)


def _carries(value: Value, names: set[str]) -> bool:
    return not _is_float(value) and any(load.buffer.name in names for load in accesses(value))


def _operations(step: _Computation) -> list[Apply]:
    nodes = walk(_formula(step.stage)) if step.stage else []
    return [node for node in nodes if isinstance(node, Apply)]


def _formula(stage: Stage) -> Value:
    """What a stage computes at each point, including the step of its reduction."""
    if not stage.reduce:
        return stage.value
    reducer = stage.reducer
    return reducer.merged(reducer.old, apart(stage.value))


def _steps(at: int, layer: Layer) -> Iterator[_Computation]:
    def key(name: str) -> Key:
        return layer.buffers.get(name, (at, name))

    algorithm = layer.task.algorithm
    if isinstance(algorithm, Irregular):
        inputs, outputs = algorithm.signature.inputs, algorithm.signature.outputs
        is_discrete = not all(map(_is_float, outputs))
        edges = [(key(b.name), False) for b in inputs if is_discrete and _is_float(b)]
        reads, writes = {b.name: key(b.name) for b in inputs}, [key(b.name) for b in outputs]
        yield _Computation(at, None, reads, writes, any(map(_is_float, outputs)), edges)
        return
    for stage in algorithm.stages:
        edges = [
            (key(load.buffer.name), _rounds(operand))
            for operand in jumps(_formula(stage))
            for load in accesses(operand)
        ]
        reads = {name: key(name) for name in stage.reads}
        yield _Computation(at, stage, reads, [key(stage.name)], _is_float(stage.buffer), edges)
