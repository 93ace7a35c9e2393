"""Kernels for Ascend and for GPUs give numpy's and PyTorch's values, on hard inputs too."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from measure.ascend.device import interpreters
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.values.nodes import Apply, Buffer, Const, Select, apply, cast
from nltsp.runtime.gpu.compilers import GpuBinary
from tests.support.accelerators import Ascend, Gpu, assert_gives, check_random_stages
from tuner.workloads.spec import parse_spec

NAN, INF = np.nan, np.inf
_SIZES = np.geomspace(1e-20, 60, 120)
HARD = np.array([0, INF, -INF, NAN, 0.5, 1.5, 2.5, -2.5, -1, 1, *_SIZES, *-_SIZES], "f4")


@pytest.fixture(scope="module")
def ascend(ascend_tools, warm_workers, tmp_path_factory):
    with closing(interpreters(ascend_tools, tmp_path_factory.mktemp("values"), 1 << 20)) as pool:
        yield Ascend(pool)


@pytest.fixture(scope="module")
def gpu(opencl):
    return Gpu(opencl)


@pytest.fixture(params=["ascend", "gpu"])
def device(request):
    return request.getfixturevalue(request.param)


def algorithm_of(inputs, *stages):
    return Algorithm("direct", (*inputs,), tuple(stage.buffer for stage in stages), stages)


def elementwise(formulas, *arrays):
    """An output for each formula, which takes an element of each array."""
    (i,) = axes(i=len(arrays[0]))
    inputs = [Buffer.of(f"x{at}", x.dtype.name, len(x)) for at, x in enumerate(arrays)]
    elements = [buffer.at(i.var) for buffer in inputs]
    stages = [Stage.of(f"y{at}", (i,), each(*elements)) for at, each in enumerate(formulas)]
    return algorithm_of(inputs, *stages)


def function(name, arity=1):
    return lambda *elements: apply(name, *elements[:arity])


def test_a_guard_holds_on_an_axis_that_the_load_lacks(device):
    x, (i, j) = Buffer.of("x", "float32", 24), axes(i=10, j=24)
    stage = Stage.of("y", (i, j), Select((3 - i.var,), x.at(j.var), Const(0, "float32")))
    values = np.arange(1, 25, dtype="f4")
    assert_gives(device, algorithm_of([x], stage), [values], [values * (np.c_[:10] < 4)])


def test_a_factor_stays_inside_its_array_where_its_guard_has_an_axis_that_it_lacks(device):
    x, w = Buffer.of("x", "float32", 1, 1), Buffer.of("w", "float32", 1, 3)
    i, j, k = axes(i=2, j=2, k=1)
    padded = Select((-i.var - j.var,), x.at(i.var, k.var), Const(0, "float32"))
    stage = Stage.of("y", (i, j), apply("mul", padded, w.at(k.var, i.var + j.var)), (k,))
    inputs = [np.array([[2]], "f4"), np.array([[3, 5, 7]], "f4")]
    assert_gives(device, algorithm_of([x, w], stage), inputs, [np.array([[6, 0], [0, 0]])])


def test_random_guarded_stages_agree_with_numpy_on_ascend(ascend):
    check_random_stages(ascend, 60, with_all=600)


def test_random_guarded_stages_agree_with_numpy_on_a_gpu(gpu):
    check_random_stages(gpu, 8, with_all=100)


def in_torch(name, *arrays):
    own = {"max": "maximum", "min": "minimum", "mod": "fmod", "nearbyint": "round"}.get(name, name)
    return getattr(torch, own)(*(torch.tensor(x).double() for x in arrays)).float().numpy()


def check_functions(device, unary, binary):
    other = np.random.default_rng(0).permutation(HARD)
    arities = dict.fromkeys(unary.split(), 1) | dict.fromkeys(binary.split(), 2)
    algorithm = elementwise([function(*each) for each in arities.items()], HARD, other)
    expected = [in_torch(name, *(HARD, other)[:arity]) for name, arity in arities.items()]
    assert_gives(device, algorithm, [HARD, other], expected, atol=1e-37)
    return algorithm


def test_functions_are_accurate_everywhere_on_ascend(ascend):
    check_functions(ascend, "tanh expm1 log1p log2 log10 exp2 floor ceil", "max min")


ON_EVERY_GPU = "tanh erf expm1 log1p log10 round nearbyint", "max min copysign"
ONLY_IN_CUDA = (
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh erfc lgamma",
    "pow atan2 hypot mod",
)


@pytest.mark.parametrize(("chip", "names"), [("gfx90a", ON_EVERY_GPU), ("sm_80", ONLY_IN_CUDA)])
def test_functions_are_accurate_everywhere_on_a_gpu_and_compile(chip, names, opencl, gpu_compiler):
    ((_, program),) = (gpu := Gpu(opencl, chip)).programs(check_functions(gpu, *names))
    assert isinstance(gpu_compiler(chip).build(gpu.source(program), Path("built")), GpuBinary)


def test_a_function_that_a_device_lacks_is_refused_by_name(ascend, opencl):
    for device in (ascend, Gpu(opencl, "gfx90a")):
        with pytest.raises(InputError, match=r"computes? `lgamma`"):
            device.programs(elementwise([function("lgamma")], HARD))


@pytest.mark.parametrize("combine", ["max", "min"])
def test_an_extreme_keeps_a_nan_and_an_infinity(device, combine):
    values = np.random.default_rng(0).standard_normal((7, 70)).astype("f4")
    values[0], values[1], values[2, 0], values[3, 33], values[4, -1] = -INF, INF, NAN, NAN, NAN
    x, (i, j) = Buffer.of("x", "float32", 7, 70), axes(i=7, j=70)
    element = x.at(i.var, j.var)
    stages = Stage.of("rows", (i,), element, (j,)), Stage.of("columns", (j,), element, (i,))
    algorithm = algorithm_of([x], *(replace(stage, combine=combine) for stage in stages))
    assert_gives(device, algorithm, [values], [getattr(values, combine)(at) for at in (1, 0)])


def test_a_cast_rounds_and_constants_may_be_infinite(device):
    formulas = [lambda x: apply("sub", x, cast(cast(x, "float16"), "float32"))]
    formulas += [lambda x, n=n: apply("add", x, Const(n, "float32")) for n in (-INF, NAN)]
    x = np.linspace(1, 7e4, 64, dtype="f4")
    with np.errstate(over="ignore"):
        assert_gives(device, elementwise(formulas, x), [x], [x - x.astype("f2"), x - INF, x + NAN])


def test_comparisons_and_logic_select_as_numpy_does(device):
    def test(op, *args):
        return Apply(op, args, "bool")

    def chosen(truth):
        return lambda a, b: Apply("select", (truth(a, b), a, b), "float32")

    truths = [lambda a, b, op=op: test(op, a, b) for op in ("lt", "le", "gt", "ge", "eq", "ne")]
    truths += [
        lambda a, b, op=op: test(op, cast(a, "bool"), test("not", test("lt", a, b)))
        for op in ("and", "or")
    ]
    a, b = (x.ravel() for x in np.meshgrid(*[np.array([0, 1, -2, NAN, INF], "f4")] * 2))
    holds = [a < b, a <= b, a > b, a >= b, a == b, a != b, (a != 0) & ~(a < b), (a != 0) | ~(a < b)]
    formulas = [*map(chosen, truths), lambda a, b: cast(test("ne", a, b), "float32")]
    expected = [*(np.where(each, a, b) for each in holds), a != b]
    assert_gives(device, elementwise(formulas, a, b), [a, b], expected)


def test_integers_wrap_and_any_nonzero_number_is_true_on_a_gpu(gpu):
    def as_number(truth):
        return cast(truth, "int32")

    def grows(x):
        return Apply("gt", (apply("add", x, Const(1, "int32")), x), "bool")

    formulas = [
        lambda n, _: apply("mul", n, n),
        lambda n, _: as_number(grows(n)),
        lambda n, _: apply("max", n, Const(-(2**31), "int32")),
        lambda n, _: as_number(cast(n, "bool")),
        lambda _, x: as_number(cast(x, "bool")),
    ]
    n, x = np.array([2**31 - 1, -(2**31), 256, 0], "i4"), np.array([0.25, NAN, -0.0, -3], "f4")
    expected = [n * n, n + 1 > n, n, n != 0, x != 0]
    assert_gives(gpu, elementwise(formulas, n, x), [n, x], expected, rtol=0)


def with_rows(x, *rows):
    for at, row in enumerate(rows):
        x[at, : len(row)] = torch.tensor(row)
    return x


def pooled(pool, x, *sizes):
    return pool(x.permute(0, 3, 1, 2), *sizes).permute(0, 2, 3, 1)


# By SPEC: the inputs, and PyTorch's operator.
WORKLOADS = {
    "matmul:m=5,n=16,k=20,act=relu": (
        lambda: [with_rows(torch.randn(5, 20), [NAN], [INF]), torch.randn(20, 16)],
        lambda x, w: (x @ w).relu(),
    ),
    "max_pool2d:h=6,w=6,c=4": (
        lambda: [with_rows(torch.full((36, 4), -INF), [NAN], [1, NAN]).view(1, 6, 6, 4)],
        lambda x: pooled(functional.max_pool2d, x, 3, 2, 1),
    ),
    "avg_pool2d:h=56,w=56,c=4,k=56,stride=56,dtype=float16": (
        lambda: [(torch.randn(1, 56, 56, 4) + 25).half()],
        lambda x: pooled(functional.avg_pool2d, x, 56),
    ),
    "softmax:m=5,n=70": (
        lambda: [with_rows(torch.randn(5, 70), [-INF] * 70, [-INF] * 69, [NAN], [1e30, -1e30])],
        lambda x: x.softmax(1),
    ),
    "layer_norm:m=4,n=4096": (
        lambda: [with_rows(torch.randn(4, 4096) + 8e3, [1000.1] * 4096), *torch.randn(2, 4096)],
        lambda x, gamma, beta: torch.layer_norm(x, [4096], gamma, beta),
    ),
    "rms_norm:m=4,n=512,dtype=float16": (
        lambda: [(torch.randn(4, 512) * 300).half(), torch.randn(512).half()],
        lambda x, gamma: torch.rms_norm(x, [512], gamma, 1e-6),
    ),
}


@pytest.mark.parametrize("spec", WORKLOADS)
def test_a_workload_does_as_pytorch_does_on_hard_inputs(device, spec):
    torch.manual_seed(0)
    draw, operator = WORKLOADS[spec]
    inputs, algorithm = draw(), parse_spec(spec, "float32").algorithm
    expected = operator(*(each.double() for each in inputs)).numpy()
    assert_gives(device, algorithm, [x.numpy() for x in inputs], [expected], None, 2e-3, 2e-3)


def test_a_long_chain_of_activations_is_printed_step_by_step(device):
    def chain(x):
        for _ in range(60):
            x = apply("mul", x, apply("sigmoid", x))
        return x

    x = np.linspace(-3, 30, 64, dtype="f4")
    right = torch.from_numpy(x)
    for _ in range(60):
        right = functional.silu(right)
    assert_gives(device, elementwise([chain], x), [x], [right.numpy()], rtol=1e-3)


def test_one_side_of_a_selection_shares_its_own_nodes_on_a_gpu(gpu):
    x, (i,) = Buffer.of("x", "float32", 8), axes(i=40)
    power = apply("exp", x.at(i.var - 32))
    value = Select((i.var - 32,), apply("mul", power, power), Const(1, "float32"))
    values = np.linspace(-1, 1, 8, dtype="f4")
    right = np.concatenate([np.ones(32), np.exp(2 * values)])
    assert_gives(gpu, algorithm_of([x], Stage.of("y", (i,), value)), [values], [right])
