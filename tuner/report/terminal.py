"""What a person sees of a run: progress on standard error, then a summary or one JSON object."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from measure.workers.bundle import results_path
from nltsp.outcome import Source
from nltsp.records.record import Record
from nltsp.runtime.gpu.compilers import TRITON_SOURCE
from tuner.backends.kinds import backend_of
from tuner.report.chart import figure
from tuner.report.facts import Facts, Rows, TaskFacts
from tuner.report.results import Baseline, Effort, KernelResult, SearchResult, shown
from tuner.search.budget import Budget
from tuner.workloads.workload import Workload

_LINE_EVERY_S = 5.0
_SOURCES = {
    Source.MEASURED: "measured",
    Source.ESTIMATED: "estimated, not measured",
}


class RunObserver(Protocol):
    def trial(self, budget: Budget, best_us: float | None, source: Source, flops: int) -> None:
        """A trial has ended. `source` says how the best time so far was found."""

    def stage(self, doing: str) -> None:
        """The run begins something other than a trial."""


@contextmanager
def progress(errors: Console) -> Iterator[RunObserver]:
    """A live bar on a terminal. Elsewhere a plain line for each real gain, and now and then."""
    if not errors.is_terminal:
        yield _PlainLines(errors)
        return
    columns = BarColumn(24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It is redrawn between trials only: a thread that drew it would disturb the timing.
    with Progress(*columns, console=errors, transient=True, auto_refresh=False) as bar:
        yield _LiveBar(bar)


class _LiveBar:
    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("starting", total=None)

    def trial(self, budget: Budget, best_us: float | None, source: Source, flops: int) -> None:
        self._bar.update(self._task, total=1, completed=budget.progress)
        self.stage(_status(budget, best_us, source, flops))

    def stage(self, doing: str) -> None:
        self._bar.update(self._task, description=doing, refresh=True)


class _PlainLines:
    def __init__(self, errors: Console) -> None:
        self._errors, self._shown_at, self._shown_us = errors, time.monotonic(), float("inf")

    def trial(self, budget: Budget, best_us: float | None, source: Source, flops: int) -> None:
        has_gained = (best_us or self._shown_us) < 0.97 * self._shown_us
        if has_gained or time.monotonic() > self._shown_at + _LINE_EVERY_S:
            self._shown_at, self._shown_us = time.monotonic(), best_us or self._shown_us
            status = _status(budget, best_us, source, flops)
            self._errors.print(f"{self._shown_at - budget.start:5.1f} s  {status}")

    def stage(self, doing: str) -> None:
        """A log has only the trials."""


def _status(budget: Budget, best_us: float | None, source: Source, flops: int) -> str:
    best = f", best {speed(best_us, flops)} {source}" if best_us else ""
    return counted(budget.used_trials, "trial") + best


def facts(result: KernelResult, baseline: Baseline | None, budget: Budget) -> Facts:
    seconds, outcome = budget.spent_s, result.record.outcome
    backend, effort = backend_of(result.target.kind), result.effort
    rows = [] if result.workload.ranges else [("winner", _with_decisions(result.record))]
    if result.findings[-1].is_default and effort.trials > 1 and rows:
        rows.append(("", "This is the default schedule: nothing that was tried beat it."))
    error = "" if outcome.max_error is None else f", max error {outcome.max_error:.1e}"
    ending = f"; {stopped}" if effort.trials and (stopped := result.findings[-1].stopped) else ""
    checks = backend.checks(result.anchors[-1].problem, result.target, outcome)
    rows += [
        *_schedule_rows(result),
        *_time_rows(result, baseline),
        ("verified", checks + error),
        ("search", f"{work(effort)}, in {seconds:.1f} s{ending}"),
        failure_row(effort),
        *_file_rows(result),
    ]
    peers = {
        "PyTorch on this CPU": baseline and baseline.latency_us,
        "PyTorch on this GPU": (peer := result.findings[-1].peer) and peer.exact_us,
        "PyTorch on this GPU, with TF32 as it comes": peer and peer.usual_us,
    }
    tasks = [*map(task_facts, range(len(result.anchors)), result.anchors, result.findings)]
    known = {name: us for name, us in peers.items() if us}
    return Facts(result.workload.spec, result.target, rows, tasks, budget.started, known)


def _schedule_rows(result: KernelResult) -> Iterator[tuple[str, str]]:
    for at, schedule in enumerate(result.schedules if result.workload.ranges else ()):
        record = schedule.finalists[0].record
        yield "" if at else "sizes", f"{schedule.condition or 'all'}: {_with_decisions(record)}"


def _with_decisions(record: Record) -> str:
    decisions = ", ".join(f"{name}={value}" for name, value in record.decisions.items())
    return record.sketch + (f" ({decisions})" if decisions else "")


def _time_rows(result: KernelResult, baseline: Baseline | None) -> Iterator[tuple[str, str]]:
    outcome, flops = result.record.outcome, result.anchors[-1].problem.flops
    backend = backend_of(result.target.kind)
    if outcome.latency_us:
        where = f", at {sizes}" if (sizes := result.anchors[-1].sizes_text) else ""
        yield "time", f"{speed(outcome.latency_us, flops)}, {_SOURCES[outcome.source]}{where}"
        for anchor, finding in zip(result.anchors[-2::-1], result.findings[-2::-1], strict=True):
            if latency_us := shown(finding.best[0][1].outcome).latency_us:
                yield "", f"{speed(latency_us, anchor.problem.flops)} at {anchor.sizes_text}"
        if outcome.wall_us:
            yield "call", f"{figure(outcome.wall_us)} µs of wall time from Python, with the launch"
    else:
        yield "time", "unknown: the kernel is predicted, ranked by the cost model only"
        if backend.model_note and result.is_pretrained:
            yield "", backend.model_note
    if (plain := result.findings[-1].plain) and (plain_us := plain.record.latency_us):
        timed = f"{speed(plain_us, flops)}, by {plain.record.sketch}"
        if backend.accelerator:
            yield "in C", f"{timed}, for where Triton is missing or its TF32 is not allowed"
        else:
            yield "", "That is Winograd's, which a call uses where it does the weights no harm."
            yield "plain", f"{timed}, for any other weights"
    if (peer := result.findings[-1].peer) and backend.peer and outcome.latency_us:
        where = f"with {backend.peer.libraries} on this GPU"
        yield (
            "PyTorch",
            f"{speed(peer.exact_us, flops)}, {where}" + (", TF32 off" if peer.usual_us else ""),
        )
        if peer.usual_us:
            yield "", f"{speed(peer.usual_us, flops)} as it comes, which lets convolutions use TF32"
        like_us = peer.usual_us if "tf32" in result.record.sketch else None
        name = "PyTorch as it comes" if like_us else "PyTorch"
        yield "", verdict("the kernel", outcome.latency_us, name, like_us or peer.exact_us)
    if baseline:
        yield "PyTorch", f"{speed(baseline.latency_us, flops)}, {baseline.dtype} on this CPU"
        if baseline.kernel_us:
            yield (
                "in turns",
                verdict("the kernel", baseline.kernel_us, "PyTorch", baseline.latency_us),
            )


def verdict(ours: str, ours_us: float, theirs: str, theirs_us: float) -> str:
    """Which of two is faster, with the two times that the factor comes from."""
    if theirs_us < ours_us:
        times = f"{figure(theirs_us)} µs against {figure(ours_us)} µs for {ours}"
        return f"{theirs} is faster: {times}, or {ours_us / theirs_us:.2f}× as fast"
    times = f"{figure(ours_us)} µs against {figure(theirs_us)} µs"
    return f"{ours} takes {times}, and is {theirs_us / ours_us:.2f}× as fast as {theirs}"


def _file_rows(result: KernelResult) -> Iterator[tuple[str, str]]:
    yield "kernel", str(result.kernels[0])
    if (in_triton := result.out / TRITON_SOURCE).exists():
        yield "", f"That is in C. The winner is in Triton: {in_triton}"
    if others := ", ".join(each.name for each in result.kernels[1:]):
        yield "", f"and the runners-up: {others}"
    if result.bundle:
        results = results_path(result.bundle).name
        yield "bundle", f"Run it where the device is: python {shlex.quote(str(result.bundle))}"
        yield "", f"Then copy {results} into {result.out}, and run this again."
    yield "load it", backend_of(result.target.kind).how_to_load(result.out, result.kernels[0])


def task_facts(at: int, workload: Workload, finding: SearchResult) -> TaskFacts:
    winner = finding.best[0][1]
    layer = at, workload.spec, shown(winner.outcome).latency_us
    return TaskFacts(workload, [layer], finding.history, winner)


def table(rows: Rows, report: Path | None) -> str:
    every = [*rows, ("report", str(report))] if report else rows
    return "\n".join(f"{label:<8} {text}" for label, text in every)


def work(effort: Effort) -> str:
    if not effort.scored:
        return counted(effort.trials, "trial")
    return f"{counted(effort.trials, 'trial')} of {effort.scored:,} scored"


def effort_json(effort: Effort, budget: Budget) -> dict[str, Any]:
    return {
        "trials": effort.trials,
        "failed": effort.failures.total(),
        "failures": dict(effort.failures),
        "seconds": round(budget.spent_s, 3),
        "scored": effort.scored,
        "scoring_seconds": round(effort.scoring_seconds, 4),
    }


def failure_row(effort: Effort) -> tuple[str, str]:
    causes = [f"{number} {cause}" for cause, number in effort.failures.most_common()]
    return "failed", ", ".join(causes) or "none"


def as_json(result: KernelResult, baseline: Baseline | None, budget: Budget) -> dict[str, Any]:
    outcome, backend = result.record.outcome, backend_of(result.target.kind)
    latency_us, plain = outcome.latency_us, result.findings[-1].plain
    return {
        "workload": result.workload.spec,
        "target": str(result.target),
        "source": outcome.source,
        "verified": outcome.verified,
        "verified_as_float32": backend.is_checked_as_float32(result.anchors[-1].problem, outcome),
        "latency_us": latency_us,
        "wall_us": outcome.wall_us,
        "gflops": latency_us and round(result.anchors[-1].problem.flops / latency_us / 1e3, 3),
        "plain_latency_us": plain and plain.record.latency_us,
        "max_error": outcome.max_error,
        "torch_cpu_latency_us": baseline and round(baseline.latency_us, 3),
        "torch_gpu_latency_us": (peer := result.findings[-1].peer) and peer.exact_us,
        "torch_gpu_default_latency_us": peer and (peer.usual_us or peer.exact_us),
        "sketch": result.record.sketch,
        "decisions": result.record.decisions,
        **effort_json(result.effort, budget),
        "kernel": str(result.kernels[0].absolute()),
        "runners_up": [str(path.absolute()) for path in result.kernels[1:]],
        "buckets": {
            anchor.spec: shown(finding.best[0][1].outcome).latency_us
            for anchor, finding in zip(result.anchors, result.findings, strict=True)
            if anchor.general
        },
        "schedules": [
            {"when": each.condition, "sketch": record.sketch, "decisions": record.decisions}
            for each in result.schedules
            for record in [each.finalists[0].record]
        ],
        "bundle": result.bundle and str(result.bundle.absolute()),
    }


def speed(latency_us: float, flops: int) -> str:
    return f"{figure(latency_us)} µs ({figure(flops / latency_us / 1e3)} GFLOPS)"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
