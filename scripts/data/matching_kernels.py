"""Kernels that do what those did whose times are in the public tables.

The tables' kernels were TorchInductor's templates, into which every size and stride is compiled.
"""

import triton
import triton.language as tl


@triton.jit
def product(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    LEFT_ROW: tl.constexpr,
    LEFT_DEPTH: tl.constexpr,
    RIGHT_DEPTH: tl.constexpr,
    RIGHT_COLUMN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A matrix product, whose programs take the tiles in bands of eight rows."""
    band, place = tl.program_id(0) // (8 * tl.cdiv(N, BLOCK_N)), tl.program_id(0)
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - 8 * band, 8)
    place -= band * 8 * tl.cdiv(N, BLOCK_N)
    rows = (8 * band + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)
    lefts = left + (rows % M)[:, None] * LEFT_ROW + depths[None, :] * LEFT_DEPTH
    rights = right + depths[:, None] * RIGHT_DEPTH + (columns % N)[None, :] * RIGHT_COLUMN
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a, b = tl.load(lefts), tl.load(rights)
        else:
            a = tl.load(lefts, depths[None, :] < K - done, 0.0)
            b = tl.load(rights, depths[:, None] < K - done, 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        lefts += BLOCK_K * LEFT_DEPTH
        rights += BLOCK_K * RIGHT_DEPTH
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(out + rows[:, None] * N + columns[None, :], total.to(out.dtype.element_ty), inside)


@triton.jit
def attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    spans: tl.tensor,
    HEADS: tl.constexpr,
    LENGTH: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attention under a block mask: `spans[0]` says how many spans of keys a query attends to.

    The arrays are [batch, length, heads, width].
    """
    batch, head = tl.program_id(1) // HEADS, tl.program_id(1) % HEADS
    start = (batch * LENGTH * HEADS + head) * WIDTH + tl.arange(0, WIDTH)[None, :]
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    q = tl.load(queries + start + rows[:, None] * (HEADS * WIDTH))
    highest = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    weight, total = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, WIDTH), tl.float32)
    for first in range(0, tl.load(spans) * SPAN, BLOCK_N):
        places = start + (first + tl.arange(0, BLOCK_N))[:, None] * (HEADS * WIDTH)
        scores = tl.dot(q, tl.trans(tl.load(keys + places))) * 1.44269504
        higher = tl.maximum(highest, tl.max(scores, 1))
        shrink, chances = tl.exp2(highest - higher), tl.exp2(scores - higher[:, None])
        weight = weight * shrink + tl.sum(chances, 1)
        total = tl.dot(chances.to(q.dtype), tl.load(values + places), total * shrink[:, None])
        highest = higher
    tl.store(out + start + rows[:, None] * (HEADS * WIDTH), (total / weight[:, None]).to(q.dtype))
    tl.store(log_sums + tl.program_id(1) * LENGTH + rows, highest + tl.log2(weight))
