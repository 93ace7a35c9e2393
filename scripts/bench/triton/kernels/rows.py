"""Kernels that reduce or scan long rows, a piece at a time."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn import functional

from scripts.bench.triton.kernels.case import Invocation, KernelCase, SeededTensors


@triton.jit
def softmax_kernel(
    out_ptr: tl.tensor,
    in_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    XBLOCK: tl.constexpr,
    RBLOCK: tl.constexpr,
) -> None:
    """Softmax finds each row's maximum and sum in one pass, and writes the row in a second."""
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
    xmask = xindex < n_rows
    rbase = tl.arange(0, RBLOCK)[None, :]
    peak = tl.full([XBLOCK, 1], -1.0e30, tl.float32)
    total = tl.zeros([XBLOCK, 1], tl.float32)
    for roffset in range(0, n_cols, RBLOCK):
        rindex = roffset + rbase
        x = tl.load(in_ptr + xindex * n_cols + rindex, xmask & (rindex < n_cols), other=-1.0e30)
        new_peak = tl.maximum(peak, tl.max(x, 1)[:, None])
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak), 1)[:, None]
        peak = new_peak
    for roffset in range(0, n_cols, RBLOCK):
        rindex = roffset + rbase
        mask = xmask & (rindex < n_cols)
        x = tl.load(in_ptr + xindex * n_cols + rindex, mask, other=-1.0e30)
        tl.store(out_ptr + xindex * n_cols + rindex, tl.exp(x - peak) / total, mask)


def _softmax(device: str, rows: int, width: int) -> Invocation:
    new = SeededTensors(device)
    x = new.normal(rows, width, dtype=torch.float32, scale=3.0)
    out = new.zeros(rows, width, dtype=torch.float32)
    return Invocation(
        grid=lambda meta: (triton.cdiv(rows, meta["XBLOCK"]),),
        args=(out, x, rows, width),
        kwargs={},
        results=(out,),
        expected=lambda: (x.softmax(dim=1),),
    )


@triton.jit
def cross_entropy_kernel(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    logits_stride: tl.tensor,
    vocab: tl.tensor,
    IGNORE_INDEX: tl.constexpr,
    VOCAB_CHUNK: tl.constexpr,
) -> None:
    """Cross-entropy writes each token's loss, and puts its gradient in place of the logits."""
    token = tl.program_id(0).to(tl.int64)
    logits_ptr += token * logits_stride
    label = tl.load(labels_ptr + token)
    if label == IGNORE_INDEX:
        tl.store(loss_ptr + token, 0.0)
        for start in range(0, vocab, VOCAB_CHUNK):
            ids = start + tl.arange(0, VOCAB_CHUNK)
            tl.store(logits_ptr + ids, 0.0, mask=ids < vocab)
    else:
        top = float("-inf")
        mass = 0.0
        for start in range(0, vocab, VOCAB_CHUNK):
            ids = start + tl.arange(0, VOCAB_CHUNK)
            z = tl.load(logits_ptr + ids, mask=ids < vocab, other=float("-inf"))
            new_top = tl.maximum(tl.max(z), top)
            mass = mass * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top))
            top = new_top
        log_sum = top + tl.log(mass)
        tl.store(loss_ptr + token, log_sum - tl.load(logits_ptr + label))
        # No thread may overwrite the label's logit before it has been read.
        tl.debug_barrier()
        for start in range(0, vocab, VOCAB_CHUNK):
            ids = start + tl.arange(0, VOCAB_CHUNK)
            p = tl.exp(tl.load(logits_ptr + ids, mask=ids < vocab, other=0.0) - log_sum)
            tl.store(logits_ptr + ids, tl.where(ids == label, p - 1.0, p), mask=ids < vocab)


def _cross_entropy(device: str, tokens: int, vocab: int) -> Invocation:
    new, ignored = SeededTensors(device), -100
    original = new.normal(tokens, vocab, dtype=torch.float32, scale=3.0)
    logits, loss = original.clone(), new.zeros(tokens, dtype=torch.float32)
    labels = new.integers(0, vocab, tokens, dtype=torch.int64)
    labels[1] = ignored

    def expected() -> tuple[torch.Tensor, ...]:
        gradient = original.softmax(dim=1) - functional.one_hot(labels.clamp(min=0), vocab)
        losses = functional.cross_entropy(original, labels, ignore_index=ignored, reduction="none")
        return gradient * (labels != ignored)[:, None], losses

    return Invocation(
        grid=(tokens,),
        args=(logits, labels, loss, logits.stride(0), vocab),
        kwargs={"IGNORE_INDEX": ignored},
        results=(logits, loss),
        expected=expected,
    )


