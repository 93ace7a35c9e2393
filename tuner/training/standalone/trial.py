"""Time and compare steps on an NPU, under the user's own Python. Only trials need it.

A worker gives each public function its timer, and how many launches to check. It has never run on
an NPU.
"""

from __future__ import annotations

import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .samples import ILL_CONDITIONED, compared, poisoned, sample

_TURNS, _TURN_S = 7, 0.02


def _steps() -> Any:
    return importlib.import_module(f"{__package__}.steps")


def _bound(
    name: str, positive: bool = True, on_host: bool = False, fresh: bool = False
) -> Callable[[], Any]:
    """A function of `steps`, on inputs that are the same for each that takes them.

    On the host they are float32. If `fresh`, each call gets a copy of those that it overwrites.
    """
    steps, inputs = _steps(), dict[int, Any]()
    device = torch.device("cpu") if on_host else torch.zeros(1).npu().device  # type: ignore[attr-defined]
    for buffer, layout in steps.INPUTS[name].items():
        generator = torch.Generator().manual_seed(buffer)
        tensor = sample(*layout, generator, steps.BOUND, positive)  # type: ignore[call-arg]
        if on_host:
            inputs[buffer] = tensor.float() if tensor.is_floating_point() else tensor
        elif buffer in steps.NUMBERS:
            inputs[buffer] = float(tensor)
        else:
            inputs[buffer] = _copy(tensor, device)
    function, given = getattr(steps, name), [*inputs.values()]
    if not fresh:
        return lambda: function(device, *given)
    return lambda: function(
        device, *(_copy(t, device) if b in steps.OVERWRITTEN else t for b, t in inputs.items())
    )


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    layout = tensor.shape, tensor.stride()
    return torch.empty_strided(*layout, dtype=tensor.dtype, device=device).copy_(tensor)


def kernel_times_us(timer: Any, _: int) -> Any:
    """The fused step's times on the device alone, by which a tiling is judged."""
    return timer(_bound("fused"), 5)


def wall_times_us(*_: Any) -> list[float]:
    """The times of eager's calls and of ours, taken in turns and with the launches."""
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


def complaint(_: Any, launches: int) -> str:
    """Compare the fused step with eager's operators on the CPU, in float32.

    torch_npu's are not the truth: its GELU is the tanh form, whichever is asked for.
    """
    for positive, count in (False, 1), (True, launches):
        with torch.no_grad():
            right = _bound("right", positive, on_host=True)()
            if reason := _difference(_bound("fused", positive), right, count, positive):
                return reason
    return ""


def pack_complaint(_: Any, launches: int) -> str:
    """Compare a pack with its kernels launched one by one, which `complaint` has checked."""
    _steps().empty = poisoned
    with torch.no_grad():
        right = [each.cpu() for each in _bound("right")()]
        return _difference(_bound("fused", fresh=True), right, launches, positive=True)


def _difference(call: Callable[[], Any], right: Any, launches: int, positive: bool) -> str:
    """How the results of some launches differ from the right ones, or "" if they agree.

    A launch that leaves the same bytes as the first is not compared again.
    """
    steps, first = _steps(), None
    steps.empty, allowed = poisoned, 0 if positive else ILL_CONDITIONED
    for number in range(launches):
        results = call()
        raw = [each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in results]
        if first is not None and all(map(torch.equal, raw, first)):
            continue
        first = first or raw
        for got, wanted, limit in zip(results, right, steps.LIMITS, strict=True):
            # Rounded, because a half-precision result may overflow as eager's does.
            ours, theirs = (each.cpu().to(got.dtype).float().flatten() for each in (got, wanted))
            if (found := compared(ours, theirs, limit)).wrong > allowed:
                return f"on the NPU, a result of launch {number + 1} {found.reason}"
    return ""
