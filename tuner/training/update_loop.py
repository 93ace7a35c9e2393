"""The loop for the optimizer's update: a kernel for each parameter, and all of them or none."""

from tuner.training.calls import PassCalls
from tuner.training.candidates import Attempt, FusionCandidate
from tuner.training.loop import NO_GAIN, FusionContext
from tuner.training.ops import OpGraph, Phase, needed_for
from tuner.training.recording.update import RecordedUpdate
from tuner.training.rewrite import Rewrite

_HOW = "one kernel for each parameter"
_NO_FORMULA = "there are formulas only for SGD, Adam and AdamW, not `fused` or `capturable`"


def fuse_update(
    update: RecordedUpdate, context: FusionContext
) -> tuple[PassCalls | None, list[FusionCandidate]]:
    """The update's calls, or None if it stays eager, and its candidate if it has operators."""
    if not (update.graph or update.eager):
        return None, []
    candidate, plan = FusionCandidate(update.eager, "update", reason=_NO_FORMULA), None
    if update.graph:
        candidate.reason = next(
            filter(None, map(context.decomposer.obstacle, update.graph.ops)), ""
        )
    if update.graph and not candidate.reason:
        plan, attempt = _attempt(update, update.graph, context)
        candidate.attempts.append(attempt)
    context.told(candidate)
    return plan if candidate.kept else None, [candidate]


def _attempt(
    update: RecordedUpdate, graph: OpGraph, context: FusionContext
) -> tuple[PassCalls | None, Attempt]:
    judge, layouts, rewrites = context.judge, graph.layouts, []
    for wanted in update.results:
        ops = needed_for(wanted, graph.ops)
        rewrites.append(Rewrite(ops, ops, wanted, context.lowered(ops, wanted), layouts))
    if refusal := judge.illegality(rewrites):
        return None, Attempt(update.eager, _HOW, refusal)
    calls = [call for each in rewrites for call in each.calls]
    plan = judge.launchable(PassCalls.of(graph, {Phase.UPDATE: calls}, layouts), update.numbers)
    if isinstance(times := judge.update_times_us(update, plan), str):
        return None, Attempt(update.eager, _HOW, times)
    complaints = (judge.wrongness(each, update.numbers) for each in rewrites)
    refusal = next(filter(None, complaints), "") if times[1] < times[0] else NO_GAIN
    return plan, Attempt(update.eager, _HOW, refusal, *times)
