"""Triton-Ascend 3.2.0, made as strict as its later releases. Its interpreter passes for a compiler.

STAND_IN_TRITON is a JSON object of faults. `3.2.0` takes options in `jit` again, and `raises` fails
with a text, as an installation does. Of kernels whose text matches a pattern, `refuses` overflows,
and `loses` loses stores in `every` tenth launch, `after` so many.
"""

import inspect
import json
import os
import re
import types
from unittest import mock

import clocks
import torch
from torch.utils._python_dispatch import _disable_current_modes

# Triton's own functions are made as it is imported.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    import triton
    from triton.compiler.errors import MLIRCompilationError
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

# Those that 3.2.0, 3.2.1, 3.5 and 3.6 all have, and that change an A2's or an A3's kernel.
_OPTIONS = {"multibuffer": bool, "unit_flag": bool, "limit_auto_multi_buffer_of_local_buffer": str}
_OVERFLOW = (
    'loc("kernel.mlir":2:3): error: Failed to run BiShengHIR pipeline\n'
    + "  %0 = arith.addi %1, %2 : i32\n" * 100
    + "error: ub overflow, requires 3145728 bits while 1572864 bits available!\n"
    + "  %0 = arith.addi %1, %2 : i32\n" * 100
)
_faults = json.loads(os.environ.get("STAND_IN_TRITON", "{}"))


class _Kernel:
    def __init__(self, function):
        self._interpreted, self._launches = InterpretedFunction(function), 0
        self._text = inspect.getsource(function)

    def __call__(self, *arguments):
        return self._interpreted(*arguments)

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            for name, value in options.items():
                if type(value) is not _OPTIONS.get(name):
                    raise KeyError(f"Keyword argument {name} was specified but unrecognised")
            if "raises" in _faults:
                raise RuntimeError(_faults["raises"])
            if self._has("refuses"):
                raise MLIRCompilationError("ConvertLinalgIRToBinary", _OVERFLOW)
            self.run(grid, arguments)
            return _Compiled(self, arguments)

        return launch

    def run(self, grid, arguments):
        for tensor in filter(torch.is_tensor, arguments):
            assert tensor.device == torch.device("npu", torch.npu.current_device()), "wrong device"
            assert tensor.format == 2, "a kernel was given a tensor in tiles"
        self._launches += 1
        clocks.launch()
        is_lost = self._has("loses") and self._launches % _faults.get("every", 10) == 0
        is_lost &= self._launches > _faults.get("after", 0)
        builder = interpreter_builder
        builder.set_grid_dim = lambda *_: setattr(builder, "grid_dim", (grid[0], 1, 1))
        builder.set_grid_idx = lambda x, *_: setattr(builder, "grid_idx", (x + is_lost, 0, 0))
        with _disable_current_modes():  # What is lost is the stores of program 0.
            held = (getattr(each, "held", each) for each in arguments)
            self._interpreted[(grid[0] - is_lost,)](*held)

    def _has(self, fault):
        return fault in _faults and bool(re.search(_faults[fault], self._text))


class _Compiled:
    """It holds for the device and the alignments that it was compiled for."""

    def __init__(self, kernel, arguments):
        self._kernel, self._assumed = kernel, _specialization(arguments)

    def __getitem__(self, grid):
        def run(*arguments):
            assert len(grid) == 3 and _specialization(arguments) == self._assumed
            self._kernel.run(grid, arguments)

        return run


def _specialization(arguments):
    tensors = filter(torch.is_tensor, arguments)
    return [(each.device, each.dtype, each.data_ptr() % 16 == 0) for each in tensors]


def install():
    interprets = os.environ.get("TRITON_INTERPRET") == "1"
    wrap = triton.jit if interprets else _Kernel

    def jit(function=None, *, do_not_specialize=None):
        return wrap(function) if function else wrap

    if not interprets:
        cores = {"num_aicore": int(os.environ.get("STAND_IN_CORES", "20"))}
        utilities = types.SimpleNamespace(get_device_properties=lambda device: cores)
        triton.runtime.driver.set_active(types.SimpleNamespace(utils=utilities))
    if "3.2.0" not in _faults:
        triton.jit = jit
