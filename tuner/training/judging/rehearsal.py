"""Run the written package beside eager PyTorch, on the CPU and on the example inputs.

Each kernel is computed from its stages, so this checks all that lies between the kernels.
"""

from __future__ import annotations

import importlib
import sys
import types
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nltsp.errors import TuningError
from tuner.training.judging.checking import OnTheCpu
from tuner.training.judging.costs import flops_of
from tuner.training.recording.autocast import npu_autocast
from tuner.training.recording.capture import CapturedStep
from tuner.training.recording.model import TrainingModel
from tuner.training.writing.package import FusedStep
from tuner.training.writing.printing import Kernels

# The most to rehearse: some seconds of work. Many CPUs take ten times as long over half precision.
_MAX_FLOPS, _MAX_ELEMENTS = 5e10, 3e8
# The error allowed, as a share of the norm: in float32, and in half precision, which eager rounds.
_LIMITS = 0.01, 0.25
# Small gradients vanish in float16 unless the loss is scaled, and large ones overflow if it is.
_LOSS_SCALES = 2.0**12, 2.0**6, 1.0


def rehearse(folder: Path, step: FusedStep, kernels: Kernels, model: TrainingModel) -> bool:
    """Run the package, and raise `TuningError` if it and eager disagree.

    False if the step is too large for it, or eager's loss is not finite and would show nothing.
    """
    ops = step.step[0].graph.ops
    is_half = any(view.dtype.endswith("float16") for op in ops for view in op.made)
    elements = sum(view.size for op in ops for view in op.made)
    if sum(map(flops_of, ops)) * (10 if is_half else 1) > _MAX_FLOPS or elements > _MAX_ELEMENTS:
        return False
    name = f"_nltsp_rehearsal_{id(step)}"
    package = types.ModuleType(name)
    package.__path__, package.kernels = [str(folder)], OnTheCpu(kernels)  # type: ignore[attr-defined]
    sys.modules[name], was_writing, sys.dont_write_bytecode = package, sys.dont_write_bytecode, True
    try:
        steps, binding = (
            importlib.import_module(f"{name}.{each}") for each in ("steps", "binding")
        )
        binding.runs_kernels = lambda device: True  # type: ignore[attr-defined]
        eager, traced = model.with_loss, step.step[0]
        rest = model.loss, eager.count, eager.targets
        alone = binding.Fused(steps.MODULE, model.module)
        whole = binding.Fused(steps.STEP, binding.WithLoss(model.module, *rest))
        has_float16 = any(view.dtype == "float16" for op in ops for view in op.made)
        with warnings.catch_warnings(action="ignore"):
            for scale in _LOSS_SCALES if has_float16 else [1.0]:
                theirs = _results(eager, traced, model, scale)
                if all(each.isfinite().all() for each in theirs):
                    break
            ways = whole, binding.WithLoss(alone, *rest)
            if traced.regions and any(op.random for op in ops):  # The first call is then eager.
                for each in ways:
                    _results(each, traced, model, scale)
            ours = [_results(each, traced, model, scale) for each in ways]
    finally:
        sys.dont_write_bytecode = was_writing
        sys.path_importer_cache.pop(str(folder), None)  # The next draft has the same path.
        for each in [each for each in sys.modules if each.startswith(name)]:
            del sys.modules[each]
    if not theirs[0].isfinite().all():
        return False
    theirs, *ours = ([each.nan_to_num() for each in own] for own in (theirs, *ours))
    reason = alone.reason or whole.reason
    floor = 0.01 * max(float(each.norm()) for each in theirs[1:])
    for at, (right, *found) in enumerate(zip(theirs, *ours, strict=True)):
        limit = _LIMITS[is_half] * max(float(right.norm()), floor if at else 0)
        if any((each - right).norm() > limit for each in found):
            reason = reason or f"{'a gradient or a buffer' if at else 'the loss'} differs"
    if reason:
        raise TuningError(
            f"the fused step does not do as eager does on the example ({reason}), so no package is "
            "written. See that the step depends on nothing but tensors and the module's attributes."
        )
    return True


def _results(step: Any, traced: CapturedStep, model: TrainingModel, scale: float) -> list[Tensor]:
    """The loss, the gradients, and what is changed in place. The model is left as it was."""
    examples, held = model.examples, traced.tensors
    # Also what the record does not know of.
    known = (held[at - len(examples)] for at in traced.graph.changed if at >= len(examples))
    changed = list(dict.fromkeys([*known, *model.with_loss.buffers()]))
    copies = [each.detach().clone().requires_grad_(each.requires_grad) for each in examples]
    before = [each.detach().clone() for each in changed]
    args, kwargs = model.call_on(iter(copies))
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            with npu_autocast(model.autocast):
                value = step(*args, **kwargs)
            learning = [each for each in (*copies, *held) if each.requires_grad]
            with npu_autocast(None):  # A checkpoint opens its forward pass's region again.
                scaled = torch.autograd.grad(value * scale, learning, materialize_grads=True)
        gradients = [each.to(torch.complex64) / scale for each in scaled]
        return [t.detach().to(torch.complex64).clone() for t in (value, *gradients, *changed)]
    finally:
        with torch.no_grad():
            for each, old in zip(changed, before, strict=True):
                if not torch.equal(each, old):
                    each.copy_(old)
