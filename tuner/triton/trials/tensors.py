"""Keep the caller's tensors as they were, and compare what launches leave in them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tuner.triton.reading.launch import span_of
from tuner.triton.reading.trace import ArrayUse

# A larger copy is kept on the host, because the device may have no room for it.
_LARGE_BYTES = 256 << 20
_SMALL_BYTES = 16 << 20
_CHUNK, _MANY = 1 << 24, 64
# All ones are a NaN in every type of float.
_POISON = 255
# How far two right results may differ, by the spacing of the narrowest float on their way.
_TOLERANCES = {2.0**-52: 1e-9, 2.0**-23: 3e-4, 2.0**-17: 1.5e-3, 2.0**-10: 8e-3, 2.0**-7: 4e-2}
_TOLERANCES |= {math.inf: 0.25}

Outputs = list[torch.Tensor]


@dataclass(frozen=True)
class _SavedTensor:
    """A tensor, the bytes around it that a kernel may reach, and a copy of those."""

    tensor: torch.Tensor
    memory: torch.Tensor
    saved: torch.Tensor
    is_read: bool
    is_written: bool


class TensorGuard:
    """Guards the tensors of a call, of which a kernel makes this `use`."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], use: ArrayUse) -> None:
        real = {
            n: each.detach() for n, each in tensors.items() if each.numel() and not each.is_meta
        }
        self._devices = {each.device for each in real.values() if each.device.type != "cpu"}
        self.synchronize()
        storages = {name: each.untyped_storage().data_ptr() for name, each in real.items()}
        self._guarded: list[_SavedTensor] = []
        # What is compared, and how closely: the written tensors, and then the memory around them.
        self._compared: list[tuple[torch.Tensor, float]] = []
        around = []
        for name, tensor in real.items():
            sharing = [other for other in real if storages[other] == storages[name]]
            memory = _memory_of(tensor, is_exceeded=not use.exceeded.isdisjoint((name, None)))
            is_read = not use.read.isdisjoint((*sharing, None))
            is_written = not use.written.isdisjoint((name, None))
            # A small tensor is guarded even if the reader saw no store to it.
            if is_written or len(memory) <= _SMALL_BYTES:
                self._guarded.append(
                    _SavedTensor(tensor, memory, _copy(memory), is_read, is_written)
                )
            if is_written:
                tolerance = _tolerance(tensor, max(use.roundings.get(n, 0) for n in (name, None)))
                self._compared.append((tensor, tolerance))
                count = len(memory) // tensor.itemsize
                if count > tensor.numel() and all(real[n].dtype == tensor.dtype for n in sharing):
                    around.append((memory[: count * tensor.itemsize].view(tensor.dtype), tolerance))
        self._tensors = len(self._compared)
        self._compared += around

    @property
    def can_compare(self) -> bool:
        return bool(self._compared)

    def synchronize(self) -> None:
        for device in self._devices:
            getattr(torch, device.type).synchronize(device)

    def restore(self) -> None:
        for each in self._guarded:
            each.memory.copy_(each.saved)

    def restore_integers(self) -> None:
        """Restore the integers that a launch updates, because they may be places or locks."""
        for each in self._guarded:
            is_index = each.tensor.dtype in (torch.int32, torch.int64)
            if is_index and each.is_read and each.is_written and len(each.memory) <= _LARGE_BYTES:
                each.memory.copy_(each.saved)

    def poison(self) -> None:
        """Fill what is only written with NaNs. Fresh memory often holds an earlier right result."""
        for each in self._guarded:
            if each.is_written and not each.is_read:
                each.memory.fill_(_POISON)

    def outputs(self) -> Outputs:
        """Copies of the written tensors, flat."""
        return [_copy(tensor).reshape(-1) for tensor, _ in self._compared]

    def agree(self, first: Outputs, second: Outputs) -> bool:
        return all(
            _are_close(one, other, tolerance)
            for a, b, (_, tolerance) in zip(first, second, self._compared, strict=True)
            for one, other in zip(torch.split(a, _CHUNK), torch.split(b, _CHUNK), strict=True)
        )

    def gaps_in(self, outputs: Outputs) -> int:
        """How many floats are NaN or infinite, as those are that were never written."""
        floats = (each for each in outputs[: self._tensors] if each.is_floating_point())
        chunks = (chunk for each in floats for chunk in torch.split(each, _CHUNK))
        return sum(int((~chunk.float().isfinite()).sum()) for chunk in chunks)


def _tolerance(tensor: torch.Tensor, rounding: float) -> float:
    own = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
    spacing = max(own, rounding)
    return spacing and next(each for limit, each in _TOLERANCES.items() if spacing <= limit)


def _memory_of(tensor: torch.Tensor, is_exceeded: bool) -> torch.Tensor:
    """The bytes of a tensor's whole storage, since a kernel may take a view as a mere pointer.

    Of a large storage only the stretch that the tensor spans, unless the kernel may exceed that.
    """
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    if len(memory) <= _LARGE_BYTES or is_exceeded:
        return memory
    start = int(tensor.storage_offset())
    return memory[start * tensor.itemsize : (start + span_of(tensor)) * tensor.itemsize]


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
    if not torch.allclose(first, second, tolerance, tolerance * typical, equal_nan=True):
        return False
    # Rounding moves most elements far less than that, and a fault moves them all alike.
    apart = ((first - second).abs() / first.abs().clamp(min=typical / 3 or 1)).nan_to_num(0, 0, 0)
    return len(first) < _MANY or float(apart.mean()) <= tolerance / 3
