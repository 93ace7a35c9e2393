"""A kernel's trace as a loop tree of blocks, in the form that docs/model.md describes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from nltsp.ir.dtype import DType
from nltsp.ir.nest import LoopKind
from nltsp.schedule.tree import Access, Arithmetic, Loop, Setting, Statement, Tree
from tuner.triton.reading.trace import (
    ACCESSES,
    Action,
    KernelTrace,
    TracedLoop,
    TracedStep,
    behind,
    sources_of,
)

_WEIGHTLESS = (Action.VIEW, Action.GIVEN, Action.STORE, Action.ATOMIC)
_MOST = (1 << 24) - 1  # of an option or a count


def tree_of(trace: KernelTrace, stages: int) -> Tree:
    """The tree of a kernel that is compiled with `stages`. The caller adds the other options."""
    data = behind(step for step in trace.steps if step.action in ACCESSES)
    steps = [step for step in trace.steps if step in data]
    if not steps:
        raise ValueError("it neither loads nor stores")
    writer = _TreeWriter(trace, steps, stages)
    facts = {
        "held_bytes": _held_bytes(trace.steps, data, writer.staged),
        "staged_bytes": _staged_bytes(writer.staged),
        "sharers": _sharers(steps),
    }
    options = [Setting(name, min(value, _MOST)) for name, value in facts.items()]
    return Tree.of(writer.loops, writer.statements(), options)


def _held_bytes(steps: list[TracedStep], data: set[TracedStep], staged: set[TracedStep]) -> int:
    """The most bytes of data that a program holds at once, outside its staged tiles."""
    places = {step: at for at, step in enumerate(steps)}
    ends = dict(places)
    for step, at in reversed(places.items()):
        for number, source in enumerate(sources_of(step) if step in data else ()):
            if source not in places:
                continue
            # What a loop reads from outside stays until the loop ends, unless the loop carries it.
            entered = [loop.end for loop in step.loops if loop not in source.loops]
            if step.action is Action.CARRY:
                entered = entered[:-1] if number == 0 else [step.loops[-1].end]
            last = ends[step] if step.action is Action.VIEW and number == 0 else at
            if step.action is not Action.VIEW or number == 0:
                ends[source] = max(ends[source], last, *entered)
    changes = [0] * (len(steps) + 1)
    for step, at in places.items():
        is_stored = step.action not in _WEIGHTLESS and step.dtype is not DType.BOOL
        if step in data and is_stored and step not in staged:
            changes[at] += step.size_bytes
            changes[ends[step]] -= step.size_bytes
    return max(accumulate(changes))


def _staged_bytes(staged: set[TracedStep]) -> int:
    """The most bytes of tiles that are staged at once: in one loop, and in those around it."""
    sizes = Counter[tuple[tuple[TracedLoop, ...], bool]]()
    for step in staged:
        sizes[step.loops, step.is_skipped] += step.size_bytes
    return max(
        (
            size + sum(sizes[loops[:depth], False] for depth in range(len(loops)))
            for (loops, _), size in sizes.items()
        ),
        default=0,
    )


def _sharers(steps: list[TracedStep]) -> int:
    """How many of the programs that start together read each byte, on average."""
    loads = [(step, step.reach) for step in steps if step.action is Action.LOAD and step.reach]
    sizes = [step.size_bytes * prod(loop.turns for loop in step.loops) for step, _ in loads]
    distinct = sum(size / reach.sharers for size, (_, reach) in zip(sizes, loads, strict=True))
    return round(sum(sizes) / distinct) if distinct else 1


class _TreeWriter:
    """Writes the statements of a trace. `staged` are the loads that go to shared memory."""

    def __init__(self, trace: KernelTrace, steps: list[TracedStep], stages: int) -> None:
        self._trace, self._steps, self._stages = trace, steps, stages
        self.loops = [
            Loop(axis, extent, LoopKind.THREAD, f"blockIdx.{axis}")
            for axis, extent in zip("zyx", trace.grid[::-1], strict=True)
        ]
        self._places: dict[TracedLoop, int] = {}
        self._names: dict[TracedStep, str] = {}
        operands = [each for s in steps if s.action is Action.PRODUCT for each in s.inputs[:2]]
        passing = (Action.VIEW, Action.MAP)
        feeding = behind([each for each in operands if each.action in passing], passing)
        feeding.update(operands)
        self.staged = {
            step
            for step in steps
            if step.action is Action.LOAD
            and step.shape
            and (
                (step in feeding and sum(extent > 1 for extent in step.shape) > 1)
                or (step.loops and (step.loops[-1].stages or 0) > 1)
            )
        }

    def statements(self) -> list[Statement]:
        """A statement for each kind of step. Unrolled loops repeat steps, and they are counted."""
        alike: dict[object, list[TracedStep]] = {}
        for step in self._steps:
            if step.action not in (Action.VIEW, Action.GIVEN, Action.CARRY):
                alike.setdefault(self._kind(step), []).append(step)
        return [self._statement(group) for group in alike.values()]

    def _kind(self, step: TracedStep) -> object:
        where = step.action, step.loops, step.is_skipped, step.shape
        if step.action is Action.MAP:
            return where
        if step.reach:
            return where, step.reach.array, step.reach.strides, step in self.staged
        return where, step.axis, step.passes, step.inputs[0].shape, step.inputs[0].dtype

    def _statement(self, group: list[TracedStep]) -> Statement:
        step, count, kind = group[0], len(group), LoopKind.VECTOR
        shape, arithmetic = step.shape, Arithmetic(adds=count)
        accesses = [self._block(step, _dense(shape))]
        if step.reach:
            accesses, arithmetic = self._moving(step, count)
        elif step.action is Action.MAP:
            accesses = [self._block(max(group, key=lambda each: each.dtype.bits), _dense(shape))]
            arithmetic = Arithmetic(**Counter(each.cost for each in group))
        elif step.action is Action.PRODUCT:
            (left, right, _), kind = step.inputs, LoopKind.TENSOR if step.passes else kind
            shape, (*batch, rows, _) = (*shape, left.shape[-1]), _dense(left.shape)
            total = self._block(step, [*_dense(step.shape), 0])
            accesses = [total, total, self._block(left, [*batch, rows, 0, 1])]
            accesses.append(self._block(right, [*_dense(right.shape)[:-2], 0, 1, shape[-2]]))
            arithmetic = Arithmetic(adds=count, multiplies=count * max(step.passes, 1))
        else:
            shape, strides = step.inputs[0].shape, _dense(step.shape)
            if step.action is Action.REDUCE:
                strides.insert(step.axis, 0)
            total = self._block(step, strides)
            accesses = [total, total, self._block(step.inputs[0], _dense(shape))]
        path = [0, 1, 2, *map(self._place, step.loops)]
        path += range(len(self.loops), len(self.loops) + len(shape))
        self.loops += [Loop(f"d{at}", extent, kind) for at, extent in enumerate(shape)]
        # A program's own blocks do not move with the grid or the loops.
        whole = [
            replace(a, strides=(0,) * (len(path) - len(a.strides)) + a.strides) for a in accesses
        ]
        is_masked = bool(step.reach and step.reach.is_masked)
        return Statement(tuple(path), tuple(whole), arithmetic, is_masked, skipped=step.is_skipped)

    def _moving(self, step: TracedStep, count: int) -> tuple[list[Access], Arithmetic]:
        reach, block = step.reach, self._block(step, _dense(step.shape))
        assert reach
        strides = (*reach.grid_strides[::-1], *reach.loop_strides, *reach.strides)
        size = self._trace.sizes.get(reach.array or "") or prod(self._trace.grid) * block.size
        name, bounded = reach.array or "memory", tuple(min(abs(each), 1 << 40) for each in strides)
        array = Access(name, step.dtype, "global", max(size, 1), bounded, count, reach.vector)
        if step.action is Action.LOAD:
            return [replace(block, size=block.size * count), array], Arithmetic()
        if step.action is Action.STORE:
            return [array, block], Arithmetic()
        return [array, array, block], Arithmetic(adds=1)

    def _block(self, step: TracedStep, strides: Sequence[int]) -> Access:
        """An access to the block that a step gives, with the strides of its own dimensions."""
        origin, size = step.origin, prod(step.shape)
        if is_staged := origin in self.staged:
            loop = origin.loops[-1] if origin.loops else None
            size *= max(loop.stages or self._stages, 1) if loop and loop.is_innermost else 1
        name = self._names.setdefault(origin, f"%{len(self._names)}")
        return Access(name, step.dtype, "shared" if is_staged else "local", size, tuple(strides))

    def _place(self, loop: TracedLoop) -> int:
        if loop not in self._places:
            self._places[loop] = len(self.loops)
            self.loops.append(Loop(f"i{len(self._places)}", max(loop.turns, 1)))
        return self._places[loop]


def _dense(shape: Sequence[int]) -> list[int]:
    return [prod(shape[at + 1 :]) for at in range(len(shape))]
