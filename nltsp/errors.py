"""The errors that the library raises. Each message names a cause and a remedy."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class NltspError(Exception):
    """Base of every error that nltsp raises on purpose."""


class InputError(NltspError, ValueError):
    """A wrong call, or input that cannot be read. Commands exit with status 2."""


class TuningError(NltspError, RuntimeError):
    """The call was right, but no kernel could be produced. Commands exit with status 1."""


def unknown(what: str, name: str, valid: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest valid one suggested."""
    name, spellings = name[:100], {option.lower(): option for option in valid}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.5)
    hint = f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
    return InputError(
        f"unknown {what} {name!r}.{hint} Choose from: {', '.join(spellings.values())}."
    )


def byte_size(count: float) -> str:
    """A size as messages give it: `192 KiB`."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def check_number(name: str, value: Any, least: float, whole: bool) -> None:
    """Raise `InputError` unless the value is None, or a count or seconds from `least` up."""
    kind: Any = numbers.Integral if whole else numbers.Real
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, kind) or not least <= value < 2**63
    ):
        wanted = f"a whole number from {least} up" if whole else "a positive number of seconds"
        raise InputError(f"{name}={value!r} is impossible. Give {wanted}.")
