"""Keep a large network's weights in a temporary file while it is tuned.

They are read only when they are packed, and would otherwise double the memory that tuning needs.
"""

import ctypes
import gc
import mmap
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from nltsp.runtime.arrays import Array, as_bytes
from nltsp.scratch import naming_a_full_disk

# With fewer weights, the rest of a run needs far more memory than they do.
LARGE_BYTES = 128 << 20
_LEAST_BYTES, _FILE_BYTES = 1 << 18, 1 << 30


class FilePages(mmap.mmap):
    """A mapping whose pages can be dropped, because its file has them."""


class WeightsFile:
    """Gives read-only arrays that lie in files without a name, which end with the last array.

    The `stack` closes the files for writing.
    """

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._pages: FilePages | None = None
        self._used = 0

    def kept(self, array: Array) -> Array:
        if array.nbytes < _LEAST_BYTES or pages_of(array):
            return array
        with naming_a_full_disk():
            if self._pages is None or self._used + array.nbytes > len(self._pages):
                self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self._file.truncate(size_bytes := max(array.nbytes, _FILE_BYTES))
                self._pages = FilePages(self._file.fileno(), size_bytes, access=mmap.ACCESS_READ)
                self._used = 0
            # A write to the mapping would end the process if the disk were full.
            self._file.seek(start := self._used)
            self._file.write(as_bytes(array).data)
            self._file.flush()
        self._used += -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        return np.ndarray(array.shape, array.dtype, self._pages, start)


def pages_of(array: Array) -> FilePages | None:
    """The mapping that the array lies in, if it does."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, FilePages) else None


def forget_pages(arrays: Iterable[Array]) -> None:
    """Give back the memory that reading these weights has taken, if they lie in a file."""
    for pages in filter(None, map(pages_of, arrays)):
        pages.madvise(mmap.MADV_DONTNEED)


def give_back_freed_memory() -> None:
    """glibc keeps freed arrays of up to 32 MiB for later use, and most weights are such."""
    gc.collect()  # A graph's builder has its constants in a cycle.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
