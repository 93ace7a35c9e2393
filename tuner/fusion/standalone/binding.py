"""Run the fused steps in place of a module, wherever they are known to apply."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .operators import has_strides, laid
from .state import Held, flattened, rebuilt

# Shape, strides and type.
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
# Of the norm. The first call's check is for another model, and not for rounding.
_AGREEING = 0.1


@dataclass(frozen=True)
class Steps:
    """The tensors of a call are its arguments', then the `held` ones, then the `stored` ones.

    Each held tensor has all its paths, so several where it is tied. `tangents` has no layout for
    an output that the loss did not use. `changed` are the tensors that `forward` overwrites.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    arguments: Any
    results: Any
    held: Sequence[Sequence[str]]
    stored: Sequence[Path]
    settings: dict[str, Any]
    layouts: Sequence[Layout]
    learns: Sequence[bool]
    differentiable: Sequence[bool]
    tangents: Sequence[Layout | None]
    changed: Sequence[int]
    is_random: bool


class WithLoss(torch.nn.Module):
    """The module takes the first `count` arguments, and the loss its output and the others."""

    def __init__(self, module: Any, loss: Callable[..., Any], count: int) -> None:
        super().__init__()
        self.module, self.loss, self.count = module, loss, count

    def forward(self, *args: Any) -> Any:
        return self.loss(self.module(*args[: self.count]), *args[self.count :])


class Fused:
    """`calls` counts those that were fused, and `reason` says why the last one was not."""

    def __init__(self, steps: Steps, root: torch.nn.Module) -> None:
        self._steps, self._root, self._held = steps, root, Held(root)
        self._eager = getattr(root.forward, "_eager", root.forward)
        self._stored: dict[torch.device, list[Tensor]] = {}
        self._agrees: bool | None = True if steps.is_random else None
        self._told: set[str] = set()
        self.calls, self.reason = 0, ""

    def __reduce__(self) -> Any:
        """A copy of the module, or a saved one, is eager."""
        return functools.partial, (self._eager,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        self.reason = self._obstacle(args, kwargs, tensors)
        if not self.reason and self._agrees is None:
            self._agrees = self._agree(lambda: self._eager(*args, **kwargs), tensors)
        if not self.reason and not self._agrees:
            self.reason = "it computes something else than what was fused, so fuse it again"
        if not self.reason:
            self.calls += 1
            outputs = _Step.apply(self._steps, *tensors)  # type: ignore[no-untyped-call]
            return rebuilt(self._steps.results, iter(outputs), self._class)
        if torch.is_grad_enabled() and self.reason not in self._told:
            self._told.add(self.reason)
            warnings.warn(f"This call is not fused: {self.reason}.", stacklevel=2)
        return self._eager(*args, **kwargs)

    def _obstacle(self, args: Any, kwargs: Any, tensors: list[Tensor]) -> str:
        """Why the steps do not apply. If they do, `tensors` has theirs."""
        steps = self._steps
        if not torch.is_grad_enabled():
            return "gradients are off"
        try:
            if kwargs:
                bound = inspect.signature(self._eager).bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            if kwargs or flattened(tuple(args), tensors) != steps.arguments:
                return "it has other arguments than the example"
        except TypeError:
            return "it has other arguments than the example"
        if reason := self._change(tensors):
            return reason
        device = tensors[0].device
        if not runs_kernels(device) or any(each.device != device for each in tensors):
            return "its tensors are not all on one NPU"
        if torch.is_autocast_enabled(device.type):
            return "autocast is on around it, so turn that on inside `forward`, and fuse again"
        for at, (each, (shape, strides, dtype)) in enumerate(
            zip(tensors, steps.layouts, strict=False)
        ):
            if each.shape != shape or each.dtype != dtype:
                return "its shapes or types are not the example's"
            if each.requires_grad != steps.learns[at]:
                return "other tensors require gradients than in the example"
            if at in steps.changed and not has_strides(each, strides):
                return "a tensor that it changes has other strides than the example"
        tensors += self._constants(device, len(tensors))
        return ""

    def _change(self, tensors: list[Tensor]) -> str:
        """What the root holds that is not as it was. Its tensors are added to the list."""
        if self._held.is_stale:
            self._held = Held(self._root)
        path, held = "", self._held.getters
        try:
            for path, value in self._steps.settings.items():
                if (now := held[path]()) is not value and repr(now) != repr(value):
                    return f"`{path}` is no longer {value!r}"
            for path, *ties in self._steps.held:
                tensors.append(held[path]())
                if not isinstance(tensors[-1], Tensor):
                    return f"`{path}` is no tensor"
                if any(held[tie]() is not tensors[-1] for tie in ties):
                    return f"`{path}` is no longer tied to `{ties[0]}`"
        except LookupError:
            return f"it has no `{path}`"
        return ""

    def _constants(self, device: torch.device, first: int) -> list[Tensor]:
        if device not in self._stored:
            self._stored[device] = [
                torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype).view(shape).to(device)
                for path, (shape, _, dtype) in zip(
                    self._steps.stored, self._steps.layouts[first:], strict=True
                )
            ]
        return self._stored[device]

    def _agree(self, eager: Callable[[], Any], tensors: list[Tensor]) -> bool:
        theirs: list[Tensor] = []
        changed = [tensors[at] for at in self._steps.changed]
        with torch.no_grad():
            with _restoring(changed):
                flattened(eager(), theirs)
                theirs = [each.clone() for each in theirs]
            with _restoring(changed):
                ours = _Step.apply(self._steps, *tensors)  # type: ignore[no-untyped-call]
                return len(ours) == len(theirs) and all(map(_is_near, ours, theirs))

    def _class(self, name: str) -> Any:
        """A script's own class has moved if the script is now run, and was imported then."""
        home, _, word = name.partition(":")
        beside = type(self._root).__module__
        return getattr(sys.modules.get(home) or sys.modules[beside], word)


