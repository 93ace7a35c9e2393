"""The types and the layouts of traced tensors."""

import torch

from tuner.importers.aten.symbols import hinted


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_order(tensor: torch.Tensor) -> list[int]:
    """A tensor's axes, from the longest stride to the shortest."""
    return sorted(range(tensor.dim()), key=lambda axis: -hinted(tensor.stride()[axis]))
