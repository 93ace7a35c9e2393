"""NVIDIA's kernels in Triton: their results in the interpreter, their PTX, and their calls."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import nltsp
import tuner
from measure.workers.job import add_harder, write_job
from measure.workers.pool import Pool, WorkerSpec
from nltsp.codec import decode
from nltsp.codegen.triton.nvidia.source import PREAMBLE, triton_program
from nltsp.cost.models.files import open_model
from nltsp.outcome import Failure, Outcome, Status
from nltsp.runtime.gpu import compilers, tf32
from nltsp.runtime.gpu.launches import plan_in
from nltsp.runtime.gpu.triton_home import TritonHome
from nltsp.schedule.sketch import Candidate
from scripts.data.sampling import population
from tests.support.gpus import candidate_with, gpu_space, source
from tests.support.runs import environment, records, report_here
from tuner.search.ranking import Ranker

pytestmark = pytest.mark.usefixtures("with_triton")
HALVES = "matmul:m=72,n=40,k=88,dtype=float16"
CONVOLUTION = "conv2d:h=6,w=6,ci=8,co=16"


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    handler = "measure.gpu.interpreter:InterpretingWorker"
    spec = WorkerSpec(handler, (0,), blocked=("tvm",), environment={"NLTSP_TRITON": ""})
    with closing(Pool(spec, 1, tmp_path_factory.mktemp("interpreter"))) as pool:

        def run(space, text, on_every_kind=False):
            job = Path(tempfile.mkdtemp(dir="."), "job").absolute()
            first = write_job(space.workload.problem, job, 0)
            if on_every_kind:
                add_harder(first, job)
            result = pool.call("measure", str(job), text, 0, timeout_s=300)
            return result if isinstance(result, Failure) else decode(Outcome, result)

        yield run


def in_triton(space):
    return [sketch for sketch in space.sketches if "triton" in sketch.name]


def first_choice(space, sketches):
    ranker, rng = (
        Ranker(open_model("pretrained", space.target, 0), space.target),
        np.random.default_rng(0),
    )
    ranked = [ranker.rank(sketch, population(sketch, rng, 2000)) for sketch in sketches]
    return max((top for each in ranked for top in each.top(1, ())), key=lambda top: top[0])[2]


def built(space, candidate):
    return compilers.for_the_device(source(space, candidate), Path("built").absolute())


@pytest.mark.parametrize(
    "spec",
    [
        "matmul:m=72,n=40,k=88,dtype=float16,bias=1,act=gelu",
        "matmul:m=37,n=75,k=33,dtype=float32,bias=1,act=relu",
        "matmul:m=72,n=40,k=88,dtype=bfloat16,bias=1",
        "conv2d:n=2,h=7,w=6,ci=8,co=24,stride=2,dtype=float16",
        "batch_matmul:b=3,m=24,n=40,k=24,dtype=float16",
        "conv2d:h=7,w=7,ci=3,co=10,layout=nchw,dilation=2,bias=1",
        "conv2d:n=2,h=5,w=5,ci=16,co=16,k=1,dtype=float16",
        "conv2d:h=5,w=5,ci=16,co=16,groups=2,dtype=float16",
        "conv2d_grad_weight:n=2,h=5,w=5,ci=8,co=16,dtype=float16",
        "attention:b=2,m=70,n=70,d=24,causal=1,group=2,dtype=float16",
        "attention:b=2,m=20,n=45,d=16,dtype=float32",
        "attention:b=1,m=90,n=40,d=33,causal=1,dtype=float16",
    ],
)
@pytest.mark.sweep
def test_random_kernels_are_right_on_every_kind_of_input(spec, interpreter):
    space = gpu_space(spec, "sm_90", on_device=True)
    assert in_triton(space)
    for sketch in in_triton(space):
        for row in population(sketch, np.random.default_rng(0), 2).tolist():
            outcome = interpreter(space, source(space, Candidate(sketch, tuple(row))), True)
            assert outcome.status is Status.OK, (sketch.name, row, outcome.reason)


@pytest.mark.parametrize(
    "spec",
    [HALVES, "batch_matmul:b=2,m=24,n=40,k=24,dtype=bfloat16", "conv2d:h=5,w=5,k=1,dtype=float16"],
)
def test_tma_fills_the_edges_with_zeros(spec, interpreter):
    space = gpu_space(spec, "sm_90")
    text = source(space, candidate_with(in_triton(space)[0], descriptors=2, stages=1))
    assert text.count("tl.make_tensor_descriptor") == 2 and "tl.load(" not in text
    assert interpreter(space, text).status is Status.OK


@pytest.mark.parametrize(
    ("spec", "chip"),
    [
        (HALVES, "sm_80"),
        ("matmul:m=72,n=40,k=84,dtype=float16", "sm_90"),
        ("matmul:m=72,n=1..64,k=88,dtype=float16", "sm_90"),
        (f"{CONVOLUTION},dtype=float16", "sm_90"),
    ],
)
def test_tma_needs_its_chip_and_aligned_matrices(spec, chip):
    (sketch,) = in_triton(gpu_space(spec, chip))
    assert "triton.descriptors" not in sketch.default.decisions


def test_a_group_of_rows_that_is_cut_short_still_gives_each_tile_once(interpreter, monkeypatch):
    monkeypatch.setattr(
        "tuner.backends.gpu.in_triton.product.TritonProduct._outgrows_the_l2", lambda *_: True
    )
    space = gpu_space("batch_matmul:b=2,m=90,n=40,k=16,dtype=float16")
    chosen = candidate_with(in_triton(space)[0], rows=16, columns=16, group=4, warps=2, stages=1)
    assert "in_group" in (text := source(space, chosen))
    assert interpreter(space, text).status is Status.OK


@pytest.mark.parametrize("point", [{"m": 1, "k": 3}, {"m": 70, "k": 100}])
def test_one_program_serves_all_sizes(point, interpreter):
    space = gpu_space("matmul:m=1..64,n=24,k=1..64,dtype=float16", "sm_90")
    at = space.at(space.workload.unsized.at(point))
    assert interpreter(at, source(at, in_triton(space)[0].default)).status is Status.OK


@pytest.mark.parametrize("point", [{"m": 1, "n": 1}, {"m": 130, "n": 50}, {"m": 70, "n": 150}])
@pytest.mark.sweep
def test_one_attention_serves_all_lengths_with_tma_or_without(point, interpreter):
    space = gpu_space("attention:b=1,m=1..64,n=1..64,d=24,causal=1,dtype=float16", "sm_90")
    at, sketches = space.at(space.workload.unsized.at(point)), in_triton(space)
    assert [each.name for each in sketches] == ["online/triton", "online/triton_peeled"]
    for sketch in sketches:
        for descriptors, count in (1, 0), (2, 3):
            text = source(at, candidate_with(sketch, descriptors=descriptors))
            assert text.count("tl.make_tensor_descriptor") == count
            assert interpreter(at, text).status is Status.OK


def test_the_interpreter_finds_a_missing_mask(interpreter):
    space = gpu_space(HALVES)
    text = source(space, in_triton(space)[0].default)
    straying = interpreter(space, text.replace("< 72", "< 73"))
    assert straying.status is Status.WRONG and "outside its array" in straying.reason
    assert interpreter(space, text.replace("< 88", "< 87")).status is Status.WRONG


@pytest.mark.parametrize(
    ("spec", "chip"),
    [("softmax", "sm_90"), (HALVES, "sm_75"), (HALVES, "gfx942"), (HALVES, "gfx928")],
)
def test_the_rest_has_only_c(spec, chip):
    assert not in_triton(gpu_space(spec, chip))


def test_without_triton_only_c_is_searched(monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/nowhere")
    assert TritonHome.find() is None and not in_triton(gpu_space(HALVES))
    monkeypatch.setenv("NLTSP_TRITON", "/nowhere")
    with pytest.raises(nltsp.InputError, match=r"holds no Triton.*pip install"):
        gpu_space(HALVES)


@pytest.fixture
def settings():
    owners = torch.backends.cuda.matmul, torch.backends.cudnn
    usual = [owner.allow_tf32 for owner in owners]
    yield owners
    owners[0].allow_tf32, owners[1].allow_tf32 = usual


@pytest.mark.parametrize("in_matmuls", [False, True])
@pytest.mark.parametrize("in_convolutions", [False, True])
def test_tf32_is_offered_where_torch_allows_it(in_matmuls, in_convolutions, settings):
    settings[0].allow_tf32, settings[1].allow_tf32 = in_matmuls, in_convolutions
    allowed = dict.fromkeys(["matmul", "batch_matmul", "attention"], in_matmuls) | {HALVES: False}
    allowed |= dict.fromkeys(["conv2d", "conv2d:k=1", "conv2d_grad_weight"], in_convolutions)
    for spec, is_allowed in allowed.items():
        assert any("tf32" in each.name for each in gpu_space(spec).sketches) == is_allowed, spec


def test_torch_s_defaults_hold_where_torch_is_not_imported(monkeypatch):
    usual = [*map(tf32.is_allowed, tf32.SETTINGS)]
    monkeypatch.delitem(sys.modules, "torch")
    assert [*map(tf32.is_allowed, tf32.SETTINGS)] == usual == [False, True]


def test_only_a_kernel_that_may_use_tf32_has_its_limit(interpreter):
    space = gpu_space(CONVOLUTION, on_device=True)
    exact, rounding = (source(space, each.default) for each in in_triton(space))
    assert interpreter(space, exact).max_error < 1e-5
    assert 1e-4 < interpreter(space, rounding, True).max_error < 5e-3
    unasked = interpreter(space, exact.replace(', input_precision="ieee"', ""))
    assert "the limit is 0.0001" in unasked.reason


def test_exact_float32_compiles_to_no_matrix_instruction():
    space = gpu_space(CONVOLUTION, "sm_90", on_device=True)
    exact, rounding = (built(space, each.default).assembly for each in in_triton(space))
    assert "mma" not in exact and re.search(r"wgmma\S+tf32", rounding)


LARGE = [
    "matmul:m=4096,n=4096,k=4096,dtype=float16",
    "matmul:m=1024,n=3072,k=768,dtype=bfloat16,bias=1,act=gelu",
    "matmul:m=512,n=768,k=768,dtype=float16,bias=1",
    "matmul:m=2000,n=1000,k=3000,dtype=bfloat16",
    "batch_matmul:b=32,m=512,n=512,k=128,dtype=float16",
    "conv2d:n=64,h=14,w=14,ci=256,co=256,dtype=float16",
    "attention:b=32,m=4096,n=4096,d=128,causal=1,group=4,dtype=float16",
    "attention:b=96,m=512,n=512,d=64,dtype=float16",
    "attention:b=16,m=1000,n=1000,d=80,causal=1,dtype=float16",
]


@pytest.mark.parametrize("spec", LARGE)
@pytest.mark.sweep
def test_the_model_s_choice_for_hopper_holds_wgmma_and_does_not_spill(spec):
    space = gpu_space(spec, "sm_90")
    binary = built(space, first_choice(space, space.sketches))
    report = binary.binary.with_name("report.txt").read_text()
    assert "wgmma.mma_async" in binary.assembly and "mma.sync" not in binary.assembly
    assert "0 bytes spill stores" in report and "serialized" not in report


@pytest.mark.slow
def test_what_spills_or_outgrows_shared_memory_is_refused():
    space = gpu_space("matmul:dtype=float16", "sm_86")
    (sketch,) = in_triton(space)
    spilling = candidate_with(sketch, rows=128, columns=128, depth=16, warps=2, stages=2)
    large = candidate_with(sketch, rows=64, columns=64, depth=128, stages=5)
    for candidate, resource in (spilling, "registers"), (large, "shared memory"):
        failure = built(space, candidate)
        assert failure.status is Status.ILLEGAL and failure.reason.startswith(resource)
        assert candidate.excess().startswith(resource)


@pytest.mark.slow
def test_a_kernel_stands_alone_and_asks_torch_at_each_launch(with_triton):
    space = gpu_space(CONVOLUTION, on_device=True)
    assert triton_program(space.default.program, space.target) is None
    text, plan = triton_program(in_triton(space)[1].default.program, space.target, "own")
    (call,) = plan.calls
    shapes = [{t.name: t.shape for t in plan.arrays}[place.array] for place in call.arguments]
    Path("alone.py").write_text(f"""{PREAMBLE}\n{text}
