"""Write the page."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from nltsp.cost.prior import ceilings
from nltsp.files import replacing
from nltsp.outcome import Source, Status
from nltsp.records.record import Record
from tuner.report import chart
from tuner.report.chart import Chart, Point, figure
from tuner.report.facts import Facts, MemoryFacts, TaskFacts

logger = logging.getLogger(__name__)

NAME = "report.html"
_MARK = b'<meta name="generator" content="nltsp">'
_MAX_DOTS = 4000


def write_report(folder: Path, facts: Facts) -> Path | None:
    tasks, sources = facts.tasks, {t.winner.outcome.source for t in facts.tasks if t.winner}
    layers = sorted((*layer, at) for at, task in enumerate(tasks) for layer in task.layers)
    defaults = [_default_us(task) for task in tasks]
    times = [*defaults, *(us for _, _, us, _ in layers), *facts.peers_us.values()]
    return write_page(
        folder,
        "page.html",
        title=f"{facts.title} on {facts.target}",
        rows=facts.rows,
        facts=facts,
        frame=chart,
        source="estimated" if Source.ESTIMATED in sources else "measured",
        layers=layers,
        defaults=defaults,
        longest_us=max(filter(None, times), default=0),
        progress=_progress(facts),
        roofline=_roofline(facts),
        predictions=_predictions(tasks),
        failures=_failures(tasks),
        memory=facts.memory and _memory(facts.memory),
    )


def write_page(folder: Path, template: str, **context: Any) -> Path | None:
    """A report that cannot be written is only warned of, for the kernel is there already."""
    path, loader = folder / NAME, jinja2.PackageLoader("tuner.report", ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters["figure"] = figure
    text = pages.get_template(template).render(context)
    try:
        if path.exists() and _MARK not in path.read_bytes()[:400]:
            logger.warning(
                "%s is not from a tuning run, so it stays, and there is no report.", path
            )
            return None
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        logger.warning("cannot write %s: %s.", path, error.strerror)
        return None
    return path


def _default_us(task: TaskFacts) -> float | None:
    timed = task.history and any(us for _, _, us in task.layers)
    return task.history.default_us if task.history and timed else None


def _timed(task: TaskFacts) -> list[Record]:
    records = task.history.records if task.history else []
    return [r for r in records if r.latency_us and r.outcome.source is not Source.INTERPRETED]


def _progress(facts: Facts) -> Chart:
    """The sum over the layers of their best trials, from when each has one."""
    found = Chart("seconds", "µs", (False, True))
    trials = sorted(
        (r.at, r.latency_us or 0, at) for at, t in enumerate(facts.tasks) for r in _timed(t)
    )
    best = {at: math.inf for _, _, at in trials}
    for moment, latency_us, at in trials:
        seconds, best[at] = max(moment - facts.started, 0), min(best[at], latency_us)
        total = sum(us * len(facts.tasks[each].layers) for each, us in best.items())
        if len(facts.tasks) == 1 and seconds and len(found.dots) < _MAX_DOTS:
            found.dots.append(((seconds, latency_us), f"a trial of {figure(latency_us)} µs"))
        if not seconds:
            found.line.clear()
        if total < math.inf:
            found.line += [(seconds, us) for _, us in found.line[-1:]] + [(seconds, total)]
    return found


def _roofline(facts: Facts) -> Chart:
    found, sizes = Chart("flops for a byte", "GFLOPS", (True, True)), []
    for task in facts.tasks:
        problem, times = task.workload.problem, [us for _, _, us in task.layers if us]
        if times:
            point = problem.flops / problem.size_bytes, problem.flops / fmean(times) / 1e3
            found.dots.append((point, f"{task.workload.label}: {figure(point[1])} GFLOPS"))
            sizes.append(problem.outputs[0].item_bytes)
    if sizes:
        flops, moved = (each / 1e3 for each in ceilings(facts.target, sizes[0]))
        xs = [flops / moved, *(x for (x, _), _ in found.dots)]
        found.line = [(x, min(flops, x * moved)) for x in (min(xs) / 2, xs[0], max(xs) * 2)]
    return found


def _predictions(tasks: Sequence[TaskFacts]) -> Chart:
    """Scores compare only within a task, so both sides are relative to the task's mean."""
    found = Chart("predicted, ÷ the task's mean", "found, ÷ the task's mean", (True, True))
    for task in tasks:
        pairs = [(-s, math.log(us)) for s, us in task.history.predictions] if task.history else []
        if len(pairs) > 1:
            means = [*map(fmean, zip(*pairs, strict=True))]
            for pair in pairs[: _MAX_DOTS // len(tasks)]:
                x, y = (math.exp(max(min(v - m, 9), -9)) for v, m in zip(pair, means, strict=True))
                found.dots.append(((x, y), task.workload.label))
    if xs := [x for (x, _), _ in found.dots]:
        found.line = [(min(xs), min(xs)), (max(xs), max(xs))]
    return found


def _memory(memory: MemoryFacts) -> Chart:
    def stairs(steps: Sequence[tuple[float, int]]) -> list[Point]:
        ends = [*accumulate((time_us for time_us, _ in steps), initial=0)]
        pairs = zip(pairwise(ends), steps, strict=True)
        return [(100 * at / ends[-1], size / 1024) for both, (_, size) in pairs for at in both]

    lines = stairs(memory.now), stairs(memory.before)
    return Chart("% of a call's time", "KiB", (False, False), [], *lines)


def _failures(tasks: Sequence[TaskFacts]) -> dict[str, list[str]]:
    """The reasons, by cause."""
    found = defaultdict[str, list[str]](list)
    for record in (r for task in tasks if task.history for r in task.history.new):
        if record.outcome.status is not Status.OK:
            found[record.outcome.status.value].append(record.outcome.reason)
    return dict(sorted(found.items(), key=lambda pair: -len(pair[1])))
