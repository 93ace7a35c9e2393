"""Kernels that normalise rows."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn import functional

from scripts.bench.triton.kernels.case import Invocation, KernelCase, SeededTensors


@triton.jit
def layer_norm_kernel(
    X: tl.tensor,
    Y: tl.tensor,
    Gamma: tl.tensor,
    Beta: tl.tensor,
    Mean: tl.tensor,
    Rstd: tl.tensor,
    row_stride: tl.tensor,
    N: tl.tensor,
    eps: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Layer norm goes over its row three times, and keeps the statistics for the backward pass."""
    row = tl.program_id(0)
    X += row * row_stride
    Y += row * row_stride
    lanes = tl.arange(0, BLOCK_SIZE)

    sums = tl.zeros([BLOCK_SIZE], dtype=tl.float32)
    for start in range(0, N, BLOCK_SIZE):
        sums += tl.load(X + start + lanes, mask=start + lanes < N, other=0.0).to(tl.float32)
    mean = tl.sum(sums) / N

    squares = tl.zeros([BLOCK_SIZE], dtype=tl.float32)
    for start in range(0, N, BLOCK_SIZE):
        inside = start + lanes < N
        centred = tl.load(X + start + lanes, mask=inside, other=0.0).to(tl.float32) - mean
        squares += tl.where(inside, centred * centred, 0.0)
    rstd = 1.0 / tl.sqrt(tl.sum(squares) / N + eps)
    tl.store(Mean + row, mean)
    tl.store(Rstd + row, rstd)

    for start in range(0, N, BLOCK_SIZE):
        cols = start + lanes
        inside = cols < N
        x = tl.load(X + cols, mask=inside, eviction_policy="evict_first").to(tl.float32)
        gamma = tl.load(Gamma + cols, mask=inside)
        beta = tl.load(Beta + cols, mask=inside)
        tl.store(Y + cols, (x - mean) * rstd * gamma + beta, mask=inside)


def _layer_norm(device: str, rows: int, width: int) -> Invocation:
    new, eps = SeededTensors(device), 1e-5
    x, y = new.normal(rows, width) + 0.5, new.zeros(rows, width)
    gamma, beta = new.normal(width), new.normal(width)
    mean, rstd = (new.zeros(rows, dtype=torch.float32) for _ in range(2))

    def expected() -> tuple[torch.Tensor, ...]:
        variances, means = torch.var_mean(x.float(), dim=1, correction=0)
        normed = functional.layer_norm(x.float(), (width,), gamma.float(), beta.float(), eps)
        return normed.half(), means, (variances + eps).rsqrt()

    return Invocation(
        grid=(rows,),
        args=(x, y, gamma, beta, mean, rstd, x.stride(0), width, eps),
        kwargs={},
        results=(y, mean, rstd),
        expected=expected,
    )


@triton.jit
def rms_norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
    hidden: tl.tensor,
    eps: tl.tensor,
    PADDED_HIDDEN: tl.constexpr,
    ROWS_PER_PROGRAM: tl.constexpr,
) -> None:
    """RMS norm holds several whole rows at once."""
    rows = tl.program_id(0) * ROWS_PER_PROGRAM + tl.arange(0, ROWS_PER_PROGRAM)
    cols = tl.arange(0, PADDED_HIDDEN)
    offsets = rows[:, None] * hidden + cols[None, :]
    mask = (rows[:, None] < n_rows) & (cols[None, :] < hidden)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=cols < hidden, other=0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(x * x, axis=1) / hidden + eps)
    out = x * inverse[:, None] * weight[None, :]
    tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), mask=mask)


def _rms_norm(device: str, rows: int, width: int) -> Invocation:
    new, eps = SeededTensors(device), 1e-6
    x, weight, out = new.normal(rows, width), new.normal(width), new.zeros(rows, width)
    return Invocation(
        grid=lambda meta: (triton.cdiv(rows, meta["ROWS_PER_PROGRAM"]),),
        args=(x, weight, out, rows, width, eps),
        kwargs={"PADDED_HIDDEN": triton.next_power_of_2(width)},
        results=(out,),
        expected=lambda: (functional.rms_norm(x.float(), [width], weight.float(), eps).half(),),
    )


def cases() -> dict[str, KernelCase]:
    return {
        "layer_norm": KernelCase(
            layer_norm_kernel,
            {
                "BLOCK_SIZE": [256, 512, 1024, 2048, 4096, 8192, 16384],
                "num_warps": [1, 2, 4, 8, 16],
            },
            ["N"],
            small=partial(_layer_norm, "cpu", 5, 700),
            large=partial(_layer_norm, "meta", 4096, 12288),
        ),
        "rms_norm": KernelCase(
            rms_norm_kernel,
            {"ROWS_PER_PROGRAM": [1, 2, 4, 8, 16, 32], "num_warps": [1, 2, 4, 8, 16]},
            ["hidden"],
            small=partial(_rms_norm, "cpu", 19, 200),
            large=partial(_rms_norm, "meta", 8192, 2048),
        ),
    }
