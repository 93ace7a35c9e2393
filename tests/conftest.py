import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from measure.ascend import tools
from measure.gpu.compilers import Compiler, CompilerMissingError
from measure.gpu.opencl import Worker as OpenClWorker


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_one_worker(monkeypatch):
    """Tests run side by side, and a second worker takes longer to start than it saves them."""
    monkeypatch.setattr("measure.cpu.workers._MAX_BUILDERS", 1)
    monkeypatch.setattr("measure.ascend.device._MAX_WORKERS", 1)


@pytest.fixture(scope="session")
def compiler():
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler: apt install gcc")


@pytest.fixture(scope="session")
def ascend_tools():
    try:
        return tools.find()
    except tools.ToolsUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def npu_python(ascend_tools, tmp_path):
    """A user's own Python: torch, the vendor's interpreter, no nltsp, and a stand-in NPU."""
    if ascend_tools.python != sys.executable:
        pytest.skip("needs torch under the tools' Python: make setup PYTHON=python3.11")
    stand_in = Path(__file__).parent / "support" / "stand_in"
    path = f"{stand_in}:{ascend_tools.folder}:{sysconfig.get_path('purelib')}"
    script = tmp_path / "npu-python"
    script.write_text(
        f"#!/bin/sh\nexport TRITON_INTERPRET=1 PYTHONPATH={shlex.quote(path)}\n"
        f"export STAND_IN_LOG={shlex.quote(str(tmp_path / 'workers.txt'))}\n"
        f'exec {shlex.quote(sys.executable)} -S "$@"\n'
    )
    script.chmod(0o755)
    return script


@pytest.fixture(scope="session")
def opencl():
    try:
        worker = OpenClWorker(0)
    except Exception as error:
        pytest.skip(f"needs OpenCL: apt install pocl-opencl-icd ({error})")
    # Optimising takes longer than these small kernels run.
    worker.builds = worker.builds[-1:]
    return worker


@pytest.fixture(scope="session")
def gpu_compiler():
    def find(chip):
        try:
            return Compiler.find(chip, links=True)
        except CompilerMissingError as error:
            pytest.skip(str(error))

    return find
