"""Matrix products and a convolution, addressed by tensors of pointers."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn import functional

from scripts.bench.triton.kernels.case import Invocation, KernelCase, SeededTensors


@triton.jit
def matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_bk: tl.tensor,
    stride_bn: tl.tensor,
    stride_cm: tl.tensor,
    stride_cn: tl.tensor,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
) -> None:
    """The product takes its tiles in bands of rows, so that neighbours share the L2 cache."""
    pid = tl.program_id(axis=0)
    tiles_m = tl.cdiv(M, BLOCK_SIZE_M)
    tiles_per_band = GROUP_SIZE_M * tl.cdiv(N, BLOCK_SIZE_N)
    band_top = pid // tiles_per_band * GROUP_SIZE_M
    band_height = min(tiles_m - band_top, GROUP_SIZE_M)
    in_band = pid % tiles_per_band
    rows = (band_top + in_band % band_height) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)
    cols = in_band // band_height * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)
    depth = tl.arange(0, BLOCK_SIZE_K)

    # Rows and columns past the edge wrap around, so only the depth needs a mask.
    a_ptrs = a_ptr + (rows % M)[:, None] * stride_am + depth[None, :] * stride_ak
    b_ptrs = b_ptr + depth[:, None] * stride_bk + (cols % N)[None, :] * stride_bn
    acc = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), dtype=tl.float32)
    for step in range(0, tl.cdiv(K, BLOCK_SIZE_K)):
        left = K - step * BLOCK_SIZE_K
        a = tl.load(a_ptrs, mask=depth[None, :] < left, other=0.0)
        b = tl.load(b_ptrs, mask=depth[:, None] < left, other=0.0)
        acc = tl.dot(a, b, acc)
        a_ptrs += BLOCK_SIZE_K * stride_ak
        b_ptrs += BLOCK_SIZE_K * stride_bk

    c_ptrs = c_ptr + rows[:, None] * stride_cm + cols[None, :] * stride_cn
    tl.store(c_ptrs, acc.to(tl.float16), mask=(rows[:, None] < M) & (cols[None, :] < N))


def _matmul(device: str, m: int, n: int, k: int) -> Invocation:
    new = SeededTensors(device)
    a, b, c = new.normal(m, k), new.normal(k, n, scale=k**-0.5), new.zeros(m, n)
    return Invocation(
        grid=lambda meta: (
            triton.cdiv(m, meta["BLOCK_SIZE_M"]) * triton.cdiv(n, meta["BLOCK_SIZE_N"]),
        ),
        args=(a, b, c, m, n, k, *a.stride(), *b.stride(), *c.stride()),
        kwargs={},
        results=(c,),
        expected=lambda: ((a.float() @ b.float()).half(),),
    )


@triton.heuristics({"EVEN_K": lambda args: args["K"] % args["BLOCK_K"] == 0})
@triton.jit
def linear_gelu_kernel(
    X: tl.tensor,
    W: tl.tensor,
    Bias: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_x: tl.tensor,
    stride_w: tl.tensor,
    stride_y: tl.tensor,
    HAS_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> None:
    """The linear layer has its weights as [N, K], and adds a bias and GELU before it stores."""
    rm = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    rn = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rk = tl.arange(0, BLOCK_K)
    m_ok = rm[:, None] < M
    n_ok = rn[None, :] < N
    X += rm[:, None] * stride_x + rk[None, :]
    W += rn[None, :] * stride_w + rk[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for left in range(K, 0, -BLOCK_K):
        if EVEN_K:
            x = tl.load(X, mask=m_ok, other=0.0)
            w = tl.load(W, mask=n_ok, other=0.0)
        else:
            x = tl.load(X, mask=m_ok & (rk[None, :] < left), other=0.0)
            w = tl.load(W, mask=n_ok & (rk[:, None] < left), other=0.0)
        acc += tl.dot(x, w)
        X += BLOCK_K
        W += BLOCK_K
    if HAS_BIAS:
        acc += tl.load(Bias + rn, mask=rn < N, other=0.0).to(tl.float32)[None, :]
    y = 0.5 * acc * (1.0 + tl.erf(acc * 0.7071067811865476))
    tl.store(Y + rm[:, None] * stride_y + rn[None, :], y.to(Y.dtype.element_ty), mask=m_ok & n_ok)


def _linear_gelu(device: str, m: int, n: int, k: int) -> Invocation:
    new = SeededTensors(device)
    x, w, bias = new.normal(m, k), new.normal(n, k, scale=k**-0.5), new.normal(n)
    y = new.zeros(m, n)
    return Invocation(
        grid=lambda meta: (triton.cdiv(m, meta["BLOCK_M"]), triton.cdiv(n, meta["BLOCK_N"])),
        args=(x, w, bias, y, m, n, k, x.stride(0), w.stride(0), y.stride(0)),
        kwargs={"HAS_BIAS": True},
        results=(y,),
        expected=lambda: (functional.gelu(x.float() @ w.float().T + bias).half(),),
    )


@triton.jit
def bmm_kernel(
    lhs: tl.tensor,
    rhs: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """The batched product takes contiguous operands, with the batch on the grid's third axis."""
    batch = tl.program_id(2).to(tl.int64)
    lhs += batch * m * k
    rhs += batch * k * n
    out += batch * m * n
    i = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M))[:, None]
    j = (tl.program_id(1) * TILE_N + tl.arange(0, TILE_N))[None, :]
    total = tl.zeros([TILE_M, TILE_N], tl.float32)
    for start in range(0, k, TILE_K):
        r = start + tl.arange(0, TILE_K)
        a = tl.load(lhs + i * k + r[None, :], (i < m) & (r[None, :] < k), 0.0)
        b = tl.load(rhs + r[:, None] * n + j, (r[:, None] < k) & (j < n), 0.0)
        total += tl.dot(a, b)
    tl.store(out + i * n + j, total, (i < m) & (j < n))


