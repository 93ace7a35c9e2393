"""No sample that PyTorch tests its own operators on comes out wrong, nor does it made extreme."""

import random

import pytest

from tests.support import opinfo
from tests.support.graphs import Compiler

PARTS = 40


@pytest.fixture(scope="module")
def compiled(compiler, tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("kernels"))


def assert_none_is_wrong(found):
    assert [pair for pair in found if pair[0].startswith("wrong")] == []
    assert any(outcome == "tuned" for outcome, _ in found)


def test_a_seeded_sample(compiled):
    rng, found = random.Random(0), []
    for op in rng.sample([*opinfo.operators().values()], 80):
        found += opinfo.outcomes(op, rng.sample(opinfo.DTYPES, 2), compiled, most=2)
    assert_none_is_wrong(found)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_sample(compiled, part):
    ops = [*opinfo.operators().values()][part::PARTS]
    assert_none_is_wrong([p for op in ops for p in opinfo.outcomes(op, opinfo.DTYPES, compiled)])
