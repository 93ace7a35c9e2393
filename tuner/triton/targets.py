"""The target of a Triton kernel: the one that is named, or that of the device."""

from __future__ import annotations

from typing import Any

import torch
import triton

from nltsp.errors import InputError, unknown
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.chips.gpu import gpu_target, has_rules
from nltsp.ir.target import Target
from tuner.triton.reading.frontend import installed_backends

# Triton's backend for each kind of target.
BACKENDS = {"cuda": "nvidia", "rocm": "amd", "ascend": "ascend"}


def named_target(name: Any) -> Target:
    kind, _, chip = "".join(str(name).lower().split()).partition(":")
    if (kind := {"hip": "rocm", "npu": "ascend"}.get(kind, kind)) not in BACKENDS:
        raise unknown("target for Triton", kind, BACKENDS)
    return ascend_target(chip or None) if kind == "ascend" else gpu_target(kind, chip or None)


def default_target() -> Target:
    """The current device's target; or with no device, the default one of this Triton."""
    if (found := _current()) is None:
        return named_target("ascend" if "ascend" in installed_backends() else "cuda")
    if found.backend == "npu":
        return ascend_target(str(found.arch))
    if found.backend not in ("cuda", "hip"):
        raise InputError(f"there is no model of the backend {found.backend!r}")
    kind, chip = ("cuda", f"sm_{found.arch}") if found.backend == "cuda" else ("rocm", found.arch)
    if not (has_rules(chip) and torch.cuda.is_available()):
        return gpu_target(kind, chip)
    part = torch.cuda.get_device_properties(torch.cuda.current_device())
    return gpu_target(kind, chip, part.name, part.multi_processor_count)


def device_name() -> str:
    """The model of the current device. Times of two models are never compared."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{found.backend}:{found.arch}" if (found := _current()) else "unknown"


def _current() -> Any:
    """Triton's description of the current device, or None if there is no device."""
    # With no NPU, triton-ascend's driver would first try to compile its launcher.
    if "ascend" in installed_backends() and not hasattr(torch, "npu"):
        return None
    try:
        return triton.runtime.driver.active.get_current_target()
    except (RuntimeError, ImportError, OSError):  # Each Triton fails in its own way.
        return None
