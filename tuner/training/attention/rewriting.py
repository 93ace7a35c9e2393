"""Replace a step's written-out attention, wherever the vendor's kernel is right and faster."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tuner.training.attention.finding import ChainReader, OtherMeaningError, WrittenAttention
from tuner.training.attention.substitute import Substitute
from tuner.training.candidates import Attempt, FusionCandidate
from tuner.training.judging.checking import values_of_views
from tuner.training.loop import NO_GAIN, FusionContext
from tuner.training.ops import HANDLE, InnerWork, Op, OpGraph, Phase, View, needed_for
from tuner.training.recording.capture import CapturedStep
from tuner.training.rewrite import Rewrite
from tuner.training.standalone.attending import KeyMasks, key_masks

_HOW = "torch_npu.npu_fusion_attention"


def with_fused_attention(
    step: CapturedStep, context: FusionContext
) -> tuple[OpGraph, list[FusionCandidate]]:
    """The step's graph with the rewrites that are kept, and a candidate for each attention."""
    graph, finder, free = step.graph, ChainReader(step.graph), context.decomposer.numbers
    candidates, rewrites = list[FusionCandidate](), dict[int, Rewrite]()
    looked: dict[str, tuple[Op, KeyMasks]] = {}
    for chain in finder.chains():
        try:
            found, masks, is_causal = finder.read(chain), None, False
            if found.steps:
                if (key := repr(_mask_arguments(found))) not in looked:
                    looked[key] = _looked_at(found, step, next(free))
                masks, is_causal = looked[key][0], looked[key][1].is_causal
            rewrite = Substitute(found, graph, finder, free).rewrite(masks, is_causal)
            rewrites[len(candidates)] = rewrite
            candidates.append(FusionCandidate(rewrite.members, "attention"))
        except OtherMeaningError as error:
            refusal = Attempt(chain, _HOW, str(error))
            candidates.append(FusionCandidate(chain, "attention", attempts=[refusal]))
    users = Counter(op for rewrite in rewrites.values() for op in rewrite.operators)
    for at, rewrite in rewrites.items():
        candidates[at].attempts.append(_attempt(rewrite, users, context))
    for candidate in candidates:
        context.told(candidate)
    return _with(graph, [each for at, each in rewrites.items() if candidates[at].kept]), candidates


def _attempt(rewrite: Rewrite, users: Counter[Op], context: FusionContext) -> Attempt:
    judge = context.judge
    judge.costs.prepare(rewrite.operators)
    if isinstance(times := judge.times_us(rewrite), str):
        return Attempt(rewrite.members, _HOW, times)
    # The layers that have the same masks look at them once.
    others_us = sum(judge.costs.of([op]).both_us * (1 - 1 / users[op]) for op in rewrite.operators)
    eager_us, fused_us = times[0], times[1] - others_us
    refusal = judge.wrongness(_without_dropout(rewrite)) if fused_us < eager_us else NO_GAIN
    return Attempt(rewrite.members, _HOW, refusal, eager_us, fused_us)


def _without_dropout(rewrite: Rewrite) -> Rewrite:
    """Both sides without their dropout, because the vendor's kernel draws its own."""
    drawn = {buffer for op in rewrite.ops if op.random for buffer in op.writes}
    ops = [
        replace(op, name="operators.copy", args=op.args[:1])
        if op.word == "masked" and op.args[1].buffer in drawn
        else op
        for op in rewrite.ops
        if not op.random
    ]
    operators = (
        replace(op, args=(*op.args[:-1], 0.0), random=False) if op.random else op
        for op in rewrite.operators
    )
    return replace(rewrite, ops=ops, operators=tuple(operators))


def _with(graph: OpGraph, rewrites: Sequence[Rewrite]) -> OpGraph:
    """The graph with the rewrites' operators, each pass's where its operands are all there."""
    placed, gone = defaultdict[Op, list[Op]](list), set[Op]()
    for rewrite in rewrites:
        gone.update(rewrite.members)
        products = [op for op in rewrite.members if op.is_product]
        for op in rewrite.operators:
            placed[products[1 if op.phase is Phase.FORWARD else 2]].append(op)
    ops = [each for op in graph.ops for each in (placed[op] if op in gone else [op])]
    drawn = (buffer for op in ops if op.random for buffer in op.writes)
    return replace(graph, ops=needed_for({*graph.results, *drawn}, [*dict.fromkeys(ops)]))


def _mask_arguments(found: WrittenAttention) -> tuple[Any, ...]:
    return found.steps, found.scores_shape, getattr(torch, found.result.dtype), found.scale


def _looked_at(found: WrittenAttention, step: CapturedStep, handle: int) -> tuple[Op, KeyMasks]:
    """The operator that looks at the masks on each call, and what it finds in the example's."""
    steps, *rest = args = _mask_arguments(found)
    views, graph = [view for view, _, _ in steps], step.graph
    ops = needed_for((view.buffer for view in views), [op for op in graph.ops if op.writes])
    if any(op.is_product or op.random for op in ops):
        raise OtherMeaningError("its mask or bias comes from a matmul or from random numbers")
    tensors = values_of_views(views, graph, ops, [*step.examples, *step.tensors])
    steps = [(tensor, *own[1:]) for tensor, own in zip(tensors, steps, strict=True)]
    key_masks(steps, *rest)  # This makes what later calls keep.
    with _WorkCounter() as counter:
        masks = key_masks(steps, *rest)
    if not masks.fit:
        raise OtherMeaningError(
            "in the example a query sees no key, or only keys with a large bias, for which the "
            "vendor's kernel gives another result"
        )
    # Attention and its gradient each read what is made here.
    later = 2 * sum(each.nbytes for each in (masks.hidden, masks.bias) if each is not None)
    work = replace(counter.work, read_bytes=counter.work.read_bytes + later)
    result = View.dense(handle, HANDLE, ())
    return Op("operators.key_masks", args, {}, (result,), Phase.FORWARD, inner=work), masks


class _WorkCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work, self._has_waited = InnerWork(), False

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not func.is_view:
            read, written = (
                sum(each.nbytes for each in tree_leaves(side) if torch.is_tensor(each))
                for side in (args, result)
            )
            counts = 1, read, written, self._has_waited
            self.work = InnerWork(*map(sum, zip(astuple(self.work), counts, strict=True)))
            self._has_waited |= not torch.is_tensor(result)
        return result