def _bmm(device: str, batch: int, m: int, n: int, k: int) -> Invocation:
    new = SeededTensors(device)
    a, b = new.normal(batch, m, k), new.normal(batch, k, n, scale=k**-0.5)
    c = new.zeros(batch, m, n)
    return Invocation(
        grid=lambda meta: (triton.cdiv(m, meta["TILE_M"]), triton.cdiv(n, meta["TILE_N"]), batch),
        args=(a, b, c, m, n, k),
        kwargs={},
        results=(c,),
        expected=lambda: ((a.float() @ b.float()).half(),),
    )


@triton.jit
def persistent_matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    lda: tl.tensor,
    ldb: tl.tensor,
    ldc: tl.tensor,
    NUM_CORES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """The persistent product has one program for each core, which loops over its tiles."""
    tiles_n = tl.cdiv(N, BN)
    for tile in range(tl.program_id(0), tl.cdiv(M, BM) * tiles_n, NUM_CORES):
        offs_m = tile // tiles_n * BM + tl.arange(0, BM)
        offs_n = tile % tiles_n * BN + tl.arange(0, BN)
        mask_m = offs_m[:, None] < M
        mask_n = offs_n[None, :] < N
        acc = tl.zeros((BM, BN), dtype=tl.float32)
        for ki in range(tl.cdiv(K, BK)):
            offs_k = ki * BK + tl.arange(0, BK)
            a_ptrs = a_ptr + offs_m[:, None] * lda + offs_k[None, :]
            b_ptrs = b_ptr + offs_k[:, None] * ldb + offs_n[None, :]
            a = tl.load(a_ptrs, mask=mask_m & (offs_k[None, :] < K), other=0.0)
            b = tl.load(b_ptrs, mask=mask_n & (offs_k[:, None] < K), other=0.0)
            acc = tl.dot(a, b, acc)
        c_ptrs = c_ptr + offs_m[:, None] * ldc + offs_n[None, :]
        tl.store(c_ptrs, acc.to(tl.float16), mask=mask_m & mask_n)


