"""Tune on the CPU and in full precision, whatever modes of PyTorch the caller is in."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def in_default_modes() -> Iterator[None]:
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.autocast("cpu", enabled=False))
            # Entering a device slows every call of torch, so the usual default is left alone.
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
        yield
