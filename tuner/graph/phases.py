"""Compute a transposed convolution by phases, without the zeros that TVM spreads its data with.

With a stride of s, every s-th result meets the data at the same taps. Each such phase is a plain
convolution with those taps alone, and the results are interleaved.
"""

from dataclasses import replace

from nltsp.algorithm import Axis, Stage
from nltsp.index import Index
from nltsp.nest import may_fail
from nltsp.value import Choice, Const, Load, Value, apply, substitute_load
from tuner.graph.graph import Graph, Node
from tuner.graph.views import dense_axes, edges, position, ranges_of, renamed, shape_of
from tuner.rules.patterns import factors, is_padded


def by_phases(graph: Graph) -> Graph:
    copies = graph.elementwise()

    def parts(node: Node) -> list[Node]:
        match factors(node) if isinstance(node, Stage) else ():
            case Load() as data, Load() as weights if weights.buffer.name in graph.constants:
                padded = _zero_padded(data, copies.get(data.buffer.name))
                spread = padded and copies.get(padded.buffer.name)
                if isinstance(node, Stage) and padded and spread and (steps := _steps(spread)):
                    assert isinstance(spread.value, Choice) and isinstance(spread.value.then, Load)
                    source = Load(spread.value.then.buffer, padded.index)
                    return [*_phases(node, source, steps, weights)] or [node]
        return [node]

    return graph.having(part for node in graph.nodes for part in parts(node))


def _zero_padded(load: Load, pad: Stage | None) -> Load | None:
    """What the load gets, if all that lies outside that buffer is zero."""
    match pad.value if pad and pad.buffer == load.buffer else None:
        case Choice(guards, Load() as inner, Const(0)) if set(guards) <= edges(inner):
            pass
        case Load() as inner:
            pass
        case _:
            return None
    assert pad
    found = replace(pad, value=inner).inlined_into(load)
    return found if isinstance(found, Load) else None


def _steps(stage: Stage) -> list[int]:
    """By dimension, how far apart it puts the elements, if it only spreads them with zeros."""
    value = stage.value
    if not (isinstance(value, Choice) and isinstance(value.then, Load) and is_padded(value)):
        return []
    source = shape_of(value.then.buffer)
    if len(source) != len(stage.axes) or value.otherwise != Const(0, value.dtype):
        return []
    steps = [
        max((a.extent - 1) // max(n - 1, 1), 1) for a, n in zip(stage.axes, source, strict=True)
    ]
    pairs = [*zip(position(stage.axes), steps, strict=True)]
    guards = {at % step * sign for at, step in pairs if step > 1 for sign in (1, -1)}
    whole = all(
        a.extent == (n - 1) * s + 1 for a, n, s in zip(stage.axes, source, steps, strict=True)
    )
    same = value.then.index == tuple(at // step for at, step in pairs)
    return steps if whole and same and guards and set(value.guards) == guards else []


def _phases(stage: Stage, data: Load, steps: list[int], weights: Load) -> list[Stage]:
    """`data` is the source, at the indices that it has once it is spread."""
    axes, reduce = ({axis.name: axis for axis in some} for some in (stage.axes, stage.reduce))
    phases, taps, late = list[Axis](), dict[str, Index](), list[Index]()
    places = dict(zip(axes, position(stage.axes), strict=True))
    index, shape, shifts = [*data.index], [*shape_of(data.buffer)], [0] * len(steps)
    for at, step in enumerate(steps):
        if step == 1:
            if index[at].is_affine:
                shifts[at], high = map(int, index[at].bounds(ranges_of(stage)))
                index[at], shape[at] = index[at] - shifts[at], high - shifts[at] + 1
            continue
        row, tap = (
            [a for a in some.values() if a.name in index[at].names] for some in (axes, reduce)
        )
        if len(row) != 1 or len(tap) != 1 or (index[at] - row[0].var - tap[0].var).names:
            return []
        others = [*data.index[:at], *data.index[at + 1 :]]
        if row[0].name in weights.address.names or any(i.names & index[at].names for i in others):
            return []
        (name, rows), (own, size) = ((axis.name, axis.extent) for axis in (*row, *tap))
        shifts[at], skipped = divmod(index[at].offset + step - 1, step)
        phases.append(phase := Axis(f"{name}phase", step))
        axes[name] = Axis(name, -(-(rows + skipped) // step))
        reduce[own] = Axis(own, -(-size // step))
        places |= {name: (row[0].var + skipped) // step, phase.name: (row[0].var + skipped) % step}
        taps[own] = tap[0].var * step + step - 1 - phase.var
        late += [size - 1 - taps[own]] * bool(size % step)
        index[at], shape[at] = row[0].var + tap[0].var, axes[name].extent + reduce[own].extent - 1
    zero, outer = Const(0, data.dtype), (*phases, *axes.values())
    inner = data.buffer.at(
        *(i + n for i, n in zip(position(dense_axes(shape)), shifts, strict=True))
    )
    pad = Stage.of(f"{stage.name}.pad", dense_axes(shape), inner)
    pad = replace(pad, value=_within(inner, pad, zero))
    taken = substitute_load(weights, taps)
    spanned = tuple(axis for axis in (*reduce.values(), *outer) if axis.name in taken.address.names)
    table = Stage.of(
        f"{stage.name}.taps", spanned, Choice(tuple(late), taken, zero) if late else taken
    )
    value = apply("mul", pad.buffer.at(*index), table.write)
    product = Stage.of(f"{stage.name}.phases", outer, value, tuple(reduce.values()))
    result = Stage(stage.write, stage.axes, product.buffer.at(*(places[a.name] for a in outer)))
    return [pad, table, renamed(product), result]


def _within(load: Load, stage: Stage, otherwise: Const) -> Value:
    guards = may_fail(tuple(sorted(edges(load), key=str)), ranges_of(stage))
    return Choice(guards, load, otherwise) if guards else load
