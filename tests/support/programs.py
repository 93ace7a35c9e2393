"""Spaces and random candidates, and this CPU to run them on."""

import math
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from measure.cpu.device import CpuDevice
from measure.cpu.workers import CpuWorkers
from measure.device import DeviceSettings
from nltsp.codegen.cpu.tir import module
from nltsp.cost.tir_reader import read_tree
from nltsp.ir.chips.cpu import runnable_chips
from nltsp.ir.index import Index
from nltsp.ir.nest import Nest
from nltsp.ir.target import Memory, Target
from nltsp.outcome import Status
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
    """A SPEC with ranges is taken at the top of them."""
    dtype = "float16" if target.kind == "ascend" else "float32"
    workload = parse_spec(spec, dtype)
    workload = workload.at({each.name: each.most for each in workload.ranges.each})
    return Space.of(workload, target, **{"on_device": False} | options)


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
            CpuDevice(
                CpuWorkers([workload.problem], target, DeviceSettings(Path(folder), 0, timeout_s))
            )
        ) as device,
    ):
        yield device


def outcomes(device, programs):
    found = dict(device.measure(programs, None, math.inf))
    return [found[at] for at in range(len(programs))]


def tree_from_tir(program):
    buffers = program.inputs + program.outputs
    timed_part = Nest(program.inputs, program.outputs, (), program.body)
    return read_tree(module(timed_part, [tuple(map(int, buffer.shape)) for buffer in buffers]))


def assert_trees_agree(space, rng):
    for sketch in space.sketches:
        rows = population(sketch, rng, 2)
        batch = sketch.trees(rows)
        for at, row in enumerate(rows.tolist()):
            program = Candidate(sketch, tuple(row)).program
            where = space.workload.spec, sketch.name, row
            if sketch.family in ("online", "blocks"):  # In TIR, a loop that ends early has a guard.
                assert batch[at].loops == tree_from_tir(program).loops, where
                continue
            assert replace(batch[at], options=()) == tree_from_tir(program), where
            stated = {o.name: o.value for o in batch[at].options if o.name != "bank_conflicts"}
            assert stated == {name: int(value) for name, value in program.options}, where


def assert_kernels_are_right(space, rng, count):
    candidates = {c.program: c for c in [space.default, *random_candidates(space, rng, count)]}
    with cpu_device(space.workload, space.target) as device:
        found = outcomes(device, list(candidates))
    pairs = zip(candidates.values(), found, strict=True)
    failed = [(c.sketch.name, c.values, o.reason) for c, o in pairs if o.status is not Status.OK]
    assert not failed, (space.workload.spec, space.target.chip)
