"""The first run on an NPU, whose stand-in is as strict as the latest Triton-Ascend."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tuner
from measure.ascend.npu import installation
from measure.doctor import devices
from measure.sources import source_of
from measure.workers.carried import carry_code
from measure.workers.discovery import Devices
from measure.workers.job import write_job
from measure.workers.remote import MANY_LAUNCHES
from nltsp import InputError, TuningError
from nltsp.outcome import Source, Status
from tests.support.programs import space_of
from tests.support.runs import ROOT, SAMPLES, command_here, environment, records
from tuner.backends.targets import open_workers, resolve_target

SPEC = "matmul:m=4,n=8,k=8"
TARGET = resolve_target("ascend:910B3")


def run(*words, **variables):
    done = subprocess.run(
        [*map(str, words)], capture_output=True, text=True, env=environment(**variables)
    )
    return done.returncode, done.stdout + done.stderr


def test_an_a3_is_tuned_for_its_own_cores_and_its_kernel_checks_itself(npu_machine, monkeypatch):
    monkeypatch.setenv("STAND_IN_NPUS", "Ascend910_9382")
    monkeypatch.setenv("STAND_IN_CORES", "12")
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    words = "--workload", SPEC, "--target", "ascend", "--device-python", npu_machine
    done = command_here(*words, "--trials", 1, "--out", "run")
    assert done.returncode == 0, done.stderr
    assert "1 NPU (triton-ascend 3.2.0, torch_npu 2.7.1, torch 2." in done.stderr
    assert "4,000 µs" in done.stdout and "call     5,000 µs of wall time" in done.stdout
    assert "5,000 µs of wall time" in Path("run/report.html").read_text()
    assert [r.target for r in records("run")] == [resolve_target("ascend:910_9382:12")]
    assert records("run")[0].target.cores == 12

    status, said = run(npu_machine, "run/kernel.py")
    assert status == 0 and "on the device: 4000.0 us" in said, said
    assert "a call from Python: 5000.0 us" in said
    status, said = run(npu_machine, "run/kernel.py", STAND_IN_TRITON='{"loses": ""}')
    assert status == 1 and re.search("WRONG, .* [67] of 64 more launches differ", said), said


@pytest.mark.slow
def test_a_call_takes_any_layout_on_any_npu(npu_machine):
    tuner.autotune(SPEC, "ascend", trials=0, out="run", store=None, bundle="unused.zip")
    use = """
import runpy, torch
launch = runpy.run_path("run/kernel.py")["launch"]
x, w = torch.randn(4, 8).half(), torch.randn(8, 8).half()
shifted = torch.cat([x[0, :1], x.flatten()]).npu()[1:].view(4, 8)
in_tiles = torch.ops.npu.npu_format_cast(x.npu(), 29)
for given in x.npu(), shifted, in_tiles, x.T.contiguous().npu().T, x.to("npu:1"), x.npu():
    y = launch(given, w.to(given.device))
    assert y.device == given.device and torch.allclose(y.cpu(), x @ w, atol=0.02)
for pair in (x, w), (x.npu(), w), (x.npu(), w.to("npu:1")):
    try:
        launch(*pair)
    except ValueError as error:
        print(error)
