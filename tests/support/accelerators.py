"""Run an algorithm's kernels on given arrays: in Ascend's interpreter, or through OpenCL."""

from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from hypothesis import given, note
from hypothesis import strategies as st

from measure.ascend.interpreter import twin_source
from measure.checks.verify import Problem
from measure.device import DeviceSettings
from measure.gpu.checking import MARGIN_BYTES
from measure.kinds import accelerator_of
from measure.sources import source_of
from nltsp.codegen.triton.source import launches
from nltsp.errors import InputError
from nltsp.ir.chips.ascend import ascend_target
from nltsp.outcome import Failure
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.gpu.launches import plan_in
from nltsp.schedule.sketch import Candidate
from scripts.data.sampling import population
from tests.support.generated import examples, generators
from tests.support.gpus import target_of
from tests.support.random_stages import RandomAlgorithm
from tuner.backends.ascend import rules
from tuner.backends.gpu.sketches import sketches as gpu_sketches

# What an element holds until it is written.
UNWRITTEN = 77


def programs_of(sketches, rng):
    """Of each sketch, a random program if there is a generator, and else the default."""
    for sketch in sketches:
        rows = population(sketch, rng, 1).tolist() if rng else [sketch.default.values]
        yield from ((sketch.name, Candidate(sketch, tuple(row)).program) for row in rows)


class Ascend:
    target = ascend_target()

    def __init__(self, interpreters):
        self._interpreters = interpreters

    def programs(self, algorithm, rng=None):
        return [*programs_of(rules.sketches(algorithm, self.target), rng)]

    def run(self, program, inputs):
        found = launches(program, self.target)
        tensors = {b.name: Tensor.of(b) for each in found for b in each.arguments}
        arrays = {name: np.full(t.shape, UNWRITTEN, t.dtype) for name, t in tensors.items()}
        arrays |= {b.name: x for b, x in zip(program.inputs, inputs, strict=True)}
        files = {name: str(Path(f"{name}.npy").absolute()) for name in arrays}
        for name, array in arrays.items():
            np.save(files[name], array)
        runs = [
            (k.function, [b.name for b in k.arguments], k.programs, [*range(k.programs)])
            for k in found
        ]
        result = self._interpreters.call("interpret", twin_source(found), runs, files, timeout_s=60)
        assert not isinstance(result, Failure), (result.reason, twin_source(found))
        return [np.load(files[buffer.name]) for buffer in program.outputs]


class Gpu:
    def __init__(self, opencl, chip="sm_80"):
        self._opencl, self.target = opencl, target_of(chip)

    def programs(self, algorithm, rng=None):
        """PoCL has crashed on blocks of 1,024 threads with barriers, so the default stands in."""
        sketches = [*gpu_sketches(algorithm, self.target, False)]
        found = [p for p in programs_of(sketches, rng) if "KERNEL(1024)" not in self.source(p[1])]
        return found or [*programs_of(sketches, None)]

    def source(self, program):
        ends = ((*map(Tensor.of, each),) for each in (program.inputs, program.outputs))
        return source_of(program, Problem(*ends, 1, None), self.target)

    def run(self, program, inputs):
        worker, plan = self._opencl, plan_in(source := self.source(program))
        arrays = {t.name: np.full(t.shape, UNWRITTEN, t.dtype) for t in plan.outputs + plan.scratch}
        arrays |= {t.name: x for t, x in zip(plan.inputs, inputs, strict=True)}
        fenced = {
            name: worker.upload(np.pad(x.ravel().view(np.uint8), MARGIN_BYTES, constant_values=255))
            for name, x in arrays.items()
        }
        worker._options = worker.builds[-1]
        worker.bind(source, fenced)()
        for whole in map(worker.download, fenced.values()):
            assert (whole[:MARGIN_BYTES] == 255).all() and (whole[-MARGIN_BYTES:] == 255).all()
        raw = [worker.download(fenced[t.name])[MARGIN_BYTES:-MARGIN_BYTES] for t in plan.outputs]
        return [x.view(t.dtype).reshape(t.shape) for x, t in zip(raw, plan.outputs, strict=True)]


def assert_gives(device, algorithm, inputs, expected, rng=None, rtol=1e-5, atol=0):
    programs = device.programs(algorithm, rng)
    assert programs
    for name, program in programs:
        for got, right in zip(device.run(program, inputs), expected, strict=True):
            np.testing.assert_allclose(
                got.reshape(np.shape(right)), right, rtol, atol, err_msg=name
            )


def check_random_stages(device, usually, with_all):
    outcomes = Counter()

    @examples(usually, with_all)
    @given(st.composite(lambda draw: RandomAlgorithm(draw))(), generators)
    def check(made, rng):
        note(made.algorithm)
        try:
            assert_gives(device, made.algorithm, made.inputs, [made.expected], rng, 1e-4, 1e-4)
            outcomes["right"] += 1
        except InputError as error:
            assert "by a quotient or a remainder" in str(error)
            outcomes["refused"] += 1

    check()
    assert outcomes["refused"] < outcomes["right"]


@contextmanager
def estimated_device(space, folder):
    """The vendor's tools for Ascend, as the device of one space."""
    problems = [space.workload.problem]
    group = accelerator_of("ascend").stand_ins(problems, space.target, DeviceSettings(folder))
    with closing(group):
        yield group.device(0)
