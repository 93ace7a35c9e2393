"""The user's own functions, which give the computations that an Ansor log only names."""

import inspect
import json
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from nltsp.errors import InputError

_MODULE_NAME = "nltsp_workloads"


class UnknownKeyError(Exception):
    """An Ansor key names no function in --workloads. The error's text is that name."""


class Functions:
    """The functions of a --workloads file: those that it defines itself, or lists in `__all__`."""

    def __init__(self, path: Path | None) -> None:
        found = {} if path is None else _run(path)
        self._by_name = {
            name: value
            for name, value in found.items()
            if name in found.get("__all__", ())
            or (callable(value) and _is_own(inspect.unwrap(value)))
        }

    def tensors(self, key: str) -> list[Any]:
        name, *arguments = json.loads(key)
        if name not in self._by_name:
            raise UnknownKeyError(name)
        try:
            with redirect_stdout(sys.stderr):
                return list(self._by_name[name](*map(_argument, arguments)))
        except Exception as error:
            raise ValueError(
                f"{name} in --workloads fails on {arguments}: {type(error).__name__}: {error}"
            ) from error


def _is_own(value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__ == _MODULE_NAME


def _argument(value: Any) -> Any:
    match value:
        case ["TENSOR", list(shape), str(dtype)]:
            from tvm import te

            return te.placeholder(shape, dtype)
        case list():
            return tuple(map(_argument, value))
    return value


def _run(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"--workloads {path} does not exist. Give a Python file of TE functions.")
    sys.path.append(str(path.absolute().parent))
    try:
        with redirect_stdout(sys.stderr):
            return runpy.run_path(str(path), run_name=_MODULE_NAME)
    except (Exception, SystemExit) as error:
        remedy = "Fix the file."
        if "auto_scheduler" in str(error):
            remedy = "Today's TVM has no auto_scheduler: remove that import and its decorators."
        raise InputError(
            f"--workloads {path} cannot be run: {type(error).__name__}: {error}. {remedy}"
        ) from error
