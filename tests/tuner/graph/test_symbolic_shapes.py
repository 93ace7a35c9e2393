"""Views of buffers whose extents are symbols, and the small tensors that follow from sizes."""

from itertools import pairwise
from math import prod

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import SIZE_MARK, Index
from nltsp.ir.sizes import dimension, greatest, value_at
from nltsp.ir.values.nodes import Buffer, Const, IndexValue, apply, cast
from tests.support.generated import examples
from tests.support.sizes import NAMES
from tuner.graph.evaluate import evaluate
from tuner.graph.shape_values import Ratio, known_result
from tuner.graph.views import dense_axes, linear, position, reshaped, tidy

m, n = map(dimension, NAMES)
POINTS = [{"m": a, "n": b} for a, b in ((1, 1), (2, 3), (5, 1), (4, 6), (3, 7))]
extents = st.sampled_from([2, 3, 4, m, n, m + 1, (n + 1) // 2, n - 1, greatest(n - 2, 0)])


def values(index, loops, point):
    shape = [value_at(extent, point) for extent in loops.values()]
    known = dict(zip(loops, np.indices(shape), strict=True))
    known |= {SIZE_MARK + name: size for name, size in point.items()}
    return np.broadcast_to(index.evaluate(known), shape) if prod(shape) else np.zeros(0)


@st.composite
def two_shapes(draw):
    """Two ways to group the same factors, perhaps in another order."""
    factors = draw(st.lists(extents, min_size=1, max_size=4))

    def grouped(some):
        cuts = [0, *sorted(draw(st.lists(st.integers(0, len(some)), max_size=3))), len(some)]
        return [prod(some[a:b]) for a, b in pairwise(cuts)]

    return grouped(factors), grouped(draw(st.just(factors) | st.permutations(factors)))


@examples(100, with_all=2000)
@given(two_shapes())
def test_a_load_in_another_shape_is_of_the_same_element(shapes):
    old, new = (Buffer.of("x", DType.FLOAT32, *shape) for shape in shapes)
    axes = dense_axes(shapes[0])
    loops, load = {axis.name: axis.extent for axis in axes}, old.at(*position(axes))
    moved = reshaped(load, new, loops)
    for point in POINTS:
        for each in (moved, tidy(moved, loops)):
            assert (values(each.address, loops, point) == values(load.address, loops, point)).all()
        for index, extent in zip(moved.index, shapes[1], strict=True):
            found = values(index, loops, point)
            assert ((found >= 0) & (found < value_at(extent, point))).all()


steps = extents | st.integers(-2, 8)
divisors = st.sampled_from([2, 3, 4, m, n, m + 1, 2 * n, (n + 1) // 2])
indices = st.recursive(
    st.builds(lambda p, q, r: Index.of("a") * p + Index.of("b") * q + r, steps, steps, steps),
    lambda inner: (
        st.builds(Index.__floordiv__, inner, divisors)
        | st.builds(Index.__mod__, inner, divisors)
        | st.builds(lambda x, y, step: x * step + y, inner, inner, steps)
    ),
    max_leaves=3,
)


@examples(150, with_all=3000)
@given(indices, extents, extents)
def test_an_index_without_its_divisions_has_the_same_values(index, a, b):
    loops = {"a": a, "b": b}
    for point in POINTS:
        assert (values(linear(index, loops), loops, point) == values(index, loops, point)).all()


def test_heads_that_are_split_and_merged_need_no_division():
    a, b = map(Index.of, "ab")
    assert linear((a * n + b) // n * 7 + (a * n + b) % n, {"a": m, "b": n}) == a * 7 + b


INT, FLOAT = DType.INT64, DType.FLOAT32
_sizes = st.sampled_from([m, n, m - 3, 2 - n]).map(lambda size: IndexValue(Index.of(size), INT))
_nonzero = st.sampled_from([2, 3, -2, m]).map(lambda size: IndexValue(Index.of(size), INT))
_scales = st.sampled_from([0.5, 2.0, 0.75, -1.5, 3.0, 0.1]).map(lambda x: Const(x, FLOAT))


def _through_floats(value, op, scale, rounding):
    scaled = apply(op, cast(value, FLOAT), scale)
    return cast(apply(rounding, scaled) if rounding else scaled, INT)


def _one_of(*words):
    return st.sampled_from(words)


expressions = st.recursive(
    _sizes | st.integers(-4, 4).map(lambda x: Const(x, INT)),
    lambda inner: (
        st.builds(apply, _one_of("add", "sub", "mul", "min", "max"), inner, inner)
        | st.builds(apply, _one_of("div", "mod", "floordiv", "floormod"), inner, _nonzero)
        | st.builds(
            lambda op, a, b, c: apply("select", apply(op, a, b), b, c),
            _one_of("eq", "ne", "lt", "le", "gt", "ge"),
            *[inner] * 3,
        )
        | inner.map(lambda x: cast(cast(x, DType.BOOL), INT))
        | st.builds(
            _through_floats,
            inner,
            _one_of("mul", "div", "add", "min"),
            _scales,
            _one_of("", "floor", "ceil", "trunc"),
        )
    ),
    max_leaves=4,
)


@examples(150, with_all=3000)
@given(expressions)
def test_what_follows_from_sizes_is_what_a_kernel_would_compute(value):
    stage = Stage.of("y", dense_axes([1]), value)
    if (known := known_result(stage, {})) is not None:
        assert not isinstance(known[0], Ratio)
        for point in POINTS:
            assert value_at(known[0], point) == evaluate(stage.at(point), {})[0]


def test_a_shape_is_picked_from_and_multiplied_out():
    shape, (k,) = Buffer.of("shape", INT, 3), dense_axes([3])
    known = {"shape": np.array([m, n, 4], object)}
    assert known_result(Stage.of("y", (), shape.at(k.var), (k,), "add"), known)[()] == m + n + 4
    assert known_result(Stage.of("y", (k,), shape.at(2 - k.var)), known).tolist() == [4, n, m]
    assert known_result(Stage.of("y", (k,), shape.at(k.var)), {}) is None
