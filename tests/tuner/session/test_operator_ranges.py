"""Operators with ranges in their SPEC, on every kind of target."""

import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import tuner
from measure.checks.verify import Case
from measure.device import DeviceSettings
from measure.kinds import accelerator_of
from measure.sources import source_of
from measure.workers.job import write_job
from nltsp.errors import InputError, TuningError
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.chips.cpu import runnable_chips
from nltsp.outcome import Outcome, Source, Status, Verified
from tests.support.gpus import target_of
from tests.support.programs import random_candidates
from tests.support.runs import SAMPLES, normal, records
from tuner.backends.kinds import backend_of
from tuner.backends.space import Space
from tuner.session import kernels
from tuner.session.ranges.cover import Variant
from tuner.session.ranges.family import Family
from tuner.session.ranges.operator import at_anchors, at_check_sizes
from tuner.workloads.spec import parse_spec

ROWS = "matmul:m=1..40,n=24,k=40,bias=1"
IMAGES = "conv2d:n=1..2,h=4..12,w=4..12,ci=16,co=16"
ANY_AXIS = [
    "matmul:m=1..20,n=1..20,k=1..70,act=relu",
    "conv2d:n=1..2,h=3..8,w=3..8,ci=16,co=16,stride=2,pad=0",
    "conv2d:n=1..2,h=5,w=2..8,ci=3,co=16,layout=nchw",
    "max_pool2d:n=1..2,h=3..8,w=6,c=1..20",
    "softmax:m=1..20,n=1..70",
    "layer_norm:m=1..70,n=40",
    "layer_norm:m=3,n=1..70",
    "attention:b=2,m=1..20,n=24,d=16",
    "attention:b=1..2,m=5,n=1..20,d=1..20",
]


def assert_right(call, workload, **point):
    problem = workload.at(point).problem
    inputs = [tensor.empty() for tensor in problem.inputs]
    verdict = Case.first(problem, inputs, 0).verdict([call(*inputs)])
    assert not isinstance(verdict, str), (point, verdict)
    return inputs


@pytest.fixture
def every_leader_runs(monkeypatch):
    """Noise may let one schedule win at every size, so the cover is made to use two."""

    def variants(self, pool, packings):
        margin = self._tasks[0].search.space.workload.general.problem.inputs[0].shape[0] - 2
        return [Variant(pool[0], (-1 - margin,)), Variant(pool[-1], (margin,))]

    monkeypatch.setattr(Family, "variants", variants)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("matmul:m=64..8", "m=64..8 is empty"),
        ("matmul:m=0..8", "m=0 is impossible"),
        ("conv2d:stride=1..2", "These may be ranges: n, h, w"),
        ("conv2d:ci=1..64", "shapes the window, the filters"),
        ("conv2d:h=1..9,pad=0", "k=3 does not fit in h=1"),
        ("conv2d_grad_input:h=4..20,stride=2", "no input's shape gives the size of 'h'"),
    ],
)
def test_an_impossible_range_is_refused(spec, reason):
    with pytest.raises(InputError, match=reason):
        parse_spec(spec)


def test_a_kernel_takes_any_number_of_rows_and_its_folder_resumes(builds, every_leader_runs):
    tuner.autotune(ROWS, trials=6, out="run", store="store")
    kernel, workload = tuner.load("run"), parse_spec(ROWS)
    assert kernel.ranges == {"m": range(1, 41)}
    for m in (*range(1, 18), 40, 41, 333):
        x, *weights = assert_right(kernel, workload, m=m)
        assert np.array_equal(kernel.prepare(*weights)(x), kernel(x, *weights))
    with pytest.raises(InputError, match=r"must have \[m, 40\]"):
        kernel(x[:, :5], *weights)
    plan = json.loads(Path("run/kernel.json").read_text())["interface"]["ranged"]
    assert (len(plan["calls"]), len(plan["setup"])) == (2, 1)
    assert "T.Buffer" in kernel.mod.script()

    tried = len(records("run"))
    for out, store in (("run", None), ("other", "store")):
        assert_right(tuner.autotune(ROWS, trials=0, out=out, store=store), workload, m=7)
    assert len(records("run")) == tried == 6


