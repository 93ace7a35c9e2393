import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from measure.doctor import compilers, devices, noise
from measure.doctor.versions import PACKAGES
from measure.workers.carried import carry_code
from tests.support.runs import ROOT, environment

TORCH_WITH_GPUS = """
from types import SimpleNamespace as Bag
__version__, version = "2.7", Bag(cuda="13.0", hip=None)
gpu = Bag(name="A pretended GPU", major=8, minor=6, multi_processor_count=20)
cuda = Bag(is_available=lambda: True, device_count=lambda: 2, get_device_properties=lambda _: gpu)
"""


def doctor(*arguments, **modules):
    """Each of `modules` is the source of one that hides the real one."""
    Path("site").mkdir(exist_ok=True)
    for name, source in modules.items():
        Path("site", f"{name}.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "-m", "measure.doctor", *arguments],
        capture_output=True,
        text=True,
        env=environment(PYTHONPATH=f"{Path('site').absolute()}:{ROOT}"),
    )
    assert not done.stderr
    return done


def installed(name, version):
    (folder := Path("site", f"{name}-{version}.dist-info")).mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def test_it_goes_on_past_broken_packages_and_gives_each_remedy(compiler):
    installed("apache_tvm_ffi", "0.1.15")
    installed("ray", "2.61.0")
    done = doctor(
        *("--json", "--device-python", sys.executable),
        tvm="import ctypes; ctypes.string_at(0)",
        tvm_ffi="",
        xgboost="raise OSError('libgomp.so.1 is missing')",
        torch=TORCH_WITH_GPUS,
        pyopencl="raise ImportError('no pyopencl')",
        ray="open('ray was imported', 'w')",
    )
    found = json.loads(done.stdout)
    sections = "devices", "compilers", "versions", "timing"
    checks = {check["name"]: check for section in sections for check in found[section]}
    assert (done.returncode, found["can_tune"]) == (1, False)
    blocking = [name for name, check in checks.items() if check["needed"] and check["remedy"]]
    assert blocking == ["apache-tvm", "apache-tvm-ffi"]
    assert "does not import" in checks["apache-tvm"]["found"]
    assert "pip install apache-tvm-ffi==0.1.14.post1" in checks["apache-tvm-ffi"]["remedy"]
    assert "libgomp.so.1 is missing" in checks["xgboost-cpu"]["found"]
    assert checks["ray"]["found"] == "2.61.0" and not Path("ray was imported").exists()
    assert checks["cuda"]["found"].startswith("2 × A pretended GPU; cuda:sm_86, 20 cores; ")
    assert checks["cuda"]["found"].endswith("a tiny kernel fails") and checks["cuda"]["remedy"]
    assert "not built for rocm" in checks["rocm"]["remedy"]
    assert "pocl-opencl-icd" in checks["opencl"]["remedy"]
    assert f"{found['noise_percent']:g}%" in checks["noise"]["found"]


@pytest.mark.slow
def test_it_needs_neither_numpy_nor_rich_to_say_so():
    done = doctor(**dict.fromkeys(["numpy", "rich"], "raise ImportError('half installed')"))
    assert done.returncode == 1 and "pip install --force-reinstall numpy" in done.stdout


@pytest.mark.slow
def test_this_machine_can_tune(compiler):
    done = doctor()
    assert done.returncode == 0 and done.stdout.endswith("Tuning for the CPU can work.\n")


def test_a_missing_compiler_blocks_and_a_missing_python_does_not(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-cc")
    check, runtime = compilers.host(tmp_path)
    assert check.blocks and "apt install gcc" in check.remedy and runtime is None
    carry_code(tmp_path)
    check, chip = devices.accelerator("cuda", "no-such-python", tmp_path)
    assert not check.blocks and "Name a Python" in check.remedy and chip is None


def test_noise_is_what_nine_pairs_of_trials_in_ten_keep_within():
    assert noise.noise_percent([100.0] * 49 + [900.0]) == 0
    assert noise.noise_percent([100.0, 125.0] * 25) == 25
    assert [bool(noise.reading(percent, 2).remedy) for percent in (1, 8, 25)] == [0, 0, 1]


def test_the_packages_and_pins_are_those_that_nltsp_declares():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {f"{p.names[0]}=={p.pin}" for p in PACKAGES if p.pin} == {
        each for each in declared if "==" in each.partition(";")[0]
    }
    for package in PACKAGES:
        assert package.extra or any(each.startswith(package.names[0]) for each in declared)
