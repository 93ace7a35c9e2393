"""A pretended GPU: torch's tensors stay on the host, and the driver's launches go to OpenCL."""

import contextlib
import ctypes
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

loaded = SimpleNamespace(opencl=None)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def on_load(image):
    import pyopencl as cl

    from measure.gpu import opencl
    from measure.gpu.launches import Launches

    homes = Path(opencl.__file__).parents[2] / "built", Path(os.environ["XDG_CACHE_HOME"])
    for binary in (path for home in homes for path in home.rglob("kernel.bin")):
        content = binary.read_bytes()
        if all(ctypes.string_at(image + at, 1)[0] == byte for at, byte in enumerate(content)):
            source = binary.with_name("kernel.cu").read_text()
    loaded.opencl = loaded.opencl or cl.CommandQueue(cl.create_some_context(False))
    header = Path(opencl.__file__).with_name("opencl.h").read_text()
    loaded.program = cl.Program(loaded.opencl.context, header + source)
    loaded.program.build("-w -cl-opt-disable", cache_dir=False)
    loaded.table = Launches.of(source)


@ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
)
def on_launch(kernel, blocks, threads, shared_bytes, parameters):
    import pyopencl as cl

    table, queue = loaded.table, loaded.opencl
    (launch,) = (each for each in table.launches if each.kernel == kernel.decode())
    sizes = {each.name: each.size_bytes for each in table.inputs + table.outputs + table.scratch}
    arrays = [
        np.frombuffer((ctypes.c_char * sizes[name]).from_address(parameters[at][0]), np.uint8)
        for at, name in enumerate(launch.arguments)
    ]
    buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a) for a in arrays]
    if shared_bytes == launch.shared_bytes:
        cl.Kernel(loaded.program, launch.kernel)(queue, [blocks * threads], [threads], *buffers)
    for array, buffer in zip(arrays, buffers, strict=True):
        cl.enqueue_copy(queue, array, buffer)


driver = ctypes.CDLL("libcuda.so.1")
for name in ("on_load", "on_launch"):
    hook = ctypes.cast(getattr(sys.modules[__name__], name), ctypes.c_void_p)
    ctypes.c_void_p.in_dll(driver, name).value = hook.value


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.at - self.at)


def on_the_host(make):
    def made(shape, *others, device=None, **options):
        return make(
            min(shape, 1024) if device == "cuda" and isinstance(shape, int) else shape,
            *others,
            **options,
        )

    return made


torch.version.cuda = "13.0"
torch.zeros, torch.empty = on_the_host(torch.zeros), on_the_host(torch.empty)
torch.Tensor.cuda = torch.Tensor.clone
torch.cuda = SimpleNamespace(
    **vars(torch.cuda)
    | {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda number: None,
        "synchronize": lambda: None,
        "device": lambda number: contextlib.nullcontext(),
        "current_stream": lambda: SimpleNamespace(cuda_stream=0x123456789A),
        "get_device_properties": lambda number: SimpleNamespace(
            name="A pretended GPU", major=8, minor=6, multi_processor_count=20
        ),
        "Event": Event,
    }
)