"""
    assert run(npu_machine, "-c", use) == (0, "the inputs must all be on one NPU: use .npu()\n" * 3)


@pytest.mark.parametrize(
    ("faults", "status", "reason"),
    [
        ({"loses": ""}, Status.WRONG, "3 of 31 launches on the same inputs differ"),
        ({"loses": "", "after": 40}, Status.WRONG, "launches after timing differ"),
        ({"refuses": ""}, Status.ILLEGAL, "ub overflow: needs 384 KiB of 192 KiB"),
    ],
)
def test_a_finalist_must_be_right_each_time(faults, status, reason, npu_machine, monkeypatch):
    monkeypatch.setenv("STAND_IN_TRITON", json.dumps(faults))
    space, job = space_of(SPEC, TARGET), Path("job").absolute()
    write_job(space.workload.problem, job, 0)
    source = source_of(space.default.program, space.workload.problem, TARGET)
    npu = Devices(str(npu_machine), "ascend", TARGET.device, 1, Source.MEASURED)
    with open_workers(npu, None) as workers:
        ((_, once),) = workers.measure(job, [source], samples=0, launches=1)
        ((_, often),) = workers.measure(job, [source], launches=MANY_LAUNCHES)
    assert once.status is (Status.OK if status is Status.WRONG else status)
    assert often.status is status and reason in often.reason


@pytest.mark.slow
def test_a_winner_is_checked_over_many_launches_with_no_time_left(npu_machine, monkeypatch):
    monkeypatch.setenv("STAND_IN_TRITON", '{"loses": "tl.dot", "after": 25}')
    with pytest.raises(TuningError, match=r"launches .* differ"):
        tuner.autotune(SPEC, "ascend", time=0.1, device_python=npu_machine, store=None)


def test_a_bundle_of_format_1_runs_on_a_later_triton_and_other_cores(npu_machine):
    shutil.copy(SAMPLES / "bundle-1.zip", "old.zip")
    words = sys.executable, "-m", "measure.run", "old.zip", "--device-python", npu_machine
    status, said = run(*words, STAND_IN_CORES="24")
    assert status == 0 and "4000 us, measured" in said and "torch_npu 2.7.1" in said, said
    assert "for 20 cube cores, and this NPU has 24" in said and "ascend:910B3:24" in said


@pytest.mark.slow
def test_the_source_of_the_first_release_fails_on_a_later_triton(npu_machine):
    shutil.copy(SAMPLES / "bundle-1.zip", "old.zip")
    status, said = run(npu_machine, "old.zip")
    assert status == 1 and "unexpected keyword argument 'options'" in said


def test_a_broken_installation_is_named_once_and_blames_no_candidate(npu_machine, monkeypatch):
    said = "Failed to compile npu_utils.cpp, error: In file included from here\n" + (
        "npu_utils.cpp:9: error: 'RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE' is not a member"
    )
    monkeypatch.setenv("STAND_IN_TRITON", json.dumps({"raises": said}))
    words = "--workload", SPEC, "--target", "ascend", "--device-python", npu_machine
    done = command_here(*words, "--out", "run")
    assert done.returncode == 2 and not Path("run").exists()
    assert done.stderr.count("too old for CANN") == 1 and "triton-ascend 3.2.0" in done.stderr


@pytest.mark.slow
def test_a_bundle_the_doctor_and_fusing_name_a_broken_installation(npu_machine, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    shutil.copy(SAMPLES / "bundle-2.zip", "job.zip")
    words = sys.executable, "-m", "measure.run", "job.zip", "--device-python", npu_machine
    status, said = run(*words)
    assert status == 2 and "apt install g++" in said and not Path("job.results.jsonl").exists()
    with pytest.raises(InputError, match="CC is no-such-compiler"):
        tuner.fuse_step(torch.nn.Linear(1, 1), (torch.ones(1),), device_python=npu_machine)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("STAND_IN_BLOCKING", "1")
    carry_code(code := Path("code").absolute())
    check, _ = devices.accelerator("ascend", str(npu_machine), code)
    assert "torch_npu 2.7.1" in check.found and "each launch waits for the NPU" in check.remedy


def test_fusing_names_a_torch_npu_that_cannot_load():
    entry = "torch_npu-2.7.1.dist-info"
    shutil.copytree(ROOT / "tests" / "support" / "stand_in" / entry, Path("site", entry))
    Path("site", "torch_npu.py").write_text("raise ImportError('libhccl.so: no such file')")
    status, said = run(sys.executable, "-m", "tuner.fuse", "a.py:b", PYTHONPATH=f"site:{ROOT}")
    assert status == 2 and "source set_env.sh" in said and "Traceback" not in said


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("ImportError: libhccl.so: cannot open shared object file", "source set_env.sh"),
        ("RuntimeError: 0 active drivers ([]). There should only be one.", "source set_env.sh"),
        ("x.cxx:3: fatal error: Python.h: No such file or directory", "python3-dev"),
        ("ModuleNotFoundError: No module named 'pybind11'", "the package that has pybind11"),
        ("for the --target option: Cannot find option named 'Ascend910B4-1'!", "CANN is too old"),
        ("RuntimeError: call aclnnMatmul failed", "package of operators"),
        ("anything else", "3.2.1 with 9.0"),
    ],
)
def test_each_known_error_has_its_remedy(said, remedy):
    explained = installation.explained(f"{said}\nand more")
    assert explained.startswith(said.rstrip(".")) and remedy in explained


def test_versions_and_an_overwritten_triton_are_read_from_files(monkeypatch, tmp_path):
    files = {
        "cann/aarch64-linux/ascend_toolkit_install.info": "package_name=toolkit\nversion=9.1.0\n",
        "triton_ascend-3.2.1.dist-info/METADATA": "Name: triton-ascend\nVersion: 3.2.1\n",
        "triton_ascend-3.2.1.dist-info/RECORD": "triton/runtime/jit.py,,6\n",
        "triton/runtime/jit.py": "theirs",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.syspath_prepend(tmp_path)
    assert installation.versions().items() >= {("CANN", "9.1.0"), ("triton-ascend", "3.2.1")}
    said = "RuntimeError: 0 active drivers ([])"
    assert "overwritten" not in installation.explained(said)
    Path("triton/runtime/jit.py").write_text("the community's")
    assert "overwritten triton-ascend's files" in installation.explained(said)


def test_cores_that_are_no_number_are_refused():
    with pytest.raises(InputError, match="not a number of cube cores"):
        resolve_target("ascend:910B3:0")
