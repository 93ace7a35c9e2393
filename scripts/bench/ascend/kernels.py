"""Tune for Ascend with no NPU. Every time here is an estimate.

    python -m scripts.bench.ascend.kernels kernels [--trials 64] [SPEC ...]
    python -m scripts.bench.ascend.kernels buffers [--count 500]

`kernels` compares each winner with the chip's roofline, and with the tiling of a hand-written
kernel: blocks of 128 × 256 × 256 on the cube, cut down to fit, 128 × 128 in attention, and one
row at a time in a norm.
`buffers` compares our own check of the chip's buffers with the compiler's verdict.
"""

import argparse
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import tuner
from measure.ascend import tools
from measure.ascend.device import EstimatedDevice, VendorPools
from measure.ascend.estimate import kernels_of, roofline_us
from nltsp.codegen.triton.source import launches
from nltsp.ir.chips.ascend import CHIPS
from nltsp.ir.nest import LoopKind, Nest, stores
from nltsp.outcome import Outcome, Status
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate, NestSketch
from nltsp.terminal import new_parser
from scripts.bench.tables import header, row
from tuner.artifacts.manifest import Manifest
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.workloads.spec import parse_spec


def conv(size: int, ci: int, co: int, keys: str) -> str:
    return f"conv2d:n=8,h={size},w={size},ci={ci},co={co},{keys}"


SUITE = [
    # ResNet-50
    conv(224, 3, 64, "k=7,stride=2"),
    *(conv(size, c, c, "k=3") for size, c in [(56, 64), (28, 128), (14, 256), (7, 512)]),
    conv(56, 128, 128, "k=3,stride=2"),
    conv(14, 512, 512, "k=3,stride=2"),
    conv(56, 64, 256, "k=1"),
    conv(28, 512, 128, "k=1"),
    conv(14, 1024, 256, "k=1"),
    conv(7, 512, 2048, "k=1"),
    conv(28, 512, 1024, "k=1,stride=2"),
    # BERT, on 8 sentences of 128 tokens
    "matmul:m=1024,n=768,k=768,bias=1",
    "matmul:m=1024,n=3072,k=768,bias=1,act=gelu",
    "matmul:m=1024,n=768,k=3072,bias=1",
    "batch_matmul:b=96,m=128,n=128,k=64",
    "layer_norm:m=1024,n=768",
    "softmax:m=12288,n=128",
    "attention:b=96,m=128,n=128,d=64",
    # Llama 2 7B, in prefill and in decoding
    "matmul:m=4096,n=4096,k=4096,dtype=bfloat16",
    "matmul:m=2048,n=11008,k=4096,dtype=bfloat16",
    "matmul:m=2048,n=4096,k=11008,dtype=bfloat16",
    "matmul:m=16,n=4096,k=11008,dtype=bfloat16",
    "matmul:m=1,n=11008,k=4096,dtype=bfloat16",
    "rms_norm:m=2048,n=4096,dtype=bfloat16",
    "attention:b=32,m=4096,n=4096,d=128",
    "attention:b=32,m=4096,n=4096,d=128,causal=1",
    "attention:b=256,m=1,n=4096,d=128,group=4",
    "matmul:m=4096,n=4096,k=4096,dtype=int8",
]
FOR_BUFFERS = [
    "matmul:m=1024,n=1024,k=2048",
    "matmul:m=1000,n=700,k=900,dtype=float32",
    "matmul:m=1024,n=3072,k=768,bias=1,act=gelu",
    "conv2d:n=4,h=56,w=56,ci=256,co=256,bias=1,act=relu",
    "depthwise_conv2d:n=4,h=112,w=112,c=512",
    "max_pool2d:h=224,w=224,c=256",
    "layer_norm:m=2048,n=768",
    "rms_norm:m=2048,n=1024,dtype=bfloat16",
    "softmax:m=4096,n=500,dtype=float32",
    "attention:b=8,m=512,n=256,d=64",
]


@contextmanager
def opened(spec: str, target: str) -> Iterator[tuple[Space, EstimatedDevice]]:
    space = Space.of(parse_spec(spec, "float16"), resolve_target(target), on_device=False)
    problem = space.workload.problem
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(VendorPools(tools.find(), space.target, Path(folder), problem.size_bytes)) as pools,
    ):
        yield space, EstimatedDevice(problem, space.target, pools, 0, None)


def appraised(device: EstimatedDevice, candidates: list[Candidate]) -> list[Outcome]:
    programs = [each.program for each in candidates if isinstance(each.program, Nest)]
    found = dict(device.measure(programs, None, math.inf))
    return [found[at] for at in range(len(candidates))]


