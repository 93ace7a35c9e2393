"""A network that is tuned once for a range is right at every size, however it is called."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch

import tuner
from measure.cpu.memory import fenced
from nltsp.errors import InputError, NltspError
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.sized import GrowingScratch
from tests.support.runs import report_here

ENCODER = """
g (int64[batch, tokens] ids, int64[batch, tokens] mask) => (float[batch, tokens, 24] y)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, float low = {-10000}> {
    shape = Shape(ids)  length = Slice(shape, one, two)  places = Slice(positions, zero, length)
    words = Gather(vocabulary, ids)  x = Add(words, places)
    q = MatMul(x, w)  k = Transpose<perm=[0, 2, 1]>(x)  scores = MatMul(q, k)
    seen = Cast<to=9>(mask)  row = Unsqueeze(seen, one)  masked = Where(row, scores, low)
    shares = Softmax(masked)  mixed = MatMul(shares, x)  y = LayerNormalization(mixed, scale)
}"""
WEIGHTS = {"vocabulary": (50, 24), "positions": (300, 24), "w": (24, 24), "scale": (24,)}
CONVOLUTIONS = """
g (float[batch, 8, height, width] x) => (float[batch, 16, h, w] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, first)  b = Relu(a)
    y = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(b, second)
}"""


def saved(text, weights, path):
    model, rng = (
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]>{text}'),
        np.random.default_rng(0),
    )
    for name, shape in weights.items():
        array = rng.standard_normal(shape, "f4") / 3
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return onnxruntime.InferenceSession(path)


@pytest.fixture(scope="module")
def encoder(compiler, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    peer = saved(ENCODER, WEIGHTS, folder / "m.onnx")
    words = "--input-shape", "batch=1..4,tokens=1..32", "--trials", 60, "--out", folder / "run"
    return folder / "run", peer, report_here("--workload", folder / "m.onnx", *words)


def feeds(batch, tokens):
    rng = np.random.default_rng([batch, tokens])
    mask = np.arange(tokens) < rng.integers(1, tokens + 1, (batch, 1))
    return {"ids": rng.integers(50, size=(batch, tokens)), "mask": mask.astype(np.int64)}


def at_a_fence(array):
    copy = fenced(Tensor("a", array.dtype.name, array.shape), -array.nbytes % 64)
    copy[...] = array
    return copy


def assert_agrees(ours, peer, given):
    np.testing.assert_allclose(ours, peer.run(None, given)[0], 1e-3, 1e-4, strict=True)


def test_every_size_within_the_ranges_and_beyond(encoder):
    network, peer = tuner.load(encoder[0]), encoder[1]
    for sizes in [*((1 + n % 3, n) for n in range(1, 71)), (70, 5), (9, 300)]:
        given = {name: at_a_fence(x) for name, x in feeds(*sizes).items()}
        out = at_a_fence(np.zeros((*sizes, 24), "f4"))
        assert network(**given, out=out) is out
        assert_agrees(out, peer, given)


def test_what_a_network_says_of_itself(encoder):
    network, report = tuner.load(encoder[0]), encoder[2]
    assert network.ranges == {"batch": range(1, 5), "tokens": range(1, 33)}
    assert network.outputs == {"y": ("float32", ("batch", "tokens", 24))}
    assert (
        report["sizes"].keys() == network.ranges.keys() and report["schedules"] >= report["tasks"]
    )
    assert network.peak_bytes == report["peak_bytes"] > 4 * 32 * 24 * 4
    assert report["weights_bytes"] < 1.3 * 4 * sum(np.prod(shape) for shape in WEIGHTS.values())


def test_inputs_by_name_by_place_as_lists_and_as_tensors(encoder):
    network, given = tuner.load(encoder[0]), feeds(2, 7)
    right = network(given["ids"], given["mask"])
    assert (network(given["ids"], mask=given["mask"]) == right).all()
    assert (network(mask=given["mask"].tolist(), ids=given["ids"].tolist()) == right).all()
    tensors = {name: torch.from_numpy(x) for name, x in given.items()}
    assert network(**tensors).equal(torch.from_numpy(right))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (feeds(2, 7) | {"mask": feeds(2, 8)["mask"]}, "disagree on tokens: ids .* 7, but mask"),
        (feeds(1, 301), "tokens=301 is not possible"),
        ({name: x[0] for name, x in feeds(2, 7).items()}, r"must have \[batch, tokens\]"),
        ({name: x[:0] for name, x in feeds(2, 7).items()}, "makes batch less than 1"),
        (feeds(2, 7) | {"ids": np.full((2, 7), 50)}, "an index outside -50 to 49"),
        (feeds(2, 7) | {"ids": [[1, 2], [3]]}, "unequal lengths"),
        (feeds(2, 7) | {"ids": np.ones((2, 7), "int32")}, "ids is int32"),
        (feeds(2, 7) | {"types": 0}, "no input 'types'. Leave it out"),
        ({"ids": feeds(2, 7)["ids"], "masks": 0}, "Did you mean 'mask'"),
        ({"ids": feeds(2, 7)["ids"]}, "lacks mask"),
    ],
)
def test_a_wrong_call_is_named(encoder, given, message):
    with pytest.raises(InputError, match=message):
        tuner.load(encoder[0])(**given)


def test_examples_may_count_past_a_table_at_an_anchor(tmp_path):
    class Counting(torch.nn.Module):
        def forward(self, ids):
            return torch.arange(16.0)[ids.ne(1).cumsum(0)]

    ids, sizes = torch.tensor([5, 1, 7]), ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(Counting(), (ids,), dynamic_shapes=sizes), "m.pt2")
    options = {"input_shape": "ids=2..200", "trials": 0, "store": None, "out": tmp_path / "run"}
    network = tuner.autotune("m.pt2", inputs=[ids.numpy()], **options)
    assert network(np.array([4, 4, 1, 4, 1])).tolist() == [1, 2, 2, 3, 3]


DECODER = """
g (float[batch, new, 16] x, float[batch, past, 16] cache, int64[batch, total] mask)
=> (float[batch, new, 16] y, float[batch, total, 16] present, float[batch, past, 16] old)
<int64[1] one = {1}, float low = {-10000}> {
    k = MatMul(x, w)  present = Concat<axis=1>(cache, k)  t = Transpose<perm=[0, 2, 1]>(present)
    scores = MatMul(x, t)  seen = Cast<to=9>(mask)  row = Unsqueeze(seen, one)
    masked = Where(row, scores, low)  shares = Softmax(masked)  mixed = MatMul(shares, present)
    sums = ReduceSum(cache, one)  y = Add(mixed, sums)  old = MatMul(cache, w)
}"""


@pytest.mark.parametrize("has_examples", [False, True])
def test_a_cache_may_be_empty(compiler, tmp_path, has_examples):
    def step(batch, new, past):
        x, cache = (rng.standard_normal((batch, n, 16), "f4") for n in (new, past))
        return {"x": x, "cache": cache, "mask": np.ones((batch, past + new), "i8")}

    peer, rng = saved(DECODER, {"w": (16, 16)}, "m.onnx"), np.random.default_rng(0)
    shape, out = "batch=1..2,new=1..16,past=0..31,total=1..47", tmp_path / "run"
    inputs = [*step(1, 3, 0).values()] if has_examples else None
    tuner.autotune("m.onnx", input_shape=shape, inputs=inputs, trials=0, store=None, out=out)
    network = tuner.load(out)
    assert network.ranges["past"] == range(32)
    assert network.inputs["cache"] == ("float32", ("batch", "past", 16))
    for sizes in [(1, 1, 0), (2, 9, 0), (2, 1, 1), (3, 2, 40)]:
        right = peer.run(None, given := step(*sizes))
        for convert in (np.asarray, torch.from_numpy):
            results = network(**{name: convert(x) for name, x in given.items()})
            for ours, true in zip(results, right, strict=True):
                np.testing.assert_allclose(np.asarray(ours), true, 1e-3, 1e-4, strict=True)
    with pytest.raises(InputError, match=r"past=0,total=5 is not .*new \+ past"):
        network(**step(1, 4, 0) | {"mask": np.ones((1, 5), "i8")})


@pytest.mark.parametrize(
    ("function", "message"),
    [(torch.amax, "fails"), (torch.mean, "gives only NaN")],
)
def test_an_original_may_have_no_meaning_at_zero(compiler, function, message):
    class Reducing(torch.nn.Module):
        def forward(self, x):
            return function(x, 1)

    sizes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
    program = torch.export.export(Reducing(), (torch.randn(3, 4),), dynamic_shapes=sizes)
    torch.export.save(program, "m.pt2")
    with pytest.raises(NltspError, match=rf"x\[1\] is 0, the original {message}.* Start the range"):
        tuner.autotune("m.pt2", input_shape="x=0..4,0..9", trials=0, store=None)


def test_threads_call_at_changing_sizes(encoder):
    network, cases = tuner.load(encoder[0]), [feeds(1 + n % 7, 1 + n * 5 % 61) for n in range(300)]
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda given: network(**given), cases)]
    for result, given in zip(results, cases, strict=True):
        assert_agrees(result, encoder[1], given)


def test_scratch_follows_the_calls():
    scratch = GrowingScratch()
    large = scratch.address(64 << 20)
    assert {scratch.address(size) for size in (1, 64 << 20, 1000)} == {large}
    assert [scratch.address(1000) for _ in range(40)][-1] != large
    with pytest.raises(InputError, match="cannot be had"):
        scratch.address(1 << 62)


def test_the_records_rebuild_it(encoder):
    shutil.copytree(encoder[0], "run", symlinks=True)
    path, shape = encoder[0].parent / "m.onnx", {"batch": range(1, 5), "tokens": "1..32"}
    network = tuner.autotune(path, input_shape=shape, trials=0, out="run", store=None)
    assert_agrees(network(**feeds(3, 11)), encoder[1], feeds(3, 11))
    with pytest.raises(InputError, match="for other sizes"):
        tuner.autotune(path, input_shape="batch=1..4,tokens=1..64", trials=0, out="run", store=None)


def test_a_changed_formula_is_damage(encoder):
    shutil.copytree(encoder[0], "run", ignore=shutil.ignore_patterns(".*"))
    data = json.loads((path := Path("run/network.json")).read_text())
    data["plan"]["steps"][0]["sizes"][0] = "s0 + 1"
    path.write_text(json.dumps(data))
    with pytest.raises(InputError, match="damaged"):
        tuner.load("run")


@pytest.mark.slow
def test_convolutions_at_any_height_and_width(compiler):
    peer = saved(CONVOLUTIONS, {"first": (16, 8, 3, 3), "second": (16, 16, 3, 3)}, "m.onnx")
    shape = "batch=1..4,height=8..64,width=8..64"
    network = tuner.autotune("m.onnx", input_shape=shape, trials=80, out="run", store=None)
    rng = np.random.default_rng(0)
    for height in range(1, 71):
        x = rng.standard_normal((1 + height % 5, 8, height, 71 - height), "f4")
        x[0, 0, -1, -1] = np.nan if height % 7 == 0 else 1
        assert_agrees(network(at_a_fence(x)), peer, {"x": x})
