"""A network's file of weights. It is mapped, so that processes share it."""

import mmap
import os
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.plan import Call, Place, Plan

# Smaller weights are read, because sharing them would save less than `guarding` a call costs.
_LEAST_MAPPED_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20


class StoredWeights:
    """The `array` of an open file's bytes, which should have this size and checksum."""

    def __init__(self, file: BufferedReader, size_bytes: int, crc32: int) -> None:
        self._name, self._sums = os.fspath(file.name), (size_bytes, crc32)
        self._descriptor: int | None = None
        self._checked_ns: int | None = None
        found_bytes = os.fstat(file.fileno()).st_size
        if found_bytes < _LEAST_MAPPED_BYTES:
            self.array = Tensor("", DType.UINT8, (found_bytes,)).empty()
            file.readinto(self.array.data)
            return
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        pages = mmap.mmap(file.fileno(), found_bytes, access=mmap.ACCESS_READ)
        self.array = np.frombuffer(pages, np.uint8)

    def is_intact(self) -> bool:
        """Whether the bytes are right. A program that copies onto the file changes a mapping."""
        status = None if self._descriptor is None else os.fstat(self._descriptor)
        if status and status.st_size != self.array.size:
            return False
        if status and status.st_ctime_ns == self._checked_ns:
            return True
        if (self.array.size, zlib.crc32(self.array.data)) != self._sums:
            return False
        self._checked_ns = status.st_ctime_ns if status else None
        return True

    def check(self) -> None:
        if not self.is_intact():
            raise InputError(
                f"{self._name} has been overwritten since it was loaded. Load the network again, "
                "and replace such a file by renaming another onto it."
            )

    def guarding(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a call so that it raises `InputError` if the mapped file has been overwritten."""

        def guarded(*inputs: Any, out: Any = None) -> Any:
            self.check()
            results = call(*inputs, out=out)
            self.check()
            return results

        return call if self._descriptor is None else guarded


def sums_of(path: Path) -> tuple[int, int]:
    """A file's size and checksum."""
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc32 = zlib.crc32(chunk, crc32)
        return file.tell(), crc32


def shared(networks: Sequence[tuple[Plan, Array]]) -> tuple[list[Plan], list[Array]]:
    """Merge the networks' weights into one block. Returns the adjusted plans, and its pieces.

    The first network keeps its offsets. A tensor that several have packed alike is stored once.
    """
    if not networks:
        return [], []
    (first, weights), *others = networks
    plans, pieces, size_bytes = [first], [weights], weights.size
    known = dict[tuple[int, int], tuple[int, Array]]()
    for start, piece in _tensors(first, weights, networks) if others else ():
        known[piece.size, zlib.crc32(piece.data)] = start, piece
    for plan, weights in others:
        starts = {weights.size: 0}
        for start, piece in _tensors(plan, weights, networks):
            there = known.get(key := (piece.size, zlib.crc32(piece.data)))
            if there is None or not np.array_equal(there[1], piece):
                known[key] = there = size_bytes, piece
                pieces.append(piece)
                size_bytes += piece.size
            starts[start] = there[0]
        name = plan.weights[0].name
        plans.append(replace(plan, calls=tuple(_moved(c, name, starts) for c in plan.calls)))
    return plans, pieces


def _tensors(
    plan: Plan, weights: Array, networks: Sequence[tuple[Plan, Array]]
) -> list[tuple[int, Array]]:
    """Each of a plan's tensors, with its offset in weights that other `networks` may use too.

    Every call takes whole tensors, so a tensor ends where the next one starts.
    """
    edges = {weights.size}.union(*(_starts(each) for each, own in networks if own is weights))
    starts = _starts(plan)
    return [
        (start, weights[start:end]) for start, end in pairwise(sorted(edges)) if start in starts
    ]


def _starts(plan: Plan) -> set[int]:
    places = (place for call in plan.calls for place in call.arguments)
    return {offset for array, offset in places if array == plan.weights[0].name}


def _moved(call: Call, array: str, starts: dict[int, int]) -> Call:
    places = (Place(array, starts[p.offset]) if p.array == array else p for p in call.arguments)
    return replace(call, arguments=tuple(places))