def hand_written(space: Space, rows: int = 128) -> Candidate:
    """The tiling of a hand-written kernel. Any pass other than the cube's keeps its default."""
    sketch = space.sketches[0]
    names = {hole.name: hole.name.partition(".") for hole in sketch.holes}
    assert isinstance(sketch, NestSketch)
    loops = (loop for path, _ in stores(sketch.nest.body) for loop in path)
    cubes = {loop.var.partition(":")[0] for loop in loops if loop.kind is LoopKind.TENSOR}
    block = {"rows": rows, "columns": 256, "depth": 256}
    wanted = {n: block.get(hole) for n, (stage, _, hole) in names.items() if stage in cubes}
    if sketch.family == "online":
        wanted = {name: min(rows, 128) for name in names}
    elif sketch.name.endswith("fused"):
        wanted = dict.fromkeys(names, 64 if cubes else 1)
    values = []
    for hole in sketch.holes:
        most = wanted.get(hole.name) or hole.default
        values.append(max((c for c in hole.choices if c <= most), default=hole.choices[0]))
    candidate = Candidate(sketch, tuple(values))
    return hand_written(space, rows // 2) if candidate.excess() else candidate


def shortest_runs(space: Space, record: Record) -> str:
    """The copy whose runs in memory are shortest, as their number and their bytes."""
    winner, target = space.rebuild(record), space.target
    assert winner and isinstance(winner.program, Nest)
    found = kernels_of(launches(winner.program, target), CHIPS[target.chip])
    copy = min((c for each in found for c in each.work.copies), key=lambda c: c.row_bytes)
    return f"{copy.rows} × {copy.row_bytes:,}"


def kernels(arguments: argparse.Namespace) -> None:
    names = "µs", "roofline, µs", "of it", "fixed tiling, µs", "× fixed", "shortest runs"
    header("workload", "winner", *names)
    gains = []
    for spec in arguments.specs or SUITE:
        with tempfile.TemporaryDirectory() as out:
            kernel = tuner.autotune(
                spec, arguments.target, trials=arguments.trials, out=out, store=None
            )
            record = Manifest.read(Path(out)).record
        with opened(spec, arguments.target) as (space, device):
            (fixed,), chip = appraised(device, [hand_written(space)]), CHIPS[space.target.chip]
        assert kernel.verified == "interpreter" and kernel.latency_us, spec
        assert fixed.latency_us, (spec, fixed.reason)
        ours, roof = kernel.latency_us, roofline_us(space.workload.problem, space.target.chip)
        if "causal=1" in spec:  # Half of the products are hidden, and no kernel need make them.
            roof = max(roof / 2, space.workload.problem.size_bytes / chip.memory_gb_per_s / 1e3)
        gains.append(fixed.latency_us / ours)
        figures = f"{ours:.1f}", f"{roof:.1f}", f"{roof / ours:.0%}", f"{fixed.latency_us:.1f}"
        row(spec, record.sketch, *figures, f"{gains[-1]:.2f}", shortest_runs(space, record))
    print(f"\nEstimated. Geometric mean: {geometric_mean(gains):.2f}× the fixed tiling.")
    print("Every winner agrees with numpy in the interpreter; in bfloat16, as a float32 twin.")


def drawn(space: Space, rng: np.random.Generator) -> Candidate:
    """A random tiling, which may exceed the size of any buffer."""
    while True:
        sketch = space.sketches[rng.integers(len(space.sketches))]
        candidate = Candidate(sketch, tuple(int(rng.choice(hole.choices)) for hole in sketch.holes))
        if "last group" not in (candidate.excess() or ""):
            return candidate


def buffers(arguments: argparse.Namespace) -> None:
    header("workload", "both pass", "both refuse", "we alone pass", "we alone refuse")
    rng, specs, total = (
        np.random.default_rng(arguments.seed),
        arguments.specs or FOR_BUFFERS,
        Counter[tuple[bool, bool]](),
    )
    for spec in specs:
        with opened(spec, arguments.target) as (space, device):
            candidates = [drawn(space, rng) for _ in range(arguments.count // len(specs))]
            found = appraised(device, candidates)
        assert all(each.status in (Status.OK, Status.ILLEGAL) for each in found), found
        pairs = zip(candidates, found, strict=True)
        counts = Counter(
            (not each.excess(), verdict.status is Status.OK) for each, verdict in pairs
        )
        row(
            spec,
            *(counts[key] for key in [(True, True), (False, False), (True, False), (False, True)]),
        )
        total += counts
    agreed = total[True, True] + total[False, False]
    print(f"\nThe two agree on {agreed} of {total.total()}: {agreed / total.total():.1%}.")


def main() -> None:
    parts = {part.__name__: part for part in (kernels, buffers)}
    parser = new_parser("scripts.bench.ascend.kernels", __doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("specs", nargs="*", metavar="SPEC")
    parser.add_argument("--target", default="ascend")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_intermixed_args()
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
