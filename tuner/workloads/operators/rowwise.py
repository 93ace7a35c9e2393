"""Operators that normalise rows: softmax, layer norm and RMS norm."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nltsp.ir.algorithm import Algorithm, Axis, Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Buffer, Const, IndexValue, Load, Value, apply, cast
from nltsp.runtime.arrays import Array, Tensor
from tuner.workloads.in_torch import InTorch
from tuner.workloads.operators.epilogue import require_float, times, wide
from tuner.workloads.reference import Rows, problem
from tuner.workloads.workload import Definition, Operator

_EPSILON, _RMS_EPSILON = 1e-5, 1e-6
_LONG_ROW = 128


def _define(
    inputs: tuple[Buffer, ...],
    stages: list[Stage],
    flops: int,
    rows: Rows,
    call: str,
    constants: Sequence[Buffer] = (),
    on_npu: str = "",
) -> Definition:
    require_float("this operator", inputs[0].dtype)
    result, weights = stages[-1].buffer, frozenset(buffer.name for buffer in constants)
    algorithm = Algorithm("direct", inputs, (result,), tuple(stages), weights)
    in_torch = InTorch(tuple(buffer.name for buffer in inputs), call, on_npu=on_npu)
    return algorithm, problem([*map(Tensor.of, inputs)], Tensor.of(result), flops, rows), in_torch


def exponentials(x: Value, outer: tuple[Axis, ...], along: Axis) -> tuple[list[Stage], Load, Load]:
    """A softmax's stages but the last, and the exponential and scale that the last multiplies."""
    peak = replace(Stage.of("peak", outer, x, (along,)), combine="max")
    power = Stage.of("power", (*outer, along), apply("exp", apply("sub", x, peak.write)))
    total = Stage.of("total", outer, power.write, (along,))
    scale = Stage.of("scale", outer, apply("div", Const(1, x.dtype), total.write))
    return [peak, power, total, scale], power.write, scale.write


def _share(count: int, dtype: DType) -> Value:
    if varies(count):
        return apply("div", Const(1, dtype), IndexValue(Index.of(count), dtype))
    return Const(1 / count, dtype)


def softmax_of(x: Array) -> Array:
    power = np.exp(x - x.max(axis=1, keepdims=True))
    return np.asarray(power / power.sum(axis=1, keepdims=True))


def _softmax(m: int, n: int, dtype: DType) -> Definition:
    x, (row, column) = Buffer.of("x", dtype, m, n), axes(m=m, n=n)
    stages, power, scale = exponentials(wide(x.at(row.var, column.var)), (row,), column)
    stages.append(Stage.of("y", (row, column), cast(times(power, scale), dtype)))
    return _define((x,), stages, 5 * m * n, _softmax_rows, "x.softmax(-1)")


def _softmax_rows(inputs: Sequence[Array], rows: Array) -> Array:
    return softmax_of(inputs[0][rows].astype(np.float64))


def _layer_norm(m: int, n: int, dtype: DType) -> Definition:
    x = Buffer.of("x", dtype, m, n)
    gamma = Buffer.of("gamma", dtype, n)
    beta = Buffer.of("beta", dtype, n)
    row, column = axes(m=m, n=n)
    element = wide(x.at(row.var, column.var))
    share, epsilon = _share(n, element.dtype), Const(_EPSILON, element.dtype)
    may_be_short = varies(n) or (element.dtype == dtype and n < _LONG_ROW)
    if may_be_short:
        # A short row may spread less than its mean is rounded by, so the mean is never formed.
        element = apply("sub", element, wide(x.at(row.var, 0)))
    if element.dtype == dtype and not may_be_short:
        # The sum's type is no wider than the data's, so it adds distances from the first element.
        first = x.at(row.var, 0)
        total = Stage.of("total", (row,), apply("sub", element, first), (column,))
        mean = Stage.of("mean", (row,), apply("add", times(total.write, share), first))
    else:
        total = Stage.of("total", (row,), element, (column,))
        mean = Stage.of("mean", (row,), times(total.write, share))
    # The variance is taken about the mean, because the mean of the squares would cancel badly.
    centred = apply("sub", element, mean.write)
    spread = Stage.of("spread", (row,), times(centred, centred), (column,))
    scale = Stage.of(
        "scale", (row,), apply("rsqrt", apply("add", times(spread.write, share), epsilon))
    )
    scaled = times(times(centred, scale.write), gamma.at(column.var))
    y = Stage.of("y", (row, column), cast(apply("add", scaled, wide(beta.at(column.var))), dtype))

    stages = [total, mean, spread, scale, y]
    call = f"torch.layer_norm(x, gamma.shape, gamma, beta, {_EPSILON})"
    return _define((x, gamma, beta), stages, 8 * m * n, _layer_norm_rows, call, (gamma, beta))


def _layer_norm_rows(inputs: Sequence[Array], rows: Array) -> Array:
    x, gamma, beta = (array.astype(np.float64) for array in (inputs[0][rows], *inputs[1:]))
    deviation = np.sqrt(x.var(axis=1, keepdims=True) + _EPSILON)
    return np.asarray((x - x.mean(axis=1, keepdims=True)) / deviation * gamma + beta)


def _rms_norm(m: int, n: int, dtype: DType) -> Definition:
    x, gamma = Buffer.of("x", dtype, m, n), Buffer.of("gamma", dtype, n)
    row, column = axes(m=m, n=n)
    element = wide(x.at(row.var, column.var))
    share, epsilon = _share(n, element.dtype), Const(_RMS_EPSILON, element.dtype)
    squares = Stage.of("squares", (row,), times(element, element), (column,))
    mean = apply("add", times(squares.write, share), epsilon)
    scale = Stage.of("scale", (row,), apply("rsqrt", mean))
    scaled = times(times(element, scale.write), gamma.at(column.var))
    y = Stage.of("y", (row, column), cast(scaled, dtype))

    call = f"torch.rms_norm(x, gamma.shape, gamma, {_RMS_EPSILON})"
    on_npu = f"torch_npu.npu_rms_norm(x, gamma, {_RMS_EPSILON})[0]"
    return _define(
        (x, gamma), [squares, scale, y], 4 * m * n, _rms_norm_rows, call, (gamma,), on_npu
    )


def _rms_norm_rows(inputs: Sequence[Array], rows: Array) -> Array:
    x, gamma = inputs[0][rows].astype(np.float64), inputs[1].astype(np.float64)
    return np.asarray(x / np.sqrt((x * x).mean(axis=1, keepdims=True) + _RMS_EPSILON) * gamma)


OPERATORS = (
    Operator("softmax", {"m": 1536, "n": 128}, _softmax, "x [m,n]"),
    Operator("layer_norm", {"m": 128, "n": 768}, _layer_norm, "x [m,n], gamma [n], beta [n]"),
    Operator("rms_norm", {"m": 128, "n": 4096}, _rms_norm, "x [m,n], gamma [n]"),
)
