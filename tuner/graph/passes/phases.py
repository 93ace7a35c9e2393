"""Compute a transposed convolution by phases, without the zeros that its data is spread with.

With a stride of s, every s-th result meets the data at the same taps. Each such phase is a plain
convolution with those taps alone, and the results are interleaved.
"""

import itertools
from dataclasses import replace
from functools import partial

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.nest import may_fail
from nltsp.ir.sizes import size_of, varies
from nltsp.ir.values.nodes import Const, Load, Select, Value, apply
from nltsp.ir.values.rewriting import replace_loads, substitute, substitute_load
from nltsp.schedule.patterns import factors, is_padded
from tuner.graph.graph import Graph, Node
from tuner.graph.views import (
    dense_axes,
    edges,
    extents_of,
    named,
    position,
    ranges_of,
    renamed,
    shape_of,
)


def by_phases(graph: Graph) -> Graph:
    copies = graph.elementwise()

    def parts(node: Node) -> list[Node]:
        match factors(node) if isinstance(node, Stage) else ():
            case Load() as data, Load() as weights if weights.buffer.name in graph.constants:
                padded = _zero_padded(data, copies.get(data.buffer.name))
                spread = padded and copies.get(padded.buffer.name)
                if isinstance(node, Stage) and padded and spread and (steps := _steps(spread)):
                    assert isinstance(spread.value, Select) and isinstance(spread.value.then, Load)
                    source = Load(spread.value.then.buffer, padded.index)
                    return [*_phases(node, source, steps, weights)] or [node]
        return [node]

    return graph.having(part for node in graph.nodes for part in parts(node))


def _zero_padded(load: Load, pad: Stage | None) -> Load | None:
    """The load from before the copy `pad`, if the copy adds nothing but zeros around its source."""
    match pad.value if pad and pad.buffer == load.buffer else None:
        case Select(guards, Load() as inner, Const(0)) if set(guards) <= edges(inner):
            pass
        case Load() as inner:
            pass
        case _:
            return None
    assert pad
    found = replace(pad, value=inner).inlined_into(load)
    return found if isinstance(found, Load) else None


def _steps(stage: Stage) -> list[int]:
    """The spacing in each dimension, if the stage only spreads elements apart with zeros."""
    value = stage.value
    if not (isinstance(value, Select) and isinstance(value.then, Load) and is_padded(value)):
        return []
    source = shape_of(value.then.buffer)
    if len(source) != len(stage.axes) or value.otherwise != Const(0, value.dtype):
        return []
    steps = [(a.extent - 1) // (n - 1 or 1) or 1 for a, n in zip(stage.axes, source, strict=True)]
    if varies(*steps):
        return []
    pairs = [*zip(position(stage.axes), steps, strict=True)]
    guards = {at % step * sign for at, step in pairs if step > 1 for sign in (1, -1)}
    whole = all(
        a.extent == (n - 1) * s + 1 for a, n, s in zip(stage.axes, source, steps, strict=True)
    )
    same = value.then.index == tuple(at // step for at, step in pairs)
    return steps if whole and same and guards and set(value.guards) == guards else []


def _phases(stage: Stage, data: Load, steps: list[int], weights: Load) -> list[Stage]:
    """The stages that compute `stage` by phases, or none if its indices do not allow that.

    `data` is the source, at the indices that it has once it is spread.
    """
    axes, reduce = ({axis.name: axis for axis in some} for some in (stage.axes, stage.reduce))
    phases, taps, uneven = list[Axis](), dict[str, Index](), list[tuple[str, str, int]]()
    places = dict(zip(axes, position(stage.axes), strict=True))
    index, shape, shifts = [*data.index], [*shape_of(data.buffer)], [0] * len(steps)
    for at, step in enumerate(steps):
        if step == 1:
            if index[at].is_affine:
                shifts[at], high = map(size_of, index[at].bounds(ranges_of(stage)))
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
        if size % step:
            uneven.append((phase.name, own, -size % step))
        index[at], shape[at] = row[0].var + tap[0].var, axes[name].extent + reduce[own].extent - 1
    zero, outer = Const(0, data.dtype), (*phases, *axes.values())
    inner = data.buffer.at(
        *(i + n for i, n in zip(position(dense_axes(shape)), shifts, strict=True))
    )
    pad = Stage.of(f"{stage.name}.pad", dense_axes(shape), inner)
    pad = replace(pad, value=_within(inner, pad, zero))
    value = apply("mul", pad.buffer.at(*index), substitute_load(weights, taps))
    product = Stage.of(f"{stage.name}.phases", outer, value, tuple(reduce.values()))
    result = Stage(stage.write, stage.axes, product.buffer.at(*(places[a.name] for a in outer)))
    return [*(_by_taps(pad, product, uneven) if uneven else [pad, renamed(product)]), result]


def _by_taps(pad: Stage, product: Stage, uneven: list[tuple[str, str, int]]) -> list[Stage]:
    """Split the product so that the phases which lack the last tap are a product of their own.

    A tap of zero would not do, because it would turn an infinity beside it into a NaN. Each of
    `uneven` is an axis of phases, an axis of taps, and how many phases lack the last tap.
    """
    stages, joined = list[Stage](), list[Value]()
    zero: Value = Const(0, product.value.dtype)
    for number, whole in enumerate(itertools.product((False, True), repeat=len(uneven))):
        extents, starts = extents_of(product), dict[str, int]()
        for (phase, tap, fewer), has_all in zip(uneven, whole, strict=True):
            starts |= {phase: fewer} if has_all else {}
            extents[phase] = extents[phase] - fewer if has_all else fewer
            extents[tap] -= 0 if has_all else 1
        axes, reduce = (
            tuple(Axis(a.name, extents[a.name]) for a in some)
            for some in (product.axes, product.reduce)
        )
        own = replace(pad, write=named(pad.write, f"{pad.name}{number}"))
        value = substitute(product.value, {name: Index.of(name) + n for name, n in starts.items()})
        value = replace_loads(value, pad.name, partial(named, name=own.name))
        part, side = Stage.of(f"{product.name}{number}", axes, value, reduce), zero
        if all(extents.values()):
            stages += [own, renamed(part)]
            at = (a.var - starts.get(a.name, 0) if a.extent != 1 else 0 for a in axes)
            side = part.buffer.at(*at)
        guards = tuple(Index.of(name) - start for name, start in starts.items())
        joined.append(Select(guards, side, joined[-1]) if joined else side)
    return [*stages, renamed(Stage.of(product.name, product.axes, joined[-1]))]


def _within(load: Load, stage: Stage, otherwise: Const) -> Value:
    guards = may_fail(tuple(sorted(edges(load), key=str)), ranges_of(stage))
    return Select(guards, load, otherwise) if guards else load
