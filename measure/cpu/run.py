"""Verify and time compiled programs. This runs in the timing worker, which loads no compiler."""

import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from measure.checks.compare import poison
from measure.checks.verify import Case, Problem
from measure.cpu.memory import Ring, Spares, fenced, protect
from measure.timing import Call, race_us, sample_us, samples_us, survey_us
from nltsp.outcome import Outcome, Source, Status, Verified
from nltsp.runtime.arrays import Array
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.library import Addresses, Library
from nltsp.runtime.cpu.linking import BuiltLibrary
from nltsp.runtime.plan import Plan, arrays_of, size_bytes

_CONTENDING, _HOPELESS = 1.12, 3  # times the best so far
_WARM_UP_S = 0.003
CLOSE_LOOK, _GLANCE = (0.02, 7), (0.006, 3)  # seconds and samples
# A call this long needs no warm-up, so its first run counts.
_LONG_US = 200_000
# Where in a cache line a large numpy array starts. Vector loads from it straddle two lines.
NUMPY_OFFSET = 16
_RACE_BYTES = CACHED_BYTES = 512 << 20
FINAL_SAMPLES = 30


@dataclass(frozen=True)
class LibraryFile:
    """A built library on disk. A `final` one was built for export, and not only for a trial."""

    path: Path
    plan: Plan
    final: bool = False

    def read(self) -> BuiltLibrary:
        return BuiltLibrary(self.path.read_bytes(), self.plan)

    def take(self) -> BuiltLibrary:
        """Read the library, and delete its file."""
        library = self.read()
        self.path.unlink()
        return library


class Runners:
    """The timing worker. It has a runner for each problem, and caches those last used."""

    def __init__(
        self, problems: Sequence[Problem], runtime: Path, threads: int, seed: int, cold_bytes: int
    ) -> None:
        # Every library that is loaded after it uses this one's count of threads.
        self._runtime = Handle(runtime, os.RTLD_GLOBAL)
        self._runtime.threads = threads
        ring = Ring(cold_bytes) if cold_bytes else None
        self._problems, self._shared = problems, (seed, Spares(), ring, self._runtime)
        # With one problem, a fault of its reference is the whole run's, and shows at once.
        self._kept = {0: CpuRunner(problems[0], *self._shared)} if len(problems) == 1 else {}

    def call(self, number: int, method: str, *arguments: Any) -> Any:
        runner = self._kept.pop(number, None) or CpuRunner(self._problems[number], *self._shared)
        # A reference in float64 may take twice the room of the arrays.
        while 3 * sum(self._problems[at].size_bytes for at in self._kept) > CACHED_BYTES:
            del self._kept[next(iter(self._kept))]
        self._kept[number] = runner
        return getattr(runner, method)(*arguments)


