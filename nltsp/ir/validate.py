"""Validate a stage, an algorithm or a nest. Each fault is a clause for an error message."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from nltsp.ir.algorithm import Algorithm, Reducer, Stage
from nltsp.ir.index import SIZE_MARK, Index
from nltsp.ir.nest import Nest, Node, Store, Until
from nltsp.ir.operators import COMBINERS, OPERATIONS, TypeRule
from nltsp.ir.values.nodes import (
    Apply,
    Buffer,
    Gather,
    Load,
    Scatter,
    Select,
    Several,
    Value,
    apart,
    together,
)
from nltsp.ir.values.queries import accesses, names, walk


def value_faults(value: Value) -> Iterator[str]:
    """The faults of an expression: unknown operations, and wrong operands or counts of indices."""
    for node in walk(value):
        if isinstance(node, Apply):
            yield from _operation_faults(node)
        elif isinstance(node, Select) and node.then.dtype != node.otherwise.dtype:
            yield f"it selects between {node.then.dtype} and {node.otherwise.dtype}"
        elif isinstance(node, Load) and len(node.index) != (rank := len(node.buffer.shape)):
            yield f"{node.buffer.name} has {rank} dimensions, and gets {len(node.index)} indices"
        elif isinstance(node, Gather):
            yield from value_faults(node.place)
            yield from _row_faults(node.place, node)
        elif isinstance(node, Several) and node is not value:
            yield "several values stand where one is needed"
        elif isinstance(node, Scatter) and node is not value:
            yield "a scatter stands inside a formula"


def stage_faults(stage: Stage) -> Iterator[str]:
    """The faults that show in the stage alone."""
    axes = [axis.name for axis in stage.axes + stage.reduce]
    if len(set(axes)) < len(axes):
        yield f"two axes of {stage.name} have one name"
    store = Store.of(stage.writes, stage.value, stage.guards)
    if isinstance(reducer := stage.combine, Reducer):
        if faults := [*_reducer_faults(reducer, stage)]:
            yield from faults
            return
        store = replace(store, value=reducer.finished(apart(stage.value)))
    elif stage.combine not in COMBINERS:
        yield f"`{stage.combine}` cannot reduce"
    yield from _store_faults(store, frozenset(axes))
    if stage.reduce and isinstance(stage.value, Scatter):
        yield f"{stage.name} both reduces and scatters"
    if not names(together(stage.writes)).isdisjoint(axis.name for axis in stage.reduce):
        yield f"{stage.name} is written along an axis that it reduces"


def algorithm_faults(algorithm: Algorithm) -> Iterator[str]:
    written = {buffer.name: buffer for buffer in algorithm.inputs}
    for stage in algorithm.stages:
        yield from stage_faults(stage)
        yield from _read_faults(stage.value, written)
        yield from _update_faults(stage, algorithm)
        written |= {write.buffer.name: write.buffer for write in stage.writes}
    yield from _output_faults(algorithm.outputs, written)


def nest_faults(nest: Nest, holes: Iterable[str] = ()) -> Iterator[str]:
    """The faults of a nest. `holes` are the names that a sketch leaves open; a program has none."""
    written = {buffer.name: buffer for buffer in nest.inputs}

    def inside(nodes: tuple[Node, ...], bound: frozenset[str]) -> Iterator[str]:
        for node in nodes:
            if isinstance(node, Store):
                yield from _store_faults(node, bound)
                yield from _read_faults(node.write if node.combine else node.value, written)
                yield from _read_faults(node.value, written) if node.combine else ()
                written.update((write.buffer.name, write.buffer) for write in node.writes)
                continue
            if isinstance(node, Until):
                yield from value_faults(node.stop)
                yield from _read_faults(node.stop, written)
                yield from _unbound(names(node.stop), bound)
            if node.var in bound:
                yield f"the loop {node.var} hides another loop or a hole"
            yield from _unbound(node.extent.names, bound)
            yield from inside(node.body, bound | {node.var})

    yield from inside(nest.setup + nest.body, frozenset(holes))
    yield from _output_faults(nest.outputs, written)


def _operation_faults(node: Apply) -> Iterator[str]:
    given = [arg.dtype for arg in node.args]
    if (row := OPERATIONS.get(node.op)) is None:
        yield f"`{node.op}` is not an operation"
    elif len(given) != row.arity:
        yield f"`{node.op}` takes {row.arity} operands, and gets {len(given)}"
    elif not row.rule.takes(given):
        yield f"`{node.op}` takes {row.rule.value}, and gets {', '.join(given)}"
    elif row.rule is not TypeRule.CONVERSION and node.dtype != row.rule.result(given):
        yield f"`{node.op}` gives {row.rule.result(given)}, and not {node.dtype}"


def _row_faults(place: Load, node: Gather | Scatter) -> Iterator[str]:
    name = place.buffer.name
    if not 0 <= node.dimension < len(place.index) or place.index[node.dimension].terms:
        yield f"{name} has no dimension {node.dimension} that is left to a row"
    if not node.row.dtype.is_integer:
        yield f"a row of {name} is {node.row.dtype}"


def _update_faults(stage: Stage, algorithm: Algorithm) -> Iterator[str]:
    """The faults of a stage that updates an input in place.

    Schedules reorder stages and points, so an old element may be read only by the point that
    replaces it.
    """
    scatters = isinstance(stage.value, Scatter)
    if scatters and not algorithm.is_update(stage):
        yield f"{stage.name} is scattered into, but is not an input"
    for write in (write for write in stage.writes if write.buffer in algorithm.inputs):
        name, before = write.buffer.name, algorithm.stages[: algorithm.stages.index(stage)]
        if name in algorithm.constants:
            yield f"{name} is constant, and is updated"
        if any(name in other.reads.union(w.buffer.name for w in other.writes) for other in before):
            yield f"{name} is used before it is updated"
        own = {load for load in accesses(stage.value) if load.buffer.name == name}
        if own and (own != {write} or scatters or name in stage.tables):
            yield f"the update of {name} reads elements that it does not replace"


def _reducer_faults(reducer: Reducer, stage: Stage) -> Iterator[str]:
    if not stage.reduce:
        yield f"{stage.name} has a combining step, and no axis to reduce"
    carried = ", ".join(each.dtype for each in reducer.start)
    for source, value in (("each point", stage.value), ("its step", reducer.step)):
        yield from value_faults(value)
        if (given := ", ".join(each.dtype for each in apart(value))) != carried:
            yield f"{stage.name} carries ({carried}), and {source} gives ({given})"
    yield from _unbound(names(stage.value), frozenset(a.name for a in stage.axes + stage.reduce))
    for formula, own in ((reducer.step, reducer.old + reducer.new), (reducer.result, reducer.old)):
        if names(formula) or not set(accesses(formula)) <= set(own):
            yield f"the combining step of {stage.name} depends on more than its states"


def _store_faults(store: Store, bound: frozenset[str]) -> Iterator[str]:
    writes, values = together(store.writes), apart(store.value)
    yield from value_faults(writes)
    yield from value_faults(store.value)
    if isinstance(store.value, Scatter):
        yield from _row_faults(store.write, store.value)
    if len(values) != len(store.writes):
        yield f"{len(values)} values are stored in {len(store.writes)} places"
    if len(set(store.writes)) < len(store.writes):
        yield "two values are stored in one place"
    for write, value in zip(store.writes, values, strict=False):
        if value.dtype != write.dtype:
            yield f"{write.buffer.name} is {write.dtype}, and gets {value.dtype}"
    if store.combine and (store.combine not in COMBINERS or store.more_writes):
        yield f"`{store.combine}` cannot reduce"
    others: list[Index] = [*store.guards, *(n for each in store.writes for n in each.buffer.shape)]
    yield from _unbound(names(writes).union(names(store.value), *(n.names for n in others)), bound)


def _unbound(used: frozenset[str], bound: frozenset[str]) -> Iterator[str]:
    free = (name for name in sorted(used - bound) if not name.startswith(SIZE_MARK))
    return (f"nothing gives {name} a value" for name in free)


def _read_faults(value: Value, written: dict[str, Buffer]) -> Iterator[str]:
    for buffer in (load.buffer for load in accesses(value)):
        if buffer.name not in written:
            yield f"{buffer.name} is read before it is written"
        elif buffer.dtype != written[buffer.name].dtype:
            yield f"{buffer.name} is {written[buffer.name].dtype}, and is read as {buffer.dtype}"


def _output_faults(outputs: tuple[Buffer, ...], written: dict[str, Buffer]) -> Iterator[str]:
    return (f"the output {b.name} is never written" for b in outputs if b.name not in written)
