"""Convolutions in one, two and three dimensions, dense, grouped and depthwise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Array, Tensor
from tuner.workloads.in_torch import InTorch
from tuner.workloads.operators.epilogue import OPTIONS, Epilogue, times
from tuner.workloads.operators.window import (
    FILTER_KEYS,
    LAYOUT,
    ImageLayout,
    ImageWindow,
    T,
    padded,
)
from tuner.workloads.reference import problem
from tuner.workloads.workload import Definition, Operator


@dataclass(frozen=True)
class Convolution:
    """A convolution's window, groups, layout and epilogue, with its two references."""

    window: ImageWindow
    groups: int
    layout: ImageLayout
    after: Epilogue

    @staticmethod
    def of(keys: Mapping[str, Any], after: Epilogue) -> "Convolution":
        window = ImageWindow(*(keys[key] for key in ("k", "stride", "pad", "dilation")))
        return Convolution(window, keys["groups"], ImageLayout(keys["layout"] == "nchw"), after)

    def taps_first(self, w: Array) -> Array:
        return np.moveaxis(w, (0, 1), (-1, -2)) if self.layout.channels_first else w

    def weight(self, taps: Sequence[T], depth: T, *column: T) -> tuple[T, ...]:
        return (*column, depth, *taps) if self.layout.channels_first else (*taps, depth, *column)

    def rows(self, inputs: Sequence[Array], rows: Array) -> Array:
        """The reference result at the chosen pixels, summed tap by tap."""
        x, w = self.layout.channels_last(inputs[0]), self.taps_first(inputs[1])
        result = np.zeros((len(rows), self.groups, w.shape[-1] // self.groups))
        for tap, at, seen in self.window.gather(x, rows):
            weights = w[tap].astype(np.float64).reshape(-1, *result.shape[1:])
            grouped = seen.reshape(len(at), self.groups, -1)
            if len(weights) == 1:
                result[at] += grouped * weights[0]
            else:
                result[at] += (grouped.swapaxes(0, 1) @ weights.swapaxes(0, 1)).swapaxes(0, 1)
        return result.reshape(len(rows), -1)

    def in_torch(self, dimensions: int) -> InTorch:
        window, after = self.window, self.after
        sizes = f"{window.stride}, {window.pad}, {window.dilation}, {self.groups}"
        call = f"torch.conv{dimensions}d(x, w, {'bias' if after.bias else None}, {sizes})"
        weights = "w.movedim(-1, 0).contiguous().movedim(-1, 1)"
        return self.layout.in_torch(("x", "w", *after.arguments), after.in_torch(call), weights)


def convolution(*, n: int, ci: int, co: int, dtype: DType, **keys: Any) -> Definition:
    after = Epilogue.of(keys["bias"], keys["act"], dtype)
    conv, sizes = Convolution.of(keys, after), {key: keys[key] for key in "dhw" if key in keys}
    window, groups, order = conv.window, conv.groups, conv.layout
    for key, channels in (("ci", ci), ("co", co)):
        if channels % groups:
            raise InputError(
                f"groups={groups} does not divide {key}={channels}. "
                "Choose a number of groups that divides both ci and co."
            )
    # With the groups as an axis of their own, no index needs a division.
    batch, group, column, depth = axes(n=n, g=groups, co=co // groups, ci=ci // groups)
    pixel = window.output_axes(sizes)
    taps, at = window.slide(pixel)
    image, square = list(sizes.values()), [window.k] * len(sizes)
    x = Buffer.of("x", dtype, *order.image(n, image, groups, depth.extent))
    w = Buffer.of("w", dtype, *conv.weight(square, depth.extent, groups, column.extent))
    margins = dict.fromkeys(sizes, (window.pad, window.pad))
    source, stages = padded(x, order.image("n", list(sizes), "g", "ci"), margins)
    product = times(
        source.at(*order.image(batch.var, at, group.var, depth.var)),
        w.at(*conv.weight([tap.var for tap in taps], depth.var, group.var, column.var)),
    )
    spatial = order.image(batch, pixel, group, column)
    total = Stage.of(after.name("conv", "y"), spatial, product, (*taps, depth))
    biases, last = after.stages(total.buffer, "y", [axis.name for axis in spatial], ["g", "co"])
    stages += (total, *last)
    constants = frozenset(buffer.name for buffer in (w, *biases))
    algorithm = Algorithm("direct", (x, w, *biases), (stages[-1].buffer,), stages, constants)

    inputs = (
        Tensor("x", dtype, order.image(n, image, ci)),
        Tensor("w", dtype, conv.weight(square, depth.extent, co)),
        *after.inputs(co),
    )
    output = Tensor("y", after.dtype, order.image(n, [axis.extent for axis in pixel], co))
    flops, rows = 2 * output.size * prod(square) * depth.extent, partial(after.rows, conv.rows)
    return (
        algorithm,
        problem(inputs, output, flops, rows, order.channel_axis),
        conv.in_torch(len(sizes)),
    )


def _depthwise(c: int, **keys: Any) -> Definition:
    return convolution(ci=c, co=c, groups=c, **keys)


def _operator(
    name: str, arguments: str, define: Callable[..., Definition], **sizes: int
) -> Operator:
    window = {"k": 3, "stride": 1, "pad": None, "dilation": 1}
    keys = sizes | window | ({"groups": 1} if "ci" in sizes else {})
    options = OPTIONS | LAYOUT
    return Operator(
        name, keys, define, arguments, options, lambda s: {"pad": s["k"] // 2}, FILTER_KEYS
    )


OPERATORS = (
    _operator("conv1d", "x [n,w,ci], w [k,ci/groups,co]", convolution, n=1, w=1024, ci=64, co=64),
    _operator(
        "conv2d", "x [n,h,w,ci], w [k,k,ci/groups,co]", convolution, n=1, h=56, w=56, ci=64, co=64
    ),
    _operator(
        "conv3d",
        "x [n,d,h,w,ci], w [k,k,k,ci/groups,co]",
        convolution,
        n=1,
        d=8,
        h=28,
        w=28,
        ci=32,
        co=32,
    ),
    _operator("depthwise_conv2d", "x [n,h,w,c], w [k,k,1,c]", _depthwise, n=1, h=56, w=56, c=144),
)
