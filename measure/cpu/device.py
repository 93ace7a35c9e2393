"""This machine's CPU as a device: build a batch in parallel, then time it while nothing builds."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from measure.checks.verify import KINDS
from measure.cpu.run import LibraryFile
from measure.cpu.workers import CpuWorkers
from nltsp.errors import TuningError
from nltsp.ir.program import Program
from nltsp.outcome import Failure, Outcome, Source
from nltsp.runtime.cpu.linking import BuiltLibrary

# The final race gets a good share of the time, because late trials seldom gain and finalists tie.
_CLOSING_S, _CLOSING_SHARE, _MAX_CLOSING_S = 1.2, 0.12, 8.0
_REBUILT = 6  # The most finalists that are built again for the race.
# Above these sizes, a trial's runs take longer than its build.
_LARGE_FLOPS, _LARGE_BYTES = 10**10, 64 << 20
# The least time limit for the harder inputs, whose references take longer than the kernel does.
_LEAST_CHECK_S = 120.0


def _checking_s(latency_us: float | None) -> float:
    """The time for one run of a kernel on each of the harder kinds of input."""
    return (len(KINDS) - 1) * 1e-6 * (latency_us or 0)


class CpuDevice:
    """Measures one of the workers' problems, the one with this `number`."""

    source = Source.MEASURED
    may_abandon = True

    def __init__(self, workers: CpuWorkers, number: int = 0) -> None:
        self._workers, self._number, problem = workers, number, workers.problems[number]
        self._builders = workers.builders
        self._run_timeout_s = workers.timeout_s or math.ceil(10 + problem.flops / 2e9)
        self._built: dict[Program, LibraryFile] = {}
        self._trials: dict[Program, Outcome] = {}
        self._large = problem.flops > _LARGE_FLOPS or problem.size_bytes > _LARGE_BYTES
        self.batch_size = max(12, 3 * workers.builders.count)

    def build_ahead(self, program: Program) -> None:
        self._workers.start()
        self._builders.build_ahead(program)

    def measure(
        self, programs: Sequence[Program], best_us: float | None, deadline: float
    ) -> Iterator[tuple[int, Outcome]]:
        # Part of the time is kept back, so that what has been built also gets to run.
        failures = self._build(programs, 0.8 * deadline + 0.2 * time.monotonic(), self._large)
        yield from failures.items()
        self._builders.wait_until_ready(deadline)
        for position, program in enumerate(programs):
            if program not in self._built or position in failures:
                continue
            result = self._run(
                "measure",
                self._built[program],
                best_us,
                timeout_s=self._run_timeout_s,
                deadline=deadline,
            )
            if result is None:
                return
            outcome = self._outcome(result)
            best_us = min(filter(None, (best_us, outcome.latency_us)), default=None)
            if outcome.latency_us is None or outcome.latency_us > 1.5 * (best_us or 0):
                self._built.pop(program).path.unlink()
            else:
                self._trials[program] = outcome
            yield position, outcome

    @staticmethod
    def closing_seconds(best_us: float, budget_s: float) -> float:
        share_s = 0 if math.isinf(budget_s) else min(_CLOSING_SHARE * budget_s, _MAX_CLOSING_S)
        racing_s = min(max(_CLOSING_S + 5e-6 * best_us, share_s), 0.15 * budget_s)
        return racing_s + _checking_s(best_us)

    def choose(self, finalists: Sequence[Program], seconds: float) -> dict[int, Outcome]:
        trial = self._trials.get(finalists[0])
        seconds -= _checking_s(trial.latency_us if trial else None)
        end = time.monotonic() + seconds
        if self._large and trial and trial.latency_us:
            # The trial verified the library that is exported, so a race is run only if time allows.
            runs = int((seconds - 0.5) * 1e6 / trial.latency_us)
            if runs <= 0:
                return {0: self._harder_failure(finalists[0]) or trial}
            return self._race(finalists[: max(runs - 2, 1)], end, end)
        return self._race(finalists, end, math.inf)

    def _race(
        self, finalists: Sequence[Program], end: float, deadline: float
    ) -> dict[int, Outcome]:
        failures = self._build(finalists[:_REBUILT], math.inf, self._large)
        order = [at for at, program in enumerate(finalists) if program in self._built]
        if len(order) > 1:
            left = max(end - time.monotonic(), 0.1)
            share = max(0.6 * left, left - _CLOSING_S)
            results = self._compare([finalists[at] for at in order], share, deadline)
            race = dict(zip(order, results, strict=False))
            failures |= {at: outcome for at, outcome in race.items() if not outcome.latency_us}
            order = sorted(race.keys() - failures, key=lambda at: race[at].latency_us or 0)
        # The winner is timed once more, because its time in the race may have been luck. This
        # time it is built, and verified, as the library that is exported.
        for at in order:
            if not self._built[finalists[at]].final:
                self._built.pop(finalists[at]).path.unlink()
            failed = self._build([finalists[at]], math.inf, final=True)
            rest = max(end - time.monotonic(), 0.05)
            (alone,) = failed.values() or self._compare([finalists[at]], rest, deadline)
            alone = (self._harder_failure(finalists[at]) if alone.latency_us else None) or alone
            if alone.latency_us:
                return failures | {at: alone}
            failures[at] = alone
        return failures

    def _harder_failure(self, program: Program) -> Outcome | None:
        self._builders.wait_until_ready()
        timeout_s = max(len(KINDS) * self._run_timeout_s, _LEAST_CHECK_S)
        result = self._run("check", self._built[program], timeout_s=timeout_s)
        return result and self._outcome(result)

    def survey(self, programs: Sequence[Program], rounds: int, seed: int) -> list[Outcome]:
        """Time programs for a dataset, so that their times compare: see `CpuRunner.survey`."""
        found = self._build(programs, math.inf, self._large)
        order = [at for at in range(len(programs)) if at not in found]
        built = [self._built[programs[at]] for at in order]
        self._builders.wait_until_ready()
        timeout_s = len(built) * self._run_timeout_s
        results = self._run("survey", built, rounds, seed, timeout_s=timeout_s)
        if isinstance(results, Failure):
            raise TuningError(f"a survey failed: {results.reason}")
        found |= dict(zip(order, results, strict=True))
        return [found[at] for at in range(len(programs))]

    def library(self, program: Program) -> BuiltLibrary:
        return self._built[program].read()

    def adopt(self, program: Program, library: BuiltLibrary) -> None:
        """Take a trial's library that was built elsewhere as this program's."""
        self._built[program] = built = LibraryFile(self._builders.new_path(), library.plan)
        built.path.write_bytes(library.content)

    def forget(self) -> None:
        """Delete every library that has been built."""
        while self._built:
            self._built.popitem()[1].path.unlink()

    def close(self) -> None:
        self._workers.close()

    def _build(
        self, programs: Sequence[Program], deadline: float, final: bool
    ) -> dict[int, Outcome]:
        """Build what is not built yet, and return the failures by position."""
        self._workers.start()
        jobs = [(at, program) for at, program in enumerate(programs) if program not in self._built]
        failures = {}
        for job, result in self._builders.build([each for _, each in jobs], final, deadline):
            at, program = jobs[job]
            if isinstance(result, Failure):
                failures[at] = self._outcome(result)
            else:
                self._built[program] = result
        return failures

    def _run(self, *call: object, timeout_s: float, deadline: float = math.inf) -> Any:
        runner = self._workers.start()
        return runner.call("call", self._number, *call, timeout_s=timeout_s, deadline=deadline)

    def _compare(self, programs: list[Program], seconds: float, deadline: float) -> list[Outcome]:
        built = [self._built[program] for program in programs]
        timeout_s = seconds + len(programs) * self._run_timeout_s
        if any(program not in self._trials for program in programs):
            deadline = math.inf
        self._builders.wait_until_ready()
        result = self._run("compare", built, seconds, timeout_s=timeout_s, deadline=deadline)
        if not isinstance(result, Failure):
            return list(result or (self._trials[program] for program in programs))
        if len(programs) == 1:
            return [self._outcome(result)]
        # One of the programs crashed or hung the worker, so each is run alone to find which.
        return [self._compare([each], seconds / len(programs), deadline)[0] for each in programs]

    def _outcome(self, result: Outcome | Failure) -> Outcome:
        if isinstance(result, Failure):
            return Outcome(result.status, self.source, reason=result.reason)
        return result


class CpuDevices:
    """The `DeviceGroup` of this machine's CPU."""

    def __init__(self, workers: CpuWorkers) -> None:
        self.workers = workers

    def device(self, number: int) -> CpuDevice:
        return CpuDevice(self.workers, number)

    def close(self) -> None:
        self.workers.close()