@triton.jit
def cumsum_kernel(
    src: tl.tensor,
    dst: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The running sum scans a chunk at a time, and carries each row's total to the next chunk."""
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)
    carry = tl.zeros([LINES], dtype=tl.float32)
    done = 0
    while done < length:
        at = done + tl.arange(0, CHUNK)
        offsets = line[:, None] * length + at[None, :]
        mask = (line < rows)[:, None] & (at < length)[None, :]
        values = tl.load(src + offsets, mask=mask, other=0.0)
        tl.store(dst + offsets, tl.cumsum(values, axis=1) + carry[:, None], mask=mask)
        carry += tl.sum(values, axis=1)
        done += CHUNK


def _cumsum(device: str, rows: int, length: int) -> Invocation:
    new = SeededTensors(device)
    x = new.normal(rows, length, dtype=torch.float32, scale=length**-0.5)
    out = new.zeros(rows, length, dtype=torch.float32)
    return Invocation(
        grid=lambda meta: (triton.cdiv(rows, meta["LINES"]),),
        args=(x, out, rows, length),
        kwargs={},
        results=(out,),
        expected=lambda: (x.cumsum(dim=1),),
    )


@triton.jit
def argmax_kernel(
    scores: tl.tensor,
    indices: tl.tensor,
    batch: tl.tensor,
    vocab: tl.tensor,
    BLOCK_B: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Argmax gives the first place of each row's greatest value."""
    b = tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B)
    best = tl.full([BLOCK_B], float("-inf"), tl.float32)
    best_at = tl.zeros([BLOCK_B], tl.int32)
    for v0 in tl.range(0, vocab, BLOCK_V):
        v = v0 + tl.arange(0, BLOCK_V)
        mask = (b[:, None] < batch) & (v[None, :] < vocab)
        tile = tl.load(scores + b[:, None] * vocab + v[None, :], mask=mask, other=float("-inf"))
        value, at = tl.max(tile, axis=1, return_indices=True)
        best_at = tl.where(value > best, v0 + at, best_at)
        best = tl.maximum(best, value)
    tl.store(indices + b, best_at.to(tl.int64), mask=b < batch)


def _argmax(device: str, rows: int, vocab: int) -> Invocation:
    new = SeededTensors(device)
    scores, out = new.normal(rows, vocab, dtype=torch.float32), new.zeros(rows, dtype=torch.int64)
    return Invocation(
        grid=lambda meta: (triton.cdiv(rows, meta["BLOCK_B"]),),
        args=(scores, out, rows, vocab),
        kwargs={},
        results=(out,),
        expected=lambda: (scores.argmax(dim=1),),
    )


def cases() -> dict[str, KernelCase]:
    return {
        "softmax": KernelCase(
            softmax_kernel,
            {
                "XBLOCK": [1, 2, 4, 8, 16],
                "RBLOCK": [256, 512, 1024, 2048, 4096, 8192],
                "num_warps": [2, 4, 8, 16],
            },
            ["n_cols"],
            small=partial(_softmax, "cpu", 5, 600),
            large=partial(_softmax, "meta", 16384, 8192),
        ),
        "cross_entropy": KernelCase(
            cross_entropy_kernel,
            {
                "VOCAB_CHUNK": [512, 1024, 2048, 4096, 8192, 16384, 32768, 65536],
                "num_warps": [4, 8, 16, 32],
            },
            ["vocab"],
            small=partial(_cross_entropy, "cpu", 5, 1300),
            large=partial(_cross_entropy, "meta", 4096, 128256),
        ),
        "cumsum": KernelCase(
            cumsum_kernel,
            {
                "LINES": [1, 2, 4, 8],
                "CHUNK": [256, 512, 1024, 2048, 4096, 8192],
                "num_warps": [2, 4, 8],
            },
            ["length"],
            small=partial(_cumsum, "cpu", 5, 700),
            large=partial(_cumsum, "meta", 512, 32000),
        ),
        "argmax": KernelCase(
            argmax_kernel,
            {
                "BLOCK_B": [1, 2, 4, 8],
                "BLOCK_V": [512, 1024, 2048, 4096, 8192, 16384],
                "num_warps": [4, 8, 16],
            },
            ["batch", "vocab"],
            small=partial(_argmax, "cpu", 5, 1300),
            large=partial(_argmax, "meta", 256, 151936),
        ),
    }
