"""A program in C gets what Python gets, and an error for all else."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest

import tuner
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import runnable_chips
from tests.support import c_interface as c
from tests.support.c_interface import CError, CModel, built
from tests.support.networks import file_of, model_of, saved
from tests.support.runs import ROOT, SAMPLES, normal
from tests.tuner.session.test_winograd import SPEC, W, X, right, tuned

# Its weights are large enough to be mapped. The concatenation is a copy on several threads.
TAGGER = """(int64[batch, tokens] ids, float[batch, tokens, 64] x)
        => (float[?,?,?] y, int64[?,?] tag) {
    words = Gather(table, ids)  sum = Add(words, x)  z = MatMul(sum, w)
    y = Concat<axis=2>(z, x)  tag = ArgMax<axis=2, keepdims=0>(z)
}"""
QUICKLY = {"trials": 0, "store": None}


@pytest.fixture(scope="module")
def tagger(compiler, warm_workers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    path = saved(model_of(TAGGER, table=(5000, 64), w=(64, 48)), folder / "m.onnx")
    tuner.autotune(path, input_shape="batch=1..4,tokens=1..64", out=folder / "run", **QUICKLY)
    return folder / "run"


@pytest.fixture(scope="module")
def library(tagger):
    return built(tagger, tagger.parent / "libnltsp.so", "-shared", "-fPIC", "-O1")


def feeds(batch, tokens):
    return np.arange(batch * tokens).reshape(batch, tokens), normal(batch, tokens, 64)


def test_the_example_builds_as_its_first_lines_say(tagger):
    shutil.copytree(tagger, "run")
    commands = re.findall(r"^ \* {5}(.*)", Path("run/example.c").read_text()[:300], re.MULTILINE)
    done = subprocess.run(" && ".join(commands), shell=True, cwd="run", capture_output=True)
    assert done.returncode == 0 and not done.stderr
    shape, numbers = re.search(r"output y \[(.*)\]:(.*)", done.stdout.decode()).groups()
    batch, tokens, _ = map(int, shape.split(","))
    x = (np.arange(batch * tokens * 64) % 17 / 16 - 0.5).astype("f4").reshape(batch, tokens, 64)
    y, _ = tuner.load("run")(np.ones((batch, tokens), "i8"), x)
    np.testing.assert_allclose([*map(float, numbers.split())], y.flat[:5], rtol=1e-5)


def test_a_network_at_any_size(tagger, library):
    model, peer = CModel(library, tagger), onnxruntime.InferenceSession(tagger.parent / "m.onnx")
    x = model.about.inputs[1]
    assert (x.name, x.shape[:3], x.shape_text) == (b"x", [-1, -1, 64], b"[batch, tokens, 64]")
    for given in (feeds(1, 1), feeds(3, 17), feeds(9, 200), feeds(2, 5)):
        for ours, pythons, true in zip(
            model(*given),
            tuner.load(tagger)(*given),
            peer.run(None, dict(zip(("ids", "x"), given, strict=True))),
            strict=True,
        ):
            np.testing.assert_array_equal(ours, pythons, strict=True)
            np.testing.assert_allclose(ours, true, atol=1e-4)
    model.close()


IDS, SOME = feeds(2, 3)
TAGS, ROOM = np.empty((2, 3), "i8"), np.empty(2 * 3 * 112 + 1, "f4")


@pytest.mark.parametrize(
    ("inputs", "out", "status", "message"),
    [
        ((IDS,), None, c.BAD_CALL, "has 2 inputs, not 1"),
        ((IDS.astype("i4"), SOME), None, c.BAD_CALL, "ids has the nltsp_type 7, and must have 8"),
        ((IDS, SOME[0]), None, c.BAD_SHAPE, r"x must have the shape \[batch, tokens, 64\]"),
        ((IDS, normal(2, 4, 64)), None, c.BAD_SHAPE, r"x must have the shape \[batch, tokens"),
        (feeds(0, 3), None, c.BAD_SHAPE, "makes batch too small"),
        ((IDS + 4995, SOME), None, c.BAD_VALUE, "'words' got an index"),
        ((IDS, SOME), [ROOM[:-2], TAGS], c.BAD_CALL, "y takes 2688 bytes, and its data has 2684"),
        ((IDS, SOME), [ROOM, IDS], c.BAD_CALL, "tag overlaps ids"),
        ((IDS, SOME), [ROOM.view("u1")[1:], TAGS], c.BAD_CALL, "y is not aligned"),
    ],
)
def test_a_wrong_call_has_a_code_and_a_message(tagger, library, inputs, out, status, message):
    model = CModel(library, tagger)
    with pytest.raises(CError, match=message) as caught:
        model(*inputs, out=out)
    assert caught.value.status == status
    np.testing.assert_array_equal(model(IDS, SOME)[0], tuner.load(tagger)(IDS, SOME)[0])


@pytest.mark.parametrize("spec", ["matmul:m=9,n=20,k=12", "matmul:m=1..16,n=20,k=12"])
def test_an_operator_takes_its_weights_once(spec, library):
    tuner.autotune(spec, out="run", **QUICKLY)
    model, x, w = CModel(library, "run"), normal(9, 12), normal(12, 20)
    with pytest.raises(CError, match="Call nltsp_prepare first"):
        model(x)
    with pytest.raises(CError, match=r"must have the shape \[12, 20\]"):
        model.prepare(w[:, :5].copy())
    for weights in (w, -w):
        model.prepare(given := weights.copy())
        given.fill(np.nan)
        np.testing.assert_allclose(model(x)[0], x @ weights, atol=1e-5)


def test_winograd_is_only_for_trained_weights_and_tame_inputs(library, warm_workers):
    tuned(SPEC)
    plain, fast = (CModel(library, "run", has_trained_weights=n).prepare(W) for n in (0, 1))
    (impulse := np.zeros_like(X))[0, 1, 1] = X[0, 1, 1]
    # Only Winograd leaves rounding errors beside an impulse.
    assert fast(impulse)[0][0, 3:].any() and not plain(impulse)[0][0, 3:].any()
    (odd := X.copy())[0, 1, 1, 1] = np.nan
    for x in (X, odd):
        np.testing.assert_allclose(fast(x)[0], right(x, W), atol=5e-4)


def test_a_cache_has_its_tokens_first_and_grows_in_place(library):
    path = file_of(
        """(float[1,new,32] q, float[1,new,16] k, float[1,new,16] v, float[1,2,past,8] old_k,
            float[1,2,past,8] old_v) => (float[] y, float[] all_k, float[] all_v) {
            q4 = Reshape(q, heads)  qt = Transpose<perm=[0,2,1,3]>(q4)
            k4 = Reshape(k, heads)  kt = Transpose<perm=[0,2,1,3]>(k4)
            v4 = Reshape(v, heads)  vt = Transpose<perm=[0,2,1,3]>(v4)
            all_k = Concat<axis=2>(old_k, kt)  all_v = Concat<axis=2>(old_v, vt)
            half, unused = Split<axis=1, num_outputs=2>(qt)  t = Transpose<perm=[0,1,3,2]>(all_k)
            s = MatMul(half, t)  p = Softmax(s)  y = MatMul(p, all_v)
        }""",
        heads=[0, 0, -1, 8],
    )
    tuner.autotune(path, input_shape="new=1..8,past=0..31", out="run", **QUICKLY)
    model, peer = CModel(library, "run"), onnxruntime.InferenceSession(path)
    assert [model.about.outputs[at].past for at in range(3)] == [-1, 3, 4]
    assert model.about.inputs[3].shape_text == b"[past, 1, 2, 8]"
    room, past, length = np.empty((2, 20, 1, 2, 8), "f4"), [np.empty((1, 2, 0, 8), "f4")] * 2, 0
    for new in (5, 1, 2):
        q, k, v = normal(1, new, 32), normal(1, new, 16), -normal(1, new, 16)
        y, *past = peer.run(None, {"q": q, "k": k, "v": v, "old_k": past[0], "old_v": past[1]})
        copied = model(q, k, v, *room[:, :length])
        for ours, *caches in (copied, model(q, k, v, *room[:, :length], out=[0 * y, *room])):
            np.testing.assert_allclose(ours, y, atol=1e-5)
            for cache, true in zip(caches, past, strict=True):
                np.testing.assert_array_equal(cache[: length + new], np.moveaxis(true, 2, 0))
        length += new


def sanitized(tagger, sanitizer, source):
    program = built(tagger, sanitizer, f"-fsanitize={sanitizer}", "-fno-sanitize-recover", source)
    # ThreadSanitizer cannot start where addresses are as random as newer kernels make them.
    return lambda folder: subprocess.run(
        ["setarch", "-R", program, folder], capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_threads_and_wrong_shapes_under_a_sanitizer(tagger, sanitizer):
    stress = sanitized(tagger, sanitizer, ROOT / "tests/support/c_stress.c")
    done = stress(tagger)
    assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    assert min(map(int, done.stdout.split())) > 40


def test_damaged_files_under_a_sanitizer(tagger):
    example, rng = sanitized(tagger, "address", tagger / "example.c"), np.random.default_rng(0)
    assert example(shutil.copytree(tagger, "run")).returncode == 0
    for name in ("nltsp.plan", "network.so", "weights.bin"):
        whole = (path := Path("run", name)).read_bytes()
        spots = [0, 24, 32, 40, *rng.integers(len(whole), size=3)]
        flipped = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in spots]
        for content in (*flipped, b"", whole[:-8], whole[: len(whole) // 2], whole * 2, None):
            path.unlink() if content is None else path.write_bytes(content)
            done = example("run")
            assert done.returncode == 1
            assert re.fullmatch(rf"error: .*run/{name}.*Copy the folder again.*\n", done.stderr)
        path.write_bytes(whole)
    assert "cannot open nowhere: No such file" in example("nowhere").stderr


def test_processes_share_the_weights(tagger, library):
    shutil.copytree(tagger, "run")
    for opened in (lambda: CModel(library, "run"), lambda: tuner.load("run")):
        before = Path("/proc/self/maps").read_text().count(f"{Path.cwd()}/run/weights.bin")
        model = opened()
        after = Path("/proc/self/maps").read_text().count(f"{Path.cwd()}/run/weights.bin")
        assert model and after == before + 1


def test_weights_that_are_overwritten_give_an_error_and_those_renamed_over_do_not(tagger, library):
    weights = Path(shutil.copytree(tagger, "run"), "weights.bin")
    whole, (y, _) = weights.read_bytes(), tuner.load(tagger)(IDS, SOME)
    models = [(CModel(library, "run"), CError), (tuner.load("run"), InputError)]
    for content in (bytes(len(whole)), b""):
        weights.write_bytes(content)
        for model, error in models:
            with pytest.raises(error, match=r"weights\.bin has been overwritten"):
                model(IDS, SOME)
    weights.write_bytes(whole)
    Path("other").write_bytes(b"of the next export")
    Path("other").replace(weights)
    for model, _ in models:
        np.testing.assert_array_equal(model(IDS, SOME)[0], y)


def test_models_that_come_and_go_each_keep_their_own_code(tagger, library):
    tuner.autotune("softmax:m=4,n=8", out="run", **QUICKLY)
    descriptors, x = psutil.Process().num_fds(), normal(4, 8)
    for _ in range(3):
        for folder, inputs in ((tagger, (IDS, SOME)), ("run", (x,))):
            y = (model := CModel(library, folder))(*inputs)[0]
            model.close()
        np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    assert psutil.Process().num_fds() <= descriptors


def test_a_new_export_keeps_the_users_files(library, caplog):
    tuner.autotune("softmax:m=4,n=8", out="run", **QUICKLY)
    edited = Path("run/example.c").read_text() + "/* mine */"
    for name, text in {"example.c": edited, "nltsp.h": "mine"}.items():
        Path("run", name).write_text(text)
    tuner.autotune("softmax:m=4,n=8", out="run", **QUICKLY)
    assert [Path("run", name).read_text() for name in ("example.c", "nltsp.h")] == [edited, "mine"]
    assert "nltsp.h is not from a tuning run, so it stays" in caplog.text


def test_the_sample_of_the_plan_runs(library):
    if "sse4" not in runnable_chips():
        pytest.skip("the sample is for x86-64")
    x, w = normal(11, 5), normal(5, 6)
    np.testing.assert_allclose(
        CModel(library, SAMPLES / "kernel-2-ranges").prepare(w)(x)[0], x @ w, atol=1e-5
    )
