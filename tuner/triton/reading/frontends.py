"""Where Triton's front end runs: in this process, or in a worker."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from measure.ascend.tools import Tools
from measure.workers.pool import Pool, WorkerSpec
from nltsp.cpus import available_cpus
from nltsp.outcome import Failure, Status
from nltsp.scratch import scratch_folder
from tuner.triton.reading import frontend
from tuner.triton.reading.frontend import Signature, described, reason_of

TIMEOUT_S = 120.0
MAX_WORKERS = 4

# A signature, and for Ascend's compiler the positions of the arguments that are aligned.
Request = tuple[Signature, tuple[int, ...] | None]


class FrontEnd(Protocol):
    def first_irs(self, function: Any, requests: Sequence[Request]) -> list[str | Failure]: ...


class OwnFrontEnd:
    """The front end of the Triton that this process has imported."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def first_irs(self, function: Any, requests: Sequence[Request]) -> list[str | Failure]:
        found: list[str | Failure] = []
        for signature, aligned in requests:
            try:
                found.append(frontend.first_ir(function, signature, self._backend, aligned))
            except Exception as error:  # The front end runs the user's code, which may raise any.
                found.append(Failure(Status.BUILD_ERROR, reason_of(error)))
        return found


class LastingPool:
    """A pool of workers that lasts until it is dropped, or the program ends."""

    def __init__(self, spec: WorkerSpec, size: int) -> None:
        stack = ExitStack()
        folder = stack.enter_context(scratch_folder())
        self._pool = stack.enter_context(closing(Pool(spec, size, folder)))
        weakref.finalize(self, _close_in_its_process, stack, os.getpid())

    def results(self, method: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        done = dict(self._pool.map(method, calls, TIMEOUT_S))
        return [done[at] for at in range(len(calls))]


def _close_in_its_process(stack: ExitStack, maker: int) -> None:
    if os.getpid() == maker:  # A fork, such as a data loader's, must leave the workers alone.
        stack.close()


class WorkerFrontEnd:
    """A front end in workers: this Python's Triton without its interpreter, or that of `tools`."""

    def __init__(self, backend: str, tools: Tools | None = None) -> None:
        spec = WorkerSpec(
            f"{Path(frontend.__file__)}:FrontEndWorker",
            (tools and str(tools.folder),),
            Status.BUILD_ERROR,
            environment={"TRITON_INTERPRET": "0"},
        )
        if tools:
            spec = replace(spec, python=(tools.python, "-I", "-S"), path=())
        self._backend, self._pool = backend, LastingPool(spec, min(available_cpus(), MAX_WORKERS))

    def first_irs(self, function: Any, requests: Sequence[Request]) -> list[str | Failure]:
        kernel = described(function)
        calls = [
            (kernel, (types, {at: described(v) for at, v in fixed.items()}), self._backend, aligned)
            for (types, fixed), aligned in requests
        ]
        return [
            replace(each, reason=each.reason.removeprefix("ValueError: "))
            if isinstance(each, Failure)
            else each
            for each in self._pool.results("first_ir", calls)
        ]
