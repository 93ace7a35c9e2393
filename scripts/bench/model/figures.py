"""A benchmark's parts, and their figures over seeds, kept between runs."""

import argparse
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from scripts.data import public_logs

SEEDS = range(3)


def run_parts(
    parser: argparse.ArgumentParser, parts: Mapping[str, Callable[[argparse.Namespace], None]]
) -> None:
    """Run the parts of a benchmark that the command line names, or all of them."""
    parser.add_argument("parts", nargs="*", metavar="PART")
    public_logs.add_options(parser)
    arguments = parser.parse_intermixed_args()
    arguments.keep = arguments.keep.absolute()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}. Choose from {', '.join(parts)}.")
    for name in arguments.parts or parts:
        parts[name](arguments)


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
