"""The memory of a decoder's caches, which lets a call extend the past that the last call gave.

A cache lies token by token, with room for more, so the past is the start of the present. A caller
sees views of it. Only the latest views are extended in place. Any other past is copied, so a past
may be used twice, and no array that a caller holds ever changes.
"""

import mmap
import operator
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from nltsp.errors import InputError, byte_size
from nltsp.runtime.arrays import Array
from nltsp.runtime.cpu.operands import Operand, is_torch
from nltsp.runtime.input_sizes import Shape
from nltsp.runtime.plan import Cache, Plan

# Pages take no memory until they are written, but a system may refuse to promise very many.
_MAX_RESERVED_BYTES = 4 << 30


@dataclass
class CacheMemory:
    """A group's caches, as caches × tokens × the rest.

    It holds the latest presents, but the `first` only weakly. It is let go when that one is.
    """

    whole: Any
    addresses: list[int]
    first: weakref.ref[Any] | None = None
    others: Sequence[Any] = ()


class CacheGroup:
    """Caches of one shape. `pasts` and `presents` are their places among inputs and outputs."""

    def __init__(self, plan: Plan, caches: Sequence[Cache]) -> None:
        inputs, outputs = ([t.name for t in some] for some in (plan.inputs, plan.outputs))
        self.pasts = [inputs.index(cache.past) for cache in caches]
        self.presents = [outputs.index(cache.present) for cache in caches]
        self.names, self.axis = [cache.present for cache in caches], caches[0].axis
        self._inputs, present = (
            [plan.inputs[at] for at in self.pasts],
            plan.outputs[self.presents[0]],
        )
        self.tokens, self._dtype = present.shape[self.axis], present.dtype
        self._most = plan.ranges.largest(self.tokens)
        rest = [*range(2, len(present.shape) + 1)]
        self._order = (0, *rest[: self.axis], 1, *rest[self.axis :])
        self._latest, self._spare = dict[int, CacheMemory](), deque[mmap.mmap](maxlen=1)

    @staticmethod
    def of(plan: Plan) -> list["CacheGroup"]:
        shapes = {t.name: (t.dtype, t.shape) for t in plan.inputs + plan.outputs}
        groups = defaultdict[object, list[Cache]](list)
        for cache in plan.caches:
            groups[shapes[cache.past], shapes[cache.present], cache.axis].append(cache)
        return [CacheGroup(plan, caches) for caches in groups.values()]

    def take(self, pasts: Sequence[Any], shape: Shape, tokens: int, for_torch: bool) -> CacheMemory:
        """Memory that starts with the pasts, has room for the tokens, and is no other call's."""
        memory = self._latest.pop(id(pasts[0]), None)
        if memory and memory.whole.shape[1] >= tokens and _are_latest(memory, pasts, for_torch):
            return memory
        rest = shape[: self.axis] + shape[self.axis + 1 :]
        whole = self._reserved(rest, tokens)
        for tensor, past, own in zip(self._inputs, pasts, whole, strict=True):
            array = Operand(replace(tensor, shape=shape)).as_array(past)
            own[: shape[self.axis]] = np.moveaxis(array, self.axis, 0)
        addresses = [own.ctypes.data for own in whole]
        if for_torch:
            torch = sys.modules["torch"]
            with torch.inference_mode(False):
                whole = torch.from_numpy(whole.view(f"i{whole.itemsize}"))
                whole = whole.view(getattr(torch, self._dtype))
        return CacheMemory(whole, addresses)

    def views(self, memory: CacheMemory, tokens: int) -> list[Any]:
        """The first tokens of each cache, in the caller's order of the axes."""
        some = memory.whole[:, :tokens]
        if isinstance(some, np.ndarray):
            return [*some.transpose(self._order)]
        return [*map(some.permute(self._order).__getitem__, range(len(some)))]

    def offer(self, memory: CacheMemory, views: Sequence[Any]) -> None:
        """Let the next call that gets these views extend them."""
        key, latest = id(views[0]), self._latest
        memory.first = weakref.ref(views[0], lambda _: latest.pop(key, None))
        memory.others, latest[key] = views[1:], memory

    def _reserved(self, rest: Shape, tokens: int) -> Array:
        dtype, count = self._dtype.numpy, len(self.pasts)
        token_bytes = count * prod(rest) * dtype.itemsize
        room = min(self._most, _MAX_RESERVED_BYTES // max(token_bytes, 1))
        room = room if room >= tokens else 2 * tokens
        size_bytes = max(room * token_bytes, 1)
        try:
            pages = self._spare.pop()
        except IndexError:
            pages = None
        if pages is None or len(pages) != size_bytes:
            try:
                pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
            except (OSError, OverflowError):
                raise InputError(
                    f"a cache of {tokens} tokens needs {byte_size(size_bytes)} of memory, which "
                    "cannot be had. Give fewer tokens, or a part of the batch."
                ) from None
        whole = np.ndarray((count, room, *rest), dtype, pages)
        # New pages are slow to touch, and a beam search needs a copy for each token.
        weakref.finalize(whole, self._spare.append, pages).atexit = False
        return whole


def _are_latest(memory: CacheMemory, pasts: Sequence[Any], for_torch: bool) -> bool:
    if not all(map(operator.is_, memory.others, pasts[1:])):
        return False
    if not is_torch(pasts[0]):
        return not for_torch
    # A tensor can be given other memory, and stay the same object.
    return for_torch and [past.data_ptr() for past in pasts] == memory.addresses