class CpuRunner:
    """Verifies and times one workload's candidates, which share its arrays and its reference."""

    def __init__(
        self, problem: Problem, seed: int, spares: Spares, ring: Ring | None, runtime: Handle
    ) -> None:
        self._problem, self._spares, self._runtime = problem, spares, runtime
        self._ring = ring if problem.cold else None
        self._arrays = {t.name: fenced(t, NUMPY_OFFSET) for t in problem.inputs}
        self._arrays |= {t.name: fenced(t) for t in problem.outputs}
        inputs = [self._arrays[tensor.name] for tensor in problem.inputs]
        self._case = Case.first(problem, inputs, seed, alone=problem.as_written is not None)
        self._allow(mmap.PROT_READ)

    def measure(self, built: LibraryFile, best_us: float | None) -> Outcome:
        with self._loaded(built) as library:
            call = self._raw_call(library)
            first_us, outcome = self._verify(call)
            if outcome.status is not Status.OK:
                return outcome
            call = self._cold_call(library, self._ring) if self._ring else call
            times = trial_us(partial(samples_us, call), first_us, best_us)
            return replace(outcome, times_us=rounded(times))

    def compare(self, finalists: Sequence[LibraryFile], seconds: float) -> list[Outcome]:
        """Verify each finalist again, and race those that pass, called as a user calls them.

        Only as many take part as time and memory allow, so the result may be shorter than
        `finalists`.
        """
        start, held_bytes = time.monotonic(), 0
        with ExitStack() as stack:
            outcomes, calls = list[Outcome](), dict[int, Call]()
            for at, built in enumerate(finalists):
                held_bytes += size_bytes(built.plan.at(dict(self._problem.point)).own)
                if at > 1 and (time.monotonic() > start + seconds / 4 or held_bytes > _RACE_BYTES):
                    break
                library = stack.enter_context(self._loaded(built))
                first_us, outcome = self._verify(self._raw_call(library))
                outcomes.append(outcome)
                if outcome.status is Status.OK:
                    outcomes[at] = replace(outcome, times_us=rounded([first_us]))
                    calls[at] = self._users_call(library)
            firsts = [outcomes[at].times_us[0] for at in calls]
            if not calls or (min(firsts) >= _LONG_US and 2 * sum(firsts) >= seconds * 1e6):
                return outcomes
            for call in calls.values() if min(firsts) < _LONG_US else ():
                call()  # The first call is slow, because it touches new pages.
            rest = max(start + seconds - time.monotonic(), seconds / 3)
            if len(calls) > 1:
                times = [[time_us] for time_us in race_us([*calls.values()], rest)]
            else:
                times = [samples_us(call, rest, FINAL_SAMPLES) for call in calls.values()]
        for at, samples in zip(calls, times, strict=True):
            outcomes[at] = replace(outcomes[at], times_us=rounded(samples))
        return outcomes

    def check(self, built: LibraryFile) -> Outcome | None:
        """The library's failure on one of the harder kinds of input, or None."""
        outputs = [self._arrays[tensor.name] for tensor in self._problem.outputs]

        def run() -> list[Array]:
            for output in outputs:
                poison(output)
            self._raw_call(library)()
            return outputs

        self._allow(mmap.PROT_READ | mmap.PROT_WRITE)
        with self._loaded(built) as library:
            fault = self._case.harder_fault(self._case.inputs, run)
        self._case.fill()
        self._allow(mmap.PROT_READ)
        return outcome_of(fault) if fault else None

    def _allow(self, access: int) -> None:
        for array in self._case.inputs:
            protect(array.ctypes.data, array.nbytes, access)

    def survey(self, programs: Sequence[LibraryFile], rounds: int, seed: int) -> list[Outcome]:
        """Verify each program, and then time those that pass as `survey_us` does."""
        with ExitStack() as stack:
            libraries = [stack.enter_context(self._loaded(built)) for built in programs]
            outcomes = [self._verify(self._raw_call(library))[1] for library in libraries]
            right = [at for at, outcome in enumerate(outcomes) if outcome.status is Status.OK]
            # The packed arrays now hold another program's weights, which does not affect the times.
            calls = [
                self._cold_call(each, self._ring) if self._ring else self._raw_call(each, False)
                for each in (libraries[at] for at in right)
            ]
            for at, times in zip(right, survey_us(calls, rounds, seed), strict=True):
                outcomes[at] = replace(outcomes[at], times_us=rounded(times))
        return outcomes

    @contextmanager
    def _loaded(self, built: LibraryFile) -> Iterator[Library]:
        plan = built.plan.at(dict(self._problem.point))
        plan = replace(plan, inputs=self._problem.inputs, outputs=self._problem.outputs)
        yield Library(Handle(built.path), plan, self._runtime)

    def _raw_call(self, library: Library, fill: bool = True) -> Call:
        """A call without the checks of a user's call. With `fill`, the weights are packed first."""
        own = self._own(library)
        if fill:
            for array in own.values():
                poison(array)
            library.pack(self._arrays | own)
        return library.bound(library.plan.calls, Addresses(self._arrays | own))

    def _cold_call(self, library: Library, ring: Ring) -> Call:
        """A call that reads its weights from a new place each time. Its results mean nothing."""
        plan, addresses = library.plan, Addresses(arrays := self._arrays | self._own(library))
        weights = {*self._problem.constants, *(tensor.name for tensor in plan.weights)}
        moving = [(addresses.slots[n], arrays[n]) for n in arrays_of(plan.calls) if n in weights]
        table, run = addresses.table, library.bound(plan.calls, addresses)

        def call() -> None:
            for at, array in moving:
                table[at] = ring.place(array)
            run()

        return call

    def _own(self, library: Library) -> dict[str, Array]:
        """The weights and scratch, each between guard pages, which one arena would not have."""
        return {tensor.name: self._spares.take(tensor) for tensor in library.plan.own}

    def _users_call(self, library: Library) -> Call:
        """What `kernel.prepare(w)` returns, with its checks and its fresh output."""
        problem = self._problem
        fixed = {name: self._arrays[name] for name in problem.constants}
        run = Callee(library).bind(fixed)
        return partial(run, *(self._arrays[t.name] for t in problem.inputs if t.name not in fixed))

    def _verify(self, call: Call) -> tuple[float, Outcome]:
        outputs = [self._arrays[tensor.name] for tensor in self._problem.outputs]
        for output in outputs:
            poison(output)
        return sample_us(call, 0), outcome_of(self._case.verdict(outputs))


def outcome_of(verdict: float | str) -> Outcome:
    """The outcome, without times, of a verdict: an error, or the reason that a result is wrong."""
    if isinstance(verdict, str):
        return Outcome(Status.WRONG, Source.MEASURED, reason=verdict)
    return Outcome(Status.OK, Source.MEASURED, (), Verified.DEVICE, verdict)


def trial_us(
    samples: Callable[[float, int], list[float]], first_us: float, best_us: float | None
) -> list[float]:
    """Time a trial. The further a kernel is behind the best, the less it is timed.

    `samples` takes seconds and a count, as `samples_us` does.
    """
    if first_us > _LONG_US:
        return [first_us]
    times = samples(_WARM_UP_S, 1)
    behind = min(first_us, times[0]) / best_us if best_us else 0
    if behind >= _HOPELESS:
        return times
    return samples(*(CLOSE_LOOK if behind < _CONTENDING else _GLANCE))


def rounded(times_us: list[float]) -> tuple[float, ...]:
    return tuple(float(f"{time_us:.5g}") for time_us in times_us)
