"""A kernel that is right on noise alone is never the winner, and a right one always may be."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tvm import te, topi

from measure.sources import source_of
from measure.workers.job import add_harder, harder_failure, write_job
from nltsp.codec import decode
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.chips.cpu import cpu_target
from nltsp.ir.values.nodes import Const, apply, cast
from nltsp.outcome import Outcome, Status
from scripts.data.sampling import random_spec_of
from scripts.soak.faults import with_last_store
from tests.support.accelerators import estimated_device
from tests.support.functions import function
from tests.support.gpus import gpu_space
from tests.support.programs import cpu_device, outcomes, random_candidates, space_of
from tuner.backends.space import Space
from tuner.workloads.spec import OPERATORS
from tuner.workloads.tir.prim_func import from_prim_func

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")


def changed(program, change):
    return with_last_store(program, lambda store: replace(store, value=change(store.value)))


def saturating(program):
    return changed(program, lambda y: apply("min", y, Const(100, y.dtype)))


@pytest.mark.parametrize(
    ("dtype", "fault", "kind"),
    [
        ("float32", saturating, "a large offset"),
        ("int32", lambda p: changed(p, lambda y: cast(cast(y, "int16"), "int32")), "whole range"),
    ],
)
def test_a_winner_on_the_cpu_is_checked_on_every_kind(dtype, fault, kind):
    space = space_of(f"matmul:m=16,n=16,k=16,dtype={dtype}", cpu_target())
    good, bad = space.default.program, fault(space.default.program)
    with cpu_device(space.workload, space.target) as device:
        assert outcomes(device, [bad])[0].status is Status.OK
        refusal = device.choose([bad], 0)[0]
        assert refusal.status is Status.WRONG and kind in refusal.reason
        assert device.choose([good], 0)[0].status is Status.OK


def test_the_interpreter_checks_every_kind(ascend_tools, tmp_path):
    space = space_of("matmul:m=16,n=16,k=16", ascend_target())
    with estimated_device(space, tmp_path) as device:
        refusal = device.choose([saturating(space.default.program)], 1)[0]
    assert refusal.status is Status.WRONG and "a large offset" in refusal.reason


@pytest.mark.parametrize("in_a_bundle", [False, True])
def test_a_gpu_checks_every_kind(opencl, in_a_bundle):
    def failure(spec, change):
        space, job = gpu_space(spec), Path(spec[:4]).absolute()
        source = source_of(change(space.default.program), space.workload.problem, space.target)

        def measure(folder):
            return decode(Outcome, opencl.measure(str(folder), source, 0))

        first = write_job(space.workload.problem, job, 0)
        assert measure(job).status is Status.OK
        if in_a_bundle:
            add_harder(first, job)
        return (measure(job) if in_a_bundle else harder_failure(first, job, measure)) or measure(
            job
        )

    assert "is off by" in failure("max_pool2d:h=6,w=6,c=4", saturating).reason
    assert failure("layer_norm:m=4,n=40", lambda program: program).status is Status.OK


def assert_passes(space, rng):
    with cpu_device(space.workload, space.target) as device:
        for candidate in [space.default, *random_candidates(space, rng, 1)]:
            outcome = device.choose([candidate.program], 0)[0]
            assert (outcome.status, outcome.reason) == (Status.OK, ""), space.workload.spec


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_passes_on_every_kind(name, dtype):
    rng = np.random.default_rng([0, *name.encode(), *dtype.encode()])
    assert_passes(space_of(random_spec_of(name, rng, [dtype]), cpu_target()), rng)


def test_a_norm_of_short_rows_is_exact_at_a_large_offset():
    assert_passes(space_of("layer_norm:m=500,n=2", cpu_target()), np.random.default_rng(0))


def naive_softmax(x):
    return topi.exp(x) / topi.sum(topi.exp(x), 1, keepdims=True)


def naive_variance(x):
    mean, square = (topi.sum(each, 1) / 50.0 for each in (x, x * x))
    return square - mean * mean


def unit_rows(x):
    return topi.nn.relu(x / topi.sqrt(topi.sum(x * x, 1, keepdims=True)))


def halved_product(a):
    return te.compute(a.shape, lambda i, j: (a[i, j] * a[i, j] * 4).astype("int64") // 2)


@pytest.mark.sweep
@pytest.mark.parametrize("define", [naive_softmax, naive_variance, unit_rows, halved_product])
def test_a_kernel_is_not_blamed_for_what_its_users_formula_loses(define):
    func = function(define, (24, 50), dtype="int32" if define is halved_product else "float32")
    assert_passes(Space.of(from_prim_func(func), cpu_target()), np.random.default_rng(0))
