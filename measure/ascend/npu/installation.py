"""The versions of this Python's Ascend software, and what to do when they do not work together.

Bundles carry this module, so it keeps to the standard library of Python 3.10.
"""

from __future__ import annotations

import os
import platform
import re
import shutil
import traceback
from importlib import metadata
from pathlib import Path

_PAIRS = "triton-ascend 3.2.0 goes with CANN 8.5, 3.2.1 with 9.0, and 3.2.2 with 9.1"
_SOURCE = "Run `source set_env.sh` in CANN's folder, which is usually under /usr/local/Ascend."
_INSTALL = "pip uninstall triton triton-ascend, and then install triton-ascend"
_COMPILER = "Install one, as with: apt install g++"
# A pattern of an error message, and its remedy. The first pattern that matches is used.
_REMEDIES = {
    r"RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE": f"This triton-ascend is too old for CANN: {_PAIRS}.",
    r"Python\.h": "Install this Python's headers, as with: apt install python3-dev",
    r"No module named 'torch(_npu)?'": "Install torch and torch_npu of the same version, and "
    "source CANN's set_env.sh.",
    r"No module named 'triton'": f"Install triton-ascend: {_PAIRS}.",
    r"No module named '(?!triton)(\w+)'": r"Install the package that has \1 in that Python.",
    r"lib(hccl|ascendcl|runtime)\.so|set_env\.sh|ASCEND_HOME_PATH|\b0 active drivers": _SOURCE,
    r"Failed to find C\+\+ compiler": _COMPILER,
    r"\.triton/cache.*(undefined symbol|invalid ELF|file too short)": "Triton's cache is stale. "
    "Delete ~/.triton/cache.",
    r"undefined symbol": "Install torch and torch_npu of the same version, made for this CANN.",
    r"Cannot find option named|Unknown command line argument": "This CANN is too old for "
    f"triton-ascend: {_PAIRS}.",
    r"\baclnn\w+": "Install CANN's package of operators (kernels) for this chip.",
}
_OTHERWISE = f"Check `npu-smi info`, and that the versions belong together: {_PAIRS}."


def versions() -> dict[str, str]:
    """The versions that are found, with no import, so that a broken package still shows one."""
    home = Path(os.environ.get("ASCEND_HOME_PATH", os.devnull))
    found = {
        "CANN": _version_in(*sorted(home.glob("*-linux/ascend_*_install.info"), reverse=True)),
        "driver": _version_in(Path("/usr/local/Ascend/driver/version.info")),
        **{name: _installed(name) for name in ("triton-ascend", "torch_npu", "torch")},
        "Python": platform.python_version(),
    }
    return {name: version for name, version in found.items() if version}


def lacking() -> str:
    """A message if the C++ compiler is missing, or else "".

    Triton's cache can let the first kernel run without a compiler, but later kernels need one.
    """
    named = os.environ.get("CC")
    if not any(map(shutil.which, [named] if named else ["clang++", "g++"])):
        cause = f"CC is {named}, which is not found" if named else "there is no g++ or clang++"
        return f"Triton builds its launchers with a C++ compiler, and {cause}. {_COMPILER}"
    return ""


def explained(error: BaseException | str) -> str:
    """The most informative line of an error, followed by the remedy."""
    lines = [line.strip() for line in _said(error).splitlines() if line.strip()]
    telling = [line for line in lines if re.search(r"\berror: \S", line)] or lines
    cause, remedy = telling[0], _OTHERWISE
    for pattern, advice in _REMEDIES.items():
        if found := next(filter(None, (re.search(pattern, line) for line in lines)), None):
            cause, remedy = found.string, found.expand(advice)
            break
    if not re.search(r"\btorch(_npu)?'|\.so\b", cause) and (other := _other_triton()):
        remedy = f"{other}. Run {_INSTALL} last."
    return f"{cause[:400].rstrip('.')}. {remedy}"


def _said(error: BaseException | str | None) -> str:
    """The messages of an error and of its causes, the first cause first."""
    if not isinstance(error, BaseException):
        return error or ""
    return _said(error.__cause__) + "".join(traceback.format_exception_only(error))


def _other_triton() -> str:
    """A message if another Triton is in triton-ascend's place, or else "".

    Both packages install as `triton`, and the later one overwrites the other's files.
    """
    if not _installed("triton-ascend"):
        return "This is the community's Triton" if _installed("triton") else ""
    for file in metadata.files("triton-ascend") or ():
        if str(file) in ("triton/runtime/jit.py", "triton/_C/libtriton.so"):
            path = Path(str(file.locate()))
            if not path.exists() or file.size not in (None, path.stat().st_size):
                return "Another Triton has overwritten triton-ascend's files, or removed them"
    return ""


def _installed(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""


def _version_in(*files: Path) -> str:
    texts = (file.read_text(errors="replace") for file in files if os.access(file, os.R_OK))
    return next((v for text in texts for v in re.findall(r"(?im)^version=(\S+)", text)), "")
