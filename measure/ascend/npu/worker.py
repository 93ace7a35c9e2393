"""The worker that compiles, verifies and times kernels on one Ascend NPU.

It runs under the user's own Python, 3.10 or later, with their CANN, torch_npu and triton-ascend,
and makes public calls only. It has never run on an NPU.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from measure.ascend.npu.events import DISTURBING, device_times_us, wall_time_us
from measure.ascend.npu.repeats import MARGIN_BYTES, differing, marked_launch
from measure.workers.job import Job, cases_of
from nltsp.codec import encode
from nltsp.outcome import Failure, Outcome, Source, Status, Verified

_BITS_PER_KIB = 8 * 1024


def torch_with_npus() -> Any:
    for name in DISTURBING.split():
        os.environ.pop(name, None)
    torch = importlib.import_module("torch")
    importlib.import_module("torch_npu")
    importlib.import_module("triton")
    return torch


def source_of_times(torch: Any) -> Source:
    """Whether times are measured or interpreted.

    A time is a measurement only if the kernel was compiled, and its arrays are on an NPU.
    """
    interprets = os.environ.get("TRITON_INTERPRET", "0") not in ("0", "")
    on_npu = torch.zeros(1).npu().device.type == "npu"
    return Source.MEASURED if on_npu and not interprets else Source.INTERPRETED


def refusal(message: str) -> Failure:
    """The failure that a compiler's message reports, without its pages of IR and its stack."""
    if found := re.search(r"(\w+) overflow, requires (\d+) bits while (\d+)", message):
        needed, available = (int(bits) / _BITS_PER_KIB for bits in found.group(2, 3))
        reason = f"{found[1]} overflow: needs {needed:g} KiB of {available:g} KiB"
        return Failure(Status.ILLEGAL, reason)
    causes = re.findall(r"\berror: \S.*", message)
    return Failure(Status.BUILD_ERROR, " ".join(causes)[:1000] or message.strip()[-1000:])


def imported(source: str) -> dict[str, Any]:
    """The globals of a module made from `source`.

    Triton reads kernels from a file, so it gets one.
    """
    name = f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path = Path(f"{name}.py").absolute()
    path.write_text(source, encoding="utf-8")
    found = importlib.util.spec_from_file_location(name, path)
    assert found and found.loader
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return vars(module)


class _WrongError(Exception):
    """A candidate has failed verification."""


class NpuWorker:
    """Runs kernels on one NPU. A device fault raises, and leaves the process unusable."""

    def __init__(self, number: int) -> None:
        self._torch = torch = torch_with_npus()
        torch.npu.set_device(number)
        # A kernel sees raw memory, so no tensor may be kept in one of the vendor's own layouts.
        torch.npu.config.allow_internal_format = False
        self._source, self._folder = source_of_times(torch), ""
        self._refused = importlib.import_module("triton").TritonError

    def measure(self, job: str, source: str, samples: int, launches: int = 1) -> Any:
        """The outcome of a module that defines `launch` and `empty`, as JSON values.

        Half of the `launches` are checked before the kernel is timed, and half after. With no
        `samples`, the outcome has no times.
        """
        try:
            return encode(self._measure(job, imported(source), samples, self._enough(launches)))
        except self._refused as error:
            failure = refusal(str(error))
            return encode(Outcome(failure.status, self._source, reason=failure.reason))
        except _WrongError as error:
            return encode(Outcome(Status.WRONG, self._source, reason=str(error)))

    def trial(self, package: str, function: str, launches: int) -> Any:
        """Call a function of the package's module `trial`. Returns its result, or a `Failure`."""
        if (parent := str(Path(package).parent)) not in sys.path:
            sys.path.append(parent)
        importlib.invalidate_caches()
        module = importlib.import_module(f"{Path(package).name}.trial")
        try:
            return getattr(module, function)(device_times_us, self._enough(launches))
        except self._refused as error:
            return refusal(str(error))

    def _enough(self, launches: int) -> int:
        """The launches to check: only one in the interpreter, which is slow and deterministic."""
        return launches if self._source is Source.MEASURED else 1

    def _measure(self, job: str, scope: dict[str, Any], samples: int, launches: int) -> Outcome:
        for folder in cases_of(job):
            if folder != self._folder:
                self._load(folder)
            # Only the last case's results are kept, and that is the job's own case.
            inputs, arrays, error = self._first_launch(scope)
        verified = Verified.DEVICE if self._source is Source.MEASURED else Verified.INTERPRETER
        outcome = Outcome(Status.OK, self._source, (), verified, error)

        def repeat(count: int, when: str) -> None:
            if wrong := differing(scope, inputs, arrays, count):
                raise _WrongError(f"{wrong} of {count} launches {when} differ from its first")
            self._check_inputs(inputs)

        after = launches // 2 if samples else 0
        repeat(launches - 1 - after, "on the same inputs")
        if not samples:
            return outcome
        launch = scope["launch"]
        times = device_times_us(lambda: launch(*inputs), samples)
        if self._source is Source.MEASURED:
            outcome = replace(outcome, wall_us=_rounded(wall_time_us(lambda: launch(*inputs))))
        repeat(after, "after timing")
        return replace(outcome, times_us=tuple(map(_rounded, times)))

    def _load(self, folder: str) -> None:
        torch, self._folder, self._job = self._torch, folder, Job(Path(folder))
        self._inputs = [
            torch.from_numpy(self._job.values(at)).to(getattr(torch, tensor.dtype)).npu()
            for at, tensor in enumerate(self._job.inputs)
        ]

    def _first_launch(self, scope: dict[str, Any]) -> tuple[Any, Any, float]:
        """Launch and check once. Returns the inputs' copies, the bytes written, and the error."""
        inputs = [array.clone() for array in self._inputs]
        outputs, arrays = marked_launch(scope, inputs)
        self._torch.npu.synchronize()
        margins = (end for each in arrays for end in (each[:MARGIN_BYTES], each[-MARGIN_BYTES:]))
        if any(int(margin.cpu().min()) != 255 for margin in margins):
            raise _WrongError("it writes outside its arrays")
        self._check_inputs(inputs)
        # numpy has no bfloat16, and a float would round a large integer.
        results = [(x.cpu().float() if x.is_floating_point() else x.cpu()).numpy() for x in outputs]
        if isinstance(error := self._job.judge(results), str):
            raise _WrongError(error)
        return inputs, arrays, error

    def _check_inputs(self, inputs: Any) -> None:
        """Check that the inputs are unchanged.

        Bytes are compared, because a NaN differs from itself.
        """
        torch = self._torch
        for given, original in zip(inputs, self._inputs, strict=True):
            ours, whole = (each.view(-1).view(torch.uint8) for each in (given, original))
            if not torch.equal(ours, whole):
                raise _WrongError("it changes its inputs")


def _rounded(time_us: float) -> float:
    return float(f"{time_us:.5g}")
