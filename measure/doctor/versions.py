"""The doctor's checks of Python packages.

Each package is imported in a process of its own, because a broken one may crash the process.
"""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from measure.doctor.check import Diagnosis

_IMPORT_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Package:
    """A package that nltsp uses, which is installed under one of `names`.

    A package with no `module` is never imported. `use` names the feature that needs it, and is
    empty if tuning for the CPU needs it.
    """

    names: tuple[str, ...]
    module: str = ""
    use: str = ""
    pin: str = ""
    extra: str = ""

    @property
    def install_line(self) -> str:
        if self.extra:
            return f"pip install '.[{self.extra}]' in a clone of nltsp"
        return f"pip install {self.names[0]}{'==' + self.pin if self.pin else ''}"


PACKAGES = (
    Package(("apache-tvm",), "tvm", pin="0.27.0.post1"),
    Package(("apache-tvm-ffi",), "tvm_ffi", pin="0.1.14.post1"),
    Package(("torch",), "torch", ".pt2 files, torch.compile, GPUs and NPUs", extra="torch"),
    Package(("numpy",), "numpy"),
    Package(("psutil",), "psutil"),
    Package(("threadpoolctl",), "threadpoolctl"),
    Package(("rich",), "rich"),
    Package(("jinja2",), "jinja2"),
    Package(("matplotlib",), "matplotlib", "the report's charts"),
    Package(("ml_dtypes",), "ml_dtypes", "bfloat16"),
    Package(("scikit-learn",), use="nltsp train", extra="train"),
    Package(("xgboost-cpu", "xgboost"), "xgboost", "--kind xgboost", extra="train"),
    Package(("onnx",), use=".onnx files"),
    Package(("onnxruntime",), use=".onnx files"),
    Package(("ray",), use="--cluster", extra="ray"),
)


def versions() -> list[Diagnosis]:
    here = Path(__file__).parents[2]
    with ThreadPoolExecutor() as pool:
        return [
            Diagnosis("Python", f"{platform.python_version()} ({sys.executable})"),
            Diagnosis("nltsp", f"{_version('nltsp') or 'not installed'} (running from {here})"),
            *pool.map(_check, PACKAGES),
        ]


def _check(package: Package) -> Diagnosis:
    version = next(filter(None, map(_version, package.names)), "")
    fault = _import_fault(package.module) if package.module else ""
    purpose = f"For {package.use}, run" if package.use else "Run"
    found, remedy = version or "imports, of no known version", f"{purpose}: {package.install_line}"
    if not version and (fault or not package.module):
        found = "not installed"
    elif package.pin and version != package.pin:
        found += f", where nltsp works only with {package.pin}"
    elif fault:
        found += f", but it does not import: {fault}"
        remedy = remedy.replace("pip install", "pip install --force-reinstall")
    else:
        remedy = ""
    return Diagnosis(package.names[0], found, remedy, needed=not package.use)


def _version(name: str) -> str:
    try:
        return metadata.version(name) or ""
    except metadata.PackageNotFoundError:
        return ""


def _import_fault(module: str) -> str:
    """The error from importing a module, or "" if it imports.

    torch, sklearn and pandas are hidden, because other packages spend most of their import time on
    them if they are there.
    """
    hidden = {"torch", "sklearn", "pandas"} - {module}
    source = f"import os, sys; sys.modules |= dict.fromkeys({hidden}); import {module}; os._exit(0)"
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", source],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_IMPORT_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return f"it hangs for over {_IMPORT_TIMEOUT_S:g} s"
    if not done.returncode:
        return ""
    return (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1][:300]
