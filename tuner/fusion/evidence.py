"""Ask the GPU compiler what it would fuse, and find each of our operators in its answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner.fusion.alignment import align
from tuner.fusion.capture import Traced
from tuner.fusion.flow import GpuKernel, Node, Role, role_of
from tuner.fusion.inductor import gpu_evidence
from tuner.fusion.model import Model
from tuner.fusion.ops import Op, Phase
from tuner.fusion.part import REDUCING
from tuner.fusion.primitives import Decomposer
from tuner.fusion.standalone.state import classes_in, flattened, rebuilt


@dataclass(frozen=True)
class Aligned:
    """`places` has, for an operator, the position of the kernel that does its work on a GPU."""

    kernels: Sequence[GpuKernel]
    places: dict[Op, int]


def aligned(model: Model, module: Traced, loss: Traced, decomposer: Decomposer) -> Aligned:
    """Raises `TuningError` if TorchInductor cannot compile the step."""
    given, examples = (model.inputs, model.targets), list[Tensor]()
    form, classes = flattened(given, examples), classes_in(given)
    named = dict(model.module.named_parameters()) | dict(model.module.named_buffers())

    def step(*tensors: Tensor) -> Any:
        inputs, targets = rebuilt(form, iter(tensors), classes.__getitem__)
        state = dict(zip(named, tensors[len(examples) :], strict=True))
        return model.loss(torch.func.functional_call(model.module, state, inputs), *targets)

    evidence = gpu_evidence(step, tensors := [*examples, *named.values()])
    own = len(module.graph.inputs) - len(module.tensors)
    targets = loss.graph.inputs[len(module.graph.outputs) :][: len(examples) - own]
    makers = {view.buffer: at for at, view in enumerate([*module.graph.inputs[:own], *targets])}
    places = {id(tensor): at for at, tensor in enumerate(tensors)}
    pairs = zip(module.graph.inputs[own:], module.tensors, strict=True)
    makers |= {view.buffer: places[id(tensor)] for view, tensor in pairs if id(tensor) in places}
    links = [*zip(loss.graph.inputs, module.graph.outputs, strict=False)]
    links += [
        (a, b) for a, b in zip(module.graph.tangents, loss.graph.gradients, strict=False) if a and b
    ]
    same = {view.buffer: source.buffer for view, source in links}
    ops = sorted(module.graph.ops, key=lambda op: op.phase is Phase.BACKWARD)
    first = sum(op.phase is Phase.FORWARD for op in ops)
    ops[first:first] = loss.graph.ops
    nodes = [Node(Role.INPUT, False, (), tensor.numel(), False) for tensor in tensors]
    for op in ops:
        sources = (
            same.get(same.get(buffer, buffer), same.get(buffer, buffer)) for buffer in op.reads
        )
        reads = tuple(makers[buffer] for buffer in sources if buffer in makers)
        makers |= dict.fromkeys(op.writes, len(nodes))
        nodes.append(_node(op, reads, decomposer))
    found = zip(ops, align(nodes, evidence)[len(tensors) :], strict=True)
    return Aligned(evidence.kernels, {op: at for op, at in found if at is not None})


def _node(op: Op, reads: tuple[int, ...], decomposer: Decomposer) -> Node:
    is_plain = not op.is_product and not decomposer.obstacle(op)
    reduces = is_plain and any(each.kind in REDUCING for each in decomposer.primitives(op))
    elements = max(view.size for view in (op.operands if reduces else op.made))
    return Node(role_of(op.word), op.phase is Phase.BACKWARD, reads, elements, reduces)
