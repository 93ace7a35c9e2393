"""The fusion loop: propose a rewrite, and keep it if it is legal, faster and right.

Candidates are settled from the last to the first, so that it is known which of a candidate's
results anything still reads.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import networkx

from tuner.training.advisor import Groups, Listed
from tuner.training.calls import Call, PassCalls
from tuner.training.candidates import Attempt, FusionCandidate, candidates_of, halves, recomputed
from tuner.training.judging.judge import Judge
from tuner.training.kernels.decomposer import Decomposer
from tuner.training.kernels.lowering import Lowered, lower
from tuner.training.ops import Numbering, Op, OpGraph, Phase, needed_for
from tuner.training.rewrite import Rewrite

_ADVISED_ROUNDS = 3
NO_GAIN = "it gains nothing"

# Proposes groups, given some operators and the proposals for them that failed.
Advice = Callable[[tuple[Listed, ...], tuple[tuple[Groups, str], ...]], Groups | str]


@dataclass(frozen=True)
class FusionContext:
    """The tools of the fusion loop. `told` is called with each candidate once it is settled."""

    decomposer: Decomposer
    judge: Judge
    cores: int
    gpu: Mapping[Op, int]
    advisor: Advice | None
    told: Callable[[FusionCandidate], None]

    def lowered(self, ops: list[Op], wanted: list[int], sums_apart: bool = False) -> Lowered:
        primitives = [each for op in ops for each in self.decomposer.primitives(op)]
        return lower(primitives, wanted, self.cores, self.decomposer.numbers, sums_apart)


def fuse_graph(graph: OpGraph, context: FusionContext) -> tuple[PassCalls, list[FusionCandidate]]:
    """Settle every candidate of the graph. Returns the calls of both passes, and the candidates."""
    loop = _Loop(graph, context)
    for candidate in reversed(loop.candidates):
        if not candidate.reason:
            loop.settle(candidate)
        context.told(candidate)
    return loop.plan(), loop.candidates


class _Loop:
    """The fusion loop's state: the candidates, and the calls that are settled so far."""

    def __init__(self, graph: OpGraph, context: FusionContext) -> None:
        self._graph, self._context, self._layouts = graph, context, graph.layouts
        phases = {phase: [op for op in graph.ops if op.phase is phase] for phase in Phase}
        self.candidates = [
            i
            for ops in phases.values()
            for i in candidates_of(ops, context.decomposer, context.gpu)
        ]
        self._fusible = {
            op for candidate in self.candidates if not candidate.reason for op in candidate.ops
        }
        self._makers = {buffer: op for op in graph.ops for buffer in op.writes}
        self._order = {op: at for at, op in enumerate(graph.ops)}
        self._changed = {graph.inputs[at].buffer for at in graph.changed}
        # The settled calls, each under the operator whose place it takes.
        self._calls: dict[Op, Sequence[Call]] = {
            op: [op] for op in graph.ops if op not in self._fusible
        }

    def settle(self, candidate: FusionCandidate) -> None:
        if not (ops := self._needed(candidate.ops)):
            candidate.reason = "later kernels compute it again, which costs less than storing it"
        elif not (
            self._context.advisor
            and len(ops) > 1
            and self._advised(candidate, ops, self._context.advisor)
        ):
            self._by_rules(candidate, ops)

    def plan(self) -> PassCalls:
        ordered = sorted(self._calls, key=self._order.__getitem__)
        phases = Phase.FORWARD, Phase.BACKWARD
        calls = {p: [c for op in ordered if op.phase is p for c in self._calls[op]] for p in phases}
        return PassCalls.of(self._graph, calls, self._layouts)

    def _by_rules(self, candidate: FusionCandidate, ops: list[Op], is_whole: bool = True) -> None:
        """Try the operators in one launch and as matmul epilogues. If both fail, split them."""
        if not (ops := self._needed(ops)):
            return
        tried = [self._weigh(candidate, ops, "one launch")]
        if tried[0][0].fused_us is None and any(
            p.group.summed for p in tried[0][1].lowered.kernels
        ):
            tried.append(self._weigh(candidate, ops, "sums over rows apart", sums_apart=True))
        if is_whole and (products := self._absorbable(candidate, ops)):
            tried.append(self._weigh(candidate, products + ops, "as matmul epilogues"))
        if self._keep_best(candidate, tried):
            return
        if len(ops) == 1:
            self._calls[ops[0]] = ops
        for half in reversed(halves(ops, self._context.gpu)) if len(ops) > 1 else ():
            self._by_rules(candidate, half, is_whole=False)

    def _advised(self, candidate: FusionCandidate, ops: list[Op], advisor: Advice) -> bool:
        """Whether one of the advisor's proposals was kept, which takes all of its groups."""
        places = {buffer: at for at, op in enumerate(ops) for buffer in op.writes}
        reads = [tuple(sorted({places[b] for b in op.reads if b in places})) for op in ops]
        # Numbered afresh, so that like layers ask the same question.
        number, failures = Numbering(), list[tuple[Groups, str]]()
        gpu = {op: number(self._context.gpu[op]) for op in ops if op in self._context.gpu}
        listed = [
            Listed(op.word, str(op.made[0]), own, gpu.get(op))
            for op, own in zip(ops, reads, strict=True)
        ]
        for _ in range(_ADVISED_ROUNDS):
            groups = advisor(tuple(listed), tuple(failures))
            before = dict(self._calls)
            first = len(candidate.attempts)
            if isinstance(groups, str) or isinstance(ordered := _in_order(groups, reads), str):
                refusal = groups if isinstance(groups, str) else str(ordered)
                candidate.attempts.append(Attempt(ops, "the advisor's answer", refusal))
            elif not (refusal := self._try_groups(candidate, ops, ordered, groups)):
                return True
            self._calls, answer = before, () if isinstance(groups, str) else groups
            undone = "another group of its proposal was refused"
            candidate.attempts[first:] = [
                replace(a, refusal=a.refusal or undone) for a in candidate.attempts[first:]
            ]
            if (answer, refusal) in failures:
                break
            failures.append((answer, refusal))
        return False

    def _try_groups(
        self, candidate: FusionCandidate, ops: list[Op], ordered: Groups, groups: Groups
    ) -> str:
        """Try a proposal's groups, and return why the first one fails, or "" if none does.

        A group of one operator may stay unfused.
        """
        for group in reversed(ordered):
            own = self._needed([ops[at] for at in group])
            if own and not (
                group in groups
                and self._keep_best(candidate, [self._weigh(candidate, own, "the advisor's group")])
            ):
                if len(own) > 1:
                    return f"group {list(group)}: {candidate.attempts[-1].refusal}"
                self._calls[own[0]] = own
        return ""

    def _weigh(
        self, candidate: FusionCandidate, members: list[Op], how: str, sums_apart: bool = False
    ) -> tuple[Attempt, Rewrite]:
        """Lower the members to kernels, and time those against the operators if they are legal."""
        judge, rewrite = self._context.judge, self._rewrite(candidate, members, sums_apart)
        times = judge.illegality([rewrite]) or judge.times_us(
            rewrite, self._own_launches(candidate, rewrite)
        )
        if isinstance(times, str):
            return Attempt(members, how, times), rewrite
        return Attempt(members, how, "" if times[1] < times[0] else NO_GAIN, *times), rewrite

    def _keep_best(self, candidate: FusionCandidate, tried: list[tuple[Attempt, Rewrite]]) -> bool:
        """Keep the correct rewrite that gains most, if any. Checks are slow, so they come last."""
        is_kept, judge = False, self._context.judge
        for attempt, rewrite in sorted(
            tried, key=lambda p: (p[0].fused_us or 0) - (p[0].eager_us or 0)
        ):
            refusal = attempt.refusal or (
                "another gains more" if is_kept else judge.wrongness(rewrite)
            )
            if not refusal:
                is_kept, rewrite = True, judge.with_native(rewrite)
                self._layouts |= rewrite.lowered.layouts
                self._calls |= dict.fromkeys(rewrite.members, ()) | {
                    rewrite.members[-1]: rewrite.calls
                }
                attempt = (
                    replace(attempt, how=f"torch_npu.{rewrite.native.word}")
                    if rewrite.native
                    else attempt
                )
            candidate.attempts.append(replace(attempt, refusal=refusal))
        return is_kept

    def _rewrite(self, candidate: FusionCandidate, members: list[Op], sums_apart: bool) -> Rewrite:
        decomposer, read, own = self._context.decomposer, self._read(), set(candidate.ops)

        def maker(buffer: int) -> Op | None:
            op = self._makers.get(buffer)
            if not op or op not in self._fusible or op in own or self._changed & {*op.reads}:
                return None
            return None if decomposer.reduces(op) or len(op.made) > 1 else op

        def is_stored(buffer: int) -> bool:
            return buffer in read or self._makers.get(buffer) not in self._fusible

        rest = [op for op in members if not op.is_product]
        again = recomputed(rest, maker, is_stored, self._layouts, decomposer.primitives)
        wanted = [buffer for op in members for buffer in op.writes if buffer in read]
        ops = needed_for(wanted, sorted({*members, *again}, key=self._order.__getitem__))
        lowered = self._context.lowered(ops, wanted, sums_apart)
        return Rewrite(members, ops, wanted, lowered, self._layouts | lowered.layouts)

    def _absorbable(self, candidate: FusionCandidate, ops: list[Op]) -> list[Op]:
        """The matmuls that can take the operators as epilogues.

        A reduction cannot be an epilogue, because it needs whole rows and not tiles.
        """
        products = [
            op for op in candidate.products if any(op.writes[0] in each.reads for each in ops)
        ]
        while products:
            lowered = self._rewrite(candidate, products + ops, False).lowered
            read = {buffer for kernel in lowered.kernels for buffer in kernel.reads}
            own = {
                op: {p.result.buffer for p in self._context.decomposer.primitives(op)}
                for op in products
            }
            if (kept := [op for op in products if not own[op] & read]) == products:
                break
            products = kept
        return products

    def _own_launches(self, candidate: FusionCandidate, rewrite: Rewrite) -> int:
        """How many launches a rewrite adds.

        A kernel joins another launch if nothing in the pass waits for it, or if it waits for
        nothing that comes just before the candidate.
        """
        awaited, levels = self._read(rewrite.members[0].phase), rewrite.lowered.levels
        fresh, count = candidate.fresh | rewrite.lowered.layouts.keys(), 0
        for level in reversed(levels):
            needed = [kernel for kernel in level if awaited & kernel.made]
            awaited.update(*(kernel.reads for kernel in needed))
            count += any(not kernel.is_product and fresh & kernel.reads for kernel in needed)
            count += any(kernel.is_product for kernel in level)
        return max(count, 1)

    def _needed(self, ops: Sequence[Op]) -> list[Op]:
        return needed_for(self._read(), ops)

    def _read(self, phase: Phase | None = None) -> set[int]:
        """The buffers that settled calls read. Without a `phase`, the graph's results too."""
        calls = (c for op, own in self._calls.items() if phase in (None, op.phase) for c in own)
        return {buffer for call in calls for buffer in call.reads} | (
            set() if phase else self._graph.results
        )


def _in_order(groups: Groups, reads: Sequence[Sequence[int]]) -> Groups | str:
    """The groups in an order that can run, or the reason that there is none.

    Each operator that is in no group gets a group of its own.
    """
    if not groups:
        return "it fuses nothing"
    homes = {at: (at,) for at in range(len(reads))} | {
        at: group for group in groups for at in group
    }
    graph = networkx.DiGraph(
        (homes[r], homes[at]) for at, own in enumerate(reads) for r in own if homes[r] != homes[at]
    )
    graph.add_nodes_from(homes.values())
    if not networkx.is_directed_acyclic_graph(graph):
        return "a group needs a result that is computed outside it from one of its own"
    return tuple(networkx.lexicographical_topological_sort(graph))
