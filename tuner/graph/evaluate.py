"""Compute stages in numpy, as they are written.

It folds constants, and is the reference for a network's layers and for fused training kernels.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nltsp.ir.algorithm import Algorithm, Axis, Reducer, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Factor, Index, Number
from nltsp.ir.operators import COMBINERS, OPERATIONS
from nltsp.ir.values.nodes import (
    Apply,
    Const,
    Gather,
    IndexValue,
    Load,
    Scatter,
    Select,
    Several,
    Value,
    apart,
    together,
    uncast,
)
from nltsp.ir.values.queries import fold, names
from nltsp.runtime.arrays import Array
from nltsp.schedule.patterns import factors
from tuner.algorithms.narrow.blocks import weights_in_blocks
from tuner.graph.demand import needed_for
from tuner.graph.views import shape_of

# Arithmetic is fastest on arrays that stay in the caches, and BLAS on large ones.
_CHUNK_ELEMENTS, _PRODUCT_CHUNK_ELEMENTS = 1 << 18, 1 << 23

# The runs to compute along some of a stage's axes.
Runs = Mapping[str, Sequence[range]]
_ALL: Runs = {}


def evaluate(stage: Stage, arrays: Mapping[str, Array], wide: bool = False) -> Array:
    """The first of the stage's `results`, which is usually its only one."""
    return results(stage, arrays, wide)[stage.name]


def results(stage: Stage, arrays: Mapping[str, Array], wide: bool = False) -> dict[str, Array]:
    """What a dense stage writes, by name. The arrays are dense too.

    With `wide`, every float is a float64.
    """
    return _results(stage, arrays, DType.FLOAT64 if wide else None)


def run_algorithm(algorithm: Algorithm, arrays: Mapping[str, Array]) -> None:
    """Fill in the outputs, and make any updates. `arrays` has the outputs and inputs, all dense.

    Floats of half precision are computed as float32, and their arrays may be of either type.
    An output's address must be affine. It may share an input's memory.
    """
    known, outputs = dict(arrays), [arrays[buffer.name] for buffer in algorithm.outputs]
    for name in (buffer.name for buffer in algorithm.inputs):
        if any(np.may_share_memory(known[name], output) for output in outputs):
            known[name] = known[name].copy()
    for stage in algorithm.stages:
        if algorithm.is_update(stage):
            for name, whole in _updated(stage, known, DType.FLOAT32).items():
                arrays[name][...] = known[name] = whole
        elif algorithm.is_output(stage):
            grid = _Grid(_ranges(stage.axes), known, None)
            _fill([*map(grid.view, stage.writes)], stage, known, DType.FLOAT32)
        else:
            known |= _results(stage, known, DType.FLOAT32)


def _results(
    stage: Stage, arrays: Mapping[str, Array], least: DType | None, runs: Runs = _ALL
) -> dict[str, Array]:
    shape = [axis.extent for axis in stage.axes]
    found = {w.buffer.name: np.zeros(shape, _dtype(w.dtype, least)) for w in stage.writes}
    _fill([*found.values()], stage, arrays, least, runs)
    return found


def _fill(
    written: list[Array],
    stage: Stage,
    arrays: Mapping[str, Array],
    least: DType | None,
    runs: Runs = _ALL,
) -> None:
    """Compute the stage into arrays that have its axes. No float is narrower than `least`."""
    with np.errstate(all="ignore"):
        parts_of_it = (dict(zip(runs, each, strict=True)) for each in product(*runs.values()))
        for chunk in (each for part in parts_of_it for each in _chunks(stage, part)):
            place = tuple(slice(chunk[a.name].start, chunk[a.name].stop) for a in stage.axes)
            parts = _Grid(chunk, arrays, least).reduced(stage)
            for whole, part in zip(written, parts, strict=True):
                whole[place] = part


def computed(
    algorithm: Algorithm, inputs: Sequence[Array], wide: bool = False, rows: Array | None = None
) -> dict[str, Array]:
    """Every buffer after all the stages, by name. An input that is updated is copied first.

    With some `rows` of the output, what those do not depend on may be left zero.
    """
    needed = {} if rows is None else needed_for(algorithm, rows)
    least = DType.FLOAT64 if wide else None
    arrays = {b.name: array for b, array in zip(algorithm.inputs, inputs, strict=True)}
    for stage in algorithm.stages:
        if algorithm.is_update(stage):
            arrays |= _updated(stage, arrays, least)
        else:
            arrays |= _results(stage, arrays, least, needed.get(stage.name, _ALL))
    return arrays


