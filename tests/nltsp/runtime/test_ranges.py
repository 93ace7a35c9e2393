"""The sizes at which a range is sampled."""

from hypothesis import given
from hypothesis import strategies as st

from nltsp.ir.sizes import dimension, value_at
from nltsp.runtime.ranges import Range, Ranges, Requirement
from tests.support.generated import examples
from tests.support.sizes import NAMES, as_size, formulas

m, n = map(dimension, NAMES)
spans = st.tuples(st.integers(1, 40), st.sampled_from([0, 1, 7, 100, 4000]))
ranges = st.tuples(spans, spans).map(
    lambda two: Ranges(tuple(Range(k, a, a + b) for k, (a, b) in zip(NAMES, two, strict=True)))
)
margins = st.sampled_from([m - n, 64 - m - n, m % 32, m - 2 * n, (m + 1) // 2 - n // 2, m * n % 6])


@examples(40, with_all=600)
@given(ranges, st.lists(st.tuples(margins | formulas.map(as_size), st.booleans()), max_size=2))
def test_points_are_distinct_and_within_the_ranges_and_meet_the_requirements(whole, required):
    for margin, is_exact in required:
        whole = whole.requiring(Requirement(margin, is_exact, ""))
    assert len({tuple(point.values()) for point in whole.points}) == len(whole.points)
    for point in whole.points[::7]:
        assert all(each.least <= point[each.name] <= each.most for each in whole.each)
        for margin, is_exact in required:
            assert value_at(margin, point) == 0 if is_exact else value_at(margin, point) >= 0
    if whole.points:
        assert all(point in whole.points for point in whole.sample(9) + whole.small_points(3))


@examples(20, with_all=200)
@given(ranges)
def test_the_corners_are_among_the_points(whole):
    rows, columns = ((each.least, each.most) for each in whole.each)
    assert all({"m": a, "n": b} in whole.points for a in rows for b in columns)
    assert whole.largest(m * n + 1) == rows[1] * columns[1] + 1


def test_the_usual_requirements_leave_sizes_up_to_the_top():
    whole = Ranges((Range("m", 1, 500), Range("n", 1, 300)))
    for margin, is_exact, size, top in (
        (m - n, True, m, 300),
        (m % 32, True, m * n, 480 * 300),
        (400 - m - n, False, m + n, 400),
        (m - 2 * n, True, n, 250),
        (m % 7, True, m * n, 497 * 300),
    ):
        assert whole.requiring(Requirement(margin, is_exact, "")).largest(size) == top, margin
