"""The autocast that a call is under, and the regions of autocast that a step opens itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def autocast_on(kind: str) -> torch.dtype | None:
    """The type that autocast now casts to on this kind of device, or None if it is off."""
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def without_autocast(kind: str) -> Any:
    """A context for recorded operators, which have their casts already."""
    return torch.autocast(kind, enabled=False) if autocast_on(kind) else contextlib.nullcontext()


@contextlib.contextmanager
def noting_regions(kind: str) -> Iterator[list[torch.dtype | None]]:
    """Lists what `autocast_on` gives at the start of each region that is opened meanwhile.

    A region for "cpu" does nothing to an NPU, and a record on the CPU cannot tell the two apart.
    """
    regions, enter = list[torch.dtype | None](), torch.autocast.__enter__

    def noted(region: Any) -> Any:
        entered = enter(region)  # type: ignore[no-untyped-call]
        regions.append(autocast_on(kind))
        return entered

    torch.autocast.__enter__ = noted  # type: ignore[method-assign]
    try:
        yield regions
    finally:
        torch.autocast.__enter__ = enter  # type: ignore[method-assign]
