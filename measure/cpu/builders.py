"""The processes that compile programs for a CPU, and the libraries that are linked from those."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from measure.cpu.run import LibraryFile
from measure.workers.pool import Pool, WorkerSpec
from nltsp.cache.entries import users_cache
from nltsp.cpus import available_cpus
from nltsp.errors import TuningError
from nltsp.ir.program import Program
from nltsp.outcome import Failure, Status
from nltsp.runtime.cpu.linking import link, linked
from nltsp.runtime.cpu.toolchain import Runtime, Toolchain
from nltsp.runtime.plan import Plan

MAX_BUILDERS = 8
_BUILD_TIMEOUT_S = 30.0
# TVM imports these if it can, which takes three quarters of its start-up.
UNWANTED = ("torch", "ml_dtypes")


class Builders:
    """A pool of build workers, which keep their files in `folder`.

    They start with `start`, or when they are first needed. What goes into a `library` is cached,
    so that a later run may not need them at all. `timeout_s` can only raise the limit of a build.
    """

    def __init__(
        self, chip: str, folder: Path, timeout_s: float | None, toolchain: Toolchain | None = None
    ) -> None:
        self.folder, self.count = folder, min(available_cpus(), MAX_BUILDERS)
        self._chip, self._cache = chip, users_cache()
        self.runtime = self._runtime(toolchain or Toolchain.native())
        self._timeout_s = max(timeout_s or 0, _BUILD_TIMEOUT_S)
        self._compiled: dict[Program, Plan] = {}
        self._libraries = 0
        self._pool: Pool | None = None
        # The programs that are to be built ahead, the libraries of those that are, and who does it.
        self._waiting, self._ready = deque[tuple[Program, Path]](), dict[Program, LibraryFile]()
        self._thread, self._ahead = ThreadPoolExecutor(1), list[Future[None]]()

    def start(self) -> Pool:
        if self._pool is None:
            arguments, handler = (
                (self._chip, self.runtime, self.folder),
                "measure.cpu.build:CpuBuilder",
            )
            spec = WorkerSpec(handler, arguments, Status.BUILD_ERROR, blocked=UNWANTED)
            self._pool = Pool(spec, self.count, self.folder)
        return self._pool

    def build_ahead(self, program: Program) -> None:
        """Begin to build a trial's library, while the caller goes on with other work."""
        self._waiting.append((program, self.new_path()))
        self._ahead.append(self._thread.submit(self._build_the_waiting, self.start()))

    def build(
        self, programs: Sequence[Program], final: bool, deadline: float = math.inf
    ) -> Iterator[tuple[int, LibraryFile | Failure]]:
        """Yield each program's position and library as it finishes. See `CpuBuilder.build`."""
        self._catch_up()
        places = []
        for at, program in enumerate(programs):
            if not final and program in self._ready:
                yield at, self._ready.pop(program)
            else:
                places.append(at)
        calls = [(programs[at], self.new_path(), final) for at in places]
        for at, result in self._map("build", calls, deadline):
            has_failed = isinstance(result, Failure)
            yield places[at], result if has_failed else LibraryFile(calls[at][1], result, final)

    def compiled(self, programs: Sequence[Program]) -> list[Plan]:
        """Compile programs to object files, reusing those of trials, and return their plans."""
        self._catch_up()
        machine, new = (self._chip, self.runtime.toolchain.triple), []
        for program in (each for each in dict.fromkeys(programs) if each not in self._compiled):
            if kept := self._cache.get(key := ("objects", machine, repr(program))):
                self._take(program, *kept)
            else:
                new.append((key, program))
        for at, result in self._map("objects", [(program,) for _, program in new], math.inf):
            if isinstance(result, Failure):
                raise TuningError(f"a kernel could not be built: {result.reason}")
            self._cache.put(new[at][0], result)
            self._take(new[at][1], *result)
        return [self._compiled[program] for program in programs]

    def library(self, programs: Sequence[Program]) -> tuple[bytes, list[Plan]]:
        """One library of all these programs, and the plan by which to call each."""
        plans, path = self.compiled(programs), self.folder / "network.so"

        def content() -> bytes:
            link(plans, self.folder, self.runtime, path)
            return path.read_bytes()

        key = "library", self._chip, self.runtime.toolchain.identity, plans
        return self._cache.kept(key, content), [linked(plan, at) for at, plan in enumerate(plans)]

    def new_path(self) -> Path:
        """A new path for a library, because the loader takes two of one path for the same."""
        self._libraries += 1
        return self.folder / f"{self._libraries}.so"

    def wait_until_ready(self, deadline: float = math.inf) -> None:
        """Return once no worker uses a core."""
        self._catch_up()
        if self._pool:
            self._pool.wait_until_ready(deadline)

    def close(self) -> None:
        if self._pool and not all(each.done() for each in self._ahead):
            self._pool.interrupt()
        self._thread.shutdown(cancel_futures=True)
        if self._pool:
            self._pool.close()

    def _runtime(self, toolchain: Toolchain) -> Runtime:
        def files() -> dict[str, bytes]:
            Runtime.compile(self.folder, toolchain)
            return {path.name: path.read_bytes() for path in self.folder.glob("runtime.*")}

        self._write(self._cache.kept(("runtime", toolchain.identity), files))
        return Runtime.within(self.folder, toolchain)

    def _take(self, program: Program, plan: Plan, objects: dict[str, bytes]) -> None:
        self._write(objects)
        self._compiled[program] = plan

    def _write(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            if not (path := self.folder / name).exists():
                (draft := path.with_name(f"{name}.draft")).write_bytes(content)
                draft.replace(path)

    def _map(
        self, method: str, calls: Sequence[tuple[Any, ...]], deadline: float
    ) -> Iterable[tuple[int, Any]]:
        return self.start().map(method, calls, self._timeout_s, deadline) if calls else ()

    def _build_the_waiting(self, pool: Pool) -> None:
        """A program that fails here is built again when it is asked for, and fails then."""
        calls = [(*self._waiting.popleft(), False) for _ in range(len(self._waiting))]
        for at, result in pool.map("build", calls, self._timeout_s) if calls else ():
            if not isinstance(result, Failure):
                self._ready[calls[at][0]] = LibraryFile(calls[at][1], result)

    def _catch_up(self) -> None:
        while self._ahead:
            self._ahead[0].result()
            del self._ahead[0]
