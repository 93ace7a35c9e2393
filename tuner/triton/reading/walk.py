"""Walk a kernel's IR with the arguments of one launch, and trace a typical program."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from nltsp.ir.dtype import DType
from nltsp.schedule.batch import Ints
from tuner.triton.reading import probes
from tuner.triton.reading.operations import (
    LANE_BY_LANE,
    ON_BLOCKS,
    Argument,
    BlockTracer,
    Handler,
    Steps,
    probed_of,
)
from tuner.triton.reading.probes import SPREAD, Probed
from tuner.triton.reading.trace import Action, KernelTrace, TracedLoop, TracedStep
from tuner.triton.reading.ttir import IrBlock, IrOperation, callee

_MOST_TURNS, _UNKNOWN_TURNS = 1 << 24, 8


def trace_of(
    functions: Mapping[str, IrOperation], arguments: Sequence[Argument], grid: tuple[int, ...]
) -> KernelTrace:
    """The trace of a kernel. `arguments` has an entry for each of those in its IR."""
    walk = _Walk(functions, arguments, grid)
    sizes = {name: each.size for name, each in walk.arrays.items()}
    return KernelTrace(grid, walk.steps, sizes, walk.loses_pointers)


class _Walk(BlockTracer):
    def __init__(
        self,
        functions: Mapping[str, IrOperation],
        arguments: Sequence[Argument],
        grid: tuple[int, ...],
    ) -> None:
        super().__init__(arguments, grid)
        self._functions, self._values = functions, dict[str, TracedStep]()
        # Which of the probed programs get this far.
        self._running = np.ones(SPREAD.stop - SPREAD.start, bool)
        (body,) = functions[""].regions
        if len(body[0].arguments) != len(arguments):
            raise ValueError("its IR does not have the arguments of the call")
        self._region(body, [*map(self._argument, arguments)])

    def _region(self, blocks: list[IrBlock], arguments: Steps) -> Steps:
        """Walk a region, and return the operands of its last operation."""
        block, seen = blocks[0], set[str]()
        while True:
            self._values.update(zip(block.arguments, arguments, strict=True))
            inputs: Steps = []
            for operation in block.operations:
                inputs = [self._values[name] for name in operation.operands]
                results = _HANDLERS.get(operation.name, LANE_BY_LANE)(self, operation, inputs)
                self._values.update(zip(operation.results, results, strict=False))
            if not block.operations or not block.operations[-1].name.startswith("cf."):
                return inputs
            seen.add(block.label)
            if (onward := self._branch(block.operations[-1], inputs, blocks)) is None:
                return []
            block, arguments = onward
            if block.label in seen:
                raise ValueError("its IR has a loop made of branches")

    def _branch(
        self, operation: IrOperation, inputs: Steps, blocks: list[IrBlock]
    ) -> tuple[IrBlock, Steps] | None:
        """Follow a branch, which an early `return` gives, to where the work is.

        None if it leads out of `blocks`.
        """
        by_label = {block.label: block for block in blocks}
        # Each label is followed by the arguments that it is given.
        jumps = re.findall(r"(\^\w+)(\([^:]*)?", operation.text)
        given = [
            [self._values[name] for name in re.findall(r"%[^,\s]+", text)] for _, text in jumps
        ]
        reached = [_reached(label, by_label) for label, _ in jumps]
        which = 0
        if len(jumps) == 2:
            works = [sum(o.size for b in each for o in b.operations[:-1]) for each in reached]
            which, self._running = self._choice(inputs[0], works)
            others = [b for b in reached[1 - which] if all(b is not r for r in reached[which])]
            if others and not (inputs[0].probed and inputs[0].probed.is_fixed):
                with self._state(_is_skipped=True, _running=self._running):
                    self._region(others, given[1 - which])
        return (reached[which][0], given[which]) if reached[which] else None

    def _choice(self, condition: TracedStep, works: Sequence[int]) -> tuple[int, Ints]:
        """The branch that has the most work over all programs, and the programs that take it."""
        if condition.probed is None:
            return int(works[1] > works[0]), self._running
        if condition.probed.is_fixed:
            return int(not condition.probed.first), self._running
        holds = condition.probed.at[SPREAD] != 0
        takers = [self._running & holds, self._running & ~holds]
        # A branch that only a few programs take may be missed by the probes.
        shares = [(each.sum() + 0.01) * work for each, work in zip(takers, works, strict=True)]
        which = int(shares[1] > shares[0])
        if not takers[which].any() and works[1 - which]:
            which = 1 - which
        return which, takers[which] if takers[which].any() else self._running

    @contextmanager
    def _state(self, **changes: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        yield
        vars(self).update(before)

    def _call(self, operation: IrOperation, inputs: Steps) -> Steps:
        with self._state(_values={}, _running=self._running):
            return self._region(self._functions[callee(operation)].regions[0], inputs)

    def _if(self, operation: IrOperation, inputs: Steps) -> Steps:
        regions, condition = [*operation.regions, [IrBlock("", [])]][:2], inputs[0].probed
        works = [sum(each.size for each in region[0].operations) for region in regions]
        which, takers = self._choice(inputs[0], works)
        with self._state(_running=takers):
            taken = self._region(regions[which], [])
        if condition and condition.is_fixed:
            return taken
        with self._state(_is_skipped=True):
            other = self._region(regions[1 - which], [])
        results = []
        for _, chosen, left_out in zip(operation.results, taken, other, strict=False):
            then, otherwise = (chosen.probed, left_out.probed)[:: -1 if which else 1]
            probed = probes.select(condition, then, otherwise) if then and otherwise else None
            results.append(self._like(chosen, Action.VIEW, [chosen, left_out], probed))
        return results

    def _for(self, operation: IrOperation, inputs: Steps) -> Steps:
        start, stop, stride = map(probed_of, inputs[:3])
        turns = -((start.at - stop.at) // np.where(stride.at, stride.at, 1))[SPREAD]
        turns = turns[self._running].clip(0, _MOST_TURNS)
        # Programs that share tiles out take nearly equal turns, and the kernel waits for the last.
        typical = int(turns.max()) if np.ptp(turns) <= 1 else max(round(float(turns.mean())), 1)
        counter = probes.carried(start, probes.add(start, stride), len(self._loops))
        index = TracedStep(Action.GIVEN, (), DType.INT32, [], counter)
        loop = TracedLoop(typical, operation.numbers.get("tt.num_stages", [None])[0])
        if typical <= 1 and start.is_fixed and stop.is_fixed:
            loop.stages = 1  # The compiler removes such a loop.

        def body(values: Steps) -> Steps:
            return self._region(operation.regions[0], [index, *values])[: len(values)]

        return self._loop(loop, body, inputs[3:])

    def _while(self, operation: IrOperation, inputs: Steps) -> Steps:
        test, rest = operation.regions

        def body(values: Steps) -> Steps:
            return self._region(rest, self._region(test, values)[1:])

        def goes_on(turns: int) -> bool | None:
            values = [self._after(a, b, turns) for a, b in zip(inputs, seconds, strict=True)]
            condition = self._region(test, values)[0].probed
            return None if not condition else condition.at[SPREAD][self._running].mean() >= 0.5

        with self._state(_is_rehearsal=True):
            seconds, least, most = body(inputs), 0, _MOST_TURNS
            if goes_on(most) in (None, True):
                least = most = _UNKNOWN_TURNS
            while least < most:
                middle = (least + most) // 2
                least, most = (middle + 1, most) if goes_on(middle) else (least, middle)
        finals = self._loop(TracedLoop(least), body, inputs)
        with self._state(_is_rehearsal=True):
            return self._region(test, finals)[1:]

    def _loop(self, loop: TracedLoop, body: Callable[[Steps], Steps], starts: Steps) -> Steps:
        """Walk a loop's body. A rehearsal first shows how its carried values move."""
        if (depth := len(self._loops)) == probes.MAX_DEPTH:
            raise ValueError(f"its loops are nested more than {depth} deep")
        seconds = starts
        if any(each.probed for each in starts):
            with self._state(_is_rehearsal=True, _loops=(*self._loops, loop)):
                seconds = body(starts)
        for outer in self._loops:
            outer.is_innermost = False
        finals = [self._after(a, b, loop.turns) for a, b in zip(starts, seconds, strict=True)]
        if self._is_rehearsal:
            return finals
        with self._state(
            _loops=(*self._loops, loop), _is_skipped=self._is_skipped or not loop.turns
        ):
            held = []
            for start, second in zip(starts, seconds, strict=True):
                both = start.probed and second.probed
                probed = both and probes.carried(probed_of(start), probed_of(second), depth)
                held.append(self._like(start, Action.CARRY, [start], probed))
            ends = body(held)
        loop.end = len(self.steps)
        for carry, end in zip(held, ends, strict=True):
            carry.inputs.append(end)
        return [
            self._like(carry, Action.VIEW, [end, carry.inputs[0]], final.probed)
            for carry, end, final in zip(held, ends, finals, strict=True)
        ]

    def _after(self, start: TracedStep, second: TracedStep, turns: int) -> TracedStep:
        with self._state(_is_rehearsal=True):
            probed = start.probed and second.probed
            probed = probed and probes.after(probed_of(start), probed, turns)
            return self._like(start, Action.VIEW, [start], probed)

    def _like(
        self, model: TracedStep, action: Action, inputs: Steps, probed: Probed | None
    ) -> TracedStep:
        step = self._step(action, model.shape, model.dtype, inputs, probed)
        if model in self._windows:
            self._windows[step] = self._windows[model]
        return step


def _reached(label: str, blocks: Mapping[str, IrBlock]) -> list[IrBlock]:
    """The block with this label, and then those that it may lead to."""
    labels = [label] if label in blocks else []
    for each in labels:
        onward = re.findall(r"\^\w+", blocks[each].operations[-1].text)
        labels += [name for name in dict.fromkeys(onward) if name in blocks and name not in labels]
    return [blocks[each] for each in labels]


_HANDLERS: dict[str, Handler] = ON_BLOCKS | {
    "tt.call": _Walk._call,
    "scf.if": _Walk._if,
    "scf.for": _Walk._for,
    "scf.while": _Walk._while,
}