def test_weights_whose_shape_varies_are_plain_inputs(builds):
    workload = parse_spec(spec := "layer_norm:m=3,n=8..20")
    kernel = tuner.autotune(spec, trials=0, out="run", store=None)
    for n in (1, 9, 70):
        x, *rest = assert_right(kernel, workload, n=n)
        assert np.array_equal(kernel.prepare(*rest)(x), kernel(x, *rest))
    with pytest.raises(InputError, match="the inputs disagree on n"):
        kernel.prepare(*rest)(x[:, :5])


def test_a_kernel_that_is_wrong_at_another_size_is_not_exported(builds, monkeypatch):
    wrong = Outcome(Status.WRONG, Source.MEASURED, reason="at m=1, it is wrong")
    monkeypatch.setattr(kernels, "fault_at", lambda *_, **__: wrong)
    with pytest.raises(TuningError, match="at m=1, it is wrong"):
        tuner.autotune("matmul:m=4..8,n=8,k=8", trials=1, out="run", store=None)
    assert not Path("run/kernel.json").exists()
    assert records("run")[-1].outcome.status is Status.WRONG


def test_winograd_keeps_a_nan_in_its_window_at_every_size(builds, monkeypatch):
    def only_winograd(self, count, looks=1):
        named = (s for s in self.space.sketches if s.family == "winograd2")
        return [next(named, self.space.sketches[0]).default]

    monkeypatch.setattr("tuner.search.search.Search.guesses", only_winograd)
    workload = parse_spec(spec := "conv2d:n=1,h=6..12,w=6..12,ci=16,co=16")
    tuner.autotune(spec, trials=0, out="run", store=None)
    kernel = tuner.load("run")
    assert kernel.plain_latency_us and Path("run/kernel_winograd.so").exists()
    for h, w in ((1, 1), (7, 5), (13, 30)):
        x, weights = assert_right(kernel, workload, h=h, w=w)
        for odd in (np.nan, np.inf):
            x[0, 0, 0, 0] = odd
            spoilt = ~np.isfinite(kernel.prepare(weights)(x)).all(-1)
            assert spoilt[0, :2, :2].all() and spoilt.sum() == min(h, 2) * min(w, 2)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [*ANY_AXIS, "conv2d_transpose:h=1..6,w=3,ci=4,co=8"])
def test_any_axis_may_vary_on_the_cpu(spec, builds):
    kernel, workload = tuner.autotune(spec, trials=0, out="run", store=None), parse_spec(spec)
    for point in workload.ranges.sample(6):
        assert_right(kernel, workload, **point)


def test_the_sample_of_a_kernel_with_ranges_loads():
    if "sse4" not in runnable_chips():
        pytest.skip("the sample is for x86-64")
    kernel, x, w = tuner.load(SAMPLES / "kernel-2-ranges"), normal(11, 5), normal(5, 6)
    assert kernel.ranges == {"m": range(1, 9)}
    np.testing.assert_allclose(kernel.prepare(w)(x), x @ w, atol=1e-5)


def test_the_winners_of_a_released_runs_buckets_are_taken_up():
    shutil.copytree(SAMPLES / "kernel-1-buckets", "run")
    assert tuner.load("run").source == "predicted"
    kernel = tuner.autotune(
        "matmul:m=10..40,n=48,k=80", "ascend:910B3", trials=0, out="run", store=None
    )
    fastest = min(records("run"), key=lambda record: record.latency_us)
    assert kernel.ranges == {"m": range(10, 41)}
    assert (
        json.loads(Path("run/kernel.json").read_text())["record"]["decisions"].items()
        >= fastest.decisions.items()
    )


