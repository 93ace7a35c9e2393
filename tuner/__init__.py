"""Tune tensor programs. Only the names in `__all__` are public.

Each is imported on first use, so that `--help` is quick and `load` needs neither torch nor TVM.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nltsp.errors import naming_extras

if TYPE_CHECKING:
    from tuner.artifacts.kernel import Kernel
    from tuner.artifacts.loading import load
    from tuner.artifacts.network import Network
    from tuner.integrations.relax.tune_pass import TunePass
    from tuner.session.api import autotune
    from tuner.training.api import fuse_step

__all__ = ["Kernel", "Network", "TunePass", "autotune", "fuse_step", "load"]

_HOMES = {
    "Kernel": "tuner.artifacts.kernel",
    "Network": "tuner.artifacts.network",
    "TunePass": "tuner.integrations.relax.tune_pass",
    "autotune": "tuner.session.api",
    "fuse_step": "tuner.training.api",
    "load": "tuner.artifacts.loading",
}


def __getattr__(name: str) -> Any:
    if name == "triton":  # It is not in `__all__`, because it needs Triton.
        return importlib.import_module("tuner.triton")
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    with naming_extras():
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
