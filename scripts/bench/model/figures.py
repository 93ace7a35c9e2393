"""Figures over seeds, kept between runs."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import mean, stdev
from typing import Any

SEEDS = range(3)


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    """The JSON values that `compute` gives, read from `path` if an earlier run has left them."""
    if not path.exists():
        text = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(path.read_text())


def spread(values: Iterable[float], digits: int = 3) -> str:
    """The mean, and the standard deviation."""
    values = list(values)
    return f"{mean(values):,.{digits}f} ± {stdev(values):,.{digits}f}"
