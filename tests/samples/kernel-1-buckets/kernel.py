"""Triton-Ascend kernels for the Ascend910B3, written by nltsp.

matmul:m=10..16,n=48,k=80,dtype=float16
    direct/cube: predicted; neither compiled nor checked
matmul:m=17..40,n=48,k=80,dtype=float16
    direct/cube: predicted; neither compiled nor checked

Call `launch`, or the torch operator that `register` returns. Run as a script on an NPU, the file
checks itself, and times itself beside torch_npu.
"""

import triton
import triton.language as tl


@triton.jit(options={"multibuffer": True, "unit_flag": True, "limit_auto_multi_buffer_of_local_buffer": "no-limit"}, do_not_specialize=["m"])
def out_kernel_16(x, w, out, m):
    m_ = tl.arange(0, 16)
    n = tl.arange(0, 48)
    k = tl.arange(0, 80)
    x_block = tl.load(x + m_[:, None] * 80 + k[None, :], m_[:, None] < m, 0.0)
    w_block = tl.load(w + k[:, None] * 48 + n[None, :])
    acc = tl.dot(x_block, w_block)
    result = acc.to(tl.float16)
    tl.store(out + m_[:, None] * 48 + n[None, :], result, m_[:, None] < m)


@triton.jit(options={"multibuffer": True, "unit_flag": True}, do_not_specialize=["m"])
def out_kernel_40(x, w, out, m):
    m_ = tl.arange(0, 16)
    n = tl.arange(0, 48)
    k = tl.arange(0, 80)
    for tile in range(tl.program_id(0), ((m + 15) // 16), tl.num_programs(0)):
        m_0 = tile
        x_block = tl.load(x + (m_0 * 1280) + m_[:, None] * 80 + k[None, :], m_[:, None] < tl.minimum(-m_0 * 16 + 40, m - m_0 * 16), 0.0)
        w_block = tl.load(w + k[:, None] * 48 + n[None, :])
        acc = tl.dot(x_block, w_block)
        result = acc.to(tl.float16)
        tl.store(out + (m_0 * 768) + m_[:, None] * 48 + n[None, :], result, m_[:, None] < tl.minimum(-m_0 * 16 + 40, m - m_0 * 16))


def empty(shape, dtype, beside):
    """Every array that the kernels write comes from here."""
    import torch

    return torch.empty(shape, dtype=getattr(torch, dtype), device=beside.device)


def on_their_npu(*tensors):
    """A launch goes to the current device, and takes any address without a check."""
    import contextlib
    import os

    import torch

    if os.environ.get("TRITON_INTERPRET") == "1":
        return contextlib.nullcontext()
    if tensors[0].device.type != "npu" or len({each.device for each in tensors}) > 1:
        raise ValueError("the inputs must all be on one NPU: use .npu()")
    return torch.npu.device(tensors[0].device)


def launch(x, w):
    """Run on tensors that are on the NPU, and return the result."""
    m = len(x)
    if not 1 <= m <= 40:
        raise ValueError(f"x must have 1 to 40 rows, not {m}")
    if x.shape != (m, 80) or str(x.dtype) != "torch.float16":
        raise ValueError("x must be float16 of shape (m, 80)")
    if w.shape != (80, 48) or str(w.dtype) != "torch.float16":
        raise ValueError("w must be float16 of shape (80, 48)")
    x, w = x.contiguous(), w.contiguous()
    out = empty((m, 48), "float16", x)
    with on_their_npu(x, w):
        if m <= 16:
            out_kernel_16[(1,)](x, w, out, m)
        else:
            out_kernel_40[(3,)](x, w, out, m)
    return out


def register(name="nltsp::matmul_m40_n48_k80_from10"):
    """Make `launch` a torch operator, which torch.compile can trace. It has no gradient."""
    import torch

    custom = torch.library.custom_op(name, launch, mutates_args=(), schema="(Tensor x, Tensor w) -> Tensor")

    @custom.register_fake
    def _(x, w):
        return x.new_empty((x.shape[0], 48), dtype=torch.float16)

    return custom


def operator(x, w):
    """A call of PyTorch's own operator on these tensors."""
    import torch

    if x.device.type == "npu":  # Its operators know no other strides.
        x, w = x.contiguous(), w.contiguous()
    return lambda: x @ w


def device_times_us(call, samples: int) -> list[float]:
    """The time of one call on the device, between two events, several times over."""
    import torch

    npu = torch.npu
    ballast = torch.zeros(4096, 4096, dtype=torch.float16).npu()

    def run(calls: int, products: int) -> tuple[float, bool]:
        start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
        for _ in range(products):
            ballast @ ballast
        call()
        start.record()
        for _ in range(calls):
            call()
        end.record()
        waited = start.query()
        npu.synchronize()
        return 1e3 * start.elapsed_time(end) / calls, waited

    # A short kernel takes longer to launch than to run. Behind enough other work, all the calls
    # are queued before the first begins, and then run back to back.
    first_us, products = run(1, 0)[0], 0
    if first_us > 1e5:
        return [first_us]
    calls = min(max(int(4000 / max(first_us, 1)), 1), 20)
    while first_us < 4000 and products < 256 and run(calls, products)[1]:
        products = max(4 * products, 4)
    return [run(calls, 2 * products)[0] for _ in range(samples)]


def main():
    import statistics

    import torch
    import torch_npu  # noqa: F401

    torch.manual_seed(0)
    right = True
    for m in [1, 11, 16, 35, 40]:
        inputs = [
            torch.randn((m, 80)).to(torch.float16),
            torch.randn((80, 48)).to(torch.float16),
        ]
        expected = operator(*(each.float() for each in inputs))()
        inputs = [each.npu() for each in inputs]
        results = launch(*inputs)
        pairs = zip(results, expected) if isinstance(results, tuple) else [(results, expected)]
        errors = [float((a.float().cpu() - b).abs().max() / b.abs().max()) for a, b in pairs]
        right &= (agrees := all(error <= 0.005 for error in errors))
        ours = statistics.median(device_times_us(lambda: launch(*inputs), 9))
        theirs = statistics.median(device_times_us(operator(*inputs), 9))
        print(
            f"m={m}: {'right' if agrees else 'WRONG'}, error {max(errors):.1e}; "
            f"{ours:.1f} us, and torch_npu {theirs:.1f} us: {theirs / ours:.2f} times as fast"
        )
    return 0 if right else 1


if __name__ == "__main__":
    raise SystemExit(main())
