import math
import re
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from tvm import te, topi

from measure.ascend import estimate, tools
from nltsp.codegen.triton.source import launches
from nltsp.errors import InputError
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.index import Index
from nltsp.outcome import Source, Status, Verified
from nltsp.schedule.sketch import Candidate
from scripts.data.sampling import random_spec_of
from scripts.soak import faults
from tests.support.accelerators import estimated_device
from tests.support.functions import function
from tests.support.programs import outcomes, random_candidates, space_of
from tests.support.runs import search
from tuner.backends.ascend.rules import DTYPES
from tuner.backends.space import Space
from tuner.workloads.spec import OPERATORS
from tuner.workloads.tir.prim_func import from_prim_func

TARGET = ascend_target()


@pytest.fixture
def device_for(ascend_tools, warm_workers, tmp_path):
    return lambda space: estimated_device(space, tmp_path)


def tiled(space, **sizes):
    decisions = {
        h.name: sizes.get(h.name.split(".")[1], h.default) for h in space.default.sketch.holes
    }
    return Candidate(space.default.sketch, tuple(decisions.values()))


def assert_right(space, candidates, device):
    for candidate in candidates:
        outcome, which = device.choose([candidate.program], 1)[0], candidate.sketch.name
        assert (outcome.status, outcome.reason) == (Status.OK, ""), (space.workload.spec, which)
        assert (outcome.source, outcome.verified) == (Source.ESTIMATED, Verified.INTERPRETER)
        assert outcome.latency_us >= estimate.roofline_us(space.workload.problem, TARGET.chip)


@pytest.mark.parametrize("name", sorted({*OPERATORS} - {"conv2d_transpose", "conv2d_grad_input"}))
@pytest.mark.sweep
def test_random_kernels_are_legal_and_agree_with_numpy(name, device_for):
    rng = np.random.default_rng([0, *name.encode()])
    space = space_of(random_spec_of(name, rng, DTYPES), TARGET)
    drawn = random_candidates(space, rng, 3 * len(space.sketches))
    # A copy in thousands of tiny tiles would take the interpreter minutes.
    quick = [c for c in drawn if sum(k.tiles for k in launches(c.program, TARGET)) < 5000]
    assert quick
    with device_for(space) as device:
        assert_right(space, quick[: min(len(space.sketches), 3)], device)


@pytest.mark.parametrize(
    ("spec", "sketch"),
    [
        ("conv2d:h=7,w=7,ci=96,co=40,bias=1,act=gelu", "unfolded_split3/cube"),
        ("conv2d:h=9,w=20,ci=6,co=20,stride=2,dilation=2,groups=2,layout=nchw", "unfolded/cube"),
        ("conv2d:n=2,h=9,w=11,ci=32,co=24,dilation=2,pad=2,bias=1", "planes/cube"),
        ("conv2d:n=2,h=37,w=23,ci=3,co=24,k=5,stride=2,bias=1,act=relu", "transposed/cube"),
        ("conv3d:d=4,h=19,w=9,ci=2,co=16,pad=0,dtype=float32", "transposed/cube"),
        ("conv2d:h=12,w=12,ci=32,co=32,k=1,stride=2", "unfolded/cube"),
        ("matmul:m=300,n=270,k=301,bias=1", "aligned/cube"),
        ("conv1d:w=70,ci=20,co=24,bias=1,act=relu", "direct/cube"),
        ("matmul:m=17..40,n=50,k=512,act=silu,dtype=bfloat16", "direct_split2/cube"),
        ("matmul:m=64,n=64,k=64", "direct/cube"),  # one tile with no mask
        ("conv2d:n=4,h=64,w=16,ci=320,co=16,dilation=36,pad=36", "direct/cube"),  # reads from afar
        ("attention:b=2,m=50,n=37,d=24", "direct/fused"),
        ("softmax:m=2,n=50001", "direct/vector"),  # a row that the chip cannot hold
        ("softmax:m=5,n=1", "direct/vector"),
    ],
)
@pytest.mark.sweep
def test_each_kind_of_sketch(spec, sketch, device_for):
    with device_for(space := space_of(spec, TARGET)) as device:
        assert_right(space, [s.default for s in space.sketches if s.name == sketch], device)
    assert sketch in [each.name for each in space.sketches]


