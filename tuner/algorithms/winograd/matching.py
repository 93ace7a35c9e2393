"""Find the convolutions that Winograd's algorithm applies to, and the tiles that suit them."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Load, Value, uncast
from nltsp.ir.values.queries import names
from nltsp.schedule.patterns import data_and_weights, only_in, own_padding
from tuner.algorithms.winograd.toom_cook import MAX_PRODUCTS, Matrices, transforms

# The algorithm's name for each size of tile.
NAMES = {m: f"winograd{m}" for m in (2, 4, 6)}
# With fewer channels than this, the transforms cost more than the products save.
_MIN_CHANNELS = 8
FLOATS = (DType.FLOAT32, DType.FLOAT64)


class Sliding(NamedTuple):
    """A square window of `taps` along each side, which moves by `stride`."""

    taps: int
    stride: int

    @property
    def phases(self) -> int:
        """How many phases along each side are taken as further channels.

        A wide window is padded to whole strides for that. A narrow one would lose its gain by the
        padding, and so each of its phases has products of its own.
        """
        return self.stride if self.taps > 3 else 1

    @property
    def taps_of_a_phase(self) -> int:
        return -(-self.taps // self.stride)

    @property
    def tiles(self) -> list[int]:
        """The sizes of tile that are accurate enough, and have fewer products than the window."""
        accurate = [m for m in NAMES if 1 < self.taps_of_a_phase <= MAX_PRODUCTS + 1 - m]
        return [m for m in accurate if len(self.matrices(m)[0]) * self.phases < m * self.taps]

    def matrices(self, m: int) -> Matrices:
        return transforms(m, -(-self.taps // self.phases), self.stride // self.phases)


@dataclass(frozen=True)
class Match:
    """The parts of a convolution that Winograd applies to.

    `slides` pairs each of the two output axes with the filter's axis that slides along it.
    """

    data: Value
    weight: Value
    slides: list[tuple[Axis, Axis]]
    window: Sliding
    padding: Stage | None


def match(algorithm: Algorithm, stage: Stage) -> Match | None:
    operands = data_and_weights(stage, algorithm.constants)
    if not operands:
        return None
    data, weight = operands
    if not isinstance(load := uncast(data), Load):
        return None
    windows = {
        (axis, tap): window
        for axis in only_in(data, weight, stage.axes)
        for tap in stage.reduce
        if (window := _sliding(load, axis, tap))
    }
    if len(windows) != 2 or len({*windows.values()}) != 1:
        return None
    slides, (window,) = [*windows], {*windows.values()}
    channels = prod(axis.extent for axis in stage.reduce) // window.taps**2 * window.phases**2
    columns = prod(axis.extent for axis in only_in(weight, data, stage.axes))
    if min(channels, columns) < _MIN_CHANNELS:
        return None
    if producer := own_padding(algorithm, stage, load):
        padding = None if producer.buffer in algorithm.outputs else producer
        return Match(producer.inlined_into(data), weight, slides, window, padding)
    return Match(data, weight, slides, window, None)


def _sliding(data: Load, axis: Axis, tap: Axis) -> Sliding | None:
    """How the tap slides over the data along the axis, if it does so and any tile would gain."""
    indices = [index for index in data.index if index.names & {axis.name, tap.name}]
    if len(indices) != 1 or not indices[0].is_affine or varies(tap.extent):
        return None
    # Along the rows of an image that is read from tokens, the stride has the image's width in it.
    if indices[0].part({axis.name}).names - {axis.name}:
        return None
    window = Sliding(tap.extent, indices[0].step(axis.name))
    is_plain = window.stride > 0 and indices[0] == axis.var * window.stride + tap.var
    return window if is_plain and window.tiles else None


def filters(direct: Algorithm) -> tuple[Stage, int, Sliding] | None:
    """A stage that gives the weights, the number of input channels and the window, if it applies.

    The stage's axes are the window's, then the input channels', and then the output channels'.
    """
    for stage in direct.stages:
        if stage.value.dtype in FLOATS and (found := match(direct, stage)):
            taps = [tap for _, tap in found.slides]
            depth = [axis for axis in stage.reduce if axis not in taps]
            outs = [axis for axis in stage.axes if axis.name in names(found.weight)]
            table = Stage.of("filters", (*taps, *depth, *outs), found.weight)
            return table, prod(axis.extent for axis in depth), found.window
    return None
