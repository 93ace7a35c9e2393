import json
import subprocess
import sys
from pathlib import Path

import pytest

from nltsp.errors import InputError, TuningError
from nltsp.lines import MAX_LINE_BYTES
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.log import RecordLog
from nltsp.records.logs.reading import RecordCounts, read_records
from nltsp.records.record import Record
from tests.support.records import some_records, timed
from tests.support.runs import ROOT, SAMPLES, environment
from tuner.artifacts.ownership import check_ours

LOG = RecordLog(Path("records.jsonl"))


def lines(count):
    return [record.to_json().encode() for record in some_records(count)]


def test_a_record_comes_back_whole():
    (record,) = some_records(1)
    again = Record.of(json.loads(record.to_json()))
    assert again == record and str(again.tree) == str(record.tree)


def test_the_sample_of_format_1_reads():
    first, failed, estimated = RecordLog(SAMPLES / "records-1.jsonl").read()
    assert first.workload.startswith("conv2d:") and first.latency_us == 41.5
    assert first.tree.loops[-1].kind == "vector"
    assert (failed.outcome.status, failed.latency_us) == (Status.TIMEOUT, None)
    assert (estimated.outcome.source, estimated.target.kind) == (Source.ESTIMATED, "ascend")


def test_times_that_cannot_be_true_are_no_times():
    sentinel = Outcome(Status.BUILD_ERROR, Source.MEASURED, (1e10,))
    assert [o.latency_us for o in (timed(0.0), timed(), sentinel, timed(3.0, 9.0, 4.0))] == [
        None,
        None,
        None,
        4.0,
    ]


@pytest.mark.scenario("Damaged or shared record file")
def test_damaged_lines_are_reported_and_the_next_append_starts_afresh(caplog):
    first, second, third = lines(3)
    LOG.path.write_bytes(first + b"\n" + second.replace(b"mat", b"\xff\xfe") + b"\n" + third[:100])
    LOG.append(some_records(2)[1:])
    assert LOG.read() == some_records(2)
    assert "records.jsonl, line 2, is skipped: it is not valid UTF-8" in caplog.text
    assert "line 3, is skipped: it is not JSON, or is cut short" in caplog.text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda r: r.pop("decisions"), "record lacks the field 'decisions'"),
        (lambda r: r.pop("format"), "no format number"),
        (lambda r: r["target"].update(cores="two"), "record.target.cores cannot be 'two'"),
        (lambda r: r["target"].update(cores=0), "its target is inconsistent"),
        (lambda r: r["target"].update(kind="ascend"), "its target is inconsistent"),
        (lambda r: r["outcome"].update(times_us=[float("nan")]), "times_us cannot be nan"),
        (lambda r: r["outcome"].update(status=["ok"]), "status cannot be"),
        (lambda r: r["tree"]["loops"].pop(), "its loop tree is inconsistent"),
    ],
)
@pytest.mark.scenario("Records do not replay")
def test_a_record_that_does_not_hold_is_refused_with_file_line_and_reason(change, reason, caplog):
    good, bad = lines(2)
    change(bad := json.loads(bad))
    LOG.path.write_bytes(good + b"\n" + json.dumps(bad).encode())
    assert LOG.read() == some_records(1)
    assert "records.jsonl, line 2" in caplog.text and reason in caplog.text


@pytest.mark.scenario("Records do not replay")
def test_a_later_format_is_refused():
    LOG.path.write_bytes(lines(1)[0].replace(b'"format":1', b'"format":3'))
    with pytest.raises(InputError, match="line 1, is in record format 3; this nltsp reads up to 1"):
        LOG.read()


def test_a_file_saved_by_an_editor_reads_the_same(caplog):
    LOG.path.write_bytes(b"\xef\xbb\xbf" + b" \r\n\r\n".join(lines(3)) + b"\r\n")
    assert LOG.read() == some_records(3) and not caplog.text
    LOG.path.write_text(lines(1)[0].decode(), encoding="utf-16")
    assert not LOG.read() and "Save the file as UTF-8" in caplog.text
    with pytest.raises(InputError, match="in UTF-8"):
        [*read_records([LOG.path], RecordCounts())]
    with pytest.raises(InputError, match="no longer in UTF-8"):
        check_ours(Path(), [LOG.path.name])


def test_lines_too_long_or_too_deep_are_skipped(caplog):
    LOG.path.write_bytes(b"x" * 3 * MAX_LINE_BYTES + b"\n" + b"[" * 100_000 + b"\n" + lines(1)[0])
    assert LOG.read() == some_records(1)
    assert "line 1, is skipped: it is longer than 1 MiB" in caplog.text and "line 2" in caplog.text


@pytest.mark.scenario("Damaged or shared record file")
def test_four_writers_lose_nothing():
    source = (
        "import sys, dataclasses, pathlib; from nltsp.records.log import RecordLog\n"
        f"record = RecordLog(pathlib.Path({str(SAMPLES / 'records-1.jsonl')!r})).read()[0]\n"
        "for at in range(50):\n"
        "    copy = dataclasses.replace(record, at=int(sys.argv[1]) * 50.0 + at)\n"
        "    RecordLog(pathlib.Path('records.jsonl')).append([copy] * 8)"
    )
    writers = [
        subprocess.Popen([sys.executable, "-c", source, str(n)], env=environment())
        for n in range(4)
    ]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert sorted(record.at for record in LOG.read()) == sorted([*range(200)] * 8)


def test_a_failed_write_is_a_clear_error():
    with pytest.raises(TuningError, match="cannot write to"):
        RecordLog(ROOT / "no such folder" / "records.jsonl").append(some_records(1))
