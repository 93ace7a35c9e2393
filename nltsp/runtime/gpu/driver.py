"""Load compiled kernels into a GPU's driver, and launch them on torch's tensors and stream.

CUDA's driver and HIP's runtime have the same few calls. This has never run on a GPU.
Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from dataclasses import replace
from pathlib import Path
from typing import Any

from nltsp.errors import TuningError
from nltsp.runtime.gpu.launches import chip_in, is_in_triton, plan_in
from nltsp.runtime.plan import Call, Plan

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUDA's number for this attribute of a function
_POINTER = ctypes.POINTER(c_void_p)


def torch_with_gpus(kind: str) -> Any:
    vendor, build = ("NVIDIA", "cuda") if kind == "cuda" else ("AMD", "hip")
    torch = importlib.import_module("torch")
    if not getattr(torch.version, build):
        raise TuningError(f"its torch, {torch.__version__}, is not built for {kind}")
    if not torch.cuda.is_available():
        raise TuningError(f"torch finds no GPU, or no driver of {vendor}'s that is new enough")
    return torch


def chip_of(properties: Any) -> str:
    if (name := getattr(properties, "gcnArchName", "")).startswith("gfx"):
        return str(name.partition(":")[0])
    return f"sm_{properties.major}{properties.minor}"


class Module:
    """A plan's kernels, loaded on torch's current GPU, which this thread must have used already."""

    def __init__(self, plan: Plan, chip: str, binary: Path) -> None:
        self._calls, self._is_cuda = plan.calls, chip.startswith("sm_")
        self._library = ctypes.CDLL("libcuda.so.1" if self._is_cuda else _hip_runtime())
        module, self._functions = c_void_p(), {call.kernel: c_void_p() for call in self._calls}
        self._image, self._context = binary.read_bytes(), c_void_p()  # HIP may read it later.
        try:
            self._call("ModuleLoadData", byref(module), self._image)
        except TuningError as error:
            raise TuningError(f"{error}. Use a compiler no newer than the driver.") from error
        if self._is_cuda:
            self._call("CtxGetCurrent", byref(self._context))
        weakref.finalize(self, self._function("ModuleUnload"), module).atexit = False
        for launch in {call.kernel: call for call in self._calls}.values():
            function = self._functions[launch.kernel]
            self._call("ModuleGetFunction", byref(function), module, launch.kernel.encode())
            if self._is_cuda:
                size = launch.shared_bytes
                self._call("FuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, size)

    def bound(
        self,
        addresses: Mapping[str, int],
        stream: int,
        sized: Sequence[Call] = (),
        added: Sequence[int] = (),
    ) -> Callable[[], None]:
        """A function that launches the plan's calls on the arrays at these addresses, by name.

        A plan with ranges needs the calls that it makes at one size, as `sized`. Kernels take any
        `added` addresses last.
        """
        calls = []
        for launch in sized or self._calls:
            values = [c_void_p(addresses[array] + offset) for array, offset in launch.arguments]
            numbers = (ctypes.pointer(c_int(size)) for size in launch.sizes)
            places = [*map(ctypes.pointer, values), *(ctypes.cast(n, _POINTER) for n in numbers)]
            places += [ctypes.pointer(c_void_p(address)) for address in added]
            pointers, function = (_POINTER * len(places))(*places), self._functions[launch.kernel]
            dynamic_bytes = launch.shared_bytes if self._is_cuda else 0  # HIP's is static.
            sizes = launch.blocks, 1, 1, launch.threads, 1, 1, dynamic_bytes
            calls.append((function, *map(c_uint, sizes), c_void_p(stream), pointers, None))

        def launch_all() -> None:
            if self._is_cuda:  # A thread has no context until it first calls the driver.
                self._call("CtxSetCurrent", self._context)
            for arguments in calls:
                self._call("LaunchKernel" if self._is_cuda else "ModuleLaunchKernel", *arguments)

        return launch_all

    def _function(self, name: str) -> Any:
        return getattr(self._library, ("cu" if self._is_cuda else "hip") + name)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            text, describe = c_char_p(), self._function("GetErrorString")
            if self._is_cuda:
                describe(status, byref(text))
            else:
                describe.restype = c_char_p
                text.value = describe(status)
            said = (text.value or b"").decode(errors="replace")
            raise TuningError(f"the GPU's driver failed in {name}, with status {status}: {said}")


class TritonModule:
    """As a `Module`, for what Triton has compiled. This process needs no Triton to launch that.

    After its own arguments, a kernel takes memory in which each block makes its TMA descriptors.
    Newer releases add a pointer for the profiler, which is null.
    """

    def __init__(self, plan: Plan, chip: str, binary: Path) -> None:
        self._calls, self._launches = plan.calls, json.loads(binary.read_text(encoding="utf-8"))
        self._modules = {
            call.kernel: Module(
                replace(plan, calls=(self._as_compiled(call),)),
                chip,
                binary.with_name(f"{call.kernel}.bin"),
            )
            for call in plan.calls
        }

    def bound(
        self, addresses: Mapping[str, int], stream: int, sized: Sequence[Call] = ()
    ) -> Callable[[], None]:
        torch, ready = importlib.import_module("torch"), []
        for call in sized or self._calls:
            needs = self._launches[call.kernel]
            size_bytes = call.blocks * needs["scratch_bytes"]
            scratch = (
                torch.empty(size_bytes, dtype=torch.uint8, device="cuda") if size_bytes else None
            )
            added = [0 if scratch is None else scratch.data_ptr()]
            added += [0] * (needs["added_pointers"] - 1)
            module, own = self._modules[call.kernel], [self._as_compiled(call)]
            ready.append((module.bound(addresses, stream, own, added), scratch))

        def launch_all() -> None:
            for launch, _ in ready:
                launch()

        return launch_all

    def _as_compiled(self, call: Call) -> Call:
        needs = self._launches[call.kernel]
        return replace(call, threads=needs["threads"], shared_bytes=needs["shared_bytes"])


def module_of(source: str, binary: Path) -> Module | TritonModule:
    """Load the kernels of a source, given what it has been compiled to."""
    kind = TritonModule if is_in_triton(source) else Module
    return kind(plan_in(source), chip_in(source), binary)


def _hip_runtime() -> str:
    """The path of the HIP runtime that torch brings and has loaded. A DCU's has another name."""
    found = re.search(r"/.*/lib(amdhip64|galaxyhip)\.so\S*", Path("/proc/self/maps").read_text())
    return found[0] if found else "libamdhip64.so"
