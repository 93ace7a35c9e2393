"""Write `report.html`, one self-contained page about a run."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from nltsp.cache.entries import users_cache
from nltsp.cost.priors.kinds import prior_of
from nltsp.files import replacing
from nltsp.outcome import Source, Status
from nltsp.records.record import Record
from tuner.report.chart import Chart, Dot, Point, figure
from tuner.report.facts import Facts, MemoryFacts, TaskFacts

logger = logging.getLogger(__name__)

NAME = "report.html"
_MARK = b'<meta name="generator" content="nltsp">'
_MAX_DOTS = 4000


def load_drawing() -> Callable[[Chart], str] | None:
    """Import matplotlib, and return the function that draws a chart, or None if that fails.

    The import takes half a second, and several if matplotlib must first list the machine's fonts.
    A session calls this while it waits for its workers to start, so that the report does not make
    the run late. It must not run beside a kernel that is being timed.
    """
    try:
        from tuner.report.drawing import svg
    except (ImportError, OSError, ValueError) as error:
        # A clone on a borrowed machine may lack matplotlib, and a wrong MPLBACKEND breaks it.
        logger.info("The report has no charts, because matplotlib does not load: %s", error)
        return None
    return svg


def _svg(chart: Chart) -> str | None:
    """The chart as SVG, if it can be drawn. A run that recalls its times finds it in the cache."""
    return users_cache().kept(("chart", chart), lambda: (svg := load_drawing()) and svg(chart))


def write_report(folder: Path, facts: Facts) -> Path | None:
    """Write the report of a tuning run. Returns its path, or None if it could not be written."""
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
        svg=_svg,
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
    """Fill in a template. A failure to write is only a warning, because the kernel is saved."""
    path, loader = folder / NAME, jinja2.PackageLoader("tuner.report", ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters["figure"] = figure
    text = pages.get_template(template).render(context)
    try:
        if path.exists() and _MARK not in path.read_bytes()[:400]:
            logger.warning("%s is not from a tuning run, so no report is written over it.", path)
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
    """The chart of the sum of the layers' best times, from when every layer has a time."""
    dots, line = list[Dot](), list[Point]()
    trials = sorted(
        (r.at, r.latency_us or 0, at) for at, t in enumerate(facts.tasks) for r in _timed(t)
    )
    best = {at: math.inf for _, _, at in trials}
    for moment, latency_us, at in trials:
        seconds, best[at] = max(moment - facts.started, 0), min(best[at], latency_us)
        total = sum(us * len(facts.tasks[each].layers) for each, us in best.items())
        if len(facts.tasks) == 1 and seconds and len(dots) < _MAX_DOTS:
            dots.append(((seconds, latency_us), f"a trial of {figure(latency_us)} µs"))
        if not seconds:
            line.clear()
        if total < math.inf:
            line += [(seconds, us) for _, us in line[-1:]] + [(seconds, total)]
    return Chart("seconds", "µs", (False, True), dots, line)


def _roofline(facts: Facts) -> Chart:
    dots, line, sizes = list[Dot](), list[Point](), []
    for task in facts.tasks:
        problem, times = task.workload.problem, [us for _, _, us in task.layers if us]
        if times:
            point = problem.flops / problem.size_bytes, problem.flops / fmean(times) / 1e3
            dots.append((point, f"{task.workload.label}: {figure(point[1])} GFLOPS"))
            sizes.append(problem.outputs[0].item_bytes)
    if sizes:
        flops, moved = (
            each / 1e3 for each in prior_of(facts.target.kind).ceilings(facts.target, sizes[0])
        )
        xs = [flops / moved, *(x for (x, _), _ in dots)]
        line = [(x, min(flops, x * moved)) for x in (min(xs) / 2, xs[0], max(xs) * 2)]
    return Chart("flops per byte", "GFLOPS", (True, True), dots, line)


def _predictions(tasks: Sequence[TaskFacts]) -> Chart:
    """The chart of predictions, relative to each task's mean because scores have no unit."""
    dots = list[Dot]()
    for task in tasks:
        pairs = [(-s, math.log(us)) for s, us in task.history.predictions] if task.history else []
        if len(pairs) > 1:
            means = [*map(fmean, zip(*pairs, strict=True))]
            for pair in pairs[: _MAX_DOTS // len(tasks)]:
                x, y = (math.exp(max(min(v - m, 9), -9)) for v, m in zip(pair, means, strict=True))
                dots.append(((x, y), task.workload.label))
    xs = [x for (x, _), _ in dots]
    line = [(min(xs), min(xs)), (max(xs), max(xs))] if xs else []
    labels = "predicted time ÷ the task's mean", "trial's time ÷ the task's mean"
    return Chart(*labels, (True, True), dots, line)


def _memory(memory: MemoryFacts) -> Chart:
    def stairs(steps: Sequence[tuple[float, int]]) -> list[Point]:
        ends = [*accumulate((time_us for time_us, _ in steps), initial=0)]
        pairs = zip(pairwise(ends), steps, strict=True)
        return [(100 * at / ends[-1], size / 1024) for both, (_, size) in pairs for at in both]

    lines = stairs(memory.now), stairs(memory.before)
    return Chart("% of a call's time", "KiB", (False, False), [], *lines)


def _failures(tasks: Sequence[TaskFacts]) -> dict[str, list[str]]:
    """The reason that each trial failed, by cause, with the commonest cause first."""
    found = defaultdict[str, list[str]](list)
    for record in (r for task in tasks if task.history for r in task.history.new):
        if record.outcome.status is not Status.OK:
            found[record.outcome.status.value].append(record.outcome.reason)
    return dict(sorted(found.items(), key=lambda pair: -len(pair[1])))
