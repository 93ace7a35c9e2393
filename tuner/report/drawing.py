"""Draw a chart with matplotlib, as SVG that goes inside a page.

This module is slow to import, so only `page.load_drawing` imports it.
"""

import io
import re
from collections.abc import Sequence
from html import escape

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import Locator, LogLocator, MaxNLocator, NullLocator

from tuner.report.chart import Chart

_WIDTH, _HEIGHT = 480, 300  # in points, of which an inch has 72
_MANY_DOTS = 100
# These colours suit a light page and a dark one. The page's style sheet colours the text.
_DOT, _LINE, _BASELINE, _GRID = "#3584e4", "#d9730d", "#9aa0a8", "#88888844"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 13,
    "axes.grid": True,
    "grid.color": _GRID,
    "xtick.bottom": False,
    "ytick.left": False,
    # The first label on x must clear the lowest label on y.
    "xtick.major.size": 6,
    "ytick.major.size": 2,
}


def svg(chart: Chart) -> str:
    """The `<svg>` element of a chart that has at least one point."""
    drawn = io.StringIO()
    # The salt makes the markers' ids the same in each run, and different in each chart.
    salt = {"svg.hashsalt": chart.x_label + chart.y_label}
    # The defaults come first because the user's own settings may ask for LaTeX or a dark theme.
    with matplotlib.style.context(["default", _STYLE, salt]):
        _figure(chart).savefig(drawn, format="svg")
    text = drawn.getvalue()
    # Every chart numbers its groups from 1, and ids must be unique in a page.
    body = text[text.index("<g ") :].replace('<g id="', '<g class="')
    # Only dots are markers. matplotlib has no tooltips, so users' text never passes through it.
    tips = (escape(tip) for _, tip in chart.dots)
    body = re.sub(r"(<use [^>]*)/>", lambda m: f"{m[1]}><title>{next(tips)}</title></use>", body)
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}">{body}'


def _figure(chart: Chart) -> Figure:
    figure = Figure(figsize=(_WIDTH / 72, _HEIGHT / 72), frameon=False)
    # The margins are fixed because a layout engine would draw each chart twice.
    axes = figure.add_axes((0.18, 0.17, 0.75, 0.79), frame_on=False)
    xs, ys = zip(*chart.points, strict=True)
    x_scale, y_scale = ("log" if is_log else "linear" for is_log in chart.logs)
    axes.set(xlabel=chart.x_label, xscale=x_scale, xlim=_limits(xs, chart.logs[0]))
    axes.set(ylabel=chart.y_label, yscale=y_scale, ylim=_limits(ys, chart.logs[1]))
    for axis, is_log in zip((axes.xaxis, axes.yaxis), chart.logs, strict=True):
        low, high = axis.get_view_interval()
        axis.set_major_locator(_ticks(high / low if is_log else 1))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_locator(NullLocator())
    if chart.dots:
        xs, ys = zip(*(point for point, _ in chart.dots), strict=True)
        size = 4 if len(chart.dots) > _MANY_DOTS else 8
        axes.plot(xs, ys, "o", color=_DOT, alpha=0.65, ms=size, mew=0, gid="dots", clip_on=False)
    for name, line, color in ("baseline", chart.baseline, _BASELINE), ("line", chart.line, _LINE):
        if line:
            xs, ys = zip(*line, strict=True)
            axes.plot(xs, ys, color=color, linewidth=2, gid=name, clip_on=False)
    return figure


def _limits(values: Sequence[float], is_log: bool) -> tuple[float, float]:
    if is_log:
        return min(values) / 1.15, max(values) * 1.15
    return 0, max(values) * 1.04 or 1


def _ticks(ratio: float) -> Locator:
    """Ticks far enough apart for their labels, on an axis whose ends differ by this factor."""
    if ratio < 5:
        return MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=2)
    if ratio < 40:
        return LogLocator(subs=(1, 2, 5), numticks=9)
    if ratio < 400:
        return LogLocator(subs=(1, 3), numticks=9)
    return LogLocator(numticks=6)
