"""Processes that each work on one workload at a time, and take turns on the GPU.

A search is one Python thread, which can feed only a few compilers. So each lane searches and
compiles for itself. Its calls of the GPU and its results go to the parent, through a socket in a
private folder. The parent has the only worker on each GPU, so no launch disturbs another's timing.
"""

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

from measure.workers.carried import carry_code
from measure.workers.device_queue import DeviceCall, DeviceQueue
from measure.workers.discovery import Devices
from measure.workers.pool import Pool, WorkerSpec
from measure.workers.remote import Workers, device_pools
from nltsp.cost.models.files import open_model
from nltsp.cpus import available_cpus
from nltsp.ir.target import Target
from scripts.bench.gpu.results import Results
from scripts.bench.gpu.tasks import TaskContext

_TIMEOUT_S, _MEMORY_BYTES = 30.0, 16 << 30


class _Parent(BaseManager):
    results: Callable[[], Results]
    pool: Callable[[], Pool]


class _ParentPool:
    """The parent's workers as a lane sees them: a pool that the lane neither starts nor ends."""

    def __init__(self, device_queue: DeviceQueue) -> None:
        self._device_queue = device_queue

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        return self._device_queue.submit(DeviceCall(method, arguments, timeout_s)).result()

    def wait_until_ready(self) -> None:
        pass


@contextmanager
def open_lanes(
    count: int, target: Target, devices: Devices, results: Results, folder: Path, seed: int
) -> Iterator[Pool]:
    """Open a pool in which each worker is a `Lane`."""
    carry_code(folder)
    with closing(DeviceQueue(device_pools(devices, folder), builders=0)) as device_queue:
        _Parent.register("results", lambda: results)
        _Parent.register("pool", lambda: _ParentPool(device_queue))
        server = _Parent(authkey=(key := os.urandom(32))).get_server()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        compilers = max(available_cpus() // count, 1)
        arguments = server.address, key, target, devices, folder, seed, compilers
        worker_spec = WorkerSpec(
            f"{__name__}:Lane",
            arguments,
            memory_bytes=_MEMORY_BYTES,
            growth_bytes=_MEMORY_BYTES // 2,
        )
        with closing(Pool(worker_spec, count, folder)) as lanes:
            yield lanes


class Lane:
    def __init__(
        self,
        address: str,
        key: bytes,
        target: Target,
        devices: Devices,
        folder: Path,
        seed: int,
        compilers: int,
    ) -> None:
        _Parent.register("results")
        _Parent.register("pool")
        (parent := _Parent(address, key)).connect()
        workers = Workers(devices, folder, _TIMEOUT_S, [parent.pool()] * devices.count, compilers)
        self._context = TaskContext(target, workers, parent.results(), folder, seed)
        logging.getLogger().addHandler(WarningRecorder(self._context.results))
        open_model("pretrained", target, seed)  # torch is imported while the GPU's worker starts.

    def run(self, task: Callable[..., None], spec: str, deadline: float, *arguments: Any) -> bool:
        """Run a task, unless the deadline has passed. Returns whether it was run."""
        if is_in_time := time.monotonic() < deadline:
            with guarded(self._context.results, spec):
                task(self._context, spec, deadline, *arguments)
        return is_in_time


@contextmanager
def guarded(results: Results, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Time on a GPU is scarce, so the others go on.
        reason = f"{type(error).__name__}: {error}"
        results.add_failure(name, reason, traceback=traceback.format_exc())


class WarningRecorder(logging.Handler):
    """A log handler that puts warnings into the summary."""

    def __init__(self, results: Results) -> None:
        super().__init__(logging.WARNING)
        self._results = results

    def emit(self, record: logging.LogRecord) -> None:
        self._results.note(" ".join(record.getMessage().split()))
