"""Count a package's launches, and estimate its time and eager PyTorch's where there is no device.

A vendor's product is priced as our own kernel for that layer is. So neither side gains by a guess
at the other's speed, and they differ in their launches and in their passes over memory.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from nltsp.ir.sizes import value_at
from tuner.backends.roles import Prices
from tuner.graph.layers import Layer
from tuner.importers.original import Original
from tuner.session.package.building import PackageBuilder

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "matmul", "linear", "einsum", "convolution"}
_PRODUCT_STARTS = ("conv1d", "conv2d", "conv3d", "conv_transpose", "scaled_dot_product")
# These read no more of an operand than they pick from it.
_PICKS = {"embedding", "index", "index_select", "gather"}
# They launch nothing, or only serve to hand the original its inputs.
_FREE = {"empty", "new_empty", "empty_like", "empty_permuted", "from_numpy"}
_OF_THE_HOST_IN_A_GRAPH = 0.01


@dataclass(frozen=True)
class OperatorCall:
    """One of torch's operators, as it was called."""

    is_product: bool
    read_bytes: int
    written_bytes: int


@dataclass(frozen=True)
class LaunchCost:
    """The counts of our `kernels` and torch's `operators`, and their time on device and host."""

    kernels: int = 0
    operators: int = 0
    device_us: float = 0.0
    host_us: float = 0.0

    def __add__(self, other: LaunchCost) -> LaunchCost:
        return LaunchCost(
            self.kernels + other.kernels,
            self.operators + other.operators,
            self.device_us + other.device_us,
            self.host_us + other.host_us,
        )

    @property
    def call_us(self) -> float:
        """The time of a whole network of these launches. The host runs ahead of the device."""
        return max(self.device_us, self.host_us)

    def of_a_layer_us(self, is_replayed: bool) -> float:
        """What a layer costs. Within a network either side may be the slower, so both count.

        A graph that `is_replayed` launches nothing, so there the host's time only settles a tie.
        """
        return self.device_us + self.host_us * (_OF_THE_HOST_IN_A_GRAPH if is_replayed else 1)


class LayerCosts:
    """The costs of layers that have fixed sizes. Without `prices`, all times are 0."""

    def __init__(self, builder: PackageBuilder, prices: Prices | None) -> None:
        self._builder, self._prices = builder, prices
        self._known = dict[tuple[object, bool], LaunchCost]()
        self._calls = dict[object, list[OperatorCall]]()

    def of(self, layer: Layer, is_ours: bool) -> LaunchCost:
        if (key := (layer.kind, is_ours)) not in self._known:
            self._known[key] = self._as_kernels(layer) if is_ours else self._in_torch(layer)
        return self._known[key]

    def whole(self, layers: Sequence[Layer], ours: Collection[str]) -> LaunchCost:
        return sum((self.of(k, k.task.unsized.spec in ours) for k in layers), LaunchCost())

    def eager(self, original: Original, layers: Sequence[Layer]) -> LaunchCost | None:
        """The cost of the operators of the layers' original, or None if that is not PyTorch's."""
        if original.peer != "PyTorch":
            return None
        calls, is_whole = operators_of(original.run, *original.examples)
        return self._priced(calls, sum(map(self._products_us, layers))) if is_whole else None

    def _as_kernels(self, layer: Layer) -> LaunchCost:
        kernel = self._builder.kernel_at(layer.task.unsized.spec, layer.sizes)
        functions = [call.kernel for call in kernel.source.plan.calls]
        if not (prices := self._prices):
            return LaunchCost(len(functions))
        device_us = prices.kernels_us(kernel.program, functions, layer.sizes)
        return LaunchCost(len(functions), 0, device_us, len(functions) * prices.kernel_call_us)

    def _in_torch(self, layer: Layer) -> LaunchCost:
        return self._priced(self._operators(layer), self._products_us(layer))

    def _priced(self, calls: Sequence[OperatorCall], products_us: float) -> LaunchCost:
        if not (prices := self._prices):
            return LaunchCost(0, len(calls))
        others = (
            prices.operator_us(c.read_bytes, c.written_bytes) for c in calls if not c.is_product
        )
        return LaunchCost(
            0, len(calls), products_us + sum(others), len(calls) * prices.operator_call_us
        )

    def _products_us(self, layer: Layer) -> float:
        products = [call for call in self._operators(layer) if call.is_product]
        if not (products and (prices := self._prices)):
            return 0.0
        if layer.task.unsized.spec in self._builder.kernels:
            return self.of(layer, True).device_us
        problem = layer.task.problem
        moving_us = sum(
            prices.operator_us(call.read_bytes, call.written_bytes) for call in products
        )
        return max(moving_us, prices.product_us(problem.flops, problem.inputs[0].item_bytes))

    def _operators(self, layer: Layer) -> list[OperatorCall]:
        if layer.kind not in self._calls:
            own = self._builder.in_torch[layer.task.unsized.spec]
            (call,), tensors = own.plan.calls, {t.name: t.at(layer.sizes) for t in own.plan.arrays}
            taken = (tensors[place.array] for place in call.arguments)
            given = [
                torch.empty(t.shape, dtype=getattr(torch, t.dtype), device="meta") for t in taken
            ]
            sizes = (value_at(size, layer.sizes) for size in call.sizes)
            self._calls[layer.kind], _ = operators_of(own.function, *given, *sizes)
        return self._calls[layer.kind]


def operators_of(function: Callable[..., Any], *arguments: Any) -> tuple[list[OperatorCall], bool]:
    """The operators that a function calls, other than views, and whether those are all of them.

    They get tensors with no memory, so the list ends where the function needs a tensor's values.
    """
    with _Noting() as mode:
        try:
            function(*arguments)
        except RuntimeError:
            return list(mode.calls), False
    return list(mode.calls), True


class _Noting(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls = list[OperatorCall]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "numpy":  # The original hands its results over.
            return np.empty(0, np.int16)
        if name.startswith("_assert"):
            return None
        args, named = tree_map(_without_memory, (args, kwargs or {}))
        result = func(*args, **named)
        is_in_place = named.pop("out", None) is not None or (name[-1:] == "_" != name[-2:-1])
        read, written = _tensors([args, [*named.values()]]), _tensors(result)
        storages = {each.untyped_storage()._cdata for each in read}
        is_view = all(each.untyped_storage()._cdata in storages for each in written)
        if written and name not in _FREE and (is_in_place or not is_view):
            written_bytes = sum(map(_size_bytes, written))
            sizes = [*map(_size_bytes, read[name in ("copy_", "fill_") :])]
            read_bytes = sum(min(n, written_bytes) if name in _PICKS else n for n in sizes)
            is_product = name in _PRODUCTS or name.startswith(_PRODUCT_STARTS)
            self.calls.append(OperatorCall(is_product, read_bytes, written_bytes))
        return result


def _without_memory(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to("meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _size_bytes(tensor: torch.Tensor) -> int:
    """A dimension that is broadcast counts once."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return prod(extent for extent, step in steps if step) * tensor.element_size()
