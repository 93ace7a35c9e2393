"""What might be fused: the operators between two of the vendor's calls, by data flow alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import networkx

from nltsp.ir.operators import OPERATIONS
from tuner.training.kernels.decomposer import Decomposer
from tuner.training.kernels.primitives import Primitive
from tuner.training.ops import Op, Phase, View

_MAX_OPERATORS, _MAX_RECOMPUTED = 96, 48
# An instruction on an element takes as long as moving about one byte. Half of that is charged,
# because a value that is not saved also takes no memory.
_INSTRUCTION_BYTES = 0.5


@dataclass(frozen=True)
class Attempt:
    """A proposal for `ops`, and what came of it. Its times are with the launches."""

    ops: Sequence[Op]
    how: str
    refusal: str = ""
    eager_us: float | None = None
    fused_us: float | None = None


@dataclass
class FusionCandidate:
    """Operators that might be fused. `products` are the matmuls whose results they read.

    `fresh` has the buffers that are made just before them, or by them. `reason` says why no attempt
    is made.
    """

    ops: list[Op]
    kind: str
    products: list[Op] = field(default_factory=list)
    fresh: set[int] = field(default_factory=set)
    attempts: list[Attempt] = field(default_factory=list)
    reason: str = ""

    @property
    def kept(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if not attempt.refusal]


def candidates_of(
    ops: Sequence[Op], decomposer: Decomposer, gpu: Mapping[Op, int]
) -> list[FusionCandidate]:
    """A pass's candidates, in an order that can run. `gpu` has each operator's GPU kernel.

    An operator that no kernel can compute is a candidate of its own, with the reason.
    """
    obstacles = {op: decomposer.obstacle(op) for op in ops if not op.is_product}
    obstacles |= dict.fromkeys(_roundings(ops), "it rounds on purpose, and a kernel would not")
    fusible = {op for op, obstacle in obstacles.items() if not obstacle}
    levels, found = _levels(ops, fusible, gpu), list[FusionCandidate]()
    at_level = defaultdict[int, list[Op]](list)
    for op in ops:
        at_level[levels[op]].append(op)
    for _, own in sorted(at_level.items()):
        found += [
            FusionCandidate([op], "left", reason=obstacles[op]) for op in own if obstacles.get(op)
        ]
        members = [op for op in own if op in fusible]
        for start in range(0, len(members), _MAX_OPERATORS):
            group = members[start : start + _MAX_OPERATORS]
            read = {buffer for op in group for buffer in op.reads}
            products = [
                op for op in own if "mm" in op.word and op.is_product and op.writes[0] in read
            ]
            reduces = any(map(decomposer.reduces, group))
            products = [op for op in products if group == members and not decomposer.obstacle(op)]
            found.append(
                FusionCandidate(
                    group,
                    "reduction" if reduces else "elementwise",
                    products,
                    {b for op in own for b in op.writes},
                )
            )
    return found


def _roundings(ops: Sequence[Op]) -> list[Op]:
    """The casts to half precision whose results go straight back into float32."""
    widened = {b for op in ops if op.made and op.made[0].dtype == "float32" for b in op.reads}
    return [
        op
        for op in ops
        if (op.word, op.phase) == ("_to_copy", Phase.FORWARD)
        and op.writes[0] in widened
        and op.operands[0].dtype != op.made[0].dtype
        and op.made[0].dtype.endswith("float16")
    ]


def _levels(ops: Sequence[Op], fusible: Collection[Op], gpu: Mapping[Op, int]) -> dict[Op, int]:
    """The most calls of the vendor's that lie on a path to each operator.

    One then moves on to its readers, if the GPU compiler has them all in its kernel.
    """
    levels, ready, readers = dict[Op, int](), dict[int, int](), defaultdict[int, list[Op]](list)
    for op in ops:
        levels[op] = max((ready.get(b, 0) + (op not in fusible) for b in op.reads), default=0)
        ready |= dict.fromkeys(op.writes, levels[op])
        for buffer in op.reads:
            readers[buffer].append(op)
    for op in (op for op in reversed(ops) if op in fusible and op in gpu):
        own = [reader for buffer in op.writes for reader in readers[buffer]]
        if own and all(reader in fusible and gpu.get(reader) == gpu[op] for reader in own):
            levels[op] = min(levels[reader] for reader in own)
    return levels


def halves(ops: Sequence[Op], gpu: Mapping[Op, int]) -> tuple[list[Op], list[Op]]:
    """Cut the operators near the middle, between two of the GPU's kernels if possible."""
    seams = [at for at in range(1, len(ops)) if gpu.get(ops[at - 1]) != gpu.get(ops[at])]
    cut = min(seams or range(1, len(ops)), key=lambda at: abs(2 * at - len(ops)))
    return list(ops[:cut]), list(ops[cut:])


def recomputed(
    members: Sequence[Op],
    maker: Callable[[int], Op | None],
    stored: Callable[[int], bool],
    layouts: Mapping[int, View],
    primitives: Callable[[Op], list[Primitive]],
) -> set[Op]:
    """The earlier operators that are cheaper to compute again than to store and load.

    It is a minimum cut. `maker` gives a buffer's operator if that may be computed again, and
    `stored` says whether a buffer is written in any case.
    """
    flow = networkx.DiGraph()
    made = {b for op in members for b in op.writes}
    found = dict[Op, int]()
    waiting: list[tuple[int, object]] = [
        (b, "here") for op in members for b in op.reads if b not in made
    ]
    for buffer, reader in waiting:
        is_new = ("made", buffer) not in flow
        flow.add_edge(("read", buffer), reader)
        size = layouts[buffer].size_bytes * (1 if stored(buffer) else 2)
        flow.add_edge(("made", buffer), ("read", buffer), capacity=size)
        if is_new and (op := maker(buffer)) and len(found) < _MAX_RECOMPUTED:
            work = sum(p.result.size * _instructions(p) for p in primitives(op))
            flow.add_edge("before", ("made", buffer), capacity=1 + int(work * _INSTRUCTION_BYTES))
            found[op] = buffer
            waiting += [(each, ("made", buffer)) for each in op.reads]
        elif is_new:
            flow.add_edge("before", ("made", buffer))
    if not found:
        return set()
    _, (_, here) = networkx.minimum_cut(flow, "before", "here")
    return {op for op, buffer in found.items() if ("made", buffer) in here}


def _instructions(primitive: Primitive) -> int:
    """The vector instructions that a primitive takes for each element of its result."""
    if primitive.kind in ("copy", "cat"):
        return 0
    # A kernel makes a selection and its comparison as one operation.
    operation = OPERATIONS.get("select_eq" if primitive.kind == "select" else primitive.kind)
    return operation.triton.instructions if operation and operation.triton else 1
