"""Symbolic sizes against Python's integers."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nltsp.ir.index import Index, VariesError
from nltsp.ir.sizes import (
    dimension,
    evaluator,
    formula,
    from_formula,
    is_sure,
    own_dimensions,
    value_at,
)
from tests.support.generated import examples
from tests.support.sizes import GRID, NAMES, as_size, as_values, formulas, on_the_grid

m, n = map(dimension, NAMES)
i = Index.of("i")


@examples(150, with_all=3000)
@given(formulas)
def test_arithmetic_agrees_with_integers_and_is_stored_as_it_is(tree):
    size, values = as_size(tree), as_values(tree)
    assert (on_the_grid(size) == values).all()
    assert value_at(value_at(size, {"m": 5}), {"n": 2}) == values[1, 4]
    assert evaluator([size], NAMES)(5, 2) == (values[1, 4],)
    assert from_formula(formula(size, NAMES), NAMES) == size == pickle.loads(pickle.dumps(size))


@examples(200, with_all=4000)
@given(formulas, formulas)
def test_nothing_false_is_sure(first, second):
    for tree in (first, ("neg", first), ("sub", first, second)):
        size, lowest = as_size(tree), as_values(tree).min()
        assert not is_sure(size - lowest - 1)
    try:
        is_less = as_size(first) < as_size(second)
    except VariesError:
        return
    assert ((as_values(first) < as_values(second)) == is_less).all()


@examples(60, with_all=1000)
@given(formulas, st.integers(1, 6), st.integers(1, 6), st.integers(-9, 9))
def test_sizes_that_are_reached_differently_are_equal(tree, p, q, r):
    size, line = as_size(tree), m * r + n + r
    assert size * p // p == size * n // n == size + m - m == size
    assert size * p % p == 0 and size // p * p + size % p == size
    assert (size + r * p) // p == size // p + r and -(-m // p) == (m + p - 1) // p
    assert line // p // q == line // (p * q) == line * q // (p * q * q)


def test_what_depends_on_the_sizes_is_refused():
    for use in (int, range, np.zeros, lambda x: x > 3, lambda x: x / 2, lambda x: x * np.ones(2)):
        with pytest.raises(TypeError):
            use(m)
    assert m >= 1 and m * n >= m and (m + 1) // 2 <= m and m != n


@pytest.mark.parametrize("text", ["", "s2", "s0 ** 2", "1 // 0", "max(s0, 1)", "2.5", "(" * 999])
def test_only_a_formula_is_read(text):
    with pytest.raises(ValueError, match="is not a size"):
        from_formula(text, NAMES)


@examples(100, with_all=2000)
@given(formulas)
def test_the_dimensions_of_a_task_are_at_least_one(tree):
    for size in own_dimensions([Index.of(as_size(tree))]).values():
        assert on_the_grid(size).min() >= 1


@examples(100, with_all=2000)
@given(formulas, formulas, st.integers(1, 4))
def test_an_index_with_a_symbolic_step_lies_within_its_bounds(step, start, divisor):
    index = (i * as_size(step) + as_size(start)) // divisor
    low, high = map(on_the_grid, index.bounds({"i": Index.of(n)}))
    for at in (0, GRID["n"] // 2, GRID["n"] - 1):
        assert (low <= (values := on_the_grid(index, i=at))).all() and (values <= high).all()


@examples(100, with_all=2000)
@given(formulas, formulas, formulas)
def test_long_division_leaves_the_value_and_finds_an_exact_quotient(first, second, third):
    whole = i * as_size(first) + as_size(third)
    if (divisor := Index.of(as_size(second))).terms:
        quotient, rest = whole.divided(divisor)
        assert quotient * divisor + rest == whole
        assert (whole * divisor).divided(divisor) == (whole, Index())


@examples(60, with_all=1000)
@given(formulas, formulas, st.sampled_from([3, n, 2 * m, m + 1, m * n]), st.booleans())
def test_a_quotient_and_its_remainder_are_put_together(first, second, divisor, matches):
    inner, scale, rest = i * 2 + m, as_size(first), i + as_size(second)
    index = (inner // divisor * (divisor + (not matches)) + inner % divisor) * scale + rest
    assert (on_the_grid(index.recombined(), i=7) == on_the_grid(index, i=7)).all()
    assert not matches or index.recombined() == inner * scale + rest
