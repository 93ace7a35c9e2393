"""The type and shape of an array, and arrays to match."""

from __future__ import annotations

import ctypes
import importlib
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nltsp.ir.expression import ITEM_BYTES, Buffer

Array = NDArray[Any]
_CACHE_LINE = 64


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        # It teaches numpy the name, and takes a second to import.
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def aligned_empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], size_bytes: int
) -> tuple[Array, int]:
    """An array that starts on a cache line, where vector stores are fastest, and its address."""
    raw = np.empty(size_bytes + _CACHE_LINE, np.uint8)
    # `raw.ctypes.data` takes three times as long, and this is on the path of every call.
    start = ctypes.addressof(ctypes.c_char.from_buffer(raw))  # type: ignore[arg-type]
    skip = -start % _CACHE_LINE
    return np.ndarray(shape, dtype, raw, skip), start + skip


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(buffer: Buffer) -> Tensor:
        return Tensor(buffer.name, buffer.dtype, tuple(map(int, buffer.shape)))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def size_bytes(self) -> int:
        return self.size * self.item_bytes

    def check(self) -> None:
        """Raise `ValueError` if one that was read from a file cannot be an array."""
        if self.dtype not in ITEM_BYTES or len(self.shape) > 64 or min(self.shape, default=0) < 0:
            raise ValueError(f"its array {self.name!r:.40} has an impossible dtype or shape")

    def empty(self) -> Array:
        return aligned_empty(self.shape, numpy_dtype(self.dtype), self.size_bytes)[0]
