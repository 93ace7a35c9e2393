from dataclasses import replace

import numpy as np
import pytest
import torch
import tvm
from tvm import te, topi

from nltsp import InputError, TuningError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.cpu import cpu_target
from nltsp.outcome import Status
from scripts.soak.faults import half_written
from tests.support.functions import function, script, tuned
from tests.support.programs import AVX2, cpu_device, outcomes, random_candidates
from tests.support.runs import normal, python, records
from tuner.backends.space import Space
from tuner.workloads.tir.prim_func import from_prim_func

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")


def dense_relu():
    return function(lambda x, w, b: topi.nn.relu(topi.matmul(x, w) + b), (37, 50), (50, 45), (45,))


FUNCTIONS = {
    "dense, bias and relu": dense_relu,
    "constant weights": lambda: dense_relu().with_attr("layout_free_buffers", [1]),
    "half-precision matmul": lambda: function(topi.matmul, (20, 300), (300, 24), dtype="float16"),
    "half-precision log-softmax": lambda: function(topi.nn.log_softmax, (16, 150), dtype="float16"),
    "half precision inside": lambda: function(
        lambda x, w: topi.cast(topi.matmul(x, w), "float32"), (9, 256), (256, 20), dtype="float16"
    ),
    "integer division": lambda: function(topi.floor_divide, (40,), (40,), dtype="int32"),
    "group norm": lambda: function(
        lambda x, g, b: topi.nn.group_norm(x, g, b, 4, 1, [2, 3]), (2, 16, 9, 11), (16,), (16,)
    ),
    "an average that leaves out the padding": lambda: function(
        lambda a: topi.nn.pool2d(
            a, (3, 3), (1, 1), (1, 1), (1,) * 4, "avg", count_include_pad=False
        ),
        (1, 4, 9, 19),
    ),
    "a product and a shift": lambda: function(
        lambda x, w: topi.right_shift(topi.matmul(x, w), 3), (9, 40), (40, 24), dtype="int16"
    ),
    "rounding": lambda: function(lambda x: topi.round(x / 0.03) * 0.03, (512, 1024)),
    "softmax": lambda: function(topi.nn.softmax, (3, 50, 130)),
    "int8 transpose": lambda: function(topi.transpose, (19, 33), dtype="int8"),
    "two outputs": lambda: function(lambda a: [topi.max(a, 0), topi.tanh(a)], (30, 21)),
    "concatenate": lambda: function(lambda a, b: topi.concatenate([a, b], 1), (5, 21), (5, 13)),
    "max pool": lambda: function(
        lambda a: topi.nn.pool2d(a, (3, 3), (2, 2), (1, 1), (1,) * 4, "max"), (1, 8, 15, 15)
    ),
    "NCHW convolution": lambda: function(
        lambda x, w: topi.nn.relu(topi.nn.conv2d_nchw(x, w, 1, 1, 1)),
        (2, 16, 9, 11),
        (24, 16, 3, 3),
    ).with_attr("layout_free_buffers", [1]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep
def test_the_same_rules_schedule_a_users_function(name):
    space = Space.of(from_prim_func(FUNCTIONS[name]()), cpu_target())
    assert isinstance(space.workload.algorithm, Algorithm)
    candidates = random_candidates(space, np.random.default_rng(0), max(len(space.sketches), 3))
    with cpu_device(space.workload, space.target) as device:
        found = outcomes(device, list({candidate.program for candidate in candidates}))
    assert {(outcome.status, outcome.reason) for outcome in found} == {(Status.OK, "")}


def test_an_epilogue_is_inlined_and_fused_into_the_store():
    default = Space.of(from_prim_func(dense_relu()), AVX2).default
    update, store = default.tree.statements
    assert [access.buffer for access in store.accesses] == ["compute", "acc", "c"]
    assert update.path[0] == store.path[0]


@pytest.mark.scenario("Measuring alters data")
def test_a_sum_into_a_zeroed_output_is_the_same_on_every_call():
    body = "\n    for i in range(120):\n        total[0] = total[0] + a[i]"
    kernel, a = (
        tuned(script('a: T.Buffer(120, "float32"), total: T.Buffer(1, "float32")', body)),
        normal(120),
    )
    assert [kernel(a)[0] for _ in range(3)] == pytest.approx([a.sum()] * 3, abs=1e-4)


def test_a_maximum_with_no_initial_value_starts_from_the_callers():
    body = "\n    for i in range(120):\n        peak[0] = T.max(peak[0], a[i])"
    kernel = tuned(script('a: T.Buffer(120, "float32"), peak: T.Buffer(1, "float32")', body))
    a = -1 - np.abs(normal(120))
    assert kernel(a, np.array([-99], "f4")) == a.max()


@pytest.mark.scenario("Measuring alters data")
def test_scaling_in_place_never_touches_the_callers_array():
    body, a = "\n    for i in range(120):\n        a[i] = a[i] * 3.0", normal(120)
    kernel = tuned(script('a: T.Buffer(120, "float32")', body), inputs=[a])
    for _ in range(2):
        np.testing.assert_array_equal(kernel(a), normal(120) * 3)
    np.testing.assert_array_equal(a, normal(120))


def test_exp_and_its_kin_are_accurate_everywhere():
    a = te.placeholder((3006,))
    kernel = tuned(
        te.create_prim_func([a, topi.exp(a), topi.sigmoid(a), topi.tanh(a), topi.erf(a)])
    )
    small, special = np.geomspace(1e-20, 5, 1000), [0, np.inf, -np.inf, np.nan, 100, -100]
    x = np.concatenate([np.linspace(-86, 88.7, 1000), small, -small, special]).astype("f4")
    for y, name in zip(kernel(x), ("exp", "sigmoid", "tanh", "erf"), strict=True):
        exact = getattr(torch, name)(torch.tensor(x).double()).float()
        np.testing.assert_allclose(y, exact, rtol=2e-6, atol=1e-37)


def test_a_guarded_division_stays_guarded():
    def divide(x, y):
        return te.compute(x.shape, lambda i: tvm.tirx.if_then_else(y[i] != 0, x[i] // y[i], 0))

    kernel, x = tuned(function(divide, (32,), (32,), dtype="int32")), np.arange(32, dtype="i4")
    assert kernel(x, x % 2 * 3).tolist() == [n // 3 * (n % 2) for n in range(32)]


def test_inputs_are_drawn_or_given_so_that_the_check_proves_something():
    roots = function(lambda x, w: topi.matmul(topi.sqrt(x), w), (8, 40), (40, 24))
    space = Space.of(from_prim_func(roots), cpu_target())
    with cpu_device(space.workload, space.target) as device:
        good, half = outcomes(device, [space.default.program, half_written(space.default.program)])
    assert good.max_error > 0 and half.status is Status.WRONG

    far = function(lambda x: topi.log(x - 100), (16,))
    with pytest.raises(TuningError, match=r"mostly NaN or infinite.*inputs="):
        tuned(far)
    x = np.arange(101, 117, dtype="f4")
    np.testing.assert_allclose(tuned(far, inputs=[x])(x), np.log(x - 100), atol=1e-6)


def test_weights_may_come_first():
    func = function(topi.matmul, (20, 30), (30, 24)).with_attr("layout_free_buffers", [0])
    w, x = normal(20, 30), normal(30, 24)
    np.testing.assert_allclose(tuned(func).prepare(w)(x), w @ x, atol=1e-4)


def test_plain_loops_with_the_initialisation_inside():
    parameters = ", ".join(f'{name}: T.Buffer((9, 9), "float32")' for name in "abc")
    body = """
    for i, j in T.grid(9, 9):
        c[i, j] = 1.0
        for k in range(9):
            c[i, j] += a[i, k] * b[j, k]"""
    a = normal(9, 9)
    kernel = tuned(script(parameters, body), target=tvm.target.Target("llvm"))
    np.testing.assert_allclose(kernel(a, a), a @ a.T + 1, atol=1e-5)
    assert isinstance(kernel.mod, tvm.IRModule)


@pytest.mark.scenario("Records do not replay")
def test_a_record_rebuilds_the_same_program_in_a_new_process():
    tuned(func := function(lambda a: a * 2, (128, 128)))
    source = """
import pathlib
from tvm import te
from nltsp.records.log import RecordLog
from tuner.backends.space import Space
from tuner.workloads.tir.prim_func import from_prim_func
a = te.placeholder((128, 128), name="a")
workload = from_prim_func(te.create_prim_func([a, a * 2]))
(record,) = RecordLog(pathlib.Path("run/records.jsonl")).read()
print(workload.spec, Space.of(workload, record.target).rebuild(record).program)
"""
    (record,), only = records("run"), Space.of(from_prim_func(func), cpu_target()).default
    assert python(source) == f"{record.workload} {only.program}" and only.tree == record.tree


@pytest.mark.scenario("Non-constant loop bounds")
def test_a_symbolic_batch_needs_a_range():
    linear = function(topi.matmul, (te.var("batch"), 784), (784, 128))
    with pytest.raises(InputError, match=r"0 of the input .a. is symbolic .*batch=1\.\.32"):
        tuned(linear)


@pytest.mark.scenario("Non-constant loop bounds")
def test_a_while_loop_is_refused_by_name():
    parameters = (
        'keys: T.Buffer(10, "int32"), values: T.Buffer(5, "int32"), at: T.Buffer(5, "int32")'
    )
    body = """
    for i in range(5):
        at[i] = 0
        while at[i] < 9 and keys[at[i]] < values[i]:
            at[i] = at[i] + 1"""
    with pytest.raises(InputError, match=r"the loop `while .*` has no fixed extent"):
        tuned(script(parameters, body))


LARGE = {
    "matmul": lambda: function(topi.matmul, (700, 512), (512, 512)),
    "padding, convolution and ReLU": lambda: function(
        lambda x, w: topi.nn.relu(topi.nn.conv2d_nhwc(x, w, 1, 1, 1)),
        (2, 56, 56, 64),
        (3, 3, 64, 64),
    ),
    "softmax of a product": lambda: function(
        lambda x, w: topi.nn.softmax(topi.matmul(x, w)), (3000, 16), (16, 4000)
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_function_is_checked_on_a_sample_of_its_rows(name):
    workload = from_prim_func(LARGE[name]())
    reference, (output,) = workload.problem.reference, workload.problem.outputs
    inputs = [normal(*tensor.shape) for tensor in workload.problem.inputs]
    (sampled,), (whole,) = reference(inputs), replace(reference, flops=1)(inputs)
    assert whole.rows is None and 32 < len(sampled.rows) < 0.8 * output.size / output.shape[-1]
    np.testing.assert_array_equal(sampled.values, whole.values[sampled.rows])


def test_a_users_names_stay_names_in_ascend_source(ascend_tools):
    x, w = (
        te.placeholder((20, 24), "float16", "import os; x"),
        te.placeholder((24, 40), "float16", "tl"),
    )
    bias = te.placeholder((40,), "float16", "lambda")
    kernel = tuned(
        te.create_prim_func([x, w, bias, topi.nn.relu(topi.matmul(x, w) + bias)]), target="ascend"
    )
    assert kernel.verified == "interpreter"
    assert "def launch(import_os_x, tl_, lambda_):" in kernel.path.read_text()


def test_this_tvm_can_still_save_json():
    """With apache-tvm-ffi 0.1.15 or later it segfaults, and a reference cannot reach its worker."""
    assert '"float32"' in tvm.ir.save_json(dense_relu())