def test_split_depth_is_right_on_a_sample_of_a_range(device_for):
    space = space_of("matmul:m=65..100,n=512,k=2048", TARGET)
    sketch = next(each for each in space.sketches if "split" in each.name)
    values = sketch.default.decisions | {"product_parts.rows": 16}
    with device_for(space) as device:
        assert_right(space, [Candidate(sketch, tuple(values.values()))], device)


def test_no_operand_is_rounded_and_no_cast_is_lost():
    x, w = te.placeholder((20, 32), "float32"), te.placeholder((32, 16), "bfloat16")
    mixed = from_prim_func(te.create_prim_func([x, w, topi.matmul(x, topi.cast(w, "float32"))]))
    (launch,) = launches(Space.of(mixed, TARGET).default.program, TARGET)
    assert ".to(tl.float32)" in launch.text and "tl.bfloat16" not in launch.text
    whole = function(lambda a: topi.cast(topi.cast(a, "int32"), "float32"), (8, 8))
    (launch,) = launches(Space.of(from_prim_func(whole), TARGET).default.program, TARGET)
    assert ".to(tl.int32).to(tl.float32)" in launch.text


def test_a_small_map_fills_the_cube_once_it_is_unfolded():
    direct, unfolded = space_of("conv2d:h=7,w=7,ci=64,co=64", TARGET).sketches[:2]
    assert "tensor w.1 16" in str(direct.default.tree)
    assert "tensor h_w.1 64" in str(unfolded.default.tree)


def test_an_elementwise_program_is_one_kernel(device_for):
    func = function(lambda a, b: topi.tanh(a) * topi.sigmoid(b) + 1.0, (3, 50, 70), (70,))
    space = Space.of(from_prim_func(func), TARGET, on_device=False)
    assert len(launches(space.default.program, TARGET)) == 1
    with device_for(space) as device:
        assert_right(space, [space.default], device)


@pytest.mark.parametrize("spec", ["layer_norm:m=999,n=256", "max_pool2d:h=2,w=999,c=256,pad=1"])
def test_our_check_of_the_unified_buffer_ends_where_the_compilers_does(spec, device_for):
    space = space_of(spec, TARGET)
    most = max(rows for rows in range(1, 200) if not tiled(space, rows=rows).excess())
    with device_for(space) as device:
        found = outcomes(device, [tiled(space, rows=rows).program for rows in (most, most + 2)])
    assert [outcome.status for outcome in found] == [Status.OK, Status.ILLEGAL]


