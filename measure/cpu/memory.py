"""The memory that a trial runs on."""

import ctypes
import mmap
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array, Tensor

_HUGE_PAGE_THRESHOLD = 4 << 20
_KEPT_BYTES = 256 << 20
_CACHE_LINE = 64
_NOISE_ELEMENTS = 1 << 16


def fenced(tensor: Tensor, offset: int = 0) -> Array:
    """An array on pages of its own, between two guard pages.

    A kernel that reads or writes out of bounds crashes here, and so never reaches a user. The array
    starts `offset` bytes into a cache line, and ends within a line of the guard page.
    """
    page, size = mmap.PAGESIZE, -(-(tensor.size_bytes + offset) // 64) * 64 - offset
    end = page + -(-size // page) * page
    memory = mmap.mmap(-1, end + page, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE_THRESHOLD and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # as numpy does for a caller's arrays
    array: Array = np.ndarray(tensor.shape, tensor.dtype.numpy, memory, end - size)
    for fence in (array.ctypes.data + size - end, array.ctypes.data + size):
        protect(fence, page, 0)
    return array


def protect(address: int, size: int, access: int) -> None:
    start = address - address % mmap.PAGESIZE
    span = ctypes.c_size_t(address + size - start)
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), span, access):
        raise OSError("mprotect failed")


class Spares:
    """A cache of fenced arrays. Candidates mostly need the same sizes, and new pages are slow."""

    def __init__(self) -> None:
        self._kept: dict[Tensor, Array] = {}

    def take(self, tensor: Tensor) -> Array:
        flat = replace(tensor, shape=(tensor.size,))
        array = self._kept[flat] = self._kept.pop(flat) if flat in self._kept else fenced(flat)
        while sum(each.size_bytes for each in self._kept) > _KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        return array


class Ring:
    """A buffer as large as a network's weights. Read in a circle, it is as cold as they are."""

    def __init__(self, size_bytes: int) -> None:
        self._values = Tensor("ring", DType.UINT16, (-(-size_bytes // 2),)).empty()
        # In any type of float these are ordinary numbers, and none of their bytes is zero.
        noise = np.random.default_rng(0).integers(1 << 16, size=_NOISE_ELEMENTS) & 0x83FF | 0x3C01
        for start in range(0, len(self._values), len(noise)):
            self._values[start : start + len(noise)] = noise[: len(self._values) - start]
        self._start, self._size, self._next = self._values.ctypes.data, size_bytes, 0

    def place(self, array: Array) -> int:
        """The next address in the ring to stand in for the array, or the array's own if unfit.

        Wide integers may be positions, which decide what a kernel does.
        """
        is_wide = array.dtype.kind in "iu" and array.itemsize > 2
        if is_wide or array.dtype == bool or array.nbytes > self._size:
            return array.ctypes.data
        offset = self._next if self._next + array.nbytes <= self._size else 0
        self._next = offset + array.nbytes + -array.nbytes % _CACHE_LINE
        return self._start + offset
