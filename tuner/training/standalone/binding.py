"""Run the fused steps in place of a module, wherever they are known to apply."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .autocasting import autocast_on, noting_regions, without_autocast
from .forms import by_name, flattened, rebuilt
from .operators import has_strides, laid
from .state import Fact, values_of

# Shape, strides and type.
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
# The error allowed, as a share of the norm. It is to catch another model, and not rounding.
_AGREEING = 0.1


@dataclass(frozen=True)
class FusedPasses:
    """A step's two passes. A call's tensors are its arguments', the `held` and the `stored`.

    `held` are places among the `facts`, and `homes` has the module of each class in the `results`.
    `tangents` has no layout for an output that the loss did not use. `changed` are the tensors that
    `forward` overwrites. `autocast` is the type of the autocast around the call, and `regions` has
    that of each region that the step opens itself.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    arguments: Any
    results: Any
    homes: dict[str, str]
    facts: Sequence[Fact]
    held: Sequence[int]
    stored: Sequence[Path]
    layouts: Sequence[Layout]
    learns: Sequence[bool]
    differentiable: Sequence[bool]
    tangents: Sequence[Layout | None]
    changed: Sequence[int]
    is_random: bool
    autocast: torch.dtype | None
    regions: Sequence[torch.dtype | None]


class WithLoss(torch.nn.Module):
    """A module and its loss. The module takes the first `count` arguments, and most keywords.

    The loss takes the other arguments, and the keywords that are named in `targets`.
    """

    def __init__(
        self, module: Any, loss: Callable[..., Any], count: int, targets: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.module, self.loss, self.count, self.targets = module, loss, count, tuple(targets)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs, targets = self.split(args, kwargs)
        return self.loss(self.module(*args, **kwargs), *targets)

    def split(self, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The module's arguments and keywords, and the loss's targets."""
        own = {name: each for name, each in kwargs.items() if name not in self.targets}
        named = (kwargs[name] for name in self.targets if name in kwargs)
        return args[: self.count], own, (*args[self.count :], *named)


def binder(root: Any) -> Callable[[Any, Any], Any]:
    """A function from a call's arguments and keywords to one value, the same for like calls."""
    if not isinstance(root, WithLoss):
        return functools.partial(by_name, inspect.signature(getattr(root, "forward", root)))
    inner = binder(root.module)

    def bound(args: Any, kwargs: Any) -> Any:
        args, kwargs, targets = root.split(args, kwargs)
        return inner(args, kwargs), targets

    return bound


class Fused:
    """A fused `forward`. `calls` counts fused calls, and `reason` says why one was eager."""

    def __init__(self, steps: FusedPasses, root: torch.nn.Module) -> None:
        self._steps, self._root = steps, root
        self._eager = getattr(root.forward, "_eager", root.forward)
        self.__signature__ = inspect.signature(self._eager)
        self._bound = binder(root)
        self._stored: dict[torch.device, list[Tensor]] = {}
        # How eager differed on the first call, or None until that is known.
        self._difference: str | None = "" if steps.is_random and not steps.regions else None
        self._told: set[str] = set()
        self.calls, self.reason = 0, ""

    def __reduce__(self) -> Any:
        """Copy or save the eager `forward`, so that a copy of the module is eager."""
        return functools.partial, (self._eager,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        steps, tensors = self._steps, list[Tensor]()
        self.reason = self._obstacle(args, kwargs, tensors)
        if not self.reason and self._difference is None:
            eager = functools.partial(self._eager, *args, **kwargs)
            if steps.is_random:  # No results can be compared, so eager's is the call's.
                result, self._difference = self._watched(eager, tensors[0].device)
                return result
            self._difference = self._compared(eager, tensors)
        self.reason = self.reason or self._difference or ""
        if not self.reason:
            self.calls += 1
            *outputs, _ = _FusedFunction.apply(steps, *tensors)  # type: ignore[no-untyped-call]
            return rebuilt(steps.results, iter(outputs), self._class, tensors[0].device)
        if torch.is_grad_enabled() and self.reason not in self._told:
            self._told.add(self.reason)
            warnings.warn(f"This call is not fused: {self.reason}.", stacklevel=2)
        return self._eager(*args, **kwargs)

    def _obstacle(self, args: Any, kwargs: Any, tensors: list[Tensor]) -> str:
        """The reason that the passes do not apply, or "" once `tensors` is filled for them."""
        steps = self._steps
        if not torch.is_grad_enabled():
            return "gradients are off"
        try:
            if flattened(self._bound(args, kwargs), tensors) != steps.arguments:
                return "it has other arguments than the example"
        except TypeError:
            return "it has other arguments than the example"
        if isinstance(values := values_of(self._root, steps.facts), str):
            return values
        tensors += [values[place] for place in steps.held]
        device = tensors[0].device
        if not runs_kernels(device) or any(each.device != device for each in tensors):
            return "its tensors are not all on one NPU"
        if (dtype := autocast_on(device.type)) != steps.autocast:
            now, then = (f"on, with {each}" if each else "off" for each in (dtype, steps.autocast))
            return f"autocast is {now}, and when the step was fused it was {then}"
        for at, (each, (shape, strides, dtype)) in enumerate(
            zip(tensors, steps.layouts, strict=False)
        ):
            if each.shape != shape or each.dtype != dtype:
                return "its shapes or types are not the example's"
            if each.requires_grad != steps.learns[at]:
                return "other tensors require gradients than in the example"
            if at in steps.changed and not has_strides(each, strides):
                return "a tensor that it changes has other strides than the example"
        starts = [each.untyped_storage().data_ptr() for each in tensors if steps.changed]
        counts = Counter(starts)
        if any(counts[starts[at]] > 1 for at in steps.changed):
            return "a tensor that it changes shares its memory with another"
        tensors += self._constants(device, len(tensors))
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

    def _watched(self, eager: Callable[[], Any], device: torch.device) -> tuple[Any, str]:
        """Eager's result, and the reason not to fuse if it opens other regions of autocast."""
        if not self._steps.regions:
            return eager(), ""
        with noting_regions(device.type) as regions:
            result = eager()
        if regions == [*self._steps.regions]:
            return result, ""
        return result, f"its own autocast is not as recorded, so see that it names '{device.type}'"

    def _compared(self, eager: Callable[[], Any], tensors: list[Tensor]) -> str:
        theirs: list[Tensor] = []
        changed = [tensors[at] for at in self._steps.changed]
        with torch.no_grad():
            with _restoring(changed):
                result, difference = self._watched(eager, tensors[0].device)
                flattened(result, theirs, {})
                theirs = [each.clone() for each in theirs]
            # Autocast keeps its casts of weights, and these would give no gradients.
            torch.clear_autocast_cache()
            with _restoring(changed):
                *ours, _ = _FusedFunction.apply(self._steps, *tensors)  # type: ignore[no-untyped-call]
                if len(ours) == len(theirs) and all(map(_is_near, ours, theirs)):
                    return difference
        return difference or "it computes something else than what was fused, so fuse it again"

    def _class(self, name: str) -> Any:
        """The class of this name.

        A script's class moves between modules if it is run or imported.
        """
        home = sys.modules.get(self._steps.homes[name]) or sys.modules["__main__"]
        return getattr(home, name)


def runs_kernels(device: torch.device) -> bool:
    return device.type == "npu" or os.environ.get("TRITON_INTERPRET") == "1"


def on(device: torch.device) -> Any:
    """A context in which `device` is the current one, because a launch goes to that device."""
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
    # In the interpreter eager has the CPU's autocast, which widens fewer results than an NPU's.
    if ours.dtype != theirs.dtype and ours.device.type != "cpu":
        return False
    ours, theirs = (each.float().nan_to_num(0, 0, 0).clamp(-1e15, 1e15) for each in (ours, theirs))
    return bool((ours - theirs).norm() <= _AGREEING * theirs.norm())


class _FusedFunction(torch.autograd.Function):
    """The passes for autograd. An empty last output ties gradients to all of the inputs."""

    @staticmethod
    def forward(ctx: Any, steps: FusedPasses, *tensors: Tensor) -> Any:
        ctx.steps, ctx.device = steps, tensors[0].device
        given = [laid(each, *layout) for each, layout in zip(tensors, steps.layouts, strict=True)]
        with on(ctx.device), without_autocast(ctx.device.type):
            outputs, saved = steps.forward(ctx.device, *given)
        for at in steps.changed:
            if given[at] is not tensors[at]:
                tensors[at].copy_(given[at])
            torch.autograd.graph.increment_version(tensors[at])
        ctx.save_for_backward(link := torch.empty(0, device=ctx.device), *saved)
        ctx.set_materialize_grads(False)
        outputs = [each.detach() for each in outputs]
        pairs = zip(outputs, steps.differentiable, strict=True)
        ctx.mark_non_differentiable(*(each for each, has_gradient in pairs if not has_gradient))
        return *outputs, link

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        tangents = []
        for at, (grad, layout) in enumerate(zip(grads[:-1], ctx.steps.tangents, strict=True)):
            if layout:
                shape, _, dtype = layout
                grad = torch.zeros(shape, dtype=dtype, device=ctx.device) if grad is None else grad
                tangents.append(laid(grad, *layout))
            elif grad is not None:
                raise RuntimeError(
                    f"The loss uses output {at}, which the loss that was fused did not. "
                    "Fuse again, with this loss."
                )
        link, *saved = ctx.saved_tensors

        def gradients() -> Any:
            with on(ctx.device), without_autocast(ctx.device.type):
                return tuple(ctx.steps.backward(ctx.device, *saved, *tangents))

        if torch.is_grad_enabled():
            return None, *_Gradients.apply(gradients, link, *tangents)  # type: ignore[no-untyped-call]
        return None, *gradients()


class _Gradients(torch.autograd.Function):
    """Keeps a step's gradients from passing for constants under `create_graph`."""

    @staticmethod
    def forward(_: Any, gradients: Callable[[], Any], *sources: Tensor) -> Any:
        return gradients()

    @staticmethod
    def backward(_: Any, *grads: Tensor) -> Any:
        raise RuntimeError(
            "A fused step has no gradients of gradients. Use the module without fused_step here."
        )
