"""Files that other programs have saved again, and files of very many records."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tuner
from measure.workers.bundle import identity
from nltsp.ir.chips.cpu import runnable_chips
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.log import RecordLog
from nltsp.records.logs.reading import RecordCounts, read_records
from nltsp.records.record import Record
from tests.support.records import some_records, timed
from tests.support.runs import SAMPLES, normal
from tuner.artifacts.network_files import read_listing

LOG = RecordLog(Path("records.jsonl"))


def as_floats(text):
    return json.dumps(json.loads(text, parse_int=float))


def as_a_table(text):
    """As pandas saves it: every record has every column, and a slash is escaped."""
    data = json.loads(text)
    return json.dumps(data | {"chosen": 1.0 if "chosen" in data else None}).replace("/", r"\/")


def indented(text):
    return json.dumps(json.loads(text), indent=2, sort_keys=True)


@pytest.mark.parametrize("saved", [as_floats, as_a_table, indented])
def test_records_that_were_saved_again_are_the_same(saved, caplog):
    records = RecordLog(SAMPLES / "records-1.jsonl").read()
    records.append(replace(records[0], chosen=True))
    LOG.path.write_text("".join(saved(record.to_json()) + "\n" for record in records))
    LOG.append(records[:1])
    assert LOG.read() == LOG.useful() == [*records, records[0]]
    assert {type(value) for value in LOG.read()[0].decisions.values()} == {int}
    assert len([*read_records([LOG.path], RecordCounts())]) == 3 and not caplog.text
    text = records[0].to_json()
    assert identity(json.loads(saved(text))) == identity(json.loads(text))


def test_a_fraction_is_no_whole_number():
    (record,) = some_records(1)
    with pytest.raises(ValueError, match=r"cores cannot be 2\.5"):
        Record.of(json.loads(replace(record, target=replace(record.target, cores=2.5)).to_json()))


def test_manifests_and_lists_of_tasks_that_were_saved_again_are_the_same():
    for name in ("network-1-tasks", "network-2", "kernel-1-cpu"):
        (path,) = Path(shutil.copytree(SAMPLES / name, name)).glob("*.json")
        path.write_text(indented(as_floats(path.read_text())), encoding="utf-8-sig", newline="\r\n")
    assert read_listing(Path("network-1-tasks")) == read_listing(SAMPLES / "network-1-tasks")
    if "sse4" not in runnable_chips():
        pytest.skip("the samples are for x86-64")
    x, w = normal(3, 5), normal(5, 6)
    np.testing.assert_allclose(tuner.load("kernel-1-cpu")(x, w), x @ w, atol=1e-5)
    x = normal(4, 6)
    assert (tuner.load("network-2")(x) == tuner.load(SAMPLES / "network-2")(x)).all()


@pytest.mark.parametrize("saved", [str, as_floats])
def test_of_very_many_records_a_search_decodes_only_those_that_it_needs(saved):
    (one,) = some_records(1)
    many = [
        replace(one, decisions={"n": at + 1}, outcome=timed(50.0 + at), at=float(at))
        for at in range(1500)
    ]
    early = [
        replace(one, outcome=timed(1.0)),
        replace(one, outcome=Outcome(Status.WRONG, Source.MEASURED)),
        replace(one, outcome=timed(9e3), chosen=True),
        replace(one, outcome=timed(9e3), fingerprint="of another sketch"),
        replace(one, outcome=timed(9e3), workload="another workload"),
    ]
    LOG.path.write_text("".join(saved(record.to_json()) + "\n" for record in early + many))
    assert LOG.useful() == early + many[:7] + many[-128:]
