"""Between PyTorch's tensors and numpy's arrays. Importing this imports torch."""

import numpy as np
import torch

from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array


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
