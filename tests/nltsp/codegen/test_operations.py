"""Compiled for the CPU, each operation means what the IR says, on the hardest numbers."""

import numpy as np
import pytest
from scipy.special import erf

from nltsp.ir.dtype import DType
from tests.support.graphs import Compiler, in_numpy
from tuner.graph.builder import GraphBuilder
from tuner.graph.layers import layers_of
from tuner.graph.ops import arithmetic, reductions
from tuner.graph.ops.term import Term, mapped, where

EDGES = [0.0, np.inf, np.nan, 0.5, 1, 1.5, 2.5, 1e-8, 1e-30, 1e-40, 0.24, 0.26, 20, 88, 1e30, 3e38]
FLOATS = np.concatenate([EDGES, np.geomspace(1e-6, 80, 200)]).astype("float32")
FLOATS = np.concatenate([FLOATS, -FLOATS])
FUNCTIONS = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid erf erfc lgamma sin cos tan
    asin acos atan sinh cosh tanh asinh acosh atanh floor ceil trunc round nearbyint""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def compiled(compiler, tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("kernels"))


def graph_of(function, *arrays):
    builder = GraphBuilder()
    terms = [Term.of(builder, builder.input(x.dtype.name, x.shape)) for x in arrays]
    return builder.finish([each.buffer for each in function(*terms)])


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 2e-6), ("float64", 1e-13)])
def test_functions_are_good_to_the_last_digits(compiled, dtype, limit):
    def every(x):
        return [mapped(name, x) for name in FUNCTIONS]

    x = FLOATS.astype(dtype)
    right = in_numpy(graph_of(every, wide := x.astype("float64")))(wide)
    for name, ours, true in zip(FUNCTIONS, compiled(graph_of(every, x))(x), right, strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(ours, true.astype(dtype), limit, 1e-37, err_msg=name)


def test_halves_round_to_even_as_constants_too():
    def both(x):
        return [mapped("round", x), x * 0 + mapped("round", x.constant(halves))]

    halves = np.array([0.5, 1.5, 2.5, -2.5], "float32")
    for result in in_numpy(graph_of(both, halves))(halves):
        assert result.tolist() == [0, 2, 2, -2]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_nan_passes_through_maxima_and_differs_from_all(compiled, dtype):
    def every(a, b):
        extremes = [mapped(op, *pair) for op in ("max", "min") for pair in ((a, b), (a, 0), (0, a))]
        return [*extremes, reductions.reduce(a, [1], "max"), mapped("ne", a, b), a.cast(DType.BOOL)]

    a, b = np.random.default_rng(0).choice([np.nan, -np.inf, -1, 0, 2], (2, 19, 3))
    right = [op(*pair) for op in (np.maximum, np.minimum) for pair in ((a, b), (a, 0), (0, a))]
    arrays = [each.astype(DType(dtype).numpy) for each in (a, b)]
    ours = compiled(graph_of(every, *arrays))(*arrays)
    for result, true in zip(ours, [*right, a.max(1), a != b, a != 0], strict=True):
        np.testing.assert_array_equal(result.astype("float64"), true)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_and_no_division_traps(compiled, dtype):
    def every(a, b):
        divided = [f(a, b, True) for f in (arithmetic.quotient, arithmetic.remainder)]
        return [a + b > a, (a * b).cast(DType.INT64), where(a - b < a, a, b), *divided]

    ends = np.iinfo(dtype)
    edges = np.array([ends.min, ends.min + 1, ends.max, 1, 2, 7], dtype)
    edges = np.concatenate([edges, -edges])
    a, b = (each.ravel() for each in np.meshgrid(edges, edges[edges != 0]))
    with np.errstate(over="ignore"):
        right = [a + b > a, (a * b).astype("int64"), np.where(a - b < a, a, b), a // b, a % b]
    run = compiled(graph_of(every, a, b))
    for result, true in zip(run(a, b), right, strict=True):
        np.testing.assert_array_equal(result, true)
    with pytest.raises(ValueError, match="an integer divisor of zero"):
        run(a, b * 0)


def test_each_step_of_a_chain_in_bfloat16_is_rounded(compiled):
    def chain(x):
        for _ in range(40):
            x = (x.wide * 1.25).cast(DType.BFLOAT16).stored
        return [x]

    right = x = FLOATS[np.abs(FLOATS) > 1e-30].astype(DType.BFLOAT16.numpy)
    with np.errstate(over="ignore"):
        for _ in range(40):
            right = (right.astype("float32") * 1.25).astype(x.dtype)
    assert (compiled(graph_of(chain, x))(x)[0] == right).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_products_cancel_exactly(compiled, dtype):
    def differences(a, b):
        return [a * a - b * b, a * 0.3 - b * 0.3, a * b + (-b) * a]

    x = np.random.default_rng(0).standard_normal(37).astype(dtype)
    assert not np.any(compiled(graph_of(differences, x, x))(x, x))


def test_a_long_sum_does_not_stall(compiled):
    x = np.full((2, 300_007), 200.1, "float32")
    (means,) = compiled(graph_of(lambda x: [reductions.mean(x, [1])], x))(x)
    np.testing.assert_allclose(means, 200.1, 5e-5)


def test_a_long_chain_of_activations_is_one_kernel(compiled):
    def chain(x):
        for _ in range(60):
            x = (x * mapped("sigmoid", x)).stored
        return [x]

    def flips(x):
        truth = x > 1
        for at in range(20):
            truth = ((truth & (x > at)) | (~truth & (x < at))).stored
        return [where(truth, x, 0)]

    x = np.linspace(-3, 30, 37, dtype="f4")
    for graph in (graph_of(chain, x), graph_of(flips, x)):
        assert len(layers_of(graph)) <= 2
        np.testing.assert_allclose(compiled(graph)(x)[0], in_numpy(graph)(x)[0], 1e-4)


def test_erf_and_tanh_reach_one_and_never_pass_it(compiled):
    x = np.concatenate([np.linspace(1e-3, 12, 100_001), np.geomspace(12, 3e38, 999)]).astype("f4")
    graph = graph_of(lambda x: [mapped(name, x) for name in ("erf", "tanh")], x)
    for sign in (1, -1):
        results = compiled(graph)(sign * x)
        for ours, true, edge in zip(results, (erf, np.tanh), (3.91, 9.01), strict=True):
            np.testing.assert_allclose(ours, true(sign * x.astype("f8")), 5e-7)
            assert abs(ours).max() == 1 and (ours[x > edge] == sign).all()
