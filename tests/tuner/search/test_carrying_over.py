"""What release 0.1.0 measured still counts, though every fingerprint has changed since."""

import itertools
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tuner
from measure.device import DevicesOnDemand
from measure.predicted import PredictedDevice
from nltsp.outcome import Source, Verified
from nltsp.records.log import RecordLog
from tests.support.networks import model_of, saved
from tests.support.programs import random_candidates
from tests.support.records import record_of, timed
from tests.support.runs import MadeUpDevice, search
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


def aged(path, **changes):
    """Rewrite a log as an earlier release would have written it, and return its fastest record."""
    old = [replace(r, fingerprint="0" * 16, **changes) for r in RecordLog(Path(path)).read()]
    Path(path).unlink()
    RecordLog(Path(path)).append(old)
    return min((record for record in old if record.latency_us), key=lambda r: r.latency_us)


def test_an_old_winner_of_a_bundle_is_exported_and_packed_first_to_be_verified():
    spec, options = "matmul:m=40,n=48,k=80", {"out": "run", "store": None, "bundle": "job.zip"}
    space = Space.of(parse_spec(spec, "float16"), resolve_target("ascend"))
    Path("run").mkdir()
    times = iter([9.0, 8.0, 7.0])
    search(space, MadeUpDevice(lambda _: next(times)), 3, log="run/records.jsonl")
    winner = aged("run/records.jsonl")
    kernel = tuner.autotune(spec, "ascend", trials=4, **options)
    assert (kernel.latency_us, kernel.verified) == (7, "no")
    with zipfile.ZipFile("job.zip") as archive:
        first, *others = json.loads(archive.read("bundle.json"))["entries"]
    assert json.loads(first["record"])["decisions"] == winner.decisions and len(others) == 3


def test_an_old_estimate_is_made_again_and_its_winner_verified(ascend_tools, warm_workers):
    spec = "matmul:m=40,n=48,k=80"
    space = Space.of(parse_spec(spec, "float16"), resolve_target("ascend"), on_device=False)
    *_, slowest = space.by_estimate(random_candidates(space, np.random.default_rng(0), 4))
    Path("run").mkdir()
    RecordLog(Path("run/records.jsonl")).append(
        [record_of(space, slowest, timed(0.001, source=Source.ESTIMATED))]
    )
    aged("run/records.jsonl", estimator=0)
    kernel = tuner.autotune(spec, "ascend", trials=0, out="run", store=None)
    assert kernel._manifest.record.decisions == slowest.decisions
    assert kernel.verified == "interpreter" and kernel.latency_us > 0.1


def test_a_gpus_task_takes_over_the_records_in_its_former_folder(monkeypatch):
    class Gpu(MadeUpDevice, PredictedDevice):
        source = Source.ESTIMATED  # A folder of measured records would go on by bundle.

    def devices(*_):
        return DevicesOnDemand(lambda _: Gpu(lambda _: next(times)))

    times = itertools.count(100.0, -1)
    monkeypatch.setattr("tuner.backends.gpu.backend.GpuBackend.devices", devices)
    monkeypatch.setattr("tuner.backends.gpu.backend.assembly_of", lambda source: "")
    path = saved(model_of("(float[64,96] x) => (float[64,48] y) { y = MatMul(x, w) }", w=(96, 48)))
    options = {"target": "cuda", "model": "random", "out": "run", "store": None}
    ((spec, old),) = tuner.autotune(path, trials=5, **options).items()
    former = spec.partition("id=")[0] + "id=" + NETWORK[0].workload.partition("id=")[2]
    winner = aged(old.path.with_name("records.jsonl"), workload=former)
    manifest = old.path.with_name("kernel.json")
    manifest.write_text(manifest.read_text().replace(spec, former))
    (new,) = tuner.autotune(path, trials=0, **options).values()
    assert new.path.parent != old.path.parent and old.path.exists()
    assert (new._manifest.record.decisions, new.verified) == (winner.decisions, "device")
