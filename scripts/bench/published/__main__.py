"""Tune published models on real inputs, and race each against ONNX Runtime.

    python -m scripts.bench.published [--time 120] [MODEL ...]
    python -m scripts.bench.published --recurrent

It runs `nltsp tune --inputs` and `nltsp bench` as a user would, and needs the extra `bench`.
Without `--time` there is no search.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from nltsp.terminal import new_parser
from scripts.bench.published.models import MODELS, files_of
from scripts.bench.published.recurrent import LAYERS
from scripts.bench.tables import header, row


def _json_of(module: str, *words: object) -> Any:
    command = [sys.executable, "-m", module, *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return json.loads(done.stdout)


def main() -> None:
    parser = new_parser("scripts.bench.published", __doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    add("--recurrent", action="store_true", help="race recurrent layers in the models' place")
    add("--time", type=float, metavar="SECONDS")
    add("--keep", type=Path, default=Path("runs/published"), metavar="DIR")
    arguments, ratios = parser.parse_intermixed_args(), []
    models = LAYERS if arguments.recurrent else MODELS
    if unknown := set(arguments.models) - set(models):
        parser.error(f"there is no model {unknown.pop()}. Choose from {', '.join(models)}.")
    header("model", "tuning, s", "nltsp, ms", "ONNX Runtime, ms", "×", "left to it", "error")
    for name in arguments.models or models:
        path, inputs = files_of(name, models[name], arguments.keep)
        out = arguments.keep / f"{name}-{arguments.time or 0:g}s"
        budget = ("--time", arguments.time) if arguments.time else ("--trials", 0)
        given = "--workload", path, "--inputs", inputs
        run = _json_of("tuner.tune", *given, *budget, "--out", out, "--store", "none")
        (race,) = _json_of("tuner.bench", out, *given, "--time", 6)["races"]
        ours_us, theirs_us = race["latency_us"], race["original_latency_us"]
        ratios.append(theirs_us / ours_us)
        left = f"{sum(part['share'] for part in run['left']):.0%}" if "left" in run else ""
        error = max(float("inf") if each is None else each for each in race["errors"].values())
        times = f"{ours_us / 1e3:.2f}", f"{theirs_us / 1e3:.2f}", f"{ratios[-1]:.2f}"
        row(name, f"{run['seconds']:.0f}", *times, left, f"{error:.0e}")
    row("geometric mean", "", "", "", f"**{geometric_mean(ratios):.2f}**", "", "")


if __name__ == "__main__":
    main()
