"""Time and compare steps on an NPU, under the user's own Python. Only trials need it.

It has never run on an NPU.
"""

from __future__ import annotations

import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from .samples import ILL_CONDITIONED, compared, sample

_TURNS, _TURN_S = 7, 0.02


def _bound(name: str, positive: bool = True, wide: bool = False) -> Callable[[], Any]:
    """A function of `steps`, on inputs that are the same for each that takes them."""
    steps, device = importlib.import_module(f"{__package__}.steps"), torch.zeros(1).npu().device  # type: ignore[attr-defined]
    inputs: list[Any] = []
    for buffer, layout in steps.INPUTS[name].items():
        generator = torch.Generator().manual_seed(buffer)
        tensor = sample(*layout, generator, steps.BOUND, positive)  # type: ignore[call-arg]
        if wide and tensor.is_floating_point():
            tensor = tensor.float()
        on_device = torch.empty_strided(*layout[:2], dtype=tensor.dtype, device=device).copy_(
            tensor
        )
        inputs.append(float(tensor) if buffer in steps.NUMBERS and not wide else on_device)
    return lambda: getattr(steps, name)(device, *inputs)


def kernel_times_us(timer: Any) -> Any:
    """On the device alone, as a tiling is judged."""
    return timer(_bound("fused"), 5)


def wall_times_us(_: Any) -> list[float]:
    """Of eager's calls and of ours, in turns. The launches count, as they do in training."""
    calls, npu = [_bound("eager"), _bound("fused")], torch.npu  # type: ignore[attr-defined]

    def seconds(call: Callable[[], Any], count: int) -> float:
        npu.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        npu.synchronize()
        return (time.perf_counter() - start) / count

    with torch.no_grad():
        warm = [[seconds(call, 1) for _ in range(2)][-1] for call in calls]
        count, turns = max(int(_TURN_S / max(warm)), 1), _TURNS if max(warm) < 0.2 else 1
        found = [[seconds(call, count) for call in calls] for _ in range(turns)]
    return [1e6 * statistics.median(each) for each in zip(*found, strict=True)]


def complaint(_: Any) -> str:
    """Against eager's operators in float32."""
    limits = importlib.import_module(f"{__package__}.steps").LIMITS
    for positive in (False, True):
        with torch.no_grad():
            ours, theirs = _bound("fused", positive)(), _bound("wide", positive, wide=True)()
        for got, right, limit in zip(ours, theirs, limits, strict=True):
            # Rounded, for a half-precision result may overflow as eager's does.
            flat = [each.cpu().to(got.dtype).float().flatten() for each in (got, right)]
            if (found := compared(flat[0], flat[1], limit)).wrong > ILL_CONDITIONED * (
                not positive
            ):
                return f"on the NPU, a result {found.reason}"
    return ""
