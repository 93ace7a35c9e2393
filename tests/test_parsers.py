"""Whatever nltsp reads is read or refused cleanly, within the limits of docs/formats.md."""

import gzip
import json
import os
import shutil
import signal
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tuner
from measure.workers.bundle import Bundle, identity
from nltsp import InputError
from nltsp.codec import MAX_DEPTH, parse_json
from nltsp.cost.models.files import PRETRAINED, load_model
from nltsp.errors import check_number
from nltsp.files import MAX_MEMBERS
from nltsp.outcome import Source
from nltsp.records.log import RecordLog
from nltsp.records.logs.forked import map_forked
from nltsp.runtime.gpu.launches import plan_in
from nltsp.schedule.batch import TreeList
from nltsp.schedule.tree import Setting
from tests.support import logs
from tests.support.fuzzing.parsers import PARSERS, Fuzzer
from tests.support.programs import space_of
from tests.support.records import some_records, timed
from tests.support.runs import SAMPLES
from tuner.artifacts.network_files import exported
from tuner.backends.targets import resolve_target
from tuner.graph.memory.goal import parse_size
from tuner.importers.shapes import parse_shapes
from tuner.search import store
from tuner.session.setup import network_file
from tuner.training.writing.package import check_folder

LOG = RecordLog(Path("records.jsonl"))
# Fewer of those that take a tenth of a second.
INPUTS = dict.fromkeys(["space", "records", "ansor", "metaschedule", "model", "xgboost"], 12)


@pytest.mark.parametrize("parser", PARSERS)
def test_damaged_input_is_read_or_refused(parser):
    fuzzer = Fuzzer()
    assert {fuzzer.case(parser, seed) for seed in range(INPUTS.get(parser, 60))} == {True, False}


def lines(count):
    return [record.to_json().encode() for record in some_records(count)]


def edit(path, change):
    change(data := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(data))


def test_json_may_be_nested_up_to_the_limit():
    assert parse_json("[" * MAX_DEPTH + "1" + "]" * MAX_DEPTH)
    for depth in MAX_DEPTH + 1, 100_000:
        with pytest.raises(ValueError, match="nested more than 64 deep"):
            parse_json("[" * depth + "]" * depth)


def test_records_that_cat_ran_together_are_all_read(caplog):
    first, second, third = lines(3)
    mark = b"\xef\xbb\xbf"
    LOG.path.write_bytes(mark + first + mark + second + b"\n" + first[:99] + third)
    assert LOG.read() == some_records(3)
    assert caplog.text.count("is skipped") == 1 and "line 2" in caplog.text


def test_nothing_is_appended_where_it_could_not_be_read_again():
    LOG.path.write_bytes(gzip.compress(lines(1)[0]))
    with pytest.raises(InputError, match="is compressed"):
        LOG.append(some_records(1))
    assert LOG.read() == some_records(1)


def test_damaged_first_lines_hide_no_records():
    (record,) = some_records(1)
    store.log_path(Path(), record.workload).write_bytes(b"torn\n" * 50 + lines(1)[0])
    assert store.similar(Path(), space_of("matmul:m=16,n=32,k=32"), Source.MEASURED) == [[record]]
    assert logs.read(".")[0] == [record]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda r: r["tree"].update(statements=r["tree"]["statements"][:1] * 1025), "1,024"),
        (lambda r: r["tree"]["statements"][0]["accesses"][0].update(size=2**48), "2^48"),
        (lambda r: r["tree"]["statements"][0].update(arithmetic=[2**24] * 5), "2^24"),
        (
            lambda r: (s := r["tree"]["statements"][0]).update(path=[0] * len(s["path"])),
            "one loop twice",
        ),
        (lambda r: r["tree"].update(options=[{"name": "stages", "value": -1}]), "under 0"),
        (lambda r: r["target"].update(clock_ghz=1e-320), "target is inconsistent"),
    ],
)
def test_a_record_past_a_limit_is_skipped(change, reason, caplog):
    good, bad = lines(2)
    change(bad := json.loads(bad))
    LOG.path.write_bytes(json.dumps(bad).encode() + b"\n" + good)
    assert LOG.read() == some_records(1) and reason in caplog.text


def test_a_flag_above_1_is_only_set():
    space = space_of("conv2d:h=8,w=8", resolve_target("cuda"))
    tree, model = space.default.tree, load_model(PRETRAINED / "cuda.npz", 0)
    trees = [replace(tree, options=(*tree.options, Setting("copies", n))) for n in (2, 9)]
    assert np.isfinite(model.score(TreeList(tuple(trees)), space.target)).all()


def test_half_a_surrogate_pair_is_replaced_and_absurd_times_are_none():
    LOG.path.write_bytes(lines(1)[0].replace(b"matmul", rb"\ud800", 1))
    assert LOG.read()[0].workload.startswith("?:m=32")
    assert timed(1e-320).latency_us is None and timed(1.0, 1e299).latency_us is None


def test_a_crash_or_a_hang_costs_only_its_item(monkeypatch):
    def tenth(number):
        if number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while number == 2:
            pass
        return 10 // number

    monkeypatch.setattr("nltsp.records.logs.forked.MAX_CPU_S", 0.5)
    by_zero, crashed, hung, *rest = map_forked(tenth, range(6), 2)
    assert "division" in str(by_zero) and "crashes" in str(crashed) and "0.5 s" in str(hung)
    assert rest == [3, 2, 2]


