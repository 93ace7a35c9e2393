"""See any change to the bytes of some tensors.

PyTorch's version counters miss fused optimizers, `.data`, numpy's views and inference mode. So all
the bytes are read, and compared with their digests (`digest.c`).
"""

import functools
import secrets
import struct
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nltsp.cache.entries import users_cache
from nltsp.ir.chips.cpu import host_flags
from nltsp.ir.target import Target
from nltsp.runtime.cpu.library import open_library
from nltsp.runtime.cpu.toolchain import Runtime, Toolchain
from nltsp.scratch import scratch_folder

# As in digest.c.
_BLOCK_BYTES, _KEY_BYTES, _SUMS = 32 << 10, 16 << 10, 8


class WeightWatch:
    """The contents of a graph's inputs at some positions. It does not keep the tensors alive."""

    def __init__(self, inputs: Sequence[Any], positions: Iterable[int], target: Target) -> None:
        self._positions = [*positions]
        if not self._positions:
            return
        sizes = np.array([_span_bytes(inputs[at]) for at in self._positions], np.int64)
        firsts = np.cumsum([0, *-(-sizes // _BLOCK_BYTES)], dtype=np.int64)
        keys = np.frombuffer(secrets.token_bytes(_KEY_BYTES), np.uint32)
        self._arrays = sizes, firsts, keys, np.empty((firsts[-1], _SUMS), np.uint64)
        self._table = struct.pack("q4P", len(sizes), *(a.ctypes.data for a in self._arrays))
        self._pack = struct.Struct(f"{len(sizes)}P").pack
        self._digest = _digest_function(target)
        self._digest(self._table, self._pack(*addresses_of(inputs, self._positions)), 1)

    def changed(self, inputs: Sequence[Any]) -> int | None:
        """The position of a tensor that differs now. Its shape and strides must be as they were."""
        if not self._positions:
            return None
        found = self._digest(self._table, self._pack(*addresses_of(inputs, self._positions)), 0)
        return None if found < 0 else self._positions[found]


def addresses_of(inputs: Sequence[Any], positions: Sequence[int]) -> list[int]:
    return [inputs[at].data_ptr() for at in positions]


def _span_bytes(tensor: Tensor) -> int:
    """From the tensor's first element to its last, with any gaps."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


@functools.cache
def _digest_function(target: Target) -> Callable[..., int]:
    def compiled() -> bytes:
        with scratch_folder() as folder:
            runtime, library = Runtime.compile(folder), folder / "digest.so"
            source = Path(__file__).with_name("digest.c")
            runtime.link([source], library, standalone=True, flags=("-O3", "-march=native"))
            return library.read_bytes()

    # Machines with other instructions may share the cache.
    key = "digest", Toolchain.native().identity, host_flags()
    handle = open_library(users_cache().kept(key, compiled) if key[-1] else compiled(), target)
    handle.share_torchs_threads(True)
    return handle.function("nltsp_digest", 3)
