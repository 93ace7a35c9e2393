"""The kinds of device that a package runs on, as torch shows them."""

from __future__ import annotations

import importlib
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nltsp.errors import InputError, NltspError, TuningError, unknown
from nltsp.runtime.gpu.driver import torch_with_gpus
from nltsp.runtime.gpu.launches import MAX_ELEMENTS

_ALIGNMENT = 32
# torch_npu's numbers for NCHW, ND and NCDHW. Its operators may leave a result in tiles instead.
_PLAIN_FORMATS, _ND = (0, 2, 30), 2


class TorchDevice:
    """The host, where only an interpreter runs kernels. Subclasses are real devices.

    `module` is torch's for the device, and `graph_class` captures calls there. No array that a
    kernel takes may have over `most_elements`, because addresses are computed in 32 bits.
    """

    module: Any = None
    graph_class: Any = None
    most_elements = 2**31 - 1

    def __init__(self, torch: Any, device: Any) -> None:
        self.torch, self.device = torch, device

    def current(self) -> AbstractContextManager[Any]:
        """A block in which launches go to this device."""
        if self.module is None or self.module.current_device() == self.device.index:
            return nullcontext()
        guard: AbstractContextManager[Any] = self.module.device(self.device)
        return guard

    def synchronize(self) -> None:
        if self.module:
            self.module.synchronize()

    def stream(self) -> Any:
        return self.module and self.module.current_stream()

    def is_capturing(self) -> bool:
        return bool(self.graph_class and self.module.is_current_stream_capturing())

    def settings(self) -> object:
        """Those of torch's settings that change what a launch computes."""
        return None

    def holds(self, tensor: Any) -> bool:
        return bool(tensor.device == self.device)

    def moved(self, tensor: Any) -> Any:
        return tensor.to(self.device)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.torch.empty(shape, dtype=getattr(self.torch, dtype), device=self.device)

    def plain(self, tensor: Any) -> Any:
        """A tensor of this device as kernels see memory: dense, aligned and not in tiles."""
        tensor = tensor.resolve_neg().contiguous()
        return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


class TorchNpu(TorchDevice):
    def __init__(self, torch: Any, device: Any) -> None:
        try:
            importlib.import_module("torch_npu")
        except ImportError as error:
            raise _unreachable(
                "an Ascend NPU", error, "CANN, torch_npu and triton-ascend"
            ) from error
        super().__init__(torch, _indexed(torch, "npu", device))
        self.module, self.graph_class = torch.npu, getattr(torch.npu, "NPUGraph", None)

    def plain(self, tensor: Any) -> Any:
        if self.torch.ops.npu.get_npu_format(tensor) not in _PLAIN_FORMATS:
            tensor = self.torch.ops.npu.npu_format_cast(tensor, _ND)
        return super().plain(tensor)


class TorchGpu(TorchDevice):
    most_elements = MAX_ELEMENTS

    def __init__(self, torch: Any, device: Any, kind: str) -> None:
        try:
            torch_with_gpus(kind)
        except TuningError as error:
            raise _unreachable("a GPU", error, "one") from error
        super().__init__(torch, _indexed(torch, "cuda", device))
        self.module, self.graph_class = torch.cuda, torch.cuda.CUDAGraph

    def settings(self) -> object:
        backends = self.torch.backends
        owners = backends.cuda.matmul, getattr(backends.cudnn, "conv", backends.cudnn)
        return tuple(getattr(each, "fp32_precision", "") or each.allow_tf32 for each in owners)


def open_device(kind: str, device: Any = None) -> TorchDevice:
    """The device for a kind of target: the one that is named, or else torch's current one."""
    if kind not in (kinds := ("ascend", "cuda", "rocm")):
        raise unknown("kind of device", kind, kinds)
    torch = importlib.import_module("torch")
    if str(device) == "cpu" or (device is None and is_interpreted()):
        return TorchDevice(torch, torch.device("cpu"))
    return TorchNpu(torch, device) if kind == "ascend" else TorchGpu(torch, device, kind)


def kind_of(device: Any) -> str | None:
    """The kind of target that runs on one of torch's devices, or None if there is none."""
    if device.type == "cuda":
        return "rocm" if importlib.import_module("torch").version.hip else "cuda"
    return {"cpu": "cpu", "npu": "ascend"}.get(device.type)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _indexed(torch: Any, name: str, device: Any) -> Any:
    try:
        found = (
            torch.device(name, device) if isinstance(device, int) else torch.device(device or name)
        )
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r:.40} is no device. Give one such as '{name}:0'.") from error
    if found.type != name:
        raise InputError(f"this network cannot run on {found}. Give a device such as '{name}:0'.")
    current = getattr(torch, name).current_device
    return torch.device(name, current() if found.index is None else found.index)


def _unreachable(what: str, error: Exception, needs: str) -> NltspError:
    return NltspError(
        f"this network runs on {what}, and this Python cannot reach one: {error}. "
        f"Load it on a machine that has {needs}."
    )
