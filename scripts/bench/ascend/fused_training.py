"""Train a model with its fused package and without, and print how far apart the two are, as JSON.

    python scripts/bench/ascend/fused_training.py OUT FILE.py:FUNCTION [STEPS]

It is a user's script, and needs nothing of nltsp. It runs on an NPU, or with TRITON_INTERPRET=1.
"""

import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def train(make_model: Callable[[], Any], package: Any, way: str, steps: int) -> dict[str, Any]:
    """Train for some steps. `way` is `eager`, or the name of the package's function to use."""
    torch.manual_seed(0)
    model, inputs, *rest = make_model()
    loss, optimizer = (*rest, None, None)[:2]
    if not os.environ.get("TRITON_INTERPRET"):
        importlib.import_module("torch_npu")
        model.npu()
        inputs = [each.detach().npu().requires_grad_(each.requires_grad) for each in inputs]
    loss = loss or package.mean_square
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    step: Any = package.WithLoss(model, loss, len(package.steps.MODULE.arguments) - 1)
    if way != "eager":
        step = package.step(model, loss) if way == "step" else step
        model = package.module(model) if way == "module" else model
        optimizer = package.optimizer(optimizer)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * steps)
    learning = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
    losses, gradients = [], list[Tensor]()
    for _ in range(steps):
        optimizer.zero_grad()
        (value := step(*inputs)).backward()
        gradients = gradients or [each.grad.clone() for each in learning]
        optimizer.step()
        schedule.step()
        losses.append(value.detach())
    calls = getattr(step if way == "step" else model.forward, "calls", 0)
    counts = {"fused_calls": calls, "fused_updates": getattr(optimizer, "fused_steps", 0)}
    return {
        "loss": losses[:1],
        "gradients": gradients,
        "curve": losses,
        "buffers": [*model.buffers()],
    } | counts


def error(ours: list[Tensor], right: list[Tensor]) -> float:
    """The worst error of a tensor, relative to its largest value.

    That divisor is at least a thousandth of the largest value in any of the tensors.
    """
    pairs = [
        (a.double(), b.double()) for a, b in zip(ours, right, strict=True) if not b.is_complex()
    ]
    floor = 1e-3 * max((float(b.abs().max()) for _, b in pairs), default=0) + 1e-30
    return max(
        (float((a - b).abs().max() / b.abs().max().clamp(floor)) for a, b in pairs), default=0
    )


def main() -> None:
    out, name, *rest = sys.argv[1:]
    file, _, function = name.rpartition(":")
    sys.path[:0] = [out, os.path.dirname(file)]  # noqa: PTH120
    make_model, package = runpy.run_path(file)[function], importlib.import_module("fused_step")
    found = {}
    for way, steps in ("step", int(rest[0]) if rest else 20), ("module", 2):
        ours, right = (train(make_model, package, each, steps) for each in (way, "eager"))
        found[way] = {k: error(v, right[k]) if isinstance(v, list) else v for k, v in ours.items()}
        found[way]["fall"] = float(right["curve"][-1] / right["curve"][0])
    print(json.dumps(found))


if __name__ == "__main__":
    main()
