"""The doctor's checks of the compilers, which it finds in the same way as the tuner."""

import shutil
from pathlib import Path

from measure.doctor.check import Diagnosis
from measure.kinds import accelerator_of
from measure.versions import version_and_path
from nltsp.errors import TuningError
from nltsp.runtime.cpu.toolchain import Runtime, Toolchain


def host(folder: Path) -> tuple[Diagnosis, Runtime | None]:
    try:
        runtime = Runtime.compile(folder)
    except TuningError as error:
        return Diagnosis("cc", "none that works", str(error), needed=True), None
    return Diagnosis("cc", version_and_path(*runtime.toolchain.command), needed=True), runtime


def for_accelerator(kind: str, chip_here: str | None) -> Diagnosis:
    accelerator = accelerator_of(kind)
    try:
        return Diagnosis(accelerator.tools_name, accelerator.found_tools(chip_here))
    except accelerator.tools_error as error:
        return Diagnosis(accelerator.tools_name, "none", str(error))


def for_boards() -> Diagnosis:
    name, toolchain = "aarch64-linux-gnu-gcc", Toolchain.for_board("aarch64")
    if not shutil.which(toolchain.command[0]):
        return Diagnosis(name, "none", "For --rpc to Arm, run: apt install gcc-aarch64-linux-gnu")
    return Diagnosis(name, version_and_path(*toolchain.command))
