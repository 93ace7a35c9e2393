"""Ask the GPU compiler what it would fuse, and find each of our operators in its answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner.training.evidence.alignment import align
from tuner.training.evidence.flow import FlowNode, GpuKernel, Role, role_of
from tuner.training.evidence.inductor import gpu_evidence
from tuner.training.kernels.decomposer import Decomposer
from tuner.training.ops import Op, Phase
from tuner.training.recording.autocast import npu_autocast
from tuner.training.recording.capture import CapturedStep, attributes_kept
from tuner.training.recording.model import TrainingModel


@dataclass(frozen=True)
class Aligned:
    """The GPU's kernels. `places` has the position of the one that does each operator's work."""

    kernels: Sequence[GpuKernel]
    places: dict[Op, int]


def aligned(
    model: TrainingModel, step: CapturedStep, module: CapturedStep, decomposer: Decomposer
) -> Aligned:
    """The GPU's evidence. Raises `TuningError` if TorchInductor cannot compile the step."""
    examples, root = model.examples, model.with_loss
    named = dict(root.named_parameters()) | dict(root.named_buffers())

    def function(*tensors: Tensor) -> Any:
        state = dict(zip(named, tensors[len(examples) :], strict=True))
        with npu_autocast(model.autocast):
            return torch.func.functional_call(root, state, *model.call_on(iter(tensors)))

    with attributes_kept(root):
        evidence = gpu_evidence(function, tensors := [*examples, *named.values()])
    known = {id(tensor): at for at, tensor in enumerate(tensors)}
    sources = [*range(len(examples)), *(known.get(id(tensor)) for tensor in step.tensors)]
    pairs = zip(step.graph.inputs, sources, strict=True)
    makers = {view.buffer: at for view, at in pairs if at is not None}
    nodes = [FlowNode(Role.INPUT, False, (), tensor.numel(), False) for tensor in tensors]
    for op in step.graph.ops:
        reads = tuple(makers[buffer] for buffer in op.reads if buffer in makers)
        makers |= dict.fromkeys(op.writes, len(nodes))
        nodes.append(_node(op, reads, decomposer))
    found = zip(step.graph.ops, align(nodes, evidence)[len(tensors) :], strict=True)
    places = {op: at for op, at in found if at is not None}
    # The module's own operators are the step's, without those of the loss in their middle.
    for phase, order in ((Phase.FORWARD, 1), (Phase.BACKWARD, -1)):
        ours, theirs = (
            [op for op in t.graph.ops if op.phase is phase][::order] for t in (module, step)
        )
        places |= {a: places[b] for a, b in zip(ours, theirs, strict=False) if b in places}
    return Aligned(evidence.kernels, places)


def _node(op: Op, reads: tuple[int, ...], decomposer: Decomposer) -> FlowNode:
    is_plain = not op.is_product and not decomposer.obstacle(op)
    reduces = is_plain and decomposer.reduces(op)
    elements = max(view.size for view in (op.operands if reduces or not op.made else op.made))
    return FlowNode(role_of(op.word), op.phase is Phase.BACKWARD, reads, elements, reduces)
