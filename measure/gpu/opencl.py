"""The worker that runs a GPU's source through OpenCL, to check it where there is no such GPU.

Its times say nothing of a GPU. Bundles carry this module, so it keeps to Python 3.10.
"""

from __future__ import annotations

import ctypes
import importlib
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from measure.gpu.checking import INSIDE, Around, GpuChecker
from nltsp.outcome import Source, Status
from nltsp.runtime.gpu.launches import plan_in

# PoCL keeps the private arrays of a whole block on one thread's stack: 12 KiB or more for each.
_STACK_BYTES = 64 << 20


def enlarge_stacks() -> None:
    """Give larger stacks to all later threads. PoCL starts its own when it first lists devices."""
    libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 32)()
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
    libc.pthread_setattr_default_np(attributes)


def _cpu(cl: Any) -> Any:
    enlarge_stacks()
    found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    return max(found, key=lambda device: bool(device.type & cl.device_type.CPU))


class OpenClProbe:
    def devices(self) -> tuple[list[str], str]:
        return [_cpu(importlib.import_module("pyopencl")).name], Source.INTERPRETED.value


class OpenClWorker(GpuChecker):
    source = Source.INTERPRETED
    builds: tuple[str, ...] = ("-w", "-w -cl-opt-disable")

    def __init__(self, number: int) -> None:
        super().__init__()
        self._cl = cl = importlib.import_module("pyopencl")
        self._context = cl.Context([_cpu(cl)])
        self._queue, self._options = cl.CommandQueue(self._context), self.builds[0]

    def measure(self, job: str, source: str, samples: int, launches: int = 1) -> Any:
        """Verify a source, and if it seems wrong, verify it again without optimisation.

        After a loop with barriers, PoCL's optimiser may take one thread's guard for the whole
        block's. The unoptimised build is far slower, so it comes second. One launch shows as much
        as many, because threads take turns in a fixed order here.
        """
        for options in self.builds:
            self._options = options
            outcome = super().measure(job, source, samples)
            if outcome["status"] != Status.WRONG.value:
                break
        return outcome

    def bind(self, source: str, arrays: dict[str, Any]) -> Callable[[], None]:
        header = Path(__file__).with_name("opencl.h").read_text(encoding="utf-8")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = self._cl.Program(self._context, header + source)
            program.build(self._options, cache_dir=False)
        kernels = [(each, getattr(program, each.kernel)) for each in plan_in(source).calls]

        def call() -> None:
            cl, flags = self._cl, self._cl.mem_flags.COPY_HOST_PTR
            whole = {name: cl.Buffer(self._context, flags, hostbuf=a) for name, a in arrays.items()}
            inner = {name: buffer[INSIDE] for name, buffer in whole.items()}
            for each, kernel in kernels:
                sizes = [each.blocks * each.threads], [each.threads]
                buffers = (inner[place.array] for place in each.arguments)
                kernel(self._queue, *sizes, *buffers, *map(np.int32, each.sizes))
            for name, array in arrays.items():
                cl.enqueue_copy(self._queue, array, whole[name])

        return call

    def finish(self) -> None:
        self._queue.finish()

    def times_us(self, call: Callable[[], object], count: int, around: Around) -> list[float]:
        with around():
            start = time.perf_counter()
            call()
            return [1e6 * (time.perf_counter() - start)]
