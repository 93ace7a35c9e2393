"""Passes that take work out of a graph. Each returns an equal graph if it finds none."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from math import prod

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.nest import may_fail
from nltsp.ir.sizes import is_sure, nominal
from nltsp.ir.values.nodes import Apply, Buffer, Const, Load, Select, Value
from nltsp.ir.values.queries import accesses, loads, names
from nltsp.ir.values.rewriting import replace_loads, rewrite
from nltsp.runtime.arrays import Array
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Graph, Node, Opaque, written
from tuner.graph.passes.fusion import seeing
from tuner.graph.passes.phases import by_phases
from tuner.graph.passes.windows import trimmed
from tuner.graph.views import (
    change_loads,
    change_tables,
    is_affine,
    named,
    nameless,
    over,
    ranges_of,
    renamed,
)

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
# A stage is left whole if more than this share of it is read, as a strided window's padding is.
_MOSTLY = 0.75
_MAX_POINTS = 1 << 20


def simplified(graph: Graph) -> Graph:
    """Remove additions of zero, factors of one, selects that never vary, and windows' zeros."""

    def number(value: Value) -> float | None:
        array = graph.constants.get(value.buffer.name) if isinstance(value, Load) else None
        if array is not None and array.size == 1:
            return float(array.item())
        return value.number if isinstance(value, Const) else None

    def plain(value: Value, stage: Stage) -> Value:
        match value:
            case Apply(op, (left, right)) if op in _NEUTRAL and not stage.reduce:
                if number(right) == _NEUTRAL[op]:
                    return left
                if number(left) == _NEUTRAL[op] and op in ("add", "mul"):
                    return right
            case Apply("cast", (inner,)) if names(inner) and not accesses(inner):
                # An average's count of what its window covers is often the same everywhere.
                axes = tuple(
                    axis for axis in stage.axes + stage.reduce if axis.name in names(inner)
                )
                counts = Stage.of("table", axes, value)
                if not counts.dimensions and prod(axis.extent for axis in axes) <= _MAX_POINTS:
                    table = evaluate(counts, {})
                    if (table == table.flat[0]).all():
                        return Const(table.flat[0].item(), value.dtype)
            case Select(guards, then, otherwise) if all(guard.is_affine for guard in guards):
                if any(is_sure(-1 - guard.bounds(ranges_of(stage))[1]) for guard in guards):
                    return otherwise
                doubtful = may_fail(guards, ranges_of(stage))
                return Select(doubtful, then, otherwise) if doubtful else then
        return value

    graph = by_phases(trimmed(graph))
    return graph.having(
        replace(n, value=rewrite(n.value, partial(plain, stage=n))) if isinstance(n, Stage) else n
        for n in graph.nodes
    )


def constants_folded(graph: Graph, known: dict[object, Array]) -> Graph:
    """Compute the stages that read only constants. `known` caches the results."""
    constants, nodes = dict(graph.constants), list[Node]()
    for node in graph.nodes:
        is_fixed = node.reads <= constants.keys() and not node.dimensions
        if isinstance(node, Opaque) or node.name in graph.results or not is_fixed:
            nodes.append(node)
            continue
        if (key := (node, *(id(constants[name]) for name in sorted(node.reads)))) not in known:
            known[key] = evaluate(node, constants)
        constants[node.name] = known[key]
    return replace(graph, constants=constants).having(nodes)


def shared(graph: Graph) -> Graph:
    """Eliminate common subexpressions: of stages that compute the same, keep the first."""
    first, same, nodes = dict[Stage, str](), dict[str, str](), list[Node]()

    def kept(buffer: Buffer) -> Buffer:
        return replace(buffer, name=same.get(buffer.name, buffer.name))

    for node in graph.nodes:
        if isinstance(node, Opaque):
            nodes.append(replace(node, inputs=tuple(map(kept, node.inputs))))
            continue
        if node.reads & same.keys():
            value = change_loads(node.value, lambda load: Load(kept(load.buffer), load.index))
            node = replace(node, value=change_tables(value, kept))
        nodes.append(node)
        key = nameless(node)
        if node.name not in graph.results and first.setdefault(key, node.name) != node.name:
            same[node.name] = first[key]
    return graph.having(nodes)


def narrowed(graph: Graph, apart: bool = False) -> Graph:
    """Eliminate dead elements: a stage of which only a part is read computes only that part.

    With `apart`, readers that need different parts each get a stage of their own.
    """
    done, readers = list[Node](), defaultdict[str, list[int]](list)
    for node in reversed(graph.nodes):
        nodes, places = [node], readers[written(node)[0].name]
        after = [reader for at in places if isinstance(reader := done[at], Stage)]
        if isinstance(node, Stage) and node.name not in graph.stored and len(after) == len(places):
            nodes[:], after = (
                (apart and _parts(node, after)) or _part(node, after) or ([node], after)
            )
            for at, reader in zip(places, after, strict=True):
                done[at] = reader
        for each in nodes:
            for name in each.reads:
                readers[name].append(len(done))
            done.append(each)
    return graph.having(reversed(done))


def _parts(stage: Stage, readers: list[Stage]) -> tuple[list[Stage], list[Stage]] | None:
    """One narrowed stage for each reader, and the readers, if together those are no larger."""
    pairs = [_part(stage, [r], f".part{at}") for at, r in enumerate(readers) if readers[1:]]
    parts, readers = ([pair[side][0] for pair in pairs if pair] for side in (0, 1))
    fits = sum(nominal(part.buffer.size) for part in parts) <= nominal(stage.buffer.size)
    return (parts, readers) if pairs and all(pairs) and fits else None


def _part(
    stage: Stage, readers: list[Stage], suffix: str = ""
) -> tuple[list[Stage], list[Stage]] | None:
    """The stage cut down to the box that is read, and its readers."""

    def reads() -> list[tuple[Load, Stage]]:
        return [(e, r) for r in readers for e in loads(r.value) if e.buffer.name == stage.name]

    def extremes(indices: list[tuple[Index, Stage]], extent: int) -> range:
        low, high = zip(*(map(int, i.bounds(ranges_of(r))) for i, r in indices), strict=True)
        return range(max(min(low), 0), min(max(high) + 1, extent))

    if any(each.dimensions for each in (stage, *readers)):
        return None
    size = int(stage.buffer.size)
    if not all(is_affine(reader.value) for reader in readers):
        return None
    if len(extremes([(load.address, reader) for load, reader in reads()], size)) == size:
        return None
    readers = [seeing(stage, reader) for reader in readers]
    if not all(is_affine(reader.value) for reader in readers):
        return None
    box = {
        axis: extremes([(load.index[at], reader) for load, reader in reads()], axis.extent)
        for at, axis in enumerate(stage.axes)
    }
    if not 0 < prod(map(len, box.values())) <= _MOSTLY * size:
        return None
    axes = [Axis(axis.name, len(rows)) for axis, rows in box.items()]
    whole = replace(stage, write=named(stage.write, stage.name + suffix))
    part = renamed(over(whole, axes, {a.name: a.var + rows.start for a, rows in box.items()}))

    def shifted(load: Load) -> Load:
        return part.buffer.at(*(i - r.start for i, r in zip(load.index, box.values(), strict=True)))

    return [part], [replace(r, value=replace_loads(r.value, stage.name, shifted)) for r in readers]