def runs_kernels(device: torch.device) -> bool:
    return device.type == "npu" or os.environ.get("TRITON_INTERPRET") == "1"


def on(device: torch.device) -> Any:
    """A launch goes to the current device."""
    return torch.npu.device(device) if device.type == "npu" else contextlib.nullcontext()  # type: ignore[attr-defined]


@contextlib.contextmanager
def _restoring(tensors: list[Tensor]) -> Iterator[None]:
    before = [each.clone() for each in tensors]
    yield
    for each, old in zip(tensors, before, strict=True):
        each.copy_(old)


def _is_near(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or not ours.is_floating_point():
        return ours.shape == theirs.shape
    ours, theirs = (each.float().nan_to_num(0, 0, 0).clamp(-1e15, 1e15) for each in (ours, theirs))
    return bool((ours - theirs).norm() <= _AGREEING * theirs.norm())


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Steps, *tensors: Tensor) -> Any:
        ctx.steps, ctx.device = steps, tensors[0].device
        given = [laid(each, *layout) for each, layout in zip(tensors, steps.layouts, strict=True)]
        with on(ctx.device):
            outputs, saved = steps.forward(ctx.device, *given)
        for at in steps.changed:
            if given[at] is not tensors[at]:
                tensors[at].copy_(given[at])
            torch.autograd.graph.increment_version(tensors[at])
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        outputs = [each.detach() for each in outputs]
        pairs = zip(outputs, steps.differentiable, strict=True)
        ctx.mark_non_differentiable(*(each for each, has_gradient in pairs if not has_gradient))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        tangents = []
        for at, (grad, layout) in enumerate(zip(grads, ctx.steps.tangents, strict=True)):
            if layout:
                shape, _, dtype = layout
                grad = torch.zeros(shape, dtype=dtype, device=ctx.device) if grad is None else grad
                tangents.append(laid(grad, *layout))
            elif grad is not None:
                raise RuntimeError(
                    f"The loss uses output {at}, which the loss that was fused did not. "
                    "Fuse again, with this loss."
                )
        with on(ctx.device):
            return None, *ctx.steps.backward(ctx.device, *ctx.saved_tensors, *tangents)
