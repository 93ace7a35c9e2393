"""What convolutions and pooling share: images in either layout, and a sliding window."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.sizes import is_sure, size_of
from nltsp.ir.values.nodes import Buffer, Const, Select
from nltsp.runtime.arrays import Array
from tuner.workloads.in_torch import InTorch
from tuner.workloads.reference import CHUNK_ELEMENTS

T = TypeVar("T")

LAYOUT = {"layout": ("nhwc", "nchw")}
# The keys that shape a window, and those that shape filters too. None of them may be a range.
WINDOW_KEYS = ("k", "stride", "pad", "dilation", "output_pad")
FILTER_KEYS = (*WINDOW_KEYS, "c", "ci", "co", "groups")


@dataclass(frozen=True)
class ImageLayout:
    """An image's layout. With channels first, the weights follow PyTorch's order too."""

    channels_first: bool

    @property
    def channel_axis(self) -> int:
        return 1 if self.channels_first else -1

    def image(self, batch: T, pixel: Sequence[T], *channel: T) -> tuple[T, ...]:
        return (batch, *channel, *pixel) if self.channels_first else (batch, *pixel, *channel)

    def channels_last(self, image: Array) -> Array:
        return np.moveaxis(image, self.channel_axis, -1)

    def in_torch(self, arguments: tuple[str, ...], call: str, weights: str = "") -> InTorch:
        """The PyTorch call, with any transposes that it needs to see the channels first.

        `weights` is the code that puts channels-last weights in PyTorch's order.
        """
        if self.channels_first:
            return InTorch(arguments, call)
        image = "x = x.movedim(-1, 1)"
        before = (image, f"w = {weights}") if weights else (image,)
        return InTorch(arguments, f"{call}.movedim(1, -1)", before)


@dataclass(frozen=True)
class ImageWindow:
    """A square window of `k` taps a side that slides over an image."""

    k: int
    stride: int
    pad: int
    dilation: int = 1

    def output_size(self, size: int) -> int:
        return (size + 2 * self.pad - self.dilation * (self.k - 1) - 1) // self.stride + 1

    def output_axes(self, sizes: Mapping[str, int]) -> tuple[Axis, ...]:
        for key, size in sizes.items():
            if is_sure(-self.output_size(size)):
                dilated = f" with dilation={self.dilation}" if self.dilation > 1 else ""
                raise InputError(
                    f"k={self.k}{dilated} does not fit in {key}={size} with pad={self.pad}, so "
                    f"there is no output. Raise {key} or pad, or make the window smaller."
                )
        return tuple(Axis(key, self.output_size(size)) for key, size in sizes.items())

    def slide(self, pixel: Sequence[Axis]) -> tuple[tuple[Axis, ...], list[Index]]:
        """The axes of the window's taps, and where in the padded image a tap falls."""
        taps = tuple(Axis(f"k{axis.name}", self.k) for axis in pixel)
        pairs = zip(pixel, taps, strict=True)
        return taps, [axis.var * self.stride + tap.var * self.dilation for axis, tap in pairs]

    def gather(self, x: Array, rows: Array) -> Iterator[tuple[tuple[int, ...], Array, Array]]:
        """Each tap, which of `rows` it sees a pixel for, and those pixels. References use this."""
        image, *pixel = np.unravel_index(rows, (len(x), *map(self.output_size, x.shape[1:-1])))
        for tap in np.ndindex(*[self.k] * len(pixel)):
            at = np.array(pixel) * self.stride + np.array(tap)[:, None] * self.dilation - self.pad
            for chosen, seen in pixels(x, image, at):
                yield tap, chosen, seen


def pixels(x: Array, image: Array, at: Array) -> Iterator[tuple[Array, Array]]:
    """Which of the coordinates `at` lie inside `x`, and the pixels there as float64, in chunks."""
    inside = np.flatnonzero(((at >= 0) & (at < np.array(x.shape[1:-1])[:, None])).all(axis=0))
    step = max(CHUNK_ELEMENTS // x.shape[-1], 1)
    for chosen in (inside[start : start + step] for start in range(0, len(inside), step)):
        yield chosen, x[(image[chosen], *at[:, chosen])].astype(np.float64)


def padded(
    x: Buffer, names: Sequence[str], margins: Mapping[str, tuple[int, int]], fill: float = 0
) -> tuple[Buffer, tuple[Stage, ...]]:
    """`x` with margins before and after some of its named dimensions, and the stage to make it."""
    if not any(map(any, margins.values())):
        return x, ()
    axes, index, guards = [], [], list[Index]()
    for name, size in zip(names, map(size_of, x.shape), strict=True):
        before, after = margins.get(name, (0, 0))
        axes.append(Axis(name, before + size + after))
        index.append(Index.of(name) - before)
        guards += [index[-1], size - 1 - index[-1]] if name in margins else []
    stage = Stage.of("pad", tuple(axes), Select(tuple(guards), x.at(*index), Const(fill, x.dtype)))
    return stage.buffer, (stage,)
