"""Workers under another Python, one for each device. They see only the code that is carried.

A worker's module has a `Worker` that measures source code.
Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import logging
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from measure.carried import BUILT, recipe_under
from measure.cpus import available_cpus
from measure.discovery import Devices
from measure.pool import Failure, Pool
from measure.routes import ROUTES
from nltsp.codec import decode
from nltsp.outcome import Outcome

logger = logging.getLogger(__name__)

# The first launch of all also builds the vendor's launcher with a C++ compiler.
TIMEOUT_S = 120.0
MAX_COMPILERS = 32
# How many launches of a candidate are checked. A race may show in only one launch of ten.
FEW_LAUNCHES, MANY_LAUNCHES = 2, 64


class Workers:
    """One on each device, or on each that is `visible`. One that hangs or faults is replaced."""

    def __init__(
        self, devices: Devices, code: Path, timeout_s: float | None, visible: str = ""
    ) -> None:
        self.devices, self._timeout_s = devices, timeout_s or TIMEOUT_S
        self._compiler, self._built = devices.compiler(), code / BUILT
        self._at_once = min(available_cpus(), MAX_COMPILERS)
        self.batch_size = max(6, 2 * devices.count, self._at_once * bool(self._compiler))
        recipe = recipe_under(devices.python, f"{ROUTES[devices.kind].module}:Worker", code)
        chosen = {ROUTES[devices.kind].variable: visible} if visible else {}
        self._pool = Pool(replace(recipe, device=True, environment=chosen), devices.count, code)

    def measure(
        self,
        job: Path,
        sources: Sequence[str],
        samples: int = 5,
        deadline: float = math.inf,
        launches: int = FEW_LAUNCHES,
    ) -> Iterator[tuple[int, Outcome]]:
        """None starts after the deadline, and one that has started is let finish."""
        for at, result in self._results(job, sources, samples, deadline, launches):
            if isinstance(result, Failure):
                yield at, Outcome(result.status, self.devices.source, reason=result.reason)
            else:
                yield at, decode(Outcome, result)

    @contextmanager
    def adopted(self, parcels: Sequence[tuple[str, dict[str, bytes]]]) -> Iterator[None]:
        """Meanwhile these sources need no compiling: each comes with what `Compiler.taken` gave."""
        for source, files in parcels:
            assert self._compiler
            self._compiler.put(source, files, self._built)
        yield
        shutil.rmtree(self._built, ignore_errors=True)

    def peer_us(self, job: Path, operators: Sequence[str], samples: int) -> float | None:
        result = self._pool.call("peer", str(job), operators, samples, timeout_s=self._timeout_s)
        if isinstance(result, Failure):
            logger.warning("PyTorch's operator could not be timed: %s", result.reason)
            return None
        return float(result)

    def trials(self, packages: Sequence[Path], function: str) -> Iterator[tuple[int, Any]]:
        """On NPUs: each one's position, and the result or `Failure` of its `trial.function`."""
        return self._pool.map(
            "trial", [(str(each), function) for each in packages], self._timeout_s
        )

    def close(self) -> None:
        self._pool.close()

    def _results(
        self, job: Path, sources: Sequence[str], samples: int, deadline: float, launches: int
    ) -> Iterator[tuple[int, Any]]:
        """Compiling takes far longer than measuring, so all that is compiled is measured."""
        calls = [(str(job), source, samples, launches) for source in sources]
        if not self._compiler:
            yield from self._pool.map("measure", calls, self._timeout_s, deadline)
            return
        for start in range(0, len(sources), self._at_once):
            if time.monotonic() >= deadline:
                return
            wave = self._compiler.build_all(sources[start : start + self._at_once], self._built)
            built = dict(enumerate(wave, start))
            yield from ((at, each) for at, each in built.items() if isinstance(each, Failure))
            ready = [at for at, each in built.items() if not isinstance(each, Failure)]
            measured = self._pool.map("measure", [calls[at] for at in ready], self._timeout_s)
            yield from ((ready[number], result) for number, result in measured)
