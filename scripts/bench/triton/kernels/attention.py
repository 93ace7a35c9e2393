"""Attention kernels, for whole prompts and for one new token."""

from functools import partial
from itertools import accumulate, pairwise

import torch
import triton
import triton.language as tl
from torch.nn import functional

from scripts.bench.triton.kernels.case import Invocation, KernelCase, SeededTensors


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """The reference attention takes [..., tokens, width] and computes in float32."""
    q, k, v = q.float(), k.float(), v.float()
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal).half()


@triton.jit
def _visit_keys(
    acc: tl.tensor,
    row_sum: tl.tensor,
    row_max: tl.tensor,
    q: tl.tensor,
    k_ptrs: tl.tensor,
    v_ptrs: tl.tensor,
    offs_m: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    seq_len: tl.tensor,
    scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ON_DIAGONAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The running softmax takes in the keys from `lo` to `hi`, with masks only on the diagonal."""
    for start in range(lo, hi, BLOCK_N):
        start = tl.multiple_of(start, BLOCK_N)
        offs_n = start + tl.arange(0, BLOCK_N)
        if ON_DIAGONAL:
            k = tl.load(k_ptrs + start * HEAD_DIM, mask=offs_n[:, None] < seq_len, other=0.0)
            v = tl.load(v_ptrs + start * HEAD_DIM, mask=offs_n[:, None] < seq_len, other=0.0)
        else:
            k = tl.load(k_ptrs + start * HEAD_DIM)
            v = tl.load(v_ptrs + start * HEAD_DIM)
        scores = tl.dot(q, tl.trans(k)) * scale
        if ON_DIAGONAL:
            scores = tl.where(offs_m[:, None] >= offs_n[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
        shrink = tl.exp2(row_max - new_max)
        row_sum = row_sum * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
        row_max = new_max
    return acc, row_sum, row_max


@triton.jit
def flash_attention_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    sm_scale: tl.tensor,
    seq_len: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Causal attention visits the keys that all its queries see, then those on the diagonal."""
    first = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1).to(tl.int64) * seq_len * HEAD_DIM
    offs_m = first + tl.arange(0, BLOCK_M)
    offs_d = tl.arange(0, HEAD_DIM)
    q_offs = head + offs_m[:, None] * HEAD_DIM + offs_d[None, :]
    kv_offs = head + tl.arange(0, BLOCK_N)[:, None] * HEAD_DIM + offs_d[None, :]
    q = tl.load(Q + q_offs, mask=offs_m[:, None] < seq_len, other=0.0)

    acc = tl.zeros([BLOCK_M, HEAD_DIM], dtype=tl.float32)
    row_sum = tl.zeros([BLOCK_M], dtype=tl.float32)
    row_max = tl.full([BLOCK_M], float("-inf"), dtype=tl.float32)
    scale = sm_scale * 1.4426950408889634  # For powers of two instead of e.
    diagonal = first // BLOCK_N * BLOCK_N
    end = tl.minimum(first + BLOCK_M, seq_len)
    acc, row_sum, row_max = _visit_keys(
        acc,
        row_sum,
        row_max,
        q,
        K + kv_offs,
        V + kv_offs,
        offs_m,
        0,
        diagonal,
        seq_len,
        scale,
        HEAD_DIM,
        BLOCK_N,
        ON_DIAGONAL=False,
    )
    acc, row_sum, row_max = _visit_keys(
        acc,
        row_sum,
        row_max,
        q,
        K + kv_offs,
        V + kv_offs,
        offs_m,
        diagonal,
        end,
        seq_len,
        scale,
        HEAD_DIM,
        BLOCK_N,
        ON_DIAGONAL=True,
    )
    out = acc / row_sum[:, None]
    tl.store(Out + q_offs, out.to(Out.dtype.element_ty), mask=offs_m[:, None] < seq_len)


def _flash(device: str, batch: int, heads: int, length: int, width: int) -> Invocation:
    new = SeededTensors(device)
    q, k, v = (new.normal(batch, heads, length, width) for _ in range(3))
    out = new.zeros(*q.shape)
    return Invocation(
        grid=lambda meta: (triton.cdiv(length, meta["BLOCK_M"]), batch * heads),
        args=(q, k, v, out, width**-0.5, length),
        kwargs={"HEAD_DIM": width},
        results=(out,),
        expected=lambda: (_attend(q, k, v, causal=True),),
    )


