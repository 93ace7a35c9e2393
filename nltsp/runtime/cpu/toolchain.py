"""The C compiler that links kernels: the system's, or a cross-compiler for a board."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nltsp.errors import InputError, TuningError

_REMEDY = (
    "Linking a kernel needs a C compiler. Install one (Debian and Ubuntu: "
    "apt install gcc; macOS: brew install gcc), and name it in CC if it is not `cc`."
)
# As in runtime.h: the most arguments that the runtime can pass to a function one by one.
MAX_SPREAD = 64
_BOARD_CC = "NLTSP_BOARD_CC"
_SOURCES = Path(__file__).parent
# The only symbols that a library shares with another, or with a program that is linked against it.
_SHARED_SYMBOLS = "{ nltsp_runtime_*; nltsp_threads; };"


def _command_in(variable: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(os.environ.get(variable, "")))
    except ValueError as error:
        raise InputError(
            f"{variable} is not a command: {error}. Correct it, or unset it."
        ) from error


@dataclass(frozen=True)
class Toolchain:
    """A C compiler's command, and the `remedy` to print if it fails.

    `triple` names the machine that it compiles for, and is empty for this machine.
    """

    command: tuple[str, ...]
    remedy: str
    triple: str = ""

    @staticmethod
    def native() -> "Toolchain":
        return Toolchain(_command_in("CC") or ("cc",), _REMEDY)

    @staticmethod
    def for_board(architecture: str) -> "Toolchain":
        triple, named = f"{architecture}-linux-gnu", _command_in(_BOARD_CC)
        if not named and (sys.platform, platform.machine()) == ("linux", architecture):
            return Toolchain.native()
        remedy = (
            f"Linking for the board needs a C compiler for {triple}. Install one "
            f"(Debian and Ubuntu: apt install gcc-{triple.replace('_', '-')}), "
            f"or name yours in {_BOARD_CC}."
        )
        return Toolchain(named or (f"{triple}-gcc",), remedy, triple)

    @property
    def writes_elf(self) -> bool:
        return bool(self.triple) or sys.platform == "linux"

    @property
    def identity(self) -> object:
        """What tells this compiler from another, and from its next version."""
        found = [Path(path).stat() for word in self.command if (path := shutil.which(word))]
        return self, [(status.st_size, status.st_mtime_ns) for status in found]

    def run(self, *arguments: str | Path) -> None:
        name = self.command[0]
        try:
            done = subprocess.run(
                [*self.command, *arguments], capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise TuningError(f"cannot run {name}: {error.strerror}. {self.remedy}") from error
        if done.returncode:
            raise TuningError(f"{name} failed: {done.stderr.strip()[-400:]}\n{self.remedy}")


@dataclass(frozen=True)
class Runtime:
    """The compiled `runtime.c`, as an object file and as a library of its own."""

    code: Path
    library: Path
    toolchain: Toolchain

    @staticmethod
    def within(folder: Path, toolchain: Toolchain) -> "Runtime":
        """The runtime that `compile` has written to this folder."""
        return Runtime(folder / "runtime.o", folder / "runtime.so", toolchain)

    @staticmethod
    def compile(folder: Path, toolchain: Toolchain | None = None) -> "Runtime":
        toolchain = toolchain or Toolchain.native()
        runtime = Runtime.within(folder, toolchain)
        runtime.code.with_suffix(".list").write_text(_SHARED_SYMBOLS)
        # TVM's own libraries have these names too, and must never get our way of launching loops.
        runtime.code.with_suffix(".map").write_text("{ local: __TVM*; };")
        toolchain.run("-O2", "-fPIC", "-c", _SOURCES / "runtime.c", "-o", runtime.code)
        runtime.link([], runtime.library, standalone=True)
        return runtime

    def link(
        self, objects: Sequence[Path], library: Path, standalone: bool, flags: Sequence[str] = ()
    ) -> None:
        """Link object files into a shared library.

        A library that is not `standalone` works only where `self.library` is loaded globally. It
        links much faster, because the linker need not read the system's libraries. `flags` are for
        any C sources among the objects of a standalone library.
        """
        cc, is_elf = self.toolchain.run, self.toolchain.writes_elf
        if standalone or not is_elf:
            shared = []
            if is_elf:
                shared += ["-Xlinker", f"--dynamic-list={self.code.with_suffix('.list')}"]
            if is_elf and library != self.library:
                shared += ["-Xlinker", f"--version-script={self.code.with_suffix('.map')}"]
            options = ["-shared", "-fPIC", "-pthread", f"-I{_SOURCES}", *shared]
            cc(*options, *flags, self.code, *objects, "-lm", "-o", library)
        else:
            cc("-shared", "-nostdlib", *objects, "-lgcc", "-o", library)
