"""Describe an array by its name, type and shape, and allocate arrays that are aligned."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.sizes import Point, size_of, value_at, varies
from nltsp.ir.values.nodes import Buffer, Typed

Array = NDArray[Any]
_CACHE_LINE = 64


def aligned_empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], size_bytes: int
) -> tuple[Array, int]:
    """An empty array and its address. It starts on a cache line, where stores are fastest."""
    raw = np.empty(size_bytes + _CACHE_LINE, np.uint8)
    # `raw.ctypes.data` takes three times as long, and this is on the path of every call.
    start = ctypes.addressof(ctypes.c_char.from_buffer(raw))  # type: ignore[arg-type]
    skip = -start % _CACHE_LINE
    return np.ndarray(shape, dtype, raw, skip), start + skip


def as_bytes(array: Array) -> Array:
    """The array's elements in order, as bytes. It is a view if the array is dense."""
    return np.ravel(array).view(np.uint8)


@dataclass(frozen=True)
class Tensor(Typed):
    """The description of a dense array, without its data. An extent may be a `Size`."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    @staticmethod
    def of(buffer: Buffer) -> Tensor:
        return Tensor(buffer.name, buffer.dtype, tuple(map(size_of, buffer.shape)))

    def at(self, point: Point) -> Tensor:
        return Tensor(self.name, self.dtype, tuple(value_at(n, point) for n in self.shape))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return self.dtype.item_bytes

    @property
    def size_bytes(self) -> int:
        return self.dtype.size_bytes(self.size)

    def check(self) -> None:
        """Raise `ValueError` if this tensor, as read from a file, describes no possible array."""
        is_negative = any(not varies(extent) and extent < 0 for extent in self.shape)
        if self.dtype not in KERNEL_TYPES or len(self.shape) > 64 or is_negative:
            raise ValueError(f"its array {self.name!r:.40} has an impossible dtype or shape")

    def empty(self) -> Array:
        return aligned_empty(self.shape, self.dtype.numpy, self.size_bytes)[0]

    def zeros(self) -> Array:
        """Unlike an empty array that is filled, its pages are not touched until they are used."""
        raw = np.zeros(self.size_bytes + _CACHE_LINE, np.uint8)
        return np.ndarray(self.shape, self.dtype.numpy, raw, -raw.ctypes.data % _CACHE_LINE)
