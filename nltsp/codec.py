"""Parse JSON that may be damaged, and convert frozen dataclasses to JSON and back."""

import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
MAX_DEPTH = 64


class NewerFormatError(ValueError):
    """The data was written by a later release."""


def parse_json(text: str | bytes) -> Any:
    """A JSON value shallow enough to walk by recursion. Raises `ValueError` with the reason."""
    too_deep = f"it is nested more than {MAX_DEPTH} deep"
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError:
        raise ValueError("it is not JSON, or is cut short") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = [each for each in level if type(each) in (list, dict)]
        if not holders:
            return value
        level = [item for h in holders for item in (h.values() if type(h) is dict else h)]
    raise ValueError(too_deep)


def check_format(data: Any, noun: str, newest: int) -> None:
    """Raises `ValueError` unless `data` names a format that this release reads."""
    version: Any = data.get("format") if isinstance(data, dict) else None
    if not _is_whole(version) or not 0 < version < 1000:
        raise ValueError("it has no format number")
    if version > newest:
        raise NewerFormatError(f"is in {noun} format {version:g}; this nltsp reads up to {newest}")


def _is_whole(data: Any) -> bool:
    """Whether a number is whole.

    JSON has one kind of number, so other programs may write 4 as 4.0.
    """
    is_whole = type(data) is int or (type(data) is float and data.is_integer())
    return is_whole and abs(data) < 1 << 63


def encode(value: Any) -> Any:
    """A dataclass or tuple as JSON values, without the fields that have their default."""
    if isinstance(value, tuple):
        return [item if type(item) is int else encode(item) for item in value]
    if (defaults := _defaults(typing.cast(Any, type(value)))) is None:
        return value
    return {
        name: encode(item)
        for name, default in defaults
        if (item := getattr(value, name)) != default
    }


@functools.cache
def _defaults(kind: type) -> list[tuple[str, Any]] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return [(field.name, field.default) for field in dataclasses.fields(kind)]


def decode(kind: type[T], data: Any, where: str = "") -> T:
    """A `kind` from JSON values, ignoring extra keys. Raises `ValueError` naming a bad field."""
    return typing.cast(T, _decoder(typing.cast(Any, kind), where or kind.__name__.lower())(data))


@functools.cache
def _decoder(kind: Any, where: str) -> Callable[[Any], Any]:
    """The function that decodes a type, cached because a file may hold a million values."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType and arguments == (int, str):
        whole, text = _decoder(int, where), _decoder(str, where)
        return lambda data: text(data) if type(data) is str else whole(data)
    if origin is types.UnionType:
        inner = _decoder(arguments[0], where)
        return lambda data: None if data is None else inner(data)
    if origin is tuple:
        item = _decoder(arguments[0], where)
        return _checked(where, lambda d: type(d) is list, lambda d: tuple(map(item, d)))
    if origin is dict:
        item = _decoder(arguments[1], where)
        return _checked(where, lambda d: type(d) is dict, lambda d: {k: item(d[k]) for k in d})
    if kind is float:
        return _checked(where, lambda d: type(d) in (int, float) and abs(d) < 1e300, float)
    if kind is int:
        return _checked(where, _is_whole, int)
    if kind is bool:
        return _checked(where, lambda d: d in (True, False), bool)  # pandas writes 1.0.
    if kind is str:
        # JSON can spell half a surrogate pair, which could not be written to a report later.
        return _checked(
            where, lambda d: type(d) is str, lambda d: d.encode(errors="replace").decode()
        )
    if issubclass(kind, enum.Enum):
        return _checked(where, list(kind).__contains__, kind)
    hints = typing.get_type_hints(kind)
    if dataclasses.is_dataclass(kind):
        return _checked(where, lambda d: type(d) is dict, _by_name(kind, hints, where))
    parts = [_decoder(hint, where) for hint in hints.values()]
    return _checked(
        where,
        lambda d: type(d) is list and len(d) == len(parts),
        lambda d: kind(*(part(value) for part, value in zip(parts, d, strict=True))),
    )


def _checked(
    where: str, fits: Callable[[Any], bool], convert: Callable[[Any], Any]
) -> Callable[[Any], Any]:
    def decoder(data: Any) -> Any:
        if not fits(data):
            raise ValueError(f"{where} cannot be {data!r:.40}")
        return convert(data)

    return decoder


def _by_name(kind: Any, hints: dict[str, Any], where: str) -> Callable[[Any], Any]:
    fields = {
        f.name: _decoder(hints[f.name], f"{where}.{f.name}") for f in dataclasses.fields(kind)
    }
    required = [f.name for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING]

    def build(data: dict[str, Any]) -> Any:
        for name in required:
            if name not in data:
                raise ValueError(f"{where} lacks the field {name!r}")
        # A table that is saved as records has null where a record left a field out.
        given = (n for n in fields if data.get(n) is not None or n in required)
        return kind(**{name: fields[name](data[name]) for name in given})

    return build
