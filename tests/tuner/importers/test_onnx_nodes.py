"""ONNX's own node tests: each is computed rightly, on extreme inputs too, or left by name."""

import numpy as np
import pytest

from tests.support import onnx_nodes_left as left
from tests.support.graphs import Compiler
from tests.support.onnx_nodes import cases, outcome, ranged_outcome

SHARDS = 16
# All other operators are read, unless a test has a type that stages lack, or an empty tensor.
UNREAD = {
    *("Adagrad", "Adam", "Momentum", "ArrayFeatureExtractor", "Binarizer", "TreeEnsemble"),
    *("FlexAttention", "DequantizePacked"),
    *("GRU", "LSTM", "RNN", "Loop", "Scan", "LinearAttention", "LogCumSumExp"),
    *("ImageDecoder", "NonMaxSuppression", "NonZero", "Unique", "Bernoulli", "Dropout"),
    *("Col2Im", "DFT", "STFT", "DeformConv", "Det", "TfIdfVectorizer"),
}


@pytest.fixture(scope="module")
def build(compiler, tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("kernels"))


def check(names, build, capfd):
    tuned = 0
    for case in map(cases().get, names):
        cause, faults = outcome(case, build, ".")
        assert not faults, case.name
        may_be_refused = cause in ("a type that stages lack", "an empty tensor")
        assert not cause or may_be_refused or case.operator in UNREAD, (case.name, cause)
        tuned += not cause
    assert tuned > len(names) / 2
    assert capfd.readouterr() == ("", "")


def test_a_sample(build, capfd):
    check(np.random.default_rng(0).choice(sorted(cases()), 50, replace=False), build, capfd)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_all(shard, build, capfd):
    check(sorted(cases())[shard::SHARDS], build, capfd)


@pytest.mark.parametrize("step", [29, pytest.param(1, marks=pytest.mark.slow)])
def test_what_onnx_runtime_passes_is_passed(step):
    some = [*cases(has_constants=False).values()][::step]
    found = {case.name: left.outcome(case, ".") for case in some}
    assert {*found.values()} == {left.TUNED, left.LEFT, left.NOT_PASSED}, found


@pytest.mark.slow
def test_a_sample_with_ranges():
    names = [name for name in sorted(cases()) if "_expanded" not in name][::4]
    found = {name: ranged_outcome(cases()[name], ".") for name in names}
    assert {name: faults for name, (_, faults) in found.items() if faults} == {}
    assert sum(is_read for is_read, _ in found.values()) > len(names) / 2
