"""Train a model with its fused package and without, and print how far apart the two are, as JSON.

    python scripts/bench/ascend/fused_training.py OUT FILE.py:FUNCTION [STEPS [STEPS_OF_MODULE]]

It is a user's script, and needs nothing of nltsp. It runs on an NPU, or with TRITON_INTERPRET=1.
A step that was fused under autocast is trained under it, and in float16 with loss scaling.
"""

import contextlib
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def train(make_model: Callable[[], Any], package: Any, way: str, steps: int) -> dict[str, Any]:
    """Train for some steps. `way` is `eager`, or the name of the package's function to use."""
    torch.manual_seed(0)
    model, inputs, *rest = make_model()
    loss, optimizer = (*rest, None, None)[:2]
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    device = "cpu" if os.environ.get("TRITON_INTERPRET") else "npu"
    if device == "npu":
        importlib.import_module("torch_npu")
        model.npu()
        args = [each.detach().npu().requires_grad_(each.requires_grad) for each in args]
        kwargs = {name: each.npu() for name, each in kwargs.items()}
    dtype = package.steps.STEP.autocast
    if loss is None and dtype and way != "step":
        # An NPU's autocast squares in float32. The CPU's does not, and its scaled loss overflows.
        def loss(output: Any) -> Any:
            return package.default_loss(output.float() if isinstance(output, Tensor) else output)

    loss = loss or package.default_loss
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    step: Any = package.WithLoss(model, loss, *package.SPLIT)
    region = torch.autocast(device, dtype) if dtype else contextlib.nullcontext()
    is_scaled = torch.float16 in (dtype, *package.steps.STEP.regions)
    scaler = torch.amp.GradScaler(device if is_scaled else "cpu", 2.0**22, enabled=is_scaled)
    if way != "eager":
        step = package.step(model, loss) if way == "step" else step
        model = package.module(model) if way == "module" else model
        optimizer = package.optimizer(optimizer)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * steps)
    learning = [each for each in (*args, *model.parameters()) if each.requires_grad]
    losses, gradients, skipped = [], list[Tensor](), 0
    for _ in range(steps):
        optimizer.zero_grad()
        for each in args:
            each.grad = None
        with region:
            value = step(*args, **kwargs)
        scaler.scale(value).backward()
        scale = scaler.get_scale()
        found = [each.grad / scale for each in learning if each.grad is not None]
        scaler.unscale_(optimizer)
        if is_scaled:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() < scale:
            skipped += 1
        else:
            gradients = gradients or found
            schedule.step()
        losses.append(value.detach())
    calls = getattr(step if way == "step" else model.forward, "calls", 0)
    updates = getattr(optimizer, "fused_steps", 0)
    counts = {"fused_calls": calls, "fused_updates": updates, "skipped": skipped}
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


def teach_the_interpreter_bfloat16() -> None:
    """The vendor's interpreter holds bfloat16 as integers. It multiplies those, and rounds down."""
    numpy, tl = map(importlib.import_module, ("numpy", "triton.language"))
    interpreter = importlib.import_module("triton.runtime.interpreter")
    builder, held = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot = builder.cast_impl, builder.create_dot

    def wide(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return held(numpy.asarray(x.data.astype("uint32") << 16).view("float32"), tl.float32)

    def rounded(self: Any, x: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return cast(self, wide(x), dtype)
        bits = torch.tensor(wide(x).data).bfloat16().view(torch.int16)
        return held(bits.numpy().view("uint16"), tl.bfloat16)

    builder.cast_impl = rounded
    builder.create_dot = lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest)


def main() -> None:
    out, name, *rest = sys.argv[1:]
    file, _, function = name.rpartition(":")
    sys.path[:0] = [out, os.path.dirname(file)]  # noqa: PTH120
    make_model, package = runpy.run_path(file)[function], importlib.import_module("fused_step")
    if os.environ.get("TRITON_INTERPRET"):
        teach_the_interpreter_bfloat16()
    found, count = {}, int(rest[0]) if rest else 20
    for way, steps in ("step", count), ("module", int(rest[1]) if rest[1:] else 2):
        ours, right = (train(make_model, package, each, steps) for each in (way, "eager"))
        found[way] = {k: error(v, right[k]) if isinstance(v, list) else v for k, v in ours.items()}
        found[way]["fall"] = float(right["curve"][-1] / right["curve"][0])
        found[way]["skipped_by_eager"] = right["skipped"]
    print(json.dumps(found))


if __name__ == "__main__":
    main()
