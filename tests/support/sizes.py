"""Random formulas over two dimensions, as `Size`s and as their values at every small size."""

import operator

import numpy as np
from hypothesis import strategies as st

from nltsp.ir.index import SIZE_MARK, Index
from nltsp.ir.sizes import dimension, greatest, indicator, least

NAMES = ("m", "n")
_SIDES = np.array([*range(1, 14), 16, 31, 64, 257], object)
GRID = dict(zip(NAMES, np.meshgrid(_SIDES, _SIDES), strict=True))
_OF_SIZES = {"least": least, "greatest": greatest, "indicator": indicator}
_OF_ARRAYS = {
    "least": np.minimum,
    "greatest": np.maximum,
    "indicator": lambda margin: (margin >= 0).astype(int).astype(object),
}

_dimensions = st.sampled_from(NAMES)
_divisors = (
    st.sampled_from([1, 2, 2, 3, 4, 6, 64, -1, -3])
    | _dimensions
    | st.tuples(st.sampled_from(["add", "mul", "least"]), _dimensions, st.integers(1, 4))
    | st.tuples(st.just("mul"), _dimensions, _dimensions | st.just(-2))
)
formulas = st.recursive(
    _dimensions | _dimensions | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "mul", "least", "greatest"]), inner, inner)
        | st.tuples(st.sampled_from(["floordiv", "floordiv", "mod"]), inner, _divisors)
        | st.tuples(st.sampled_from(["neg", "abs", "indicator"]), inner)
    ),
    max_leaves=6,
)


def _built(formula, leaf, functions):
    if not isinstance(formula, tuple):
        return leaf(formula)
    function = functions.get(formula[0]) or getattr(operator, formula[0])
    return function(*(_built(each, leaf, functions) for each in formula[1:]))


def as_size(formula):
    return _built(formula, lambda x: dimension(x) if x in NAMES else x, _OF_SIZES)


def as_values(formula):
    return _built(formula, lambda x: GRID[x] if x in NAMES else GRID["m"] * 0 + x, _OF_ARRAYS)


def on_the_grid(size, **loops):
    """The values of a size, or of an index where its loops have these values."""
    known = {SIZE_MARK + name: values for name, values in GRID.items()}
    return Index.of(size).evaluate(known | loops) + GRID["m"] * 0
