"""Fused kernels' stages against eager PyTorch, and their Triton against the stages."""

import math
import random
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from measure.ascend.sample import steps_of
from measure.ascend.work import Pipe, memory_bytes, work_of
from nltsp.codegen.triton.source import launch_of
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.validate import algorithm_faults
from nltsp.outcome import Status
from nltsp.schedule.sketch import Candidate
from tests.support.random_steps import (
    Passes,
    Step,
    forward_kernels,
    interpreted_as_evaluated,
    random_step,
)
from tuner.training.judging.vendor_tools import VendorTools
from tuner.training.kernels.fused_kernel import FusedKernel

TARGET = ascend_target()
INTERPRETED_STEPS = 700


@pytest.fixture(scope="module")
def vendor(ascend_tools, warm_workers, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "tuner.training.judging.vendor_tools._INTERPRETED_STEPS", 4 * INTERPRETED_STEPS
        )
        tools = VendorTools(ascend_tools, TARGET, tmp_path_factory.mktemp("parts"), None)
        with closing(tools):
            yield tools


def kernels_in(calls):
    return [call.plain for call in calls if isinstance(call, FusedKernel)]


def candidates(kernel, rng):
    """Of each sketch: the default, a random one, and one with its first hole at its least."""
    for sketch in kernel.sketches(TARGET):
        drawn = tuple(rng.choice(hole.choices) for hole in sketch.holes)
        least = (*(hole.choices[0] for hole in sketch.holes[:1]), *sketch.default.values[1:])
        for values in dict.fromkeys([sketch.default.values, drawn, least]):
            if not Candidate(sketch, values).excess():
                yield Candidate(sketch, values)


def check_kernel(vendor, kernel, candidate):
    program = candidate.program
    launch = launch_of(program.body, program, TARGET, "part")
    ((_, outcome),) = vendor.time([(kernel, program)])
    assert outcome.status is Status.OK, outcome.reason
    (refusal,) = vendor.refusals([program])
    assert not refusal or "overflow" in refusal.reason or "multibuffering" in refusal.reason
    if launch.tiles * steps_of(launch) <= INTERPRETED_STEPS:
        interpreted_as_evaluated(vendor, kernel, launch)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(75))
def test_the_stages_of_a_random_step_compute_what_eager_does(seed):
    passes, rng = Passes(random_step(seed)), random.Random(seed)
    passes.check(passes.calls())
    passes.check(passes.calls(cuts=[op for op in passes.graph.ops if rng.random() < 0.15]))
    passes.check(apart := passes.calls(sums_apart=True))
    for kernel in (kernel for kernel in kernels_in(apart) if not kernel.is_product):
        assert not kernel.sketches(TARGET)[0].default.excess()


CORNERS = {
    "all targets ignored": lambda d: [
        functional.cross_entropy(d.floats(5, 7), d.integers(1, 5), ignore_index=0, reduction=how)
        for how in ("mean", "sum", "none")
    ],
    "masked classes": lambda d: functional.cross_entropy(
        d.floats(5, 7).masked_fill(torch.arange(7) > 3, -math.inf), d.integers(4, 5), d.positives(7)
    ),
    "masked rows": lambda d: d.floats(9, 7).masked_fill(d.truths(9, 1), -math.inf).softmax(-1),
    "far from zero": lambda d: [
        *torch.var_mean(d.floats(5, 7, 3) + 100, (0, 2)),
        d.floats(7).std(),
    ],
    "other bases": lambda d: d.floats(5, 7).exp2() + d.positives(7).log2() * d.positives(7).log10(),
    "near zero": lambda d: (d.floats(5, 7) * 1e-4).log1p() * 1e4,
    "scaled products": lambda d: torch.baddbmm(
        d.floats(7), d.floats(2, 5, 3), d.floats(2, 3, 7), beta=0.5, alpha=2
    ),
    "one-sided clamps": lambda d: d.floats(5, 7).clamp_max(0.2) + d.floats(7).clamp_min(0.1),
    "a number as truth": lambda d: d.floats(7) * torch.full((7,), 2, dtype=torch.bool),
    "a truncated range": lambda d: d.floats(7) * torch.arange(0.5, 7.5, dtype=torch.int64),
    "rows against columns": lambda d: (x := d.floats(80, 80)).softmax(0) * x.softmax(1) - x.sum(1),
    "a join inside a row": lambda d: torch.cat([d.floats(21), d.floats(19)]).view(5, 8).softmax(0),
    "a product used twice": lambda d: (x := d.floats(16, 20) @ d.floats(20, 16)) + x.t(),
}


@pytest.mark.parametrize("function", CORNERS.values(), ids=CORNERS)
def test_corners_of_the_formulas(function):
    passes = Passes(Step(function))
    passes.check(passes.calls())


KINDS = {
    "a fill": lambda d: [torch.zeros(12), torch.ones(()), torch.ones(3, 100).sum(1)],
    "empty shares": lambda d: (d.floats(3, 36, 6)[:, 1:] + 1).sum((0, 1)),
    "a sum of one row": lambda d: d.floats(1, 7).expand(100, 7).sum(0),
    "rows and their sum": lambda d: [y := d.floats(67, 41).softmax(-1), y.sum(0)],
    "long rows": lambda d: d.floats(2, 50_021).log_softmax(-1),
    "a sum of short runs": lambda d: (d.floats(2, 45, 390) * d.floats(45, 1)).sum(),
    "truths and positions": lambda d: (d.floats(41, 67).t().tril() > 0.7) & d.truths(41),
    "a ragged product": lambda d: (d.floats(39, 67).t() @ d.floats(130, 39).t()).relu(),
    "a product with three results": lambda d: [
        y := (d.floats(39, 20) @ d.floats(20, 70) + d.floats(70)).tril(),
        y.tanh() * y,
        y > 5.5,
    ],
    "a product in two layouts": lambda d: [
        (y := d.floats(39, 20) @ d.floats(20, 70)).t().contiguous(),
        y * d.floats(39, 1),
    ],
    "products between heads": lambda d: (
        (d.floats(3, 18, 20) @ d.floats(3, 24, 20).mT).transpose(0, 1).contiguous()
    ),
}


