"""A function that is tuned in MetaSchedule's space tests its indices, and sums in float32."""

import numpy as np
import pytest
import tvm
from tvm import te, topi

import tuner
from nltsp import InputError
from nltsp.codegen.cpu.strays import asserting
from tests.support.functions import function, script, tuned
from tests.support.runs import normal
from tuner.backends.cpu import fallback
from tuner.backends.kinds import backend_of
from tuner.workloads.tir.prim_func import from_prim_func

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")


def lookup(select, table=lambda x: x):
    x, ids = te.placeholder((6, 32), name="table"), te.placeholder((4,), "int64", "ids")
    rows = table(x)
    return te.create_prim_func([x, ids, te.compute((4, 32), lambda i, j: select(rows, ids[i], j))])


@pytest.mark.parametrize(
    "func",
    [
        lambda: lookup(lambda rows, at, j: rows[at.astype("int32"), j], topi.identity),
        lambda: lookup(lambda rows, at, j: rows[at, j]),
    ],
)
@pytest.mark.sweep
def test_an_index_outside_its_array_is_an_error(func):
    table, ids = normal(6, 32), np.array([5, 0, 3, 3])
    kernel = tuned(func(), inputs=[table, ids], trials=2)
    for call in (lambda at: kernel(table, at), lambda at: tuner.load("run").prepare(at)(table)):
        for stray in (6, -1, 2**32 + 1):
            with pytest.raises(InputError, match="an index in these inputs lies outside"):
                call(np.array([0, 1, stray, 2]))
        np.testing.assert_array_equal(call(ids), table[ids])


def test_an_index_that_is_not_used_may_be_anything():
    table, ids = normal(6, 32), np.array([5, -100, 3, 3])
    masked = lookup(lambda rows, at, j: te.if_then_else(at >= 0, rows[at, j], 0.0))
    kernel = tuned(masked, inputs=[table, ids], trials=2)
    np.testing.assert_array_equal(kernel(table, ids), table[ids.clip(0)] * (ids >= 0)[:, None])
    with pytest.raises(InputError, match="outside table"):
        kernel(table, -ids)
    by_tvm = tvm.compile(kernel.mod, "llvm")
    with pytest.raises(IndexError, match="outside table"):
        by_tvm(*map(tvm.runtime.tensor, (table, -ids, normal(4, 32))))


@pytest.mark.parametrize("table", [lambda x: x, topi.identity])
def test_tvm_raises_for_a_stray_under_every_schedule(table):
    func = lookup(lambda rows, at, j: rows[at, j], table)
    irregular, x = from_prim_func(func, has_examples=True).algorithm, normal(6, 32)
    sketches = fallback.sketches(irregular, 0, backend_of("cpu").target(None, 2))
    scheduled = [tvm.ir.load_json(each.program(each.default).function_json) for each in sketches]
    assert any("T.parallel" in each.script() for each in scheduled)
    for each in scheduled:
        run = tvm.compile(asserting(each).with_attr("tirx.is_scheduled", True), "llvm")
        rows, y = tvm.runtime.tensor(x), tvm.runtime.tensor(normal(4, 32))
        for stray in ([6, 0, 0, 0], [0, 0, 0, -1]):
            with pytest.raises(IndexError, match="outside"):
                run(rows, tvm.runtime.tensor(np.array(stray)), y)
        run(rows, tvm.runtime.tensor(np.array([5, 0, 3, 3])), y)
        np.testing.assert_array_equal(y.numpy(), x[[5, 0, 3, 3]])


def test_a_histogram_counts_past_half_precision_and_writes_nowhere_else():
    body = "\n    for i in range(5000):\n        h[a[i]] = h[a[i]] + T.float16(1)"
    func = script('a: T.Buffer(5000, "int32"), h: T.Buffer(3, "float16")', body)
    a, start = np.zeros(5000, "i4"), np.array([8, 1, 0], "f2")
    kernel = tuned(func, inputs=[a, start], trials=1)
    assert kernel(a, start).tolist() == [5008, 1, 0]
    with pytest.raises(InputError, match="outside h"):
        kernel(a + 3, start)


def test_an_index_that_cannot_be_tested_is_refused():
    body = """
    for i in range(4):
        with T.sblock("pick"):
            v = T.axis.spatial(4, i)
            row = T.match_buffer(table[ids[v], 0:2], (2,), "float32", offset_factor=1)
            y[v] = row[0]"""
    parameters = 'table: T.Buffer((6, 2)), ids: T.Buffer(4, "int32"), y: T.Buffer(4)'
    with pytest.raises(InputError, match=r"table is indexed by data in .* a matched buffer"):
        from_prim_func(script(parameters, body), has_examples=True)


def shuffled(x):
    return te.compute(x.shape, lambda i, j: x[i, (j * j) % x.shape[1]])


def both_moments(x):
    k, x = te.reduce_axis((0, x.shape[1])), shuffled(x)
    zeros = lambda *types: tuple(tvm.tirx.const(0, each) for each in types)  # noqa: E731
    pairs = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), zeros)
    total, squares = te.compute(x.shape[:1], lambda i: pairs((x[i, k], x[i, k] * x[i, k]), k))
    return total + squares


SUMS = {
    "a sum": (lambda x: topi.sum(shuffled(x), 1), lambda x: x.sum(1)),
    "a scan": (lambda x: topi.cumsum(x, 1), lambda x: x.cumsum(1)),
    "two sums at once": (both_moments, lambda x: (x + x * x).sum(1)),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float16") for name in SUMS), ("a sum", "bfloat16")]
)
@pytest.mark.sweep
def test_half_precision_is_summed_in_float32(name, dtype):
    define, in_numpy = SUMS[name]
    kernel, x = tuned(function(define, (2, 4096), dtype=dtype), trials=2), np.ones((2, 4096))
    np.testing.assert_array_equal(kernel(x.astype(dtype)), in_numpy(x).astype(dtype))


def test_a_maximum_keeps_a_nan():
    kernel = tuned(function(lambda x: topi.nn.relu(shuffled(x)), (2, 16)), trials=2)
    assert np.isnan(kernel(np.full((2, 16), np.nan, "f4"))).all()
