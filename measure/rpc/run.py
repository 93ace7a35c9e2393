"""Verify and time libraries on one board, as `measure/cpu/run.py` does on this machine.

Times come from the board's clock. Outputs are sent back, and compared with the reference here.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from measure.checks.verify import Case, Problem
from measure.cpu.run import FINAL_SAMPLES, NUMPY_OFFSET, outcome_of, rounded, trial_us
from measure.rpc.board import Board, KernelError
from measure.timing import COLD_US, TURN_S, race_us
from nltsp.outcome import Outcome, Status
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.linking import BuiltLibrary
from nltsp.runtime.plan import Plan, size_bytes

_SETUP_S = 60.0


@dataclass(frozen=True)
class BoardJob:
    """What all the candidates of a problem share: their inputs, threads and time limit."""

    problem: Problem
    case: Case
    threads: int
    timeout_s: float

    @staticmethod
    def of(problem: Problem, threads: int, seed: int, timeout_s: float | None) -> "BoardJob":
        case = Case.first(problem, [tensor.empty() for tensor in problem.inputs], seed)
        return BoardJob(problem, case, threads, timeout_s or math.ceil(10 + problem.flops / 5e8))


@dataclass(frozen=True)
class _Loaded:
    """A kernel on the board: the agent's number for its function, and the time of its first run."""

    function: int
    first_us: float


