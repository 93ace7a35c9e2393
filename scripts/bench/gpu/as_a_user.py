"""Tune a small product, load it, and call it in each way that a user may. It raises if wrong.

This runs as a separate program, under the Python that reaches the GPU. Its argument is the target.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import tuner

M, N, K = 40, 48, 72


def main(target: str) -> None:
    spec = f"matmul:m={M},n={N},k={K},dtype=float16"
    tuner.autotune(spec, target, trials=2, out="run", store=None, device_python=sys.executable)
    torch.manual_seed(0)
    transposed, weights = torch.randn(K, M).half(), torch.randn(K, N).half()
    expected, x = transposed.T.float() @ weights.float(), transposed.cuda().T
    kernel = tuner.load("run")
    run = kernel.prepare(weights.cuda())
    results = [kernel(x, weights.cuda()), run(transposed.T.numpy())]
    results.append(run(x, out=torch.empty(M, N, dtype=torch.float16, device="cuda")))
    with ThreadPoolExecutor(1) as thread:
        results.append(thread.submit(run, x).result())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        results.append(run(x))
    torch.cuda.synchronize()
    for each in results:
        got = torch.as_tensor(each).cpu().float()
        torch.testing.assert_close(got, expected, atol=0.05, rtol=0.005)
    _follows_torch(target)


def _follows_torch(target: str) -> None:
    """The model's choice for a convolution may be Triton with TF32, which a call must obey."""
    spec = "conv2d:h=6,w=6,ci=32,co=32"
    tuner.autotune(spec, target, trials=0, out="conv", store=None, device_python=sys.executable)
    x, w, kernel = torch.rand(1, 6, 6, 32), torch.rand(3, 3, 32, 32), tuner.load("conv")
    expected = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1)
    for allowed, rtol in (True, 5e-3), (False, 1e-5):
        torch.backends.cudnn.allow_tf32 = allowed
        got = kernel(x.cuda(), w.cuda()).cpu().permute(0, 3, 1, 2)
        torch.testing.assert_close(got, expected, atol=0, rtol=rtol)


if __name__ == "__main__":
    main(sys.argv[1])
