"""What cannot be tuned runs in ONNX Runtime, between the stretches that are."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import tuner
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import runnable_chips
from tests.support.networks import model_of, saved
from tests.support.runs import SAMPLES, command_here, normal, python, report_here
from tuner import bench
from tuner.artifacts.mixed.in_onnx import OnnxStretch
from tuner.session.checks import verifier
from tuner.session.checks.check import Mismatch
from tuner.session.mixed import racing

pytestmark = pytest.mark.usefixtures("warm_workers", "compiler")

# It keeps the rows whose first score is positive, so the second product's size is from the data.
FILTER = """(float[rows, 256] x) => (float[] y, int64[] kept, int64[] shape) {
    h = MatMul(x, first)  score = Gather<axis=1>(h, zero)  is_kept = Greater(score, none)
    places = NonZero(is_kept)  kept = Squeeze(places, axes)  some = Gather(h, kept)
    z = MatMul(some, second)  y = Relu(z)  shape = Shape(h)
}"""
WEIGHTS = {"first": (256, 200), "second": (200, 300), "zero": 0, "none": 0.0, "axes": [0]}
QUICKLY = {"trials": 0, "store": None, "out": "run"}


@pytest.fixture(scope="module", autouse=True)
def tuned_stretches_win():
    """On a busy machine, a small one may not."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(racing, "_loss", lambda *_: "")
        patch.setattr(
            racing, "in_long_turns", lambda calls, *_: [call() is None or 1.0 for call in calls]
        )
        yield patch