def test_an_ansor_record_past_a_limit_is_skipped():
    long, wide = [["AN", 2, 0, 3]] * 1001, [["SP", 2, 0, 0, [1] * 100_000, 1]]
    every = [logs.ansor_line(logs.DENSE, steps) for steps in (long, wide, logs.tiled(4))]
    Path("log.json").write_text("".join(every))
    _, counts = logs.read("log.json", workloads=logs.functions())
    assert (
        counts.valid == 1 and "1,000 steps" in counts.faults[0] and "256 loops" in counts.faults[1]
    )


def test_a_trace_is_not_replayed_on_a_workload_of_other_shapes():
    logs.database()
    path = Path("db/database_workload.json")
    path.write_text(f"# a note\n{path.read_text()}")
    records, counts = logs.read("db")
    assert not records and "its workload has other shapes" in counts.faults[1]


def test_a_trace_that_crashes_tvm_is_one_damaged_line():
    trees, path = logs.database(), Path("db/database_tuning_record.json")
    bad = json.loads(path.read_text().splitlines()[0])
    next(each for each in bad[1][0][0] if each[0] == "GetChildBlocks")[1] = [None]
    path.write_text(f"{json.dumps(bad)}\n{path.read_text()}")
    records, counts = logs.read("db")
    assert [record.tree for record in records] == trees and "crashes" in counts.faults[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parse_shapes("x" * 10_001), "over 10,000 characters"),
        (lambda: parse_size(10**400), "Give a positive size"),
        (lambda: check_number("seed", 10**400, 0, whole=True), "Give a whole number"),
        (lambda: network_file("x" * 5000 + ".onnx"), "too long. Give another path"),
        (lambda: tuner.load("~no such user/run"), "holds no tuned kernel"),
    ],
)
def test_an_absurd_argument_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("kernel-1-cpu", lambda m: m["interface"]["run"].reverse(), "its arrays are not those"),
        ("kernel-1-cpu", lambda m: m["outputs"][0].update(shape=[1]), "its arrays are not those"),
        ("kernel-1-ascend", lambda m: m.update(file="../x.py"), "does not lie beside it"),
        ("network-1", lambda m: m["outcome"].pop("times_us"), "impossible time"),
        ("network-1-tasks", lambda m: m.update(format=9), "network format 9"),
    ],
)
def test_a_manifest_that_does_not_hold_is_refused(name, change, reason):
    shutil.copytree(SAMPLES / name, "run")
    edit(next(Path("run").glob("*.json")), change)
    with pytest.raises(InputError, match=reason):
        exported(Path("run")) if "tasks" in name else tuner.load("run")


def test_a_manifest_past_the_limit_is_refused():
    with Path("kernel.json").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(InputError, match="longer than 64 MiB"):
        tuner.load(".")


def test_a_launch_must_name_its_arrays():
    source = (SAMPLES / "kernel-1-cuda" / "kernel.cu").read_text()
    with pytest.raises(ValueError, match="is impossible"):
        plan_in(source.replace('"arguments": [', '"arguments": ["other", '))


def test_trees_that_would_crash_xgboost_never_reach_it():
    state = dict(np.load(SAMPLES / "model-1-xgboost.npz"))
    np.savez("model.npz", **state | {"trees": state["trees"][:-99]})
    with pytest.raises(InputError, match="its trees are damaged"):
        load_model(Path("model.npz"), 0)


@pytest.mark.parametrize(
    ("change", "more", "reason"),
    [
        (lambda b: b.update(format=3), 0, "bundle format 3; .* its own code"),
        (lambda b: b["entries"][0].update(job="../job0"), 0, "lacks the job"),
        (lambda b: b["entries"][0].update(record="{}"), 0, "record is incomplete"),
        (lambda b: None, MAX_MEMBERS, "more than 10,000 files"),
    ],
)
def test_a_bundle_that_does_not_hold_is_refused_before_it_is_unpacked(change, more, reason):
    with zipfile.ZipFile(SAMPLES / "bundle-1.zip") as old, zipfile.ZipFile("new.zip", "w") as new:
        change(described := json.loads(old.read("bundle.json")))
        new.writestr("bundle.json", json.dumps(described))
        for name in ["job0/job.json", *map(str, range(more))]:
            new.writestr(name, "")
    with pytest.raises(InputError, match=reason):
        Bundle.extract(Path("new.zip"), Path("folder"))
    assert not Path("folder").exists()


def test_the_samples_of_a_bundle_and_its_results_belong_together():
    (entry,) = Bundle.extract(SAMPLES / "bundle-1.zip", Path()).entries
    (result,) = RecordLog(SAMPLES / "bundle-1.results.jsonl").read()
    assert identity(json.loads(result.to_json())) == identity(json.loads(entry.record))
    assert result.latency_us == 7.5


def test_the_samples_of_a_store_and_of_a_fused_package_are_still_known():
    record = RecordLog(SAMPLES / "records-1.jsonl").read()[0]
    assert RecordLog(store.log_path(SAMPLES / "store-1", record.workload)).read() == [record]
    check_folder(SAMPLES / "step-1", "0123456789abcdef")
    check_folder(SAMPLES / "step-2", "0123456789abcdef")
    with pytest.raises(InputError, match="a module with other layers"):
        check_folder(SAMPLES / "step-2", "f" * 16)