import torch
x, w, y = map(torch.rand, {shapes})
start_on_gpu({call.kernel}, {call.blocks}, x, w, y)
x, w = x.view(1, 6, 6, 8), w.view(3, 3, 8, 16)
right = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1)
print(torch.allclose(y.view(1, 6, 6, 16), right.permute(0, 2, 3, 1)))
for allowed in True, False:
    torch.backends.cudnn.allow_tf32 = allowed
    print({call.kernel}.values["precision_of_products"]({{}}))
""")
    variables = os.environ | {"PYTHONPATH": with_triton.folder, "TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "alone.py"], capture_output=True, text=True, env=variables
    )
    assert done.stdout.split() == ["True", "tf32", "ieee"], done.stderr


@pytest.fixture
def triton_wins(monkeypatch):
    """The model ranks Triton first, with TMA and with TF32 where it can have them."""
    rank = Ranker.rank

    def biased(self, sketch, rows):
        for at, hole in enumerate(sketch.holes):
            rows = rows[rows[:, at] == 2] if hole.name == "triton.descriptors" else rows
        (ranked := rank(self, sketch, rows)).scores[:] += 9 * ("triton" in sketch.name) + 9 * (
            "tf32" in sketch.name
        )
        return ranked

    monkeypatch.setattr(Ranker, "rank", biased)


def test_a_winner_in_triton_has_c_beside_it_and_follows_torch(triton_wins, gpu_python, monkeypatch):
    kernel = tuner.autotune(CONVOLUTION, "cuda:sm_86", out="run", store=None)
    assert (kernel.path.name, kernel.verified) == ("kernel.cu", "interpreter")
    assert ".target sm_86" in Path("run/kernel.ptx").read_text() and "triton" not in sys.modules
    assert "mma.sync" in Path("run/kernel_triton.ptx").read_text()
    assert re.search(r"has:\n// +direct/\w+: predicted; checked through", kernel.path.read_text())
    assert tuner.load("run").mod["main"].params
    (in_c,), (winner,) = (
        plan_in(Path("run", name).read_text()).calls for name in ("kernel.cu", "kernel_triton.py")
    )
    script = """
