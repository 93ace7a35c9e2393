"""The worker that runs a GPU's Triton source in Triton's interpreter, where there is no such GPU.

Its times say nothing of a GPU. Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import importlib
import linecache
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from measure.gpu.checking import INSIDE, Around, GpuChecker, Loaded
from measure.gpu.opencl import OpenClWorker
from measure.gpu.rounding import judged_for
from nltsp.codec import encode
from nltsp.errors import TuningError
from nltsp.outcome import Outcome, Source, Status
from nltsp.runtime.arrays import Array
from nltsp.runtime.gpu import tf32
from nltsp.runtime.gpu.launches import is_in_triton, plan_in
from nltsp.runtime.gpu.triton_home import HOW_TO_GET, TritonHome
from nltsp.runtime.plan import Call

_STRAYS = "an unmasked address lies outside its array"
_TF32_BITS = np.uint32(0xFFFFE000)


class TritonInterpreter:
    """Runs the kernels of Triton sources on the host. Its process must not import TVM."""

    def __init__(self) -> None:
        if (home := TritonHome.find()) is None:
            raise TuningError(f"there is no Triton to interpret it. {HOW_TO_GET}")
        os.environ["TRITON_INTERPRET"] = "1"
        sys.path.insert(0, home.folder)
        try:
            self._tl = importlib.import_module("triton.language")
            self._module = importlib.import_module("triton.runtime.interpreter")
        finally:
            sys.path.remove(home.folder)
        self._folder, self._arrays = tempfile.TemporaryDirectory(dir="."), list[Array]()
        self.has_strayed = False  # whether the last launch ended at a stray address
        self._adapt(self._module.interpreter_builder)

    def launcher(self, source: str) -> Callable[[Call, Mapping[str, Array]], None]:
        """A function that makes one of the source's calls, on arrays of bytes by their names."""
        # triton.jit reads a function's text from its file.
        (path := Path(self._folder.name, "kernels.py").absolute()).write_text(source, "utf-8")
        linecache.clearcache()
        kernels, types = (
            runpy.run_path(str(path)),
            {t.name: t.dtype for t in plan_in(source).arrays},
        )

        def launch(call: Call, arrays: Mapping[str, Array]) -> None:
            names = [place.array for place in call.arguments]
            self._arrays, self.has_strayed = [arrays[name] for name in names], False
            pointers = [self._pointer(arrays[name], types[name]) for name in names]
            precision = ["tf32"] if tf32.setting_of(call.kernel) else []
            with np.errstate(all="ignore"):
                kernels[call.kernel].fn[(call.blocks,)](*pointers, *call.sizes, *precision)

        return launch

    def _pointer(self, array: Array, dtype: str) -> Any:
        kind = self._tl.pointer_type(getattr(self._tl, "int1" if dtype == "bool" else dtype))
        address = np.array([array.ctypes.data], np.uint64)
        return self._tl.tensor(self._module.TensorHandle(address, kind), kind)

    def _adapt(self, builder: Any) -> None:
        """Make the interpreter compute as a GPU does, and refuse addresses outside the arrays.

        As it comes, it multiplies the bits of bfloat16 as integers, cuts off what it should round
        to that type, and has no TF32.
        """
        handle, bfloat16 = self._module.TensorHandle, self._tl.bfloat16
        cast, dot = builder.cast_impl, builder.create_dot

        def widened(block: Any) -> Any:
            if block.dtype.scalar != bfloat16:
                return block
            return handle((block.data.astype(np.uint32) << 16).view(np.float32), self._tl.float32)

        def converted(block: Any, wanted: Any, *_: Any) -> Any:
            if wanted.scalar != bfloat16:
                return cast(widened(block), wanted)
            return handle(_to_bfloat16(widened(block).data.astype(np.float32)), bfloat16)

        def multiplied(left: Any, right: Any, total: Any, precision: Any, *others: Any) -> Any:
            if not left.dtype.is_floating():
                return dot(left, right, total, precision, *others)
            a, b = (widened(each).data.astype(np.float32) for each in (left, right))
            if precision.name == "TF32":
                a, b = ((each.view(np.uint32) & _TF32_BITS).view(np.float32) for each in (a, b))
            return handle(a @ b + total.data, total.dtype.scalar)

        builder.cast_impl = builder.create_fp_to_fp = converted
        builder.create_dot = multiplied
        # Its tests for overflow take two thirds of the time, and hold only in a debug run.
        builder.options = replace(builder.options, sanitize_overflow=False)
        builder.create_masked_load = self._fenced(builder.create_masked_load, 1)
        builder.create_masked_store = self._fenced(builder.create_masked_store, 2)

    def _fenced(self, access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
        def checked(*arguments: Any, **keywords: Any) -> Any:
            addresses = arguments[0].data[arguments[mask_at].data]
            if addresses.size and not any(
                int(addresses.min()) - each.ctypes.data >= 0
                and int(addresses.max()) - each.ctypes.data < each.nbytes
                for each in self._arrays
            ):
                self.has_strayed = True
                raise IndexError(_STRAYS)
            return access(*arguments, **keywords)

        return checked


def _to_bfloat16(values: Array) -> Array:
    """The bits of the nearest bfloat16, with ties to the even one."""
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


class InterpretingWorker(GpuChecker):
    source = Source.INTERPRETED

    def __init__(self, number: int) -> None:
        super().__init__()
        self._interpreter = TritonInterpreter()

    def measure(self, job: str, source: str, samples: int, launches: int = 1) -> Any:
        """One launch shows as much as many, because the interpreter has no threads to race."""
        try:
            return super().measure(job, source, min(samples, 1))
        except Exception:  # Triton wraps what is raised. Any other error may be its own.
            if not self._interpreter.has_strayed:
                raise
        return encode(Outcome(Status.WRONG, self.source, reason=_STRAYS))

    def bind(self, source: str, arrays: dict[str, Any]) -> Callable[[], None]:
        launch, self._bound = self._interpreter.launcher(source), plan_in(source)
        inside = {name: array[INSIDE] for name, array in arrays.items()}

        def call() -> None:
            for each in self._bound.calls:
                launch(each, inside)

        return call

    def verdict(self, loaded: Loaded, outputs: Sequence[Any]) -> float | str:
        return super().verdict(judged_for(self._bound, loaded), outputs)

    def finish(self) -> None:
        pass

    def times_us(self, call: Callable[[], object], count: int, around: Around) -> list[float]:
        with around():
            start = time.perf_counter()
            call()
            return [1e6 * (time.perf_counter() - start)]


class HostWorker(OpenClWorker):
    """Checks a bundle's candidates: C through OpenCL, and Triton in its interpreter."""

    def measure(self, job: str, source: str, samples: int, launches: int = 1) -> Any:
        measure = self._of_triton.measure if is_in_triton(source) else super().measure
        return measure(job, source, samples, launches)

    @cached_property
    def _of_triton(self) -> InterpretingWorker:
        return InterpretingWorker(0)
