"""Cut a model into stretches that are tuned, and stretches that are left to its own framework."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from nltsp.ir.algorithm import Stage
from nltsp.ir.sizes import Point, value_at
from nltsp.schedule.patterns import iterations
from tuner.graph.graph import Node

# A stretch with fewer iterations in its loops gains less than the calls around it cost.
_LEAST_WORK = 1 << 20
_TOO_LITTLE = "too little work lies between the parts that cannot be tuned"


class NodeRole(enum.Enum):
    """Where a node runs: in a tuned stretch, in the framework, or in each stretch that needs it.

    A node is `REPEATED` if its results follow from weights and sizes alone.
    """

    TUNED = enum.auto()
    LEFT = enum.auto()
    REPEATED = enum.auto()


@dataclass(frozen=True)
class CutNode:
    """A model's node, with the names of its values, and any `reason` that it cannot be tuned."""

    operator: str
    reads: Sequence[str]
    writes: Sequence[str]
    role: NodeRole
    work: float = 0
    reason: str = ""


@dataclass(frozen=True)
class ModelStretch:
    """The positions of some `nodes`, which compute the `outputs` from the `inputs` and weights.

    If it is left to the framework, `reasons` says why its tunable nodes were not tuned.
    """

    is_tuned: bool
    nodes: tuple[int, ...]
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cutter:
    """Cuts `nodes`, which are in topological order, into stretches.

    A value that no node writes is an input or a weight. `can_cross` says whether a value can pass
    from one stretch to another. `beside` takes a tuned stretch's inputs, and returns the other
    values of which the stretch needs only the shapes.
    """

    nodes: Sequence[CutNode]
    inputs: Collection[str]
    outputs: Sequence[str]
    can_cross: Callable[[str], bool]
    beside: Callable[[Sequence[str]], Iterable[str]]

    def stretches(self) -> list[ModelStretch]:
        """Cut as few stretches as possible. Each node joins the first that has all its operands."""
        # Stretches alternate: odd phases are tuned, and even ones are left.
        phases, members = dict[str, int](), defaultdict[int, list[int]](list)
        for at, node in enumerate(self.nodes):
            phase = max((phases.get(name, 0) for name in node.reads), default=0)
            if node.role is not NodeRole.REPEATED:
                phase += phase % 2 != (node.role is NodeRole.TUNED)
                members[phase].append(at)
            phases |= dict.fromkeys(node.writes, phase)
        found = self._wired([ModelStretch(bool(p % 2), tuple(members[p])) for p in sorted(members)])
        work = (sum(self.nodes[at].work for at in each.nodes) for each in found)
        return self.leaving(
            found, {at: _TOO_LITTLE for at, n in enumerate(work) if n < _LEAST_WORK}
        )

    def leaving(
        self, stretches: Sequence[ModelStretch], reasons: Mapping[int, str]
    ) -> list[ModelStretch]:
        """The stretches after leaving to the framework those whose positions are in `reasons`."""
        changed = [
            replace(each, is_tuned=False, reasons=(reasons[at],))
            if each.is_tuned and at in reasons
            else each
            for at, each in enumerate(stretches)
        ]
        found = self._wired(changed)
        makers = {name: at for at, each in enumerate(found) for name in each.outputs}
        for at, each in enumerate(found):
            for name in (n for n in each.inputs if n in makers and not self.can_cross(n)):
                reason = f"{name!r:.100} has a type that cannot be passed on"
                return self.leaving(found, dict.fromkeys(range(makers[name], at + 1), reason))
        return found

    def _wired(self, stretches: Sequence[ModelStretch]) -> list[ModelStretch]:
        """Join the neighbours that are left, and find what each stretch takes and gives."""
        makers = {name: at for at, node in enumerate(self.nodes) for name in node.writes}
        repeated = {at for at, node in enumerate(self.nodes) if node.role is NodeRole.REPEATED}
        # The framework gives any output that is a weight, or follows from weights and sizes.
        loose = [
            n for n in self.outputs if n not in self.inputs and makers.get(n, -1) in {*repeated, -1}
        ]
        needed, found = {*self.outputs} - {*loose}, list[ModelStretch]()
        for each in reversed(_joined([*stretches, ModelStretch(False, ())])):
            own = {*each.nodes} - repeated
            outputs = [n for at in sorted(own) for n in self.nodes[at].writes if n in needed]
            outputs, loose = [*dict.fromkeys(outputs + loose)], []
            nodes, inputs, pending = set[int](), dict[str, None](), outputs[::-1]
            while pending:
                if (at := makers.get(name := pending.pop())) in own or at in repeated:
                    pending += self.nodes[at].reads if at not in nodes else ()
                    nodes.add(at)
                elif at is not None or name in self.inputs:
                    inputs[name] = None
            needed |= {*inputs, *(self.beside([*inputs]) if each.is_tuned else ())}
            if outputs:
                wires = tuple(sorted(nodes)), tuple(sorted(inputs)), tuple(outputs)
                found.append(ModelStretch(each.is_tuned, *wires, each.reasons))
        found.reverse()
        # A tuned stretch that nothing needs has gone, and may have stood between two others.
        return found if len(_joined(found)) == len(found) else self._wired(found)


def work_of(nodes: Iterable[Node], point: Point) -> int:
    """The iterations of the loops that one of the model's nodes was read as."""
    return sum(value_at(iterations(each), point) for each in nodes if isinstance(each, Stage))


def _joined(stretches: Sequence[ModelStretch]) -> list[ModelStretch]:
    found = list[ModelStretch]()
    for is_tuned, group in groupby(stretches, lambda each: each.is_tuned):
        row = [*group]
        nodes = tuple(at for each in row for at in each.nodes)
        reasons = tuple(dict.fromkeys(reason for each in row for reason in each.reasons))
        found += row if is_tuned else [ModelStretch(False, nodes, reasons=reasons)]
    return found
