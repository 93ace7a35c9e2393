"""Draw what a model predicts against what was measured."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nltsp.cost.metrics import Ranking
from nltsp.errors import TuningError
from nltsp.files import replacing

_MAX_POINTS = 20_000


def plot(rankings: Sequence[Ranking], estimated: bool, path: Path) -> None:
    """Plot scores against speeds. Both are relative to each task, which has its own colour."""
    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes, step = figure.subplots(), 1 + sum(len(r.scores) for r in rankings) // _MAX_POINTS
    for ranking in rankings:
        speed = ranking.latency_us.min() / ranking.latency_us
        behind = ranking.scores - np.max(ranking.scores)
        axes.scatter(speed[::step], behind[::step], s=6, alpha=0.5, linewidths=0, rasterized=True)
    axes.set_xscale("log")
    axes.set_xlabel(f"{'estimated' if estimated else 'measured'} speed ÷ the task's best")
    axes.set_ylabel("predicted score minus the task's highest")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            figure.savefig(draft, dpi=150)
    except OSError as error:
        raise TuningError(f"cannot write {path}: {error.strerror}. Pass another --plot.") from error