def _updated(stage: Stage, arrays: Mapping[str, Array], least: DType | None) -> dict[str, Array]:
    """The buffers that the stage writes, with its results at their places."""

    def at_each_point(value: Value) -> Array:
        return _results(Stage.of("each", stage.axes, value), arrays, least)["each"]

    kept, moved = np.ones([axis.extent for axis in stage.axes], bool), np.zeros((), np.int64)
    for guard in stage.guards:
        if guard.names.isdisjoint(axis.name for axis in stage.reduce):
            kept &= at_each_point(IndexValue(guard, DType.INT64)) >= 0
    if isinstance(scatter := stage.value, Scatter):
        count = int(stage.buffer.shape[scatter.dimension])
        rows = _from_the_start(at_each_point(scatter.row), count)
        kept &= (rows >= 0) & (rows < count)
        moved = rows * int(stage.buffer.step(scatter.dimension))
        stage = replace(stage, value=scatter.value)
    found = _results(stage, arrays, least)
    for write in stage.writes:
        name, dtype = write.buffer.name, _dtype(write.dtype, least)
        whole = np.array(arrays.get(name, np.zeros(shape_of(write.buffer))), dtype, order="C")
        places = at_each_point(IndexValue(write.address, DType.INT64)) + moved
        whole.put(places[kept], found[name][kept])
        found[name] = whole
    return found


def _from_the_start(rows: Array, count: int) -> Array:
    rows = rows.astype(np.int64)
    return np.where(rows < 0, rows + count, rows)


