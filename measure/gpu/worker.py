"""The worker that verifies and times kernels on one GPU. It has never run on one.

It runs under the user's own Python, 3.10 or later, with their torch and the vendor's compiler.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from measure.arrays import Array
from measure.carried import BUILT
from measure.gpu import compilers
from measure.gpu.checking import MARGIN_BYTES, Checker
from measure.gpu.driver import Module
from measure.gpu.launches import Launches
from measure.pool import Failure
from nltsp.errors import TuningError
from nltsp.outcome import Source

_FLUSH_BYTES = 512 << 20  # more than any L2
# Flushes that are queued first, so that the GPU never waits for the host between two events.
_HEAD_START = 30


class Worker(Checker):
    source = Source.MEASURED

    def __init__(self, number: int) -> None:
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")  # Else torch copies to NCHW.
        self._torch = torch = importlib.import_module("torch")
        torch.cuda.set_device(number)
        self._flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")

    def upload(self, raw: Array) -> Any:
        return self._torch.from_numpy(raw).cuda()

    def download(self, array: Any) -> Array:
        raw: Array = array.cpu().numpy()
        return raw

    def bind(self, source: str, arrays: dict[str, Any]) -> Callable[[], None]:
        built = compilers.for_the_device(source, Path(__file__).parents[2] / BUILT)
        if isinstance(built, Failure):
            raise TuningError(built.reason)
        addresses = {name: array.data_ptr() + MARGIN_BYTES for name, array in arrays.items()}
        stream = self._torch.cuda.current_stream().cuda_stream
        return Module(Launches.of(source), built.binary).bound(addresses, stream)

    def times_us(self, call: Callable[[], object], samples: int) -> list[float]:
        """Each is the median of a few calls, between two events and after a flush of the L2."""
        cuda, calls = self._torch.cuda, 3
        pairs = [[cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(samples * calls + 1)]
        for _ in range(_HEAD_START):
            self._flush.zero_()
        for start, end in pairs:
            self._flush.zero_()
            start.record()
            call()
            end.record()
        cuda.synchronize()
        times = [1e3 * start.elapsed_time(end) for start, end in pairs[1:]]
        return [median(times[at : at + calls]) for at in range(0, len(times), calls)]

    def peer(self, job: str, operators: Sequence[str], samples: int) -> float:
        """The least time of torch's operators, given as source. TF32 would miss our error limit."""
        torch, scope, times = self._torch, dict[str, Any](), []
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self.load(job)
        raws = [self.inputs[t.name][MARGIN_BYTES:-MARGIN_BYTES] for t in self.job.inputs]
        pairs = zip(raws, self.job.inputs, strict=True)
        tensors = [raw.view(getattr(torch, t.dtype)).view(t.shape) for raw, t in pairs]
        for operator in operators:
            exec(operator, scope)
            call = scope["operator"](*tensors)
            call()
            times.append(median(self.times_us(call, samples)))
        return min(times)
