"""What release 0.1.0 measured still counts, though every fingerprint has changed since."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tuner
from nltsp.outcome import Source, Verified
from nltsp.records.log import RecordLog
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.search import store
from tuner.search.history import History
from tuner.workloads.spec import parse_spec

SAMPLES = Path(__file__).parents[2] / "samples"
OPERATOR, NETWORK = (
    RecordLog(SAMPLES / f"run-1/{n}.jsonl").read() for n in ("operator", "network")
)
WINNER = min(OPERATOR, key=lambda record: record.latency_us)


def history_of(records):
    space = Space.of(parse_spec(WINNER.workload), WINNER.target)
    return History(space, Source.MEASURED, [], records)


def with_another_tree(record):
    first, *others = record.tree.loops
    loops = replace(first, extent=first.extent + 1), *others
    return replace(record, tree=replace(record.tree, loops=loops))


def test_the_same_tree_keeps_its_time_but_not_its_verdict():
    history = history_of(OPERATOR)
    (best,) = history.best(1)
    assert best.sketch.fingerprint != WINNER.fingerprint and best.tree == WINNER.tree
    assert history.best_us == WINNER.latency_us and len(history.tried) == len(OPERATOR)
    assert history.record_of(best).outcome.verified is Verified.NO
    assert history.unverified == [best] and not history.hints


def test_another_tree_is_only_a_hint():
    history = history_of([*map(with_another_tree, OPERATOR)])
    assert history.best_us is None and [hint.tree for hint in history.hints] == [WINNER.tree]


def test_an_old_export_has_its_module():
    assert tuner.load(SAMPLES / "kernel-1-cpu").mod["main"].params


def written_here(records, where):
    """The records as this machine's, in a run's folder or in the store."""
    target = resolve_target("cpu")
    if (target.vector_bytes, target.registers) != (
        WINNER.target.vector_bytes,
        WINNER.target.registers,
    ):
        pytest.skip("the sample's schedules are for other vector registers")
    Path(where).mkdir()
    in_store = store.log_path(Path("store"), records[0].workload)
    path = Path("run/records.jsonl") if where == "run" else in_store
    RecordLog(path).append([replace(record, target=target) for record in records])
    return {"out": "run", "store": "store", "trials": 0}


@pytest.mark.parametrize("where", ["run", "store"])
def test_an_operators_winner_is_verified_and_exported_with_no_trial(where):
    records = [WINNER if where == "run" else with_another_tree(WINNER)]
    kernel = tuner.autotune(WINNER.workload, **written_here(records, where))
    assert kernel.verified == "device" and kernel._manifest.record.tree == WINNER.tree
    assert kernel._manifest.record.fingerprint != WINNER.fingerprint


@pytest.mark.parametrize("where", ["run", "store"])
def test_a_task_takes_over_what_was_chosen_under_its_former_name(where):
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [16, k])
        for n, k in (("x", 32), ("y", 48))
    )
    w = numpy_helper.from_array(np.random.default_rng(0).standard_normal((32, 48), "f4"), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [w])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "model.onnx")
    tuner.autotune("model.onnx", **written_here(NETWORK, where))
    last = RecordLog(Path("run/records.jsonl")).read()[-1]
    assert last.chosen and NETWORK[-1].chosen and last.workload != NETWORK[-1].workload
    assert last.tree == NETWORK[-1].tree and last.outcome.verified is Verified.DEVICE
