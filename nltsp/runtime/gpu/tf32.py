"""When float32 may be multiplied as TF32: where torch's own settings allow it, and nowhere else.

Bundles carry this module, so it keeps to Python 3.10.
"""

from __future__ import annotations

import sys

SETTINGS = MATMUL, CONVOLUTION = "matmul", "convolution"
# TF32 has the ten bits of this type's fraction, and so is held to its limit on errors.
AS_EXACT_AS = "float16"
_MARK = "_tf32_"


def allows_tf32(setting: str) -> bool:
    """Whether torch now allows TF32 in a "matmul", or in a "convolution"."""
    import torch

    cudnn = torch.backends.cudnn
    owner = cudnn if setting == "convolution" and cudnn.enabled else torch.backends.cuda.matmul
    # From torch 2.9 on, `allow_tf32` raises once the newer settings have been used.
    newer = getattr(getattr(cudnn, "conv", None) if owner is cudnn else owner, "fp32_precision", "")
    return bool(newer == "tf32" if newer else owner.allow_tf32)


def is_allowed(setting: str) -> bool:
    """As `allows_tf32`, but a process that has not imported torch has torch's defaults."""
    return allows_tf32(setting) if sys.modules.get("torch") else setting == CONVOLUTION


def marked(kernel: str, setting: str) -> str:
    """The name of a kernel that uses TF32 under this setting, if there is a setting."""
    return f"{kernel}{_MARK}{setting}" if setting else kernel


def setting_of(kernel: str) -> str:
    """The setting under which the kernel of this name uses TF32, or "" if it never does."""
    return next((each for each in SETTINGS if kernel.endswith(_MARK + each)), "")
