"""A training step, fused for the Ascend910B4-1. Written by nltsp, in package format 2.
The module's fingerprint is 0123456789abcdef.

    model = fused_step.module(model)  # and the script goes on as it was
    step = fused_step.step(model, loss_of)  # or with the loss: step(x).backward()
    optimizer = fused_step.optimizer(optimizer)

It needs torch, torch_npu and Triton-Ascend.
Whatever is not as it was when it was fused runs in eager PyTorch, with a warning.
"""

from . import steps
from .binding import Fused, WithLoss
from .operators import mean_square
from .updating import install

__all__ = ["module", "optimizer", "step"]


def module(model):
    """The same module, with the same parameters. Its `forward` is now fused."""
    model.forward = Fused(steps.MODULE, model)
    return model


def step(model, loss=mean_square):
    """A function from the module's inputs and the loss's targets to the loss."""
    return Fused(steps.STEP, WithLoss(model, loss, 1))


def optimizer(instance):
    """The same optimizer, with the same state. Its `step` is now fused, if that was a gain."""
    if steps.UPDATE:
        install(steps.UPDATE, instance)
    return instance
