"""The compilers, found as the tuner finds them."""

import re
import shutil
import subprocess
from pathlib import Path

from measure.ascend import tools
from measure.doctor.check import Check
from nltsp.errors import TuningError
from nltsp.ir.chips.gpu import DEFAULT_CHIPS
from nltsp.runtime.cpu.toolchain import Runtime, Toolchain


def host(folder: Path) -> tuple[Check, Runtime | None]:
    try:
        runtime = Runtime.compile(folder)
    except TuningError as error:
        return Check("cc", "none that works", str(error), needed=True), None
    return Check("cc", _named(*runtime.toolchain.command), needed=True), runtime


def for_gpu(kind: str, chip_here: str | None) -> Check:
    from nltsp.runtime.gpu.compilers import CompilerMissingError, GpuCompiler  # It needs numpy.

    name = "nvcc" if kind == "cuda" else "clang for ROCm"
    try:
        found = GpuCompiler.find(chip_here or DEFAULT_CHIPS[kind], links=bool(chip_here))
    except CompilerMissingError as error:
        return Check(name, "none", str(error))
    return Check(name, f"{_named(found.program)}, for {found.chip}")


def for_ascend() -> Check:
    try:
        return Check("Ascend tools", str(tools.find().folder))
    except tools.ToolsUnavailableError as error:
        return Check("Ascend tools", "none", str(error))


def for_boards() -> Check:
    name, toolchain = "aarch64-linux-gnu-gcc", Toolchain.for_board("aarch64")
    if not shutil.which(toolchain.command[0]):
        return Check(name, "none", "For --rpc to Arm, run: apt install gcc-aarch64-linux-gnu")
    return Check(name, _named(*toolchain.command))


def _named(*command: str) -> str:
    """Its version and its path."""
    done = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace")
    version = re.search(r"\d+\.\d+\.\d+", done.stdout)
    return f"{version[0] if version else 'of no known version'} ({shutil.which(command[0])})"