import os, torch, tuner
x, w = torch.rand(1, 6, 6, 8), torch.rand(3, 3, 8, 16)
right = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1).permute(0, 2, 3, 1)
run = tuner.load("run").prepare(w)
for allowed in True, False, True:
    torch.backends.cudnn.allow_tf32 = allowed
    error = float((run(x) / right - 1).abs().max())
    assert 1e-4 < error < 5e-3 if allowed else error < 1e-5, error
os.environ |= {"NLTSP_TRITON": "none", "XDG_CACHE_HOME": os.path.abspath("empty")}
assert torch.allclose(tuner.load("run")(x, w), right)
"""
    monkeypatch.setenv("STAND_IN_LAUNCHES", str(log := Path("launches").absolute()))
    used = subprocess.run(
        [gpu_python, "-c", script], capture_output=True, text=True, env=environment()
    )
    assert used.returncode == 0 and "there is no Triton" in used.stderr, used.stderr
    assert log.read_text().split() == [winner.kernel, in_c.kernel] * 2
    monkeypatch.setenv("NLTSP_TRITON", "none")
    tuner.autotune(CONVOLUTION, "cuda:sm_86", out="run", store=None)
    assert not [*Path("run").glob("kernel_triton.*")]


def test_c_is_left_if_triton_compiles_nothing(triton_wins, gpu_compiler, monkeypatch):
    gpu_compiler("sm_80")
    failure = Failure(Status.BUILD_ERROR, "it is planted")
    monkeypatch.setattr(compilers.GpuCompiler, "_by_triton", lambda *_: failure)
    monkeypatch.setattr("measure.gpu.device._CHECK_S", 0)
    assert tuner.autotune(HALVES, "cuda", out="run", store=None).verified == "compiled"
    assert not Path("run/kernel_triton.py").exists()


@pytest.mark.slow
def test_a_range_of_sizes_in_triton_is_called(triton_wins, gpu_python, monkeypatch):
    monkeypatch.setenv("STAND_IN_CAPABILITY", "90")
    tuner.autotune("matmul:m=1..8,n=40,k=48,dtype=bfloat16", "cuda:sm_90", out="run", store=None)
    script = """
