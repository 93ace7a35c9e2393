"""An operator's kernel sums by Winograd only where that does no harm."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tvm import te, topi

import tuner
from nltsp.ir.chips.cpu import runnable_chips
from nltsp.records.log import RecordLog
from tests.support.records import record_of, timed
from tests.support.runs import SAMPLES, MadeUpDevice, command_here, normal, python, records
from tuner.backends.cpu.winograd import summation
from tuner.backends.space import Space
from tuner.session.options import Options
from tuner.session.setup import read_operator
from tuner.session.winograd.watching import may_use_winograd
from tuner.workloads.tir.prim_func import from_prim_func

pytestmark = pytest.mark.usefixtures("warm_workers", "compiler")

SPEC, SMALL = "conv2d:h=62,w=67,ci=8,co=8", "conv2d:h=8,w=8,ci=8,co=8"
X, W = normal(1, 62, 67, 8), normal(3, 3, 8, 8)
LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], "f4")[..., None, None] * np.ones_like(W)


def stored(workload, out, family="winograd4"):
    """Leave a record by which Winograd is the fastest."""
    workload, setup = read_operator(workload, Options())
    space = Space.of(workload, setup.target)
    sketch = next(each for each in space.sketches if each.family == family)
    Path(out).mkdir(exist_ok=True)
    RecordLog(Path(out, "records.jsonl")).append([record_of(space, sketch.default, timed(0.01))])


def tuned(workload, out="run"):
    stored(workload, out)
    return tuner.autotune(workload, trials=0, out=out, store=None, model="untrained")


def right(x, w):
    image, weight = torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(w).permute(3, 2, 0, 1)
    return torch.conv2d(image.double(), weight.double(), padding=1).permute(0, 2, 3, 1).numpy()


@pytest.fixture(scope="module")
def fresh(compiler, warm_workers, tmp_path_factory):
    return tuned(SPEC, tmp_path_factory.mktemp("run"))


@pytest.fixture(params=["fresh", "kernel-2-winograd", "kernel-1-winograd"])
def case(request):
    """A kernel whose winner is Winograd's, and noise of its input's shape."""
    if request.param == "fresh":
        return request.getfixturevalue("fresh"), X
    if "sse4" not in runnable_chips():
        pytest.skip("the samples are for x86-64")
    return tuner.load(SAMPLES / request.param), normal(1, 8, 8, 8)


def both_ways(kernel, x, w):
    return kernel(x, w), kernel.prepare(w)(x)


def is_winograds(kernel, x, w):
    """Only Winograd leaves rounding errors beside an impulse."""
    (impulse := np.zeros_like(x))[0, 1, 1] = x[0, 1, 1]
    found = {bool(y[0, 3:].any()) for y in both_ways(kernel, impulse, w)}
    assert len(found) == 1
    return found.pop()


def test_trained_weights_go_to_winograd(case):
    kernel, x = case
    assert is_winograds(kernel, x, W)
    for y in both_ways(kernel, x, W):
        np.testing.assert_allclose(y, right(x, W), atol=5e-4)


def test_a_laplacian_of_a_smooth_image_is_as_exact_as_torchs(case):
    kernel, x = case
    rows, columns = np.indices(x.shape[1:3])[..., None]
    image = np.rint(3127 + 127 * np.sin(rows / 9) * np.cos(columns / 7) + 0 * x).astype("f4")
    for y in both_ways(kernel, image, LAPLACIAN):
        np.testing.assert_array_equal(y, right(image, LAPLACIAN))


def test_a_box_of_ones_counts_a_mask_exactly(case):
    kernel, x = case
    mask, ones = (x > 2.6).astype("f4"), np.ones_like(W)
    for y in both_ways(kernel, mask, ones):
        np.testing.assert_array_equal(y, right(mask, ones))


def test_filters_that_cancel_an_offset_are_summed_plainly(case):
    assert not is_winograds(*case, W - W.mean(axis=(0, 1)))


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, -1e9, 3e37])
@pytest.mark.parametrize("at", [0, 333, -1])
def test_an_odd_input_reaches_only_its_own_windows(case, odd, at):
    kernel, x = case
    (x := x.copy()).flat[at] = odd
    for y in both_ways(kernel, x, W):
        np.testing.assert_allclose(y, right(x, W), atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("outlier", [-9999, 65535, 1e6, 1e8])
@pytest.mark.parametrize("where", [np.s_[0, 9, 9, 3], np.s_[0, 9, 9], np.s_[0, :, :50]])
def test_an_outlier_reaches_only_its_own_windows(fresh, outlier, where):
    (x := X.copy())[where] = outlier
    is_untouched = right(x, W) == (clean := right(X, W))
    for y in both_ways(fresh, x, W):
        np.testing.assert_allclose(y[is_untouched], clean[is_untouched], atol=5e-5)


@pytest.mark.parametrize("scales", [1e4, np.float32([1e4, *[1e-3] * 7])])
def test_inputs_that_are_large_everywhere_still_go_to_winograd(fresh, scales):
    x = (np.abs(X) + 1) * np.float32(scales)
    x[0, 2:7] = 0
    # Only Winograd leaves rounding errors where a window has nothing but zeros.
    assert fresh.prepare(W)(x)[0, 3:6].any()


def test_a_nan_is_kept_in_place_when_the_output_overwrites_the_input(fresh):
    (x := X.copy())[0, 9, 9, 0] = np.nan
    expected = right(x, W)
    np.testing.assert_allclose(fresh.prepare(W)(x, out=x), expected, atol=5e-4)


def test_weights_that_come_with_calls_are_judged_once_and_any_change_is_seen(fresh, monkeypatch):
    judged, harmful = [], summation.harmful
    monkeypatch.setattr(summation, "harmful", lambda *given: judged.append(1) or harmful(*given))
    monkeypatch.setattr(summation, "_FIRST_SETS", 3)
    kernel, w = tuner.load(fresh.path), W.copy()
    for each in (w, -w) * 3:
        np.testing.assert_allclose(kernel(X, each), right(X, each), atol=5e-4)
    assert len(judged) == 2
    for at in range(1, 5):
        w.flat[at] += 1
        np.testing.assert_allclose(kernel(X, w), right(X, w), atol=5e-4)
    assert len(judged) == 3


def test_the_judge_needs_only_numpy(fresh):
    assert fresh.plain_latency_us > 0
    assert "True" in python(f"""
