"""A past that comes back as the present is extended in place, and no array ever changes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir

import numpy as np
import pytest
import torch

import tuner
from nltsp import InputError
from tests.support.networks import model_of, saved

TEXT = """(int64[batch,new] ids, float[batch,2,past,8] keys, float[batch,2,past,8] values)
    => (float[] y, float[] all_keys, float[] all_values) {
    e = Gather(table, ids) split = Reshape(e, shape) q = Transpose<perm=[0,2,1,3]>(split)
    k = Sin(q) v = Cos(q)
    all_keys = Concat<axis=2>(keys, k) all_values = Concat<axis=2>(values, v)
    turned = Transpose<perm=[0,1,3,2]>(all_keys) s = MatMul(q, turned) p = Softmax(s)
    y = MatMul(p, all_values)
}"""
TABLE = np.random.default_rng(0).standard_normal((50, 16), "f4")
EMPTY = [np.empty((2, 2, 0, 8), "f4")] * 2


@pytest.fixture(scope="module")
def network(tmp_path_factory, compiler):
    with chdir(tmp_path_factory.mktemp("decoder")):
        path = saved(model_of(TEXT, table=TABLE, shape=[0, 0, 2, 8]))
        shapes = "batch=1..2,new=1..4,past=0..12"
        tuner.autotune(path, trials=0, input_shape=shapes, out="run", store=None)
        return tuner.load("run")


def tokens(*ids):
    return np.array([ids, ids[::-1]]) + np.array([[0], [7]])


def right(ids, keys, values):
    q = TABLE[ids].reshape(*ids.shape, 2, 8).swapaxes(1, 2)
    keys, values = np.concatenate([keys, np.sin(q)], 2), np.concatenate([values, np.cos(q)], 2)
    powers = np.exp(q @ keys.swapaxes(2, 3))
    return powers / powers.sum(-1, keepdims=True) @ values, keys, values


def stepped(network, ids, cache):
    """One step, which is checked."""
    wanted, (y, *present) = right(ids, *map(np.asarray, cache)), network(ids, *cache)
    for ours, own in zip((y, *present), wanted, strict=True):
        np.testing.assert_allclose(ours, own, atol=1e-5)
    return present


def test_a_cache_is_not_copied_within_the_ranges_and_is_right_beyond(network):
    cache, copies = stepped(network, tokens(1, 2, 3), EMPTY), []
    for step in range(4, 40):
        present = stepped(network, tokens(step), cache)
        copies += [step] * (not all(map(np.shares_memory, cache, present)))
        cache = present
    assert copies == [17, 35]


def test_a_past_may_be_used_twice_cut_short_or_swapped(network):
    past = stepped(network, tokens(1, 2, 3), EMPTY)
    first = stepped(network, tokens(4), past)
    kept = [x.copy() for x in first]
    for other in (past, [x[:, :, :2] for x in first], first[::-1], [first[0], kept[1]]):
        stepped(network, tokens(9, 8), other)
        np.testing.assert_array_equal(first, kept)


def test_an_old_view_keeps_its_memory_from_later_sequences(network):
    part = stepped(network, tokens(1, 2), EMPTY)[1][0]
    kept = part.copy()
    for first in range(3):
        stepped(network, tokens(first, 5, 6), EMPTY)
    np.testing.assert_array_equal(part, kept)


def test_threads_may_branch_from_one_past(network):
    past = stepped(network, tokens(1, 2, 3), EMPTY)

    def branch(first):
        cache = past
        for step in range(9):
            cache = stepped(network, tokens(first + step), cache)

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(branch, range(8))]


def test_a_call_that_fails_leaves_the_cache_whole(network):
    past = stepped(network, tokens(1, 2, 3), EMPTY)
    kept = [x.copy() for x in past]
    with pytest.raises(InputError, match="index outside"):
        network(tokens(50), *past)
    with pytest.raises(InputError, match="values is float64"):
        network(tokens(5), past[0], past[1].astype("f8"))
    np.testing.assert_array_equal(past, kept)
    stepped(network, tokens(4), past)


def test_torch_tensors_are_extended_in_place_too(network):
    _, *past = network(*map(torch.from_numpy, (tokens(1, 2), *EMPTY)))
    _, *present = network(torch.from_numpy(tokens(3)), *past)
    assert [x.data_ptr() for x in past] == [x.data_ptr() for x in present]
    present[1].data = present[1].flip(0)
    wanted = right(tokens(4), *(x.numpy() for x in present))[0]
    np.testing.assert_allclose(network(torch.from_numpy(tokens(4)), *present)[0], wanted, atol=1e-5)


def test_out_gets_a_copy(network):
    wanted = right(tokens(1, 2), *EMPTY)
    out = tuple(np.zeros(y.shape, "f4") for y in wanted)
    assert network(tokens(1, 2), *EMPTY, out=out) is out
    for ours, own in zip(out, wanted, strict=True):
        np.testing.assert_allclose(ours, own, atol=1e-5)
