import json
from statistics import median

import pytest

from measure.ascend import estimate
from measure.ascend.work import Pipe
from nltsp.codegen.triton.source import launches
from nltsp.ir.chips.ascend import CHIPS, ascend_target
from nltsp.outcome import Source
from nltsp.records.record import Record
from nltsp.records.tasks import tasks_of
from nltsp.schedule.sketch import Candidate
from scripts.bench.ascend.measured import triton_kernels
from tests.support.programs import space_of
from tests.support.records import timed
from tuner.search.history import History
from tuner.workloads.spec import parse_spec

ESTIMATED = Source.ESTIMATED


def kernels(spec, sketch="direct", chip="910B4-1", **sizes):
    """The launches of that sketch, with these sizes for the holes of all its stages."""
    target = ascend_target(chip)
    found = next(s for s in space_of(spec, target).sketches if s.name.startswith(sketch))
    values = [sizes.get(h.name.split(".")[1], h.default) for h in found.holes]
    return launches(Candidate(found, tuple(values)).program, target)


def time_us(spec, sketch="direct", chip="910B4-1", **sizes):
    return estimate.time_us(kernels(spec, sketch, chip, **sizes), chip)


def work(spec, sketch="direct", **sizes):
    found = estimate.kernels_of(kernels(spec, sketch, **sizes), CHIPS["910B4-1"])
    return [kernel.work for kernel in found]


def test_estimates_agree_with_triton_kernels_that_others_timed():
    cases = [case for case in triton_kernels.cases() if case.measured_us > 10]
    assert median(abs(case.ratio(estimate.RATES) - 1) for case in cases) < 0.15


@pytest.mark.parametrize("chip", CHIPS)
def test_weights_that_are_read_once_come_at_the_memorys_rate_and_not_the_l2s(chip):
    spec = "matmul:m=1,n=11008,k=4096"
    gb_per_s = 2 * 11008 * 4096 / time_us(spec, chip=chip, columns=256, depth=256) / 1e3
    assert 0.6 < gb_per_s / CHIPS[chip].memory_gb_per_s < 0.95


def test_each_copy_pays_for_its_start():
    small, large = (kernels("conv2d", columns=n, rows=1)[:1] for n in (128, 3712))
    assert (small[0].tiles, large[0].tiles) == (1682, 58)
    assert estimate.time_us(small, "910B4-1") > 1.5 * estimate.time_us(large, "910B4-1")


def test_rows_that_are_short_or_ragged_cost_more_than_their_bytes():
    spec = "matmul:m=16,n=4096,k=1024"
    assert time_us(spec, columns=64, depth=256) > 1.5 * time_us(spec, columns=256, depth=256)
    stem = "conv2d:n=8,h=224,w=224,ci=3,co=64,k=7,stride=2"
    assert time_us(stem) > 5 * time_us(stem, "transposed")


def test_the_order_of_tiles_matters_where_the_operands_outgrow_the_l2():
    sizes = {"chip": "910B4", "rows": 128, "columns": 256, "depth": 256}
    by_rows, grouped = (time_us("matmul:m=2048,n=16384,k=4096", group=g, **sizes) for g in (1, 8))
    assert by_rows > 1.5 * grouped


def test_a_large_matmul_is_near_the_cubes_peak():
    spec = "matmul:m=8192,n=8192,k=4096"
    roof_us = estimate.roofline_us(parse_spec(spec, "float16").problem, "910B4-1")
    assert 1 < time_us(spec, rows=128, columns=256, depth=256, group=8) / roof_us < 1.25


def test_the_copies_are_those_that_the_compiler_makes():
    def pipes(spec):
        (own,) = work(spec)
        return [copy.pipe for copy in own.copies], own.handoffs

    load, store = Pipe.CUBE_LOAD, Pipe.CUBE_STORE
    assert pipes("matmul") == ([load, load, store], 0)
    assert pipes("matmul:act=relu") == ([load, load, store, Pipe.VECTOR_LOAD, Pipe.VECTOR_STORE], 1)
    assert pipes("attention")[1] == 3
    # Three stages read the row, and the weights are loaded once for all tiles.
    assert pipes("layer_norm") == ([Pipe.VECTOR_LOAD, Pipe.VECTOR_STORE], 0)


def test_an_earlier_estimate_is_made_again_and_not_compared_with_todays():
    space = space_of("matmul", target := ascend_target())
    trial = History(space, ESTIMATED, []).record(space.default, timed(0.5, source=ESTIMATED))
    fields = json.loads(trial.to_json())
    del fields["estimator"]  # as the first release wrote it
    history = History(space, ESTIMATED, [], [old := Record.of(fields)])
    assert history.best(1) == [space.default]
    assert history.best_us == estimate.time_us(launches(space.default.program, target), target.chip)
    assert len(tasks_of([old, history.record_of(space.default)])) == 2
