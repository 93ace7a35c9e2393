"""What a person sees of a network's run, and its JSON."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nltsp.errors import byte_size
from nltsp.ir.sizes import Point, as_given, point_text
from nltsp.outcome import Outcome, Source, Status, Verified
from nltsp.schedule.intrinsics import INTRINSICS, intrinsics_of
from tuner.artifacts.network_files import LIBRARY, TASKS
from tuner.artifacts.package_files import PACKAGE
from tuner.report.facts import Facts, Rows, TaskFacts
from tuner.report.results import NO_TRIAL, Arranged, KernelsResult, NetworkResult, PackageResult
from tuner.report.terminal import counted, effort_json, failure_row, speed, work
from tuner.search.budget import Budget

RECALLED = " (by an earlier run; NLTSP_CACHE_MIB=0 measures anew)"


def printable(text: str) -> str:
    """The text with control characters escaped, because a layer's name comes from a file."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def listed(label: str, lines: Sequence[str]) -> Rows:
    return [("" if at else label, printable(line)) for at, line in enumerate(lines)]


def at_sizes(point: Point) -> str:
    """A clause that names the sizes, with a space before it, or nothing for fixed sizes."""
    return printable(f" at {point_text(point)}") if point else ""


def _named(task: TaskFacts) -> str:
    more = f" and {len(task.layers) - 1} more" if len(task.layers) > 1 else ""
    return f"{task.layers[0][1]:.100}{more} ({task.workload.label}): {task.note}"


def _untuned(tasks: Sequence[TaskFacts], budget: Budget) -> list[str]:
    """A line for each task that has no kernel, and one line for all that had no trial."""
    lines = [_named(task) for task in tasks if task.note and task.note != NO_TRIAL]
    if count := sum(task.note == NO_TRIAL for task in tasks):
        cause = "the time ran out" if budget.allow(1) else f"--trials {budget.trials}"
        were, use = ("was", "uses") if count == 1 else ("were", "use")
        lines.append(
            f"{counted(count, 'task')} {were} not measured ({cause}), and {use} the model's first "
            "choice or the default schedule."
        )
    return lines


def _layer_count(tasks: Sequence[TaskFacts]) -> int:
    return sum(len(task.layers) for task in tasks)


def facts(
    title: str, result: NetworkResult, budget: Budget, more: Rows = (), has_time: bool = True
) -> Facts:
    """The facts of a network that is one library. The rows in `more` follow that of any time."""
    tasks, outcome, seconds = result.tasks, result.outcome, budget.spent_s
    flops = sum(task.workload.problem.flops * len(task.layers) for task in tasks)
    peak, weights = byte_size(result.peak_bytes), byte_size(result.weights_bytes)
    sizes = f"any, with {counted(result.schedules, 'schedule')} tuned for {result.ranges}"
    peak = f"up to {peak}" if result.ranges else peak
    when = at_sizes(result.point) + RECALLED * result.is_recalled
    rows = [
        ("layers", f"{_layer_count(tasks)}, in {counted(len(tasks), 'task')}"),
        *listed("sizes", [sizes] if result.ranges else []),
        *[("time", f"{speed(outcome.latency_us or 0, flops)}, measured{when}")] * has_time,
        *more,
        ("verified", f"checked against the original, max error {outcome.max_error:.1e}"),
        *listed("types", _precision(result)),
        ("memory", f"{peak} of activations and scratch, {weights} of weights"),
        *listed("passes", [*map(_passes, result.arranged)]),
        ("search", f"{work(result.effort)}, in {seconds:.1f} s; {result.stopped}"),
    ]
    if result.stored_tasks:
        stored = counted(result.stored_tasks, "task")
        again = "; to search on, run this again" if result.resumes else ""
        rows.append(("", f"{stored} had been tuned before, and took no search{again}"))
    rows += [failure_row(result.effort), *listed("untuned", _untuned(tasks, budget))]
    return Facts(title, result.target, rows, tasks, budget.started, memory=result.memory)


