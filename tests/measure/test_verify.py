import numpy as np
import pytest

from measure.arrays import Tensor
from measure.verify import Expected, Problem, max_error, poison


def is_right(got, want, dtype, rows=None):
    got = np.asarray(got, dtype)
    error = max_error(
        got, Expected(np.atleast_2d(np.asarray(want, "i4" if "int" in dtype else "f8")), rows)
    )
    return Problem((), (), 1, None).complaint(Tensor("y", dtype, got.shape), error) is None


def test_the_error_is_relative_to_the_largest_value():
    assert max_error(np.array([1.5, -10.0]), Expected(np.array([[1.0, -10.0]]))) == 0.05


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
