"""What scheduling rules ask about a stage. The answers depend on its accesses, not on its name."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.index import SIZE_MARK
from nltsp.ir.sizes import nominal, size_of, varies
from nltsp.ir.values.nodes import Apply, Const, Load, Select, Value, apply, uncast
from nltsp.ir.values.queries import load_occurrences, loads, names, occurrences, walk
from nltsp.schedule.epilogue import FusedStage, element_read, matching_point
from nltsp.schedule.steps import FuseConsumer, Inline, Step

_MAX_SELECTOR_EXTENT = 8
# A statement with more nodes than this is slow to compile, and runs short of registers.
_MAX_NODES = 256


def long_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis.extent != 1)


def iterations(stage: Stage) -> int:
    return prod(axis.extent for axis in stage.axes + stage.reduce)


def operations(stage: Stage) -> int:
    each = sum(isinstance(node, Apply) and node.op != "cast" for node in occurrences(stage.value))
    return iterations(stage) * (each + 1 if stage.reduce else each)


def factors(stage: Stage) -> tuple[Value, ...]:
    """The two operands of a sum of products, each a load that may be padded, or else nothing."""
    value = stage.value
    if stage.reduce and stage.combine == "add" and isinstance(value, Apply) and value.op == "mul":
        plain = [isinstance(uncast(arg), Load) or is_padded(uncast(arg)) for arg in value.args]
        return value.args if all(plain) else ()
    return ()


def is_quantized(stages: Iterable[Stage]) -> bool:
    """Whether the stages work on bytes, and convert between integers and floats."""
    nodes = [node for stage in stages for node in walk(stage.value)]
    has_bytes = any(node.dtype.is_byte for node in nodes if isinstance(node, Load | Apply))
    casts = (node for node in nodes if isinstance(node, Apply) and node.op == "cast")
    return has_bytes and any(x.dtype.is_float != x.args[0].dtype.is_float for x in casts)


def clamping(x: Value, low: Value, high: Value) -> Value:
    """A float that is kept within two others and then rounded. A NaN gives the lower one."""
    x = apply("select", apply("gt", x, low), x, low)
    return apply("nearbyint", apply("select", apply("lt", x, high), x, high))


def clamped(value: Value) -> tuple[Value, ...]:
    """The three operands of a `clamping`, or () for any other value."""
    match value:
        case Apply("nearbyint", (Apply("select", (_, Apply("select", (_, x, low)), high)),)):
            return (x, low, high) if value == clamping(x, low, high) else ()
    return ()


def is_weight(operand: Value, constants: Container[str]) -> bool:
    """Whether one of a stage's `factors` is constant."""
    return loads(operand)[0].buffer.name in constants


def data_and_weights(stage: Stage, constants: Container[str]) -> tuple[Value, Value] | None:
    """The stage's varying factor and its constant one, or None unless it has one of each."""
    operands = sorted(factors(stage), key=lambda operand: is_weight(operand, constants))
    kinds = [is_weight(operand, constants) for operand in operands]
    return (operands[0], operands[1]) if kinds == [False, True] else None


def is_padded(value: Value) -> bool:
    """Whether the value is a load inside some bounds, and a constant outside them."""
    return (
        isinstance(value, Select)
        and isinstance(value.then, Load)
        and isinstance(value.otherwise, Const)
    )


def own_padding(algorithm: Algorithm, stage: Stage, load: Load) -> Stage | None:
    """The stage that pads what the load reads, if only `stage` reads the padded buffer."""
    producer = next((other for other in algorithm.stages if other.buffer == load.buffer), None)
    is_own = producer and is_padded(producer.value) and algorithm.consumers(producer) == [stage]
    return producer if is_own else None


def chooses(stage: Stage) -> bool:
    """Whether the stage selects between values by index, as padding and concatenation do."""
    return any(isinstance(node, Select) for node in walk(stage.value))


def divides_indices(stage: Stage) -> bool:
    """Whether finding an element takes a division or a remainder."""
    return not all(load.address.is_affine for load in (stage.write, *loads(stage.value)))


def stride(load: Load, axis: Axis) -> int:
    """How many elements an access moves with one step along the axis."""
    start = {name: 0 for name in load.address.names if not name.startswith(SIZE_MARK)}
    return size_of(load.address.substitute(start | {axis.name: 1}) - load.address.substitute(start))


