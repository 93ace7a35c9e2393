"""Benchmarks for GPUs. Only the first needs one.

    python scripts/bench_gpu.py kernels [--minutes 9] [--out DIR]
    python scripts/bench_gpu.py compile [--candidates 200]

`kernels` tunes, verifies and times ResNet-50's convolutions and BERT's matmuls, in float32 and in
float16, beside cuDNN and cuBLAS (or MIOpen and rocBLAS), and saves the records. It needs numpy,
torch, psutil and the vendor's compiler, and runs from a clone with PYTHONPATH=.

`compile` draws candidates at random, and compiles them with each vendor's compiler.
"""

import argparse
import itertools
import math
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean
from typing import Any, cast

import numpy as np
from cpu_suites import conv
from sampling import drawn, write
from tables import header, row

from measure.device import Device
from measure.gpu.chips import CHIPS, DEFAULT_CHIPS, MAX_THREADS, gpu_target
from measure.gpu.compilers import Built, Compiler
from measure.gpu.launches import Launches
from measure.remote import Workers
from measure.remote_device import RemoteDevice
from measure.sources import source_of
from nltsp.errors import NltspError
from nltsp.models.files import open_model
from nltsp.models.model import Model
from nltsp.nest import Nest
from nltsp.record import Record
from nltsp.target import Target
from nltsp.terminal import carry_out
from tuner.budget import Budget
from tuner.history import History
from tuner.ranking import Ranker
from tuner.search import Search
from tuner.space import Space
from tuner.targets import open_workers, resolve_target, with_devices
from tuner.workloads.spec import parse_spec

_DTYPES = ("float32", "float16")
_STAGES = [(56, 64), (28, 128), (14, 256), (7, 512)]
RESNET50 = [
    conv(224, 3, 64, "n=8,k=7,stride=2"),
    *(conv(size, c, c, "n=8") for size, c in _STAGES),
    *(conv(size, c, 4 * c, "n=8,k=1") for size, c in _STAGES),
    *(conv(size, 4 * c, c, "n=8,k=1") for size, c in _STAGES),
    *(conv(2 * size, c, c, "n=8,stride=2") for size, c in _STAGES[1:]),
    *(conv(2 * size, 2 * c, 4 * c, "n=8,k=1,stride=2") for size, c in _STAGES[1:]),
    *(conv(2 * size, 2 * c, c, "n=8,k=1") for size, c in _STAGES[1:]),
    conv(56, 64, 64, "n=8,k=1"),
]
BERT = [
    *(f"matmul:m=1024,n={n},k={k}" for n, k in [(768, 768), (3072, 768), (768, 3072)]),
    *(f"batch_matmul:b=96,m=128,n={n},k={k}" for n, k in [(128, 64), (64, 128)]),
]
OTHERS = [
    "conv2d_grad_input:n=8,h=28,w=28,ci=128,co=128,stride=2",
    "conv2d_grad_weight:n=8,h=28,w=28,ci=128,co=128",
    "depthwise_conv2d:n=8",
    "matmul:m=4,n=768,k=2048,bias=1,act=gelu",
    "softmax",
    "layer_norm",
]


def kernels(arguments: argparse.Namespace) -> None:
    end, kind = time.monotonic() + 60 * arguments.minutes, arguments.target
    target, devices = with_devices(kind, resolve_target(kind), arguments.device_python)
    if devices is None:
        raise SystemExit(f"There is no GPU for {kind} here.")
    specs = [f"{s},dtype={dtype}" for s in arguments.specs or RESNET50 + BERT for dtype in _DTYPES]
    records: list[Record] = []
    model, ratios = open_model("pretrained", target, 0), defaultdict(list)
    print(f"{target.device}, {target}")
    header("workload", "trials", "failed", "ours, µs", "max error", "torch, µs", "× torch")
    with open_workers(devices, None) as workers:
        assert workers
        for done, spec in enumerate(specs):
            if (left := end - time.monotonic()) < 0:
                row(spec, "no time was left")
                continue
            budget = Budget(left / (len(specs) - done), arguments.trials, reserve_s=3)
            try:
                ratio = _tune(spec, target, model, workers, budget, records)
                ratios[spec.rpartition("=")[2]].append(ratio)
            except Exception as error:  # Time on a GPU is scarce, so the others go on.
                row(spec, repr(error))
            write(records, arguments.out / f"{target.chip}.jsonl.gz")
    for dtype, each in ratios.items():
        print(f"\n{dtype}: {geometric_mean(each):.2f}× torch, the geometric mean of {len(each)}")


