"""The summary's comparisons give the times that their factors come from."""

import pytest

from tests.support.networks import model_of, saved
from tests.support.runs import command_here
from tuner.session import baseline
from tuner.session.network.run import NetworkRun

pytestmark = pytest.mark.usefixtures("warm_workers", "compiler")

QUICK = "--trials", 0, "--model", "random"


def test_a_kernels_factor_is_that_of_the_two_times_beside_it(monkeypatch):
    monkeypatch.setattr(baseline, "in_turns", lambda *_: [{0: 1227.0, 1: 352.0}])
    said = command_here("--workload", "matmul:m=4,n=5,k=6", *QUICK).stdout
    assert "the kernel takes 352 µs against 1,227 µs, and is 3.49× as fast as PyTorch" in said


def test_a_files_summary_says_when_the_original_is_faster(monkeypatch):
    monkeypatch.setattr(NetworkRun, "_compare", lambda *_: [200.0, 500.0])
    model = model_of("(float[4,6] x) => (float[4,5] y) { y = MatMul(x, w) }", w=(6, 5))
    done = command_here("--workload", saved(model), *QUICK)
    assert "the original is faster: 200 µs against 500 µs for the network, or 2.50×" in done.stdout
    assert "the original is faster" in done.stderr and "With kernels for cpu:" in done.stderr
