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


if __name__ == "__main__":
    main(sys.argv[1])