def _tune(
    spec: str, target: Target, model: Model, workers: Workers, budget: Budget, records: list[Record]
) -> float:
    """The model goes on learning from one workload to the next."""
    space = Space.of(workload := parse_spec(spec), target)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(RemoteDevice(workload.problem, target, workers, Path(folder), 0)) as device,
    ):
        history = History(space, device.source, [])
        search = Search(space, Ranker(model, target), cast(Device[Any], device), history, budget, 0)
        search.run()
        chosen = search.choose(1)
        records += history.records
        peer = workload.in_torch and device.peer_us(workload.in_torch.in_each_layout())
        peer_us = peer and peer.exact_us
    failed = [record.outcome.reason for record in history.records if not record.latency_us]
    if not (chosen and (ours_us := chosen[1].latency_us) and peer_us):
        raise NltspError(failed[0] if failed and not chosen else "torch's operator failed")
    figures = f"{ours_us:.1f}", f"{chosen[1].max_error:.0e}", f"{peer_us:.1f}"
    row(spec, len(history.records), len(failed), *figures, f"{peer_us / ours_us:.2f}")
    return peer_us / ours_us


def compile_(arguments: argparse.Namespace) -> None:
    header(
        "chip", "dtype", "candidates", "compile", "spill", "most registers", "threads", "shared KiB"
    )
    specs = arguments.specs or [*RESNET50[::3], RESNET50[-2], *BERT, *OTHERS]
    for chip, dtype in itertools.product(arguments.chip or DEFAULT_CHIPS.values(), _DTYPES):
        target, rng = gpu_target(CHIPS[chip].kind, chip), np.random.default_rng(arguments.seed)
        spaces = [Space.of(parse_spec(spec, dtype), target) for spec in specs]
        sources = [
            source_of(each.program, space.workload.problem, target)
            for space in spaces
            for each in drawn(space, -(-arguments.candidates // len(spaces)), rng)
            if isinstance(each.program, Nest)
        ]
        with tempfile.TemporaryDirectory() as folder:
            results = [*Compiler.find(chip, links=True).build_all(sources, Path(folder))]
        counts = Counter("ok" if isinstance(r, Built) else r.status.value for r in results)
        launches = [each for source in sources for each in Launches.of(source).launches]
        threads, shared = (
            max(getattr(e, key) for e in launches) for key in ("threads", "shared_bytes")
        )
        row(
            chip,
            dtype,
            len(sources),
            counts["ok"] + counts["illegal"],
            counts["illegal"],
            max(each.registers for each in results if isinstance(each, Built)),
            f"{threads} of {MAX_THREADS}",
            f"{shared / 1024:.0f} of {CHIPS[chip].shared_kib}",
        )


def main() -> None:
    parts = {"kernels": kernels, "compile": compile_}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("part", choices=parts)
    add("specs", nargs="*", metavar="SPEC")
    add("--target", default="cuda", choices=["cuda", "rocm"])
    add("--device-python", metavar="PYTHON")
    add("--minutes", type=float, default=9)
    add("--trials", type=float, default=math.inf, help="at most, for each workload")
    add("--out", type=Path, default=Path("runs/gpu"), metavar="DIR")
    add("--chip", action="append", choices=CHIPS, help="by default sm_80 and gfx90a")
    add("--candidates", type=int, default=200)
    add("--seed", type=int, default=0)
    sys.exit(carry_out(parser, None, lambda arguments: parts[arguments.part](arguments) or 0))


if __name__ == "__main__":
    main()
