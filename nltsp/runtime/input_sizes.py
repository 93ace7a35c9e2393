"""Put a call's inputs in order, and read its sizes off them, or say why they do not fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from nltsp.errors import InputError, unknown
from nltsp.ir.index import Index
from nltsp.ir.sizes import (
    Point,
    as_given,
    dimension,
    dimensions_of,
    evaluator,
    point_text,
    value_at,
    varies,
)
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.ranges import Ranges, Requirement

Shape = tuple[int, ...]


class InputSizes:
    """Finds the dimensions' sizes. Each is an extent of an input, perhaps scaled and shifted."""

    def __init__(self, inputs: Sequence[Tensor], ranges: Ranges) -> None:
        self._inputs, self._ranges = inputs, ranges
        self._sources = [source_of(name, inputs) for name in ranges.names]
        # A decoder has many inputs of one shape.
        shapes = [*dict.fromkeys(tensor.shape for tensor in inputs)]
        self._kinds = [shapes.index(tensor.shape) for tensor in inputs]
        self._spans = [*starmap(slice, pairwise(accumulate(map(len, shapes), initial=0)))]
        self._ranks = [len(tensor.shape) for tensor in inputs]
        extents = [extent for shape in shapes for extent in shape]
        margins = [requirement.margin for requirement in ranges.requirements]
        self._extents, self._margins = (evaluator(x, ranges.names) for x in (extents, margins))

    def of(self, shapes: Sequence[Shape]) -> tuple[int, ...]:
        """The size of each dimension, in the order of the ranges."""
        if [*map(len, shapes)] != self._ranks:
            pairs = zip(self._inputs, shapes, strict=True)
            raise _misfit(*next(pair for pair in pairs if len(pair[0].shape) != len(pair[1])))
        sizes = [(shapes[at][axis] - shift) // scale for at, axis, scale, shift in self._sources]
        if min(sizes) < 1:
            at, _, _, _ = self._sources[sizes.index(min(sizes))]
            name, _ = self._ranges.each[sizes.index(min(sizes))].given
            raise InputError(
                f"{self._inputs[at].name} has the shape {tuple(shapes[at])}, which makes {name} "
                "less than 1. Leave out the call, or tune a network for a range that starts at 0."
            )
        right = [*map(self._extents(*sizes).__getitem__, self._spans)]
        if [*map(right.__getitem__, self._kinds)] != [*map(tuple, shapes)]:
            raise self._disagreement(shapes, self.point(sizes))
        with suppress(ZeroDivisionError):  # A margin may divide by what an earlier one rules out.
            if all(map(Requirement.holds, self._ranges.requirements, self._margins(*sizes))):
                return tuple(sizes)
        point = self.point(sizes)
        broken = next(each for each in self._ranges.requirements if not each.holds_at(point))
        given = point_text({name: point[name] for name in dimensions_of([broken.margin])})
        raise InputError(f"{given} is not possible: {broken.reason}. Give other sizes.")

    def point(self, sizes: Sequence[int]) -> Point:
        return dict(zip(self._ranges.names, sizes, strict=True))

    def _disagreement(self, shapes: Sequence[Shape], point: Point) -> InputError:
        for tensor, shape in zip(self._inputs, shapes, strict=True):
            for axis, (extent, given) in enumerate(zip(tensor.shape, shape, strict=True)):
                if value_at(extent, point) == given:
                    continue
                names = dimensions_of([extent])
                at, own, _, _ = (
                    self._sources[self._ranges.names.index(names[0])] if names else (0,) * 4
                )
                if not names or (self._inputs[at] is tensor and own == axis):
                    return _misfit(tensor, shape)
                ((name, size),) = as_given({names[0]: point[names[0]]}).items()
                return InputError(
                    f"the inputs disagree on {name}: {self._inputs[at].name} has the shape "
                    f"{tuple(shapes[at])}, which makes it {size}, but {tensor.name} has "
                    f"{tuple(shape)} for {shown(tensor.shape)}. Give them the same {name}."
                )
        raise AssertionError("the shapes agree")


def in_order(names: Sequence[str], inputs: Sequence[Any], feeds: Mapping[str, Any]) -> list[Any]:
    """A network's inputs in the order of their `names`, given by place and then by name."""
    rest = names[len(inputs) :]
    for name in feeds.keys() - rest:
        if name in names:
            raise InputError(f"the input {name!r} is given twice. Give it by place or by name.")
        if feeds.keys() >= {*rest}:
            raise InputError(
                f"the network has no input {name!r:.200}. Leave it out of the call, which "
                f"takes {', '.join(names)}."
            )
        raise unknown("input", name, names)
    if missing := [name for name in rest if name not in feeds]:
        raise InputError(f"this call lacks {', '.join(missing)}. Give every input.")
    return [*inputs, *map(feeds.__getitem__, rest)]


def example_point(tensors: Sequence[Tensor], ranges: Ranges, given: object) -> Point:
    """The sizes of the `given` examples, or else sizes in the ranges that are quick to run."""
    if ranges and isinstance(given, list | tuple) and len(given) == len(tensors):
        sizes = InputSizes(tensors, ranges)
        return sizes.point(sizes.of([*map(shape_of, given)]))
    return ranges.small_points(1)[0]


def shape_of(value: Any) -> Shape:
    try:
        return tuple(value.shape if hasattr(value, "shape") else np.shape(value))
    except ValueError:
        raise InputError("an input has rows of unequal lengths. Pad them to one length.") from None


def shown(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _misfit(tensor: Tensor, shape: Shape) -> InputError:
    return InputError(
        f"{tensor.name} has the shape {tuple(shape)}, and must have {shown(tensor.shape)}. "
        "Reshape it, or tune for what you have."
    )


def source_of(name: str, inputs: Sequence[Tensor]) -> tuple[int, int, int, int]:
    """The input and axis whose extent is `scale * dimension + shift`, and those two numbers."""
    found = []
    for at, tensor in enumerate(inputs):
        for axis, extent in enumerate(tensor.shape):
            scale, shift = Index.of(extent).divided(Index.of(dimension(name)))
            if varies(extent) and not (scale.names or shift.names) and scale.offset > 0:
                found.append((at, axis, scale.offset, shift.offset))
    if not found:
        raise ValueError(f"no input's shape gives the size of {name!r:.40}")
    return min(found, key=lambda source: source[2:] != (1, 0))
