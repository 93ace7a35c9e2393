import operator
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nltsp.ir.index import Index
from tests.support.generated import examples

a, b, tile = map(Index.of, ("a", "b", "tile"))


def test_equal_expressions_have_one_form():
    assert (a + 1) * (b + 2) - 2 == b * a + 2 * a + b
    assert a - a == Index.of(0)
    assert str(a * tile - b // 4 + 3) == "-(b // 4) + a * tile + 3"
    assert pickle.loads(pickle.dumps(a % 3)) in {a % 3}


def test_a_symbolic_index_is_no_integer():
    assert int((a + 7).substitute({"a": 2}) // 2) == 4
    with pytest.raises(TypeError, match="needs one fixed size for a"):
        int(a)


def built(formula, loops, least):
    """A formula's value, where the loops are indices or arrays, and `least` is their minimum."""
    match formula:
        case str():
            return loops[formula]
        case int():
            return loops["a"] * 0 + formula
    operation, *operands = formula
    function = least if operation == "min" else getattr(operator, operation)
    return function(*(built(each, loops, least) for each in operands))


def bounds_and_values(formula):
    """Check the index of a formula against numpy, and return its bounds and its values."""
    grid = dict(zip("ab", np.indices((7, 4)), strict=True))
    index, values = built(formula, {"a": a, "b": b}, Index.min), built(formula, grid, np.minimum)
    assert (index.evaluate(dict(grid)) == values).all()
    assert int(index.substitute({"a": 5, "b": 2})) == values[5, 2]
    low, high = map(int, index.bounds({"a": Index.of(7), "b": Index.of(4)}))
    return (low, high), values


weights, offsets, divisors = st.integers(-5, 5), st.integers(-9, 5), st.integers(1, 5)
formulas = st.recursive(
    st.sampled_from(["a", "b"]) | offsets,
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "min"]), inner, inner)
        | st.tuples(st.just("mul"), inner, weights)
        | st.tuples(st.sampled_from(["floordiv", "mod"]), inner, divisors)
    ),
    max_leaves=8,
)


@examples(150, with_all=3000)
@given(formulas)
def test_values_agree_with_integer_arithmetic_and_lie_within_the_bounds(formula):
    (low, high), values = bounds_and_values(formula)
    assert low <= values.min() and values.max() <= high


@examples(40, with_all=400)
@given(weights, weights, offsets, divisors)
def test_bounds_are_exact_where_each_loop_occurs_once(p, q, r, d):
    for first in (line := ("add", ("mul", "a", p), r)), ("floordiv", line, d):
        bounds, values = bounds_and_values(("add", first, ("mul", "b", q)))
        assert bounds == (values.min(), values.max())
