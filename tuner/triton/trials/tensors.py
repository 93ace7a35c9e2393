"""Keep the caller's tensors as they were, and compare what launches leave in them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from nltsp.ir.dtype import DType

# A larger copy is kept on the host, because the device may have no room for it.
_LARGE_BYTES = 256 << 20
_CHUNK = 1 << 24
# All ones are a NaN in every type of float.
_POISON = 255
# How far two right results may differ, by the narrowest float on their way. TF32 counts as float16.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-4, torch.float16: 8e-3, torch.bfloat16: 4e-2}
_OF_EIGHT_BITS = 0.25

Outputs = list[torch.Tensor]


@dataclass(frozen=True)
class _Guarded:
    """A tensor, the bytes around it that a kernel may reach, and a copy of those."""

    tensor: torch.Tensor
    memory: torch.Tensor
    saved: torch.Tensor
    is_read: bool
    is_written: bool


class TensorGuard:
    """Guards a call's tensors. `read` and `written` name those that the kernel is known to reach.

    None among the names stands for any of them. `narrow_types` are the floats inside the kernel.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        read: Collection[str | None],
        written: Collection[str | None],
        narrow_types: Collection[str] = (),
    ) -> None:
        real = {
            name: each.detach()
            for name, each in tensors.items()
            if each.numel() and not each.is_meta
        }
        self._devices = {each.device for each in real.values() if each.device.type != "cpu"}
        self.synchronize()
        storages = {name: each.untyped_storage().data_ptr() for name, each in real.items()}
        loaded = {storages[name] for name in real if name in read or None in read}
        self._guarded = []
        for name, tensor in real.items():
            memory, is_written = _memory_of(tensor), name in written or None in written
            # A small tensor is guarded even if the reader saw no store to it.
            if is_written or memory.numel() <= _LARGE_BYTES // 16:
                is_read = storages[name] in loaded
                self._guarded.append(_Guarded(tensor, memory, _copy(memory), is_read, is_written))
        kinds = {each.dtype for each in real.values() if each.is_floating_point()}
        kinds |= {getattr(torch, name) for name in narrow_types if DType(name).is_float}
        self._tolerance = max((_TOLERANCES.get(k, _OF_EIGHT_BITS) for k in kinds), default=0.0)

    @property
    def can_compare(self) -> bool:
        return any(each.is_written for each in self._guarded)

    def synchronize(self) -> None:
        for device in self._devices:
            getattr(torch, device.type).synchronize(device)

    def restore(self) -> None:
        for each in self._guarded:
            each.memory.copy_(each.saved)

    def restore_integers(self) -> None:
        """Restore the integers that a launch updates, because they may be places or locks."""
        for each in self._guarded:
            if each.is_read and each.is_written and not each.tensor.is_floating_point():
                each.memory.copy_(each.saved)

    def poison(self) -> None:
        """Fill what is only written with NaNs. Fresh memory often holds an earlier right result."""
        for each in self._guarded:
            if each.is_written and not each.is_read:
                each.memory.fill_(_POISON)

    def outputs(self) -> Outputs:
        """Copies of the written tensors, flat."""
        return [_copy(each.tensor).reshape(-1) for each in self._guarded if each.is_written]

    def agree(self, first: Outputs, second: Outputs) -> bool:
        pairs = zip(_chunks(first), _chunks(second), strict=True)
        return all(_are_close(one, other, self._tolerance) for one, other in pairs)


def gaps_in(outputs: Outputs) -> int:
    """How many floats are NaN or infinite, as those are that were never written."""
    floats = (chunk for chunk in _chunks(outputs) if chunk.is_floating_point())
    return sum(int((~chunk.float().isfinite()).sum()) for chunk in floats)


def _chunks(outputs: Outputs) -> list[torch.Tensor]:
    return [chunk for each in outputs for chunk in torch.split(each, _CHUNK)]


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor's whole storage, since a kernel may take a view as a mere pointer.

    Of a large storage, only the stretch that the tensor spans.
    """
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    if memory.numel() <= _LARGE_BYTES:
        return memory
    start = int(tensor.storage_offset())
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return memory[start * tensor.itemsize : (start + last + 1) * tensor.itemsize]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() * tensor.itemsize <= _LARGE_BYTES:
        try:
            return tensor.clone(memory_format=torch.contiguous_format)
        except torch.OutOfMemoryError:
            pass
    return tensor.to("cpu", copy=True)


def _are_close(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    second = second.to(first.device)
    if torch.equal(first.view(torch.uint8), second.view(torch.uint8)):
        return True
    if not (first.is_floating_point() or first.is_complex()):
        if first.itemsize > 1 or not tolerance or first.dtype is torch.bool:
            return False
        # Floats that are rounded to bytes fall on either side of an edge now and then.
        apart = (first.short() - second.short()).abs()
        return bool(apart.max() <= 1 and apart.sum() <= 0.05 * len(apart) + 1)
    if first.itemsize < 4:
        first, second = first.float(), second.float()
    # A sum's error goes with its terms, and not with what is left of them. The median stands for
    # those, because a few huge values, such as a mask's, would hide every other.
    sizes = first[:: max(len(first) >> 16, 1) | 1].abs()
    sizes = sizes[(sizes > 0) & (sizes < math.inf)]
    typical = 3 * float(sizes.median()) if len(sizes) else 0.0
    return torch.allclose(first, second, tolerance, tolerance * typical, equal_nan=True)
