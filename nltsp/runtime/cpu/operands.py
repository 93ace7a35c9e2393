"""Convert between the caller's numpy arrays or torch tensors and a kernel's plain memory."""

import sys
from collections.abc import Sequence
from ctypes import addressof, c_char
from functools import cached_property
from typing import Any

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array, Tensor, aligned_empty

_view = c_char.from_buffer


def is_torch(value: object) -> bool:
    # A caller who passes a tensor has imported torch. Nobody else needs it.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


class Operand:
    """One argument of a kernel."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.size_bytes = tensor, tensor.size_bytes
        self._shape, self._item_bytes = tensor.shape, tensor.item_bytes
        self._dtype = tensor.dtype.numpy

    def locate(self, value: Any) -> int:
        """The value's address if a kernel can use it as it is, or else 0. Every call runs this."""
        start = 0
        if type(value) is np.ndarray:
            if value.shape == self._shape and value.dtype == self._dtype:
                try:
                    start = addressof(_view(value))  # type: ignore[arg-type]
                except (TypeError, ValueError):
                    return 0
        elif is_torch(value):
            _, dtype, strided, _ = self._torch
            plain = value.dtype is dtype and value.is_cpu and value.layout is strided
            if (
                plain
                and value.shape == self._shape
                and value.is_contiguous()
                and not value.is_neg()
            ):
                start = value.data_ptr()
        return 0 if start % self._item_bytes else start

    def dense(self, value: Any) -> Array:
        """The value as a dense array: a view where that will do, and otherwise a copy."""
        return np.require(self.as_array(value), requirements=["C", "A"])

    def as_array(self, value: Any) -> Array:
        """A numpy view of the value. Raises `InputError` if its shape or type is wrong."""
        array = self._from_torch(value) if is_torch(value) else np.asarray(value)
        if array.shape != self._shape or array.dtype != self._dtype:
            raise InputError(
                f"{self.tensor.name} is {array.dtype} of shape {array.shape}, but the kernel is "
                f"for {self._dtype} of shape {self._shape}. "
                "Convert it, or tune for what you have."
            )
        return array

    def fresh(self, for_torch: bool) -> tuple[Any, int]:
        """An empty output, and its address."""
        if for_torch:
            empty, dtype, _, cpu = self._torch
            # Sizes given one by one are parsed faster than a tuple of them.
            tensor = empty(*self._shape or [()], dtype=dtype, device=cpu)
            return tensor, tensor.data_ptr()
        return aligned_empty(self._shape, self._dtype, self.size_bytes)

    @cached_property
    def _torch(self) -> tuple[Any, Any, Any, Any]:
        """What a call needs of torch, looked up once."""
        torch = sys.modules["torch"]
        return torch.empty, getattr(torch, self.tensor.dtype), torch.strided, torch.device("cpu")

    def _from_torch(self, value: Any) -> Array:
        torch = sys.modules["torch"]
        if not value.is_cpu or value.layout is not torch.strided:
            raise InputError(
                f"{self.tensor.name} is on {value.device} with the layout {value.layout}, and the "
                "kernel takes dense tensors on the CPU. Use .cpu() or .to_dense()."
            )
        plain = value.detach().resolve_neg()
        if plain.dtype is torch.bfloat16:
            return np.asarray(plain.view(torch.int16).numpy().view(DType.BFLOAT16.numpy))
        return np.asarray(plain.numpy())


def given_examples(tensors: Sequence[Tensor], given: Sequence[Any]) -> tuple[Array, ...]:
    """The arrays that a user passed as `inputs=`, checked and made dense."""
    return tuple(Operand(t).dense(value) for t, value in zip(tensors, given, strict=True))
