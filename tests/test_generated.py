"""`examples` draws as it says. These fail if an upgrade of Hypothesis undoes its patches."""

import importlib
from itertools import combinations
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from tests.support.generated import examples


def drawn(strategy, count):
    found = []

    @examples(count, with_all=count)
    @given(strategy)
    def collect(value):
        found.append(value)

    collect()
    return found


def test_examples_are_not_near_copies_of_each_other():
    rows = drawn(st.tuples(*[st.sampled_from(range(8))] * 12), 60)[-60:]
    assert all(
        sum(a != b for a, b in zip(*pair, strict=True)) > 2 for pair in combinations(rows, 2)
    )


def test_examples_do_not_depend_on_what_is_imported(monkeypatch):
    numbers = st.integers(10**6, 10**7)
    before = drawn(numbers, 200)
    Path("with_a_constant.py").write_text("SIZE = 7_654_321")
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("with_a_constant")
    assert drawn(numbers, 200) == before
