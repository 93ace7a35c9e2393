"""Make weights safe for an instruction that sums each two products of bytes in 16 bits.

Such a sum can saturate only if two neighbouring weights are large and have the same sign. Then the
first of the two rows is negated, and its inputs are inverted: `x·w = (255 - x)·(-w) + 255·w`. That
works unless the same two rows also have large weights of unlike signs. With one scale for a whole
matrix, few weights are large, and it works for most matrices.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer, Load, apply, cast, uncast
from nltsp.ir.values.queries import names
from nltsp.runtime.arrays import Array
from nltsp.schedule.intrinsics import SMALL
from nltsp.schedule.patterns import factors, is_weight, long_axes
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Graph, Node
from tuner.graph.passes.cleaning import simplified
from tuner.graph.views import position, renamed

# Inverting an input pays only if it meets this many weights, in a sum of this many terms.
_MANY = 128


def paired(graph: Graph) -> Graph:
    """The graph with such rows negated. Its layers will say which of their weights are safe."""
    if not any(array.dtype.name == "int8" for array in graph.constants.values()):
        return graph
    graph = simplified(graph)
    constants, nodes = dict(graph.constants), list[Node]()
    for node in graph.nodes:
        nodes += (isinstance(node, Stage) and [*_negated(node, constants)]) or [node]
    return replace(graph, constants=constants, finds_small=True).having(nodes)


def small_weights(stage: Stage, constants: Mapping[str, Array]) -> Iterator[str]:
    """The name of the stage's weights, if it sums products with bytes and no two can saturate."""
    if operands := _operands(stage, constants):
        weights = constants[name := operands[1].buffer.name]
        if _is_small(weights):
            yield name
        elif (rows := _rows(stage, operands[1], constants)) is not None:
            yield from [] if _saturates(rows[::2], rows[1::2]).any() else [name]


def _is_small(weights: Array) -> bool:
    """Whether they have about 7 bits, as a quantizer's `reduce_range` makes them."""
    return bool(weights.min() >= -SMALL and weights.max() <= SMALL)


def _saturates(first: Array, second: Array) -> Array:
    return np.asarray((np.abs(first + second) > 2 * SMALL).any(axis=tuple(range(1, first.ndim))))


def _operands(stage: Stage, constants: Mapping[str, Array]) -> tuple[Load, Load] | None:
    match sorted(map(uncast, factors(stage)), key=lambda each: is_weight(each, constants)):
        case Load() as x, Load() as w if w.dtype is DType.INT8 and w.buffer.name in constants:
            return None if x.buffer.name in constants else (x, w)
    return None


def _axes(stage: Stage, load: Load) -> tuple[Axis, ...]:
    return tuple(axis for axis in long_axes(stage.axes) if axis.name in names(load))


def _rows(stage: Stage, w: Load, constants: Mapping[str, Array]) -> Array | None:
    """The weights with the sum's axis first, if it is the only one and has whole pairs."""
    along = long_axes(stage.reduce)
    table = Stage.of("rows", (*along, *_axes(stage, w)), w)
    if len(along) != 1 or table.dimensions or not names(w) <= {a.name for a in table.axes}:
        return None
    return None if along[0].extent % 2 else evaluate(table, constants).astype(np.int16)


def _negated(stage: Stage, constants: dict[str, Array]) -> Iterator[Stage]:
    """The stages that give the same sums with safe weights, if there are any. It adds constants."""
    if not (operands := _operands(stage, constants)) or stage.guards or not stage.is_dense:
        return
    (x, w), name = operands, stage.name
    if x.dtype is not DType.UINT8 or stage.value.dtype is not DType.INT32:
        return
    if _is_small(constants[w.buffer.name]) or (rows := _rows(stage, w, constants)) is None:
        return
    if min(len(rows), rows[0].size) < _MANY or rows.min() == DType.INT8.least:
        return
    flips = np.zeros(len(rows), bool)
    flips[::2] = _saturates(rows[::2], rows[1::2])
    offsets = 255 * rows[flips].sum(axis=0, dtype=np.int32)
    rows[flips] *= -1
    if _saturates(rows[::2], rows[1::2]).any():
        return

    def constant(word: str, array: Array, axes: tuple[Axis, ...]) -> Load:
        constants[own := f"{name}.{word}"] = array
        return Buffer.of(own, DType(array.dtype.name), *array.shape).at(*position(axes))

    along, columns = long_axes(stage.reduce), _axes(stage, w)
    masks = constant("masks", flips * np.uint8(255), along)
    inverted = Stage.of(f"{name}.rows", (*_axes(stage, x), *along), apply("bitwisexor", x, masks))
    weights = constant("weights", rows.astype(np.int8), (*along, *columns))
    product = apply("mul", *(cast(each, DType.INT32) for each in (inverted.write, weights)))
    sums = Stage.of(f"{name}.sums", stage.axes, product, along)
    total = apply("add", sums.write, constant("offsets", offsets, columns))
    yield from map(renamed, (inverted, sums, Stage(stage.write, stage.axes, total)))
