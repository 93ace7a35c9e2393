"""Find what is wrong with a stage, an algorithm or a nest. Each fault is given as a clause."""

from collections.abc import Iterable, Iterator

from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.expression import Apply, Buffer, Load, Select, Value, loads, names, walk
from nltsp.ir.index import Index
from nltsp.ir.nest import Nest, Node, Store, When
from nltsp.ir.operators import COMBINERS, OPERATIONS, TypeRule


def value_faults(value: Value) -> Iterator[str]:
    """Unknown operations, and wrong counts or types of operands or indices."""
    for node in walk(value):
        if isinstance(node, Apply):
            yield from _operation_faults(node)
        elif isinstance(node, Select) and node.then.dtype != node.otherwise.dtype:
            yield f"it selects between {node.then.dtype} and {node.otherwise.dtype}"
        elif isinstance(node, Load) and len(node.index) != (rank := len(node.buffer.shape)):
            yield f"{node.buffer.name} has {rank} dimensions, and gets {len(node.index)} indices"


def stage_faults(stage: Stage) -> Iterator[str]:
    """The faults that show in the stage alone."""
    axes = [axis.name for axis in stage.axes + stage.reduce]
    if len(set(axes)) < len(axes):
        yield f"two axes of {stage.name} have one name"
    store = Store(stage.write, stage.value, stage.guards, stage.combine)
    yield from _store_faults(store, frozenset(axes))
    if not names(stage.write).isdisjoint(axis.name for axis in stage.reduce):
        yield f"{stage.name} is written along an axis that it reduces"


def algorithm_faults(algorithm: Algorithm) -> Iterator[str]:
    written = {buffer.name: buffer for buffer in algorithm.inputs}
    for stage in algorithm.stages:
        yield from stage_faults(stage)
        yield from _read_faults(stage.value, written)
        written[stage.name] = stage.buffer
    yield from _output_faults(algorithm.outputs, written)


def nest_faults(nest: Nest, holes: Iterable[str] = ()) -> Iterator[str]:
    """`holes` are the names that a sketch leaves open. A program has none."""
    written = {buffer.name: buffer for buffer in nest.inputs}

    def inside(nodes: tuple[Node, ...], bound: frozenset[str]) -> Iterator[str]:
        for node in nodes:
            if isinstance(node, Store):
                yield from _store_faults(node, bound)
                yield from _read_faults(node.write if node.combine else node.value, written)
                yield from _read_faults(node.value, written) if node.combine else ()
                written[node.write.buffer.name] = node.write.buffer
                continue
            if isinstance(node, When):
                yield from value_faults(node.condition)
                yield from _read_faults(node.condition, written)
            if node.var in bound:
                yield f"the loop {node.var} hides another loop or a hole"
            yield from _unbound(node.extent.names, bound)
            yield from inside(node.body, bound | {node.var})

    yield from inside(nest.setup + nest.body, frozenset(holes))
    yield from _output_faults(nest.outputs, written)


def _operation_faults(node: Apply) -> Iterator[str]:
    given = [arg.dtype for arg in node.args]
    if (row := OPERATIONS.get(node.op)) is None:
        yield f"`{node.op}` is no operation"
    elif len(given) != row.arity:
        yield f"`{node.op}` takes {row.arity} operands, and gets {len(given)}"
    elif not row.rule.takes(given):
        yield f"`{node.op}` takes {row.rule.value}, and gets {', '.join(given)}"
    elif row.rule is not TypeRule.CONVERSION and node.dtype != row.rule.result(given):
        yield f"`{node.op}` gives {row.rule.result(given)}, and not {node.dtype}"


def _store_faults(store: Store, bound: frozenset[str]) -> Iterator[str]:
    write, value = store.write, store.value
    yield from value_faults(write)
    yield from value_faults(value)
    if value.dtype != write.dtype:
        yield f"{write.buffer.name} is {write.dtype}, and gets {value.dtype}"
    if store.combine and store.combine not in COMBINERS:
        yield f"`{store.combine}` cannot reduce"
    others: tuple[Index, ...] = (*store.guards, *write.buffer.shape)
    yield from _unbound(names(write).union(names(value), *(each.names for each in others)), bound)


def _unbound(used: frozenset[str], bound: frozenset[str]) -> Iterator[str]:
    return (f"nothing gives {name} a value" for name in sorted(used - bound))


def _read_faults(value: Value, written: dict[str, Buffer]) -> Iterator[str]:
    for buffer in (load.buffer for load in loads(value)):
        if buffer.name not in written:
            yield f"{buffer.name} is read before it is written"
        elif buffer.dtype != written[buffer.name].dtype:
            yield f"{buffer.name} is {written[buffer.name].dtype}, and is read as {buffer.dtype}"


def _output_faults(outputs: tuple[Buffer, ...], written: dict[str, Buffer]) -> Iterator[str]:
    return (f"the output {b.name} is never written" for b in outputs if b.name not in written)
