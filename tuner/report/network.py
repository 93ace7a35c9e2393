"""What a person sees of a network's run, and its JSON."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nltsp.errors import byte_size
from nltsp.outcome import Source, Verified
from nltsp.records.record import Record
from tuner.artifacts.network_files import LIBRARY, TASKS
from tuner.report.facts import Facts, MemoryFacts, Rows, TaskFacts
from tuner.report.terminal import counted, failure_row, speed, task_facts
from tuner.search.budget import Budget
from tuner.search.ranking import Ranker
from tuner.session.network.kernels import TaskKernel
from tuner.session.network.part import Arranged, Subgraph
from tuner.session.network.session import Tuned
from tuner.session.options import Options
from tuner.session.run import failures

_Layers = dict[str, list[tuple[int, str, float | None]]]


def printable(text: str) -> str:
    """A layer's name comes from a file, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _layers(parts: Sequence[Subgraph], times_us: Sequence[float] = ()) -> _Layers:
    found: _Layers = defaultdict(list)
    for at, layer in enumerate(each for part in parts for each in part.layers):
        found[layer.task.spec].append((at, layer.label, times_us[at] if times_us else None))
    return found


def listed(label: str, lines: Sequence[str]) -> Rows:
    return [("" if at else label, printable(line)) for at, line in enumerate(lines)]


def _named(task: TaskFacts) -> str:
    more = f" and {len(task.layers) - 1} more" * (len(task.layers) > 1)
    return f"{task.layers[0][1]:.100}{more} ({task.workload.label}): {task.note}"


def facts(title: str, options: Options, tuned: Tuned, budget: Budget, more: Rows = ()) -> Facts:
    """The rows in `more` follow that of the time."""
    layers, outcome = _layers(tuned.parts, tuned.layers_us), tuned.outcome
    tasks = [
        TaskFacts(task.workload, layers[task.workload.spec], task.history, winner, task.untuned)
        for task, winner in zip(tuned.tasks, tuned.winners, strict=True)
    ]
    flops = sum(task.workload.problem.flops * task.count for task in tuned.tasks)
    peak, weights = _memory(tuned, options)
    work = f"{counted(budget.used_trials, 'trial')} of {tuned.ranker.scored:,} scored"
    rows = [
        ("layers", f"{len(tuned.layers_us)}, in {counted(len(tasks), 'task')}"),
        ("time", f"{speed(outcome.latency_us or 0, flops)}, measured"),
        *more,
        ("verified", f"checked against the original, max error {outcome.max_error:.1e}"),
        (
            "memory",
            f"{byte_size(peak)} of activations and scratch, {byte_size(weights)} of weights",
        ),
        *listed("passes", [_passes(part.arranged) for part in tuned.parts if part.arranged]),
        ("search", f"{work}, in {time.monotonic() - budget.start:.1f} s; {tuned.stopped}"),
    ]
    if stored := sum(task.is_stored for task in tuned.tasks):
        again = "; to search on, run this again" * tuned.resumes
        rows.append(
            ("", f"{counted(stored, 'task')} had been tuned before, and took no search{again}")
        )
    rows += [failure_row(_records(tuned)), *listed("untuned", [_named(t) for t in tasks if t.note])]
    return Facts(title, options.target, rows, tasks, budget.started, memory=_curves(tuned))


def _passes(arranged: Arranged) -> str:
    work = f"the best of {counted(arranged.graphs, 'graph')}, in {arranged.seconds:.1f} s"
    before = byte_size(max(size_bytes for _, size_bytes in arranged.before))
    return f"{', '.join(arranged.passes)}: {work}. Before them, activations alone took {before}"


def _curves(tuned: Tuned) -> MemoryFacts:
    live = [size_bytes for layout in tuned.assembly.layouts for size_bytes in layout.live_bytes]
    before = [step for part in tuned.parts if part.arranged for step in part.arranged.before]
    return MemoryFacts([*zip(tuned.layers_us, live, strict=True)], before)


