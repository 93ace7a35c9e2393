"""The operators matmul and batch_matmul."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Array, Tensor
from tuner.workloads.in_torch import InTorch
from tuner.workloads.operators.epilogue import OPTIONS, Epilogue, times
from tuner.workloads.reference import CHUNK_ELEMENTS, problem
from tuner.workloads.workload import Definition, Operator


def _matmul(
    m: int, n: int, k: int, b: int | None = None, *, dtype: DType, **options: str
) -> Definition:
    """Define a matmul. With `b`, both operands have a batch, and neither is a constant."""
    after = Epilogue.of(dtype=dtype, **options)
    batch = () if b is None else axes(b=b)
    spatial, reduce = batch + axes(m=m, n=n), axes(k=k)
    *image, row, column, depth = (axis.var for axis in spatial + reduce)
    images = [axis.extent for axis in batch]
    x, w = Buffer.of("x", dtype, *images, m, k), Buffer.of("y" if b else "w", dtype, *images, k, n)
    product = times(x.at(*image, row, depth), w.at(*image, depth, column))
    total = Stage.of(after.name("product", "out"), spatial, product, reduce)
    bias, last = after.stages(total.buffer, "out", [axis.name for axis in spatial], ["n"])
    stages, inputs = (total, *last), (x, w, *bias)
    constants = frozenset() if b else frozenset(buffer.name for buffer in inputs[1:])
    algorithm = Algorithm("direct", inputs, (stages[-1].buffer,), stages, constants)
    output, rows = Tensor.of(stages[-1].buffer), partial(after.rows, product_rows)
    plain = f"x @ {w.name}"
    call = f"bias.{'baddbmm' if b else 'addmm'}(x, {w.name})" if bias else plain
    in_torch = InTorch(tuple(buffer.name for buffer in inputs), after.in_torch(call))
    tensors = [Tensor.of(buffer) for buffer in inputs]
    return algorithm, problem(tensors, output, 2 * output.size * k, rows), in_torch


def product_rows(inputs: Sequence[Array], rows: Array) -> Array:
    x, w = (array.reshape(-1, *array.shape[-2:]) for array in inputs)
    (_, m, k), n = x.shape, w.shape[-1]
    result, step = np.zeros((len(rows), n)), max(CHUNK_ELEMENTS // max(n, len(rows)), 1)
    batches, starts = np.unique(rows // m, return_index=True)
    for batch, start, end in zip(batches, starts, [*starts[1:], len(rows)], strict=False):
        for depth in range(0, k, step):
            left = x[batch, rows[start:end] % m, depth : depth + step].astype(np.float64)
            result[start:end] += left @ w[batch, depth : depth + step].astype(np.float64)
    return result


OPERATORS = (
    Operator("matmul", {"m": 512, "n": 512, "k": 512}, _matmul, "x [m,k], w [k,n]", OPTIONS),
    Operator(
        "batch_matmul",
        {"b": 12, "m": 128, "n": 128, "k": 64},
        _matmul,
        "x [b,m,k], y [b,k,n]",
        OPTIONS,
    ),
)
