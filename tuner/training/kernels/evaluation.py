"""Compute a part with torch on the CPU, straight from its terms. Kernels are checked against it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nltsp.ir.index import Index
from tuner.training.kernels.part import (
    DEPTH,
    PROGRAM,
    REDUCING,
    FusedKernel,
    PartAccess,
    PartTerm,
    share_of,
    strides,
)
from tuner.training.kernels.terms import ARITHMETIC

# What the caches hold, roughly.
_CHUNK = 1 << 19


def evaluate(part: FusedKernel, arrays: Sequence[Any]) -> None:
    """Fill in what it writes. `arrays` has a tensor or a number for each of its `buffers`."""
    given = dict(zip(part.buffers, map(torch.as_tensor, arrays), strict=True))
    for starts, extents in _chunks(part):
        chunk, values = _Chunk(given, starts, extents), list[Tensor]()
        for term in part.terms:
            values.append(chunk.value(term, [values[at] for at in term.args], part.inner))
        for write in part.writes:
            value = values[write.term]
            value = chunk.reduced("sum", value, part.summed) if write.partial else value
            chunk.view(write.access).copy_(value)


def _chunks(part: FusedKernel) -> Iterator[tuple[dict[str, int], dict[str, int]]]:
    """Where each starts, and its extents. A program's share is one."""
    extents = dict(part.axes) | {DEPTH: max(part.depth, 1)}
    outer = [name for name, _ in part.axes if name not in part.inner]
    if not outer or part.depth:
        yield {}, extents
        return
    name = part.shared if part.summed else max(outer[:2], key=extents.__getitem__)
    whole = extents[name]
    step = share_of(whole, part.programs) if part.summed else max(whole * _CHUNK // part.size, 1)
    for number in range(part.programs or -(-whole // step)):
        start = min(number * step, whole)
        yield {name: start % whole, PROGRAM: number}, extents | {name: min(step, whole - start)}


class _Chunk:
    """Each value has a dim for each axis, of size 1 if it does not depend on it."""

    def __init__(
        self, arrays: dict[int, Tensor], starts: dict[str, int], extents: dict[str, int]
    ) -> None:
        self._arrays, self._starts, self._extents = arrays, starts, extents

    def view(self, access: PartAccess) -> Tensor:
        array, steps = self._arrays[access.buffer], dict(strides(access.address))
        shape = [n if name in steps else 1 for name, n in self._extents.items()]
        start = array.storage_offset() + self._start(access.address)
        return array.as_strided(shape, [steps.get(name, 0) for name in self._extents], start)

    def value(self, term: PartTerm, args: list[Tensor], inner: frozenset[str]) -> Tensor:
        if term.access:
            return self.view(term.access).float()
        if term.kind in REDUCING:
            return self.reduced(term.kind, args[0], inner)
        if term.kind == "dot":
            return torch.einsum("...k,...k->...", *args).unsqueeze(-1)
        if term.args:
            return ARITHMETIC[term.kind](*args)
        value = torch.full([1] * len(self._extents), term.number + self._start(term.index))
        for name, step in strides(term.index):
            shape = [-1 if each == name else 1 for each in self._extents]
            value = value + torch.arange(self._extents[name]).view(shape) * step
        return value

    def reduced(self, kind: str, value: Tensor, over: frozenset[str]) -> Tensor:
        whole = value.expand([n if name in over else -1 for name, n in self._extents.items()])
        dims = [at for at, name in enumerate(self._extents) if name in over]
        return getattr(torch, kind)(whole, dims, keepdim=True)  # type: ignore[no-any-return]

    def _start(self, index: Index) -> int:
        return index.offset + sum(step * self._starts.get(name, 0) for name, step in strides(index))
