"""Functions that run as plain loops take the sizes of each call."""

import numpy as np
import onnxruntime
import pytest

import tuner
from tests.support.networks import model_of, saved
from tests.support.runs import normal

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")


def assert_right(text, input_shape, feeds, **weights):
    path = saved(model_of(text, **weights))
    network = tuner.autotune(str(path), input_shape=input_shape, trials=0, store=None)
    original = onnxruntime.InferenceSession(str(path))
    for given in feeds:
        for ours, right in zip(network(**given), original.run(None, given), strict=True):
            np.testing.assert_allclose(ours, right, 1e-5, 1e-5)
    return network


def test_a_scan_and_a_scatter_over_varying_lengths():
    text = """(float[b, n] x, int64[k, 1] at, float[k, n] new) => (float[b, n] y, float[b, n] z) {
        y = CumSum(x, one)
        z = ScatterND<reduction = "add">(x, at, new)
    }"""
    rng = np.random.default_rng(0)
    feeds = [
        {"x": normal(b, n), "at": rng.permutation(b)[:k, None], "new": normal(k, n)}
        for n in [*range(1, 71), 300]
        for b, k in [(1 + n % 7, 1 + n % 7 // 2)]
    ]
    network = assert_right(text, "b=1..4,n=1..64,k=1..3", feeds, one=np.array(1))
    with pytest.raises(ValueError, match="an index outside"):
        network(normal(2, 5), np.array([[2]]), normal(1, 5))


@pytest.mark.slow
def test_an_axis_that_is_empty_at_one_size():
    text = """(float[n, 2, 3, 4] x) => (float[n, 2, 3, 4] y, float[n, 2, 3, 4] z) {
        rest = Slice(x, start, end)
        sums = CumSum(rest, zero)
        first = Slice(x, origin, start)
        y = Concat<axis = 0>(first, sums)
        z = Relu(x)
    }"""
    ends = {"origin": np.array([0]), "start": np.array([1]), "end": np.array([2**62])}
    feeds = [{"x": normal(n, 2, 3, 4)} for n in (1, 2, 3, 17, 70)]
    assert_right(text, "n=1..64", feeds, zero=np.array(0), **ends)


@pytest.mark.slow
def test_regions_of_a_varying_number_on_a_varying_map():
    text = """(float[1, 3, h, w] x, float[n, 4] boxes, int64[n] members)
        => (float[n, 3, 2, 2] y, float[1, 3, h, w] z) {
        y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, members)
        z = Relu(x)
    }"""
    rng = np.random.default_rng(0)
    feeds = [
        {
            "x": normal(1, 3, h, w),
            "boxes": np.sort(rng.uniform(0, h, (n, 4)).astype("float32")),
            "members": np.zeros(n, "int64"),
        }
        for n, h, w in [(1, 1, 1), (2, 5, 9), (7, 20, 13), (30, 40, 41)]
    ]
    assert_right(text, "n=1..8,h=4..32,w=4..32", feeds)
