"""`TunePass` tunes a module with symbolic sizes once, and the result is right at every size."""

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op

import tuner
from nltsp.codegen.tir_nodes import find
from nltsp.ir.sizes import dimension
from tests.support.runs import normal
from tuner.session.ranges.cover import Variant

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")

N, M = (tirx.Var(name, "int64") for name in "nm")


def module_of(function, *kinds, **attributes):
    """Each of `kinds` is a shape of float32, or a shape and a type."""
    builder = relax.BlockBuilder()
    pairs = [kind if isinstance(kind, tuple) else (kind, "float32") for kind in kinds]
    params = [relax.Var("x", relax.TensorType(*pair)) for pair in pairs]
    with builder.function("main", params, attributes or None):
        with builder.dataflow():
            results = builder.emit_output(tuple(map(builder.emit, function(*params))))
        builder.emit_func_output(results)
    return builder.get()


def built(module):
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    return lambda *given: [each.numpy() for each in main(*map(tvm.runtime.tensor, given))]


def tuned(module, **options):
    tuning = tuner.TunePass(**{"trials": 0, "store": None} | options)
    result = tuning(module)
    assert not [line for line in tuning.skipped if " in main " in line]
    assert relax.analysis.check_well_formed(result)
    tvm.ir.assert_structural_equal(result["main"].ty, module["main"].ty)
    return result


def assert_same(module, result, inputs):
    ours, theirs = built(result), built(module)
    for given in inputs:
        for y, right in zip(ours(*given), theirs(*given), strict=True):
            np.testing.assert_allclose(y, right, 1e-4, 1e-4)
    return ours


def dense(x):
    return [op.nn.relu(op.matmul(x, relax.const(normal(24, 40))))]


def test_a_call_chooses_among_schedules_that_share_their_weights(monkeypatch):
    def both(candidates, *_):
        first = candidates[0]
        margin = 19 - dimension("n0")
        return [Variant(first, (margin,)), Variant(candidates[-1], (-1 - margin,))]

    monkeypatch.setattr("tuner.session.ranges.family.cover", both)
    module = module_of(dense, [N, 24])
    result = tuned(module, input_shape="n=1..64")
    assert len(find(result["main"], tvm.ir.GenericConst)) == 1
    assert "if margin >= " in result["nltsp_matmul"].script()
    assert_same(module, result, [[normal(n, 24)] for n in [*range(71), 1000]])


def attention(x):
    rows = op.matmul(op.reshape(x, [N * M, 8]), relax.const(normal(8, 8)))
    q = op.reshape(rows, [N, M, 8])
    shares = op.nn.softmax(op.matmul(q, op.permute_dims(x, [0, 2, 1])))
    return [op.matmul(shares, x), op.mean(rows, [0])]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["plain", "fused"])
def test_two_symbols_with_bounds_and_a_sum_of_varying_length(way):
    module = module_of(attention, [N, M, 8], tir_var_upper_bound={"n": 4, "m": 300})
    given = relax.get_pipeline("zero")(module) if way == "fused" else module
    result = tuned(given)
    run = assert_same(module, result, [[normal(1 + m % 3, m, 8)] for m in [*range(1, 71), 300]])
    with pytest.raises(ValueError, match="n and m must be at least 1"):
        run(normal(0, 3, 8))


@pytest.mark.slow
def test_a_goal_for_memory_gives_one_call_for_all_sizes():
    def function(x):
        return [op.matmul(op.nn.softmax(op.permute_dims(dense(x)[0])), x)]

    module = module_of(function, [N, 24])
    result = tuned(module, input_shape="n=1..64", objective="memory")
    assert result["main"].script().count("call_tir") == 1
    assert_same(module, result, [[normal(n, 24)] for n in [*range(1, 71), 1000]])


@pytest.mark.slow
def test_lookups_plain_loops_and_sizes_as_numbers():
    def function(x, at):
        return [
            op.take(x, op.reshape(at, [M * 3]), 0),
            op.gather_elements(x, at, 0),
            op.argmax(x, 0),
            op.concat([op.strided_slice(x, [0], [1], [N]), x]),
            op.arange(0, N + M),
            op.take(x, N - 1, 0),
            op.shape_to_tensor(relax.ShapeExpr([N * M, 2])),
        ]

    module = module_of(function, [N, 3], ([M, 3], "int64"))
    rng = np.random.default_rng(0)
    inputs = [[normal(n, 3), rng.integers(n, size=(1 + n % 5, 3))] for n in range(1, 40)]
    run = assert_same(module, tuned(module, input_shape={"n": range(1, 33), "m": 4}), inputs)
    with pytest.raises(ValueError, match="an index outside"):
        run(normal(2, 3), np.full((1, 3), 2))


@pytest.mark.slow
def test_a_convolution_and_a_scan_over_a_varying_map():
    def function(x):
        y = op.nn.relu(op.nn.conv2d(x, relax.const(normal(16, 8, 3, 3)), padding=1))
        pooled = op.nn.max_pool2d(y, 2, 2)
        return [pooled, op.cumsum(op.reshape(x, [8, N * M]), 1)]

    module = module_of(function, [1, 8, N, M])
    with tvm.target.Target("llvm"):
        plain = relax.backend.DispatchSortScan()(module)
    inputs = [[normal(1, 8, n, m)] for n, m in [(2, 2), (3, 7), (16, 9), (33, 50)]]
    assert_same(plain, tuned(module, input_shape="n=4..32,m=4..32"), inputs)


def test_a_symbol_with_no_range_is_left_to_tvm_and_a_wrong_name_is_refused():
    module, tuning = module_of(dense, [N, 24]), tuner.TunePass(trials=0, store=None)
    tvm.ir.assert_structural_equal(tuning(module), module)
    assert "input_shape='n=1..512'" in tuning.skipped[0]
    for input_shape, message in [("m=1..4", "symbolic size"), ("n=1,2", "one size or range")]:
        with pytest.raises(RuntimeError, match=message):
            tuner.TunePass(input_shape=input_shape)(module)
