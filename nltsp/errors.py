"""The errors that the library raises. Each message names a cause and a remedy."""

import difflib
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_IN_A_CLONE = "In a clone of nltsp, run: pip install"
_REMEDIES = {
    **dict.fromkeys(
        ("torch", "sympy"), f"{_IN_A_CLONE} '.[torch]'. With nltsp-runtime, run: pip install torch"
    ),
    **dict.fromkeys(("sklearn", "xgboost"), f"{_IN_A_CLONE} '.[train]'"),
    **{name: f"Run: pip install {name}" for name in ("ml_dtypes", "onnxruntime")},
    **dict.fromkeys(
        ("jinja2", "onnx", "psutil", "rich", "scipy", "threadpoolctl", "tvm"),
        f"nltsp-runtime only loads and runs. To tune, uninstall it. {_IN_A_CLONE} .",
    ),
}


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


@contextmanager
def naming_extras() -> Iterator[None]:
    """Turn the lack of a package that an install may leave out into an `InputError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (remedy := _REMEDIES.get(name := str(error.name).partition(".")[0])) is None:
            raise
        raise InputError(f"this needs {name}, which is not installed. {remedy}") from error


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