import ml_dtypes, numpy as np, tuner
for m in 1, 7, 100:
    x, w = (np.random.rand(*shape).astype(ml_dtypes.bfloat16) for shape in [(m, 48), (48, 40)])
    y = tuner.load("run")(x, w)
    assert y.dtype == x.dtype and np.allclose(y.astype("f"), x.astype("f") @ w.astype("f"), 1e-2)
"""
    used = subprocess.run(
        [gpu_python, "-c", script], capture_output=True, text=True, env=environment()
    )
    assert used.returncode == 0 and not used.stderr and Path("run/kernel_triton.py").exists(), (
        used.stderr
    )


@pytest.mark.slow
def test_a_pretended_hopper_measures_both_routes(triton_wins, gpu_python, monkeypatch):
    monkeypatch.setenv("STAND_IN_CAPABILITY", "90")
    options = "--target", "cuda", "--device-python", gpu_python, "--trials", 5, "--out", "run"
    done = report_here("--workload", HALVES, *options)
    assert (done["target"], done["verified"], done["failed"]) == ("cuda:sm_90", "device", 0)
    assert {"direct/tiled", "direct/triton"} <= {r.sketch for r in records("run") if r.latency_us}
    assert {r.decisions.get("triton.descriptors") for r in records("run")} >= {None, 2}


@pytest.mark.slow
@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_a_bundle_carries_triton(on_a_gpu, triton_wins, gpu_python):
    options = {"out": "run", "store": None, "trials": 3, "bundle": "b.zip"}
    tuner.autotune(CONVOLUTION, "cuda:sm_86", **options)
    words = [gpu_python, "b.zip"] if on_a_gpu else [sys.executable, "b.zip", "--opencl"]
    there = subprocess.run(words, capture_output=True, text=True)
    assert there.returncode == 0, there.stderr
    tuner.autotune(CONVOLUTION, "cuda:sm_86", **options)
    assert {r.outcome.status for r in records("run")} == {Status.OK}, there.stdout
    assert {r.sketch for r in records("run")} == {"direct/tiled", "direct/triton_tf32"}
