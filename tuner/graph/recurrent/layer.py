"""A recurrent layer as a graph's nodes."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.lookups import called
from tuner.graph.ops.products import matmul
from tuner.graph.ops.shapes import concat, pad, reshape, stepped, unsqueeze
from tuner.graph.ops.term import Term, constant, full
from tuner.graph.recurrent.cells import Cell, Recurrence

# A register tile has about 64 sums of one row, or 16 of each of six rows. So it fits AVX2.
_SUMS_ALONE, _MOST_ALONE = 64, 2
_LANES, _MOST_ROWS = 16, 6


class RecurrentWeights(NamedTuple):
    """The matrices on the input and on the state, and their biases.

    Each has the directions first, and then the units of one gate after another.
    """

    inward: Array
    around: Array
    inward_bias: Array
    around_bias: Array


def recurrent(
    cell: Cell,
    x: Term,
    weights: RecurrentWeights,
    starts: Sequence[Term | None],
    backward: tuple[bool, ...],
) -> list[Term]:
    """The result of each step, and then each last state, for an `x` of steps × batch × features.

    A state is directions × batch × units, and starts at zero unless it is among the `starts`.
    """
    builder, (steps, batch, _), hidden = x.builder, x.shape, weights.around.shape[-1]
    if not x.size or x.dtype != DType.FLOAT32:
        raise UnsupportedError("it is a recurrent layer with no input, or one not of float32")
    builder.require(steps - 1)
    if (largest := builder.ranges.largest(batch)) <= _MOST_ALONE:
        rows, lanes = 1, 1 << (_SUMS_ALONE // cell.gates).bit_length() - 1
    else:
        rows, lanes = ceil(largest / ceil(largest / _MOST_ROWS)), _LANES
    layer = Recurrence(cell, steps, batch, hidden, backward, rows, lanes)
    inward, around, inward_bias, around_bias = (_in_blocks(layer, each) for each in weights)
    columns = np.moveaxis(inward, -1, 0).reshape(inward.shape[-1], -1)
    shares = matmul(x, constant(builder, columns)) + constant(builder, inward_bias.reshape(-1))
    shape, spare = (len(backward), batch, hidden), layer.blocks * lanes - hidden
    states = [full(builder, shape, 0, x.dtype) if s is None else s.broadcast(shape) for s in starts]
    start = pad(concat([unsqueeze(each, [0]) for each in states], 0), [(0, 0)] * 3 + [(0, spare)])
    from tuner.graph.recurrent.steps import stepping  # It loads TVM, which takes seconds.

    own = (constant(builder, each) for each in (around.swapaxes(-1, -2), around_bias))
    whole = (cell.states, steps + 2, *shape[:2], hidden + spare)
    y = stepped(called(stepping(layer), whole, shares, *own, start), 4, 0, 1, hidden)

    def last(state: Term) -> Term:
        ends = (stepped(state, 1, 1 if is_back else steps, 1, 1) for is_back in backward)
        return reshape(concat([stepped(end, 2, d, 1, 1) for d, end in enumerate(ends)], 2), shape)

    each = [stepped(y, 0, at, 1, 1) for at in range(cell.states)]
    return [reshape(stepped(each[0], 1, 1, 1, steps), (steps, *shape)), *map(last, each)]


def _in_blocks(layer: Recurrence, array: Array) -> Array:
    """The array as directions × blocks × gates × lanes × any further axis, padded with zeros."""
    directions, gates, rest = len(layer.backward), layer.cell.gates, array.shape[2:]
    units = np.zeros((directions, gates, layer.blocks * layer.lanes, *rest), np.float32)
    units[:, :, : layer.hidden] = array.reshape(directions, gates, layer.hidden, *rest)
    return units.reshape(directions, gates, layer.blocks, layer.lanes, *rest).swapaxes(1, 2)
