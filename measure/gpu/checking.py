"""What every worker for GPU source does: run it on fenced arrays, judge it, and time it.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from measure.arrays import Array, Tensor
from measure.compare import poison
from measure.gpu.launches import Launches
from measure.job import Job, cases_of
from nltsp.codec import encode
from nltsp.outcome import Outcome, Source, Status, Verified

# On either side of each array. Its bytes are NaNs, so a stray read shows as a stray write does.
MARGIN_BYTES, _MARK = 4096, 0xFF


class Checker(ABC):
    """Its methods take and return builtins. A fault raises, and the process is then of no use."""

    source: Source
    _folder = ""

    @abstractmethod
    def upload(self, raw: Array) -> Any: ...

    @abstractmethod
    def download(self, array: Any) -> Array: ...

    @abstractmethod
    def bind(self, source: str, arrays: dict[str, Any]) -> Callable[[], None]:
        """A call of the source's kernels, on what lies between these arrays' margins."""

    @abstractmethod
    def times_us(self, call: Callable[[], object], samples: int) -> list[float]: ...

    def measure(self, job: str, source: str, samples: int, launches: int = 1) -> Any:
        """The outcome, as JSON values. With no samples, it has no times."""
        table = Launches.of(source)
        for folder in cases_of(job):
            self.load(folder)
            written = {t.name: self.upload(_fenced(t)) for t in table.outputs + table.scratch}
            call = self.bind(source, self.inputs | written)
            call()
            verdict = self._verdict(table, {k: self.download(v) for k, v in written.items()})
            if isinstance(verdict, str):
                self._folder = ""  # It may have spoilt its inputs.
                return encode(Outcome(Status.WRONG, self.source, reason=verdict))
            error = verdict
        times = tuple(float(f"{us:.5g}") for us in self.times_us(call, samples)) if samples else ()
        verified = Verified.DEVICE if self.source is Source.MEASURED else Verified.INTERPRETER
        return encode(Outcome(Status.OK, self.source, times, verified, error))

    def load(self, folder: str) -> None:
        if folder != self._folder:
            self._folder, self.job = folder, Job(Path(folder))
            self.inputs = {
                tensor.name: self.upload(_fenced(tensor, self.job.values(at)))
                for at, tensor in enumerate(self.job.inputs)
            }

    def _verdict(self, launches: Launches, written: dict[str, Array]) -> float | str:
        for raw in written.values():
            if (raw[:MARGIN_BYTES] != _MARK).any() or (raw[-MARGIN_BYTES:] != _MARK).any():
                return "it writes outside its arrays"
        return self.job.judge([_inside(written[t.name], t) for t in launches.outputs], None)


def _fenced(tensor: Tensor, values: Array | None = None) -> Array:
    raw = np.full(tensor.size_bytes + 2 * MARGIN_BYTES, _MARK, np.uint8)
    if values is not None:
        _inside(raw, tensor)[...] = values
    elif "float" not in tensor.dtype:
        poison(_inside(raw, tensor))
    return raw


def _inside(raw: Array, tensor: Tensor) -> Array:
    return raw[MARGIN_BYTES:-MARGIN_BYTES].view(tensor.dtype).reshape(tensor.shape)
