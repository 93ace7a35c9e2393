"""Stages with several results, combining steps over tuples, gathers, and updates in place."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from nltsp.ir import fingerprint
from nltsp.ir.algorithm import Stage
from nltsp.ir.validate import algorithm_faults, stage_faults
from nltsp.ir.values.nodes import Buffer, Gather, Several, apply
from tests.support.tuples import (
    COLUMN,
    ELEMENT,
    ROW,
    X,
    cache_update,
    lookup,
    online_softmax,
    outputs,
    sum_and_difference,
    two_sums,
)
from tuner.graph.evaluate import computed, results, run_algorithm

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
    (found,) = outputs(online_softmax(), scores, weights)
    np.testing.assert_allclose(found, powers @ weights / powers.sum(1), 1e-5)


def test_a_gather_counts_from_the_end_and_stays_inside():
    rows = np.array([2, -1, 0, 99, -99, 2**40, -(2**63)])
    (found,) = outputs(lookup(len(rows)), DATA, rows)
    last = ROW.extent - 1
    np.testing.assert_array_equal(found, 2 * DATA[[2, last, 0, last, 0, last, 0]])


@pytest.mark.parametrize(
    "make", [sum_and_difference, two_sums, online_softmax, lookup, cache_update]
)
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


@pytest.mark.parametrize(
    ("start", "rows"), [(1, [1, 2, 3]), (5, [5, 6]), (7, []), (-3, [4, 5, 6]), (2**40, [])]
)
def test_a_scatter_changes_only_its_rows_and_none_past_the_end(start, rows):
    given, new, right = DATA.copy(), DATA[:3] + 1, DATA.copy()
    right[rows] = 2 * new[: len(rows)]
    found = computed(cache_update(), [given, new, np.array(start)])
    np.testing.assert_array_equal(found["x"], right)
    np.testing.assert_allclose(found["y"], right.sum(0), atol=1e-5)
    np.testing.assert_array_equal(given, DATA)
    arrays = {"x": given, "new": new, "start": np.array(start), "y": np.empty(COLUMN.extent, "f4")}
    run_algorithm(cache_update(), arrays)
    np.testing.assert_array_equal(given, right)
    np.testing.assert_allclose(arrays["y"], found["y"])


def test_a_slice_is_updated_where_its_guard_holds():
    algorithm, right = cache_update(at_fixed_place=True), DATA.copy()
    right[2:4] += 2 * DATA[:2]
    assert not [*algorithm_faults(algorithm)]
    np.testing.assert_array_equal(computed(algorithm, [DATA, DATA[:3], np.array(0)])["x"], right)


def _faulty_updates():
    algorithm = cache_update()
    twice, update, total = algorithm.stages

    def having(**changes):
        return replace(algorithm, stages=(twice, replace(update, **changes), total))

    return {
        "x is constant": replace(algorithm, constants=frozenset("x")),
        "x is used before it is updated": replace(algorithm, stages=(total, twice, update)),
        "is not an input": replace(algorithm, inputs=algorithm.inputs[1:]),
        "elements that it does not replace": having(value=X.at(1, COLUMN.var)),
        "inside a formula": having(value=apply("exp", update.value)),
        "both reduces and scatters": having(reduce=(ROW,)),
        "no dimension 1 that is left": having(value=replace(update.value, dimension=1)),
    }


@pytest.mark.parametrize("fault", _faulty_updates())
def test_the_validator_names_the_fault_of_an_update(fault):
    assert any(fault in found for found in algorithm_faults(_faulty_updates()[fault]))
