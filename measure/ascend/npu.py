"""The worker that compiles, verifies and times kernels on one Ascend NPU.

It runs under the user's own Python, 3.10 or later, with their CANN, torch_npu and triton-ascend,
and makes public calls only. Its methods take and return builtins. It has never run on an NPU.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measure.ascend.events import device_times_us
from measure.job import Job, cases_of
from nltsp.codec import encode
from nltsp.outcome import Outcome, Source, Status, Verified

# Elements on either side of an array that a kernel writes, to show if it strays.
_MARGIN = 1024
_MARK = -21.0
# Each of these would skip a launch, or wait for the device after every one.
_UNSET = ("TRITON_COMPILE_ONLY", "TRITON_REGISTER_TENSOR_MSPROF", "TRITON_ENABLE_TASKQUEUE")


def overflows(message: str) -> bool:
    """Whether the compiler says that a kernel's buffers do not fit on the chip."""
    return " overflow, requires" in message


def _torch() -> Any:
    for name in _UNSET:
        os.environ.pop(name, None)
    torch = importlib.import_module("torch")
    importlib.import_module("torch_npu")
    importlib.import_module("triton")
    return torch


def _source(torch: Any) -> Source:
    """A time is a measurement only if the kernel was compiled, and its arrays are on an NPU."""
    interprets = os.environ.get("TRITON_INTERPRET", "0") != "0"
    on_npu = torch.zeros(1).npu().device.type == "npu"
    return Source.MEASURED if on_npu and not interprets else Source.INTERPRETED


class Probe:
    def devices(self) -> tuple[list[str], str]:
        """The name of each NPU, and the source that its times will have."""
        torch = _torch()
        if not torch.npu.is_available():
            return [], ""
        names = [torch.npu.get_device_properties(at).name for at in range(torch.npu.device_count())]
        return names, _source(torch).value


class Worker:
    """A device fault raises, and the process is then of no more use."""

    def __init__(self, number: int) -> None:
        self._torch = torch = _torch()
        torch.npu.set_device(number)
        # A kernel sees raw memory, so no tensor may be kept in one of the vendor's own layouts.
        torch.npu.config.allow_internal_format = False
        self._source, self._folder = _source(torch), ""

    def _load(self, folder: str) -> None:
        torch, self._folder, self._job = self._torch, folder, Job(Path(folder))
        self._inputs = [
            torch.from_numpy(self._job.values(at)).to(getattr(torch, tensor.dtype)).npu()
            for at, tensor in enumerate(self._job.inputs)
        ]

    def measure(self, job: str, source: str, samples: int, launches: int = 1) -> Any:
        """The outcome of a module with `launch` and `empty`, as JSON values.

        With no samples, it has no times.
        """
        module, errors = _imported(source), []
        allocate = module.empty
        for size in self._sizes(job):
            try:
                verdict = self._verify(module, size)
            except importlib.import_module("triton.errors").TritonError as error:
                status = Status.ILLEGAL if overflows(str(error)) else Status.BUILD_ERROR
                return encode(Outcome(status, self._source, reason=str(error).strip()[-1000:]))
            if isinstance(verdict, str):
                return encode(Outcome(Status.WRONG, self._source, reason=verdict))
            errors += [verdict] * (self._folder == job)
        module.empty = allocate
        times = device_times_us(lambda: module.launch(*self._inputs), samples) if samples else []
        verified = Verified.DEVICE if self._source is Source.MEASURED else Verified.INTERPRETER
        rounded = tuple(float(f"{time_us:.5g}") for time_us in times)
        return encode(Outcome(Status.OK, self._source, rounded, verified, max(errors)))

    def _sizes(self, job: str) -> Iterator[int | None]:
        """Of each of the job's cases, which is loaded by then."""
        for folder in cases_of(job):
            if folder != self._folder:
                self._load(folder)
            yield from self._job.sizes

    def trial(self, package: str, function: str) -> Any:
        """Call a function of the package's module `trial`, which is given the timer."""
        if (parent := str(Path(package).parent)) not in sys.path:
            sys.path.append(parent)
        importlib.invalidate_caches()
        module = importlib.import_module(f"{Path(package).name}.trial")
        return getattr(module, function)(device_times_us)

    def _verify(self, module: Any, size: int | None) -> float | str:
        torch, job, margins = self._torch, self._job, []

        def poisoned(shape: tuple[int, ...], dtype: str, beside: Any) -> Any:
            count, kind = math.prod(shape), getattr(torch, dtype)
            whole = torch.full((count + 2 * _MARGIN,), _MARK, dtype=kind, device=beside.device)
            margins.extend([whole[:_MARGIN], whole[-_MARGIN:]])
            return whole[_MARGIN:-_MARGIN].fill_(math.nan).view(shape)

        originals = [
            array[:size] if tensor.name in job.varying else array
            for array, tensor in zip(self._inputs, job.inputs, strict=True)
        ]
        module.empty, inputs = poisoned, [array.clone() for array in originals]
        results = module.launch(*inputs)
        torch.npu.synchronize()
        if not all(bool((margin.float().cpu() == _MARK).all()) for margin in margins):
            return "it writes outside its arrays"
        if not all(map(torch.equal, inputs, originals)):
            return "it changes its inputs"
        outputs = results if isinstance(results, tuple) else (results,)
        return job.judge([output.float().cpu().numpy() for output in outputs], size)


def _imported(source: str) -> Any:
    """From a file of its own, since Triton reads a kernel's text from there."""
    name = f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path = Path(f"{name}.py").absolute()
    path.write_text(source, encoding="utf-8")
    found = importlib.util.spec_from_file_location(name, path)
    assert found and found.loader
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module
