"""Ascend's sketches that copy their arguments into another order first."""

from contextlib import closing

import numpy as np
import pytest
import torch
from torch.nn import functional
from tvm import te, topi

import tuner
from measure.ascend import estimate
from measure.ascend.device import interpreters
from nltsp.codegen.triton.source import launches
from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.values.nodes import Buffer, apply
from nltsp.outcome import Status
from nltsp.schedule.sketch import Candidate
from tests.support.accelerators import Ascend, assert_gives, estimated_device
from tests.support.functions import function
from tests.support.programs import outcomes, space_of
from tuner.backends.space import Space
from tuner.workloads.tir.prim_func import from_prim_func

TARGET = Ascend.target
STEM = "conv2d:h=224,w=224,ci=3,co=64,k=7,stride=2"


@pytest.fixture(scope="module")
def ascend(ascend_tools, warm_workers, tmp_path_factory):
    with closing(interpreters(ascend_tools, tmp_path_factory.mktemp("layouts"), 1 << 20)) as pool:
        yield Ascend(pool)


@pytest.mark.parametrize(
    ("spec", "sketch", "in_torch"),
    [
        (
            "conv2d:n=2,h=5,w=7,ci=32,co=6,stride=2,pad=0,groups=2,bias=1",
            "channels_last_planes/cube",
            lambda x, w, bias: functional.conv2d(x, w, bias, 2, groups=2),
        ),
        (
            "conv2d:h=9,w=6,ci=3,co=5,k=2,stride=2,pad=0",
            "channels_last_transposed/cube",
            lambda x, w: functional.conv2d(x, w, stride=2),
        ),
        (
            "conv1d:w=21,ci=18,co=4,stride=3,dilation=2,pad=2",
            "channels_last/cube",
            lambda x, w: functional.conv1d(functional.pad(x, (2, 2)), w, stride=3, dilation=2),
        ),
        (
            "max_pool2d:n=2,h=7,w=9,c=5",
            "channels_last/vector",
            lambda x: functional.max_pool2d(x, 3, 2, 1),
        ),
        (
            "depthwise_conv2d:h=6,w=7,c=9,stride=2,pad=0",
            "channels_last/vector",
            lambda x, w: functional.conv2d(x, w, stride=2, groups=9),
        ),
    ],
)
def test_every_sketch_keeps_a_nan_and_an_infinity_to_their_windows(spec, sketch, in_torch, ascend):
    space = space_of(f"{spec},layout=nchw,dtype=float32", TARGET)
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(t.shape, "f4") for t in space.workload.problem.inputs]
    inputs[0].flat[[1, -2]] = np.nan, np.inf
    expected = in_torch(*(torch.tensor(each).double() for each in inputs)).numpy()
    assert sketch in [each.name for each in space.sketches] and np.isfinite(expected).any()
    assert_gives(ascend, space.workload.algorithm, inputs, [expected], atol=1e-4)


def test_stages_and_arguments_may_be_scalars(ascend):
    x, factor, (i,) = Buffer.of("x", "float32", 70), Buffer.of("factor", "float32"), axes(i=70)
    total = Stage.of("total", (), x.at(i.var), (i,))
    scaled = Stage.of("scaled", (), apply("mul", total.write, factor.at()))
    y = Stage.of("y", (i,), apply("sub", x.at(i.var), scaled.write))
    peak = Stage.of("peak", (), y.write, (i,), "max")
    algorithm = Algorithm("direct", (x, factor), (y.buffer, peak.buffer), (total, scaled, y, peak))
    values = np.arange(70, dtype="f4")
    right = values - values.sum() / 2
    assert_gives(ascend, algorithm, [values, np.array(0.5, "f4")], [right, np.array(right.max())])


def best_default_us(space):
    return estimate.time_us(launches(space.by_estimate()[0].program, TARGET), TARGET.chip)


