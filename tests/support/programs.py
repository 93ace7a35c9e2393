"""Random workloads and candidates, and this CPU to run them on."""

import math
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from measure.cpu.device import CpuDevice
from measure.cpu.workers import CpuWorkers
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import runnable_chips
from nltsp.ir.index import Index
from nltsp.ir.target import Memory, Target
from nltsp.schedule.sketch import Candidate, Limit
from scripts.data.sampling import population
from tuner.backends.space import Space
from tuner.workloads.spec import parse_spec

# For tests that build nothing, and so must not depend on the machine.
AVX2 = Target(
    "cpu",
    "avx2",
    "a test CPU",
    2,
    32,
    16,
    3.0,
    (Memory("L1", 32 << 10, 32), Memory("L2", 512 << 10, 10)),
)


def space_of(spec, target=AVX2, **options):
    dtype = "float16" if target.kind == "ascend" else "float32"
    return Space.of(parse_spec(spec, dtype), target, **{"on_device": False} | options)


def all_illegal(space):
    never = Limit("L1", Index.of(2048), 1024)
    return replace(space, sketches=tuple(sketch.limited(never) for sketch in space.sketches))


def random_spec(rng, dtypes=("float32",) * 6 + ("float16", "bfloat16", "float64", "int32")):
    def size(*options):
        return int(rng.choice(options))

    while True:
        kind, dtype = rng.random(), rng.choice(dtypes)
        options = f"bias={size(0, 0, 1)},act={rng.choice(['none'] * 3 + ['relu'])}"
        if kind < 0.3:
            keys = (
                f"m={size(1, 5, 17, 64, 97)},n={size(1, 3, 16, 50, 131)},k={size(1, 7, 48, 1030)}"
            )
            spec = f"matmul:{keys}" if kind < 0.15 else f"batch_matmul:b={size(1, 3)},{keys}"
        elif kind < 0.55:
            spec = (
                f"conv2d:n={size(1, 2)},h={size(3, 7, 12)},w={size(3, 9, 23)},"
                f"ci={size(16, 22, 96)},co={size(16, 38, 80)},"
                f"pad={size(0, 1, 1, 2)},groups={size(1, 1, 2)}"
            )
        else:
            groups = size(1, 1, 1, 3, 20)
            spec = (
                f"conv2d:n={size(1, 2)},h={size(1, 5, 14)},w={size(1, 7, 31)},"
                f"ci={groups * size(1, 3, 8)},co={groups * size(1, 2, 19)},"
                f"k={size(1, 2, 3, 5)},stride={size(1, 1, 2, 3)},"
                f"pad={size(0, 1, 2, 4)},dilation={size(1, 1, 2)},groups={groups}"
            )
        try:
            parse_spec(spec := f"{spec},{options},dtype={dtype}")
            return spec
        except InputError:
            continue


def random_chip(rng):
    return str(rng.choice(runnable_chips()))


def random_candidates(space, rng, count):
    """Spread over as many sketches as there are."""
    order = rng.permutation(len(space.sketches))
    sketches = [space.sketches[order[at % len(order)]] for at in range(count)]
    return [Candidate(s, tuple(row.tolist())) for s in sketches for row in population(s, rng, 1)]


@contextmanager
def cpu_device(workload, target, timeout_s=None):
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(
            CpuDevice(CpuWorkers([workload.problem], target, Path(folder), 0, timeout_s))
        ) as device,
    ):
        yield device


def outcomes(device, programs):
    found = dict(device.measure(programs, None, math.inf))
    return [found[at] for at in range(len(programs))]
