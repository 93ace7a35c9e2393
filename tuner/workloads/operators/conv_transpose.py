"""Transposed convolution, as one small convolution for each phase of the stride."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Axis, Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import greatest, is_sure, size_of
from nltsp.ir.values.nodes import Buffer, Const, Select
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
    pixels,
)
from tuner.workloads.reference import problem
from tuner.workloads.workload import Definition, Operator


@dataclass(frozen=True)
class Phases:
    """The indices of a transposed convolution that is computed by phases.

    Output `o` is in phase (o + pad) % stride, which uses every stride-th tap and no others. Each
    dimension has three axes and the input's margins. `reads` index the padded input, `uses` the
    filter, and `writes` the output.
    """

    phases: list[Axis]
    steps: list[Axis]
    taps: list[Axis]
    margins: dict[str, tuple[int, int]]
    reads: list[Index]
    uses: list[Index]
    writes: list[Index]
    guards: tuple[Index, ...]

    @staticmethod
    def of(window: ImageWindow, sizes: Mapping[str, tuple[int, int]]) -> "Phases":
        """The phases for the `sizes` of input and output. A dilation needs a stride of 1."""
        stride, pad, apart = window.stride, window.pad, window.dilation
        found, guards = Phases([], [], [], {}, [], [], [], ()), list[Index]()
        for name, (size, out) in sizes.items():
            first, last, count = pad // stride, (out - 1 + pad) // stride, -(-window.k // stride)
            found.phases.append(phase := Axis(f"p{name}", stride))
            found.steps.append(step := Axis(name, last - first + 1))
            found.taps.append(tap := Axis(f"k{name}", count))
            before = max((count - 1) * apart - first, 0)
            found.margins[name] = before, greatest(last - size + 1, 0)
            found.reads.append(step.var + first - tap.var * apart + before)
            found.uses.append(tap.var * stride + phase.var)
            found.writes.append(written := (step.var + first) * stride + phase.var - pad)
            guards += [written, out - 1 - written]
        return replace(found, guards=tuple(guards))


@dataclass(frozen=True)
class _Transposed:
    """A transposed convolution's window, layout and epilogue, with its two references."""

    k: int
    stride: int
    pad: int
    output_pad: int
    layout: ImageLayout
    after: Epilogue

    def output_size(self, size: int) -> int:
        return (size - 1) * self.stride - 2 * self.pad + self.k + self.output_pad

    def weight(self, taps: Sequence[T], depth: T, column: T) -> tuple[T, ...]:
        return (depth, column, *taps) if self.layout.channels_first else (*taps, depth, column)

    def rows(self, inputs: Sequence[Array], rows: Array) -> Array:
        x, w = self.layout.channels_last(inputs[0]), inputs[1]
        w = w.transpose(2, 3, 0, 1) if self.layout.channels_first else w
        image, *pixel = np.unravel_index(rows, (len(x), *map(self.output_size, x.shape[1:3])))
        result = np.zeros((len(rows), w.shape[-1]))
        for tap in np.ndindex(self.k, self.k):
            at, phase = np.divmod(np.array(pixel) + self.pad - np.array(tap)[:, None], self.stride)
            for chosen, seen in pixels(x, image, np.where(phase, -1, at)):
                result[chosen] += seen @ w[tap].astype(np.float64)
        return result

    def in_torch(self) -> InTorch:
        after, sizes = self.after, f"{self.stride}, {self.pad}, {self.output_pad}"
        call = f"torch.conv_transpose2d(x, w, {'bias' if after.bias else None}, {sizes})"
        weights = "w.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)"
        return self.layout.in_torch(("x", "w", *after.arguments), after.in_torch(call), weights)


def _transposed(
    *,
    n: int,
    h: int,
    w: int,
    ci: int,
    co: int,
    layout: str,
    bias: str,
    act: str,
    dtype: DType,
    **keys: int,
) -> Definition:
    order, after = ImageLayout(layout == "nchw"), Epilogue.of(bias, act, dtype)
    conv = _Transposed(**keys, layout=order, after=after)
    k, stride, pad = conv.k, conv.stride, conv.pad
    if conv.output_pad >= stride:
        raise InputError(
            f"output_pad={conv.output_pad} is impossible. Keep it below stride={stride}."
        )
    x = Buffer.of("x", dtype, *order.image(n, [h, w], ci))
    weight = Buffer.of("w", dtype, *conv.weight([k, k], ci, co))
    batch, column, depth = axes(n=n, co=co, ci=ci)
    for name, size in (("h", h), ("w", w)):
        if is_sure(-conv.output_size(size)):
            raise InputError(f"pad={pad} leaves no output of {name}={size}. Lower pad.")
    sizes = {"h": (h, conv.output_size(h)), "w": (w, conv.output_size(w))}
    found = Phases.of(ImageWindow(k, stride, pad), sizes)
    source, stages = padded(x, order.image("n", ["h", "w"], "ci"), found.margins)
    used = weight.at(*conv.weight(found.uses, depth.var, column.var))
    product = times(
        source.at(*order.image(batch.var, found.reads, depth.var)),
        Select(tuple(k - 1 - use for use in found.uses), used, Const(0, dtype)),
    )
    output = Tensor(
        "y", after.dtype, order.image(n, [conv.output_size(h), conv.output_size(w)], co)
    )
    total = Buffer.of(after.name("conv", "y"), product.dtype, *output.shape)
    write = total.at(*order.image(batch.var, found.writes, column.var))
    spatial = (*found.phases, batch, *found.steps, column)
    biases, rest = after.stages(total, "y", order.image("n", ["h", "w"], "co"), ["co"])
    stages += (Stage(write, spatial, product, (*found.taps, depth), guards=found.guards), *rest)
    inputs = x, weight, *biases
    constants = frozenset(buffer.name for buffer in inputs[1:])
    algorithm = Algorithm("direct", inputs, (stages[-1].buffer,), stages, constants)
    flops, rows = 2 * size_of(x.size) * k * k * co, partial(after.rows, conv.rows)
    tensors = [Tensor.of(buffer) for buffer in inputs]
    return algorithm, problem(tensors, output, flops, rows, order.channel_axis), conv.in_torch()


OPERATORS = (
    Operator(
        "conv2d_transpose",
        {
            "n": 1,
            "h": 28,
            "w": 28,
            "ci": 128,
            "co": 64,
            "k": 4,
            "stride": 2,
            "pad": 1,
            "output_pad": 0,
        },
        _transposed,
        "x [n,h,w,ci], w [k,k,ci,co]",
        OPTIONS | LAYOUT,
        fixed=FILTER_KEYS,
    ),
)
