"""A `PrimFunc` with symbolic sizes is tuned once, and its kernel is right at every size."""

import numpy as np
import pytest
from tvm import te, topi

from nltsp import InputError
from tests.support.functions import function, tuned
from tests.support.runs import normal
from tuner.importers.prim_func import read_prim_func

N, M = te.var("n"), te.var("m", "int64")


def read(func, input_shape):
    return read_prim_func(func, input_shape, 1 << 30, False)


def smoothed(a):
    k = te.reduce_axis((0, 3), "k")
    return te.compute((a.shape[0] - 2,), lambda i: te.sum(a[i + k], axis=k), "y")


@pytest.mark.usefixtures("compiler", "warm_workers")
def test_a_product_with_weights_over_any_number_of_rows():
    func = function(lambda a, b: topi.nn.relu(topi.matmul(a, b)), (N, 24), (24, 40))
    kernel = tuned(func.with_attr("layout_free_buffers", [1]), input_shape="n=1..64")
    assert kernel.ranges == {"n": range(1, 65)}
    call = kernel.prepare(w := normal(24, 40))
    for n in [*range(1, 71), 1000]:
        np.testing.assert_allclose(call(x := normal(n, 24)), np.maximum(x @ w, 0), 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("compiler", "warm_workers")
def test_a_mean_over_a_varying_length_that_is_a_parameter_too():
    a, k = te.placeholder((N, M + 1), name="a"), te.reduce_axis((0, M + 1), "k")
    total = te.compute((N,), lambda i: te.sum(a[i, k], axis=k), "total")
    mean = te.compute((N,), lambda i: total[i] / (M + 1).astype("float32"), "mean")
    kernel = tuned(te.create_prim_func([a, mean, M]), input_shape="n=1..8,m=1..100")
    for m in [*range(2, 71), 3000]:
        np.testing.assert_allclose(kernel(x := normal(1 + m % 11, m)), x.mean(1), 1e-4, 1e-4)


def test_the_reference_at_a_point_and_the_sizes_that_are_possible():
    workload = read(function(smoothed, (N,)), "a=1..50")
    assert not workload.ranges.allows({"n": 2}) and workload.ranges.allows({"n": 3})
    (expected,) = workload.at({"n": 5}).problem.reference([np.arange(5, dtype="float32")])
    assert expected.values.ravel().tolist() == [3, 6, 9]


def test_one_size_gives_the_workload_of_the_fixed_function():
    fixed = read(function(smoothed, (9,)), None)
    assert read(function(smoothed, (N,)), {"n": 9}).spec == fixed.spec


def test_an_irregular_function_takes_one_size_and_no_range():
    func = function(lambda a: topi.argmax(a, 0), (N, 4))
    assert read(func, "n=7").problem.inputs[0].shape == (7, 4)
    with pytest.raises(InputError, match=r"range of sizes, because .*input_shape='n=7'"):
        read(func, "n=1..7")


@pytest.mark.parametrize(
    ("func", "input_shape", "message"),
    [
        (function(smoothed, (N,)), "k=1..4", "unknown input or dimension"),
        (function(smoothed, (N,)), "n=1..2", "empty at every size"),
        (function(topi.exp, (N, 4)), "n=1..2000000000", "Tune a smaller size"),
        (function(smoothed, (9,)), "n=4", "no symbolic sizes"),
        (function(topi.exp, (N, te.var("n"))), "n=4", "a name of its own"),
        (function(topi.exp, (M * M,)), "m=1..4", "no input's shape gives the size"),
    ],
)
def test_sizes_that_cannot_be_are_refused(func, input_shape, message):
    with pytest.raises(InputError, match=message):
        read(func, input_shape)
