"""What the user's `make_model()` gives, checked."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nltsp.errors import InputError, unknown
from nltsp.files import user_path
from tuner.training.recording.autocast import autocast_type, knowing_npus
from tuner.training.standalone.binding import WithLoss, binder
from tuner.training.standalone.forms import flattened, with_tensors
from tuner.training.standalone.operators import default_loss

_DEFAULT_FUNCTION = "make_model"
_SHAPE = "a module and its example inputs, and then a loss and an optimizer if you like"


@dataclass(frozen=True)
class TrainingModel:
    """A training step, which is `loss(module(*inputs, **keywords), *targets)` under `autocast`.

    `target_names` are the keywords by which a call of the step may give the targets.
    """

    module: torch.nn.Module
    inputs: tuple[Any, ...]
    loss: Callable[..., Any]
    targets: tuple[Any, ...]
    optimizer: torch.optim.Optimizer | None
    keywords: Mapping[str, Any] = field(default_factory=dict)
    target_names: tuple[str, ...] = ()
    autocast: torch.dtype | None = None

    @property
    def with_loss(self) -> WithLoss:
        count = len(self.inputs) + len(self.keywords)
        return WithLoss(self.module, self.loss, count, self.target_names)

    @property
    def call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and the keywords of `with_loss`."""
        if not (self.keywords or self.target_names):
            return (*self.inputs, *self.targets), {}
        return (), {**self.keywords, **dict(zip(self.target_names, self.targets, strict=True))}

    @property
    def examples(self) -> list[torch.Tensor]:
        flattened(self.call, tensors := list[torch.Tensor]())
        return tensors

    def call_on(self, tensors: Iterator[torch.Tensor]) -> Any:
        """`call`, with these tensors in the places of the `examples`."""
        return with_tensors(self.call, tensors)

    @staticmethod
    def of(
        module: Any, inputs: Any, loss: Any = None, optimizer: Any = None, autocast: Any = None
    ) -> TrainingModel:
        """Check what the user gave. A loss with more arguments takes them from the inputs."""
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"a {type(module).__name__} is no torch.nn.Module. Give {_SHAPE}.")
        inputs = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
        if not isinstance(inputs, tuple | list | Mapping):
            raise InputError(
                f"the inputs are a {type(inputs).__name__}. Give a tuple, in `forward`'s order, or "
                "a dict of its keywords."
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
        values = [*inputs.values()] if isinstance(inputs, Mapping) else inputs
        tensors = [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, values)]
        if elsewhere := {str(each.device) for each in tensors} - {"cpu"}:
            raise InputError(
                f"the module or its inputs are on {elsewhere.pop()}. Leave them on the CPU here; "
                "the fused package is what runs on the NPU."
            )
        if optimizer is None and (learning := [p for p in module.parameters() if p.requires_grad]):
            optimizer = torch.optim.AdamW(learning)
        loss, dtype = default_loss if loss is None else loss, autocast_type(autocast)
        own = len(inputs) - len(more := _required(loss)[1:])
        if more and own < max(len(_required(module)), isinstance(inputs, Mapping)):
            raise InputError(
                f"the loss takes {len(more)} more than the output, and the inputs have too few. "
                "Add its targets at their end."
            )
        if not isinstance(inputs, Mapping):
            first, targets = tuple(inputs[:own]), tuple(inputs[own:])
            return TrainingModel(module, first, loss, targets, optimizer, autocast=dtype)
        names = tuple(more if all(name in inputs for name in more) else [*inputs][own:])
        keywords = _in_order(module, {key: inputs[key] for key in inputs if key not in names})
        targets = tuple(inputs[name] for name in names)
        return TrainingModel(module, (), loss, targets, optimizer, keywords, names, dtype)

    @staticmethod
    def made_by(name: str, autocast: Any = None) -> TrainingModel:
        """Call the user's function. `name` is `package.module:function` or `file.py:function`."""
        home, function = split_name(name)
        try:
            with knowing_npus():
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
        module, inputs, loss, optimizer = (*made, None, None)[:4]
        return TrainingModel.of(module, inputs, loss, optimizer, autocast)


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


def _in_order(module: torch.nn.Module, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords in the order in which a package lists their tensors."""
    try:
        return {**binder(module)((), keywords), **keywords}
    except TypeError as error:
        raise InputError(
            f"the inputs do not suit the module's `forward`: {error}. Name them as it does."
        ) from error


def _required(function: Any) -> list[str]:
    """The names of the arguments that a function needs, and that may go by position."""
    try:
        found = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # One of torch's own, such as torch.sum.
        return ["input"]
    return [p.name for p in found if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
