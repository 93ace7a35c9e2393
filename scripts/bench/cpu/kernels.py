"""Tune float32 kernels on all cores, and time each beside its peers.

    python -m scripts.bench.cpu.kernels kernels --suite resnet18 --time 30 --no-winograd
    python -m scripts.bench.cpu.kernels kernels --suite networks
    python -m scripts.bench.cpu.kernels metaschedule --plot docs/time-to-quality.svg
    python -m scripts.bench.cpu.kernels latency
    python -m scripts.bench.cpu.kernels seeds
    python -m scripts.bench.cpu.kernels scale

SPECs after the first word take the place of its own shapes.

A convolution's peer is oneDNN with packed weights. A matmul's is the fastest of oneDNN and MKL,
with packed weights where it has any, and OpenBLAS. All run in this process, in turns, on the same
arrays. Run nothing else meanwhile, and unset OPENBLAS_CORETYPE.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

import tuner
from measure.timing import samples_us
from nltsp.ir.chips.cpu import cpu_target
from nltsp.terminal import new_parser
from scripts.bench.command import run_command
from scripts.bench.cpu import suites
from scripts.bench.cpu.peers import in_turns_us, paired_us, peers
from scripts.bench.tables import header, row
from tuner.workloads.spec import keys_of, parse_spec
from tuner.workloads.workload import Workload


def tuned(workload: Workload, arguments: argparse.Namespace, seed: int) -> Any:
    options = {key: getattr(arguments, key) for key in ("time", "winograd", "target")}
    out = arguments.keep / f"{workload.label}-seed{seed}"
    if (out / "kernel.json").exists():
        return tuner.load(out)
    shutil.rmtree(out, ignore_errors=True)
    return tuner.autotune(workload.spec, seed=seed, out=out, store=None, **options)


def prepared(
    kernel: tuner.Kernel, workload: Workload, x: object, w: object
) -> partial[torch.Tensor]:
    if workload.algorithm.constants:
        return partial(kernel.prepare(w), x)
    return partial(kernel.prepare(), x, w)


def kind_of(workload: Workload) -> str:
    name, keys = keys_of(workload.spec)
    if name == "conv2d":
        return "3×3, stride 1" if (keys["k"], keys["stride"]) == ("3", "1") else "other dense"
    return "depthwise" if "conv" in name else "matmul"


def kernels(arguments: argparse.Namespace) -> None:
    header("workload", "trials/s", "ours, µs", "peer, µs", "peer", "× the peer")
    ratios, rates = defaultdict(list), []
    for spec in arguments.specs or suites.SUITES[arguments.suite]:
        workload = parse_spec(spec)
        x, w = (torch.randn(tensor.shape) for tensor in workload.problem.inputs)
        kernel = tuned(workload, arguments, arguments.seed)
        trials = len((kernel.path.parent / "records.jsonl").read_text().splitlines())
        run, others = prepared(kernel, workload, x, w), peers(workload, x, w)
        for peer in others.values():
            expected = torch.as_tensor(peer())
            expected = expected.permute(0, 2, 3, 1) if expected.ndim == 4 else expected
            assert (run() - expected).abs().max() <= 1e-4 * expected.abs().max()
        times = in_turns_us({"ours": run, **others})
        fastest = min(others, key=times.__getitem__)
        ours, theirs = times["ours"], times[fastest]
        rates.append(trials / arguments.time)
        row(
            spec,
            f"{rates[-1]:.1f}",
            f"{ours:.0f}",
            f"{theirs:.0f}",
            fastest,
            f"{theirs / ours:.2f}",
        )
        ratios[kind_of(workload)].append(theirs / ours)
    ratios["all"] = [ratio for each in ratios.values() for ratio in each]
    header("work", "shapes", "geometric mean", "least")
    for kind, each in ratios.items():
        row(kind, len(each), f"{geometric_mean(each):.2f}", f"{min(each):.2f}")
    print(f"\nTrials a second: median {median(rates):.1f}, least {min(rates):.1f}.")


def latency(arguments: argparse.Namespace) -> None:
    """Compare `latency_us` with a caller's time, repeatedly because the machine's speed varies."""
    header("workload", "a caller's time ÷ `latency_us`, median of 7", "range")
    for spec in arguments.specs or suites.FOR_LATENCY:
        workload, ratios = parse_spec(spec), []
        x, w = (torch.randn(tensor.shape).numpy().copy() for tensor in workload.problem.inputs)
        first = tuned(workload, arguments, arguments.seed)
        with tempfile.TemporaryDirectory() as out:
            shutil.copy(first.path.with_name("records.jsonl"), out)
            for _ in range(7):
                kernel = tuner.autotune(spec, arguments.target, trials=0, out=out, store=None)
                call = prepared(kernel, workload, x, w)
                ratios.append(median(samples_us(call, 0.5, 30)) / (kernel.latency_us or 0))
        row(spec, f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}")


def seeds(arguments: argparse.Namespace) -> None:
    """Compare five seeds' winners. The first also runs twice, to show the method's own error."""
    header("workload", "five seeds, µs", "slowest ÷ fastest", "one kernel ÷ itself")
    for spec in arguments.specs or suites.OVER_SEEDS:
        workload = parse_spec(spec)
        x, w = (torch.randn(tensor.shape) for tensor in workload.problem.inputs)
        found = [tuned(workload, arguments, arguments.seed + seed) for seed in range(5)]
        calls = {str(at): prepared(k, workload, x, w) for at, k in enumerate([*found, found[0]])}
        *times, again = paired_us(calls, 15).values()
        ratios = f"{max(times) / min(times):.3f}", f"{again / times[0]:.3f}"
        row(spec, ", ".join(f"{us:.0f}" for us in times), *ratios)


def scale(arguments: argparse.Namespace) -> None:
    header(
        "workload",
        "tensors, MB",
        "peak memory, MB",
        "trials",
        f"wall clock of {arguments.time:g} s",
    )
    for spec in arguments.specs or suites.GROWING:
        workload = parse_spec(spec)
        run = run_command(spec, arguments.time, arguments.keep / workload.label)
        sizes = (f"{size / 1e6:.0f}" for size in (workload.problem.size_bytes, run.peak_bytes))
        row(spec, *sizes, run.trials, f"{run.wall_s:.1f} s")


def metaschedule(arguments: argparse.Namespace) -> None:
    from scripts.bench.cpu import time_to_quality

    header(
        "workload",
        "MetaSchedule's best, µs",
        "its trials",
        "it is within 3% after",
        "we are after",
        "ratio",
        f"ours at {time_to_quality.OUR_SECONDS} s, µs",
    )
    races = []
    for spec in arguments.specs or suites.AGAINST_METASCHEDULE:
        races.append(race := time_to_quality.race(spec, arguments.keep, arguments.seed))
        theirs, ours = (
            curve.reaches(1.03 * race.theirs.best_us) for curve in (race.theirs, race.ours)
        )
        moments = f"{theirs:.0f} s", f"{ours:.1f} s", f"{theirs / ours:.0f}×"
        row(
            spec,
            f"{race.theirs.best_us:.0f}",
            race.trials,
            *moments,
            f"{race.ours.points[-1][1]:.0f}",
        )
    if arguments.plot:
        time_to_quality.plot(races, arguments.plot)


def main() -> None:
    parts = {part.__name__: part for part in (kernels, latency, metaschedule, seeds, scale)}
    parser = new_parser("scripts.bench.cpu.kernels", __doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("specs", nargs="*", metavar="SPEC")
    parser.add_argument("--suite", choices=suites.SUITES, default="networks")
    parser.add_argument("--time", type=float, default=45)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--no-winograd", dest="winograd", action="store_false")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keeps the runs, and uses those that it holds"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where to draw the curves")
    arguments = parser.parse_intermixed_args()
    target = cpu_target()
    torch.set_num_threads(target.cores)
    print(f"{target.device}, {target}, {target.cores} threads, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        arguments.keep = (arguments.keep or Path(scratch)).absolute()
        parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
