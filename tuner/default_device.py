"""Tune on the CPU, whatever device the caller has made PyTorch's default."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def on_the_cpu() -> AbstractContextManager[Any]:
    """Entering a device slows every call of torch, so the usual default is left alone."""
    torch = sys.modules.get("torch")
    is_elsewhere = torch and torch.get_default_device().type != "cpu"
    return torch.device("cpu") if torch and is_elsewhere else nullcontext()