def _records(tuned: Tuned) -> list[Record]:
    return [record for task in tuned.tasks for record in task.records]


def _memory(tuned: Tuned, options: Options) -> tuple[int, int]:
    return tuned.assembly.peak_bytes(options.target.cores), tuned.assembly.weights_bytes


def as_json(
    facts: Facts, options: Options, tuned: Tuned, budget: Budget, peer_us: float | None
) -> dict[str, Any]:
    outcome, (peak, weights) = tuned.outcome, _memory(tuned, options)
    return _work(facts, _records(tuned), [tuned.ranker], budget) | {
        "source": outcome.source,
        "verified": outcome.verified,
        "latency_us": outcome.latency_us,
        "max_error": outcome.max_error,
        "original_latency_us": peer_us and round(peer_us, 3),
        "kernel": str((options.out / LIBRARY).absolute()),
        "peak_bytes": peak,
        "weights_bytes": weights,
        "passes": [name for p in tuned.parts if p.arranged for name in p.arranged.passes],
        "stored_tasks": sum(task.is_stored for task in tuned.tasks),
    }


def _work(
    facts: Facts, records: list[Record], rankers: list[Ranker], budget: Budget
) -> dict[str, Any]:
    return {
        "workload": facts.title,
        "target": str(facts.target),
        "layers": sum(len(task.layers) for task in facts.tasks),
        "tasks": len(facts.tasks),
        "untuned": [_named(task) for task in facts.tasks if task.note],
        "trials": budget.used_trials,
        "failed": failures(records).total(),
        "failures": dict(failures(records)),
        "seconds": round(time.monotonic() - budget.start, 3),
        "scored": sum(ranker.scored for ranker in rankers),
        "scoring_seconds": round(sum(ranker.seconds for ranker in rankers), 4),
    }


def of_kernels(
    title: str, part: Subgraph, options: Options, kernels: Sequence[TaskKernel], budget: Budget
) -> tuple[Facts, dict[str, Any]]:
    """The facts and the JSON where each task has a kernel of its own."""
    layers, tasks = _layers([part]), []
    for each in kernels:
        task = TaskFacts(each.workload, layers[each.workload.spec], None, None, each.reason)
        if each.result:
            alone = task_facts(0, each.workload, each.result.findings[0])
            task = replace(
                alone, layers=[(*layer[:2], alone.layers[0][2]) for layer in task.layers]
            )
            if each.result.record.latency_us and not each.result.findings[0].history.best_us:
                task = replace(task, note="it has a guess, for the budget left it no trial")
        tasks.append(task)
    results = [each.result for each in kernels if each.result]
    outcomes = [result.record.outcome for result in results]
    source = max((outcome.source for outcome in outcomes), key=[*Source].index)
    verified = max((outcome.verified for outcome in outcomes), key=[*Verified].index)
    times = [us for task in tasks for _, _, us in task.layers]
    total_us = sum(filter(None, times)) if all(times) else None
    records = [record for result in results for record in result.records]
    rows = [
        (
            "layers",
            f"{len(part.layers)}, in {counted(len(tasks), 'task')}; {len(results)} got a kernel",
        ),
        (
            "time",
            f"{total_us:,.0f} µs, {source}, as a sum of the layers" if total_us else "unknown",
        ),
        ("verified", f"each kernel alone, at the least: {verified}"),
        failure_row(records),
        *listed("the rest", [_named(task) for task in tasks if task.note]),
        ("kernels", f"{options.out / TASKS} lists them. They are not joined into a network"),
    ]
    found = Facts(title, options.target, rows, tasks, budget.started)
    return found, _work(found, records, [r.findings[0].ranker for r in results], budget) | {
        "source": source,
        "verified": verified,
        "latency_us": total_us,
        "max_error": max((o.max_error for o in outcomes if o.max_error is not None), default=None),
        "kernel": str((options.out / TASKS).absolute()),
        "kernels": [str(result.kernels[0].absolute()) for result in results],
        "peak_bytes": None,
    }
