"""Kernels that treat each element, or each pair of elements, on its own."""

from functools import partial

import torch
import triton
import triton.language as tl

from scripts.bench.triton.kernels.case import Invocation, KernelCase, SeededTensors


@triton.jit
def adam_kernel(
    param_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    numel: tl.tensor,
    step_size: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    bias_correction2: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Adam updates the parameters and both moments in place, several blocks to a program."""
    first = tl.program_id(0) * (BLOCK * UNROLL)
    for i in tl.static_range(UNROLL):
        idx = first + i * BLOCK + tl.arange(0, BLOCK)
        mask = idx < numel
        g = tl.load(grad_ptr + idx, mask=mask, other=0.0).to(tl.float32)
        m = tl.load(exp_avg_ptr + idx, mask=mask, other=0.0) * beta1 + g * (1.0 - beta1)
        v = tl.load(exp_avg_sq_ptr + idx, mask=mask, other=0.0) * beta2 + g * g * (1.0 - beta2)
        p = tl.load(param_ptr + idx, mask=mask, other=0.0)
        p -= step_size * m / (tl.sqrt(v / bias_correction2) + eps)
        tl.store(param_ptr + idx, p, mask=mask)
        tl.store(exp_avg_ptr + idx, m, mask=mask)
        tl.store(exp_avg_sq_ptr + idx, v, mask=mask)


def _adam(device: str, count: int) -> Invocation:
    new = SeededTensors(device)
    # The rate is high, so that one step too many stands out from rounding.
    rate, beta1, beta2, eps, step = 0.1, 0.9, 0.95, 1e-8, 10
    step_size, correction = rate / (1 - beta1**step), 1 - beta2**step
    grad = new.normal(count)
    p0, m0, root = (new.normal(count, dtype=torch.float32) for _ in range(3))
    v0 = root.square() + 0.1
    p, m, v = p0.clone(), m0.clone(), v0.clone()

    def expected() -> tuple[torch.Tensor, ...]:
        m1, v1 = m0.lerp(grad.float(), 1 - beta1), v0.lerp(grad.float().square(), 1 - beta2)
        return p0 - step_size * m1 / ((v1 / correction).sqrt() + eps), m1, v1

    return Invocation(
        grid=lambda meta: (triton.cdiv(count, meta["BLOCK"] * meta["UNROLL"]),),
        args=(p, grad, m, v, count, step_size, beta1, beta2, correction, eps),
        kwargs={},
        results=(p, m, v),
        expected=expected,
    )


@triton.jit
def rotary_kernel(
    X: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    Out: tl.tensor,
    seqlen: tl.tensor,
    nheads: tl.tensor,
    HALF: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """The rotary embedding turns the two halves of each head by its position's angles."""
    s = (tl.program_id(0) * BLOCK_S + tl.arange(0, BLOCK_S))[:, None, None]
    h = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[None, :, None]
    d = tl.arange(0, HALF)[None, None, :]
    cos = tl.load(Cos + s * HALF + d, mask=s < seqlen, other=1.0)
    sin = tl.load(Sin + s * HALF + d, mask=s < seqlen, other=0.0)
    low = ((tl.program_id(2) * seqlen + s) * nheads + h) * (2 * HALF) + d
    mask = (s < seqlen) & (h < nheads)
    x0 = tl.load(X + low, mask=mask, other=0.0).to(tl.float32)
    x1 = tl.load(X + low + HALF, mask=mask, other=0.0).to(tl.float32)
    tl.store(Out + low, x0 * cos - x1 * sin, mask=mask)
    tl.store(Out + low + HALF, x0 * sin + x1 * cos, mask=mask)


def _rotary(device: str, batch: int, length: int, heads: int, width: int) -> Invocation:
    new = SeededTensors(device)
    x, out = new.normal(batch, length, heads, width), new.zeros(batch, length, heads, width)
    angles = new.normal(length, 1, width // 2, dtype=torch.float32, scale=3.0)
    cos, sin = angles.cos(), angles.sin()

    def expected() -> tuple[torch.Tensor, ...]:
        x0, x1 = x.float().chunk(2, dim=-1)
        return (torch.cat([x0 * cos - x1 * sin, x0 * sin + x1 * cos], dim=-1).half(),)

    return Invocation(
        grid=lambda meta: (
            triton.cdiv(length, meta["BLOCK_S"]),
            triton.cdiv(heads, meta["BLOCK_H"]),
            batch,
        ),
        args=(x, cos, sin, out, length, heads),
        kwargs={"HALF": width // 2},
        results=(out,),
        expected=expected,
    )


@triton.jit
def dropout_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    n: tl.tensor,
    p: tl.tensor,
    seed: tl.tensor,
    ELEMENTS: tl.constexpr,
) -> None:
    """Dropout draws from the seed and each element's place, so the knobs do not change it."""
    place = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    x = tl.load(x_ptr + place, mask=place < n, other=0.0)
    kept = tl.rand(seed, place) >= p
    tl.store(y_ptr + place, tl.where(kept, x / (1.0 - p), 0.0), mask=place < n)


def _dropout(device: str, count: int) -> Invocation:
    new, p, seed = SeededTensors(device), 0.1, 1234
    x, y = new.normal(count), new.zeros(count)

    def expected() -> tuple[torch.Tensor, ...]:
        # Torch cannot draw Triton's random numbers, so this launches the kernel.
        plain = torch.zeros_like(x)
        dropout_kernel[(triton.cdiv(count, 1024),)](x, plain, count, p, seed, ELEMENTS=1024)
        return (plain,)

    return Invocation(
        grid=lambda meta: (triton.cdiv(count, meta["ELEMENTS"]),),
        args=(x, y, count, p, seed),
        kwargs={},
        results=(y,),
        expected=expected,
    )


def cases() -> dict[str, KernelCase]:
    return {
        "adam": KernelCase(
            adam_kernel,
            {
                "BLOCK": [256, 512, 1024, 2048, 4096, 8192, 16384],
                "UNROLL": [1, 2, 4],
                "num_warps": [4, 8, 16],
            },
            ["numel"],
            small=partial(_adam, "cpu", 2500),
            large=partial(_adam, "meta", 4096 * 11008),
        ),
        "rotary": KernelCase(
            rotary_kernel,
            {"BLOCK_S": [2, 4, 8, 16, 32, 64], "BLOCK_H": [1, 2, 4, 8, 16], "num_warps": [2, 4, 8]},
            ["seqlen", "nheads", "HALF"],
            small=partial(_rotary, "cpu", 2, 5, 3, 32),
            large=partial(_rotary, "meta", 4, 4096, 32, 128),
        ),
        "dropout": KernelCase(
            dropout_kernel,
            {
                "ELEMENTS": [256, 512, 1024, 2048, 4096, 8192, 16384, 32768],
                "num_warps": [2, 4, 8, 16],
            },
            ["n"],
            small=partial(_dropout, "cpu", 1100),
            large=partial(_dropout, "meta", 8192 * 4096),
        ),
    }
