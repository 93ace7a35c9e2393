"""Explicit GEMM: copy out what each output's window sees, so that the rest is a plain matmul.

The rows of a block may then span the lines and images of a small map, at any stride or dilation.
The forms differ in the order of the copy, which decides how long its runs in memory are.
"""

from collections.abc import Iterator
from dataclasses import replace

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.sizes import size_of
from nltsp.ir.values.nodes import Load, Value, uncast
from nltsp.ir.values.queries import loads, names
from nltsp.ir.values.rewriting import replace_loads
from nltsp.schedule.patterns import data_and_weights, long_axes, only_in, own_padding, stride

# A copy engine moves whole units of this, and is at its best with runs of `_LONG_BYTES`.
UNIT_BYTES, _LONG_BYTES = 32, 1024


def unfoldings(algorithm: Algorithm) -> Iterator[Algorithm]:
    """The explicit GEMMs for a product that reads through a window, the plainest first."""
    for stage in algorithm.stages:
        if stage.guards or not (operands := data_and_weights(stage, algorithm.constant_buffers)):
            continue
        data, weights = uncast(operands[0]), operands[1]
        is_reused = only_in(weights, data, long_axes(stage.axes))
        if isinstance(data, Load) and is_reused and slides(stage, data):
            yield from _Product(algorithm, stage, data, weights).forms()
            return


def slides(stage: Stage, data: Load) -> bool:
    """Whether the data is read through a window, or with gaps."""
    used = {axis.name for axis in long_axes(stage.axes + stage.reduce)}
    return data.address.is_affine and any(
        len(index.names & used) > 1 or any(weight > 1 for _, weight in index.part(used).terms)
        for index in data.index
    )


class _Product:
    """A sum of products that reads its data through a window, and the ways to unfold it."""

    def __init__(self, algorithm: Algorithm, stage: Stage, data: Load, weight: Value) -> None:
        self._algorithm, self._stage, self._data, self._weight = algorithm, stage, data, weight
        self._spatial = tuple(axis for axis in stage.axes if axis.name in names(data))
        self._is_planar = not data.index[-1].names.isdisjoint(axis.name for axis in self._spatial)
        last = frozenset() if self._is_planar else data.index[-1].names
        self._reduce = tuple(
            sorted(stage.reduce, key=lambda a: (a.name in last, -stride(loads(weight)[0], a)))
        )
        self._name = f"{stage.name}_windows"

    def forms(self) -> Iterator[Algorithm]:
        data, spatial, reduce = self._data, self._spatial, self._reduce
        if self._is_planar:
            # The copy keeps the data's own innermost axis innermost.
            column = only_in(self._weight, data, self._stage.axes)[-1]
            outer = self._stage.axes[: self._stage.axes.index(column)]
            before = [axis for axis in spatial if axis in outer]
            yield self._in_order("unfolded", *before, *reduce, *spatial[len(before) :])
            if column == long_axes(self._stage.axes)[-1]:
                yield from self._transposed()
            return
        yield self._in_order("unfolded", *spatial, *reduce)
        channels = [axis for axis in reduce if axis.name in data.index[-1].names]
        taps = [axis for axis in reduce if axis not in channels]
        pixel_bytes = int(data.buffer.shape[-1]) * data.dtype.item_bytes
        if pixel_bytes % UNIT_BYTES:
            yield from self._transposed()
        elif long_axes(taps) and pixel_bytes < _LONG_BYTES:
            yield self._in_order("planes", *taps, *spatial, *channels)

    def _in_order(self, name: str, *order: Axis) -> Algorithm:
        copy = Stage.of(self._name, order, self._padded(self._data))
        value = replace_loads(self._stage.value, self._data.buffer.name, lambda _: copy.write)
        return self._with(name, replace(self._stage, value=value, reduce=self._reduce), copy)

    def _transposed(self) -> Iterator[Algorithm]:
        """Unfold an image on its side, because pixels of a few channels are too short to copy.

        Only the taps down its columns are unfolded. A window is then adjacent rows of the copy,
        each as long as the output is high, and the weights are put in the same order.
        """
        data, weight = self._data, uncast(self._weight)
        pairs = [
            (at, axis, tap)
            for at, index in enumerate(data.index)
            for axis in long_axes(self._spatial)
            for tap in self._reduce
            if index.names == {axis.name, tap.name}
        ]
        if len(pairs) < 2 or not isinstance(weight, Load):
            return
        down, height, tap = pairs[-2]
        kept = [at for at in range(len(data.index)) if at != down]
        # The copy has the tap and the height as axes too, under their own names.
        taken = {tap.name, height.name}
        stem = next(s for s in "ijk" if taken.isdisjoint(f"{s}{at}" for at in kept))
        whole = {at: Axis(f"{stem}{at}", size_of(data.buffer.shape[at])) for at in kept}
        source = (whole[at].var if at in whole else index for at, index in enumerate(data.index))
        order = (*whole.values(), tap, height)
        copy = Stage.of(self._name, order, self._padded(data.buffer.at(*source)))
        reduce = (*(axis for axis in self._reduce if axis != tap), tap)
        columns = tuple(axis for axis in self._stage.axes if axis.name in names(weight))
        weights = Stage.of(f"{self._stage.name}_weights", (*reduce, *columns), weight)
        window = copy.buffer.at(*(data.index[at] for at in kept), tap.var, height.var)
        value = replace_loads(self._stage.value, data.buffer.name, lambda _: window)
        value = replace_loads(value, weight.buffer.name, lambda _: weights.write)
        product = replace(self._stage, value=value, reduce=reduce)
        yield self._with("transposed", product, copy, weights)

    @property
    def _padding(self) -> Stage | None:
        padding = own_padding(self._algorithm, self._stage, self._data)
        return padding if padding and padding.buffer not in self._algorithm.outputs else None

    def _padded(self, load: Load) -> Value:
        return self._padding.inlined_into(load) if self._padding else load

    def _with(self, name: str, product: Stage, *copies: Stage) -> Algorithm:
        others = tuple(stage for stage in self._algorithm.stages if stage != self._padding)
        kept = self._algorithm.kept | {copy.name for copy in copies}
        algorithm = replace(self._algorithm, stages=others, kept=kept)
        return algorithm.replacing(self._stage, *copies, product, name=name)