@pytest.mark.parametrize("function", KINDS.values(), ids=KINDS)
def test_each_kind_of_kernel_has_programs_that_write_what_it_computes(vendor, function):
    for kernel in forward_kernels(function):
        found = [*candidates(kernel, random.Random(0))]
        assert found
        for candidate in found:
            check_kernel(vendor, kernel, candidate)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(100, 112))
def test_the_kernels_of_a_random_step_write_what_their_stages_compute(vendor, seed):
    kernels, rng = kernels_in(Passes(random_step(seed)).calls()), random.Random(seed)
    for kernel in rng.sample(kernels, min(len(kernels), 2)):
        for candidate in candidates(kernel, rng):
            check_kernel(vendor, kernel, candidate)


def test_the_cube_gets_no_operand_that_is_the_same_all_along_the_sum():
    (kernel,) = forward_kernels(lambda d: d.floats(20, 1).expand(20, 16) @ d.floats(16, 32))
    assert not kernel.sketches(TARGET)


def test_the_cube_writes_no_result_whose_batch_runs_along_memory():
    (kernel,) = forward_kernels(
        lambda d: (d.floats(4, 20, 16) @ d.floats(4, 16, 32)).permute(1, 2, 0).contiguous()
    )
    assert not kernel.sketches(TARGET)


def test_each_result_of_a_product_is_counted_and_what_they_share_is_computed_once():
    def step(d):
        y = (d.floats(64, 32) @ d.floats(32, 128)).erf()
        return [y + 1, (y * 2).half()]

    (kernel,) = forward_kernels(step)
    program = kernel.sketches(TARGET)[0].default.program
    text = launch_of(program.body, program, TARGET, "part").text
    assert [text.count(f"tl.{word}(") for word in ("dot", "erf", "store")] == [1, 1, 2]
    copies = work_of(program.body, program).copies
    assert sum(copy.pipe is Pipe.VECTOR_STORE for copy in copies) == 2
    assert memory_bytes(program.body, (), 1 << 20)[1] == 64 * 128 * (4 + 2)


def test_a_kernel_is_a_valid_algorithm_whose_results_share_a_stage():
    def step(d):
        y = (d.floats(200, 24).softmax(-1) * d.floats(24)).half()
        return [y, y > 0, y.float().sum(0), y.float().square().sum(0)]

    algorithm = forward_kernels(step)[0].algorithm
    assert not [*algorithm_faults(algorithm)]
    stages = [(stage.combine, len(stage.reduce), len(stage.writes)) for stage in algorithm.stages]
    assert stages == [("max", 1, 1), ("add", 1, 1), ("add", 0, 2), ("add", 1, 2)]


def test_a_fingerprint_is_of_what_a_kernel_computes_and_not_of_its_buffers():
    def fingerprints(*scales):
        return [
            kernel.fingerprint
            for kernel in forward_kernels(lambda d: [d.floats(8, 5).exp() * n for n in scales])
        ]

    first, second, third = fingerprints(2, 2, 3)
    assert first == second != third
    assert fingerprints(3) == [third]


GOLDEN = """\
@triton.jit
def part(x0, y1, y2):
    a0 = tl.arange(0, 24)
    a1 = tl.arange(0, 5)
    for tile in range(tl.program_id(0), 40, tl.num_programs(0)):
        p = tile
        x0_block = tl.load(x0 + (p * 120) + a1[:, None] * 24 + a0[None, :])
        v2 = tl.max(x0_block, 1, propagate_nan=True)
        v3 = tl.exp(x0_block - v2[:, None])
        v4 = tl.sum(v3, 1)
        v5 = 1.0 / v4
        v6 = v3 * v5[:, None]
        tl.store(y1 + (p * 120) + a1[:, None] * 24 + a0[None, :], v6)
        sum1 = tl.sum(v6, 0)
        tl.store(y2 + (p * 24) + a0, sum1)"""


def test_a_kernel_prints_as_triton():
    kernel, _ = forward_kernels(lambda d: [y := d.floats(200, 24).softmax(-1), y.sum(0)])
    program = kernel.sketches(TARGET)[0].default.program
    assert launch_of(program.body, program, TARGET, "part").text == GOLDEN


def estimate_us(vendor, kernel):
    """With tiles of four rows."""
    sketch = kernel.sketches(TARGET)[0]
    holes = [replace(h, default=4) if h.name.endswith("rows") else h for h in sketch.holes]
    ((_, outcome),) = vendor.time([(kernel, replace(sketch, holes=tuple(holes)).default.program)])
    return outcome.times_us[0]


def test_an_estimate_grows_with_the_arithmetic_and_with_a_sum_across_rows(vendor):
    def time_us(function):
        step = lambda d: function(d.floats(1280, 512) * d.floats(512))  # noqa: E731
        return estimate_us(vendor, forward_kernels(step)[0])

    assert time_us(lambda x: x) < time_us(torch.exp) < time_us(lambda x: x.exp().erf())
    assert time_us(lambda x: x.sum(0)) < time_us(lambda x: x.exp().sum(0))
    assert time_us(torch.exp) < time_us(lambda x: [x.exp(), x.exp().sum(0)])
