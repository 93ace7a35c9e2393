"""Find a Triton that compiles for NVIDIA's GPUs, without importing it.

Triton and TVM each bring an LLVM, and crash in one process. So only other processes import it.
Bundles carry this module, so it keeps to the standard library of Python 3.10.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nltsp.errors import InputError

VARIABLE, NONE = "NLTSP_TRITON", "none"
HOW_TO_GET = (
    "Install Triton 3.4 or later with: pip install --no-deps --target FOLDER triton, and set "
    f"{VARIABLE} to that folder"
)
# The first release with `tl.make_tensor_descriptor`.
_OLDEST = 3, 4


@dataclass(frozen=True)
class TritonHome:
    """The `folder` that holds the package `triton`, and the Python that it is built for."""

    python: str
    folder: str
    version: str

    @staticmethod
    def find() -> TritonHome | None:
        """The Triton that NLTSP_TRITON names, or this Python's, or `triton` in its environment."""
        if (named := os.environ.get(VARIABLE, "")).lower() == NONE:
            return None
        if named:
            if found := _home_in(Path(named).expanduser()):
                return found
            raise InputError(
                f"{VARIABLE} names {named}, which holds no Triton for NVIDIA's GPUs that is new "
                f"enough. {HOW_TO_GET}, or set it to {NONE}."
            )
        folders = [Path(sys.prefix, "triton")]
        with suppress(ValueError):  # It is raised for a module that is blocked.
            if (spec := importlib.util.find_spec("triton")) and spec.origin:
                folders.insert(0, Path(spec.origin).parents[1])
        return next(filter(None, map(_home_in, folders)), None)


def _home_in(folder: Path) -> TritonHome | None:
    if not (folder / "triton/backends/nvidia/compiler.py").is_file():
        return None
    text = (folder / "triton/__init__.py").read_text(encoding="utf-8")
    found = re.search(r"__version__ = ['\"]((\d+)\.(\d+)[^'\"]*)", text)
    if not found or (int(found[2]), int(found[3])) < _OLDEST:
        return None
    return TritonHome(sys.executable, str(folder.absolute()), found[1])
