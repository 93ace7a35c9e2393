"""The worker that verifies and times kernels on one GPU. It has never run on one.

It runs under the user's own Python, 3.10 or later, with their torch and the vendor's compiler.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from measure.checks.compare import poison
from measure.checks.verify import worst
from measure.gpu.checking import (
    INSIDE,
    LAUNCHES_IN_A_SAMPLE,
    MARGIN_BYTES,
    Around,
    GpuChecker,
    Loaded,
)
from measure.gpu.rounding import judged_for
from measure.workers.carried import BUILT
from nltsp.errors import TuningError
from nltsp.outcome import Failure, Source
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.gpu import compilers
from nltsp.runtime.gpu.driver import Module, TritonModule, module_of
from nltsp.runtime.gpu.launches import plan_in

_FLUSH_BYTES = 512 << 20  # more than any L2
# How many flushes are queued first, so that the GPU does not wait for the host between two events.
# The second number is for a second try, if the host still fell behind.
_HEAD_STARTS = (8, 64)
# These variables make the host wait for the GPU after each launch or each allocation.
_DISTURBING = (
    "CUDA_LAUNCH_BLOCKING HIP_LAUNCH_BLOCKING AMD_SERIALIZE_KERNEL AMD_SERIALIZE_COPY "
    "PYTORCH_NO_CUDA_MEMORY_CACHING PYTORCH_NO_HIP_MEMORY_CACHING"
)


def _module_of(source: str) -> Module | TritonModule:
    built = compilers.for_the_device(source, Path(__file__).parents[2] / BUILT)
    if isinstance(built, Failure):
        raise TuningError(built.reason)
    return module_of(source, built.binary)


class GpuWorker(GpuChecker):
    source = Source.MEASURED

    def __init__(self, number: int) -> None:
        super().__init__()
        for name in _DISTURBING.split():
            os.environ.pop(name, None)
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")  # Else torch copies to NCHW.
        self._torch = torch = importlib.import_module("torch")
        torch.cuda.set_device(number)
        self._flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
        self._backends = torch.backends.cudnn, torch.backends.cuda.matmul
        self._usual_tf32 = [backend.allow_tf32 for backend in self._backends]
        self._module_of = lru_cache(1)(_module_of)  # A candidate may be run on several cases.

    def empty(self, size_bytes: int) -> Any:
        return self._torch.empty(size_bytes, dtype=self._torch.uint8, device="cuda")

    def upload(self, raw: Array) -> Any:
        return self._torch.from_numpy(raw).cuda()

    def download(self, array: Any) -> Array:
        raw: Array = array.cpu().numpy()
        return raw

    def bind(self, source: str, arrays: dict[str, Any]) -> Callable[[], None]:
        addresses = {name: array.data_ptr() + MARGIN_BYTES for name, array in arrays.items()}
        stream, self._bound = self._torch.cuda.current_stream().cuda_stream, plan_in(source)
        return self._module_of(source).bound(addresses, stream)

    def finish(self) -> None:
        self._torch.cuda.synchronize()

    def times_us(self, call: Callable[[], object], count: int, around: Around) -> list[float]:
        """The time of each call, taken between two events after a flush of the L2 cache.

        If the GPU passes the first event before the second is queued, the time may include the
        host's delay. Such times count only if there are no others, as when the call itself waits
        for the GPU.
        """
        prompt = []
        for head_start in _HEAD_STARTS:
            timed = self._timed(call, count, around, head_start)
            prompt += [time_us for time_us, is_late in timed if not is_late]
            if 2 * len(prompt) > count:
                break
        return prompt[:count] or [time_us for time_us, _ in timed]

    def _timed(
        self, call: Callable[[], object], count: int, around: Around, head_start: int
    ) -> list[tuple[float, bool]]:
        """Each call's time, and whether the GPU had to wait for the host during that call."""
        cuda, timed = self._torch.cuda, []
        pairs = [[cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(count)]
        for _ in range(head_start):
            self._flush.zero_()
        for start, end in pairs:
            with around():
                self._flush.zero_()
                start.record()
                call()
                end.record()
                timed.append((start, end, start.query()))
        self.finish()
        return [(1e3 * start.elapsed_time(end), is_late) for start, end, is_late in timed]

    def verdict(self, loaded: Loaded, outputs: Sequence[Any]) -> float | str:
        """Judge on the GPU first. Only outputs that do not pass there are copied to the host."""
        job = (loaded := judged_for(self._bound, loaded)).job
        errors = [self._error_at_most(loaded, at, raw) for at, raw in enumerate(outputs)]
        verdict = worst(job.outputs, errors, job.precision)
        return super().verdict(loaded, outputs) if isinstance(verdict, str) else verdict

    def peer(self, job: str, operators: Sequence[str], samples: int) -> list[float]:
        """The least time of torch's operators, which are given as source, with TF32 off.

        For float32 a second time follows, with torch's default TF32 settings.
        """
        self._torch.backends.cudnn.benchmark = True
        loaded, times = self.load(job), []
        tensors = [self._typed(loaded.inputs[t.name][INSIDE], t) for t in loaded.job.inputs]
        settings = [[False, False]]
        if loaded.job.inputs[0].dtype == "float32":
            settings.append(self._usual_tf32)
        for tf32 in settings:
            for backend, allowed in zip(self._backends, tf32, strict=True):
                backend.allow_tf32 = allowed
            times.append(min(self._operator_us(each, tensors, samples) for each in operators))
        return times

    def _operator_us(self, operator: str, tensors: Sequence[Any], samples: int) -> float:
        exec(operator, scope := dict[str, Any]())
        call = scope["operator"](*tensors)
        call()
        return median(self.times_us(call, samples * LAUNCHES_IN_A_SAMPLE, nullcontext))

    def _error_at_most(self, loaded: Loaded, at: int, raw: Any) -> float:
        """An upper bound of `max_error`, which is NaN or infinite if any element is unwritten."""
        torch, tensor = self._torch, loaded.job.outputs[at]
        if at == len(loaded.expected):
            each = loaded.job.expected(at)
            assert each.rows is not None
            right = self.upload(each.values.reshape(-1)).double()
            sizes = right.abs().clamp(min=each.typical)
            loaded.expected.append((self.upload(each.rows), each.axis, right, sizes))
        rows, axis, right, sizes = loaded.expected[at]
        output = torch.atleast_1d(self._typed(raw, tensor))
        poison(pattern := np.empty(1, tensor.dtype.storage))
        if (output.isnan() if tensor.dtype.is_float else output == pattern.item()).any():
            return np.inf
        matrix = output.movedim(axis, -1).reshape(-1, output.shape[axis])
        return float(((matrix[rows].reshape(-1).double() - right).abs() / sizes).max())

    def _typed(self, raw: Any, tensor: Tensor) -> Any:
        return raw.view(getattr(self._torch, tensor.dtype)).view(tensor.shape)
