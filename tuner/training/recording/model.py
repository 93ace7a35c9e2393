"""What the user's `make_model()` gives, checked."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nltsp.errors import InputError, unknown
from nltsp.files import user_path
from tuner.training.standalone.binding import WithLoss
from tuner.training.standalone.operators import mean_square

_DEFAULT_FUNCTION = "make_model"
_SHAPE = "a module and a tuple of example inputs, and then a loss and an optimizer if you like"


@dataclass(frozen=True)
class TrainingModel:
    """A training step, which is `loss(module(*inputs), *targets)`."""

    module: torch.nn.Module
    inputs: tuple[Any, ...]
    loss: Callable[..., Any]
    targets: tuple[Any, ...]
    optimizer: torch.optim.Optimizer | None

    @property
    def with_loss(self) -> WithLoss:
        return WithLoss(self.module, self.loss, len(self.inputs))

    @staticmethod
    def of(module: Any, inputs: Any, loss: Any = None, optimizer: Any = None) -> TrainingModel:
        """Check what the user gave. A loss with more arguments takes the last of the inputs."""
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"a {type(module).__name__} is no torch.nn.Module. Give {_SHAPE}.")
        inputs = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
        if not isinstance(inputs, tuple | list):
            raise InputError(
                f"the inputs are a {type(inputs).__name__}. Give a tuple, in `forward`'s order."
            )
        if isinstance(loss, torch.optim.Optimizer) and not isinstance(optimizer, type(loss)):
            loss, optimizer = optimizer, loss
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            raise InputError(f"the loss is a {type(loss).__name__}. Give a function of the output.")
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"the optimizer is a {type(optimizer).__name__}. Give an instance, such as "
                "torch.optim.AdamW(module.parameters())."
            )
        tensors = [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, inputs)]
        if elsewhere := {str(each.device) for each in tensors} - {"cpu"}:
            raise InputError(
                f"the module or its inputs are on {elsewhere.pop()}. Leave them on the CPU here; "
                "the fused package is what runs on the NPU."
            )
        if optimizer is None and (learning := [p for p in module.parameters() if p.requires_grad]):
            optimizer = torch.optim.AdamW(learning)
        loss = mean_square if loss is None else loss
        own = len(inputs) - (more := _required(loss) - 1)
        if more > 0 and own < _required(module):
            raise InputError(
                f"the loss takes {more} more than the output, and the inputs have too few. "
                "Add its targets at their end."
            )
        own = min(own, len(inputs))
        return TrainingModel(module, tuple(inputs[:own]), loss, tuple(inputs[own:]), optimizer)

    @staticmethod
    def made_by(name: str) -> TrainingModel:
        """Call the user's function. `name` is `package.module:function` or `file.py:function`."""
        home, function = split_name(name)
        try:
            scope = _imported(home)
            if not callable(getattr(scope, function, None)):
                raise unknown(f"function in {home}:", function, _functions(scope))
            made = getattr(scope, function)()
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # It is the user's code.
            raise InputError(
                f"{home}:{function} failed{place(error)}: {type(error).__name__}: {error}. "
                "See that it runs by itself, with no arguments."
            ) from error
        if not isinstance(made, tuple | list) or not 2 <= len(made) <= 4:
            raise InputError(f"{function}() gave a {type(made).__name__}. Return {_SHAPE}.")
        return TrainingModel.of(*made)


def split_name(name: str) -> tuple[str, str]:
    home, colon, function = name.strip().removesuffix("()").rpartition(":")
    return (home.strip(), function.strip()) if colon else (function, _DEFAULT_FUNCTION)


def place(error: BaseException) -> str:
    """The last line of the user's own code on the way to the error."""
    others = [
        str(Path(file).parent)
        for file in (torch.__file__, traceback.__file__, Path(__file__).parent)
    ]
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*others, "<"))]
    return f", at {own[-1].filename}, line {own[-1].lineno}" if own else ""


def _imported(home: str) -> Any:
    path = user_path(home)
    if path.suffix.lower() != ".py" and "/" not in home:
        try:
            return importlib.import_module(home)
        except ModuleNotFoundError as error:
            if not f"{home}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"there is no module {home!r}. Run this where it can be imported, or give the "
                "path of its .py file."
            ) from error
    if not path.is_file():
        raise InputError(f"there is no file {path}. Give FILE.py:{_DEFAULT_FUNCTION}.")
    # It may import what lies beside it, as it could if it were run.
    sys.path.insert(0, str(path.absolute().parent))
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path.absolute()))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    sys.modules[name] = scope = importlib.util.module_from_spec(spec)
    loader.exec_module(scope)
    return scope


def _functions(scope: Any) -> list[str]:
    own = inspect.getmembers(scope, inspect.isfunction)
    return [name for name, each in own if each.__module__ == scope.__name__] or ["(it has none)"]


def _required(function: Any) -> int:
    try:
        found = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # One of torch's own, such as torch.sum.
        return 1
    return sum(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in found
    )
