"""What the pretrained model is worth to a search, on shapes that are in no dataset."""

import argparse
import functools
import json
import shutil
import subprocess
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

import tuner
from scripts.bench.command import COMMAND
from scripts.bench.cpu.kernels import prepared
from scripts.bench.cpu.peers import paired_us
from scripts.bench.cpu.suites import UNSEEN
from scripts.bench.model.figures import SEEDS, kept, spread
from scripts.bench.tables import header, row
from tuner.workloads.spec import parse_spec

_RUNS = {
    "random": "--model random --trials 200",
    "quarter": "--trials 50",
    "first": "--trials 0",
}


def search(arguments: argparse.Namespace) -> None:
    """Compare short searches with "fully tuned": the fastest kernel of these and of a 60 s run."""
    header(
        "workload",
        "fully tuned, µs",
        "speed at 50 trials ÷ `random`'s at 200",
        "speed with `--trials 0` ÷ fully tuned",
        "its seconds",
    )
    gains, shares, seconds = [], [], []
    for spec in UNSEEN:
        folder = arguments.keep / "search" / parse_spec(spec).label
        runs = kept(folder / "runs.json", functools.partial(_runs, spec, folder))
        best_us = min(us for us, _ in runs.values())
        gains.append([runs[f"random{s}"][0] / runs[f"quarter{s}"][0] for s in SEEDS])
        shares.append([best_us / runs[f"first{s}"][0] for s in SEEDS])
        seconds.append([runs[f"first{s}"][1] for s in SEEDS])
        figures = spread(gains[-1], 2), spread(shares[-1], 2), spread(seconds[-1], 1)
        row(spec, f"{best_us:.0f}", *figures)
    means = (
        spread(map(geometric_mean, np.transpose(each)), 2) for each in (gains, shares, seconds)
    )
    row("geometric mean", "", *means)


def _runs(spec: str, folder: Path) -> dict[str, tuple[float, float]]:
    """The time of each run's kernel, and the run's own seconds."""
    options = {f"{name}{s}": f"{words} --seed {s}" for s in SEEDS for name, words in _RUNS.items()}
    workload, calls, seconds = parse_spec(spec), {}, {}
    x, w = (torch.randn(tensor.shape) for tensor in workload.problem.inputs)
    for name, words in (options | {"full": ""}).items():
        run = functools.partial(_seconds, spec, folder / name, words)
        seconds[name] = kept(folder / f"{name}.json", run)
        calls[name] = prepared(tuner.load(folder / name), workload, x, w)
    return {name: (us, seconds[name]) for name, us in paired_us(calls, 10).items()}


def _seconds(spec: str, out: Path, options: str) -> float:
    shutil.rmtree(out, ignore_errors=True)
    words = [*COMMAND, "--workload", spec, "--out", str(out), "--store", "none", "--json"]
    start = time.monotonic()
    done = subprocess.run([*words, *options.split()], capture_output=True, check=True)
    assert json.loads(done.stdout)["verified"] == "device"
    return time.monotonic() - start
