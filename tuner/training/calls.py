"""Put a pass's operators and kernels in order, in as few launches as data flow allows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tuner.training.kernels.fused_kernel import FusedKernel
from tuner.training.ops import Op, OpGraph, Phase, View

# No limit on a launch's arguments is documented. This many take 1 KiB.
_MAX_ARGUMENTS = 128
_MAX_DRAWN = 1 << 30


@dataclass(frozen=True, eq=False)
class PackedLaunch:
    """One launch. Its kernels do not wait for each other, so each core runs them one by one."""

    kernels: tuple[FusedKernel, ...]

    @cached_property
    def reads(self) -> list[int]:
        return [b for kernel in self.kernels for b in kernel.buffers if b in kernel.reads]

    @cached_property
    def writes(self) -> list[int]:
        return [b for kernel in self.kernels for b in kernel.buffers if b in kernel.made]

    @property
    def is_product(self) -> bool:
        return self.kernels[0].is_product


@dataclass(frozen=True, eq=False)
class Native:
    """One of torch_npu's own fused operators, and our kernel for where it is missing."""

    op: Op
    otherwise: PackedLaunch

    @property
    def reads(self) -> list[int]:
        return self.otherwise.reads

    @property
    def writes(self) -> list[int]:
        return self.otherwise.writes


Call = Op | PackedLaunch | Native


def inputs_of(calls: Sequence[Call]) -> list[int]:
    """The buffers that the calls read and do not write."""
    made = {buffer for call in calls for buffer in call.writes}
    return list(dict.fromkeys(b for call in calls for b in call.reads if b not in made))


@dataclass(frozen=True)
class PassCalls:
    """A graph's calls. `in_place` has the old buffer whose memory a new one takes."""

    graph: OpGraph
    calls: dict[Phase, list[Call]]
    layouts: dict[int, View]
    in_place: dict[int, int]

    @staticmethod
    def of(graph: OpGraph, calls: dict[Phase, list[Call]], layouts: dict[int, View]) -> PassCalls:
        every = [call for each in calls.values() for call in each]
        readers = Counter(buffer for call in every for buffer in set(call.reads))
        writers = {buffer: call for call in every for buffer in call.writes}
        writes = Counter(buffer for call in every for buffer in call.writes)
        in_place = {}
        for at, new in graph.changed.items():
            old, call = graph.inputs[at], writers[new.buffer]
            alone = readers[old.buffer] == (old.buffer in call.reads) and writes[new.buffer] == 1
            if alone and replace(new, buffer=old.buffer) == old and _overwrites(call, old, new):
                in_place[new.buffer] = old.buffer
        ordered = {phase: list(in_order(each)) for phase, each in calls.items()}
        return PassCalls(graph, ordered, layouts, in_place)

    @property
    def copied_back(self) -> list[tuple[View, View]]:
        """The old and the new value of each input that is changed, and not in place."""
        pairs = ((self.graph.inputs[at], new) for at, new in self.graph.changed.items())
        return [(old, new) for old, new in pairs if new.buffer not in self.in_place]


def _overwrites(call: Call, old: View, new: View) -> bool:
    """Whether a call reads each old element only to compute the new one in the same place."""
    if isinstance(call, Op):
        return bool(call.in_place) and call.operands[0] == old and call.reads.count(old.buffer) == 1
    if isinstance(call, Native):
        return False
    (kernel,) = call.kernels
    (write,), group = kernel.accesses(new.buffer), kernel.group
    spans = write.address.names == {*group.axes} - group.inner and not kernel.is_product
    return spans and all(load.address == write.address for load in kernel.accesses(old.buffer))


def in_order(calls: Sequence[Call]) -> Iterator[Call]:
    """The calls in an order that can run, with the kernels packed.

    Operators go first where they can. Then one launch has all the kernels that are ready: those
    for the cube, or else those for the vector cores.
    So the last step of a sum, which nothing waits for, goes along with a later kernel.
    """
    waiting = _draws_together(calls)
    unwritten = Counter(buffer for call in waiting for buffer in call.writes)
    while waiting:
        # Random numbers are drawn in eager's order.
        random = [call for call in waiting if isinstance(call, Op) and call.random][1:]
        ready = [c for c in waiting if not any(unwritten[b] for b in c.reads) and c not in random]
        assert ready, "the calls wait for each other"
        packs = [call for call in ready if isinstance(call, PackedLaunch)]
        packs = [pack for pack in packs if pack.is_product] or packs
        done = [call for call in ready if not isinstance(call, PackedLaunch)] or list[Call](packs)
        yield from _packed(packs) if done == packs else done
        unwritten.subtract(buffer for call in done for buffer in call.writes)
        waiting = [call for call in waiting if call not in done]


def _packed(packs: Iterable[PackedLaunch]) -> Iterator[PackedLaunch]:
    kernels: list[FusedKernel] = []
    for kernel in (kernel for pack in packs for kernel in pack.kernels):
        if (
            kernels
            and len({b for each in (*kernels, kernel) for b in each.buffers}) > _MAX_ARGUMENTS
        ):
            yield PackedLaunch(tuple(kernels))
            kernels = []
        kernels.append(kernel)
    yield PackedLaunch(tuple(kernels))


def _draws_together(calls: Sequence[Call]) -> list[Call]:
    """The calls, with consecutive draws of masks that have the same chance merged into one."""
    found: list[Call] = []
    last: Op | None = None
    for call in calls:
        if not (isinstance(call, Op) and call.random):
            found.append(call)
        elif last and _are_alike(last, call):
            args = last.args[0], last.args[1] + call.args[1], last.args[2]
            at = found.index(last)
            last = replace(last, args=args, results=last.results + call.results)
            found[at] = last
        else:
            found.append(last := call)
    return found


def _are_alike(first: Op, second: Op) -> bool:
    same = first.name == second.name == "operators.draw" and first.args[0] == second.args[0]
    return same and sum(view.size for view in first.made + second.made) <= _MAX_DRAWN