import sys
sys.modules.update(dict.fromkeys("torch tvm onnx scipy jinja2 rich psutil".split()))
import numpy as np, tuner
x, w = np.ones({X.shape}, "f4"), np.random.default_rng(0).random({W.shape}, "f4")
print(np.allclose(tuner.load({str(fresh.path)!r})(x, w)[0, 1, 1], w.sum(axis=(0, 1, 2)), 1e-3))
""")


def test_the_summary_names_both_kernels_and_a_plain_winner_leaves_only_one():
    stored(SMALL, "run")
    words = "--workload", SMALL, "--trials", 1, "--out", "run", "--model", "random"
    said = command_here(*words).stdout
    assert "winner   winograd4" in said and "\nplain " in said
    assert command_here(*words, "--no-winograd").returncode == 0
    assert not Path("run/kernel_winograd.so").exists()
    assert tuner.load("run").plain_latency_us is None


def test_the_plain_kernel_has_a_share_of_the_trials(monkeypatch):
    def measure(self, programs, best_us, deadline):
        times = MadeUpDevice(lambda program: 1.0 if "_product" in repr(program) else 9.0)
        return times.measure(programs, best_us, deadline)

    monkeypatch.setattr("measure.cpu.device.CpuDevice.measure", measure)
    monkeypatch.setattr("measure.cpu.device._REBUILT", 1)
    monkeypatch.setattr("tuner.session.winograd.plain._PARTS", 3)
    stored(SMALL, "run")
    kernel = tuner.autotune(SMALL, trials=12, out="run", store=None, model="random")
    trials = [record.sketch for record in records("run")[1:]]
    assert len(trials) == 12 and not any("winograd" in sketch for sketch in trials[:4])
    assert kernel.plain_latency_us


@pytest.mark.sweep
@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:h=8,w=8,ci=16,co=16,groups=2,layout=nchw,bias=1,act=relu",
        SMALL + ",dtype=bfloat16",
        SMALL + ",dtype=float64",
    ],
)
def test_other_layouts_and_types_are_judged_and_watched(spec):
    kernel, problem = tuned(spec), read_operator(spec, Options())[0].problem
    x, w, *rest = (normal(*t.shape).astype(t.empty().dtype) for t in problem.inputs)
    x.flat[100] = np.nan
    for weights in (w, np.sign(w)):
        (expected,) = problem.reference([x, weights, *rest])
        y = np.moveaxis(kernel(x, weights, *rest), expected.axis, -1).astype("f8")
        np.testing.assert_allclose(y.reshape(expected.values.shape), expected.values, 1e-2, 1e-3)
    assert kernel.plain_latency_us


def convolved(before=lambda x: x, after=lambda y: y):
    x, w = te.placeholder((1, 8, 8, 8)), te.placeholder((3, 3, 8, 8))
    y = after(topi.nn.conv2d_nhwc(before(x), w, 1, 1, 1))
    return te.create_prim_func([x, w, y]).with_attr("layout_free_buffers", [1])


@pytest.mark.parametrize(
    ("after", "may"),
    [
        (topi.nn.relu, True),
        (lambda y: topi.nn.leaky_relu(y, 0.1), True),
        (lambda y: topi.cast(topi.greater(y, 0.0), "float32"), False),
        (topi.floor, False),
        (lambda y: topi.cast(y, "int32"), False),
    ],
)
def test_a_sum_that_is_compared_or_rounded_is_never_winograds(after, may):
    assert may_use_winograd(from_prim_func(convolved(after=after))) == may


@pytest.mark.slow
def test_a_nan_that_an_earlier_stage_makes_reaches_only_its_own_windows():
    kernel, x = tuned(convolved(before=topi.log)), np.exp(normal(1, 8, 8, 8))
    x[0, 1, 1, 1] = -1
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(kernel(x, W), right(np.log(x), W), atol=5e-4)
    assert kernel.plain_latency_us


def test_a_strided_kernel_judges_its_weights_and_watches_its_input():
    kernel = tuned("conv2d:h=21,w=18,ci=3,co=8,k=7,stride=2")
    assert kernel.plain_latency_us
    x, blur = normal(1, 21, 18, 3), np.ones((7, 7, 3, 8), "f4")
    for w, x[0, 9, 9, 1] in ((normal(7, 7, 3, 8), 1), (normal(7, 7, 3, 8), np.nan), (blur, 1)):
        image, weight = torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(w).permute(3, 2, 0, 1)
        exact = torch.conv2d(image.double(), weight.double(), None, 2, 3).permute(0, 2, 3, 1)
        np.testing.assert_allclose(kernel(x, w), exact, atol=1e-3)
    assert (kernel(np.ones_like(x), blur)[0, 2:-2, 2:-2] == 147).all()