class BoardRunner:
    def __init__(self, board: Board, job: BoardJob) -> None:
        self._board, self._job, self._problem = board, job, job.problem
        given = job.problem.inputs + job.problem.outputs
        self._given = {tensor.name: at for at, tensor in enumerate(given)}
        self._arrays = self._functions = 0
        self._started = False

    def measure(self, library: BuiltLibrary, best_us: float | None, seconds: float = 0) -> Outcome:
        """Verify a library and time it, for `seconds` if they are given, or else as a trial."""
        try:
            self._clear()
            kernel = self._load(library)
            outcome = outcome_of(self._job.case.verdict(self._outputs()))
            if outcome.status is not Status.OK:
                return outcome
            samples = partial(self._samples_us, kernel)
            if kernel.first_us < seconds * 1e6:
                return replace(outcome, times_us=rounded(samples(seconds, FINAL_SAMPLES)))
            return replace(outcome, times_us=rounded(trial_us(samples, kernel.first_us, best_us)))
        except KernelError as error:
            self._started = False
            return error.outcome

    def final(self, finalists: Sequence[BuiltLibrary], seconds: float) -> dict[int, Outcome]:
        """Race the finalists. By position, the outcomes of the winner and of any that failed first.

        The winner is verified and timed once more on its own, because its time in the race may have
        been luck.
        """
        end, found = time.monotonic() + seconds, {}
        share_s = max(0.6 * seconds, seconds - 1)
        for at in self._race(finalists, share_s) if finalists[1:] else range(len(finalists)):
            found[at] = self.measure(finalists[at], None, max(end - time.monotonic(), 0.05))
            if found[at].latency_us:
                found[at] = self._harder_failure(finalists[at]) or found[at]
            if found[at].latency_us:
                break
        return found

    def _harder_failure(self, library: BuiltLibrary) -> Outcome | None:
        inputs = [tensor.empty() for tensor in self._problem.inputs]

        def run() -> list[Array]:
            self._clear()
            self._send(inputs)
            self._load(library)
            return self._outputs()

        try:
            fault = self._job.case.harder_fault(inputs, run)
        except KernelError as error:
            return error.outcome
        finally:
            self._started = False
        return outcome_of(fault) if fault else None

    def _race(self, finalists: Sequence[BuiltLibrary], seconds: float) -> list[int]:
        """The finalists' positions, the fastest first.

        Only as many take part as time and memory allow. If one fails, all keep their order, and
        each gets its own verdict when it runs alone.
        """
        kernels: list[_Loaded] = []
        try:
            self._clear()
            start, room_bytes = time.monotonic(), self._board.free_bytes() / 2
            for library in finalists:
                room_bytes -= size_bytes(self._plan(library).own)
                if len(kernels) > 1 and (room_bytes < 0 or time.monotonic() > start + seconds / 3):
                    break
                kernels.append(self._load(library))
            rest_s = max(start + seconds - time.monotonic(), seconds / 3)
            times = race_us(kernels, rest_s, self._turns_us)
        except KernelError:
            self._started, times = False, []
        return [
            *sorted(range(len(times)), key=times.__getitem__),
            *range(len(times), len(finalists)),
        ]

    def _clear(self) -> None:
        """Leave the board with the inputs and outputs, and nothing of any kernel."""
        if not self._started:
            self._start()
        self._board.ask(f"keep {len(self._given)}", 0, _SETUP_S)
        self._arrays, self._functions = len(self._given), 0

    def _start(self) -> None:
        board, threads, big = self._board, self._job.threads, self._board.hardware.big_cpus
        board.restart()
        commands = []
        if threads <= len(big):
            commands.append(f"pin {_counted(big)}")
        if threads == len(big):
            commands.append("bind")
        commands += [f"array {tensor.size_bytes} {NUMPY_OFFSET}" for tensor in self._problem.inputs]
        commands += [f"array {tensor.size_bytes} 0" for tensor in self._problem.outputs]
        board.ask(" ".join(commands), 0, _SETUP_S)
        self._send(self._job.case.inputs)
        self._started = True

    def _send(self, inputs: Sequence[Array]) -> None:
        for at, array in enumerate(inputs):
            self._board.ask(f"input {at}", 0, _SETUP_S, array.tobytes())

    def _plan(self, library: BuiltLibrary) -> Plan:
        return library.plan.at(dict(self._problem.point))

    def _load(self, library: BuiltLibrary) -> _Loaded:
        """Upload a library, pack its constants, and run it once on poisoned arrays."""
        plan, path = self._plan(library), self._board.upload(library.content)
        own = plan.own
        numbers = self._given | {tensor.name: self._arrays + at for at, tensor in enumerate(own)}
        self._arrays += len(own)
        commands = [f"array {tensor.size_bytes} 0" for tensor in own]
        commands += [f"fill {numbers[t.name]} {_poison(t)}" for t in own + self._problem.outputs]
        for call in (calls := plan.setup + plan.calls):
            arrays = _counted([numbers[place.array] for place in call.arguments])
            given = f"{self._job.threads} {arrays} {_counted(call.sizes)}"
            commands.append(f"function {path} {call.kernel} {given}")
            commands.append(f"time {self._functions} 0 1")
            self._functions += 1
        first_us = self._times_us(commands, len(calls), self._job.timeout_s)[-1]
        return _Loaded(self._functions - 1, first_us)

    def _outputs(self) -> list[Array]:
        def fetched(tensor: Tensor) -> Array:
            raw = self._board.ask(f"output {self._given[tensor.name]}", tensor.size_bytes, _SETUP_S)
            return np.frombuffer(raw, tensor.dtype.numpy).reshape(tensor.shape)

        return [*map(fetched, self._problem.outputs)]

    def _samples_us(self, kernel: _Loaded, seconds: float, count: int) -> list[float]:
        times = self._times_us(
            [_time(kernel, seconds, count)], count, seconds + self._job.timeout_s
        )
        return [*filter(None, times)]

    def _turns_us(self, kernels: Sequence[_Loaded]) -> list[float]:
        """Time one turn of each kernel, in one message, so that the board never idles between."""
        commands, counted = [], []
        for kernel in kernels:
            if kernel.first_us <= COLD_US:
                commands.append(_time(kernel, TURN_S / 3, 1))  # a warm-up
            counted.append(len(commands))
            commands.append(_time(kernel, TURN_S, 1))
        times = self._times_us(commands, len(commands), len(commands) * self._job.timeout_s)
        return [times[at] for at in counted]

    def _times_us(self, commands: list[str], count: int, timeout_s: float) -> list[float]:
        answer = self._board.ask(" ".join(commands), 8 * count, timeout_s)
        return [*map(float, np.frombuffer(answer, "<f8"))]


def _time(kernel: _Loaded, seconds: float, count: int) -> str:
    return f"time {kernel.function} {seconds * 1e6:.0f} {count}"


def _counted(numbers: Sequence[int]) -> str:
    return " ".join(map(str, [len(numbers), *numbers]))


def _poison(tensor: Tensor) -> int:
    """The byte that fills a tensor as `poison` would. All ones is a NaN in every float type."""
    return 0xFF if tensor.dtype.is_float else 0xA5
