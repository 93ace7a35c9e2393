"""The system's C compiler, which links kernels."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nltsp.errors import TuningError

_REMEDY = (
    "Linking a kernel needs a C compiler with OpenMP. Install one (Debian and Ubuntu: "
    "apt install gcc; macOS: brew install gcc), and name it in CC if it is not `cc`."
)
_ELF = sys.platform == "linux"


@dataclass(frozen=True)
class Runtime:
    """`runtime.c`, as an object file and as a library of its own."""

    code: Path
    library: Path

    @staticmethod
    def compile(folder: Path) -> "Runtime":
        runtime = Runtime(folder / "runtime.o", folder / "runtime.so")
        source = Path(__file__).with_name("runtime.c")
        _cc("-O2", "-fPIC", "-fopenmp", "-c", source, "-o", runtime.code)
        runtime.link([], runtime.library, standalone=True)
        return runtime

    def link(self, objects: Sequence[Path], library: Path, standalone: bool) -> None:
        """Unless `standalone`, it works only where `self.library` is loaded globally.

        That spares the linker reading the system's libraries, which is most of its time.
        """
        if standalone or not _ELF:
            own_symbols = ["-Wl,-Bsymbolic"] * _ELF
            _cc(
                "-shared",
                "-fPIC",
                "-fopenmp",
                *own_symbols,
                self.code,
                *objects,
                "-lm",
                "-o",
                library,
            )
        else:
            _cc("-shared", "-nostdlib", *objects, "-lgcc", "-o", library)


def c_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _cc(*arguments: str | Path) -> None:
    compiler = c_compiler()
    try:
        done = subprocess.run(
            [*compiler, *arguments], capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise TuningError(f"cannot run {compiler[0]}: {error.strerror}. {_REMEDY}") from error
    if done.returncode:
        raise TuningError(f"{compiler[0]} failed: {done.stderr.strip()[-400:]}\n{_REMEDY}")
