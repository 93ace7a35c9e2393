"""Nested arguments and results, as a literal and a list of tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

SETTINGS = (bool, int, float, str, type(None))
_MAX_DEPTH = 32


def by_name(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments in one order, whether they go by position or by keyword, or TypeError.

    Those that only repeat a default are left out.
    """
    found: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            found |= {key: value[key] for key in sorted(value)}
        elif value is not parameter.default or isinstance(value, torch.Tensor):
            found[name] = value
    return found


def flattened(
    value: Any, tensors: list[torch.Tensor], classes: dict[str, type] | None = None, depth: int = 0
) -> Any:
    """Move the tensors in a nested value to the list. What is left is a literal, or TypeError.

    A step's result may also hold devices, classes and plain objects, such as a cache of keys and
    values. For one, pass `classes`, which gets each class under its name in the literal.
    """
    kind = type(value)
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor",)
    if isinstance(value, (*SETTINGS, torch.dtype)):
        return ("setting", value)
    if depth > _MAX_DEPTH:
        raise TypeError(f"{kind.__name__} that holds itself")
    if kind in (tuple, list):
        return (kind.__name__, *(flattened(each, tensors, classes, depth + 1) for each in value))
    if classes is not None and kind is torch.device:
        return ("device",)
    if classes is not None and isinstance(value, type):
        classes[value.__name__] = value
        return ("class", value.__name__)
    items = _items(value, is_result=classes is not None)
    if classes is not None:
        classes[kind.__name__] = kind
    members = ((key, flattened(each, tensors, classes, depth + 1)) for key, each in items.items())
    return (kind.__name__, *members)


def _items(value: Any, is_result: bool) -> Mapping[Any, Any]:
    kind = type(value)
    if isinstance(value, Mapping):
        items = value
    elif hasattr(value, "_asdict"):
        items = value._asdict()
    elif hasattr(value, "__dataclass_fields__") or (is_result and _is_plain(value)):
        items = vars(value)
    else:
        raise TypeError(kind.__name__)
    if not all(isinstance(key, SETTINGS) for key in items):
        raise TypeError(f"{kind.__name__} with such keys")
    return items


def _is_plain(value: Any) -> bool:
    """Whether all that there is to an object is its class and its attributes."""
    kind: Any = type(value)
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    is_simple = kind.__new__ is object.__new__ and not has_slots and not callable(value)
    return is_simple and hasattr(value, "__dict__")


def rebuilt(
    form: Any,
    tensors: Iterator[torch.Tensor],
    classes: Callable[[str], Any],
    device: torch.device | None = None,
) -> Any:
    kind, *members = form
    if kind in ("tensor", "setting"):
        return members[0] if members else next(tensors)
    if kind in ("device", "class"):
        return classes(members[0]) if members else device
    if kind in ("tuple", "list"):
        found = [rebuilt(each, tensors, classes, device) for each in members]
        return found if kind == "list" else tuple(found)
    items = {key: rebuilt(each, tensors, classes, device) for key, each in members}
    if kind == "dict":
        return items
    if issubclass(made := classes(kind), (dict, tuple)):
        return made(**items)
    if issubclass(made, Mapping):
        return made(items)
    vars(value := object.__new__(made)).update(items)  # Its `__init__` has run already.
    return value


def with_tensors(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """A copy of a nested value, with these tensors in the places of its own."""
    classes: dict[str, type] = {}
    return rebuilt(flattened(value, [], classes), tensors, classes.__getitem__, torch.device("cpu"))
