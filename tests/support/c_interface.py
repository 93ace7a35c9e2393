"""Call an export through its own `nltsp.c`, and build programs against that."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

OK, BAD_CALL, BAD_SHAPE, BAD_VALUE, BAD_FILE, WRONG_CPU, NO_MEMORY = range(7)
# As the header lists them.
TYPES = "_ float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"
_SHAPE, _SIZE = ctypes.POINTER(ctypes.c_int64), ctypes.c_size_t


class CTensor(ctypes.Structure):
    _fields_ = (
        *(("type", ctypes.c_int), ("rank", ctypes.c_int), ("shape", ctypes.c_int64 * 64)),
        *(("data", ctypes.c_void_p), ("bytes", _SIZE)),
    )


class CPort(ctypes.Structure):
    _fields_ = (
        *(("name", ctypes.c_char_p), ("type", ctypes.c_int), ("element_bytes", _SIZE)),
        *(("rank", ctypes.c_int), ("shape", _SHAPE), ("shape_text", ctypes.c_char_p)),
        *(("example", _SHAPE), ("past", ctypes.c_int)),
    )


class CDescription(ctypes.Structure):
    _fields_ = (
        *(("target", ctypes.c_char_p), ("threads", ctypes.c_int)),
        *((f"{role}_count", _SIZE) for role in ("input", "weight", "output")),
        *((role, ctypes.POINTER(CPort)) for role in ("inputs", "weights", "outputs")),
    )


class CError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def built(folder, output, *words):
    """Compile the folder's source. The words name any other sources and options."""
    command = ["cc", "-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", f"-I{folder}", *words]
    subprocess.run(
        [*command, Path(folder, "nltsp.c"), "-o", output, "-pthread", "-ldl"], check=True
    )
    return Path(output).absolute()


def tensors(arrays):
    def one(x):
        kind = TYPES.split().index(x.dtype.name)
        return CTensor(kind, x.ndim, (ctypes.c_int64 * 64)(*x.shape), x.ctypes.data, x.nbytes)

    return (CTensor * len(arrays))(*map(one, arrays)), _SIZE(len(arrays))


class CModel:
    def __init__(self, library, folder, threads=0, has_trained_weights=0):
        self.c, self.model = ctypes.CDLL(str(library)), ctypes.c_void_p()
        self.c.nltsp_message.restype = ctypes.c_char_p
        self.c.nltsp_describe.restype = ctypes.POINTER(CDescription)
        options = (ctypes.c_int * 2)(threads, has_trained_weights)
        self.check(self.c.nltsp_open(bytes(Path(folder)), options, ctypes.byref(self.model)))
        self.about = self.c.nltsp_describe(self.model).contents

    def check(self, status):
        if status:
            raise CError(status, self.c.nltsp_message().decode())

    def prepare(self, *weights):
        self.check(self.c.nltsp_prepare(self.model, *tensors(weights)))
        return self

    def __call__(self, *inputs, out=None):
        if out is None:
            sized = (CTensor * (count := self.about.output_count))()
            self.check(self.c.nltsp_size_outputs(self.model, *tensors(inputs), sized, _SIZE(count)))
            out = [np.empty(y.shape[: y.rank], TYPES.split()[y.type]) for y in sized]
        self.check(self.c.nltsp_run(self.model, *tensors(inputs), *tensors(out)))
        return out

    def close(self):
        self.c.nltsp_close(self.model)
