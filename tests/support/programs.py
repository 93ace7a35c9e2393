"""Spaces and random candidates, and this CPU to run them on."""

import math
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from measure.cpu.device import CpuDevice
from measure.cpu.workers import CpuWorkers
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