def only_in(operand: Value, other: Value, axes: tuple[Axis, ...]) -> list[Axis]:
    """The axes along which `operand` moves and `other` stays, and so is reused."""
    return [axis for axis in axes if axis.name in names(operand) - names(other)]


def selectors(stage: Stage) -> list[Axis]:
    """The short axes that select between formulas. Once they are unrolled, selecting is free."""
    choices = [n for n in walk(stage.value) if isinstance(n, Select) and loads(n.otherwise)]
    chosen = {name for choice in choices for guard in choice.guards for name in guard.names}
    fixed = [axis for axis in stage.axes if not varies(axis.extent)]
    return [a for a in fixed if a.name in chosen and a.extent <= _MAX_SELECTOR_EXTENT]


def fuse(
    algorithm: Algorithm, inline_padding: bool, in_blocks: bool = False
) -> tuple[list[Step], list[FusedStage]]:
    """The steps that inline and fuse wherever that always pays, and the stages that are left.

    `in_blocks` is for a device that computes whole blocks, and so computes a broadcast value only
    once.
    """
    steps: list[Step] = []
    for name in [stage.name for stage in algorithm.stages]:
        stage = next(stage for stage in algorithm.stages if stage.name == name)
        if _should_inline(algorithm, stage, inline_padding, in_blocks):
            steps.append(Inline(name))
            others = [other for other in algorithm.stages if other is not stage]
            inlined = (replace(other, value=stage.inlined_into(other.value)) for other in others)
            algorithm = replace(algorithm, stages=tuple(inlined))
    left: list[FusedStage] = []
    for stage in algorithm.stages:
        producer = next((f for f in left if _should_fuse(algorithm, f, stage)), None)
        if producer is None:
            left.append(FusedStage(stage))
        else:
            steps.append(FuseConsumer(producer.stage.name, stage.name))
            left.remove(producer)
            left.append(FusedStage(producer.stage, (*producer.epilogue, stage)))
    return steps, left


def is_movable(algorithm: Algorithm, stage: Stage) -> bool:
    """Whether the stage's results can be computed piece by piece, where they are read."""
    return stage.is_dense and not _is_needed_whole(algorithm, stage)


def _is_needed_whole(algorithm: Algorithm, stage: Stage) -> bool:
    is_table = any(write.buffer.name in algorithm.tables for write in stage.writes)
    return is_table or algorithm.is_output(stage)


def _should_inline(
    algorithm: Algorithm, stage: Stage, inline_padding: bool, in_blocks: bool
) -> bool:
    if stage.reduce or not is_movable(algorithm, stage):
        return False
    if stage.name in algorithm.kept or stage.more_writes:
        return False
    if chooses(stage):
        return inline_padding and is_padded(stage.value)
    readers = algorithm.consumers(stage)
    if _is_too_large(stage):
        return False
    if in_blocks and len(readers) == 1 and not readers[0].reduce:
        return len({load for load in loads(readers[0].value) if load.buffer == stage.buffer}) == 1
    uses = sum(
        iterations(reader)
        for reader in readers
        for load in load_occurrences(reader.value)
        if load.buffer == stage.buffer
    )
    is_free = isinstance(uncast(stage.value), Load | Const)
    return is_free or nominal(uses) <= nominal(iterations(stage))


def _should_fuse(algorithm: Algorithm, producer: FusedStage, consumer: Stage) -> bool:
    """Whether `consumer` alone needs the producer's result, and stores in the same order."""
    result = producer.result
    return (
        algorithm.consumers(result) == [consumer]
        and matching_point(result.writes, consumer) is not None
        and consumer.is_dense
        and (read := element_read(result.writes, consumer)) is not None
        and read.index == consumer.write.index
        and not _is_needed_whole(algorithm, result)
        and producer.stage.name not in algorithm.constant_buffers
        and not chooses(consumer)
        and not _is_too_large(producer.stage, *producer.epilogue)
    )


def _is_too_large(*stages: Stage) -> bool:
    """Whether these stages are too large to compute inside another. Reductions do not count."""
    return sum(len(walk(stage.value)) - 1 for stage in stages if not stage.reduce) > _MAX_NODES
