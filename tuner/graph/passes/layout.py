"""Choose the order of each buffer's dimensions, and read through what only rearranges data.

A product with constant weights keeps the weights' axes last, so convolutions run in NHWC. Every
other stage follows its largest operand, so that one layout runs through the network. A
rearrangement is carried out only where reading through it would take a division.
"""

from collections.abc import Iterator
from dataclasses import replace

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import Buffer, Load, Value, uncast
from nltsp.ir.values.queries import load_occurrences, loads, names
from nltsp.schedule.patterns import factors, is_weight, long_axes, stride
from tuner.graph.graph import Graph, Node, Opaque
from tuner.graph.views import (
    change_loads,
    change_tables,
    dense_axes,
    extents_of,
    in_place,
    inlined,
    is_affine,
    position,
    renamed,
    shape_of,
    undivided,
)

# With fewer channels, as an image has, a convolution reads them as well from any layout.
_MIN_CHANNELS = 8


def laid_out(graph: Graph, reorders: bool = True) -> Graph:
    """Read through the stages that rearrange data. With `reorders`, also choose each layout."""
    views, nodes = dict[str, Stage](), list[Node]()
    for node in graph.nodes:
        if isinstance(node, Opaque):
            nodes.append(replace(node, inputs=tuple(_source(b, views) for b in node.inputs)))
            continue
        if reorders and node.name not in graph.results and (pair := _resampled(node, views, graph)):
            nodes += pair
            views[node.name] = pair[1]
            continue
        stage = undivided(_through(node, views))
        if stage.name in graph.results:
            nodes.append(stage)
            continue
        nodes += _ordered(stage, graph) if reorders and not _is_view(stage) else [stage]
        if isinstance(last := nodes[-1], Stage) and _is_view(last):
            views[last.name] = last
    return graph.having(nodes)


def _is_view(stage: Stage) -> bool:
    return isinstance(stage.value, Load) and not stage.reduce


def _source(buffer: Buffer, views: dict[str, Stage]) -> Buffer:
    view = views.get(buffer.name)
    if view and isinstance(view.value, Load) and in_place(view.value, view):
        return replace(buffer, name=view.value.buffer.name)
    return buffer


def _through(stage: Stage, views: dict[str, Stage]) -> Stage:
    def read(load: Load) -> Value:
        view = views.get(load.buffer.name)
        return (view and inlined(view, load, extents_of(stage))) or load

    value = change_loads(stage.value, read)
    if stage.tables:
        value = change_tables(value, lambda table: _source(table, views))
    return replace(stage, value=value)


def _ordered(stage: Stage, graph: Graph) -> Iterator[Stage]:
    """The stage with its axes in their best order, and then a view of it in the old one."""
    varying = [
        load for load in load_occurrences(stage.value) if load.buffer.name not in graph.constants
    ]
    # A lookup's rows run along memory in the order that it has.
    if not varying or stage.tables or not is_affine(stage.value):
        yield stage
        return
    data = max(varying, key=lambda load: nominal(load.buffer.size))
    operands, axes = factors(stage), stage.axes
    if operands and len(varying) == 1:
        weights = next(o for o in operands if is_weight(o, graph.constants))
        axes = tuple(sorted(axes, key=lambda axis: axis.name in names(weights)))
        name = graph.unused(f"{stage.name}.input")
        if data in map(uncast, operands) and (copy := _channels_last(name, data, weights)):
            yield copy[0]
            value = change_loads(stage.value, lambda load: copy[1] if load == data else load)
            stage, data = replace(stage, value=value), copy[1]
    elif not (operands and varying[0] != varying[-1]):
        axes = _by_stride(axes, data)
    moved = replace(stage, reduce=_by_stride(stage.reduce, data))
    if long_axes(axes) == long_axes(stage.axes):
        yield moved
        return
    write = Stage.of(graph.unused(f"{stage.name}.laid"), axes, stage.write).write
    yield renamed(replace(moved, write=write, axes=axes))
    yield Stage(stage.write, stage.axes, write.buffer.at(*position(axes)))


def _resampled(stage: Stage, views: dict[str, Stage], graph: Graph) -> tuple[Stage, Stage] | None:
    """A copy that splits its axes, as upsampling does, in its best order, and then a view of it.

    The parts of each axis stay together. It is None for any other stage.
    """
    if not _is_view(stage) or (split := undivided(stage)) is stage:
        return None
    split = _through(split, views)
    (data,) = loads(split.value)
    parts = {
        a: [p for p in split.axes if p.name in (a.name, f"{a.name}a", f"{a.name}b")]
        for a in stage.axes
    }
    outer = _by_stride(tuple(some[0] for some in parts.values()), data)
    axes = tuple(sorted(stage.axes, key=lambda axis: outer.index(parts[axis][0])))
    write = Stage.of(graph.unused(f"{stage.name}.laid"), axes, data).write
    copy = Stage.of(write.buffer.name, tuple(part for axis in axes for part in parts[axis]), data)
    return renamed(copy), Stage(stage.write, stage.axes, write.buffer.at(*position(axes)))


def _by_stride(axes: tuple[Axis, ...], load: Load) -> tuple[Axis, ...]:
    """The axes, with those that move the load sorted among themselves, the longest stride first."""
    moving = [axis for axis in axes if axis.name in names(load)]
    ordered = iter(sorted(moving, key=lambda axis: -abs(nominal(stride(load, axis)))))
    return tuple(next(ordered) if axis in moving else axis for axis in axes)


def _channels_last(name: str, data: Load, weights: Value) -> tuple[Stage, Load] | None:
    """A channels-last copy of the data and the load from it, if a window needs one."""
    shape, shared = shape_of(data.buffer), names(weights)
    slides = any(index.names & shared and index.names - shared for index in data.index)
    channels = [at for at, index in enumerate(data.index) if index.names and index.names <= shared]
    order = sorted(range(len(shape)), key=channels.__contains__)
    long = [at for at in order if shape[at] != 1]
    if (
        not slides
        or long == sorted(long)
        or all(nominal(shape[at]) < _MIN_CHANNELS for at in channels)
    ):
        return None
    axes = dense_axes(shape)
    source = data.buffer.at(*position(axes))
    copy = Stage.of(name, tuple(axes[at] for at in order), source)
    return renamed(copy), copy.buffer.at(*(data.index[at] for at in order))
