"""Run the checks in `inside` in processes of their own.

A process has one Triton, which either interprets or compiles, and no Triton is in our environment.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import ROOT

INSIDE = Path(__file__).with_name("inside")


@pytest.fixture
def folder(request):
    if request.param == "ascend":
        tools = request.getfixturevalue("ascend_tools")
        if tools.python != sys.executable:
            pytest.skip("needs torch under the tools' Python: make setup PYTHON=python3.11")
        return tools.folder
    if not (found := Path(sys.prefix, "triton")).is_dir():
        pytest.skip("needs Triton: make .venv/triton")
    return found


@pytest.mark.parametrize(
    ("folder", "interprets", "checks"),
    [
        ("triton", True, "kernels"),
        ("triton", True, "decorator"),
        ("triton", False, "reading"),
        ("triton", False, "learning"),
        ("triton", False, "ascend"),
        ("ascend", True, "kernels"),
        pytest.param("ascend", True, "decorator", marks=pytest.mark.slow),
        pytest.param("ascend", False, "reading", marks=pytest.mark.slow),
        pytest.param("ascend", False, "ascend", marks=pytest.mark.slow),
    ],
    indirect=["folder"],
)
def test_inside(folder, interprets, checks, tmp_path, request):
    if checks == "ascend":
        request.getfixturevalue("ascend_tools")
    words = ["-q", "--noconftest", "-p", "no:cacheprovider", "-p", "tests.support.bare"]
    variables = {"PYTHONPATH": f"{ROOT}:{folder}", "TRITON_INTERPRET": str(int(interprets))}
    variables |= {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TRITON_CACHE_DIR": str(tmp_path / "cache"),
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *words, "--basetemp=inner", INSIDE / f"{checks}.py"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
