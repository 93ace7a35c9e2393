"""Tensor programs as data, and the cost model over them.

Only the names in `__all__` are public. Importing this package loads neither torch nor TVM.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nltsp.errors import InputError, NltspError, TuningError

if TYPE_CHECKING:
    from nltsp.cost.plug_in import MetaScheduleModel
    from nltsp.cost.scorer import Scorer

__all__ = ["InputError", "MetaScheduleModel", "NltspError", "Scorer", "TuningError"]

_HOMES = {"MetaScheduleModel": "nltsp.cost.plug_in", "Scorer": "nltsp.cost.scorer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nltsp' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
