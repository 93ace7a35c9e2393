"""In a network, Winograd is kept for trained filters and used nowhere that it would do harm."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import tvm
from torch.nn.functional import conv2d
from tvm import relax

import tuner
from tests.support.networks import model_of, part_of, saved
from tests.support.programs import assert_kernels_are_right
from tests.support.runs import normal, records
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.search.search import Search
from tuner.session.winograd.summation import harmful_algorithms
from tuner.session.winograd.watching import is_winograd

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")

TRAINED = normal(16, 16, 3, 3) / 12
LAPLACIAN = np.multiply.outer(np.eye(16), [[0, 1, 0], [1, -4, 1], [0, 1, 0]]).astype("float32")


def network(rest="y = Identity(c)", output="float", w=TRAINED, name="net.onnx", **weights):
    text = f"(float[1,16,18,18] x) => ({output}[] y) {{ c = Conv<pads=[1,1,1,1]>(x, w) {rest} }}"
    return saved(model_of(text, w=w, **weights), name)


def right(x, w):
    return conv2d(torch.from_numpy(x).double(), torch.from_numpy(w).double(), padding=1).numpy()


def has_winograd(folder):
    chosen = {record.workload: record.sketch for record in records(folder) if record.chosen}
    return any(sketch.startswith("winograd") for sketch in chosen.values())


@pytest.fixture
def keen_on_winograd(monkeypatch):
    """Where it is allowed, it is the first guess."""
    guesses = Search.first_choices

    def first(search, count):
        found = [s.default for s in search.space.sketches if s.family == "winograd4"]
        return found[:1] or guesses(search, count)

    monkeypatch.setattr("tuner.backends.cpu.space._MAY_WIN", np.inf)
    monkeypatch.setattr(Search, "first_choices", first)


@pytest.mark.parametrize(
    ("rest", "output", "is_barred"),
    [
        ("y = Relu(c)", "float", False),
        ("a = LeakyRelu(c) b = Elu(a) y = HardSwish(b)", "float", False),
        (
            "a = GlobalAveragePool(c) b = Flatten(a) d = MatMul(b, v) y = ArgMax<axis=1>(d)",
            "int64",
            False,
        ),
        ("y = Greater(c, zero)", "bool", True),
        ("a = Sigmoid(c) b = MaxPool<kernel_shape=[2,2]>(a) y = Round(b)", "float", True),
        ("a = Relu(c) y = Cast<to=6>(a)", "int32", True),
        ("a = Less(c, zero) y = Where(a, zero, x)", "float", True),
        ("y = Sign(c)", "float", True),
    ],
)
def test_it_is_barred_where_its_result_is_compared_or_rounded(rest, output, is_barred):
    part = part_of(network(rest, output, zero=np.float32(0), v=(16, 10)))
    assert any(harmful_algorithms([part]).values()) == is_barred


def test_it_is_barred_for_random_filters_that_cancel_an_offset():
    part = part_of(network(w=TRAINED - TRAINED.mean((1, 2, 3), keepdims=True)))
    assert {"winograd4", "winograd6"} <= set().union(*harmful_algorithms([part]).values())


def test_a_stored_choice_serves_trained_filters_only_and_spreads_no_nan(keen_on_winograd):
    def tuned(w, out, trials):
        return tuner.autotune(network(w=w, name=f"{out}.onnx"), trials=trials, out=out, store="s")

    trained, x = tuned(TRAINED, "trained", 1), normal(1, 16, 18, 18)
    assert has_winograd("trained")
    for value in (np.nan, np.inf, -1e9, -9999):
        x[0, 3, 5, 6] = value
        np.testing.assert_allclose(trained(x), right(x, TRAINED), rtol=1e-5, atol=1e-4)
    ramp = np.add.outer(np.arange(18) * 7.3, np.arange(18) * 5.1).astype("float32")
    image = np.tile(ramp, (1, 16, 1, 1))
    inside = (tuned(LAPLACIAN, "edges", 0)(image) - right(image, LAPLACIAN))[..., 1:-1, 1:-1]
    assert np.abs(inside).max() < 2e-4 and not has_winograd("edges")
    tuned(TRAINED[::-1].copy(), "again", 0)
    assert has_winograd("again")


def test_exact_zeros_that_a_later_layer_compares_bring_back_plain_summation(keen_on_winograd):
    rest = "a = Relu(c) b = Conv(a, v) y = Greater(b, zero)"
    path = network(rest, "bool", np.abs(TRAINED), zero=np.float32(0), v=np.abs(normal(4, 16, 1, 1)))
    x = np.zeros((1, 16, 18, 18), "float32")
    x[0, 2, 5, 5] = x[0, 7, 12, 9] = 1
    assert tuner.autotune(path, trials=0, out="run", store=None)(x).sum() == 4 * 2 * 9


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_memory": "4MiB"}])
def test_a_relax_module_spreads_no_nan(keen_on_winograd, options):
    given, builder = (
        relax.Var("x", relax.TensorType((1, 16, 18, 18), "float32")),
        relax.BlockBuilder(),
    )
    with builder.function("main", [given]):
        convolved = relax.op.nn.conv2d(given, relax.const(TRAINED), padding=1)
        builder.emit_func_output(builder.emit(convolved))
    module = tuner.TunePass(trials=1, out="run", store=None, **options)(builder.get())
    assert has_winograd("run")
    (x := normal(1, 16, 18, 18))[0, 3, 5, 6] = np.nan
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    result = machine["main"](tvm.runtime.tensor(x)).numpy()
    np.testing.assert_allclose(result, right(x, TRAINED), atol=1e-4)


WINDOWS = [(2, 1, 8, 0), (3, 2, 8, 1), (4, 2, 2, 1), (5, 1, 8, 2), (5, 2, 3, 0), (7, 2, 3, 3)]


def strided(w, stride, pad, shape):
    conv = f"Conv<pads=[{pad},{pad},{pad},{pad}], strides=[{stride},{stride}]>(x, w)"
    return saved(model_of(f"(float[{shape}] x) => (float[] y) {{ y = {conv} }}", w=w))


@pytest.mark.parametrize(("taps", "stride", "depth", "pad"), WINDOWS)
def test_other_windows_are_right_and_spread_no_nan(keen_on_winograd, taps, stride, depth, pad):
    w, x = normal(16, depth, taps, taps) / taps, normal(2, depth, 20, 23)
    path = strided(w, stride, pad, f"2,{depth},20,23")
    tuned = tuner.autotune(path, trials=1, out="run", store=None)
    assert has_winograd("run")
    for x[1, 1, 7, 6] in (0, np.nan, np.inf, -1e9, 1e6):
        exact = conv2d(*(torch.from_numpy(a).double() for a in (x, w)), None, stride, pad)
        np.testing.assert_allclose(tuned(x), exact, rtol=1e-5, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("taps", "stride", "depth", "pad"), WINDOWS)
def test_other_windows_are_right_at_any_size(taps, stride, depth, pad):
    path = strided(normal(16, depth, taps, taps), stride, pad, f"n,{depth},h,w")
    (layer,) = (k for k in part_of(path, "n=1..2,h=8..40,w=8..40").layers if k.weights)
    for n, h, w in ((1, 8, 8), (2, 9, 30), (3, 21, 47)):
        space = Space.of(layer.at({"n": n, "h": h, "w": w}).task, resolve_target("cpu"))
        space = replace(space, sketches=tuple(filter(is_winograd, space.sketches)))
        assert_kernels_are_right(space, np.random.default_rng(n), 3)


@pytest.mark.parametrize(("taps", "stride"), [(5, 1), (7, 2), (4, 2)])
def test_it_is_barred_for_a_wide_blur(taps, stride):
    bell = np.exp(-(np.linspace(-2, 2, taps) ** 2))
    w = (normal(16, 8, 1, 1) * np.outer(bell, bell)).astype("float32")
    barred = harmful_algorithms([part_of(strided(w, stride, 1, "1,8,20,20"))])
    assert {"winograd2", "winograd4"} <= set().union(*barred.values())


def test_an_image_of_any_width_that_is_read_from_tokens():
    text = """(float[1,16,h,w] x) => (float[] y) {
        rows = Reshape(x, flat)  t = Transpose<perm=[0,2,1]>(rows)  tokens = MatMul(t, mix)
        back = Transpose<perm=[0,2,1]>(tokens)  shape = Shape(x)  image = Reshape(back, shape)
        y = Conv(image, filters)
    }"""
    path = saved(model_of(text, flat=[1, 16, -1], mix=np.eye(16, dtype="f4"), filters=TRAINED))
    tuned = tuner.autotune(path, input_shape="h=8..16,w=8..24", trials=0, out="run", store=None)
    x = normal(1, 16, 9, 14)
    np.testing.assert_allclose(tuned(x), right(x, TRAINED)[..., 1:-1, 1:-1], atol=1e-4)
