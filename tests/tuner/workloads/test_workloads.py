import re

import numpy as np
import pytest
import torch

from measure.checks.compare import max_error
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.values.nodes import Buffer, Several, cast
from scripts.data.sampling import random_spec_of
from tests.support.runs import command, normal
from tuner.algorithms.winograd import Sliding
from tuner.algorithms.winograd.toom_cook import transforms
from tuner.backends.targets import resolve_target
from tuner.tune import make_parser
from tuner.workloads.spec import OPERATORS, parse_spec
from tuner.workloads.workload import needed_bytes

CLEAN = "conv2d:n=1,h=28,w=14,ci=64,co=64,k=5,stride=1,pad=2,dilation=1,groups=1,dtype=float16"


@pytest.mark.parametrize(
    "spec",
    [
        CLEAN,
        "conv2d:k=5,w=14,h=28,dtype=float16",
        "  Conv2D : H = 28 , W=14,\tK=5, DType=FP16,\n",
        "conv2d h=28 w=14; k=05 dtype=half",
        "conv2d\N{FULLWIDTH COLON}h=28\N{FULLWIDTH COMMA}w=14,\xa0k=5,k=5,dtype=float16",
    ],
)
def test_case_spaces_and_order_do_not_matter(spec):
    workload = parse_spec(spec)
    assert (workload.spec, workload.label) == (CLEAN, "conv2d-h28-w14-k5-float16")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("conv2", "unknown workload 'conv2'. Did you mean 'conv2d'?"),
        ("batchmatmul", "Did you mean 'batch_matmul'?"),
        ("", "unknown workload ''"),
        ("conv2d:strid=2", "unknown conv2d key 'strid'. Did you mean 'stride'?"),
        ("conv2d:padding=2", "Did you mean 'pad'?"),
        ("matmul:dtype=flaot32", "Did you mean 'float32'?"),
        ("matmul:512", "'512' is not a key=value pair"),
        ("matmul:m=1,024", "'024' is not a key=value pair"),
        ("matmul:m=3,m=4", "m=3 and m=4 contradict"),
        ("conv2d:act=rleu", "unknown act 'rleu'. Did you mean 'relu'?"),
        ("softmax:dtype=int32", "dtype=int32 is impossible"),
        ("max_pool2d:k=3,pad=2", "pad=2 is over half of k=3"),
        ("conv2d_transpose:output_pad=2", "output_pad=2 is impossible"),
        ("conv2d:h=0", "h=0 is impossible"),
        ("conv2d:pad=-1", "pad=-1 is impossible"),
        ("conv2d:k=2.5", "k=2.5 is impossible"),
        ("conv2d:k=", "k= is impossible"),
        (f"matmul:m={10**30}", f"m={10**30} is impossible"),
        ("conv2d:groups=5", "groups=5 does not divide ci=64"),
        ("conv2d:w=2,k=5,pad=1", "does not fit in w=2"),
        ("conv2d:h=28,n=100000", "n=100000: the arrays need"),
        ("matmul:m=8,n=900000,k=800000", "k=800000"),
        ("conv2d:pad=2000000000,stride=2000000000", "pad=2000000000"),
        ("matmul:" + "m=1," * 10_000, "over 1000 characters"),
    ],
)
def test_a_wrong_spec_is_refused_with_its_cause(spec, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_spec(spec, memory_bytes=16 << 30)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("acsend", "Did you mean 'ascend'?"),
        ("cpu:avx521", "Did you mean 'avx512'?"),
        ("ascend:901B1", "Did you mean '910B1'?"),
        ("ascend:910C", "Name one of them: 910_9362"),
        ("ascend:310P3", "no rules for the Ascend 310P3"),
        (7, "must be a name"),
    ],
)
def test_a_wrong_target_is_refused(target, message):
    with pytest.raises(InputError, match=re.escape(message)):
        resolve_target(target)


def test_a_target_is_read_in_any_case():
    assert str(resolve_target(" Ascend : 910b1")) == "ascend:910B1"
    typed = [resolve_target(f"ascend:{name}").chip for name in ("910b4_1", "Ascend-910-9382")]
    assert typed == ["910B4-1", "910_9382"]


@pytest.mark.scenario("Incomplete target")
def test_what_a_tvm_target_leaves_open_is_detected():
    import tvm

    assert resolve_target(tvm.target.Target("llvm")) == resolve_target("cpu")
    host = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": 1}
    assert resolve_target(tvm.target.Target(host)) == resolve_target("cpu", threads=1)


def test_help_and_list_show_the_true_defaults():
    defaults = {name: parse_spec(name).spec.removesuffix(",dtype=float32") for name in OPERATORS}
    assert set(defaults.values()) < set(command("--list").stdout.splitlines())
    assert all(defaults[name] in make_parser().format_help() for name in ("conv2d", "matmul"))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", OPERATORS)
def test_the_reference_agrees_with_torch(name, seed):
    spec = random_spec_of(name, np.random.default_rng([seed, *name.encode()]))
    workload = parse_spec(spec.rpartition("=")[0] + "=float64")
    inputs = [normal(*tensor.shape, dtype="float64") for tensor in workload.problem.inputs]
    theirs = workload.in_torch(*map(torch.from_numpy, inputs))().numpy()
    assert theirs.shape == workload.problem.outputs[0].shape
    (whole,) = workload.problem.reference(inputs)
    assert whole.rows is None and max_error(theirs, whole) < 1e-12
    (some,) = workload.problem.reference(inputs, np.arange(len(whole.values))[::3])
    assert max_error(theirs, some) < 1e-12


def test_the_reference_of_silu_keeps_its_digits_far_below_zero():
    problem = parse_spec("matmul:m=1,n=1,k=1,act=silu,dtype=float64").problem
    (expected,) = problem.reference([np.array([[-8.0]]), np.array([[5.0]])])
    assert expected.values.item() == pytest.approx(-40 * np.exp(-40), rel=1e-12, abs=0)


def test_a_large_reference_is_a_sample_with_both_ends():
    problem = parse_spec("matmul:m=20000,n=2000,k=2").problem
    x, w = (normal(*tensor.shape) for tensor in problem.inputs)
    (expected,) = problem.reference([x, w])
    assert len(expected.rows) < 10000 and (expected.rows[0], expected.rows[-1]) == (0, 19999)
    np.testing.assert_allclose(expected.values, x[expected.rows] @ w, atol=1e-5)


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (3, 1), (5, 1), (3, 2), (7, 2), (11, 4)])
def test_winograds_matrices_compute_a_correlation(size, stride):
    tiles = Sliding(size, stride).tiles
    assert tiles
    for m in tiles:
        for_data, for_weights, for_result = (
            np.array(x, float) for x in transforms(m, size, stride)
        )
        data, taps = normal((m - 1) * stride + size, dtype="float64"), normal(size, dtype="float64")
        found = for_result @ ((for_weights @ taps) * (for_data @ data))
        np.testing.assert_allclose(found, np.correlate(data, taps)[::stride])


def test_the_memory_that_is_needed_counts_every_result_of_a_stage():
    x, (i,) = Buffer.of("x", "float32", 10), axes(i=10)
    stage = Stage.of("y", (i,), Several((x.at(i.var), cast(x.at(i.var), "float64"))))
    both = Algorithm("both", (x,), tuple(write.buffer for write in stage.writes), (stage,))
    assert needed_bytes(both) == 2 * 40 + 40 + 80
