"""A call of a kernel, and the launch that it becomes under one configuration."""

from __future__ import annotations

import copy
import inspect
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from nltsp.errors import InputError
from nltsp.schedule.batch import Ints
from tuner.triton.reading import probes
from tuner.triton.reading.frontend import is_jitted, type_of
from tuner.triton.reading.operations import ArrayArgument, dtype_of

# Larger arrays of integers are data, and hold no lengths.
_MOST_LENGTHS = 1 << 20


class UserKernel:
    """A `triton.jit` function under any wrappers, such as `triton.heuristics`."""

    def __init__(self, kernel: Any) -> None:
        self.heuristics: list[Mapping[str, Any]] = []
        while not is_jitted(kernel):
            if not hasattr(kernel, "fn"):
                raise InputError(
                    f"{kernel!r:.60} is not a Triton kernel. Decorate it with @triton.jit first."
                )
            if isinstance(values := getattr(kernel, "values", None), Mapping):
                self.heuristics.append(values)
            kernel = kernel.fn
        self.function, self.name = kernel, kernel.fn.__name__
        self.parameters = inspect.signature(kernel.fn).parameters
        self.constexprs = {
            n for n, p in self.parameters.items() if "constexpr" in str(p.annotation)
        }
        self.defaults = {
            n: p.default for n, p in self.parameters.items() if p.default is not p.empty
        }


@dataclass(frozen=True)
class KernelLaunch:
    """The value of each of a kernel's parameters, the compiler's options, and the grid."""

    values: dict[str, Any]
    options: dict[str, Any]
    grid: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class KernelCall:
    """What the user passes to a kernel: all but a configuration."""

    kernel: UserKernel
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _arrays: dict[tuple[str, int], tuple[str, ArrayArgument]] = field(default_factory=dict)

    @cached_property
    def named(self) -> dict[str, Any]:
        if len(self.args) > len(self.kernel.parameters):
            raise InputError(
                f"{self.kernel.name} takes {len(self.kernel.parameters)} arguments, and is given "
                f"{len(self.args)}. Pass those of a launch."
            )
        return dict(zip(self.kernel.parameters, self.args, strict=False)) | self.kwargs

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors among the arguments, in tuples and descriptors too."""
        found = (leaf for name, value in self.named.items() for leaf in leaves(name, value))
        return {name: tensor for name, each in found if (tensor := tensor_in(each)) is not None}

    def launch(self, config: Any) -> KernelLaunch:
        knobs, given = config.all_kwargs(), self.named
        if twice := sorted(given.keys() & config.kwargs.keys()):
            raise InputError(
                f"{', '.join(twice)} is both tuned and passed to {self.kernel.name}. Leave it out "
                "of the call."
            )
        if config.pre_hook and any(map(is_descriptor, given.values())):
            # Such a hook sets the descriptors' blocks. It might clear a real tensor.
            given = {name: _stand_in(value) for name, value in given.items()}
            config.pre_hook(given | knobs)
            given = self.named | {n: v for n, v in given.items() if is_descriptor(v)}
        values = given | knobs
        for heuristics in self.kernel.heuristics:
            for name, heuristic in heuristics.items():
                values[name] = heuristic(dict(values))
        values = self.kernel.defaults | values
        if lacking := [name for name in self.kernel.parameters if name not in values]:
            raise InputError(
                f"{self.kernel.name} lacks {', '.join(lacking)}. Pass it, or put it in every "
                "configuration."
            )
        own = {name: values.pop(name) for name in self.kernel.parameters}
        grid = tuple(map(int, self.grid(own) if callable(self.grid) else self.grid))
        return KernelLaunch(own, values, (*grid, 1, 1, 1)[:3])

    def array(self, name: str, value: Any) -> tuple[str, ArrayArgument]:
        """Triton's type for a tensor or a descriptor, and what a walk needs to know of it."""
        if (key := (name, id(value))) in self._arrays:
            return self._arrays[key]
        tensor = tensor_in(value)
        assert tensor is not None
        size = span_of(tensor)
        data: list[Ints] = []

        def read() -> Ints | None:
            if not data and not tensor.is_meta and tensor.numel() and size <= _MOST_LENGTHS:
                data.append(tensor.detach().as_strided([size], [1]).cpu().long().numpy())
            return data[0] if data else None

        start = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
        strides = tuple(value.strides) if is_descriptor(value) else None
        dtype, is_aligned = dtype_of(f"i{8 * tensor.itemsize}"), start % probes.ALIGNED == 0
        found = type_of(value), ArrayArgument(name, size, dtype, is_aligned, read, strides)
        if strides is None:  # A descriptor's type has its block, which configurations change.
            self._arrays[key] = found
        return found


def span_of(tensor: torch.Tensor) -> int:
    """The elements of memory from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((extent - 1) * step for extent, step in steps) if tensor.numel() else 1


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An argument, or the items of a tuple, each with a name."""
    if isinstance(value, tuple):
        for at, item in enumerate(value):
            yield from leaves(f"{name}.{at}", item)
    else:
        yield name, value


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def is_whole(value: Any) -> bool:
    return type(value) is int or isinstance(value, numbers.Integral)


def tensor_in(value: Any) -> torch.Tensor | None:
    """The tensor that an argument is, or that a descriptor or `triton.reinterpret` wraps."""
    inner = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    return inner if isinstance(inner, torch.Tensor) else None


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_like(value, device="meta")
    return copy.copy(value) if is_descriptor(value) else value
