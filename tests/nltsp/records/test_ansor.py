import gzip
import json
from itertools import islice
from pathlib import Path

import pytest

from nltsp import InputError
from nltsp.records.logs.ansor import AnsorReader
from nltsp.records.logs.keys import Functions
from tests.support.ansor_on_tir import replayed, statements
from tests.support.logs import (
    ANSOR_PROGRAMS,
    DENSE,
    FACTORED,
    PUBLIC,
    ansor_line,
    functions,
    needs_public_logs,
    read,
    tiled,
)


def tree(key, steps):
    Path("log.json").write_text(ansor_line(key, steps))
    records, counts = read("log.json", workloads=functions())
    assert records, counts.faults
    return records[0].tree


@pytest.mark.parametrize(
    ("key", "steps"),
    ANSOR_PROGRAMS,
    ids=["a tail", "shared memory", "padding at a loop"],
)
def test_the_tree_equals_that_of_the_replayed_schedule(key, steps):
    expected = replayed(Functions(functions()).tensors(json.dumps(key)), steps)
    assert statements(tree(key, steps)) == statements(expected)


def test_a_factored_reduction_gets_a_stage_of_partial_sums():
    parts, total = tree(DENSE, FACTORED).statements
    assert [access.strides for access in parts.accesses[1:]] == [
        (128, 4, 0, 1),
        (16, 0, 4, 1),
        (0, 1, 128, 32),
    ]
    assert [access.strides for access in total.accesses[1:]] == [(32, 1, 0), (128, 4, 1)]
    assert (parts.arithmetic[:2], total.arithmetic[:2]) == ((1, 1), (1, 0))


def test_unknown_keys_are_named_and_counted_and_nothing_in_a_log_is_run():
    keys = [DENSE, ["system", "touch ran"], ["te"], ["a1b2", 3], ["a1b2", 4]]
    Path("log.json").write_text("".join(ansor_line(key, tiled(4)) for key in keys))
    (record,), counts = read("log.json", workloads=functions())
    assert counts.unknown == {"system": 1, "te": 1, "a1b2": 2} and not Path("ran").exists()
    assert "'a1b2' (2)" in counts.warnings()[0] and "--workloads" in counts.warnings()[0]
    assert (record.latency_us, str(record.target), record.target.cores) == (1000, "cpu:avx2", 4)


def test_steps_that_do_not_fit_the_function_are_refused():
    lines = [ansor_line(DENSE, [step]) for step in (["SP", 2, 0, 99, [3], 1], ["CI", 7])]
    Path("log.json").write_text("".join([*lines, ansor_line(DENSE[:2], [])]))
    records, counts = read("log.json", workloads=functions())
    assert not records and all("does not fit the computation" in each for each in counts.faults[:2])
    assert "dense in --workloads fails on [24]: TypeError" in counts.faults[2]


def test_a_file_of_functions_for_the_old_tvm_gets_the_remedy():
    Path("old.py").write_text("from tvm import auto_scheduler")
    with pytest.raises(InputError, match="remove that import"):
        Functions(Path("old.py"))


@needs_public_logs
@pytest.mark.parametrize(
    "name",
    ["x86_matmul_1k.json", "x86_conv2d_1k.json"]
    + [f"a100_{each}.log" for each in ("conv2d", "depthwise", "matmul", "pooling")],
)
def test_a_sample_of_each_public_log_equals_its_replay(name):
    known = Functions(PUBLIC / "ansor_workloads.py")
    reader = AnsorReader(known)
    with gzip.open(PUBLIC / "ansor" / f"{name}.gz") as file:
        for value in map(json.loads, islice(file, 0, None, 167)):
            (key, *_), (_, steps) = value["i"]
            if record := reader.record(value):
                assert statements(record.tree) == statements(replayed(known.tensors(key), steps))