@pytest.fixture(scope="module")
def filtered(compiler, warm_workers, tuned_stretches_win, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filter")
    path = saved(model_of(FILTER, **WEIGHTS), folder / "m.onnx")
    np.savez(folder / "x.npz", x=normal(100, 256))
    words = "--inputs", folder / "x.npz", "--trials", 0, "--out", folder / "run"
    done = command_here("--workload", path, *words)
    assert done.returncode == 0, done.stderr
    return folder / "run", onnxruntime.InferenceSession(path), done.stdout


def assert_agrees(network, peer, *inputs):
    names = [each.name for each in peer.get_inputs()]
    right, results = peer.run(None, dict(zip(names, inputs, strict=True))), network(*inputs)
    for ours, true in zip(results if right[1:] else [results], right, strict=True):
        if true.dtype.kind == "f":
            np.testing.assert_allclose(ours, true, 1e-3, 1e-3, strict=True)
        else:
            np.testing.assert_array_equal(ours, true, strict=True)


def tuned_counts(folder="run"):
    stretches = json.loads(Path(folder, "network.json").read_text())["mix"]["stretches"]
    return ["plan" in each for each in stretches]


def calls_left(monkeypatch):
    calls, call = [], OnnxStretch.__call__
    monkeypatch.setattr(OnnxStretch, "__call__", lambda *given: calls.append(1) or call(*given))
    return calls


def test_a_fleet_stores_each_stretchs_weights_at_most_once_a_chip(filtered):
    if "avx2" not in runnable_chips():
        pytest.skip("it needs a CPU with two chips")
    folder, peer, _ = filtered
    inputs = [normal(100, 256)]
    network = tuner.autotune(folder.parent / "m.onnx", "cpu:avx2,sse4", inputs=inputs, **QUICKLY)
    assert_agrees(network, peer, *inputs)
    assert Path("run/weights.bin").stat().st_size < 2.2 * 4 * 200 * (256 + 300)


def test_a_stretch_that_fails_its_check_is_left_with_a_warning(filtered, monkeypatch, caplog):
    judge = verifier.judge

    def strict(parts, *rest):
        return Mismatch("it is off", part=1) if parts[1:] else judge(parts, *rest)

    monkeypatch.setattr(verifier, "judge", strict)
    inputs = [normal(100, 256)]
    network = tuner.autotune(filtered[0].parent / "m.onnx", inputs=inputs, **QUICKLY)
    assert tuned_counts() == [True, False] and "left to ONNX Runtime: it is off" in caplog.text
    assert_agrees(network, filtered[1], *inputs)


class Counting(torch.nn.Module):
    def __init__(self, counts_data):
        super().__init__()
        self.counts_data = counts_data

    def forward(self, x):
        count = (x > 0).sum().item() if self.counts_data else x.shape[0]
        return count, x.relu(), 0.1, True


@pytest.mark.parametrize(("counts_data", "varies"), [(True, False), (False, False), (False, True)])
def test_a_pt2s_numbers_keep_their_places_among_the_outputs(counts_data, varies):
    module, shapes = Counting(counts_data), [{0: torch.export.Dim("n", max=9)}] if varies else None
    torch.export.save(
        torch.export.export(module, (torch.randn(3, 4),), None, dynamic_shapes=shapes), "m.pt2"
    )
    network, x = tuner.autotune("m.pt2", **QUICKLY), normal(5 if varies else 3, 4)
    for ours, right in zip(network(x), module(torch.from_numpy(x)), strict=True):
        np.testing.assert_array_equal(ours, np.asarray(right), strict=True)


def test_the_sample_loads():
    if "sse4" not in runnable_chips():
        pytest.skip("the sample is for x86-64")
    x = np.tile(np.eye(32, 24, dtype="f4"), (64, 1))
    places = tuner.load(SAMPLES / "network-2-mixed")(x)
    np.testing.assert_array_equal(places, np.nonzero(x @ normal(24, 24) > 0))


def test_a_size_from_the_data_is_tuned_for_and_none_falls_back(filtered, monkeypatch):
    (folder, peer, _), calls = filtered, calls_left(monkeypatch)
    network = tuner.load(folder)
    assert tuned_counts(folder) == [True, False, True, False]
    for rows in (100, 3, 700):
        assert_agrees(network, peer, normal(rows, 256))
    assert len(calls) == 3 * 2
    assert_agrees(network, peer, np.zeros((5, 256), "f4"))
    assert len(calls) == 3 * 2 + 3


def test_the_summary_says_what_is_left_and_what_loading_needs(filtered):
    folder, _, summary = filtered
    assert "2 parts in ONNX Runtime, beside 2 tuned, with " in summary
    assert "%, 1 node: NonZero: the shape of its result depends on the data" in summary
    assert "onnxruntime to load" in summary and "no nltsp.h" in summary
    assert not [*folder.glob("nltsp.*")] and "NonZero" in (folder / "report.html").read_text()


def test_it_is_called_as_any_network_is(filtered):
    network, x = tuner.load(filtered[0]), normal(9, 256)
    assert network.inputs == {"x": ("float32", ("rows", 256))}
    assert network.outputs["y"] == ("float32", ("NonZero_1", 300))
    y, kept, shape = network(x=x)
    assert torch.equal(network(torch.from_numpy(x.T.copy()).T)[0], torch.from_numpy(y))
    out = 0 * y, 0 * kept, 0 * shape
    assert network(x, out=out) is out and (out[0] == y).all()
    with ThreadPoolExecutor(3) as threads:
        assert all((each[0] == y).all() for each in threads.map(network, [x] * 9))
    for wrong, message in ((x[:, :9], r"must have \[rows, 256\]"), (x.astype(float), "float64")):
        with pytest.raises(InputError, match=message):
            network(wrong)


def test_loading_needs_only_numpy_and_onnx_runtime(filtered):
    source = f"""
import sys
sys.modules |= dict.fromkeys(["onnx", "torch", "tvm", "scipy", "psutil", "rich"])
import numpy, nltsp, tuner
print(tuner.load({str(filtered[0])!r})(numpy.ones((2, 256), "f4"))[2])
sys.modules["onnxruntime"] = None
try:
    tuner.load({str(filtered[0])!r})
except nltsp.InputError as error:
    print(error)"""
    shape, error = python(source).splitlines()
    assert shape == "[  2 200]" and error.endswith("Run: pip install onnxruntime")


def test_each_damaged_file_is_named(filtered):
    shutil.copytree(filtered[0], "run")
    for path in (each for each in Path("run").glob("left-*") if each.stat().st_size):
        whole = path.read_bytes()
        path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(InputError, match=f"{path.name} is damaged"):
            tuner.load("run")
        path.write_bytes(whole)


def test_a_stretch_that_loses_is_left_and_the_old_files_go(filtered, monkeypatch):
    shutil.copytree(filtered[0].parent, "copy")
    losses = iter(["", "it is slow", ""])
    monkeypatch.setattr(racing, "_loss", lambda *_: next(losses))
    options = QUICKLY | {"out": "copy/run", "inputs": "copy/x.npz"}
    network = tuner.autotune("copy/m.onnx", **options)
    assert (
        tuned_counts("copy/run") == [True, False] and len([*Path("copy/run").glob("left-*")]) == 2
    )
    assert_agrees(network, filtered[1], normal(40, 256))


def test_a_network_that_is_left_whole_reports_no_kernels(filtered, monkeypatch):
    monkeypatch.setattr(racing, "_loss", lambda *_: "it is slow")
    folder = filtered[0].parent
    words = "--inputs", folder / "x.npz", "--trials", 0, "--out", "run"
    report = report_here("--workload", folder / "m.onnx", *words)
    assert tuned_counts() == [False] and (report["tasks"], report["kernel"]) == (0, None)


def test_bench_asks_for_inputs_if_the_network_refuses_random_ones(capsys):
    text = "(float[6] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }"
    tuner.autotune(saved(model_of(text)), **QUICKLY)
    assert bench.main(["run"]) == 2 and "Give --inputs" in capsys.readouterr().err


def test_an_unusual_recurrent_layer_between_products_at_any_length(monkeypatch):
    text = """(float[steps, batch, 128] x) => (float[] y) {
        a = MatMul(x, first)
        states = LSTM<hidden_size=16, direction="bidirectional", clip=2.0>(a, w, r)
        t = Transpose<perm=[0, 2, 1, 3]>(states)  shape = Shape<end=2>(x)
        whole = Concat<axis=0>(shape, rest)  flat = Reshape(t, whole)  y = MatMul(flat, second)
    }"""
    weights = {"first": (128, 96), "w": (2, 64, 96), "r": (2, 64, 16), "second": (32, 512)}
    path, calls = saved(model_of(text, rest=[-1], **weights)), calls_left(monkeypatch)
    network = tuner.autotune(path, input_shape="steps=50..200,batch=1..4", **QUICKLY)
    assert tuned_counts() == [True, False, True]
    calls.clear()
    for steps, batch in ((1, 1), (2, 2), (300, 5)):
        assert_agrees(network, onnxruntime.InferenceSession(path), normal(steps, batch, 128))
    assert len(calls) == 3


def test_a_guessed_shape_that_turns_out_wrong_is_still_right():
    text = """(float[64, 256] x, int64[1] k) => (float[] y) {
        best, where = TopK<axis=0>(x, k)  y = MatMul(best, w)
    }"""
    path, x = saved(model_of(text, w=(256, 256))), normal(64, 256)
    network = tuner.autotune(path, inputs={"k": np.int64([40]), "x": x}, **QUICKLY)
    assert tuned_counts() == [False, True]
    for k in (40, 7):
        assert_agrees(network, onnxruntime.InferenceSession(path), x, np.int64([k]))
    with pytest.raises(InputError, match="ONNX Runtime runs refuses these inputs"):
        network(x, np.int64([65]))


def test_a_guess_that_ties_down_an_input_binds_only_the_stretch_after_it():
    # Only the example's length passes the reshape, so every run shows the same count of rows.
    text = """(float[n, 256] x, int64[2] shape) => (float[] y) {
        h = MatMul(x, w)  same = Reshape(h, shape)  both = Add(h, same)  y = MatMul(both, w)
    }"""
    path = saved(model_of(text, w=(256, 256)))
    network = tuner.autotune(path, inputs=[normal(40, 256), np.int64([40, 256])], **QUICKLY)
    assert tuned_counts() == [True, False, True]
    for n in (40, 7):
        peer = onnxruntime.InferenceSession(path)
        assert_agrees(network, peer, normal(n, 256) / 16, np.int64([n, 256]))


def test_a_varying_dimension_that_the_examples_broadcast_takes_any_size():
    text = "(float[n, 256] x, float[m, 256] b) => (float[] y) { h = Add(x, b)  y = MatMul(h, w) }"
    path = saved(model_of(text, w=(256, 256)))
    network = tuner.autotune(path, inputs=[normal(64, 256), normal(1, 256)], **QUICKLY)
    assert tuned_counts() == [False, True]
    for n, m in ((64, 1), (5, 5), (1, 9)):
        assert_agrees(network, onnxruntime.InferenceSession(path), normal(n, 256), normal(m, 256))


def test_a_loop_reads_values_from_outside_and_random_numbers_differ():
    text = """(float[64, 256] x) => (float[] y, float[] noise) {
        h = MatMul(x, w)  noise = RandomNormalLike(h)
        y = Loop(turns, , h) <body = step (int64 at, bool going, float[] sum)
            => (bool on, float[] more) { on = Identity(going)  more = Add(sum, h) }>
    }"""
    network = tuner.autotune(saved(model_of(text, w=(256, 256), turns=3)), **QUICKLY)
    (y, noise), (_, other) = network(x := normal(64, 256)), network(x)
    np.testing.assert_allclose(y, x @ normal(256, 256), atol=1e-3)
    assert tuned_counts() == [True, False] and (noise != other).any()


def test_strings_and_sequences_pass_through():
    text = """(string[3] words, float[4] x) => (string[] upper, seq(float[]) parts, float[4] x) {
        upper = StringNormalizer<case_change_action="UPPER", locale="C">(words)
        parts = SplitToSequence(x)
    }"""
    network, x = tuner.autotune(saved(model_of(text)), **QUICKLY), normal(4)
    upper, parts, same = network(np.array(["a", "b", "c"], object), x)
    assert [*upper] == ["A", "B", "C"] and np.concatenate(parts).tolist() == x.tolist()
    assert same is not x and (same == x).all() and network.inputs["words"] == ("string", (3,))
    assert not Path("run/network.so").exists()


def test_a_model_that_takes_none_of_our_inputs_is_left_whole(caplog):
    path = saved(model_of("(float[6] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }"))
    network = tuner.autotune(path, **QUICKLY)
    assert network(normal(6), np.int64([2, 3])).shape == (2, 3)
    assert "Give real ones with --inputs" in caplog.text and network.latency_us is None


@pytest.mark.parametrize(
    ("node", "options", "message"),
    [
        ("y = my.Own(x)", {}, "(?s)my.Own 'y': it is not one of.*ONNX Runtime cannot run it"),
        ("y = NonZero(x)", {"objective": "memory"}, "(?s)NonZero.*keeps to no goal"),
        ("y = NonZero(x)", {"target": "cuda"}, "(?s)NonZero.*Only on the CPU"),
    ],
)
def test_what_nothing_can_run_is_refused(node, options, message):
    path = saved(model_of(f"(float[6] x) => (int64[] y) {{ {node} }}"))
    with pytest.raises(InputError, match=message):
        tuner.autotune(path, **QUICKLY, **options)


class Pruner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(256, 200), torch.nn.Linear(200, 100)

    def forward(self, x):
        h = self.first(x)
        ordered, places = h.t().sort(0)
        mixed = torch.cond(x.sum() > 0, torch.sin, torch.cos, (ordered.t().contiguous(),))
        y = self.second(mixed).relu()
        return y, places[0], y[y[:, 0] > 0].view(-1)


@pytest.mark.parametrize("shape", [None, "x=50..200,256"])
def test_a_pt2_leaves_sorting_branches_and_masks_to_pytorch(shape):
    torch.manual_seed(0)
    module, x = Pruner().eval().requires_grad_(False), torch.randn(100, 256)
    sizes = shape and [{0: torch.export.Dim("rows", max=400)}]
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=sizes), "net.pt2")
    tuner.autotune("net.pt2", input_shape=shape, **QUICKLY)
    network = tuner.load("run")
    assert tuned_counts() == [True, False, True, False] and [*network.inputs] == ["x"]
    for given in (x, -x, *[x[:7]] * bool(shape)):
        torch.testing.assert_close(network(given), module(given), atol=1e-4, rtol=1e-4)
    assert all(type(y) is np.ndarray for y in network(x.numpy()))
    with pytest.raises(InputError, match="is at most 400" if shape else r"\(100, 256\)"):
        network(torch.ones(401, 256))


