"""Matrix products that address whole blocks, in ways that only some Tritons have."""

from functools import partial

import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

from scripts.bench.triton.kernels.case import Invocation, KernelCase, SeededTensors


@triton.jit
def block_pointer_matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The product moves two block pointers along the depth."""
    m0 = tl.program_id(0) * BLOCK_M
    n0 = tl.program_id(1) * BLOCK_N
    a_block = tl.make_block_ptr(a_ptr, (M, K), (K, 1), (m0, 0), (BLOCK_M, BLOCK_K), order=(1, 0))
    b_block = tl.make_block_ptr(b_ptr, (K, N), (N, 1), (0, n0), (BLOCK_K, BLOCK_N), order=(1, 0))
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for _ in range(0, K, BLOCK_K):
        a = tl.load(a_block, boundary_check=(0, 1), padding_option="zero")
        b = tl.load(b_block, boundary_check=(0, 1), padding_option="zero")
        acc += tl.dot(a, b)
        a_block = tl.advance(a_block, (0, BLOCK_K))
        b_block = tl.advance(b_block, (BLOCK_K, 0))
    c_block = tl.make_block_ptr(c_ptr, (M, N), (N, 1), (m0, n0), (BLOCK_M, BLOCK_N), order=(1, 0))
    tl.store(c_block, acc.to(tl.float16), boundary_check=(0, 1))


@triton.jit
def descriptor_matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    M_BLOCK: tl.constexpr,
    N_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr,
) -> None:
    """The product goes through tensor descriptors, so rows must be multiples of 16 bytes.

    On a GPU, the caller must first give Triton an allocator, with `triton.set_allocator`.
    """
    a = tl.make_tensor_descriptor(a_ptr, [M, K], [K, 1], block_shape=[M_BLOCK, K_BLOCK])
    b = tl.make_tensor_descriptor(b_ptr, [K, N], [N, 1], block_shape=[K_BLOCK, N_BLOCK])
    c = tl.make_tensor_descriptor(c_ptr, [M, N], [N, 1], block_shape=[M_BLOCK, N_BLOCK])
    row = tl.program_id(0) * M_BLOCK
    col = tl.program_id(1) * N_BLOCK
    acc = tl.zeros((M_BLOCK, N_BLOCK), dtype=tl.float32)
    for step in range(tl.cdiv(K, K_BLOCK)):
        depth = step * K_BLOCK
        acc = tl.dot(a.load([row, depth]), b.load([depth, col]), acc)
    c.store([row, col], acc.to(tl.float16))


def _product(device: str, m: int, n: int, k: int, rows: str, cols: str) -> Invocation:
    """The invocation fits both kernels, given the names of their knobs for rows and columns."""
    new = SeededTensors(device)
    a, b, c = new.normal(m, k), new.normal(k, n, scale=k**-0.5), new.zeros(m, n)
    return Invocation(
        grid=lambda meta: (triton.cdiv(m, meta[rows]), triton.cdiv(n, meta[cols])),
        args=(a, b, c, m, n, k),
        kwargs={},
        results=(c,),
        expected=lambda: ((a.float() @ b.float()).half(),),
    )


def _has_descriptors() -> bool:
    """Descriptors may be missing from the interpreter alone, as they are in triton-ascend 3.2."""
    if isinstance(descriptor_matmul_kernel, InterpretedFunction):
        return hasattr(InterpreterBuilder, "create_make_tensor_descriptor")
    return hasattr(tl, "make_tensor_descriptor")


def cases() -> dict[str, KernelCase]:
    found = {}
    # Triton 3.9 still has the name make_block_ptr, which only raises an error.
    if hasattr(tl, "advance"):
        found["block_pointer_matmul"] = KernelCase(
            block_pointer_matmul_kernel,
            {
                "BLOCK_M": [32, 64, 128, 256],
                "BLOCK_N": [32, 64, 128, 256],
                "BLOCK_K": [32, 64, 128, 256],
                "num_warps": [4, 8],
                "num_stages": [3, 4],
            },
            ["M", "N", "K"],
            small=partial(_product, "cpu", 70, 50, 75, "BLOCK_M", "BLOCK_N"),
            large=partial(_product, "meta", 2048, 5120, 5120, "BLOCK_M", "BLOCK_N"),
        )
    if _has_descriptors():
        found["descriptor_matmul"] = KernelCase(
            descriptor_matmul_kernel,
            {
                "M_BLOCK": [64, 128, 256],
                "N_BLOCK": [64, 128, 256],
                "K_BLOCK": [32, 64, 128, 256],
                "num_warps": [4, 8],
                "num_stages": [2, 3, 4],
            },
            ["M", "N", "K"],
            small=partial(_product, "cpu", 70, 88, 72, "M_BLOCK", "N_BLOCK"),
            large=partial(_product, "meta", 8192, 4096, 4096, "M_BLOCK", "N_BLOCK"),
        )
    return found
