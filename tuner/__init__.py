"""Tune tensor programs. Only the names in `__all__` are public.

Each is imported on first use, so that `--help` is quick and `load` needs neither torch nor TVM.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuner.api import autotune
    from tuner.fusion.api import fuse_step
    from tuner.kernel import Kernel
    from tuner.loading import load
    from tuner.network.network import Network
    from tuner.tune_pass import TunePass

__all__ = ["Kernel", "Network", "TunePass", "autotune", "fuse_step", "load"]

_HOMES = {
    "Kernel": "tuner.kernel",
    "Network": "tuner.network.network",
    "TunePass": "tuner.tune_pass",
    "autotune": "tuner.api",
    "fuse_step": "tuner.fusion.api",
    "load": "tuner.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