def _persistent(device: str, m: int, n: int, k: int, cores: int) -> Invocation:
    new = SeededTensors(device)
    a, b, c = new.normal(m, k), new.normal(k, n, scale=k**-0.5), new.zeros(m, n)
    return Invocation(
        grid=(cores,),
        args=(a, b, c, m, n, k, a.stride(0), b.stride(0), c.stride(0)),
        kwargs={"NUM_CORES": cores},
        results=(c,),
        expected=lambda: ((a.float() @ b.float()).half(),),
    )


@triton.jit
def split_k_matmul_kernel(
    A: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """The split product shares the depth among programs, which add into a zeroed output."""
    tile = tl.program_id(0)
    part = tl.program_id(1)
    grid_n = (N + BLOCK_N - 1) // BLOCK_N
    rm = (tile // grid_n) * BLOCK_M + tl.arange(0, BLOCK_M)
    rn = (tile % grid_n) * BLOCK_N + tl.arange(0, BLOCK_N)
    rk = part * BLOCK_K + tl.arange(0, BLOCK_K)
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for _ in range(tl.cdiv(K, BLOCK_K * SPLIT_K)):
        a_mask = (rm < M)[:, None] & (rk < K)[None, :]
        b_mask = (rk < K)[:, None] & (rn < N)[None, :]
        a = tl.load(A + rm[:, None] * K + rk[None, :], mask=a_mask, other=0.0)
        b = tl.load(B + rk[:, None] * N + rn[None, :], mask=b_mask, other=0.0)
        acc += tl.dot(a, b)
        rk += BLOCK_K * SPLIT_K
    c_mask = (rm < M)[:, None] & (rn < N)[None, :]
    tl.atomic_add(C + rm[:, None] * N + rn[None, :], acc, mask=c_mask)


def _split_k(device: str, m: int, n: int, k: int) -> Invocation:
    new = SeededTensors(device)
    a, b = new.normal(m, k), new.normal(k, n, scale=k**-0.5)
    c = new.zeros(m, n, dtype=torch.float32)
    return Invocation(
        grid=lambda meta: (
            triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"]),
            meta["SPLIT_K"],
        ),
        args=(a, b, c, m, n, k),
        kwargs={},
        results=(c,),
        expected=lambda: (a.float() @ b.float(),),
    )


@triton.jit
def w8a16_kernel(
    x_ptr: tl.tensor,
    qweight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    y_ptr: tl.tensor,
    tokens: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    QUANT_GROUP: tl.constexpr,
    block_tokens: tl.constexpr,
    block_out: tl.constexpr,
    block_in: tl.constexpr,
) -> None:
    """The quantised product has int8 weights, with a scale for each group of inputs.

    `block_in` must divide `QUANT_GROUP`, so that a step needs one row of scales.
    """
    tl.static_assert(QUANT_GROUP % block_in == 0)
    t = tl.program_id(1) * block_tokens + tl.arange(0, block_tokens)
    o = tl.program_id(0) * block_out + tl.arange(0, block_out)
    t_ok = t < tokens
    o_ok = o < out_features
    acc = tl.zeros((block_tokens, block_out), dtype=tl.float32)
    for first in range(0, in_features, block_in):
        i = first + tl.arange(0, block_in)
        i_ok = i < in_features
        x_ptrs = x_ptr + t[:, None] * in_features + i[None, :]
        q_ptrs = qweight_ptr + i[:, None] * out_features + o[None, :]
        x = tl.load(x_ptrs, mask=t_ok[:, None] & i_ok[None, :], other=0.0)
        q = tl.load(q_ptrs, mask=i_ok[:, None] & o_ok[None, :], other=0)
        scale = tl.load(scales_ptr + first // QUANT_GROUP * out_features + o, mask=o_ok, other=0.0)
        acc += tl.dot(x, q.to(tl.float16) * scale[None, :])
    y_ptrs = y_ptr + t[:, None] * out_features + o[None, :]
    tl.store(y_ptrs, acc.to(tl.float16), mask=t_ok[:, None] & o_ok[None, :])


def _w8a16(device: str, m: int, n: int, k: int) -> Invocation:
    new, group = SeededTensors(device), 128
    x, y = new.normal(m, k), new.zeros(m, n)
    weights = new.integers(-127, 128, k, n, dtype=torch.int8)
    scales = new.normal(triton.cdiv(k, group), n, scale=k**-0.5 / 64).abs()

    def expected() -> tuple[torch.Tensor, ...]:
        dequantised = weights.half() * scales.repeat_interleave(group, dim=0)[:k]
        return ((x.float() @ dequantised.float()).half(),)

    return Invocation(
        grid=lambda meta: (triton.cdiv(n, meta["block_out"]), triton.cdiv(m, meta["block_tokens"])),
        args=(x, weights, scales, y, m, n, k),
        kwargs={"QUANT_GROUP": group},
        results=(y,),
        expected=expected,
    )


@triton.jit
def conv2d_kernel(
    image: tl.tensor,
    filters: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    in_c: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    out_c: tl.tensor,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CO: tl.constexpr,
    BLOCK_CI: tl.constexpr,
) -> None:
    """The convolution is a product whose rows are output pixels, with channels last."""
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    co = tl.program_id(1) * BLOCK_CO + tl.arange(0, BLOCK_CO)
    n = pixel // (out_h * out_w)
    top = pixel // out_w % out_h * STRIDE - PADDING
    left = pixel % out_w * STRIDE - PADDING
    acc = tl.zeros((BLOCK_PIXELS, BLOCK_CO), dtype=tl.float32)
    for tap in range(KERNEL * KERNEL):
        y = top + tap // KERNEL
        x = left + tap % KERNEL
        inside = (n < batch) & (y >= 0) & (y < in_h) & (x >= 0) & (x < in_w)
        source = image + ((n * in_h + y) * in_w + x) * in_c
        for c0 in range(0, in_c, BLOCK_CI):
            ci = c0 + tl.arange(0, BLOCK_CI)
            patch_mask = inside[:, None] & (ci < in_c)[None, :]
            patch = tl.load(source[:, None] + ci[None, :], mask=patch_mask, other=0.0)
            w_ptrs = filters + (tap * in_c + ci)[:, None] * out_c + co[None, :]
            w = tl.load(w_ptrs, mask=(ci < in_c)[:, None] & (co < out_c)[None, :], other=0.0)
            acc = tl.dot(patch, w, acc)
    mask = (n < batch)[:, None] & (co < out_c)[None, :]
    tl.store(out + pixel[:, None] * out_c + co[None, :], acc.to(tl.float16), mask=mask)


def _conv2d(device: str, batch: int, h: int, w: int, in_c: int, out_c: int) -> Invocation:
    new = SeededTensors(device)
    image, out = new.normal(batch, h, w, in_c), new.zeros(batch, h, w, out_c)
    filters = new.normal(3, 3, in_c, out_c, scale=(9 * in_c) ** -0.5)

    def expected() -> tuple[torch.Tensor, ...]:
        planes, weights = image.permute(0, 3, 1, 2).float(), filters.permute(3, 2, 0, 1).float()
        return (functional.conv2d(planes, weights, padding=1).permute(0, 2, 3, 1).half(),)

    return Invocation(
        grid=lambda meta: (
            triton.cdiv(batch * h * w, meta["BLOCK_PIXELS"]),
            triton.cdiv(out_c, meta["BLOCK_CO"]),
        ),
        args=(image, filters, out, batch, h, w, in_c, h, w, out_c),
        kwargs={"KERNEL": 3, "STRIDE": 1, "PADDING": 1},
        results=(out,),
        expected=expected,
    )


def cases() -> dict[str, KernelCase]:
    return {
        "matmul": KernelCase(
            matmul_kernel,
            {
                "BLOCK_SIZE_M": [32, 64, 128, 256],
                "BLOCK_SIZE_N": [32, 64, 128, 256],
                "BLOCK_SIZE_K": [32, 64, 128],
                "GROUP_SIZE_M": [1, 8],
                "num_warps": [4, 8],
                "num_stages": [3, 4],
            },
            ["M", "N", "K"],
            small=partial(_matmul, "cpu", 70, 50, 75),
            large=partial(_matmul, "meta", 4096, 11008, 4096),
        ),
        "linear_gelu": KernelCase(
            linear_gelu_kernel,
            {
                "BLOCK_M": [32, 64, 128, 256],
                "BLOCK_N": [32, 64, 128, 256],
                "BLOCK_K": [32, 64, 128],
                "num_warps": [4, 8],
                "num_stages": [2, 3, 4],
            },
            ["M", "N", "K"],
            # This depth makes EVEN_K true for one value of BLOCK_K and false for the others.
            small=partial(_linear_gelu, "cpu", 45, 70, 96),
            large=partial(_linear_gelu, "meta", 8192, 3072, 768),
        ),
        "batched_matmul": KernelCase(
            bmm_kernel,
            {
                "TILE_M": [32, 64, 128, 256],
                "TILE_N": [32, 64, 128, 256],
                "TILE_K": [32, 64, 128],
                "num_warps": [2, 4, 8],
                "num_stages": [2, 3],
            },
            ["m", "n", "k"],
            small=partial(_bmm, "cpu", 2, 37, 45, 50),
            large=partial(_bmm, "meta", 64, 1024, 1024, 128),
        ),
        "persistent_matmul": KernelCase(
            persistent_matmul_kernel,
            {
                "BM": [32, 64, 128, 256],
                "BN": [32, 64, 128, 256],
                "BK": [32, 64, 128, 256],
                "num_warps": [4, 8],
                "num_stages": [2, 3, 4],
            },
            ["M", "N", "K"],
            small=partial(_persistent, "cpu", 70, 50, 45, cores=4),
            large=partial(_persistent, "meta", 4096, 4096, 4096, cores=24),
        ),
        "split_k_matmul": KernelCase(
            split_k_matmul_kernel,
            {
                "BLOCK_M": [16, 32, 64],
                "BLOCK_N": [64, 128, 256],
                "BLOCK_K": [64, 128, 256, 512],
                "SPLIT_K": [1, 2, 4, 8],
                "num_warps": [4, 8],
            },
            ["M", "N", "K"],
            small=partial(_split_k, "cpu", 13, 70, 300),
            large=partial(_split_k, "meta", 64, 4096, 14336),
        ),
        "int8_matmul": KernelCase(
            w8a16_kernel,
            {
                "block_tokens": [16, 32, 64, 128],
                "block_out": [64, 128, 256, 512],
                "block_in": [32, 64, 128],
                "num_warps": [4, 8],
                "num_stages": [2, 3, 4],
            },
            ["tokens", "out_features", "in_features"],
            small=partial(_w8a16, "cpu", 19, 70, 150),
            large=partial(_w8a16, "meta", 256, 14336, 4096),
        ),
        "conv2d": KernelCase(
            conv2d_kernel,
            {
                "BLOCK_PIXELS": [64, 128, 256, 512],
                "BLOCK_CO": [32, 64, 128, 256],
                "BLOCK_CI": [32, 64, 128],
                "num_warps": [4, 8],
                "num_stages": [2, 3],
            },
            ["batch", "in_h", "in_w", "in_c", "out_c"],
            small=partial(_conv2d, "cpu", 2, 5, 7, 19, 27),
            large=partial(_conv2d, "meta", 32, 28, 28, 256, 256),
        ),
    }
