"""Time the command itself, and the overhead of calling the kernel that it exports.

    python -m scripts.bench.command [--time 30] [SPEC]

Memory is the sum of the resident sizes of the command and all its workers, sampled twice a
second. Pages that they share count once for each of them.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

import tuner
from measure.timing import samples_us
from nltsp.records.log import RecordLog
from nltsp.terminal import new_parser

COMMAND = [sys.executable, "-m", "tuner.tune"]


def resident_bytes(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += each.memory_info().rss
    return total


@dataclass(frozen=True)
class CommandRun:
    """One run of the command. `start` is in seconds since 1970."""

    start: float
    wall_s: float
    trials: int
    peak_bytes: int


def run_command(spec: str, seconds: float, out: Path, *options: str) -> CommandRun:
    words = [*COMMAND, "--workload", spec, "--time", str(seconds), "--out", str(out)]
    words += ["--store", "none", "--json", *options]
    start, peak = time.time(), 0
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        while run.returncode is None:
            peak = max(peak, resident_bytes(psutil.Process(run.pid)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, _ = run.communicate(timeout=0.5)
    return CommandRun(start, time.time() - start, json.loads(output)["trials"], peak)


def kept_run(spec: str, seconds: float, out: Path, *options: str) -> Path:
    """The folder of a tuned network. One that is there already is used again."""
    if not (out / "network.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        run = run_command(spec, seconds, out, *options)
        print(f"\n{out.name}: {run.trials} trials in {run.wall_s:.0f} s")
    return out


def tune(spec: str, seconds: float, out: Path) -> None:
    run = run_command(spec, seconds, out)
    first = RecordLog(out / "records.jsonl").read()[0].at - run.start
    print(f"wall clock       {run.wall_s:.1f} s of --time {seconds:g}")
    print(f"first result     {first:.1f} s")
    print(f"trials           {run.trials}, {run.trials / run.wall_s:.1f} a second")
    print(f"peak memory      {run.peak_bytes / 1e9:.2f} GB")


def overhead(out: str) -> None:
    """Time the calls of a kernel that does almost nothing, which leaves only their overhead."""
    kernel = tuner.autotune("matmul:m=1,n=1,k=1", trials=1, out=out, store=None)
    x, y = np.ones((1, 1), "float32"), np.ones((1, 1), "float32")
    run, tensor = kernel.prepare(x), torch.from_numpy(x)
    calls = {
        "run(x)": lambda: run(x),
        "run(x, out=y)": lambda: run(x, out=y),
        "run(tensor)": lambda: run(tensor),
        "kernel(x, w)": lambda: kernel(x, x),
    }
    for name, call in calls.items():
        print(f"{name:<17}{median(samples_us(call, 0.5, 50)):.1f} µs")


def main() -> None:
    parser = new_parser("scripts.bench.command", __doc__)
    parser.add_argument("spec", nargs="?", default="conv2d")
    parser.add_argument("--time", type=float, default=30)
    arguments = parser.parse_args()
    start = time.perf_counter()
    subprocess.run([*COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
    print(f"--help           {time.perf_counter() - start:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        tune(arguments.spec, arguments.time, Path(folder, "tuned"))
        overhead(f"{folder}/empty")


if __name__ == "__main__":
    main()
