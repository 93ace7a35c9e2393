"""Run kernels that take any sizes, on arrays that touch a guard page."""

import mmap
from contextlib import chdir
from itertools import count

import numpy as np

from measure.checks.compare import max_error, poison
from measure.checks.verify import complaint
from measure.cpu.build import CpuBuilder
from measure.cpu.memory import protect
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.library import Addresses, Library
from nltsp.runtime.cpu.toolchain import Runtime


def guarded(tensor, at_the_end):
    """An array whose last byte, or else its first, is next to a page that cannot be touched."""
    page, size = mmap.PAGESIZE, tensor.size_bytes
    end = page + -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, end + page), np.uint8)
    for fence in (0, end):
        protect(memory.ctypes.data + fence, page, 0)
    return np.ndarray(tensor.shape, tensor.dtype.numpy, memory, end - size if at_the_end else page)


def noise(problem, rng):
    """Inputs for a problem. Floats lean to one sign, so that few sums are near zero."""

    def drawn(tensor):
        if tensor.dtype.is_float:
            return np.asarray(rng.uniform(-0.1, 1, tensor.shape) * rng.choice([1, -1]), "f4")
        return rng.integers(0, 2, tensor.shape) * 3

    return [drawn(tensor).astype(tensor.dtype.numpy) for tensor in problem.inputs]


class SizedKernels:
    """Builds programs in `folder`, and runs them in this process."""

    def __init__(self, folder):
        self._folder, self._runtime, self._numbers = folder, Runtime.compile(folder), count()

    def build(self, program, target):
        path = self._folder / f"{next(self._numbers)}.so"
        with chdir(self._folder):
            plan = CpuBuilder(target.chip, self._runtime, self._folder).build(program, path, True)
        handle = Handle(path)
        handle.threads = target.cores
        return Library(handle, plan)


def run(library, problem, inputs, at_the_end, packer=None):
    """The outputs at the problem's sizes. The weights are packed by any other library given."""
    plan = library.plan.at(dict(problem.point))
    weights = (packer or library).plan.weights
    tensors = problem.inputs + problem.outputs + plan.scratch + weights
    arrays = {tensor.name: guarded(tensor, at_the_end) for tensor in tensors}
    for array in arrays.values():
        poison(array)
    for tensor, given in zip(problem.inputs, inputs, strict=True):
        arrays[tensor.name][...] = given
    (packer or library).pack(arrays)
    library.bound(plan.calls, Addresses(arrays))()
    return [arrays[tensor.name] for tensor in problem.outputs]


def fault(problem, outputs, expected):
    """Why the outputs are wrong, or None."""
    for tensor, output, right in zip(problem.outputs, outputs, expected, strict=True):
        if reason := complaint(tensor, max_error(output, right), problem.precision):
            return reason
    return None
