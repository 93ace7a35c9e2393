"""Find or install the vendor's compiler and interpreter.

They live in a folder of their own in the user's cache, and never on this process's path: they
bring another numpy and another `triton`. Only commands install them;
`python -m measure.ascend.tools` does nothing else.
"""

import fcntl
import hashlib
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from nltsp.errors import NltspError
from nltsp.files import cache_folder

# triton-ascend needs pybind11 without saying so, and its interpreter fails with numpy 2.4.
PINS = (
    "triton-ascend==3.2.0",
    "ascendnpu-ir==1.2.0",
    "pybind11==3.1.0",
    "numpy==2.0.1",
)
_PYTHON_VERSIONS = ("3.11", "3.10")


class ToolsUnavailableError(NltspError):
    """The vendor's tools cannot be used. The message says why, and what to do about it."""


@dataclass(frozen=True)
class Tools:
    python: str
    folder: Path


def find() -> Tools:
    tools = _place()
    if not tools.folder.is_dir():
        raise ToolsUnavailableError(
            "The vendor's tools are not installed. To get them, run: python -m measure.ascend.tools"
        )
    return tools


def announcement() -> str | None:
    """A message that says what `install` is about to do, or None if it has nothing to do."""
    tools = _place()
    if tools.folder.is_dir():
        return None
    return (
        f"Installing the vendor's Ascend tools, once, into {tools.folder} "
        f"(225 MB to download, 800 MB on disk): {' '.join(PINS)}"
    )


def install() -> Tools:
    """Install the tools, under a lock. Their folder appears only when it is complete."""
    tools = _place()
    draft = tools.folder.with_name(tools.folder.name + "-partial")
    try:
        tools.folder.parent.mkdir(parents=True, exist_ok=True)
        with (tools.folder.parent / "ascend-tools.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not tools.folder.is_dir():
                shutil.rmtree(draft, ignore_errors=True)
                _pip(tools.python, draft)
                draft.rename(tools.folder)
    except OSError as error:
        raise ToolsUnavailableError(
            f"The vendor's tools cannot be installed in {tools.folder.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder with 800 MB free."
        ) from error
    return tools


def _pip(python: str, folder: Path) -> None:
    command = [
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--only-binary",
        ":all:",
        "--target",
        str(folder),
    ]
    done = subprocess.run([*command, *PINS], capture_output=True, text=True, errors="replace")
    if done.returncode:
        shutil.rmtree(folder, ignore_errors=True)
        last = (done.stderr.strip().splitlines() or ["no message"])[-1]
        raise ToolsUnavailableError(
            f"pip could not install the vendor's tools ({last}). See that `{python} -m pip` can "
            "reach a package index, then run: python -m measure.ascend.tools"
        )


def _place() -> Tools:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise ToolsUnavailableError(
            "The vendor's tools exist only for Linux on x86_64 and aarch64. Tune on such a machine."
        )
    python, version = _python()
    pins = hashlib.sha256(" ".join(PINS).encode()).hexdigest()[:8]
    return Tools(python, cache_folder().absolute() / f"ascend-tools-{version}-{pins}")


def _python() -> tuple[str, str]:
    if (own := "{}.{}".format(*sys.version_info)) in _PYTHON_VERSIONS:
        return sys.executable, own
    for version in _PYTHON_VERSIONS:
        # A version manager's shim can be on the path with nothing behind it.
        found = shutil.which(f"python{version}")
        if found and subprocess.run([found, "-V"], capture_output=True).returncode == 0:
            return found, version
    raise ToolsUnavailableError(
        "The vendor's tools need Python 3.10 or 3.11. Put python3.11 on the PATH, and run again."
    )


def main() -> int:
    try:
        if message := announcement():
            print(message, file=sys.stderr, flush=True)
        print(f"The vendor's Ascend tools are in {install().folder}")
    except ToolsUnavailableError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
