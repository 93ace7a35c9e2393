"""A module means the same after `TunePass`, and an index out of range raises."""

import numpy as np
import pytest
import tvm
from tvm import relax

import tuner
from tests.support.runs import normal

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")


def tuned(function, *arrays, **options):
    builder = relax.BlockBuilder()
    params = [relax.Var("x", relax.TensorType(x.shape, x.dtype.name)) for x in arrays]
    with builder.function("main", params):
        with builder.dataflow():
            results = builder.emit_output(tuple(map(builder.emit, function(*params))))
        builder.emit_func_output(results)
    module = tuner.TunePass(trials=0, store=None, **options)(builder.get())
    assert "nltsp_" in module.script()
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    return lambda *given: [each.numpy() for each in main(*map(tvm.runtime.tensor, given))]


def test_calls_that_differ_only_in_a_constant():
    ids = np.array([3, 7, -1, -1])
    run = tuned(lambda x: [relax.op.equal(x, relax.const(n, "int64")) for n in (-1, 3)], ids)
    assert [each.tolist() for each in run(ids)] == [[0, 0, 1, 1], [1, 0, 0, 0]]


@pytest.mark.parametrize("training", [True, False])
def test_a_batch_norm_in_training_has_the_statistics_of_its_batch(training):
    def norm(x):
        one, zero = (relax.const(np.full(3, n, "float32")) for n in (1, 0))
        return [relax.op.nn.batch_norm(x, one, zero, zero, one, 1, training=training)[0]]

    x = normal(8, 3) * 2 + 5
    right = (x - x.mean(0)) / x.std(0) if training else x
    np.testing.assert_allclose(tuned(norm, x)(x)[0], right, 1e-4, 1e-4)


def test_a_large_group_norm_is_not_refused_because_tvms_own_sums_cancel():
    def norm(x):
        one, zero = (relax.const(np.full(4, n, "float32")) for n in (1, 0))
        return [relax.op.nn.group_norm(x, one, zero, 2, 1, [2, 3])]

    x = normal(1, 4, 96, 96)
    groups = x.reshape(2, -1)
    right = (groups - groups.mean(1, keepdims=True)) / groups.std(1, keepdims=True)
    np.testing.assert_allclose(tuned(norm, x)(x)[0], right.reshape(x.shape), 1e-4, 1e-4)


def test_half_precision_is_summed_in_float32():
    x = np.full((2, 3000), 1, "float16")
    run = tuned(lambda x: [relax.op.matmul(x, relax.const(np.ones((3000, 2), "float16")))], x)
    assert (run(x)[0] == 3000).all()


def test_an_index_out_of_range_in_plain_loops_raises():
    x, at = normal(2, 3), np.array([[2], [0]])
    run = tuned(lambda x, at: [relax.op.gather_elements(x, at, 1)], x, at)
    np.testing.assert_array_equal(run(x, at)[0], np.take_along_axis(x, at, 1))
    with pytest.raises(ValueError, match="an index outside its array"):
        run(x, at + 1)


@pytest.mark.parametrize("objective", ["latency", "memory"])
def test_an_index_out_of_range_raises(objective):
    table, rows = normal(5, 4), np.array([4, 0])
    run = tuned(lambda at: [relax.op.take(relax.const(table), at, 0)], rows, objective=objective)
    np.testing.assert_array_equal(run(rows)[0], table[rows])
    with pytest.raises(ValueError, match="an index outside 0 to 4"):
        run(np.array([2**32 + 1, 0]))
