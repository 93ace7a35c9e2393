"""The vendors' libraries, and how a kernel is timed beside them."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from measure.timing import in_turns, sample_us, samples_us
from tuner.workloads.spec import keys_of
from tuner.workloads.workload import Workload

Call = Callable[[], Any]

# Idle threads spin for a while, and OpenBLAS's would take the cores from whoever comes next.
_SETTLE_S = 0.12


def peers(workload: Workload, x: torch.Tensor, w: torch.Tensor) -> dict[str, Call]:
    """The peers' calls, by name. The packed ones are what `torch.compile` calls with freezing.

    PyTorch offers no way to call oneDNN's batched matmul in float32.
    """
    name, keys = keys_of(workload.spec)
    onednn, no_epilogue = torch.ops.mkldnn, ("none", list[int](), "")
    if "conv" in name:
        sizes = [[int(keys[key])] * 2 for key in ("pad", "stride", "dilation")]
        window = *sizes, x.shape[-1] // w.shape[-2]
        image, weight = x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1).contiguous()
        packed = onednn._reorder_convolution_weight(weight, *window, list(image.shape))
        arguments = image, packed, None, *window, *no_epilogue
        return {"oneDNN": partial(onednn._convolution_pointwise.default, *arguments)}
    if x.dtype is torch.bfloat16:
        packed = onednn._reorder_linear_weight(w.T.contiguous(), len(x))
        return {"oneDNN": partial(onednn._linear_pointwise.default, x, packed, None, *no_epilogue)}
    left, right = x.numpy(), w.numpy()
    blas = "MKL" if hasattr(torch.ops.mkl, "_mkl_linear") else "torch"
    found: dict[str, Call] = {blas: lambda: x @ w, "OpenBLAS": lambda: left @ right}
    if name == "matmul":
        weight = w.T.contiguous()
        packed = onednn._reorder_linear_weight(weight, len(x))
        found["oneDNN"] = partial(onednn._linear_pointwise.default, x, packed, None, *no_epilogue)
        if blas == "MKL":
            panels = torch.ops.mkl._mkl_reorder_linear_weight(weight, len(x))
            linear = torch.ops.mkl._mkl_linear.default
            found["MKL, packed"] = partial(linear, x, panels, weight, None, len(x))
    return found


def in_turns_us(calls: dict[str, Call], rounds: int = 9) -> dict[str, float]:
    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_SETTLE_S)
            sample_us(call, 0.015)
            samples[name] += samples_us(call, 0.04, 5)
    return {name: median(times) for name, times in samples.items()}


def paired_us(calls: Mapping[str, Call], seconds: float) -> dict[str, float]:
    """Time our own kernels, which share their threads, in short turns compared round by round."""
    rounds = np.array([[*times.values()] for times in in_turns(calls, seconds)])
    pace = np.median(rounds, axis=1)
    times = np.median(rounds / pace[:, None], axis=0) * np.median(pace)
    return dict(zip(calls, times.tolist(), strict=True))
