"""See a buffer in another shape, and keep its indices free of divisions where that can be done."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.index import Factor, Index, IndexCall, Number
from nltsp.ir.sizes import is_sure, size_of, varies
from nltsp.ir.values.nodes import Buffer, Gather, Load, Value, apart
from nltsp.ir.values.queries import accesses, loads
from nltsp.ir.values.rewriting import rewrite, substitute

Extents = Mapping[str, int]
_MAX_POINTS = 1 << 25


def extents_of(stage: Stage) -> dict[str, int]:
    return {axis.name: axis.extent for axis in stage.axes + stage.reduce}


def ranges_of(stage: Stage) -> dict[str, Index]:
    """A stage's extents, in the form that `Index.bounds` takes."""
    return {name: Index.of(extent) for name, extent in extents_of(stage).items()}


def shape_of(buffer: Buffer) -> tuple[int, ...]:
    return tuple(map(size_of, buffer.shape))


def dense_axes(shape: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{at}", extent) for at, extent in enumerate(shape))


def position(axes: Sequence[Axis]) -> list[Index]:
    return [axis.var if axis.extent != 1 else Index() for axis in axes]


def copy_of(source: Buffer, name: str, shape: Sequence[int]) -> Stage:
    """The stage that holds the same elements in the same order."""
    axes = dense_axes(shape)
    return Stage.of(name, axes, Buffer.of(source.name, source.dtype, *shape).at(*position(axes)))


def change_loads(value: Value, change: Callable[[Load], Value]) -> Value:
    return rewrite(value, lambda node: change(node) if isinstance(node, Load) else node)


def change_tables(value: Value, change: Callable[[Buffer], Buffer]) -> Value:
    """Let each gather read another buffer of the same shape."""

    def changed(node: Value) -> Value:
        if isinstance(node, Gather):
            return replace(node, place=change(node.place.buffer).at(*node.place.index))
        return node

    return rewrite(value, changed)


def named(load: Load, name: str) -> Load:
    """The same element of another buffer."""
    return Load(replace(load.buffer, name=name), load.index)


def nameless(stage: Stage) -> Stage:
    """The stage without its name. Two that compute the same are then equal."""
    return replace(stage, write=replace(stage.buffer, name="").at())


def edges(load: Load) -> set[Index]:
    """The guards that keep a load inside its buffer."""
    pairs = zip(load.index, load.buffer.shape, strict=True)
    return {edge for index, extent in pairs for edge in (index, extent - 1 - index)}


def is_affine(value: Value) -> bool:
    return all(index.is_affine for load in accesses(value) for index in load.index)


def in_place(load: Load, stage: Stage) -> bool:
    """Whether each element of the stage is made from the one at its own place in the buffer."""
    own = stage.buffer.at(*position(stage.axes))
    return load.buffer.size == own.buffer.size and load.address == own.address


def linear(index: Index, extents: Extents) -> Index:
    """The affine index that equals `index` everywhere if there is one, and otherwise `index`."""
    if index.is_affine:
        return index
    if not _is_fixed(index, extents):
        ranges = {name: Index.of(extent) for name, extent in extents.items()}
        if (index := _without_needless_divisions(index, ranges).recombined()).is_affine:
            return index
    plain = Index(tuple(term for term in index.terms if Index((term,)).is_affine))
    rest = index - plain
    if not _is_fixed(rest, extents):
        return index
    fitted = _fit(rest, tuple((name, extents[name]) for name in sorted(rest.names)))
    return index if fitted is None else plain + fitted


def _is_fixed(index: Index, extents: Extents) -> bool:
    return all(name in extents and not varies(extents[name]) for name in index.names)


def _without_needless_divisions(index: Index, ranges: Mapping[str, Index]) -> Index:
    """The same index, with what a divisor goes into taken out of each division, at any sizes."""
    simpler = dict[Factor, Index]()
    for call in (f for monomial, _ in index.terms for f in monomial if isinstance(f, IndexCall)):
        if call.op == "min" or call.left.is_invariant:
            continue
        whole, rest = _without_needless_divisions(call.left, ranges).divided(call.right)
        low, high = rest.bounds(ranges)
        if is_sure(low) and is_sure(call.right - 1 - high):
            simpler[call] = whole if call.op == "//" else rest
        else:
            simpler[call] = whole + rest // call.right if call.op == "//" else rest % call.right
    return index.with_factors(simpler)


@lru_cache(maxsize=1 << 12)
def _fit(index: Index, extents: tuple[tuple[str, int], ...]) -> Index | None:
    names, shape = zip(*extents, strict=True)
    if prod(shape) > _MAX_POINTS:
        return None
    grid: dict[Factor, Number] = dict(zip(names, np.indices(shape, sparse=True), strict=True))
    values = index.evaluate(grid)
    fitted = Index.of(origin := values.flat[0])
    for at, name in enumerate(names):
        if shape[at] > 1:
            fitted += Index.of(name) * int(values.flat[prod(shape[at + 1 :])] - origin)
    return fitted if (fitted.evaluate(grid) == values).all() else None


def tidy(load: Load, extents: Extents) -> Load:
    """A load of the same element, with dimensions merged if that makes every index affine."""
    each = [linear(index, extents) for index in load.index]
    merged: list[tuple[Index, Index]] = []
    for index, extent in zip(each, load.buffer.shape, strict=True):
        if merged and not merged[-1][0].is_affine:
            outer, size = merged.pop()
            index, extent = linear(outer * extent + index, extents), size * extent
        merged.append((index, extent))
    if not all(index.is_affine for index, _ in merged):
        return load.buffer.at(*each)
    buffer = replace(load.buffer, shape=tuple(extent for _, extent in merged))
    return buffer.at(*(index for index, _ in merged))


def reshaped(load: Load, buffer: Buffer, extents: Extents) -> Load:
    """The element of `buffer` at the same place. A dimension that both have keeps its index."""
    if load.buffer.shape == buffer.shape:
        return Load(buffer, load.index)
    if load.buffer.size != buffer.size:  # The sizes are equal only by a requirement.
        rows = (load.address // buffer.step(at) for at in range(len(buffer.shape)))
        pairs = enumerate(zip(rows, buffer.shape, strict=True))
        return buffer.at(*(linear(row % n if at else row, extents) for at, (row, n) in pairs))
    given = iter(
        pair for pair in zip(load.index, shape_of(load.buffer), strict=True) if pair[1] != 1
    )
    found, flat, left = list[Index](), Index(), 1
    for extent in shape_of(buffer):
        while left % extent:
            index, size = next(given)
            flat, left = flat * size + index, left * size
        left //= extent
        found.append(linear(flat // left, extents) if extent != 1 else Index())
        flat = linear(flat % left, extents)
    return buffer.at(*found)


def over(stage: Stage, axes: Sequence[Axis], values: Mapping[str, Index]) -> Stage:
    """The stage over other axes. `values` gives each of its old axes in terms of the new ones."""
    value = substitute(stage.value, dict(values))
    moved = Stage.of(stage.name, tuple(axes), value, stage.reduce, stage.combine)
    extents = extents_of(moved)
    return replace(moved, value=change_loads(value, lambda load: tidy(load, extents)))


def inlined(producer: Stage, load: Load, extents: Extents) -> Value | None:
    """The producer's formula for the loaded element, or None if its indices need a division."""
    if isinstance(producer.value, Load) and in_place(producer.value, producer):
        return named(load, producer.value.buffer.name)
    value = producer.inlined_into(reshaped(load, producer.buffer, extents))
    value = change_loads(value, lambda each: tidy(each, extents))
    return value if is_affine(value) else None


def undivided(stage: Stage) -> Stage:
    """The stage with the axes split that its indices divide, as in a grouped convolution.

    The stage stays as it is if a division would remain.
    """
    if is_affine(stage.value):
        return stage
    divisors = dict(
        pair for load in loads(stage.value) for i in load.index for pair in divisions(i)
    )
    axes, values = list[Axis](), dict[str, Index]()
    for axis in stage.axes:
        size = divisors.get(axis.var, 1)
        if size not in (1, axis.extent) and axis.extent % size == 0:
            axes += [Axis(f"{axis.name}a", axis.extent // size), Axis(f"{axis.name}b", size)]
            values[axis.name] = axes[-2].var * size + axes[-1].var
        else:
            axes.append(axis)
    split = over(stage, axes, values)
    return split if is_affine(split.value) else stage


def divisions(index: Index) -> Iterator[tuple[Index, int]]:
    """The dividend and the divisor of each quotient and remainder, the innermost first."""
    for call in (f for monomial, _ in index.terms for f in monomial if isinstance(f, IndexCall)):
        yield from divisions(call.left)
        if call.op != "min":
            yield call.left, size_of(call.right)


def renamed(stage: Stage, drop_units: bool = False) -> Stage:
    """The stage with its axes named by their order, and no axis of extent 1 in any index."""

    def fresh(axes: tuple[Axis, ...], letter: str) -> dict[str, Axis]:
        kept = [axis for axis in axes if axis.extent != 1 or not drop_units]
        return {axis.name: Axis(f"{letter}{at}", axis.extent) for at, axis in enumerate(kept)}

    axes, reduce = fresh(stage.axes, "i"), fresh(stage.reduce, "k")
    values = dict.fromkeys(extents_of(stage), Index())
    values |= {name: axis.var for name, axis in (axes | reduce).items() if axis.extent != 1}
    long = tuple(axis for axis in reduce.values() if axis.extent != 1)
    if not long and not stage.operation:
        stage = replace(stage, value=stage.reducer.finished(apart(stage.value)))
    plain = replace(stage, reduce=long, combine=stage.combine if long else "add")
    return over(plain, [*axes.values()], values)
