"""Write the package that a user's training script imports."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nltsp.errors import InputError
from tuner.artifacts.exports import keep_added, settled, swap_in
from tuner.artifacts.manifest import digest
from tuner.training.calls import PassCalls
from tuner.training.ops import Phase, View, views_in
from tuner.training.recording.capture import CapturedStep
from tuner.training.recording.model import TrainingModel
from tuner.training.recording.update import RecordedUpdate
from tuner.training.writing.printing import Function, Kernels

NAME = "fused_step"
_MARK = "Written by nltsp"
_CARRIED = ("attending", "autocasting", "binding", "forms", "operators", "state", "updating")
_OWN = ("__init__.py", "__pycache__", "steps.py", "kernels.py", "module_*.bin", "step_*.bin")
_IMPORTS = """from pathlib import Path

import torch

from . import kernels, operators
from .binding import FusedPasses
from .operators import empty, has_native, laid, view
from .updating import Update

aten = torch.ops.aten"""
_INIT = '''"""A training step, fused for the {device}. {mark}, in package format 2.
The module's fingerprint is {fingerprint}.

    model = fused_step.module(model)  # and the script goes on as it was
    step = fused_step.step(model, loss_of)  # or with the loss: step(x).backward()
    optimizer = fused_step.optimizer(optimizer)

It needs torch, torch_npu and Triton-Ascend. {checked}
Whatever is not as it was when it was fused runs in eager PyTorch, with a warning.
"""

from . import steps
from .binding import Fused, WithLoss
from .operators import default_loss
from .updating import install

__all__ = ["module", "optimizer", "step"]
# How many of a step's arguments the module takes, and which keywords go to the loss.
SPLIT = {count}, {targets!r}


def module(model):
    """The same module, with the same parameters. Its `forward` is now fused."""
    model.forward = Fused(steps.MODULE, model)
    return model


def step(model, loss=default_loss):
    """A function from the module's inputs and the loss's targets to the loss."""
    return Fused(steps.STEP, WithLoss(model, loss, *SPLIT))


def optimizer(instance):
    """The same optimizer, with the same state. Its `step` is now fused, if that was a gain."""
    if steps.UPDATE:
        install(steps.UPDATE, instance)
    return instance
'''


@dataclass(frozen=True)
class FusedStep:
    """A step's recordings and their calls. The update has no calls if it stays eager."""

    model: TrainingModel
    step: tuple[CapturedStep, PassCalls]
    module: tuple[CapturedStep, PassCalls]
    update: tuple[RecordedUpdate, PassCalls | None]


def fingerprint_of(module: torch.nn.Module) -> str:
    """A digest of a module's classes and its parameters' shapes, but not of its weights."""
    classes = [(name, type(each).__qualname__) for name, each in module.named_modules()]
    shapes = [(name, tuple(each.shape)) for name, each in module.named_parameters()]
    return digest(repr((classes, shapes)).encode())[:16]


def holds_another(out: Path, fingerprint: str) -> bool:
    """Whether the folder has the package of another module. One of format 1 does not say."""
    found = re.search(rb"fingerprint is (\w+)", _header(out))
    return found is not None and found[1].decode() != fingerprint


def check_folder(out: Path, fingerprint: str) -> None:
    """Raise if the package would overwrite the user's files, or another module's package."""
    if (out / NAME).exists() and _MARK.encode() not in _header(out):
        raise InputError(f"{out / NAME} is not from a run of this. Move it, or pass another --out.")
    if holds_another(out, fingerprint):
        raise InputError(
            f"{out / NAME} is the package of a module with other layers. Pass another --out, or "
            "delete that package."
        )


def _header(out: Path) -> bytes:
    start = out / NAME / "__init__.py"
    return start.read_bytes()[:300] if start.is_file() else b""


@contextmanager
def drafting(out: Path, fingerprint: str) -> Iterator[Path]:
    """A folder that takes the package's place once it is whole, with any files the user added."""
    folder = out / NAME
    try:
        with settled(out) as scratch:
            (draft := scratch / NAME).mkdir()
            yield draft
            check_folder(out, fingerprint)
            keep_added(folder, draft, [*_OWN, *(f"{name}.py" for name in _CARRIED)])
            swap_in(draft, folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}. Pass another --out.") from error