class Scaled(Pruner):
    def forward(self, x):
        scale = x.shape[0] ** 0.5
        ordered = (self.first(x) * scale).sort(1).values
        return (self.second(ordered) / scale).sort(1).values + scale


def test_a_float_that_follows_from_sizes_serves_on_both_sides_of_a_cut():
    module, sizes = Scaled().requires_grad_(False), [{0: torch.export.Dim("rows", max=400)}]
    program = torch.export.export(module, (torch.randn(100, 256),), dynamic_shapes=sizes)
    torch.export.save(program, "net.pt2")
    network = tuner.autotune("net.pt2", input_shape="x=100..200,256", **QUICKLY)
    assert tuned_counts() == [True, False, True, False]
    for x in (torch.randn(100, 256), torch.randn(7, 256)):
        torch.testing.assert_close(network(x), module(x), atol=1e-4, rtol=1e-4)


class Spectral(Pruner):
    def forward(self, x):
        return x[:, :200] * self.first(x.abs())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("varies", "shape"), [(False, None), (True, "100,256"), (True, "x=50..200,256"), (True, None)]
)
def test_a_pt2_takes_and_gives_complex_numbers(varies, shape, capsys):
    module, x = Spectral().requires_grad_(False), torch.randn(100, 256, dtype=torch.complex64)
    sizes = [{0: torch.export.Dim.DYNAMIC}] if varies else None
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=sizes), "net.pt2")
    np.savez("x.npz", x=x.numpy())
    inputs = "x.npz" if varies and not shape else None
    network = tuner.autotune("net.pt2", input_shape=shape, inputs=inputs, **QUICKLY)
    assert tuned_counts() == [False, True, False]
    dtype, (_, width) = network.inputs["x"]
    assert (dtype, width) == ("complex64", 256)
    for given in (x, x.conj(), x.T.contiguous().T):
        torch.testing.assert_close(network(given), module(given), atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(network(np.asfortranarray(x.numpy())), module(x), atol=1e-4)
    for words in (["--inputs", "x.npz"], []):
        assert bench.main(["run", "--time", "0.01", "--json", *words]) == 0
        assert json.loads(capsys.readouterr().out)["races"][0]["errors"]["output0"] < 1e-5


class Stream(torch.nn.Module):
    """It rescales its input in place, and keeps a cache of eight calls."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(256, 200)
        self.register_buffer("cache", torch.randn(8, 200))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64), persistent=False)

    def forward(self, x):
        x /= 2
        before = self.cache.clone()
        self.cache.index_copy_(0, self.count, self.first(x).mean(0, keepdim=True))
        self.count += 1
        return self.first(x) @ self.cache.T, before


@pytest.mark.sweep
@pytest.mark.parametrize("shape", ["x=50..200,256", None, "x=100,256"])
def test_a_pt2_changes_its_input_and_its_buffers_as_the_original_does(shape, capsys):
    module, sizes = Stream().requires_grad_(False), shape and [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(module, (torch.randn(100, 256),), dynamic_shapes=sizes)
    torch.export.save(program, "net.pt2")
    network = tuner.autotune("net.pt2", input_shape=shape, **QUICKLY)
    assert any(tuned_counts()) and [*network.inputs] == ["x"] and len(network.outputs) == 2
    start = module.cache.clone()
    for step in range(8):
        x = torch.randn(256, 100).T
        given = x.clone() if step % 2 else x.clone().numpy()
        out = (torch.empty(100, 8), torch.empty(8, 200)) if step == 3 else None
        results = network(x=given, out=out)
        assert type(results[0]) is type(given)
        for ours, right in zip((*results, given), (*module(x), x), strict=True):
            torch.testing.assert_close(torch.as_tensor(ours), right, atol=1e-4, rtol=1e-4)
        results[1][...] = 0
    ones = np.ones((100, 256), "f4")
    with pytest.raises(InputError, match="index"):
        network(ones)
    assert (ones == 1).all()
    with pytest.raises(InputError, match="an array or a tensor that can be written"):
        (fresh := tuner.load("run"))(torch.ones(256).expand(100, 256))
    assert torch.equal(fresh(x)[1], start)
    with pytest.raises(InputError, match="an array or a tensor that can be written"):
        network(np.broadcast_to(np.float32(1), (100, 256)))
    assert bench.main(["run"]) == 2 and "a race cannot" in capsys.readouterr().err