@pytest.mark.slow
def test_the_search_comes_within_5_percent_of_an_exhaustive_sweep(device_for):
    space = space_of("matmul:m=192,n=256,k=256", TARGET)
    (sketch,) = space.sketches
    every = [Candidate(sketch, values) for values in product(*(h.choices for h in sketch.holes))]
    legal = [candidate for candidate in every if not candidate.excess()]
    with device_for(space) as device:
        swept = outcomes(device, [candidate.program for candidate in legal])
        _, history, _ = search(space, device, trials=len(legal) // 3)
    assert len(legal) >= 45 and {outcome.status for outcome in swept} == {Status.OK}
    times = [outcome.latency_us for outcome in swept]
    assert history.best_us <= 1.05 * min(times) < np.median(times)


@pytest.mark.parametrize("spec", ["matmul:m=40,n=40,k=40", "conv2d:n=8,h=60,w=20,ci=16,co=16"])
def test_the_interpreter_catches_a_wrong_kernel_in_full_and_on_a_sample(spec, device_for):
    space = space_of(spec, TARGET)
    with device_for(space) as device:
        good = space.default.program
        column = next(name for name in ("product:n.1", "conv:co.1") if name in repr(good))
        ragged = faults.with_last_store(
            good, lambda s: replace(s, guards=(*s.guards, 8 - Index.of(column)))
        )
        verdicts = device.choose([faults.wrong(good, 1.05), ragged, good], 1)
    assert [verdicts[at].status for at in range(3)] == [Status.WRONG, Status.WRONG, Status.OK]


@pytest.mark.scenario("Device limits")
def test_blocks_too_big_for_the_chip_are_dropped_with_both_sizes(device_for):
    space = space_of("matmul:m=1024,n=1024,k=1024", TARGET)
    wide, deep = (
        tiled(space, rows=256, columns=256),
        tiled(space, rows=128, columns=256, depth=1024),
    )
    assert wide.excess() == "L0C (cc): needs 256 KiB, has 128 KiB"
    assert deep.excess() == "L1 (cbuf): needs 1.5 MiB, has 512 KiB"
    with device_for(space) as device:
        found = outcomes(
            device, [c.program for c in (wide, deep, tiled(space, rows=128, columns=256))]
        )
    assert [outcome.status for outcome in found] == [Status.ILLEGAL, Status.ILLEGAL, Status.OK]
    assert found[0].reason == "cc overflow: needs 256 KiB of 128 KiB"

    rows = space_of("rms_norm:m=3,n=48000", TARGET).default
    assert rows.excess() == "unified buffer (ub): needs 656.2 KiB, has 192 KiB"


def test_only_candidates_that_could_win_are_compiled(device_for):
    space = space_of("matmul:m=1024,n=1024,k=1024", TARGET)
    programs = [tiled(space, rows=rows, columns=256, depth=256).program for rows in (128, 16)]
    with device_for(space) as device:
        (best,) = outcomes(device, programs[:1])
        found = dict(device.measure(programs, best.latency_us, math.inf))
    assert [found[at].verified for at in (0, 1)] == [Verified.COMPILED, Verified.NO]
    assert found[1].latency_us > best.latency_us


def test_a_stage_that_reads_only_weights_is_computed(device_for):
    x, w = te.placeholder((20, 32), name="x"), te.placeholder((32, 16), name="w")
    func = te.create_prim_func([x, w, topi.matmul(x, topi.exp(w))])
    space = Space.of(from_prim_func(func.with_attr("layout_free_buffers", [1])), TARGET)
    with device_for(space) as device:
        assert_right(space, [space.default], device)


def test_a_block_that_all_tiles_share_is_loaded_before_their_loop():
    (launch,) = launches(space_of("layer_norm:m=999,n=256", TARGET).default.program, TARGET)
    before, loop = launch.text.split("for tile in")
    assert "tl.load(gamma" in before and "tl.load(beta" in before and loop.count("tl.load") == 1


def test_a_selection_compares_its_lanes_as_floats(device_for):
    func = function(lambda a: topi.sum(topi.exp(a), axis=1), (3, 50001))
    space = Space.of(from_prim_func(func), TARGET)
    (launch,) = launches(space.default.program, TARGET)
    assert re.search(r"tl.where\(\w+.to\(tl.float32\) <", launch.text)
    with device_for(space) as device:
        assert_right(space, [space.default], device)


@pytest.mark.parametrize(
    ("attribute", "value", "remedy"),
    [("platform", "darwin", "only for Linux"), ("version_info", (3, 13, 0), "Python 3.10 or 3.11")],
)
def test_where_the_tools_cannot_be_had_the_remedy_is_given(attribute, value, remedy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, attribute, value)
        patch.setenv("PATH", "")
        with pytest.raises(tools.ToolsUnavailableError) as raised:
            tools.install()
    assert remedy in str(raised.value)


def test_a_failed_installation_leaves_nothing_that_looks_installed(
    ascend_tools, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert "triton-ascend==3.2.0" in tools.announcement()
    with pytest.raises(tools.ToolsUnavailableError, match="pip could not install"):
        tools.install()
    with pytest.raises(tools.ToolsUnavailableError, match="not installed"):
        tools.find()


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("conv2d_transpose", "a quotient or a remainder yet. Use --target cpu"),
        ("matmul:dtype=float64", "dtype=float64 cannot be tuned for Ascend"),
    ],
)
def test_what_has_no_ascend_rule_is_refused(spec, reason):
    with pytest.raises(InputError, match=reason):
        space_of(spec, TARGET)
