"""Between PyTorch's tensors and numpy's arrays. Importing this imports torch."""

from typing import Any

import numpy as np
import torch

from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array


def array_of(tensor: torch.Tensor) -> Array:
    """A tensor as a dense array, which shares the tensor's memory if it can."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if dense.dtype is torch.bfloat16:
        return dense.view(torch.int16).numpy().view(DType.BFLOAT16.numpy)
    return dense.numpy()


def as_pairs(value: Any) -> Any:
    """A complex array or tensor as floats, with a last axis of 2, or else the value itself."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "c":
        return value[..., None].view(value.real.dtype)
    is_complex = isinstance(value, torch.Tensor) and value.is_complex()
    return torch.view_as_real(value.resolve_conj()) if is_complex else value


def tensor_of(array: Array) -> torch.Tensor:
    array = np.require(array, requirements="W")
    if array.dtype.name == DType.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
