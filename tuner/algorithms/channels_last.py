"""Slide a window over copies that have their channels last, where the arguments have them first.

Along a line of such an image, a window takes a few bytes at a time, and a stride single elements.
Whole planes are transposed far faster than those are gathered.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.sizes import nominal, size_of
from nltsp.ir.values.nodes import Buffer, Load, Value, uncast
from nltsp.ir.values.queries import loads, names
from nltsp.ir.values.rewriting import replace_loads
from nltsp.schedule.patterns import data_and_weights, long_axes, own_padding, stride
from tuner.algorithms.unfold import UNIT_BYTES, slides


def channels_last(algorithm: Algorithm) -> Algorithm | None:
    """The algorithm with channels last in its first window that slides along memory, or None."""
    for stage in algorithm.stages:
        operands = [*map(uncast, data_and_weights(stage, algorithm.constants) or [stage.value])]
        plain = [operand for operand in operands if isinstance(operand, Load)]
        if not (stage.reduce and stage.is_dense and not stage.guards and plain == operands):
            continue
        data, *weights = plain
        moving = {axis.name for axis in stage.axes}.difference(*map(names, weights))
        image = _image(data, moving)
        # In pooling, the images of a batch count as more channels.
        channels = names(plain[-1]).difference(*(index.names for index in image))
        if image and slides(stage, data) and channels & names(data):
            return _turned(algorithm, stage, plain, channels, len(image))
    return None


def _image(data: Load, moving: set[str]) -> tuple[Index, ...]:
    """The load's indices from the first that a window slides along, if only pixels follow it."""
    for at, index in enumerate(data.index):
        if index.names & moving and (len(index.names) > 1 or any(w > 1 for _, w in index.terms)):
            return data.index[at:] if all(x.names & moving for x in data.index[at:]) else ()
    return ()


def _turned(
    algorithm: Algorithm, stage: Stage, operands: list[Load], channels: frozenset[str], rank: int
) -> Algorithm | None:
    data, *weights = operands
    stages, copies, value = [*algorithm.stages], list[Stage](), stage.value
    axes, reduce = (_last(each, channels) for each in (stage.axes, stage.reduce))
    order = _dimensions(data, channels)
    pixel = [n for n, at in zip(data.buffer.shape, data.index, strict=True) if at.names & channels]
    is_short = prod(map(nominal, pixel)) * data.dtype.item_bytes < UNIT_BYTES
    # An image of a few channels is better turned on its side, which one of the unfoldings does.
    if not (weights and is_short and rank > 1):
        padding = own_padding(algorithm, stage, data)
        source = loads(padding.value)[0] if padding else data
        if padding and _is_movable(padding, algorithm, len(source.index)):
            copies.append(_copy(source.buffer, order))
            padded = _reading(padding.value, source.buffer, copies[0], order)
            last = Stage.of(padding.name, tuple(padding.axes[at] for at in order), padded)
            stages[stages.index(padding)] = last
        else:
            copies.append(last := _copy(data.buffer, order))
        value = _reading(value, data.buffer, last, order)
        for weight, column in zip(weights, long_axes(axes)[-1:], strict=False):
            if stride(weight, column) > 1:
                order = _dimensions(weight, frozenset([column.name]))
                copies.append(_copy(weight.buffer, order))
                value = _reading(value, weight.buffer, copies[-1], order)
    sums = [replace(stage, value=value, reduce=reduce)]
    if long_axes(axes) != long_axes(stage.axes):
        turned = replace(Stage.of(f"{stage.name}_last", axes, value, reduce), combine=stage.combine)
        sums = [turned, Stage(stage.write, stage.axes, turned.write)]
    elif not copies:
        return None
    at = stages.index(stage)
    stages[at : at + 1] = sums
    for copy in copies:
        stages.insert(next(at for at, each in enumerate(stages) if copy.name in each.reads), copy)
    kept = frozenset(copy.name for copy in copies)
    return replace(algorithm, name="channels_last", stages=tuple(stages), kept=kept)


def _is_movable(padding: Stage, algorithm: Algorithm, rank: int) -> bool:
    """Whether the padding can follow the copy, so that whole planes are transposed."""
    return (
        padding.is_dense and len(padding.axes) == rank and padding.buffer not in algorithm.outputs
    )


def _last(axes: tuple[Axis, ...], chosen: Container[str]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: axis.name in chosen))


def _dimensions(load: Load, last: frozenset[str]) -> list[int]:
    """The load's dimensions in order, but with those that the axes in `last` index at the end."""
    return sorted(range(len(load.index)), key=lambda at: bool(load.index[at].names & last))


def _copy(buffer: Buffer, order: Sequence[int]) -> Stage:
    whole = [Axis(f"i{at}", size_of(extent)) for at, extent in enumerate(buffer.shape)]
    element = buffer.at(*(axis.var for axis in whole))
    return Stage.of(f"{buffer.name}_last", tuple(whole[at] for at in order), element)


def _reading(value: Value, buffer: Buffer, copy: Stage, order: Sequence[int]) -> Value:
    return replace_loads(value, buffer.name, lambda x: copy.buffer.at(*(x.index[d] for d in order)))
