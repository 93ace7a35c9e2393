import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import nltsp
import tuner
from nltsp.ir.chips.cpu import runnable_chips
from tests.support.runs import ROOT, SAMPLES


def test_the_public_names_are_all_in_the_docs():
    manual = (ROOT / "docs" / "python.md").read_text()
    for package in (tuner, nltsp):
        for name in package.__all__:
            assert getattr(package, name) and f"{package.__name__}.{name}" in manual


def wheel_of(folder):
    """The folder's wheel, unpacked."""
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "source", ignore=ignored)
    words = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist"]
    subprocess.run([*words, Path("source", folder)], check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    return next(iter(metadata.distributions(path=["site"])))


def test_the_runtimes_wheel_needs_only_numpy_and_says_what_it_cannot_do():
    if "sse4" not in runnable_chips():
        pytest.skip("the sample is for x86-64")
    wheel = wheel_of("runtime")
    assert [each for each in wheel.requires if "extra" not in each] == ["numpy>=2.0"]
    assert (
        wheel.version == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        Path("site", folder.name).symlink_to(folder)
    source = f"""
import numpy, nltsp, tuner
print(tuner.load({str(SAMPLES / "network-2")!r})(numpy.ones((4, 6), "f4")).shape)
try:
    tuner.autotune
except nltsp.InputError as error:
    print(error)"""
    done = subprocess.run(
        [sys.executable, "-S", "-c", source], cwd="site", capture_output=True, text=True
    )
    assert done.stdout.startswith("(4, 5)\n") and "only loads and runs" in done.stdout, done.stderr


def test_the_wheel_holds_all_that_tuning_needs(compiler):
    assert wheel_of(".").entry_points.select(group="console_scripts").names == {"nltsp"}
    assert {path.name for path in Path("site").iterdir() if "-info" not in path.name} == {
        "nltsp",
        "measure",
        "tuner",
    }
    source = (
        "import sys; sys.modules |= dict.fromkeys(['torch', 'sklearn', 'xgboost'])\n"
        "import tuner; kernel = tuner.autotune('matmul:m=8,n=8,k=8', trials=1, store=None)\n"
        "print(kernel.verified, tuner.__file__)"
    )
    done = subprocess.run(
        [sys.executable, "-c", source], cwd="site", capture_output=True, text=True
    )
    assert done.stdout.split() == ["device", str(Path.cwd() / "site/tuner/__init__.py")], (
        done.stderr
    )