def write_package(
    folder: Path, step: FusedStep, kernels: Kernels, device: str, checked: str, fingerprint: str
) -> None:
    """Write the package's files. `kernels` collects the kernels that it launches."""
    texts = [*_steps(folder, *step.module, kernels), *_steps(folder, *step.step, kernels)]
    write_code(folder, [*texts, *_update(*step.update, kernels)], kernels)
    (folder / "__init__.py").write_text(
        _INIT.format(
            count=step.model.with_loss.count,
            targets=tuple(map(str, step.model.target_names)),
            device=device,
            mark=_MARK,
            checked=checked,
            fingerprint=fingerprint,
        )
    )


def write_code(folder: Path, steps: Sequence[str], kernels: Kernels, *more: str) -> None:
    for name in (*_CARRIED, *more):
        shutil.copyfile(
            Path(__file__).parents[1] / "standalone" / f"{name}.py", folder / f"{name}.py"
        )
    (folder / "steps.py").write_text("\n\n\n".join([_IMPORTS, *steps]) + "\n", encoding="utf-8")
    (folder / "kernels.py").write_text(kernels.text(), encoding="utf-8")


def _steps(folder: Path, traced: CapturedStep, plan: PassCalls, kernels: Kernels) -> list[str]:
    graph, name, function = plan.graph, traced.name, Function(plan.layouts, kernels, plan.in_place)
    forward, backward = plan.calls[Phase.FORWARD], plan.calls[Phase.BACKWARD]
    tangents = [view.buffer for view in views_in(graph.tangents)]
    own = {*tangents, *(buffer for call in backward for buffer in call.writes)}
    read = [
        *(b for call in backward for b in call.reads),
        *(v.buffer for v in views_in(graph.gradients)),
    ]
    saved = [buffer for buffer in dict.fromkeys(read) if buffer not in own]
    results = (graph.outputs, [plan.layouts[b] for b in saved])
    inputs = [v.buffer for v in graph.inputs]
    kept = {*saved, *graph.results}
    stored = {f"{name}_{at}.bin": t for at, t in enumerate(traced.tensors[len(traced.held) :])}
    for file, tensor in stored.items():
        (folder / file).write_bytes(
            tensor.detach().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
        )
    fields: dict[str, Any] = {
        "arguments": traced.arguments,
        "results": traced.results,
        "held": traced.held,
        "homes": traced.homes,
        "layouts": [*map(_layout, graph.inputs)],
        "learns": traced.learns,
        "differentiable": traced.differentiable,
        "tangents": [view and _layout(view) for view in graph.tangents],
        "changed": [*graph.changed],
        "is_random": any(op.random for op in graph.ops),
        "autocast": traced.autocast,
        "regions": traced.regions,
    }
    lines = [f"forward={name}_forward", f"backward={name}_backward"]
    lines.append(f"stored=[{', '.join(f'Path(__file__).with_name({file!r})' for file in stored)}]")
    facts = "".join(f"        {function.value(fact)},\n" for fact in traced.facts)
    lines.append(f"facts=[\n{facts}    ]")
    lines += [f"{key}={function.value(value)}" for key, value in fields.items()]
    return [
        function.text(f"{name}_forward", inputs, forward, results, kept, plan.copied_back),
        function.text(f"{name}_backward", saved + tangents, backward, graph.gradients, kept),
        "".join([f"{name.upper()} = FusedPasses(\n", *(f"    {line},\n" for line in lines), ")"]),
    ]


def _update(update: RecordedUpdate, plan: PassCalls | None, kernels: Kernels) -> list[str]:
    if plan is None:
        return ["UPDATE = None"]
    function = Function(plan.layouts, kernels, plan.in_place)
    inputs = [v.buffer for v in plan.graph.inputs]
    groups = [(flags, [*map(_layout, views)]) for flags, views in update.groups]
    calls = plan.calls[Phase.UPDATE]
    return [
        function.text("update", inputs, calls, None, plan.graph.results, plan.copied_back),
        f"UPDATE = Update(update, {function.value(groups)})",
    ]


def _layout(view: View) -> tuple[Any, ...]:
    return view.shape, view.strides, getattr(torch, view.dtype)
