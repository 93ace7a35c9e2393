"""A case is a kernel, the values that its knobs may take, and arguments to launch it with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Invocation:
    """An invocation is all that a launch needs but the knobs, and what the launch should give."""

    # A tuple, or a function of the kernel's arguments by name.
    grid: Any
    args: tuple[Any, ...]
    # The constexprs that are not tuned.
    kwargs: dict[str, Any]
    # The tensors among `args` that the kernel writes.
    results: tuple[torch.Tensor, ...]
    # The values of `results` after one launch, whether or not that launch has happened.
    expected: Callable[[], tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class KernelCase:
    """A case is a kernel that gives the right result with every combination in its space."""

    # A triton.jit function, maybe under triton.heuristics, and not under autotune.
    kernel: Any
    space: dict[str, list[int]]
    key: list[str]
    # Seeded CPU tensors of ragged sizes, small enough for Triton's interpreter.
    small: Callable[[], Invocation]
    # The sizes of a real model, on the meta device, where `expected` need not work.
    large: Callable[[], Invocation]


class SeededTensors:
    """Seeded tensors have the same values each time, or no values on the meta device."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def normal(
        self, *shape: int, dtype: torch.dtype = torch.float16, scale: float = 1.0
    ) -> torch.Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._device)
        return (values * scale).to(dtype)

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32
    ) -> torch.Tensor:
        return torch.randint(
            low, high, shape, generator=self._generator, dtype=dtype, device=self._device
        )

    def permutation(self, length: int) -> torch.Tensor:
        return torch.randperm(
            length, generator=self._generator, dtype=torch.int32, device=self._device
        )

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)
