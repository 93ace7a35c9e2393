"""Between PyTorch's tensors and numpy's arrays."""

import numpy as np
import torch

from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array
from tuner.importers.aten.symbols import hinted


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_order(tensor: torch.Tensor) -> list[int]:
    """A tensor's axes, from the longest stride to the shortest."""
    return sorted(range(tensor.dim()), key=lambda axis: -hinted(tensor.stride()[axis]))


def array_of(tensor: torch.Tensor) -> Array:
    """A tensor as a dense array, which shares the tensor's memory if it can."""
    dense = tensor.detach().resolve_neg().contiguous()
    if dense.dtype is torch.bfloat16:
        return dense.view(torch.int16).numpy().view(DType.BFLOAT16.numpy)
    return dense.numpy()


def tensor_of(array: Array) -> torch.Tensor:
    array = np.require(array, requirements="W")
    if array.dtype.name == DType.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
