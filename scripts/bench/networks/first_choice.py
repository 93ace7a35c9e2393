"""How soon a network is ready with no search, and how fast it is beside a tuned one.

    python -m scripts.bench.networks.first_choice seconds [--before CLONE] [NETWORK ...]
    python -m scripts.bench.networks.first_choice speed [--time 30 --time 300] [NETWORK ...]
    python -m scripts.bench.networks.first_choice compile [NETWORK ...]

`seconds` times the whole command with an empty cache and a warm one, in turns with that of another
clone. `speed` races the results. `compile` times the first call under `torch.compile`, ours and
Inductor's, each in a new process. They need the extra `bench`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

from measure.timing import samples_us
from nltsp.files import cache_folder
from nltsp.terminal import new_parser
from scripts.bench.command import COMMAND, kept_run, run_command
from scripts.bench.networks.peers import PEERS, in_turns
from scripts.bench.networks.zoo import NETWORKS, example, onnx_file
from scripts.bench.tables import header, row

_DEFAULT = ("resnet18", "resnet50", "mobilenet_v2", "bert", "vit")
_ROOT, _TURNS = Path(__file__).parents[3], 7


def _run(words: Sequence[str], caches: str, clone: Path = _ROOT) -> tuple[float, str]:
    """A command's seconds and output. Our cache and Inductor's lie in the folder `caches`."""
    usual = cache_folder().parent
    others = {"MPLCONFIGDIR": str(usual / "matplotlib"), "HF_HOME": str(usual / "huggingface")}
    own = {"XDG_CACHE_HOME": caches, "TORCHINDUCTOR_CACHE_DIR": caches, "PYTHONPATH": str(clone)}
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        done = subprocess.run(
            words, env=others | os.environ | own, cwd=folder, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stderr[-2000:])
        return time.monotonic() - start, done.stdout


def _seconds(arguments: argparse.Namespace) -> None:
    header("network", "the other clone, s", "empty cache, s", "warm cache, s", "÷ the other's")
    for name in arguments.networks:
        path, turns = onnx_file(name, arguments.keep), []
        words = [*COMMAND, "--workload", str(path), "--trials", "0", "--store", "none"]
        for _ in range(arguments.turns):
            with tempfile.TemporaryDirectory() as caches:
                before = _run(words, caches, arguments.before)[0] if arguments.before else np.nan
                turns.append([before, _run(words, caches)[0], _run(words, caches)[0]])
        before, cold, warm = np.median(turns, 0)
        times = (f"{each:.1f}" for each in (before, cold, warm))
        row(name, *times, f"{cold / before:.2f} and {warm / before:.2f}")


def _speed(arguments: argparse.Namespace) -> None:
    budgets = arguments.time or [30, 300]
    names = ["--trials 0", *(f"--time {each:g}" for each in budgets), PEERS[0]]
    header("network", *(f"{each}, ms" for each in names), "speeds ÷ the longest tuning's")
    for name in arguments.networks:
        path = onnx_file(name, arguments.keep)
        shutil.rmtree(first := path.with_name(f"{name}-first"), ignore_errors=True)
        run_command(str(path), 3600, first, "--trials", "0")
        tuned = [kept_run(str(path), each, path.with_name(f"{name}-{each:g}s")) for each in budgets]
        runtimes: list[str | Path] = [first, *tuned, PEERS[0]]
        turns_us = [*in_turns(dict(zip(names, runtimes, strict=True)), path, _TURNS)[0].values()]
        shares = ", ".join(f"{np.median(turns_us[-2] / each):.2f}" for each in turns_us)
        row(name, *(f"{np.median(each) / 1e3:.1f}" for each in turns_us), shares)


def _compile(arguments: argparse.Namespace) -> None:
    header("network", "backend", "first call, empty caches, s", "warm caches, s", "a call, ms")
    for name in arguments.networks:
        for backend in ("nltsp", "inductor"):
            call = f"from {__spec__.name} import first_call; first_call({name!r}, {backend!r})"
            with tempfile.TemporaryDirectory() as caches:
                runs = [_run([sys.executable, "-c", call], caches)[1].split() for _ in range(2)]
            row(name, backend, runs[0][-2], runs[1][-2], min(runs[0][-1], runs[1][-1], key=float))


@torch.no_grad()
def first_call(name: str, backend: str) -> None:
    """Print the seconds of the first call, with no options, and the milliseconds of a later one."""
    (model, inputs), start = example(name), time.monotonic()
    (call := partial(torch.compile(model, backend=backend), *inputs))()
    print(f"{time.monotonic() - start:.1f} {median(samples_us(call, 2, 15)) / 1e3:.1f}")


def main() -> None:
    tables = {"seconds": _seconds, "speed": _speed, "compile": _compile}
    parser = new_parser("scripts.bench.networks.first_choice", __doc__)
    add = parser.add_argument
    add("table", choices=tables)
    add("networks", nargs="*", metavar="NETWORK", default=_DEFAULT, help=", ".join(NETWORKS))
    add("--before", type=Path, metavar="CLONE", help="another commit of this project")
    add("--turns", type=int, default=3)
    add("--time", type=float, action="append", metavar="SECONDS")
    add("--keep", type=Path, default=Path("runs/networks"), metavar="DIR")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.networks) - set(NETWORKS):
        parser.error(f"there is no network {unknown.pop()}. Choose from {', '.join(NETWORKS)}.")
    arguments.keep = arguments.keep.absolute()
    arguments.before = arguments.before and arguments.before.absolute()
    tables[arguments.table](arguments)


if __name__ == "__main__":
    main()
