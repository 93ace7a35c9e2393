"""Tuning for GPUs, as users do it: with none, through a bundle, and with a pretended one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tvm

import nltsp
import tuner
from measure.gpu.device import CompiledDevice
from nltsp.outcome import Failure, Outcome, Source, Status
from nltsp.runtime.gpu.compilers import GpuCompiler
from tests.support.gpus import gpu_space, run_all
from tests.support.runs import (
    SAMPLES,
    command_here,
    environment,
    normal,
    records,
    report_here,
)
from tuner.backends.targets import resolve_target

SMALL = "matmul:m=40,n=48,k=64"


@pytest.mark.parametrize(
    ("target", "files", "instruction"),
    [
        ("cuda:sm_80", ("kernel.cu", "kernel.ptx"), "mma.sync"),
        ("rocm:gfx90a", ("kernel.hip", "kernel.s"), "v_mfma"),
        ("rocm:gfx928", ("kernel.hip", "kernel.s"), "v_dot2"),
    ],
)
def test_without_a_gpu_the_kernel_is_predicted(target, files, instruction, gpu_compiler, opencl):
    gpu_compiler(target.partition(":")[2].replace("928", "906"))
    kernel = tuner.autotune(f"{SMALL},dtype=float16", target, out="run", store=None)
    assert (kernel.source, kernel.verified, kernel.latency_us) == ("predicted", "interpreter", None)
    assert kernel.path.name == files[0] and instruction in Path("run", files[1]).read_text()
    assert ("takes it for a gfx906" in kernel.path.read_text()) == ("928" in target)
    assert "nltsp.binding" in tuner.load("run").mod.script()
    with pytest.raises(nltsp.NltspError, match="cannot reach one: its torch"):
        kernel(normal(40, 64), normal(64, 48))


def test_a_missing_compiler_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("ROCM_PATH", "/nowhere")
    done = command_here("--workload", SMALL, "--target", "rocm")
    assert done.returncode == 0 and "apt install clang-19 lld-19" in done.stderr
    assert "neither compiled nor checked" in done.stdout and "no records of AMD's" in done.stdout


def test_a_missing_opencl_is_named_with_the_remedy(gpu_compiler, monkeypatch, caplog):
    gpu_compiler("gfx90a")
    monkeypatch.setenv("OCL_ICD_VENDORS", "/nowhere")
    assert tuner.autotune("softmax:m=8", "rocm", out="run", store=None).verified == "compiled"
    assert "apt install pocl-opencl-icd" in caplog.text


def test_a_missing_driver_is_named_with_the_remedy():
    with pytest.raises(nltsp.InputError, match=r"can reach no GPU.*It needs NVIDIA's driver"):
        tuner.autotune(SMALL, "cuda", device_python=sys.executable, store=None)


@pytest.mark.parametrize("failing", [2, 99])
def test_what_spills_gives_way_to_the_next_best(failing, gpu_compiler, monkeypatch):
    gpu_compiler("gfx90a")
    build, seen = GpuCompiler.build, []

    def spilling(self, source, folder):
        seen.extend([source] * (source not in seen))
        spills = seen.index(source) < failing
        return (
            Failure(Status.ILLEGAL, "registers: spilt") if spills else build(self, source, folder)
        )

    monkeypatch.setattr(GpuCompiler, "build", spilling)
    monkeypatch.setattr("measure.gpu.device._CHECK_S", 0)
    if failing > 9:
        with pytest.raises(nltsp.TuningError, match=r"\d+ illegal.*registers: spilt"):
            tuner.autotune(SMALL, "rocm", out="run", store=None)
    else:
        assert tuner.autotune(SMALL, "rocm", out="run", store=None).verified == "compiled"


def test_what_was_found_wrong_is_not_exported_by_a_later_run(gpu_compiler, opencl, monkeypatch):
    gpu_compiler("gfx90a")
    verdicts = [Outcome(Status.WRONG, Source.PREDICTED, reason="it is planted")]
    monkeypatch.setattr(CompiledDevice, "_check", lambda *_: verdicts.pop() if verdicts else None)
    for _ in range(2):
        tuner.autotune(SMALL, "rocm", out="run", store=None)
        (wrong,) = records("run")
        assert (
            json.loads(Path("run/kernel.json").read_text())["record"]["decisions"]
            != wrong.decisions
        )


def test_a_bundle_goes_there_and_back_through_opencl(opencl):
    options = {"out": "run", "store": None, "trials": 2}
    assert tuner.autotune(SMALL, "cuda:sm_90", bundle="b.zip", **options).verified == "no"
    there = subprocess.run([sys.executable, "b.zip", "--opencl"], capture_output=True, text=True)
    assert there.returncode == 0, there.stderr
    kernel = tuner.autotune(SMALL, "cuda:sm_90", bundle="b.zip", **options)
    assert (kernel.source, kernel.verified) == ("predicted", "interpreter")
    assert [str(record.outcome.source) for record in records("run")] == ["interpreted"] * 2


def test_a_pretended_gpu_outlives_a_fault_and_runs_the_kernel(gpu_python):
    Path("fault").touch()
    options = "--target", "cuda", "--device-python", gpu_python, "--trials", 2, "--out", "run"
    done = report_here("--workload", SMALL, *options)
    assert (done["target"], done["verified"], done["failed"]) == ("cuda:sm_86", "device", 1)
    faulty, sound = (record.outcome for record in records("run")[:2])
    assert "illegal memory access" in faulty.reason and sound.status is Status.OK
    assert done["torch_gpu_latency_us"] > 0 and records("run")[0].target.cores == 20
    assert done["torch_gpu_default_latency_us"] not in (None, done["torch_gpu_latency_us"])
    assert ".target sm_86" in Path("run/kernel.ptx").read_text()
    source = (
        "import numpy as np, tuner; x, w = np.random.rand(64, 40), np.random.rand(64, 48)\n"
        "run = tuner.load('run').prepare(w.astype('f')); y = run(x.astype('f').T); z = 0 * y\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "ThreadPoolExecutor().submit(run, x.astype('f').T, out=z).result()\n"
        "print(np.allclose([y, z], x.T @ w))"
    )
    used = subprocess.run([gpu_python, "-c", source], capture_output=True, env=environment())
    assert used.stdout == b"True\n", used.stderr
    with pytest.raises(nltsp.InputError, match=r"\(A pretended GPU\), and this run would use"):
        tuner.autotune(SMALL, "cuda:sm_86", out="run", store=None)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("cuda", "cuda:sm_80"),
        ("CUDA: sm90a", "cuda:sm_90"),
        ("rocm", "rocm:gfx90a"),
        (tvm.target.Target({"kind": "cuda", "arch": "sm_86"}), "cuda:sm_86"),
        (tvm.target.Target({"kind": "rocm", "mcpu": "gfx906"}), "rocm:gfx906"),
    ],
)
@pytest.mark.scenario("Incomplete target")
def test_a_target_needs_no_limits_of_its_own(target, expected):
    assert str(resolve_target(target)) == expected
    assert resolve_target(target) == resolve_target(expected)
    limits = {
        limit.resource for limit in gpu_space(SMALL, expected.partition(":")[2]).sketches[0].limits
    }
    assert {"threads", "shared memory"} <= limits


@pytest.mark.parametrize(
    ("spec", "target", "message"),
    [
        ("matmul", "cuda:sm_81", "Choose from: sm_75"),
        ("matmul", "rocm:sm_80", "unknown rocm chip"),
        ("matmul:dtype=float64", "cuda", "Use dtype=float32|float16"),
        ("conv2d_grad_input:stride=2,dilation=2", "cuda", "Set one of them to 1"),
    ],
)
def test_a_wrong_call(spec, target, message):
    with pytest.raises(nltsp.InputError, match=message):
        tuner.autotune(spec, target, store=None)


def test_the_sample_of_a_gpu_kernel_still_runs(opencl):
    kernel = tuner.load(SAMPLES / "kernel-1-cuda")
    (outcome,) = run_all(opencl, gpu_space(SMALL), [kernel.path.read_text()])
    assert outcome.status is Status.OK
