"""Compile candidates that are drawn at random, which needs no GPU."""

import argparse
import itertools
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from measure.sources import source_of
from nltsp.ir.chips.gpu import CHIPS, DEFAULT_CHIPS, MAX_THREADS, gpu_target
from nltsp.ir.nest import Nest
from nltsp.runtime.gpu.compilers import GpuBinary, GpuCompiler
from nltsp.runtime.gpu.launches import plan_in
from scripts.bench.cpu.suites import conv
from scripts.bench.gpu.workloads import FLOATS
from scripts.bench.tables import header, row
from scripts.data.sampling import drawn
from tuner.backends.space import Space
from tuner.workloads.spec import parse_spec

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


def compile_(arguments: argparse.Namespace) -> int:
    header(
        "chip", "dtype", "candidates", "compile", "spill", "most registers", "threads", "shared KiB"
    )
    specs = arguments.specs or [*RESNET50[::3], RESNET50[-2], *BERT, *OTHERS]
    for chip, dtype in itertools.product(arguments.chip or DEFAULT_CHIPS.values(), FLOATS):
        target, rng = gpu_target(CHIPS[chip].kind, chip), np.random.default_rng(arguments.seed)
        spaces = [Space.of(parse_spec(spec, dtype), target) for spec in specs]
        sources = [
            source_of(each.program, space.workload.problem, target)
            for space in spaces
            for each in drawn(space, -(-arguments.candidates // len(spaces)), rng)
            if isinstance(each.program, Nest)
        ]
        with tempfile.TemporaryDirectory() as folder:
            results = [*GpuCompiler.find(chip, links=True).build_all(sources, Path(folder))]
        counts = Counter("ok" if isinstance(r, GpuBinary) else r.status.value for r in results)
        launches = [each for source in sources for each in plan_in(source).calls]
        threads, shared = (
            max(getattr(e, key) for e in launches) for key in ("threads", "shared_bytes")
        )
        row(
            chip,
            dtype,
            len(sources),
            counts["ok"] + counts["illegal"],
            counts["illegal"],
            max(each.registers for each in results if isinstance(each, GpuBinary)),
            f"{threads} of {MAX_THREADS}",
            f"{shared / 1024:.0f} of {CHIPS[chip].shared_kib}",
        )
    return 0
