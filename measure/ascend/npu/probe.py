"""The worker that finds a machine's NPUs, and tries its installation on one tiny kernel.

That kernel also fills Triton's cache with the precompiled header, which release 3.2.0 writes with
no lock. It has never run on an NPU. Bundles carry this module, so it keeps to Python 3.10.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

from measure.ascend.npu import installation
from measure.ascend.npu.events import device_times_us
from measure.ascend.npu.repeats import marked_launch
from measure.ascend.npu.worker import imported, source_of_times, torch_with_npus
from nltsp.codegen.triton.launcher import HELPERS, IMPORTS
from nltsp.errors import InputError
from nltsp.outcome import Source

# This kernel has a mask, a compiler option, and a block whose size is not a power of two, which
# only Ascend's Triton accepts.
_TINY = f"""{IMPORTS}


@triton.jit
def y_kernel(x, y):
    at = tl.program_id(0) * 24 + tl.arange(0, 24)
    tl.store(y + at, tl.load(x + at, at < 40, 0.0) * 2 + 1, at < 40)


{HELPERS}


def launch(x):
    y = empty((40,), "float32", x)
    start(y_kernel, 2, plain(x), y, multibuffer=True)
    return y
"""


class NpuProbe:
    def versions(self) -> dict[str, str]:
        return installation.versions()

    def devices(self) -> tuple[list[str], str]:
        """The name of each NPU, and the source that its times will have."""
        try:
            torch = self._torch = torch_with_npus()
            if not torch.npu.is_available():
                return [], ""
            count, self._source = torch.npu.device_count(), source_of_times(torch)
            names = [torch.npu.get_device_properties(at).name for at in range(count)]
        except Exception as error:
            raise InputError(installation.explained(error)) from error
        return names, self._source.value

    def first_kernel(self) -> int:
        """Run the tiny kernel. Returns how many cube cores Triton uses, or 0 in the interpreter."""
        is_real = self._source is Source.MEASURED
        if is_real and (lack := installation.lacking()):
            raise InputError(lack)
        # A kernel from the cache would hide a compiler that has broken since.
        os.environ["TRITON_ALWAYS_COMPILE"] = "1"
        try:
            fault, cores = self._fault(is_real), self._cores() if is_real else 0
        except Exception as error:
            raise InputError(installation.explained(error)) from error
        if fault:
            raise InputError(fault)
        return cores

    def _fault(self, is_real: bool) -> str:
        scope, x = imported(_TINY), self._torch.arange(40.0)
        given = x.npu()
        for _ in range(2):  # The second launch takes another path through Triton.
            (y,), _ = marked_launch(scope, [given])
            if not self._torch.equal(y.cpu(), 2 * x + 1):
                return installation.explained("its result is wrong")
        if is_real and all(self._waits(lambda: scope["launch"](given)) for _ in range(3)):
            return (
                "each launch waits for the NPU, so the host's time would pass for the kernel's. "
                "Unset the variable that makes launches blocking, or stop the profiler."
            )
        if is_real:
            device_times_us(lambda: scope["launch"](given), 1)
        return ""

    def _waits(self, call: Any) -> bool:
        """Whether a launch blocks: whether 50 ms of earlier work are done when the call returns."""
        torch = self._torch
        ballast = torch.zeros(4096, 4096, dtype=torch.float16).npu()
        done = torch.npu.Event(enable_timing=True)
        for _ in range(128):
            ballast @ ballast
        done.record()
        call()
        waited = bool(done.query())
        torch.npu.synchronize()
        return waited

    def _cores(self) -> int:
        """The number of cube cores.

        Triton knows it with any torch_npu, and obeys NPU_DEVICE_LIMIT.
        """
        utilities = importlib.import_module("triton.runtime").driver.active.utils
        return int(utilities.get_device_properties(self._torch.npu.current_device())["num_aicore"])
