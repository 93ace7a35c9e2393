"""Kernels that move data, to and from places that indices or a new layout give."""

from functools import partial

import torch
import triton
import triton.language as tl

from scripts.bench.triton.kernels.case import Invocation, KernelCase, SeededTensors


@triton.jit
def embedding_kernel(
    ids_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_tokens: tl.tensor,
    dim: tl.tensor,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The embedding copies one row of the table for each token."""
    t = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    ids = tl.load(ids_ptr + t, mask=t < n_tokens, other=0)
    mask = (t < n_tokens)[:, None] & (d < dim)[None, :]
    vectors = tl.load(table_ptr + ids[:, None] * dim + d[None, :], mask=mask)
    tl.store(out_ptr + t[:, None] * dim + d[None, :], vectors, mask=mask)


def _embedding(device: str, tokens: int, vocab: int, dim: int) -> Invocation:
    new = SeededTensors(device)
    ids = new.integers(0, vocab, tokens, dtype=torch.int64)
    table, out = new.normal(vocab, dim), new.zeros(tokens, dim)
    return Invocation(
        grid=lambda meta: (triton.cdiv(tokens, meta["BLOCK_T"]), triton.cdiv(dim, meta["BLOCK_D"])),
        args=(ids, table, out, tokens, dim),
        kwargs={},
        results=(out,),
        expected=lambda: (table[ids],),
    )


@triton.jit
def scatter_add_kernel(
    messages: tl.tensor,
    targets: tl.tensor,
    nodes: tl.tensor,
    num_edges: tl.tensor,
    features: tl.tensor,
    EDGES: tl.constexpr,
    FEATS: tl.constexpr,
) -> None:
    """The scatter adds each edge's message to what its target node already holds."""
    edge = tl.program_id(0) * EDGES + tl.arange(0, EDGES)
    real = edge < num_edges
    node = tl.load(targets + edge, mask=real, other=0)
    for f0 in range(0, features, FEATS):
        f = f0 + tl.arange(0, FEATS)
        mask = real[:, None] & (f[None, :] < features)
        message = tl.load(messages + edge[:, None] * features + f[None, :], mask=mask, other=0.0)
        tl.atomic_add(nodes + node[:, None] * features + f[None, :], message, mask, sem="relaxed")


def _scatter_add(device: str, edges: int, count: int, features: int) -> Invocation:
    new = SeededTensors(device)
    messages = new.normal(edges, features, dtype=torch.float32)
    targets = new.integers(0, count, edges)
    original = new.normal(count, features, dtype=torch.float32)
    nodes = original.clone()
    return Invocation(
        grid=lambda meta: (triton.cdiv(edges, meta["EDGES"]),),
        args=(messages, targets, nodes, edges, features),
        kwargs={},
        results=(nodes,),
        expected=lambda: (original.index_add(0, targets, messages),),
    )


@triton.jit
def transpose_kernel(
    src: tl.tensor,
    dst: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE_H: tl.constexpr,
    TILE_W: tl.constexpr,
) -> None:
    """The transpose turns a tile over, so that both its reads and its writes are contiguous."""
    y = tl.program_id(1) * TILE_H + tl.arange(0, TILE_H)
    x = tl.program_id(0) * TILE_W + tl.arange(0, TILE_W)
    tile = tl.load(src + y[:, None] * width + x, mask=(y[:, None] < height) & (x < width))
    tl.store(dst + x[:, None] * height + y, tile.T, mask=(x[:, None] < width) & (y < height))


def _transpose(device: str, height: int, width: int) -> Invocation:
    new = SeededTensors(device)
    x = new.normal(height, width, dtype=torch.float32)
    out = new.zeros(width, height, dtype=torch.float32)
    return Invocation(
        grid=lambda meta: (triton.cdiv(width, meta["TILE_W"]), triton.cdiv(height, meta["TILE_H"])),
        args=(x, out, height, width),
        kwargs={},
        results=(out,),
        expected=lambda: (x.T.contiguous(),),
    )


def cases() -> dict[str, KernelCase]:
    return {
        "embedding": KernelCase(
            embedding_kernel,
            {
                "BLOCK_T": [1, 4, 16, 64, 128],
                "BLOCK_D": [128, 256, 512, 1024, 2048],
                "num_warps": [2, 4, 8],
            },
            ["n_tokens", "dim"],
            small=partial(_embedding, "cpu", 11, 50, 150),
            large=partial(_embedding, "meta", 8192, 128256, 4096),
        ),
        "scatter_add": KernelCase(
            scatter_add_kernel,
            {
                "EDGES": [8, 16, 32, 64, 128, 256],
                "FEATS": [32, 64, 128, 256],
                "num_warps": [2, 4, 8],
            },
            ["num_edges", "features"],
            small=partial(_scatter_add, "cpu", 45, 7, 50),
            large=partial(_scatter_add, "meta", 1166243, 169343, 256),
        ),
        "transpose": KernelCase(
            transpose_kernel,
            {
                "TILE_H": [16, 32, 64, 128, 256],
                "TILE_W": [16, 32, 64, 128, 256],
                "num_warps": [2, 4, 8],
            },
            ["height", "width"],
            small=partial(_transpose, "cpu", 45, 70),
            large=partial(_transpose, "meta", 4096, 11008),
        ),
    }
