"""What a module holds: the tensors that it may read, and its settings.

Both are found by path, so that the very same ones are found in another instance.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

Getter = Callable[[], Any]
SETTINGS = (bool, int, float, str, type(None))
_DEPTH, _ITEMS = 3, 256
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULES_OWN = {*vars(torch.nn.Module()), "forward"} - {"training"}


class Held:
    """`getters` read each tensor and each setting, by its path, as it is at the time."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.getters: dict[str, Getter] = {}
        self._holders: list[tuple[Getter, Any]] = []
        self._add("", root, _DEPTH, {id(root)})

    @property
    def is_stale(self) -> bool:
        """Whether something on a path has been replaced, such as a layer."""
        try:
            return any(get() is not holder for get, holder in self._holders)
        except LookupError:
            return True

    def _add(self, path: str, value: Any, depth: int, seen: set[int]) -> None:
        is_module = isinstance(value, torch.nn.Module)
        for name, get in _members(value, is_root=not path):
            member, inner = get(), f"{path}.{name}".removeprefix(".")
            if isinstance(member, (torch.Tensor, *SETTINGS)):
                self.getters[inner] = get
                continue
            self._holders.append((get, member))
            if depth and id(member) not in seen:
                seen.add(id(member))
                self._add(inner, member, _DEPTH if is_module else depth - 1, seen)


def _members(value: Any, is_root: bool) -> Iterator[tuple[Any, Getter]]:
    if isinstance(value, torch.nn.Module):
        own = vars(value)
        yield from _items(own, [name for name in own if name not in _MODULES_OWN])
        for kind in ("_parameters", "_buffers", "_modules"):
            yield from _items(own[kind], own[kind])
        yield "(class)", lambda: type(value).__name__
        yield "(layers)", lambda: len(own["_modules"])
        if not is_root:  # The root's hooks run around the fused step.
            hooks = [own[kind] for kind in _HOOKS]
            yield "(hooks)", lambda: sum(map(len, hooks))
        if not type(value).__module__.startswith("torch."):
            forward = inspect.unwrap(type(value).forward)
            yield "(forward)", lambda: forward
            yield "(source)", functools.partial(_digest, forward)
    elif isinstance(value, functools.partial):
        yield from _attributes(value, ("func", "args", "keywords"))
    elif inspect.ismethod(value):
        yield from _attributes(value, ("__self__", "__func__"))
    elif inspect.isfunction(value):
        code, scope = value.__code__, value.__globals__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            yield name, functools.partial(_contents, cell)
        names = [name for name in code.co_names if name in scope]
        yield from _items(scope, [n for n in names if not inspect.isfunction(scope[n])])
        yield from _attributes(value, ("__defaults__",) * bool(value.__defaults__))
    elif isinstance(value, (dict, list, tuple)):
        if len(value) <= _ITEMS:
            yield "(length)", value.__len__
            keys = value if isinstance(value, dict) else range(len(value))
            yield from _items(value, [key for key in keys if isinstance(key, SETTINGS)])
    elif callable(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
        yield from _items(vars(value), vars(value))


def _items(holder: Any, keys: Any) -> Iterator[tuple[Any, Getter]]:
    return ((key, functools.partial(holder.__getitem__, key)) for key in keys)


def _attributes(holder: Any, names: Any) -> Iterator[tuple[str, Getter]]:
    return ((name, functools.partial(getattr, holder, name)) for name in names)


@functools.cache
def _digest(function: Any) -> str:
    try:
        text = inspect.getsource(function)
    except (OSError, TypeError):
        return ""
    return hashlib.sha256("".join(text.split()).encode()).hexdigest()[:12]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It has not been assigned yet.
        return None


def flattened(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Move the tensors in a nested value to the list. What is left is a literal, or TypeError."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor",)
    if isinstance(value, SETTINGS):
        return ("setting", value)
    kind = type(value)
    if kind in (tuple, list):
        return (kind.__name__, *(flattened(each, tensors) for each in value))
    if isinstance(value, dict):
        items = value
    elif hasattr(value, "_asdict"):
        items = value._asdict()
    elif hasattr(value, "__dataclass_fields__"):
        items = vars(value)
    else:
        raise TypeError(kind.__name__)
    if not all(isinstance(key, SETTINGS) for key in items):
        raise TypeError(f"{kind.__name__} with such keys")
    members = ((key, flattened(each, tensors)) for key, each in items.items())
    return ("dict" if kind is dict else f"{kind.__module__}:{kind.__name__}", *members)


def rebuilt(form: Any, tensors: Iterator[torch.Tensor], classes: Callable[[str], Any]) -> Any:
    kind, *members = form
    if kind in ("tensor", "setting"):
        return members[0] if members else next(tensors)
    if kind in ("tuple", "list"):
        found = [rebuilt(each, tensors, classes) for each in members]
        return found if kind == "list" else tuple(found)
    items = {key: rebuilt(each, tensors, classes) for key, each in members}
    return items if kind == "dict" else classes(kind)(**items)


def classes_in(value: Any) -> dict[str, type]:
    """Those of a nested value, by the names that `flattened` gives them."""
    if isinstance(value, torch.Tensor):
        return {}
    inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    found = {f"{type(value).__module__}:{type(value).__name__}": type(value)}
    for member in value if isinstance(value, (tuple, list)) else inside.values():
        found |= classes_in(member)
    return found
