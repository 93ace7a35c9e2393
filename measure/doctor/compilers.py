"""The doctor's checks of the compilers, which it finds in the same way as the tuner."""

import shutil
from pathlib import Path

from measure.doctor.check import Check
from measure.kinds import accelerator_of
from measure.versions import version_and_path
from nltsp.errors import TuningError
from nltsp.runtime.cpu.toolchain import Runtime, Toolchain


def host(folder: Path) -> tuple[Check, Runtime | None]:
    try:
        runtime = Runtime.compile(folder)
    except TuningError as error:
        return Check("cc", "none that works", str(error), needed=True), None
    return Check("cc", version_and_path(*runtime.toolchain.command), needed=True), runtime


def for_accelerator(kind: str, chip_here: str | None) -> Check:
    accelerator = accelerator_of(kind)
    try:
        return Check(accelerator.tools_name, accelerator.found_tools(chip_here))
    except accelerator.tools_error as error:
        return Check(accelerator.tools_name, "none", str(error))


def for_boards() -> Check:
    name, toolchain = "aarch64-linux-gnu-gcc", Toolchain.for_board("aarch64")
    if not shutil.which(toolchain.command[0]):
        return Check(name, "none", "For --rpc to Arm, run: apt install gcc-aarch64-linux-gnu")
    return Check(name, version_and_path(*toolchain.command))
