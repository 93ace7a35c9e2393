"""Nested arguments and results, as a literal and a list of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

SETTINGS = (bool, int, float, str, type(None))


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
    return ("dict" if kind is dict else kind.__name__, *members)


def rebuilt(form: Any, tensors: Iterator[torch.Tensor], classes: Callable[[str], Any]) -> Any:
    kind, *members = form
    if kind in ("tensor", "setting"):
        return members[0] if members else next(tensors)
    if kind in ("tuple", "list"):
        found = [rebuilt(each, tensors, classes) for each in members]
        return found if kind == "list" else tuple(found)
    items = {key: rebuilt(each, tensors, classes) for key, each in members}
    if kind == "dict":
        return items
    if issubclass(made := classes(kind), (dict, tuple)):
        return made(**items)
    vars(value := object.__new__(made)).update(items)  # Its `__post_init__` has run already.
    return value


def classes_in(value: Any) -> dict[str, type]:
    """The classes in a nested value, by the names that `flattened` gives them."""
    if isinstance(value, torch.Tensor):
        return {}
    inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    found = {type(value).__name__: type(value)}
    for member in value if isinstance(value, (tuple, list)) else inside.values():
        found |= classes_in(member)
    return found
