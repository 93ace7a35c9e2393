import compileall
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections import defaultdict
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from measure.ascend import tools
from measure.gpu.opencl import OpenClWorker
from nltsp.runtime.gpu.compilers import CompilerMissingError, GpuCompiler
from nltsp.runtime.gpu.triton_home import TritonHome
from tests.support.golden import Golden
from tests.support.warm import WarmPools


def pytest_addoption(parser):
    parser.addoption(
        "--all", action="store_true", help="also slow tests, whole sweeps and more examples"
    )
    parser.addoption("--update-golden", action="store_true", help="write tests/golden anew")


def pytest_configure(config):
    # `examples` decorates tests as they are imported, when it cannot see pytest's options.
    os.environ["NLTSP_TEST_ALL"] = "1" if config.getoption("--all") else ""


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    cases = defaultdict(count)
    left_out = [
        item
        for item in items
        if item.get_closest_marker("slow")
        or (item.get_closest_marker("sweep") and next(cases[item.function]) % 3)
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def golden(request):
    return Golden(request.config.getoption("--update-golden"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def frugally():
    """Tests run side by side, and none needs a second worker or a long race between finalists."""
    # Where Python may not cache bytecode, each worker and command would compile the packages anew.
    for package in ("nltsp", "measure", "tuner"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("measure.cpu.builders.MAX_BUILDERS", 1)
        patch.setattr("measure.ascend.device._MAX_WORKERS", 1)
        patch.setattr("measure.cpu.device._CLOSING_S", 0.1)
        # What a test has patched must neither come from the cache nor get into it.
        patch.setenv("NLTSP_CACHE_MIB", "0")
        patch.setenv("NLTSP_TRITON", "none")  # GPUs get only C, except `with_triton`.
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of a cache that is this test's own, and that starts empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("NLTSP_CACHE_MIB")
    return tmp_path / "cache" / "nltsp" / "derived"


@pytest.fixture(scope="session")
def warm_pools(tmp_path_factory):
    with closing(WarmPools(lambda: tmp_path_factory.mktemp("warm"))) as pools:
        yield pools


@pytest.fixture(scope="module")
def warm_workers(warm_pools):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("measure.cpu.builders.Pool", warm_pools)
        patch.setattr("measure.ascend.device.Pool", warm_pools)
        yield


@pytest.fixture(scope="session")
def compiler():
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler: apt install gcc")


@pytest.fixture
def builds(compiler, warm_workers, monkeypatch):
    """For tests of torch.compile. Other tests need not import its backend."""
    from tests.support.compiling import counting_builds

    return counting_builds(monkeypatch)


@pytest.fixture(scope="session")
def ascend_tools():
    try:
        return tools.find()
    except tools.ToolsUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def cheap_launches():
    """So that fusing pays even on the tiny tensors of a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tuner.training.judging.costs.KERNEL_CALL_US", 10.0)
        yield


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


@pytest.fixture
def npu_machine(npu_python):
    """As `npu_python`, but its tensors are on a pretended NPU, and its times pass for measured."""
    script = npu_python.with_name("npu-machine")
    script.write_text(npu_python.read_text().replace("TRITON_INTERPRET=1 ", ""))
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
            return GpuCompiler.find(chip, links=True)
        except CompilerMissingError as error:
            pytest.skip(str(error))

    return find


@pytest.fixture
def with_triton(monkeypatch):
    """NVIDIA's GPUs get Triton's sketches too, as they do for a user who has Triton."""
    monkeypatch.delenv("NLTSP_TRITON")
    if (home := TritonHome.find()) is None:
        pytest.skip("needs Triton: make .venv/triton")
    return home


@pytest.fixture
def gpu_python(gpu_compiler, opencl, tmp_path):
    stand_in = Path(__file__).parent / "support" / "stand_in_gpu"
    words = [gpu_compiler("sm_86").program, "-shared", "-Xcompiler=-fPIC", "-cudart=none"]
    subprocess.run([*words, stand_in / "driver.c", "-o", "libcuda.so.1"], check=True)
    folder, script = shlex.quote(str(tmp_path)), tmp_path / "gpu-python"
    script.write_text(
        f"#!/bin/sh\nexport LD_LIBRARY_PATH={folder} XDG_CACHE_HOME={folder}/cache\n"
        f"export STAND_IN_FAULT={folder}/fault\n"
        f'echo "$CUDA_VISIBLE_DEVICES" >> {folder}/visible\n'
        f"PYTHONPATH={shlex.quote(str(stand_in))}:$PYTHONPATH "
        f'exec {shlex.quote(sys.executable)} "$@"\n'
    )
    script.chmod(0o755)
    return script
