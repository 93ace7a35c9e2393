"""See that all that a step read from Python is as it was, and find the tensors that it holds."""

from __future__ import annotations

import ast
import enum
import functools
import hashlib
import inspect
import numbers
import os
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .forms import SETTINGS

# A value: the place of its holder, the way from that to it with a key, and then its description,
# or the place of the earlier value that it is. The root has the place 0, and no fact.
Fact = tuple[int, str, Any, "str | int"]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_DEVICE = re.compile(r"(cpu|npu|cuda)(:\d+)?")


def _forward(module: Any, _: Any) -> Any:
    found = getattr(module.forward, "_eager", module.forward)
    if isinstance(found, functools.partial) and not (found.args or found.keywords):
        found = found.func
    return getattr(found, "__func__", found)


def _variable(_: Any, name: str) -> str:
    """A digest of an environment variable, because a package must not hold a secret."""
    text = repr(os.environ.get(name)).encode(errors="replace")
    return f"what it was in the environment ({hashlib.sha256(text).hexdigest()[:8]})"


WAYS: dict[str, Callable[[Any, Any], Any]] = {
    "attribute": getattr,
    "item": lambda holder, key: holder[key],
    "global": lambda function, name: function.__globals__[name],
    "cell": lambda f, name: f.__closure__[f.__code__.co_freevars.index(name)].cell_contents,
    "forward": _forward,
    "environment": _variable,
    "hooks": lambda module, _: sum(len(getattr(module, kind)) for kind in _HOOKS),
}


def values_of(root: Any, facts: Sequence[Fact]) -> list[Any] | str:
    """The values that the facts describe, by their places, or else what has changed."""
    values = [root]
    for holder, way, key, expected in facts:
        try:
            values.append(value := WAYS[way](values[holder], key))
        except (AttributeError, LookupError, TypeError, ValueError):
            return f"there is no `{path_of(facts, len(values))}`"
        if isinstance(expected, int):
            if value is not values[expected]:
                paths = path_of(facts, len(values) - 1), path_of(facts, expected)
                return "`{}` is no longer tied to `{}`".format(*paths)
        elif described(value) != expected:
            return f"`{path_of(facts, len(values) - 1)}` is no longer {expected}"
    return values


def path_of(facts: Sequence[Fact], place: int) -> str:
    if not place:
        return ""
    holder, _, key, _ = facts[place - 1]
    return f"{path_of(facts, holder)}.{key}".removeprefix(".")


def described(value: Any) -> str:
    """A description of a value that holds in another process, device or release of torch."""
    if isinstance(value, torch.Tensor):
        return "a tensor"
    if isinstance(value, torch.nn.Module):
        return f"a {type(value).__name__} of {len(value._modules)} layers"
    if isinstance(value, torch.device) or (isinstance(value, str) and _DEVICE.fullmatch(value)):
        return "a device"
    if isinstance(value, (*SETTINGS, numbers.Number, torch.dtype, enum.Enum)):
        return str(value)
    if isinstance(value, (dict, list, tuple)):
        return f"{len(value)} items"
    if isinstance(value, types.FunctionType) and not is_torchs(value):
        return f"the function that it was ({_digest(value.__code__)})"
    if isinstance(value, type) or inspect.isroutine(value):
        return f"`{getattr(value, '__name__', '')}`"
    return f"a {type(value).__name__}"


def is_torchs(value: Any) -> bool:
    return f"{value.__module__}.".startswith("torch.")


@functools.cache
def _digest(code: types.CodeType) -> str:
    """A digest of a function's source. For a lambda, the rest of its line is left out."""
    try:
        text = inspect.getsource(code)
        if code.co_name == "<lambda>":
            nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
            own = [
                n for n in nodes if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno
            ]
            text = "".join(ast.unparse(node.body) for node in own)
            text += str([each for each in code.co_consts if isinstance(each, float)])
    except (OSError, SyntaxError):
        text = repr(code.co_names)
    return hashlib.sha256("".join(text.split()).encode()).hexdigest()[:8]
