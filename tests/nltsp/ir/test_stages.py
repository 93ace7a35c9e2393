"""Stages with several results, combining steps over tuples, and gathers."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from nltsp.ir import fingerprint
from nltsp.ir.algorithm import Stage
from nltsp.ir.expression import Buffer, Gather, Several, apply
from nltsp.ir.validate import algorithm_faults, stage_faults
from tests.support.tuples import (
    COLUMN,
    ELEMENT,
    ROW,
    X,
    computed,
    lookup,
    online_softmax,
    sum_and_difference,
    two_sums,
)
from tuner.graph.evaluate import results

DATA = np.random.default_rng(0).standard_normal((ROW.extent, COLUMN.extent)).astype("f4")


def test_results_that_share_a_node():
    both, _ = sum_and_difference().stages
    found = results(both, {"x": DATA})
    np.testing.assert_allclose(found["both"], np.exp(DATA) + DATA, 1e-6)
    np.testing.assert_allclose(found["both_1"], np.exp(DATA) - DATA, 1e-6)


def test_an_operation_reduces_each_result_by_itself():
    found = results(two_sums().stages[0], {"x": DATA}, wide=True)
    wide = DATA.astype("f8")
    np.testing.assert_allclose([*found.values()], [wide.sum(1), (wide * wide).sum(1)])


def test_online_softmax_is_one_reduction():
    scores, weights = DATA * 100, np.linspace(-1, 2, COLUMN.extent, dtype="f4")
    scores[0, :50] = -np.inf
    powers = np.exp(scores.astype("f8") - scores.max(1, keepdims=True))
    (found,) = computed(online_softmax(), scores, weights)
    np.testing.assert_allclose(found, powers @ weights / powers.sum(1), 1e-5)


def test_a_gather_counts_from_the_end_and_stays_inside():
    rows = np.array([2, -1, 0, 99, -99, 2**40, -(2**63)])
    (found,) = computed(lookup(len(rows)), DATA, rows)
    last = ROW.extent - 1
    np.testing.assert_array_equal(found, 2 * DATA[[2, last, 0, last, 0, last, 0]])


@pytest.mark.parametrize("make", [sum_and_difference, two_sums, online_softmax, lookup])
def test_they_are_valid_and_survive_pickling(make):
    assert not [*algorithm_faults(make())]
    assert pickle.loads(pickle.dumps(make())) == make()


def test_fingerprints_tell_them_apart():
    (soft,), (_, found), (sums,) = online_softmax().stages, lookup().stages, two_sums().stages
    stages = [
        soft,
        replace(soft, combine=replace(soft.combine, result=soft.combine.old[0])),
        replace(soft, combine=replace(soft.combine, start=soft.combine.start[::-1])),
        found,
        replace(found, value=replace(found.value, dimension=1)),
        sums,
        replace(sums, more_writes=(sums.write,)),
    ]
    assert len({fingerprint.of_stages([X], [stage]) for stage in stages}) == len(stages)


def _faulty():
    (soft,), (sums,) = online_softmax().stages, two_sums().stages
    row, both = Buffer.of("rows", "int32").at(), (ROW, COLUMN)
    leaking = replace(soft.combine, result=apply("add", soft.combine.result, X.at(0, 0)))
    return {
        "2 values are stored in 1 places": replace(sums, more_writes=()),
        "two values are stored in one place": replace(sums, more_writes=(sums.write,)),
        "each point gives (float32)": replace(soft, value=ELEMENT),
        "no axis to reduce": replace(soft, reduce=()),
        "depends on more than its states": replace(soft, combine=leaking),
        "where one is needed": Stage.of("y", both, apply("exp", Several((ELEMENT, ELEMENT)))),
        "a row of x is float32": Stage.of("y", both, Gather(X.at(0, COLUMN.var), 0, ELEMENT)),
        "no dimension 0 that is left": Stage.of("y", both, Gather(ELEMENT, 0, row)),
    }


@pytest.mark.parametrize("fault", _faulty())
def test_the_validator_names_the_fault(fault):
    assert any(fault in found for found in stage_faults(_faulty()[fault]))