def test_a_network_with_ranges_is_refused_where_it_is_not_joined(monkeypatch):
    monkeypatch.setattr("tuner.backends.backend.AcceleratorBackend.packager", None)
    model = torch.export.export(
        torch.nn.ReLU(), (torch.ones(4, 8),), dynamic_shapes=({0: torch.export.Dim("rows", max=9)},)
    )
    torch.export.save(model, "model.pt2")
    with pytest.raises(InputError, match="a network takes no ranges on cuda"):
        tuner.autotune("model.pt2", "cuda", trials=0, out="run", store=None)


def programs_at_check_sizes(spec, target):
    """A random program of each sketch, and the workload at the sizes of the check."""
    sized = at_check_sizes(parse_spec(spec, "float16" if target.kind == "ascend" else "float32"))
    space = Space.of(sized[-1], target, on_device=False)
    return random_candidates(space, np.random.default_rng(0), len(space.sketches)), sized


@pytest.mark.parametrize(
    "spec", [ROWS, *(pytest.param(s, marks=pytest.mark.slow) for s in ANY_AXIS)]
)
def test_gpu_kernels_are_right_at_any_size(spec, opencl, tmp_path):
    candidates, sized = programs_at_check_sizes(spec, target := target_of("sm_80"))
    for at, workload in enumerate(sized):
        write_job(workload.problem, job := tmp_path / str(at), 0)
        for candidate in candidates:
            outcome = opencl.measure(
                str(job), source_of(candidate.program, workload.problem, target), 0
            )
            assert outcome["status"] == "ok", (workload.spec, candidate.sketch.name, outcome)


@pytest.mark.parametrize(
    "spec", [ROWS, *(pytest.param(s, marks=pytest.mark.slow) for s in ANY_AXIS)]
)
def test_ascend_kernels_are_legal_and_right_at_any_size(spec, ascend_tools, warm_workers, tmp_path):
    candidates, sized = programs_at_check_sizes(spec, target := ascend_target())
    problems, settings = [each.problem for each in sized], DeviceSettings(tmp_path)
    with closing(accelerator_of("ascend").stand_ins(problems, target, settings)) as devices:
        for at, workload in enumerate(sized):
            device = devices.device(at)
            for candidate in candidates:
                (outcome,) = device.choose([candidate.program], 1).values()
                which = workload.spec, candidate.sketch.name, candidate.decisions, outcome.reason
                assert outcome.verified is Verified.INTERPRETER, which


@pytest.mark.slow
def test_an_exported_gpu_kernel_picks_its_launches_by_size(gpu_python, every_leader_runs):
    tuner.autotune(ROWS, "cuda:sm_86", trials=0, out="run", store=None)
    use = """
import numpy as np, tuner
w, bias = (np.random.default_rng(0).random(shape, "f4") for shape in ((40, 24), 24))
call = tuner.load("run").prepare(w, bias)
for m in (1, 2, 39, 300):
    x = np.random.default_rng(m).random((m, 40), "f4")
    np.testing.assert_allclose(call(x), x @ w + bias, 1e-4)
"""
    done = subprocess.run([gpu_python, "-c", use], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_an_exported_ascend_kernel_picks_its_launches_by_size(npu_python, every_leader_runs):
    tuner.autotune(IMAGES, "ascend", trials=0, out="run", store=None, bundle="unused.zip")
    use = """
import runpy, torch, torch_npu
kernel = runpy.run_path("run/kernel.py")
for shape in ((1, 1, 1, 16), (3, 13, 5, 16)):
    inputs = torch.randn(shape).half(), torch.randn(3, 3, 16, 16).half()
    right = kernel["operator"](*(each.float() for each in inputs))()
    torch.testing.assert_close(kernel["launch"](*inputs).float(), right, rtol=1e-2, atol=1e-2)
"""
    done = subprocess.run([npu_python, "-c", use], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("sizes", ["m=1..2048,n=32000,k=4096", "m=1..2048,n=128256,k=2048"])
def test_large_weights_are_measured_with_many_rows_too(sizes):
    anchors = at_anchors(parse_spec(f"matmul:{sizes}"), backend_of("cpu"))
    rows = [each.problem.inputs[0].shape[0] for each in anchors]
    assert rows[0] <= 4 and 64 <= rows[-1] <= 129
