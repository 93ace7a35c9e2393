"""An exported GPU kernel as a function of tensors or arrays. It has never run on a GPU."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from nltsp.errors import InputError, NltspError, TuningError
from nltsp.files import cache_folder
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import varies
from nltsp.outcome import Failure
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.gpu import compilers, tf32
from nltsp.runtime.gpu.driver import Module, TritonModule, chip_of, module_of, torch_with_gpus
from nltsp.runtime.gpu.launches import MAX_ELEMENTS, chip_in, plan_in
from nltsp.runtime.input_sizes import InputSizes, Shape
from nltsp.runtime.plan import Plan

_ALIGNMENT = 16
_REMEMBERED = 128


class NotCompiledError(NltspError):
    """An exported source does not compile on this machine."""


class GpuCallee:
    """A GPU kernel's source as a function. The first call compiles it into the user's cache."""

    def __init__(self, source: str, kind: str) -> None:
        try:
            self._source, self._plan, self._chip = source, plan_in(source), chip_in(source)
            sizes = InputSizes(self._plan.inputs, self._plan.ranges)
        except ValueError as error:
            raise InputError(f"the kernel's source is unusable: {error}. Tune again.") from error
        try:
            self._torch = torch_with_gpus(kind)
        except TuningError as error:
            raise NltspError(
                f"this kernel runs on an {self._chip} GPU, and this Python cannot reach "
                f"one: {error}. Load it on a machine that has one."
            ) from error
        self._modules: dict[Any, Module | TritonModule] = {}
        self._plan_for = functools.lru_cache(_REMEMBERED)(functools.partial(_at, self._plan, sizes))

    def is_for(self, *inputs: Any) -> bool:
        """Whether it has a kernel for these sizes, with no TF32 that torch now forbids."""
        plan = self._plan_for(tuple(map(_shape_of, inputs))) if self._plan.ranges else self._plan
        settings = (tf32.setting_of(call.kernel) for call in plan.calls)
        return bool(plan.calls) and all(map(tf32.allows_tf32, filter(None, settings)))

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Run the kernel, after copying to the GPU any inputs that are not there.

        The result is a numpy array, a CPU tensor or a GPU tensor, as the first input is.
        """
        torch, plan = self._torch, self._plan
        if plan.ranges:
            plan = self._plan_for(tuple(map(_shape_of, inputs)))
        on_gpu = [each.device for each in inputs if getattr(each, "is_cuda", False)]
        with torch.cuda.device(on_gpu[0] if on_gpu else torch.cuda.current_device()):
            arrays = {t.name: self.dense(t, x) for t, x in zip(plan.inputs, inputs, strict=True)}
            for each in plan.outputs + plan.scratch:
                dtype = getattr(torch, each.dtype)
                arrays[each.name] = torch.empty(each.shape, dtype=dtype, device="cuda")
            addresses = {name: array.data_ptr() for name, array in arrays.items()}
            self._module().bound(addresses, torch.cuda.current_stream().cuda_stream, plan.calls)()
        results = [arrays[each.name] for each in plan.outputs]
        if out is not None:
            places = out if len(results) > 1 else [out]
            for tensor, place, result in zip(plan.outputs, places, results, strict=True):
                _check("out", tensor, place)
                place[...] = self._as_numpy(result) if isinstance(place, np.ndarray) else result
            return out
        if inputs and not getattr(inputs[0], "is_cuda", False):
            as_numpy = isinstance(inputs[0], np.ndarray)
            results = [self._as_numpy(each) if as_numpy else each.cpu() for each in results]
        return results[0] if len(results) == 1 else tuple(results)

    def kept(self, name: str, value: Any) -> Any:
        """The input of this name as `dense` makes it. A shape that may vary is checked later."""
        tensor = next(each for each in self._plan.inputs if each.name == name)
        return self.dense(
            replace(tensor, shape=_shape_of(value)) if varies(tensor.size) else tensor, value
        )

    def dense(self, tensor: Tensor, value: Any) -> Any:
        """The value as a dense and aligned tensor on the GPU."""
        _check(tensor.name, tensor, value)
        if isinstance(value, np.ndarray):  # torch does not take numpy's bfloat16.
            raw = self._torch.from_numpy(value.copy().view(f"i{value.itemsize}"))
            value = raw.view(getattr(self._torch, tensor.dtype))
        value = value.detach().cuda().contiguous()
        return value.clone() if value.data_ptr() % _ALIGNMENT else value

    def _as_numpy(self, result: Any) -> Any:
        if result.dtype != self._torch.bfloat16:
            return result.cpu().numpy()
        return result.cpu().view(self._torch.int16).numpy().view(DType.BFLOAT16.numpy)

    def _module(self) -> Module | TritonModule:
        cuda = self._torch.cuda
        if (number := cuda.current_device()) not in self._modules:
            if (chip := chip_of(cuda.get_device_properties(number))) != self._chip:
                raise NltspError(
                    f"this kernel is for an {self._chip}, and the GPU is an {chip}. "
                    f"Tune again for the {chip}."
                )
            built = compilers.for_the_device(self._source, cache_folder() / "gpu")
            if isinstance(built, Failure):
                raise NotCompiledError(f"the kernel does not compile here: {built.reason}")
            cuda.synchronize()  # This makes the GPU's context the thread's own.
            self._modules[number] = module_of(self._source, built.binary)
        return self._modules[number]


def _at(plan: Plan, sizes: InputSizes, shapes: tuple[Shape, ...]) -> Plan:
    sized = plan.at(sizes.point(sizes.of(shapes)))
    for tensor in (each for each in sized.arrays if each.size > MAX_ELEMENTS):
        raise InputError(
            f"at these sizes {tensor.name} has {tensor.size} elements, and GPU kernels address up "
            "to 2^30. Give smaller inputs, such as a part of the batch."
        )
    return sized


def _shape_of(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))


def _check(name: str, tensor: Tensor, value: Any) -> None:
    dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    if (shape := _shape_of(value), dtype) != (tensor.shape, tensor.dtype):
        raise InputError(
            f"{name} must be {tensor.dtype} of the shape {tensor.shape}, and is "
            f"{dtype} of {shape}. Convert it, or tune for that shape and dtype."
        )