@triton.jit
def varlen_attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    o_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    max_seqlen: tl.tensor,
    scale: tl.tensor,
    stride_token: tl.tensor,
    stride_head: tl.tensor,
    D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
) -> None:
    """Attention over packed sequences has a grid for the longest, whose spare programs return."""
    seq = tl.program_id(2)
    begin = tl.load(cu_seqlens + seq)
    length = tl.load(cu_seqlens + seq + 1) - begin
    q_start = tl.program_id(0) * BLOCK_Q
    if q_start >= length:
        return

    base = begin * stride_token + tl.program_id(1) * stride_head
    qi = q_start + tl.arange(0, BLOCK_Q)
    d = tl.arange(0, D)
    q_offs = base + qi[:, None] * stride_token + d[None, :]
    q = tl.load(q_ptr + q_offs, mask=qi[:, None] < length, other=0.0)
    m = tl.zeros([BLOCK_Q], dtype=tl.float32) - float("inf")
    denom = tl.zeros([BLOCK_Q], dtype=tl.float32)
    o = tl.zeros([BLOCK_Q, D], dtype=tl.float32)
    for kv_start in range(0, length, BLOCK_KV):
        ki = kv_start + tl.arange(0, BLOCK_KV)
        live = ki < length
        kt_ptrs = k_ptr + base + ki[None, :] * stride_token + d[:, None]
        s = tl.dot(q, tl.load(kt_ptrs, mask=live[None, :], other=0.0)) * scale
        s = tl.where(live[None, :], s, -1.0e30)
        m_next = tl.maximum(m, tl.max(s, axis=1))
        alpha = tl.exp(m - m_next)
        p = tl.exp(s - m_next[:, None])
        v_ptrs = v_ptr + base + ki[:, None] * stride_token + d[None, :]
        v = tl.load(v_ptrs, mask=live[:, None], other=0.0)
        o = o * alpha[:, None] + tl.dot(p.to(tl.float16), v)
        denom = denom * alpha + tl.sum(p, axis=1)
        m = m_next
    tl.store(o_ptr + q_offs, (o / denom[:, None]).to(tl.float16), mask=qi[:, None] < length)


def _varlen(device: str, lengths: tuple[int, ...], heads: int, width: int) -> Invocation:
    new, bounds, longest = SeededTensors(device), [0, *accumulate(lengths)], max(lengths)
    q, k, v = (new.normal(bounds[-1], heads, width) for _ in range(3))
    out, cu_seqlens = new.zeros(*q.shape), torch.tensor(bounds, dtype=torch.int32)

    def expected() -> tuple[torch.Tensor, ...]:
        qh, kh, vh = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        parts = [
            _attend(qh[:, a:b], kh[:, a:b], vh[:, a:b], causal=False) for a, b in pairwise(bounds)
        ]
        return (torch.cat(parts, dim=1).transpose(0, 1),)

    return Invocation(
        grid=lambda meta: (triton.cdiv(meta["max_seqlen"], meta["BLOCK_Q"]), heads, len(lengths)),
        args=(q, k, v, out, cu_seqlens, longest, width**-0.5, q.stride(0), q.stride(1)),
        kwargs={"D": width},
        results=(out,),
        expected=expected,
    )