def _precision(result: NetworkResult) -> list[str]:
    """What the products are computed in, if any are in less than float32."""
    winners = (task.winner.sketch for task in result.tasks if task.winner)
    used = {re.split("[_/]", sketch)[0] for sketch in winners} & INTRINSICS.keys()
    lines = [f"products by the instructions {', '.join(sorted(used))}"] if used else []
    if result.is_quantized:
        lines.append(
            "quantized, so the error comes from roundings that fall the other way and spread"
        )
    if result.precision:
        lines.insert(0, f"products in {result.precision}, which is what the error comes from")
        if not any(each.rows is result.precision for each in intrinsics_of(result.target)):
            lines.append(
                f"this target has no instructions for {result.precision}, so only memory is saved"
            )
    return lines


def _passes(arranged: Arranged) -> str:
    search = f"the best of {counted(arranged.graphs, 'graph')}, in {arranged.seconds:.1f} s"
    before = byte_size(max(size_bytes for _, size_bytes in arranged.before))
    return f"{', '.join(arranged.passes)}: {search}. Before them, activations alone took {before}"


def as_json(
    title: str, result: NetworkResult, budget: Budget, peer_us: float | None
) -> dict[str, Any]:
    outcome = result.outcome
    return _common_json(title, result, budget) | {
        "source": outcome.source,
        "verified": outcome.verified,
        "latency_us": outcome.latency_us,
        "recalled": result.is_recalled,
        "max_error": outcome.max_error,
        "precision": result.precision,
        "original_latency_us": peer_us and round(peer_us, 3),
        "kernel": str((result.out / LIBRARY).absolute()),
        "peak_bytes": result.peak_bytes,
        "weights_bytes": result.weights_bytes,
        "passes": [name for arranged in result.arranged for name in arranged.passes],
        "stored_tasks": result.stored_tasks,
        "sizes": as_given(result.point),
        "schedules": result.schedules,
    }


def _common_json(
    title: str, result: NetworkResult | KernelsResult, budget: Budget
) -> dict[str, Any]:
    return {
        "workload": title,
        "target": str(result.target),
        "layers": _layer_count(result.tasks),
        "tasks": len(result.tasks),
        "untuned": [_named(task) for task in result.tasks if task.note],
        **effort_json(result.effort, budget),
    }


def of_kernels(title: str, result: KernelsResult, budget: Budget) -> tuple[Facts, dict[str, Any]]:
    """The facts and the JSON of a network in which each task has a kernel of its own."""
    tasks, package = result.tasks, result.package
    outcome = package.outcome if package else _as_a_sum(result)
    rows = [
        ("layers", f"{_layer_count(tasks)}, in {counted(len(tasks), 'task')}; "
         f"{len(result.kernels)} got a kernel"),
        *(_package_rows(package) if package else _loose_rows(outcome)),
        ("search", f"{work(result.effort)}, in {budget.spent_s:.1f} s"),
        failure_row(result.effort),
    ]  # fmt: skip
    data = _common_json(title, result, budget) | {
        "source": outcome.source,
        "verified": outcome.verified,
        "latency_us": outcome.latency_us,
        "max_error": outcome.max_error,
        "kernel": str((result.out / TASKS).absolute()),
        "kernels": [str(each.kernels[0].absolute()) for each in result.kernels if each.kernels],
        "peak_bytes": package and package.peak_bytes,
        "bundle": result.bundle and str(result.bundle.absolute()),
    }
    if package:
        left = left_to_torch(tasks, package)
        rows += listed("in torch", left)
        rows += listed("untuned", _untuned([t for t in tasks if t.note == NO_TRIAL], budget))
        data |= _package_json(package) | {"package": str((result.out / PACKAGE).absolute())}
        data["left_to_torch"] = left
    else:
        rows += listed("the rest", _untuned(tasks, budget))
    if result.bundle:
        rows.append(("bundle", f"{result.bundle}: run it with Python where the device is"))
    if package:
        rows.append(("load it", f"tuner.load({str(result.out)!r}), or import {PACKAGE} from there"))
    else:
        rows.append(("kernels", f"{result.out / TASKS} lists them. They are not joined"))
    return Facts(title, result.target, rows, tasks, budget.started), data


