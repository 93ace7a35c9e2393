import pickle

import numpy as np
import pytest

from nltsp.ir.index import Index

a, b, tile = map(Index.of, ("a", "b", "tile"))


def test_equal_expressions_have_one_form():
    assert (a + 1) * (b + 2) - 2 == b * a + 2 * a + b
    assert a - a == Index.of(0)
    assert str(a * tile - b // 4 + 3) == "-(b // 4) + a * tile + 3"
    assert pickle.loads(pickle.dumps(a % 3)) in {a % 3}


def test_a_symbolic_index_is_no_integer():
    assert int((a + 7).substitute({"a": 2}) // 2) == 4
    with pytest.raises(TypeError, match="not a constant"):
        int(a)


@pytest.mark.parametrize("seed", range(40))
def test_values_and_bounds_agree_with_integer_arithmetic(seed):
    p, q, r, d = np.random.default_rng(seed).integers([-5, -5, -9, 1], 6).tolist()
    formulas = [
        lambda a, b, least: a * p + b * q + r,
        lambda a, b, least: (a * p + r) // d + b * q,
        lambda a, b, least: (a + r) % d * p - least(b * q, 3),
    ]
    grid = dict(zip("ab", np.indices((7, 4)), strict=True))
    for at, formula in enumerate(formulas):
        index, values = formula(a, b, Index.min), formula(*grid.values(), np.minimum)
        assert (index.evaluate(dict(grid)) == values).all()
        assert int(index.substitute({"a": 5, "b": 2})) == values[5, 2]
        low, high = map(int, index.bounds({"a": Index.of(7), "b": Index.of(4)}))
        assert low <= values.min() and values.max() <= high
        assert at == 2 or (low, high) == (values.min(), values.max())