@triton.jit
def paged_decode_kernel(
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    output: tl.tensor,
    block_table: tl.tensor,
    context_lens: tl.tensor,
    scale: tl.tensor,
    table_width: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS_PER_STEP: tl.constexpr,
) -> None:
    """Decoding attends from one token to a cache in pages, with sums instead of `tl.dot`."""
    seq = tl.program_id(0)
    head = tl.program_id(1)
    kv_head = head // QUERIES_PER_KV
    dims = tl.arange(0, HEAD_SIZE)
    here = (seq * tl.num_programs(1) + head) * HEAD_SIZE + dims
    q = tl.load(query + here).to(tl.float32) * scale
    context = tl.load(context_lens + seq)

    peak = float("-inf")
    total = 0.0
    acc = tl.zeros([HEAD_SIZE], dtype=tl.float32)
    for start in range(0, context, TOKENS_PER_STEP):
        token = start + tl.arange(0, TOKENS_PER_STEP)
        valid = token < context
        page = tl.load(block_table + seq * table_width + token // PAGE_SIZE, mask=valid, other=0)
        slot = page.to(tl.int64) * PAGE_SIZE + token % PAGE_SIZE
        offsets = (slot[:, None] * NUM_KV_HEADS + kv_head) * HEAD_SIZE + dims[None, :]
        k = tl.load(key_cache + offsets, mask=valid[:, None], other=0.0).to(tl.float32)
        logits = tl.where(valid, tl.sum(k * q[None, :], axis=1), float("-inf"))
        new_peak = tl.maximum(tl.max(logits, axis=0), peak)
        weights = tl.exp(logits - new_peak)
        decay = tl.exp(peak - new_peak)
        v = tl.load(value_cache + offsets, mask=valid[:, None], other=0.0).to(tl.float32)
        acc = acc * decay + tl.sum(weights[:, None] * v, axis=0)
        total = total * decay + tl.sum(weights, axis=0)
        peak = new_peak
    tl.store(output + here, (acc / total).to(tl.float16))


def _paged(
    device: str, lengths: tuple[int, ...], heads: int, kv_heads: int, width: int
) -> Invocation:
    new, page, batch, share = SeededTensors(device), 16, len(lengths), heads // kv_heads
    pages = triton.cdiv(max(lengths), page)
    q, out = new.normal(batch, heads, width), new.zeros(batch, heads, width)
    keys, values = (new.normal(batch * pages, page, kv_heads, width) for _ in range(2))
    table = SeededTensors("cpu").permutation(batch * pages).view(batch, pages)
    contexts = torch.tensor(lengths, dtype=torch.int32)

    def history(cache: torch.Tensor, seq: int) -> torch.Tensor:
        tokens = cache[table[seq]].flatten(0, 1)[: lengths[seq]]
        return tokens.repeat_interleave(share, dim=1).transpose(0, 1)

    def expected() -> tuple[torch.Tensor, ...]:
        rows = [
            _attend(q[seq, :, None], history(keys, seq), history(values, seq), causal=False)
            for seq in range(batch)
        ]
        return (torch.stack(rows).squeeze(2),)

    return Invocation(
        grid=(batch, heads),
        args=(q, keys, values, out, table, contexts, width**-0.5, pages),
        kwargs={
            "NUM_KV_HEADS": kv_heads,
            "QUERIES_PER_KV": share,
            "HEAD_SIZE": width,
            "PAGE_SIZE": page,
        },
        results=(out,),
        expected=expected,
    )


def cases() -> dict[str, KernelCase]:
    return {
        "flash_attention": KernelCase(
            flash_attention_kernel,
            {
                "BLOCK_M": [32, 64, 128, 256],
                "BLOCK_N": [32, 64, 128, 256],
                "num_warps": [4, 8],
                "num_stages": [1, 2, 3, 4],
            },
            ["seq_len", "HEAD_DIM"],
            small=partial(_flash, "cpu", 1, 2, 70, 32),
            large=partial(_flash, "meta", 4, 32, 4096, 128),
        ),
        "varlen_attention": KernelCase(
            varlen_attention_kernel,
            {
                "BLOCK_Q": [32, 64, 128, 256],
                "BLOCK_KV": [32, 64, 128, 256],
                "num_warps": [2, 4, 8],
                "num_stages": [1, 2, 3],
            },
            ["max_seqlen", "D"],
            small=partial(_varlen, "cpu", (41, 7), 2, 16),
            large=partial(_varlen, "meta", (2048, 317, 1290, 64, 901, 1777, 512, 1283), 16, 64),
        ),
        "paged_decode": KernelCase(
            paged_decode_kernel,
            {
                "TOKENS_PER_STEP": [16, 32, 64, 128, 256, 512],
                "num_warps": [2, 4, 8],
                "num_stages": [1, 2, 3],
            },
            ["table_width", "HEAD_SIZE"],
            small=partial(_paged, "cpu", (37, 5), 4, 2, 32),
            large=partial(_paged, "meta", tuple(range(500, 4000, 110)), 32, 8, 128),
        ),
    }
