"""The tiny kernel that tries a GPU's installation before any candidate."""

from pathlib import Path

import pytest

from measure.doctor import devices
from measure.gpu.probe import tiny_source
from measure.workers.carried import carry_code
from nltsp.runtime.gpu.compilers import GpuBinary
from tests.support.runs import command_here


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [
        ("STAND_IN_OLD_DRIVER", "an nvcc no newer than"),
        pytest.param("NVCC_CCBIN", "nvcc needs a g++", marks=pytest.mark.slow),
    ],
)
def test_a_broken_installation_blames_no_candidate(variable, remedy, gpu_python, monkeypatch):
    monkeypatch.setenv(variable, "/no/such/thing")
    words = "--workload", "matmul:m=8,n=8,k=8", "--target", "cuda", "--device-python", gpu_python
    done = command_here(*words, "--out", "run")
    assert done.returncode == 2 and not Path("run").exists()
    assert done.stderr.count(remedy) == 1 and "(It has nvcc 1" in done.stderr


@pytest.mark.slow
def test_the_doctor_runs_it_and_gives_the_versions(gpu_python):
    carry_code(code := Path("code").absolute())
    check, chip = devices.accelerator("cuda", str(gpu_python), code)
    assert (check.remedy, chip) == ("", "sm_86") and "a tiny kernel runs" in check.found


def test_it_compiles_for_amd_too(gpu_compiler, tmp_path):
    assert isinstance(
        gpu_compiler("gfx90a").build(tiny_source("rocm", "gfx90a"), tmp_path), GpuBinary
    )