def _chunks(stage: Stage, part: Mapping[str, range]) -> Iterator[dict[str, range]]:
    """The ranges of all axes in a part of the stage, cut so that no array is very large."""
    ranges = {**_ranges(stage.axes + stage.reduce), **part}
    operands = _multiplied(stage)
    largest = max(map(names, operands or [stage.value]), key=lambda used: _points(used, ranges))
    along = [axis for axis in stage.axes if axis.name in largest]
    if operands:
        along.sort(key=lambda axis: -len(ranges[axis.name]))
    most = _PRODUCT_CHUNK_ELEMENTS if operands else _CHUNK_ELEMENTS
    cuts, points = dict[str, list[range]](), _points(largest, ranges)
    for axis in along:
        if points > most:
            whole = ranges[axis.name]
            step = max(most * len(whole) // points, 1)
            cuts[axis.name] = [whole[at : at + step] for at in range(0, len(whole), step)]
            points = points // len(whole) * step
    return (ranges | dict(zip(cuts, each, strict=True)) for each in product(*cuts.values()))


def _multiplied(stage: Stage) -> tuple[Value, ...]:
    """The two operands from which `einsum` can compute the stage, or () if it cannot."""
    covers = names(stage.value) >= {axis.name for axis in stage.reduce}
    is_product = factors(stage) or weights_in_blocks(stage)
    return stage.value.operands if is_product and covers and not stage.guards else ()


def _ranges(axes: Sequence[Axis]) -> dict[str, range]:
    return {axis.name: range(axis.extent) for axis in axes}


def _points(used: frozenset[str], ranges: Mapping[str, range]) -> int:
    return prod(len(ranges[name]) for name in used)


def _dtype(dtype: DType, least: DType | None) -> np.dtype[np.generic]:
    return (least if least and dtype.is_float and dtype.bits < least.bits else dtype).numpy


class _Grid:
    """Evaluates expressions at all points of some ranges of axes, by numpy's broadcasting.

    Every array here has a dimension for each axis, of extent 1 if it does not vary along that axis.
    """

    def __init__(
        self, ranges: Mapping[str, range], arrays: Mapping[str, Array], least: DType | None
    ) -> None:
        self._ranges, self._arrays, self._least = ranges, arrays, least
        self._shape = tuple(map(len, ranges.values()))
        self._at: dict[Factor, Number] = dict(zip(ranges, np.ix_(*ranges.values()), strict=True))

    def reduced(self, stage: Stage) -> list[Array]:
        every, kept = range(len(self._shape)), len(stage.axes)
        if operands := _multiplied(stage):
            arrays = [self.values(operand)[0] for operand in operands]
            labels = [[at for at in every if array.shape[at] != 1] for array in arrays]
            left = [at for at in range(kept) if at in labels[0] + labels[1]]
            (a, b), (i, j) = map(np.squeeze, arrays), labels
            if a.dtype.kind == "i" and all(uncast(x).dtype.is_byte for x in operands):
                # numpy multiplies only floats fast, and float64 holds any such sum.
                wide = np.einsum(a.astype(float), i, b.astype(float), j, left, optimize=True)
                total = wide.astype(np.int64).astype(a.dtype)
            else:
                total = np.einsum(a, i, b, j, left, optimize=True)
            return [np.reshape(total, [self._shape[at] if at in left else 1 for at in range(kept)])]
        value = stage.value
        if stage.guards and stage.reduce:
            pairs = zip(apart(value), stage.reducer.start, strict=True)
            value = together([Select(stage.guards, *pair) for pair in pairs])
        points = [np.broadcast_to(each, self._shape) for each in self.values(value)]
        if isinstance(stage.combine, Reducer):
            return self._merged(stage.combine, [x.reshape(*x.shape[:kept], -1) for x in points])
        combine, over = COMBINERS[stage.combine].numpy, tuple(every[kept:])
        return [np.asarray(combine.reduce(each, over)) for each in points] if over else points

    def _merged(self, reducer: Reducer, states: list[Array]) -> list[Array]:
        """Merge the states along their last dimension in pairs, until one is left."""

        def applied(formula: Value, *given: Array) -> list[Array]:
            known = dict[Value, Array](zip(reducer.old + reducer.new, given, strict=False))
            found = _Grid({}, {}, self._least).values(formula, known)
            return [np.broadcast_to(each, given[0].shape) for each in found]

        while half := states[0].shape[-1] // 2:
            old, new, odd = zip(*(np.split(x, [half, 2 * half], -1) for x in states), strict=True)
            merged = applied(reducer.step, *old, *new)
            states = [np.concatenate(pair, -1) for pair in zip(merged, odd, strict=True)]
        return [each[..., 0] for each in applied(reducer.result, *states)]

    def values(self, value: Value, known: Mapping[Value, Array] | None = None) -> list[Array]:
        """An array for each of the values that are `together`."""

        def compute(node: Value, operands: list[list[Array]]) -> list[Array]:
            arrays = [array for (array,) in operands]
            if isinstance(node, Several):
                return arrays
            return [known[node] if known and node in known else self._node(node, arrays)]

        return fold(value, compute)

    def _node(self, value: Value, operands: list[Array]) -> Array:
        match value:
            case Const():
                found = np.asarray(value.number).astype(value.dtype.numpy)
            case Load():
                found = self._load(value)
            case IndexValue():
                found = self._index(value.index)
            case Select():
                found, otherwise = operands
                for guard in value.guards:
                    found = np.where(self._index(guard) >= 0, found, otherwise)
            case Apply():
                found = OPERATIONS[value.op].numpy(*operands)
            case Gather():
                found = self._gather(value, operands[0])
        typed = np.asarray(found).astype(_dtype(value.dtype, self._least), copy=False)
        return typed.reshape(typed.shape or [1] * len(self._shape))

    def _index(self, index: Index) -> Array:
        return np.asarray(index.evaluate(self._at))

    def _gather(self, gather: Gather, rows: Array) -> Array:
        count = int((table := gather.place.buffer).shape[gather.dimension])
        rows = _from_the_start(rows, count).clip(0, count - 1)
        address = self._index(gather.place.address) + rows * int(table.step(gather.dimension))
        return np.asarray(self._arrays[table.name].take(address, mode="clip"))

    def _load(self, load: Load) -> Array:
        if (view := self._strided(load)) is not None:
            return view
        # An address outside the array is under a guard, so clipping it changes no result.
        flat = self._arrays[load.buffer.name].reshape(-1)
        flat = flat if flat.size else np.zeros(1, flat.dtype)
        return np.asarray(flat.take(self._index(load.address), mode="clip"))

    def view(self, write: Load) -> Array:
        """The elements that a stage writes, in their own memory."""
        view = self._strided(write)
        assert view is not None, f"{write.buffer.name} is not written by strides, or is too short"
        return view

    def _strided(self, load: Load) -> Array | None:
        """A view of the elements, if their address is affine and stays in the array."""
        flat, address = self._arrays[load.buffer.name].reshape(-1), load.address
        if not address.is_affine:
            return None
        steps = [address.step(n) for n in self._ranges]
        start = int(address.substitute({n: each.start for n, each in self._ranges.items()}))
        spans = [step * (size - 1) for step, size in zip(steps, self._shape, strict=True)]
        low, high = (start + sum(end(span, 0) for span in spans) for end in (min, max))
        if low < 0 or high >= flat.size:
            return None
        shape = [size if step else 1 for step, size in zip(steps, self._shape, strict=True)]
        return as_strided(flat[start:], shape, [step * flat.itemsize for step in steps])
