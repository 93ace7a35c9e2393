"""Tune a user's own Triton kernel. This needs their Triton and torch, and no TVM."""

from tuner.triton.api import autotune, rank

__all__ = ["autotune", "rank"]
