"""Max and average pooling. As in PyTorch, an average counts the padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer, Const, apply, cast
from nltsp.runtime.arrays import Array, Tensor
from tuner.workloads.in_torch import InTorch
from tuner.workloads.operators.epilogue import require_float, wide
from tuner.workloads.operators.window import LAYOUT, WINDOW_KEYS, ImageLayout, ImageWindow, padded
from tuner.workloads.reference import problem
from tuner.workloads.workload import Definition, Operator


@dataclass(frozen=True)
class _Pool:
    kind: str
    window: ImageWindow
    layout: ImageLayout

    def rows(self, inputs: Sequence[Array], rows: Array) -> Array:
        x, largest = self.layout.channels_last(inputs[0]), self.kind == "max"
        result = np.full((len(rows), x.shape[-1]), -np.inf if largest else 0.0)
        for _, at, seen in self.window.gather(x, rows):
            result[at] = (np.maximum if largest else np.add)(result[at], seen)
        return result if largest else result / self.window.k**2

    def in_torch(self) -> InTorch:
        sizes = f"{self.window.k}, {self.window.stride}, {self.window.pad}"
        return self.layout.in_torch(("x",), f"torch.nn.functional.{self.kind}_pool2d(x, {sizes})")


def _pool(
    kind: str, *, n: int, h: int, w: int, c: int, layout: str, dtype: DType, **keys: int
) -> Definition:
    require_float("pooling", dtype)
    window, order = ImageWindow(**keys), ImageLayout(layout == "nchw")
    if 2 * window.pad > window.k:
        raise InputError(f"pad={window.pad} is over half of k={window.k}. Lower pad.")
    (batch, channel), pixel = axes(n=n, c=c), window.output_axes({"h": h, "w": w})
    taps, at = window.slide(pixel)
    x = Buffer.of("x", dtype, *order.image(n, [h, w], c))
    margins = dict.fromkeys("hw", (window.pad, window.pad))
    source, stages = padded(
        x, order.image("n", "hw", "c"), margins, -np.inf if kind == "max" else 0
    )
    spatial = order.image(batch, pixel, channel)
    seen = wide(source.at(*order.image(batch.var, at, channel.var)))
    total = replace(
        Stage.of("pool", spatial, seen, taps), combine="max" if kind == "max" else "add"
    )
    mean = apply("mul", total.write, Const(1 / window.k**2, seen.dtype))
    result = Stage.of("y", spatial, cast(total.write if kind == "max" else mean, dtype))
    algorithm = Algorithm("direct", (x,), (result.buffer,), (*stages, total, result))
    output, pool = Tensor.of(result.buffer), _Pool(kind, window, order)
    flops = output.size * window.k**2
    return (
        algorithm,
        problem([Tensor.of(x)], output, flops, pool.rows, order.channel_axis),
        pool.in_torch(),
    )


OPERATORS = tuple(
    Operator(
        f"{kind}_pool2d",
        {"n": 1, "h": 112, "w": 112, "c": 64, "k": 3, "stride": 2, "pad": None},
        partial(_pool, kind),
        "x [n,h,w,c]",
        LAYOUT,
        lambda sizes: {"pad": (sizes["k"] - 1) // 2 if sizes["k"] > sizes["stride"] else 0},
        WINDOW_KEYS,
    )
    for kind in ("max", "avg")
)
