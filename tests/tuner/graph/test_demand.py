"""A layer's reference computes only what the rows that are asked for depend on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.generated import examples, generators
from tests.support.random_stages import RandomAlgorithm
from tuner.graph.demand import needed_for
from tuner.graph.reference import AlgorithmReference
from tuner.workloads.spec import parse_spec


def assert_rows_agree(algorithm, inputs, rng):
    reference = AlgorithmReference(algorithm)
    (whole,) = reference(inputs)
    for count in (1, 3, 20):
        rows = np.unique(rng.integers(len(whole.values), size=count))
        (some,) = reference(inputs, rows)
        np.testing.assert_allclose(some.values, whole.values[rows], 1e-9, 1e-9)


@examples(40, 400)
@given(st.composite(lambda draw: RandomAlgorithm(draw))(), generators)
def test_some_rows_of_random_stages_are_those_of_the_whole(drawn, rng):
    assert_rows_agree(drawn.algorithm, drawn.inputs, rng)


@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:n=2,h=19,w=7,ci=3,co=4,stride=2,bias=1,act=relu",
        "conv2d_transpose:h=9,w=5,ci=3,co=4",
        "attention:b=4,m=33,n=40,d=8,causal=1,group=2",
        "layer_norm:m=50,n=9",
    ],
)
@pytest.mark.parametrize("chunk_elements", [300, 1 << 20])
def test_some_rows_of_an_operator_are_those_of_the_whole(spec, chunk_elements, monkeypatch):
    for name in ("_CHUNK_ELEMENTS", "_PRODUCT_CHUNK_ELEMENTS"):
        monkeypatch.setattr(f"tuner.graph.evaluate.{name}", chunk_elements)
    workload, rng = parse_spec(spec), np.random.default_rng(0)
    inputs = [rng.normal(size=t.shape).astype(t.dtype.numpy) for t in workload.problem.inputs]
    assert_rows_agree(workload.algorithm, inputs, rng)


def test_a_product_and_its_epilogue_are_computed_in_the_wanted_rows_alone():
    algorithm = parse_spec("matmul:m=4096,n=64,k=64,bias=1,act=gelu").algorithm
    needed = needed_for(algorithm, np.array([0, 1, 2, 700, 4095]))
    assert len(needed) == len(algorithm.stages) > 1
    for runs in needed.values():
        assert [*runs.values()] == [[range(3), range(700, 701), range(4095, 4096)]]