@pytest.mark.parametrize("spec", [STEM, "conv2d:ci=128,co=128,stride=2", "max_pool2d:k=3"])
def test_channels_first_cost_only_their_transpositions(spec):
    first, last = (space_of(spec + layout, TARGET) for layout in (",layout=nchw", ""))
    assert best_default_us(first) < 3 * best_default_us(last)


@pytest.mark.parametrize(("own", "in_numpy"), [(topi.sum, np.sum), (topi.max, np.max)])
def test_a_reduction_down_columns_takes_many_rows_at_once(own, in_numpy, ascend):
    workload = from_prim_func(function(lambda x: own(x, (1, 2)), (2, 13, 11, 70)))
    assert Space.of(workload, TARGET, on_device=False).by_estimate()[0].sketch.name == "direct/tall"
    x = -np.random.default_rng(0).random((2, 13, 11, 70), "f4")
    x[0, 0, 0, 0], x[1, -1, -1, -1], x[1, 0, 0, 5] = np.nan, np.inf, -np.inf
    assert_gives(ascend, workload.algorithm, [x], [in_numpy(x, (1, 2))], np.random.default_rng(0))


def test_a_vocabulary_of_an_odd_size_is_aligned_for_a_short_prompt():
    space = space_of("matmul:m=128,n=50257,k=768", TARGET)
    assert space.by_estimate()[0].sketch.name == "aligned/cube"


def test_a_networks_first_layer_is_turned_on_its_side(ascend):
    """It reads planes, and writes pixels. Its axes are numbered, as the copy's own are."""
    x, w = te.placeholder((3, 11, 9), name="x"), te.placeholder((3, 3, 3, 8), name="w")
    c, i, j = (te.reduce_axis((0, 3), name) for name in "cij")
    y = te.compute(
        (5, 4, 8),
        lambda i0, i1, i2: te.sum(x[c, 2 * i0 + i, 2 * i1 + j] * w[c, i, j, i2], (c, i, j)),
    )
    workload = from_prim_func(te.create_prim_func([x, w, y]).with_attr("layout_free_buffers", [1]))
    names = [sketch.name for sketch in Space.of(workload, TARGET).sketches]
    assert names == ["direct/cube", "unfolded/cube", "transposed/cube"]
    image, weights = (torch.randn(*map(int, each.shape)) for each in (x, w))
    expected = functional.conv2d(image, weights.permute(3, 0, 1, 2), stride=2).permute(1, 2, 0)
    inputs = [image.numpy(), weights.numpy()]
    assert_gives(ascend, workload.algorithm, inputs, [expected.numpy()], atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "name", "fitting", "too_many"),
    [("nhwc", "transposed/cube", 128, 256), ("nchw", "unfolded/cube", 16, 112)],
)
def test_a_block_that_is_transposed_or_gathered_needs_more_of_the_buffer(
    layout, name, fitting, too_many, ascend_tools, warm_workers, tmp_path
):
    space = space_of(f"{STEM},layout={layout}", TARGET)
    sketch = next(each for each in space.sketches if each.name == name)
    own = [{"conv_windows.columns": 112, "conv_windows.rows": n} for n in (fitting, too_many)]
    pair = [Candidate(sketch, tuple((sketch.default.decisions | o).values())) for o in own]
    assert [bool(each.excess()) for each in pair] == [False, True]
    with estimated_device(space, tmp_path) as device:
        found = outcomes(device, [each.program for each in pair])
    assert [outcome.status for outcome in found] == [Status.OK, Status.ILLEGAL]


@pytest.mark.parametrize("trials", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_a_short_search_is_no_worse_than_any_sketchs_default(trials, ascend_tools, warm_workers):
    spec = "conv2d:h=14,w=14,ci=64,co=16,stride=2,layout=nchw"
    kernel = tuner.autotune(spec, "ascend", trials=trials, out="run", store=None)
    assert kernel.latency_us <= best_default_us(space_of(spec, TARGET))
