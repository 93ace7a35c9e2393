"""Workers under another Python, one for each device. They see only the carried code.

Each kind of device names its worker's class in `routes.py`. That class measures source code.
Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import logging
import math
import shutil
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from measure.workers.carried import BUILT, spec_under
from measure.workers.device_queue import DeviceCall, DeviceQueue, finished
from measure.workers.discovery import Devices
from measure.workers.pool import Pool
from measure.workers.routes import ROUTES
from nltsp.codec import decode
from nltsp.cpus import available_cpus
from nltsp.outcome import Failure, Outcome

logger = logging.getLogger(__name__)

# The very first launch also builds the vendor's launcher with a C++ compiler.
TIMEOUT_S = 120.0
MAX_COMPILERS = 32
_SAMPLES = 5
# How many launches of a candidate are checked. A race may show in only one launch of ten.
FEW_LAUNCHES, MANY_LAUNCHES = 2, 64


def device_pools(devices: Devices, code: Path, visible: str = "") -> list[Pool]:
    """A pool of one worker for each device. `visible` restricts the devices that workers see."""
    spec = spec_under(devices.python, ROUTES[devices.kind].worker, code)
    chosen = {ROUTES[devices.kind].variable: visible} if visible else {}
    spec = replace(spec, device=True, environment=chosen)
    return [Pool(spec, 1, code, number) for number in range(devices.count)]


class Workers:
    """The workers that measure source code on devices, and the compilers that feed them.

    There is a worker on each device, unless other `pools` are given. A worker that hangs or faults
    is replaced. GPU source is compiled on all cores, or by the given number of `compilers`.
    `backlog` is how many trials keep them all busy.
    """

    def __init__(
        self,
        devices: Devices,
        code: Path,
        timeout_s: float | None,
        pools: Sequence[Pool] = (),
        compilers: int = 0,
    ) -> None:
        self.devices, self._timeout_s = devices, timeout_s or TIMEOUT_S
        self._compiler, self._built = devices.compiler(), code / BUILT
        # A worker needs a core, to keep ahead of the launches that it times.
        compilers = compilers or min(max(available_cpus() - devices.count, 2), MAX_COMPILERS)
        if not self._compiler:
            compilers = 0
        self.batch_size = max(6, 2 * devices.count, compilers)
        self.backlog = self.batch_size + devices.count if compilers else 0
        self._device_queue = DeviceQueue(pools or device_pools(devices, code), compilers)

    def measure(
        self,
        job: Path,
        sources: Sequence[str],
        samples: int = _SAMPLES,
        deadline: float = math.inf,
        launches: int = FEW_LAUNCHES,
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Yield each source's outcome.

        No trial starts after the deadline, and none is cut short.
        """
        calls = [self._measuring(job, source, samples, launches) for source in sources]
        return ((at, self.outcome(result)) for at, result in self._results(calls, deadline))

    def begin(self, job: Path, source: str) -> Future[Any]:
        """Start a trial in the background, at a lower priority than those that are waited for."""
        return self._device_queue.submit(self._measuring(job, source, _SAMPLES, FEW_LAUNCHES), True)

    def outcome(self, result: Any) -> Outcome:
        """The outcome that a trial's raw result stands for."""
        if isinstance(result, Failure):
            return Outcome(result.status, self.devices.source, reason=result.reason)
        return decode(Outcome, result)

    @contextmanager
    def adopted(self, binaries: Sequence[tuple[str, dict[str, bytes]]]) -> Iterator[None]:
        """Use prebuilt binaries in this block.

        Each is a source and its `GpuCompiler.taken` files.
        """
        for source, files in binaries:
            assert self._compiler
            self._compiler.put(source, files, self._built)
        yield
        shutil.rmtree(self._built, ignore_errors=True)

    def peer_us(self, job: Path, operators: Sequence[str], samples: int) -> list[float]:
        """The times of PyTorch's operators, or [] on a failure.

        Its libraries can be slow to load.
        """
        call = DeviceCall("peer", (str(job), operators, samples), max(self._timeout_s, TIMEOUT_S))
        if isinstance(result := self._device_queue.submit(call).result(), Failure):
            logger.warning("PyTorch's operator could not be timed: %s", result.reason)
            return []
        return list(result)

    def trials(
        self, packages: Sequence[Path], function: str, kernels: int = 1
    ) -> Iterator[tuple[int, Any]]:
        """Run each package's `trial.function` on NPUs. Yields positions, and results or failures.

        Each call may take one candidate's timeout for each of the `kernels` that it compiles.
        """
        timeout_s = self._timeout_s * max(kernels, 1)
        calls = [
            DeviceCall("trial", (str(p), function, MANY_LAUNCHES), timeout_s) for p in packages
        ]
        return self._results(calls, math.inf)

    def close(self) -> None:
        self._device_queue.close()

    def _measuring(self, job: Path, source: str, samples: int, launches: int) -> DeviceCall:
        build = partial(self._compiler.build, source, self._built) if self._compiler else None
        return DeviceCall("measure", (str(job), source, samples, launches), self._timeout_s, build)

    def _results(self, calls: Sequence[DeviceCall], deadline: float) -> Iterator[tuple[int, Any]]:
        if time.monotonic() >= deadline:
            return
        positions = {self._device_queue.submit(call): at for at, call in enumerate(calls)}
        try:
            yield from finished(positions, deadline)
        finally:
            for future in positions:
                future.cancel()