def of_pieces(
    title: str, results: Sequence[KernelsResult], budget: Budget, left: Sequence[str]
) -> Facts:
    """The facts of a program's pieces, each of which is a package. `left` lists all the rest."""
    rows, tasks = list[tuple[str, str]](), dict[str, TaskFacts]()
    for at, result in enumerate(results, 1):
        assert result.package
        rows.append((f"piece {at}", counted(_layer_count(result.tasks), "layer")))
        rows += _package_rows(result.package)
        rows += listed("in torch", left_to_torch(result.tasks, result.package))
        tasks |= {task.workload.unsized.spec: task for task in result.tasks}
    rows.append(("search", f"{work(results[0].effort)}, in {budget.spent_s:.1f} s"))
    rows += listed("the rest", left)
    return Facts(title, results[0].target, rows, [*tasks.values()], budget.started)


def left_to_torch(tasks: Sequence[TaskFacts], package: PackageResult) -> list[str]:
    """A line for each task that the package leaves to torch, with the reason."""
    reasons = ((task, package.left.get(task.workload.unsized.spec)) for task in tasks)
    return [_named(replace(task, note=reason)) for task, reason in reasons if reason]


def _as_a_sum(result: KernelsResult) -> Outcome:
    outcomes = [each.record.outcome for each in result.kernels]
    times = [us for task in result.tasks for _, _, us in task.layers]
    return Outcome(
        Status.OK,
        max((outcome.source for outcome in outcomes), key=[*Source].index),
        (sum(filter(None, times)),) if all(times) else (),
        max((outcome.verified for outcome in outcomes), key=[*Verified].index),
        max((o.max_error for o in outcomes if o.max_error is not None), default=None),
    )


def _loose_rows(outcome: Outcome) -> Rows:
    total = f"{outcome.latency_us or 0:,.0f} µs, {outcome.source}, as a sum of the layers"
    return [
        ("time", total if outcome.latency_us else "unknown"),
        ("verified", f"each kernel alone, at the least: {outcome.verified}"),
    ]


def _package_rows(package: PackageResult) -> Rows:
    outcome, sizes = package.outcome, at_sizes(package.point)
    times = [f"{outcome.latency_us or 0:,.0f} µs, {outcome.source}{sizes}"]
    if outcome.source is Source.ESTIMATED:
        times[0] += f", or {package.graph_us:,.0f} µs if the device replays a graph"
    elif outcome.latency_us:
        times[0] += ", as a graph" if package.graph_us else ", with no graph"
    if package.eager_us:
        times.append(
            f"eager PyTorch: {package.eager_us:,.0f} µs, or {package.eager_graph_us:,.0f} µs as a "
            "graph, estimated with its products as fast as ours"
        )
    launches = (
        f"{package.kernel_launches} of our kernels and {package.operator_launches} of torch's"
    )
    launches += f"; eager PyTorch makes {package.eager_launches}" * bool(package.eager_launches)
    peak, weights = byte_size(package.peak_bytes), byte_size(package.weights_bytes)
    peak = f"up to {peak}" if package.ranges else peak
    return [
        *listed("sizes", [f"any, tuned for {package.ranges}"] if package.ranges else []),
        *listed("time", times if outcome.latency_us else ["unknown"]),
        ("launches", launches),
        ("verified", checks_of(package)),
        (
            "memory",
            f"{peak} in the arena and the outputs, {weights} of weights",
        ),
    ]


def checks_of(package: PackageResult) -> str:
    """How far a package was verified, in words."""
    outcome = package.outcome
    error = f"max error {outcome.max_error:.1e}"
    if not package.not_run:
        where = "on the device" if outcome.verified is Verified.DEVICE else f"in {package.stand_in}"
        return f"checked against the original {where}, {error}"
    layers = f"its layers were checked against the original in torch on the CPU, {error}"
    if not package.kernel_launches:
        return layers
    return (
        f"{layers}. Its kernels have not run together, because {package.not_run}; each alone, at "
        f"the least: {outcome.verified}"
    )


def _package_json(package: PackageResult) -> dict[str, Any]:
    return {
        "checked_with_kernels": not package.not_run,
        "sizes": as_given(package.point),
        "launches": package.kernel_launches + package.operator_launches,
        "kernel_launches": package.kernel_launches,
        "graph_latency_us": package.graph_us,
        "eager_launches": package.eager_launches,
        "eager_latency_us": package.eager_us,
        "weights_bytes": package.weights_bytes,
    }
