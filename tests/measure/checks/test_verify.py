import numpy as np
import pytest

from measure.checks.compare import Expected, Tolerance, max_error, poison
from measure.checks.filters import hand_made
from measure.checks.inputs import InputKind, fill, nudged
from measure.checks.verify import complaint
from nltsp.runtime.arrays import Tensor


def is_right(got, want, dtype, rows=None):
    got = np.asarray(got, dtype)
    error = max_error(
        got, Expected(np.atleast_2d(np.asarray(want, "i4" if "int" in dtype else "f8")), rows)
    )
    return complaint(Tensor("y", dtype, got.shape), error, "float64") is None


def test_the_error_is_relative_to_the_element_or_the_typical_magnitude():
    assert max_error(np.array([1.5, -10.0]), Expected(np.array([[1.0, -10.0]]))) == 0.05


@pytest.mark.parametrize("masked", [1, 50, 99])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -3.4e38, -np.inf])
def test_a_mask_hides_no_error_beside_it(masked, mask):
    right = np.where(np.arange(100) < masked, mask, 1.0)
    assert is_right(right * (1 + 1e-6), right, "float32")
    assert not is_right([*right[:-1], 1.01], right, "float32")


def test_only_what_rounding_moves_is_excused():
    x = np.array([0.5, 1.0, 1.7], "f4")
    tolerance = Tolerance([Expected(x.astype(int))], [0], lambda n: [nudged([x], n)[0].astype(int)])
    assert tolerance.errors([np.array([0, 0, 1])]) == [0]
    assert tolerance.errors([np.array([0, 1, 2])]) == [np.inf]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integers_reach_both_ends_of_their_span(dtype):
    array, rng, limits = np.empty(200, dtype), np.random.default_rng(0), np.iinfo(dtype)
    fill(array, InputKind.WIDE, rng)
    assert (array.min(), array.max()) == (limits.min, limits.max) and len(set(array)) > 50
    for kind in InputKind:
        fill(array, kind, rng, (1, 5))
        assert array.min() >= 1 and array.max() <= 5


def test_each_kind_of_input_is_what_it_says():
    drawn = {kind: np.empty((3, 20, 20), "f4") for kind in InputKind}
    for kind, array in drawn.items():
        fill(array, kind, np.random.default_rng(0))
    assert drawn[InputKind.OFFSET].mean() > 500 * drawn[InputKind.OFFSET].std() > 0
    assert all(0 < np.abs(np.diff(drawn[InputKind.SMOOTH], axis=at)).max() < 8 for at in range(3))
    assert 0.9 < (drawn[InputKind.SPARSE] == 0).mean() < 1 and {*drawn[InputKind.MASK].flat} == {
        0,
        1,
    }
    assert 2.5 in drawn[InputKind.TIES] and np.isnan(drawn[InputKind.SPECIAL]).sum() == 1


def test_hand_made_filters_are_told_from_trained_ones():
    rng = np.random.default_rng(0)
    trained, scales = rng.normal(size=(64, 16, 3, 3)), rng.normal(size=(64, 16, 1, 1))
    laplacian, blur = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]]), np.outer(*[[0.3, 0.4, 0.3]] * 2)
    one_channel = np.concatenate([trained[1:], (laplacian * scales)[:1]])
    for made in (laplacian * scales, blur * scales, np.rint(trained * 40), one_channel):
        assert hand_made(made) and hand_made(made.transpose(2, 3, 1, 0))
    assert hand_made(np.full((3, 3, 8, 8), 1 / 9)) and hand_made(np.sign(trained) * 0.37)
    pruned, quantized = trained * (np.abs(trained) > 1), np.rint(trained * 30) / 30
    for learnt in (trained, trained.astype("f2"), pruned, quantized):
        assert not hand_made(learnt) and not hand_made(learnt.transpose(2, 3, 1, 0))


@pytest.mark.scenario("Wrong output")
def test_tolerance_follows_the_dtype():
    log_softmax, off = [-5.0, -4.5, -5.25], [-5.008, -4.5, -5.25]
    assert is_right(off, log_softmax, "float16")
    assert not is_right(off, log_softmax, "float32")
    assert not is_right([1 + 1e-9], [1], "float64")
    assert is_right([7, 10**9], [7, 10**9], "int32") and not is_right(
        [7, 10**9 + 1], [7, 10**9], "int32"
    )


def test_nan_and_infinity_are_right_only_where_the_reference_has_them():
    assert is_right([np.nan, np.inf, 1], [np.nan, 1e6, 1], "float16")
    assert not is_right([np.nan, 1], [0, 1], "float32")
    assert not is_right([0, 1], [np.nan, 1], "float32")
    assert not is_right([np.nan, 2], [np.nan, 1], "float32")


def test_an_unwritten_element_shows_even_outside_the_sample():
    assert is_right([[1, 2], [3, 4]], [[1, 2]], "float32", rows=np.array([0]))
    assert not is_right([[1, 2], [3, np.nan]], [[1, 2]], "float32", rows=np.array([0]))
    integers = np.array([[1, 2], [3, 4]], "int32")
    assert is_right(integers, [[1, 2]], "int32", rows=np.array([0]))
    poison(integers[1])
    assert not is_right(integers, [[1, 2]], "int32", rows=np.array([0]))


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint32"])
def test_poison_replaces_what_an_earlier_kernel_left(dtype):
    poison(output := np.zeros(4, dtype))
    assert not (output == 0).any()
