"""The gradients of conv2d: of its input, and of its weights. The keys are conv2d's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Axis, Stage, axes
from nltsp.ir.values.nodes import Buffer, Const, Select
from nltsp.runtime.arrays import Array, Tensor
from tuner.workloads.in_torch import InTorch
from tuner.workloads.operators.conv import Convolution, convolution
from tuner.workloads.operators.conv_transpose import Phases
from tuner.workloads.operators.epilogue import Epilogue, times
from tuner.workloads.operators.window import FILTER_KEYS, LAYOUT, padded, pixels
from tuner.workloads.reference import problem
from tuner.workloads.workload import Definition, Operator


@dataclass(frozen=True)
class _ConvGradients:
    """The references for a convolution's gradients. The tensors and `flops` are the forward's."""

    conv: Convolution
    x: Tensor
    w: Tensor
    y: Tensor
    flops: int

    def of_input(self, inputs: Sequence[Array], rows: Array) -> Array:
        """The input's gradient at the chosen pixels, from the outputs that each tap feeds."""
        conv, window = self.conv, self.conv.window
        dy, w = conv.layout.channels_last(inputs[0]), conv.taps_first(inputs[1])
        shape = np.delete(self.x.shape, conv.layout.channel_axis)
        image, *pixel = np.unravel_index(rows, tuple(shape))
        result = np.zeros((len(rows), conv.groups, w.shape[2]))
        for tap in np.ndindex(window.k, window.k):
            reach = np.array(pixel) + window.pad - np.array(tap)[:, None] * window.dilation
            at, phase = np.divmod(reach, window.stride)
            weights = w[tap].astype(np.float64).reshape(w.shape[2], conv.groups, -1)
            for chosen, seen in pixels(dy, image, np.where(phase, -1, at)):
                grouped = seen.reshape(len(chosen), conv.groups, -1).swapaxes(0, 1)
                result[chosen] += (grouped @ weights.transpose(1, 2, 0)).swapaxes(0, 1)
        return result.reshape(len(rows), -1)

    def of_weights(self, inputs: Sequence[Array], rows: Array) -> Array:
        """The chosen rows of the weights' gradient.

        A row is one tap and one input channel of each group, for all output channels.
        """
        conv, shape = self.conv, list(self.w.shape)
        x, dy = map(conv.layout.channels_last, inputs)
        del shape[0 if conv.layout.channels_first else -1]
        places = np.unravel_index(rows, shape)
        depth, *taps = places if conv.layout.channels_first else (places[2], *places[:2])
        dy = dy.reshape(-1, conv.groups, dy.shape[-1] // conv.groups)
        result = np.zeros((len(rows), *dy.shape[1:]))
        for tap, at, seen in conv.window.gather(x, np.arange(len(dy))):
            own = np.flatnonzero((taps[0] == tap[0]) & (taps[1] == tap[1]))
            grouped = seen.reshape(len(at), conv.groups, -1)[..., depth[own]].transpose(1, 2, 0)
            result[own] += (grouped @ dy[at].astype(np.float64).swapaxes(0, 1)).swapaxes(0, 1)
        return result.reshape(len(rows), -1)

    def in_torch(self, of_weights: bool) -> InTorch:
        """The PyTorch call. It takes the differentiated tensor only for its shape and layout."""
        conv, window, own = self.conv, self.conv.window, "w" if of_weights else "x"
        sizes = [[size] * 2 for size in (window.stride, window.pad, window.dilation)]
        mask = [not of_weights, of_weights, False]
        arguments = f"dy, x, w, None, {str(sizes)[1:-1]}, False, [0, 0], {conv.groups}, {mask}"
        call = f"torch.ops.aten.convolution_backward({arguments})[{int(of_weights)}]"
        before = [f"{own} = dy.new_empty({getattr(self, own).shape})"]
        if not conv.layout.channels_first:
            before += ["x, dy = x.movedim(-1, 1), dy.movedim(-1, 1)"]
            before += ["w = w.movedim(-1, 0).contiguous().movedim(-1, 1)"]
            call += ".permute(2, 3, 1, 0)" if of_weights else ".movedim(1, -1)"
        return InTorch(("x", "dy") if of_weights else ("dy", "w"), call, tuple(before))


def _gradient(of_weights: bool, **keys: Any) -> Definition:
    dtype, forward = keys["dtype"], convolution(bias="0", act="none", **keys)
    after, (x, w), (y,) = Epilogue.of("0", "none", dtype), forward[1].inputs, forward[1].outputs
    conv = Convolution.of(keys, after)
    found = _ConvGradients(conv, x, w, y, forward[1].flops)
    plain = dict(zip("xwy", (*forward[0].inputs, *forward[0].outputs), strict=True))
    dy = Buffer("dy", dtype, plain["y"].shape)
    result = "dw" if of_weights else "dx"
    define = _of_weights if of_weights else _of_input
    *stages, total = define(conv, keys, plain["x"], plain["w"], dy, after.name("sum", result))
    stages += [total, *after.stages(total.buffer, result, "abcde"[: len(total.write.index)], ())[1]]
    buffers = (plain["x"], dy) if of_weights else (dy, plain["w"])
    algorithm = Algorithm("direct", buffers, (stages[-1].buffer,), tuple(stages))
    gradient = Tensor("dy", dtype, y.shape)
    if of_weights:
        parts = (x, gradient), Tensor(result, after.dtype, w.shape), found.flops, found.of_weights
        axis = 0 if conv.layout.channels_first else -1
    else:
        parts = (gradient, w), Tensor(result, after.dtype, x.shape), found.flops, found.of_input
        axis = conv.layout.channel_axis
    return algorithm, problem(*parts, axis), found.in_torch(of_weights)


def _channels(keys: Mapping[str, Any]) -> tuple[Axis, ...]:
    n, ci, co, groups = (keys[key] for key in ("n", "ci", "co", "groups"))
    return axes(n=n, g=groups, ci=ci // groups, co=co // groups)


def _of_weights(
    conv: Convolution, keys: Mapping[str, Any], x: Buffer, w: Buffer, dy: Buffer, name: str
) -> list[Stage]:
    (batch, group, depth, column), order, window = _channels(keys), conv.layout, conv.window
    pixel = window.output_axes({key: keys[key] for key in "hw"})
    taps, at = window.slide(pixel)
    margins = dict.fromkeys("hw", (window.pad, window.pad))
    source, stages = padded(x, order.image("n", "hw", "g", "ci"), margins)
    product = times(
        source.at(*order.image(batch.var, at, group.var, depth.var)),
        dy.at(*order.image(batch.var, [axis.var for axis in pixel], group.var, column.var)),
    )
    spatial = conv.weight(taps, depth, group, column)
    return [*stages, Stage.of(name, spatial, product, (batch, *pixel))]


def _of_input(
    conv: Convolution, keys: Mapping[str, Any], x: Buffer, w: Buffer, dy: Buffer, name: str
) -> list[Stage]:
    (batch, group, depth, column), order, window = _channels(keys), conv.layout, conv.window
    if min(window.stride, window.dilation) > 1:
        raise InputError(
            f"stride={window.stride} with dilation={window.dilation} is not supported for this "
            "gradient. Set one of them to 1."
        )
    sizes = {key: (window.output_size(keys[key]), keys[key]) for key in "hw"}
    phases = Phases.of(window, sizes)
    source, stages = padded(dy, order.image("n", "hw", "g", "co"), phases.margins)
    used = w.at(*conv.weight(phases.uses, depth.var, group.var, column.var))
    product = times(
        source.at(*order.image(batch.var, phases.reads, group.var, column.var)),
        Select(tuple(window.k - 1 - use for use in phases.uses), used, Const(0, w.dtype)),
    )
    write = Buffer(name, product.dtype, x.shape).at(
        *order.image(batch.var, phases.writes, group.var, depth.var)
    )
    spatial = (*phases.phases, *order.image(batch, phases.steps, group, depth))
    return [*stages, Stage(write, spatial, product, (*phases.taps, column), guards=phases.guards)]


_SIZES = {"n": 1, "h": 56, "w": 56, "ci": 64, "co": 64, "k": 3}
_SIZES_AND_WINDOW = _SIZES | {"stride": 1, "pad": None, "dilation": 1, "groups": 1}
OPERATORS = tuple(
    Operator(
        f"conv2d_grad_{name}",
        _SIZES_AND_WINDOW,
        partial(_gradient, name == "weight"),
        arguments,
        LAYOUT,
        lambda sizes: {"pad": sizes["k"] // 2},
        FILTER_KEYS,
    )
    for name, arguments in [
        ("input", "dy [n,oh,ow,co], w [k,k,ci/groups,co]"),
        ("weight", "x [n,h,w,ci], dy [n,oh,ow,co]"),
    ]
)
