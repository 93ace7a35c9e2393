"""The worker that finds a machine's GPUs, and tries its installation on one tiny kernel.

It has never run on a GPU. Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from measure.gpu.checking import MARGIN_BYTES
from measure.gpu.worker import GpuWorker
from measure.workers.carried import BUILT
from nltsp.codegen.gpu.headers import headers
from nltsp.errors import InputError, TuningError
from nltsp.ir.dtype import DType
from nltsp.outcome import Failure, Source
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.gpu.compilers import CompilerMissingError, GpuCompiler, for_the_device
from nltsp.runtime.gpu.driver import chip_of, torch_with_gpus
from nltsp.runtime.gpu.launches import TRITON_IMPORTS, comment_of
from nltsp.runtime.gpu.triton_home import TritonHome
from nltsp.runtime.plan import Call, Place, Plan

_THREADS = 64
_TINY = f"""KERNEL({_THREADS}) tiny(GLOBAL const f32 *x, GLOBAL f32 *y) {{
  y[THREAD] = 2 * x[THREAD] + 1;
}}
"""
_TINY_IN_TRITON = f"""
@triton.heuristics({{"num_warps": lambda _: 2, "num_stages": lambda _: 1}})
@triton.jit
def tiny(x, y):
    lanes = tl.arange(0, {_THREADS})
    tl.store(y + lanes, 2 * tl.load(x + lanes) + 1)
"""
_COMPILING = {
    "cuda": "nvcc needs a g++ of a version that it supports, on the PATH or in NVCC_CCBIN.",
    "rocm": "Install all of ROCm, or clang and lld of one version.",
}
_LOADING = {
    "cuda": "`nvidia-smi` shows the newest CUDA that the driver takes: put an nvcc no newer than "
    "that first on the PATH, or upgrade the driver.",
    "rocm": "Use the clang of the ROCm that this torch was built for.",
}


class GpuProbe:
    def devices(self, kind: str) -> tuple[list[str], str, str, int]:
        """The name of each GPU, the `Source` of their times, and the first one's chip and cores."""
        self._torch, self._kind = torch_with_gpus(kind), kind
        cuda = self._torch.cuda
        found = [cuda.get_device_properties(at) for at in range(cuda.device_count())]
        self._chip, cores = chip_of(found[0]), found[0].multi_processor_count
        return [each.name for each in found], Source.MEASURED.value, self._chip, cores

    def versions(self) -> dict[str, str]:
        found = {}
        with suppress(OSError):
            found["driver"] = _version_in(Path("/proc/driver/nvidia/version").read_text())
        with suppress(OSError, CompilerMissingError):
            program = GpuCompiler.find(self._chip, links=True).program
            said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
            found["nvcc" if self._kind == "cuda" else "clang"] = _version_in(said)
        return found | {"torch": str(self._torch.__version__), "Python": platform.python_version()}

    def first_kernel(self) -> None:
        source = tiny_source(self._kind, self._chip)
        try:
            built = for_the_device(source, Path(__file__).parents[2] / BUILT)
        except CompilerMissingError as error:
            raise InputError(str(error)) from error
        if isinstance(built, Failure):
            raise InputError(f"{' '.join(built.reason.split())[:500]}. {_COMPILING[self._kind]}")
        try:
            worker = GpuWorker(0)
            self._torch.cuda.synchronize()
        except RuntimeError as error:
            raise InputError(
                f"torch cannot use the GPU: {str(error).splitlines()[0]}. Install a torch that is "
                f"built for {self._chip}, and see that the GPU has memory free."
            ) from error
        try:
            _run_tiny(worker, source)
        except TuningError as error:
            raise InputError(f"{str(error).rstrip('.')}. {_LOADING[self._kind]}") from error

    def triton(self, otherwise: TritonHome | None) -> TritonHome | None:
        """This Python's Triton, or else the given one, once a kernel of it has run on the GPU."""
        if home := TritonHome.find() or otherwise:
            table = _table(self._chip).replace("\n", "\n#")
            source = f"# {table}{TRITON_IMPORTS}{_TINY_IN_TRITON}"
            compiler = replace(GpuCompiler.find(self._chip, links=True), triton=home)
            built = compiler.build(source, Path(__file__).parents[2] / BUILT)
            if isinstance(built, Failure):
                raise TuningError(built.reason)
            _run_tiny(GpuWorker(0), source)
        return home


def _table(chip: str) -> str:
    x, y = (Tensor(name, DType.FLOAT32, (_THREADS,)) for name in "xy")
    call = Call("tiny", (Place("x"), Place("y")), threads=_THREADS)
    return comment_of(Plan((x,), (y,), (call,)), chip)


def tiny_source(kind: str, chip: str) -> str:
    """The source of the tiny kernel, with the headers that every kernel has."""
    own, common = headers(kind)
    return "\n".join([_table(chip), "#ifndef __OPENCL_VERSION__", own, "#endif", common, _TINY])


def _run_tiny(worker: GpuWorker, source: str) -> None:
    x = np.arange(_THREADS, dtype=np.float32)
    arrays = {name: worker.upload(np.pad(x.view(np.uint8), MARGIN_BYTES)) for name in "xy"}
    call = worker.bind(source, arrays)
    call()
    y = worker.download(arrays["y"])[MARGIN_BYTES:-MARGIN_BYTES].view(np.float32)
    if not np.array_equal(y, 2 * x + 1):
        raise TuningError("the test kernel's result is wrong")


def _version_in(text: str) -> str:
    found = re.search(r"(?:V|version |  )(\d+\.\d+(\.\d+)?)", text)
    return found[1] if found else "of no known version"
