"""A pretended GPU: torch's tensors stay on the host, and the driver's launches go to OpenCL.

Those of Triton's kernels go to its interpreter.
"""

import contextlib
import ctypes
import itertools
import json
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

CAPABILITY = int(os.environ.get("STAND_IN_CAPABILITY", "86"))
loaded = SimpleNamespace(opencl=None, binary=None, launches=0, finished=0)
in_triton = SimpleNamespace(interpreter=None, kernels={})


def note_binary(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".bin"):
        loaded.binary = Path(arguments[0])


sys.addaudithook(note_binary)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def on_load(image):
    import pyopencl as cl

    from measure.gpu import opencl
    from nltsp.runtime.gpu.launches import plan_in

    content = loaded.binary.read_bytes()
    assert ctypes.string_at(image, len(content)) == content
    if loaded.binary.name != "kernel.bin":
        return load_triton(loaded.binary)
    in_triton.kernels.pop("tiny", None)
    source = loaded.binary.with_name("kernel.cu").read_text()
    opencl.enlarge_stacks()
    loaded.opencl = loaded.opencl or cl.CommandQueue(cl.create_some_context(False))
    header = Path(opencl.__file__).with_name("opencl.h").read_text()
    loaded.program = cl.Program(loaded.opencl.context, header + source)
    loaded.program.build("-w -cl-opt-disable", cache_dir=False)
    loaded.plan, loaded.launches = plan_in(source), 0
    loaded.kernels = {kernel.function_name: kernel for kernel in loaded.program.all_kernels()}
    # A kernel with these words loses its stores in one launch of so many.
    loaded.period = int(re.search(r"misses one launch of (\d+)|$", source)[1] or 1 << 30)
    return None


def load_triton(binary):
    from measure.gpu.interpreter import TritonInterpreter
    from nltsp.runtime.gpu.launches import plan_in

    source = binary.with_name("kernel_triton.py").read_text()
    in_triton.interpreter = in_triton.interpreter or TritonInterpreter()
    needs = json.loads(binary.with_name("kernel.bin").read_text())[binary.stem]
    in_triton.kernels[binary.stem] = plan_in(source), in_triton.interpreter.launcher(source), needs


@ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
)
def on_launch(kernel, blocks, threads, shared_bytes, parameters):
    import pyopencl as cl

    plan, interpret, needs = in_triton.kernels.get(kernel.decode()) or (loaded.plan, None, None)
    queue = loaded.opencl
    if log := os.environ.get("STAND_IN_LAUNCHES"):
        with Path(log).open("ab") as file:
            file.write(kernel + b"\n")
    launch = next(each for each in plan.calls if each.kernel == kernel.decode())
    after = range(len(launch.arguments), len(launch.arguments + launch.sizes))
    numbers = [ctypes.cast(parameters[at], ctypes.POINTER(ctypes.c_int))[0] for at in after]
    if plan.ranges:
        plan = plan.at(dict(zip(map(str, launch.sizes), numbers, strict=True)))
    sizes = {each.name: each.size_bytes for each in plan.arrays}
    arrays = [
        np.frombuffer((ctypes.c_char * sizes[name]).from_address(parameters[at][0]), np.uint8)
        for at, (name, _) in enumerate(launch.arguments)
    ]
    if interpret:
        assert (threads, shared_bytes) == (needs["threads"], needs["shared_bytes"])
        scratch, *others = (parameters[after.stop + at][0] for at in range(needs["added_pointers"]))
        assert bool(scratch) == bool(needs["scratch_bytes"]) and not any(others)
        ctypes.memset(scratch, 0, blocks * needs["scratch_bytes"])
        named = {name: array for (name, _), array in zip(launch.arguments, arrays, strict=True)}
        interpret(replace(launch, blocks=blocks, sizes=tuple(numbers)), named)
        return
    buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a) for a in arrays]
    loaded.launches += 1
    if shared_bytes == launch.shared_bytes and loaded.launches % loaded.period:
        loaded.kernels[launch.kernel](
            queue, [blocks * threads], [threads], *buffers, *map(np.int32, numbers)
        )
    for array, buffer in zip(arrays, buffers, strict=True):
        cl.enqueue_copy(queue, array, buffer)


driver = ctypes.CDLL("libcuda.so.1")
for name in ("on_load", "on_launch"):
    hook = ctypes.cast(getattr(sys.modules[__name__], name), ctypes.c_void_p)
    ctypes.c_void_p.in_dll(driver, name).value = hook.value


def stall(seconds):
    time.sleep(seconds)
    loaded.finished = time.perf_counter()


class Event:
    timings = itertools.count()

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.at = time.perf_counter()

    def query(self):
        """The GPU is behind the host, until the host waits or `stall`s."""
        return self.at <= loaded.finished

    def elapsed_time(self, end):
        assert end.at <= loaded.finished, "an event is not complete until it is waited for"
        # The host's clock is coarse. With this, no two timings tie, and a test can tell them apart.
        return 1e3 * (end.at - self.at) + 1e-14 * next(self.timings)


class OnGpu(torch.Tensor):
    """As a real one, it is no array of numpy's, and does not mix with the host's tensors."""

    is_cuda = True

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        name = function.__name__
        assert name not in ("numpy", "__array__"), "a GPU's tensor must be copied to the host"
        on_host = [x for x in arguments if type(x) is torch.Tensor and x.dim()]
        assert name in ("__setitem__", "copy_") or not on_host, f"{name} mixes two devices"
        return super().__torch_function__(function, types, arguments, options)


def on_the_host(make):
    def made(shape, *others, device=None, **options):
        if device != "cuda":
            return make(shape, *others, device=device, **options)
        is_flush = isinstance(shape, int) and make.__name__ == "zeros"
        return make(min(shape, 1024) if is_flush else shape, *others, **options).as_subclass(OnGpu)

    return made


torch.version.cuda = "13.0"
for name in ("zeros", "empty", "full", "tensor"):
    setattr(torch, name, on_the_host(getattr(torch, name)))
torch.Tensor.cuda = lambda self: self.clone().as_subclass(OnGpu)
torch.cuda = SimpleNamespace(
    **vars(torch.cuda)
    | {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda number: None,
        "synchronize": lambda: setattr(loaded, "finished", time.perf_counter()),
        "device": lambda number: contextlib.nullcontext(),
        "current_stream": lambda: SimpleNamespace(cuda_stream=0x123456789A),
        "get_device_properties": lambda number: SimpleNamespace(
            name="A pretended GPU",
            major=CAPABILITY // 10,
            minor=CAPABILITY % 10,
            multi_processor_count=20,
        ),
        "Event": Event,
        "Stream": object,
        "stream": contextlib.nullcontext,
    }
)
