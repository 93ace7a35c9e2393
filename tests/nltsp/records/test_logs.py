"""MetaSchedule's databases, and what holds for the logs of every tuner."""

import gzip
import shutil
from itertools import islice
from pathlib import Path

import pytest

from nltsp import InputError
from nltsp.records.logs.metaschedule import Database
from tests.support.logs import (
    PUBLIC,
    ansor_line,
    database,
    functions,
    needs_public_logs,
    read,
    tiled,
)
from tests.support.records import some_records

RECORDS, WORKLOADS = Path("db/database_tuning_record.json"), Path("db/database_workload.json")


def test_a_database_of_todays_tvm():
    trees = database()
    for place in ("db", RECORDS):
        records, counts = read(place)
        assert [record.tree for record in records] == trees and counts.failed == 2
    assert [record.latency_us for record in records] == [2000, 2000]
    assert len({record.workload for record in records}) == 2
    assert (str(records[0].target), records[0].target.cores) == ("cpu:avx512", 6)


def test_a_database_is_replayed_once_and_again_where_it_has_changed(cache, monkeypatch):
    trees, replayed, records = database(), [], Database.records

    def noting(self, lines):
        replayed.append(len(lines))
        return records(self, lines)

    monkeypatch.setattr(Database, "records", noting)
    first, second = read("db"), read("db")
    assert first == second and [record.tree for record in second[0]] == trees
    assert replayed == [4]
    RECORDS.write_text(RECORDS.read_text() + "[0, [[1], 2, 3]]\n")
    assert read("db")[1].damaged == read("db")[1].damaged == 1 and replayed == [4, 5, 1]
    WORKLOADS.write_text("cut short\n" + WORKLOADS.read_text().splitlines()[1])
    assert len(read("db")[0]) == 1


def test_half_a_database_gets_the_remedy():
    database()
    with pytest.raises(InputError, match="workloads, but no records"):
        read(WORKLOADS)
    WORKLOADS.write_text("cut short\n" + WORKLOADS.read_text().splitlines()[1])
    assert "its workload, on line 1, is unusable" in read("db")[1].faults[0]
    WORKLOADS.unlink()
    with pytest.raises(InputError, match="its workloads are missing"):
        read("db")


def every_kind():
    database()
    Path("db/ours.jsonl").write_text("".join(f"{each.to_json()}\n" for each in some_records(2)))
    lines = [ansor_line(["dense", 24, 32, 16], tiled(4), error=error) for error in (0, 0, 2)]
    Path("db/ansor.log").write_text("".join(lines))
    Path("db/notes.txt").write_text("no log")


@pytest.mark.parametrize(
    "change",
    [lambda text: b"\xef\xbb\xbf\r\n" + text.replace(b"\n", b" \r\n\r\n"), gzip.compress],
    ids=["by an editor", "gzipped"],
)
def test_logs_that_were_saved_again_read_the_same(change):
    every_kind()
    before = read("db", workloads=functions())
    for path in Path("db").iterdir():
        path.write_bytes(change(path.read_bytes()))
    assert read("db", "db/ansor.log", workloads=functions()) == before
    assert str(before[1]) == "6 valid records, 3 failed"


def test_damage_is_counted_and_the_rest_is_read():
    every_kind()
    for path in (RECORDS, Path("db/ansor.log")):
        path.write_text('[0, [["Split"]]]\n' * (path == RECORDS) + path.read_text() + '{"i": [')
    ours = Path("db/ours.jsonl")
    Path("db/cut.gz").write_bytes(gzip.compress(ours.read_bytes())[:-6])
    ours.unlink()
    _, counts = read("db", workloads=functions())
    assert str(counts) == "6 valid records, 3 failed, 4 damaged"
    assert "ansor.log, line 4, is skipped: it is not JSON" in counts.faults[0]


@pytest.mark.parametrize(("place", "message"), [(".", "holds no records"), ("x", "does not exist")])
def test_a_place_with_no_log(place, message):
    with pytest.raises(InputError, match=message):
        read(place)


@needs_public_logs
def test_public_databases_of_old_versions():
    records, counts = read(PUBLIC / "metaschedule" / "cpu-reduce")
    assert str(counts) == "60 valid records" and records[0].target.cores == 8
    folder = PUBLIC / "metaschedule" / "a100-resnet34"
    shutil.copy(folder / "database_workload.json.gz", ".")
    with gzip.open(folder / "database_tuning_record.json.gz") as file:
        Path("some.json").write_bytes(b"".join(islice(file, 0, None, 250)))
    records, counts = read("some.json")
    assert counts.valid > 50 and not counts.damaged
    assert {str(record.target) for record in records} == {"cuda:sm_80"}
    assert all(any(loop.binding == "threadIdx.x" for loop in r.tree.loops) for r in records)
