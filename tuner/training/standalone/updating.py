"""Run the fused update in place of an optimizer's, on the optimizer's own state."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .binding import Layout, on, runs_kernels
from .operators import laid

# A group's options that decide the formula, by whether they are set.
_FLAGS = ("amsgrad", "maximize", "nesterov", "momentum", "weight_decay", "decoupled_weight_decay")
_ELSEWHERE = ("fused", "capturable", "differentiable")


@dataclass(frozen=True)
class Update:
    """A fused update. Each group has flags, and a layout for each parameter that learns.

    `run` takes, for each group, its numbers, and then each parameter with its gradient and state.
    """

    run: Callable[..., Any]
    groups: Sequence[tuple[Sequence[str], Sequence[Layout]]]


def flags_of(optimizer: Any, group: dict[str, Any]) -> tuple[str, ...]:
    """The flags that choose a group's formula, or none if there is no formula for it."""
    kinds = {torch.optim.SGD: "sgd", torch.optim.Adam: "adam", torch.optim.AdamW: "adam"}
    if type(optimizer) not in kinds or any(map(group.get, _ELSEWHERE)):
        return ()
    if type(optimizer) is torch.optim.AdamW:  # Older releases do not say so.
        group = group | {"decoupled_weight_decay": True}
    return kinds[type(optimizer)], *(flag for flag in _FLAGS if group.get(flag))


def state_names(flags: Sequence[str]) -> list[str]:
    if "sgd" in flags:
        return ["momentum_buffer"] if "momentum" in flags else []
    moments = ["exp_avg", "exp_avg_sq"]
    return [*moments, "max_exp_avg_sq"] if "amsgrad" in flags else moments


def numbers(group: dict[str, Any], step: float) -> dict[str, float]:
    """The numbers that a kernel is given at each step, so that a schedule may change them."""
    rate, decay = float(group["lr"]), float(group["weight_decay"])
    if "betas" not in group:
        momentum, fresh = float(group["momentum"]), 1.0 - group["dampening"]
        return {"rate": rate, "decay": decay, "momentum": momentum, "fresh": fresh}
    first, second = map(float, group["betas"])
    root = (1 - second**step) ** 0.5
    return {
        "rate": rate * root / (1 - first**step),
        "decay": decay,
        "shrink": 1 - rate * decay,
        "fresh": 1 - first,
        "keep_square": second,
        "fresh_square": 1 - second,
        "eps": group["eps"] * root,
    }


def install(update: Update, optimizer: Any) -> None:
    """Fuse all of the optimizer's steps but the first. `optimizer.fused_steps` counts them."""
    eager, told = optimizer.step, set()
    optimizer.fused_steps = 0

    @functools.wraps(eager)
    def step(_: Any, closure: Any = None) -> Any:
        found = _arguments(update, optimizer) if closure is None else "it has a closure"
        if isinstance(found, str):
            if found and found not in told:
                told.add(found)
                warnings.warn(f"This update is not fused: {found}.", stacklevel=2)
            return eager() if closure is None else eager(closure)
        arguments, changed, counters = found
        with torch.no_grad(), on(changed[0].device):
            update.run(changed[0].device, *arguments)
        torch.autograd.graph.increment_version(changed)
        if counters:
            torch._foreach_add_(counters, 1)
        # A scheduler looks at this, to warn of steps in the wrong order.
        optimizer._opt_called, optimizer.fused_steps = True, optimizer.fused_steps + 1
        return None

    optimizer.step = types.MethodType(step, optimizer)


def _arguments(update: Update, optimizer: Any) -> Any:
    """The arguments of `run`, the tensors that it changes and the step counters, or why not."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "it has hooks"
    other = "its groups, options or parameters are not those that were fused"
    if len(optimizer.param_groups) != len(update.groups):
        return other
    arguments, changed, counters = list[Any](), [], []
    for group, (flags, layouts) in zip(optimizer.param_groups, update.groups, strict=True):
        learning = [each for each in group["params"] if each.grad is not None]
        if flags_of(optimizer, group) != flags or len(learning) != len(layouts):
            return other
        names, states = state_names(flags), [optimizer.state.get(each, {}) for each in learning]
        if any(state.get(name) is None for state in states for name in names):
            return ""
        own = [state["step"] for state in states if "step" in state]
        if len(counts := set(map(float, own))) > 1:
            return "its parameters have taken different numbers of steps"
        arguments += numbers(group, max(counts, default=0) + 1).values()
        counters += own
        for each, state, layout in zip(learning, states, layouts, strict=True):
            tensors = [each, *(state[name] for name in names)]
            if each.grad.is_sparse or any(t.shape != layout[0] for t in tensors):
                return other
            if any(laid(t, *layout) is not t for t in tensors):
                return other
            arguments += [each, laid(each.grad, *layout), *tensors[1:]]
            changed += tensors
    if not runs_kernels(changed[0].device) or len({each.device for each in changed}) > 1:
        return "its parameters are not all on one NPU"
    return arguments, changed, counters
