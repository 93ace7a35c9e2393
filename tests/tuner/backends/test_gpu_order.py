"""The order of a tiled kernel's blocks, where its operands outgrow the L2."""

from dataclasses import replace

import pytest

from nltsp.ir.chips.gpu import CHIPS
from nltsp.outcome import Outcome, Source, Status
from tests.nltsp.codegen.test_gpu_kernels import assert_right
from tests.support.gpus import candidate_with, gpu_space, source, target_of
from tuner.backends.space import Space
from tuner.search.history import History
from tuner.workloads.spec import parse_spec

LARGE = "matmul:m=8192,n=8192,k=8192,dtype=float16"


def has_groups(spec, chip):
    return any(hole.name.endswith("row_group") for hole in gpu_space(spec, chip).sketches[0].holes)


def test_it_is_a_decision_only_for_wide_operands_that_outgrow_the_l2():
    middling = "matmul:m=1024,n=1024,k=1024"
    assert has_groups(LARGE, "sm_90") and has_groups(middling, "gfx906")
    assert not has_groups(middling, "sm_90") and not has_groups("matmul:m=8,n=8192,k=8192", "sm_90")


def test_the_tree_says_how_many_blocks_share_what_they_read():
    sketch = gpu_space(LARGE).sketches[0]
    tiles = {"row_tiles": 8, "row_warps": 2, "column_tiles": 8, "column_warps": 2}
    trees = (candidate_with(sketch, **tiles, row_group=group).tree for group in (1, 8))
    # The first 108 blocks cover 2 × 64 tiles, or else 8 × 14.
    assert [{s.name: s.value for s in tree.options}["sharers"] for tree in trees] == [4, 10]


@pytest.mark.parametrize("rows", ["200", "1..200"])
def test_a_last_group_that_is_short_of_rows_is_right(rows, opencl, monkeypatch):
    monkeypatch.setitem(CHIPS, "sm_80", replace(CHIPS["sm_80"], l2_mib=0))
    monkeypatch.setattr("tuner.backends.gpu.tiles.order._LEAST_SIDE", 1)
    workload = parse_spec(f"matmul:m={rows},n=70,k=20")
    space = Space.of(workload.at({"m": 200}) if ".." in rows else workload, target_of("sm_80"))
    grouped = candidate_with(space.sketches[0], row_group=4, row_tiles=4, column_tiles=2)
    assert grouped.excess() is None and "m_group" in source(space, grouped)
    assert_right(opencl, space, [grouped])


def test_a_record_from_before_the_decision_opens_and_its_tiles_are_tried(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("tuner.backends.gpu.tiles.order._outgrow_the_l2", lambda *_: False)
        history = History(
            space := Space.of(parse_spec(LARGE), target_of("sm_80")), Source.MEASURED, []
        )
        winner = candidate_with(space.sketches[0], stages=3, copies=2, row_tiles=8)
        history.add(winner, Outcome(Status.OK, Source.MEASURED, (9.0,)))
    today = Space.of(parse_spec(LARGE), target_of("sm_80"))
    assert History(today, Source.MEASURED, [], history.records).best_us is None
    assert today.nearest(history.records[0]).decisions == winner.decisions | {
        "product.row_group": 8
    }
