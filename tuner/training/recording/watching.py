"""What a step takes from Python: attributes, globals, functions and the environment."""

from __future__ import annotations

import datetime
import dis
import functools
import inspect
import os
import random
import sys
import sysconfig
import time
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nltsp.errors import InputError
from tuner.training.standalone.state import WAYS, Fact, described, is_torchs

_DEPTH, _ITEMS = 12, 256
_TORCH = str(Path(torch.__file__).parent)
_LAYERS = f"{_TORCH}/nn/modules/"
_IGNORED = (_TORCH, sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")
_LIBRARIES = (*_IGNORED, sysconfig.get_path("purelib"))
_MODULES_OWN = {*vars(torch.nn.Module()), "forward"} - {"training"}
_CLOCKS = [time.time, time.monotonic, time.perf_counter, datetime.datetime.now, datetime.date.today]
_CLOCKS += [time.time_ns, time.monotonic_ns, time.perf_counter_ns]
_OUTSIDE: dict[Any, str] = {open: "opens a file", **dict.fromkeys(_CLOCKS, "reads the clock")}
# What reads a file or the environment on its caller's behalf.
_STANDARD = ("<frozen os>", "<frozen _collections_abc>", os.__file__, inspect.getfile(Path))
_READERS = (*_STANDARD, str(Path(np.__file__).parent), f"{_TORCH}/serialization.py")


class PythonWatch:
    """Notes which code runs. Only the names that this code mentions can matter to the step."""

    def __init__(self) -> None:
        self._codes: set[types.CodeType] = set()
        self._variables: set[str] = set()
        self._outside = ""

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        before, profiler = _random_states(), sys.getprofile()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(profiler)
        if _random_states() != before:
            raise InputError(
                f"the {name} draws from Python's or numpy's generator, so its step is not the same "
                "each time. Draw with torch, and choose with torch.where."
            )
        if self._outside:
            raise InputError(
                f"the {name} {self._outside} as it runs, which a fused step would not. Do that "
                "outside it, and pass in what it needs."
            )

    def _note(self, frame: types.FrameType, event: str, callee: Any) -> None:
        if event == "call":
            self._codes.add(frame.f_code)
            if frame.f_code is os.environ.__getitem__.__code__ and _is_for_the_user(frame):
                self._variables.add(os.fsdecode(frame.f_locals["key"]))
        elif event == "c_call" and callee in _OUTSIDE and _is_for_the_user(frame):
            self._outside = _OUTSIDE[callee]

    def facts(self, root: torch.nn.Module) -> tuple[list[Fact], list[Any]]:
        """The facts about all that the code's names reach from the root, and values by place."""
        own = [code for code in self._codes if _counts(code.co_filename)]
        names = {n for c in own for n in (*c.co_names, *c.co_consts) if isinstance(n, str)}
        facts, values, places = list[Fact](), list[Any]([root]), {id(root): 0}

        def visit(holder: int, depth: int) -> None:
            for way, key in self._ways(values[holder], names, is_root=not holder):
                with suppress(AttributeError, LookupError, ValueError):
                    values.append(value := WAYS[way](values[holder], key))
                    first = places.setdefault(id(value), place := len(values) - 1)
                    is_tie = first != place and isinstance(value, torch.Tensor | torch.nn.Module)
                    facts.append((holder, way, key, first if is_tie else described(value)))
                    if (first == place or isinstance(value, tuple)) and depth < _DEPTH:
                        visit(place, 0 if isinstance(value, torch.nn.Module) else depth + 1)

        visit(0, 0)
        for name in sorted(self._variables):
            values.append(WAYS["environment"](root, name))
            facts.append((0, "environment", name, values[-1]))
        return facts, values

    def _ways(self, value: Any, names: set[str], is_root: bool) -> list[tuple[str, Any]]:
        if isinstance(value, types.FunctionType):
            return _from_function(value) if value.__code__ in self._codes else []
        if isinstance(value, dict | list | tuple):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            return [("item", key) for key in keys[:_ITEMS] if isinstance(key, int | str)]
        if isinstance(value, torch.nn.Module):
            own = [*value._parameters, *value._buffers, *value._modules]
            own += [name for name in _attributes(value, names) if name not in {*_MODULES_OWN, *own}]
            # The root's hooks run around the fused step.
            rest = [("forward", "forward")] + ([] if is_root else [("hooks", "hooks")])
            return [*(("attribute", name) for name in own), *rest]
        if isinstance(value, functools.partial):
            return [("attribute", name) for name in ("func", "args", "keywords")]
        if isinstance(value, types.MethodType):
            return [("attribute", "__func__"), ("attribute", "__self__")]
        if isinstance(value, types.ModuleType) and _is_library(getattr(value, "__file__", None)):
            return []
        if isinstance(value, torch.Tensor) or type(value).__module__ == "logging":
            return []
        names = names | {"forward", "backward", "__call__"}
        return [("attribute", name) for name in _attributes(value, names)]


def _attributes(value: Any, names: set[str]) -> list[str]:
    """An object's attributes and its classes', but no property, because that runs code."""
    classes = (value if isinstance(value, type) else type(value)).__mro__
    holders = [c for c in classes if not is_torchs(c) and c.__module__ != "builtins"]
    found = {name: each for holder in holders[::-1] for name, each in vars(holder).items()}
    found |= {} if isinstance(value, type) else getattr(value, "__dict__", {})
    computed = (property, functools.cached_property)
    return [
        name
        for name, each in found.items()
        if (name in names or isinstance(each, torch.Tensor))
        and not isinstance(each, computed)
        and (name == "__call__" or not name.startswith("__"))
    ]


def _from_function(function: types.FunctionType) -> list[tuple[str, Any]]:
    """What a function refers to. A library's closure counts, because it may hold what it wraps.

    A library's globals do not count, because they change only with its release.
    """
    if is_torchs(function):
        return []
    code = function.__code__
    ways: list[tuple[str, Any]] = [
        ("cell", name) for name in code.co_freevars if name != "__class__"
    ]
    if not _is_library(code.co_filename):
        ways += [("global", name) for name in dict.fromkeys(_globals(code))]
        ways += [("attribute", name) for name in ("__defaults__", "__kwdefaults__")]
    return ways


def _globals(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals(inner)


def _is_for_the_user(frame: types.FrameType) -> bool:
    while frame.f_back and frame.f_code.co_filename.startswith(_READERS):
        frame = frame.f_back
    return not _is_library(frame.f_code.co_filename)


def _is_library(file: str | None) -> bool:
    return file is None or file.startswith(_LIBRARIES)


def _counts(file: str) -> bool:
    """Whether to watch a module's code. In torch, only the layers read a user's settings."""
    is_layer = file.startswith(_LAYERS) and not file.endswith("/module.py")
    is_installed = "/site-packages/" in file and not file.startswith(_TORCH)
    return is_layer or is_installed or file.endswith("binding.py") or not file.startswith(_IGNORED)


def _random_states() -> Any:
    return random.getstate(), repr(np.random.get_state()[2]), np.random.get_state()[1].tobytes()  # type: ignore[index]
