"""Build the float32 values and the stages of a fused kernel, and simplify them on the way."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nltsp.codegen.triton.functions import COMPARISONS
from nltsp.ir.algorithm import Axis, Reducer, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.operators import OPERATIONS
from nltsp.ir.values.nodes import Apply, Buffer, Const, IndexValue, Load, Value
from nltsp.ir.values.queries import names
from nltsp.ir.values.rewriting import substitute_load
from tuner.backends.ascend.fused.group import StageGroup

# The axis that a matmul sums over.
DEPTH = "k"
_FLOAT = DType.FLOAT32
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}
_COMMUTING = ("add", "mul")
_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class NewAxes:
    """Other axes for a group of stages. `old` gives each former axis in terms of them."""

    extents: dict[str, int]
    old: dict[str, Index]

    def moved(self, former: Iterable[str]) -> frozenset[str]:
        """The axes that take the place of some former ones."""
        return frozenset(n for name in former for n in self.old.get(name, Index.of(name)).names)


class StageBuilder:
    """Builds a kernel's values, each node and each reduction once. A truth is 1 or 0."""

    def __init__(self, extents: Mapping[str, int]) -> None:
        self.extents = dict(extents)
        self._nodes: list[Value] = []
        self._places: dict[Value, int] = {}
        self._reductions: dict[tuple[Value, str | Reducer, frozenset[str]], Stage] = {}

    def group(self, results: Iterable[Stage]) -> StageGroup:
        """The group of these results, with the reductions that they need."""
        group = StageGroup({s.write: s for s in self._reductions.values()}, tuple(results))
        return replace(group, on_cube=True) if DEPTH in group.extents else group

    def result(self, write: Load, value: Value, summed: Collection[str] = ()) -> Stage:
        return Stage(write, self._axes(write.address.names), value, self._axes(summed))

    def reduced(self, value: Value, combine: str | Reducer, over: frozenset[str]) -> Value:
        if (key := (value, combine, over)) not in self._reductions:
            name, kept = f"total{len(self._reductions)}", self._axes(names(value) - over)
            self._reductions[key] = Stage.of(name, kept, value, self._axes(over), combine)
        return self._once(self._reductions[key].write)

    def take(
        self, group: StageGroup, axes: NewAxes, home: Callable[[Buffer], Buffer] | None = None
    ) -> list[Stage]:
        """Build another group's results again, on these axes. `home` replaces each buffer."""

        def element(load: Load) -> Load:
            moved = substitute_load(load, axes.old)
            return Load(home(load.buffer), moved.index) if home else moved

        def reduce_of(stage: Stage) -> frozenset[str]:
            return axes.moved(axis.name for axis in stage.reduce)

        new = dict[Value, Value]()
        for node in group.nodes:
            if stage := group.reduction(node):
                new[node] = self.reduced(new[stage.value], stage.combine, reduce_of(stage))
            elif isinstance(node, Apply):
                new[node] = self._operation(node.op, [new[arg] for arg in node.args])
            elif isinstance(node, IndexValue):
                new[node] = self.position(node.index.substitute(axes.old))
            else:
                new[node] = self._once(element(node) if isinstance(node, Load) else node)
        return [self.result(element(s.write), new[s.value], reduce_of(s)) for s in group.results]

    def load(self, element: Load) -> Value:
        loaded = self._once(element)
        return loaded if element.dtype is _FLOAT else self._operation("cast", [loaded])

    def position(self, index: Index) -> Value:
        return self._once(IndexValue(index, _FLOAT)) if index.names else self.number(index.offset)

    def number(self, value: float) -> Value:
        """A constant in float32's normal range, because Triton takes any other for a float64."""
        if math.isfinite(value) and not _TINY <= abs(value) <= _FLOAT.most:
            value = 0.0 if abs(value) < 1 else math.copysign(math.inf, value)
        return self._once(Const(float(np.float32(value)), _FLOAT))

    def apply(self, kind: str, *args: Value) -> Value:
        """The value of an elementwise primitive."""
        one, zero = self.number(1), self.number(0)
        match kind:
            case "copy":
                return args[0]
            case "select":
                return self._selected(*args)
            case "not":
                return self._selected(args[0], zero, one)
            case "and":
                return self._selected(args[0], self._selected(args[1], one, zero), zero)
            case "or":
                return self._selected(args[0], one, self._selected(args[1], one, zero))
            case _ if kind in COMPARISONS:
                test, operands, outcomes = COMPARISONS[kind]
                return self.apply(f"select_{test}", *args[::operands], *(one, zero)[::outcomes])
        return self._simplified(kind, args)

    def _selected(self, truth: Value, then: Value, otherwise: Value) -> Value:
        """A selection. If the truth comes from a comparison, the selection makes that itself."""
        outcomes = [*map(_number, truth.operands[2:])]
        if isinstance(truth, Apply) and outcomes in ([1, 0], [0, 1]):
            sides = (then, otherwise) if outcomes[0] else (otherwise, then)
            return self.apply(truth.op, *truth.args[:2], *sides)
        return self.apply("select_eq", truth, self.number(0), otherwise, then)

    def _simplified(self, op: str, args: tuple[Value, ...]) -> Value:
        numbers = [*map(_number, args)]
        if None not in numbers:
            return self.number(_computed(op, numbers))
        if op.startswith("select") and None not in numbers[:2]:
            return args[2] if _computed(op, [*numbers[:2], 1, 0]) else args[3]
        if op in _COMMUTING and numbers[0] is not None:
            return self._simplified(op, args[::-1])
        if op in _NEUTRAL and numbers[1] == _NEUTRAL[op]:
            return args[0]
        if op == "div" and (divisor := numbers[1]) and 1e-30 < abs(divisor) < 1e30:
            return self.apply("mul", args[0], self.number(1 / divisor))
        if isinstance(first := args[0], Apply) and op == first.op == "mul":
            factors = numbers[1], _number(first.args[1])
            if len(ordinary := [each for each in factors if each and 1e-9 < abs(each) < 1e9]) == 2:
                return self.apply("mul", first.args[0], self.number(math.prod(ordinary)))
        return self._operation(op, [*args])

    def _operation(self, op: str, args: list[Value]) -> Value:
        """One operation. Operands that commute are put in one order, with a constant last."""
        if op in _COMMUTING:
            args.sort(key=lambda arg: (isinstance(arg, Const), self._places[arg]))
        return self._once(Apply(op, tuple(args), _FLOAT))

    def _once(self, node: Value) -> Value:
        """The first node built that equals this one, so that later comparisons are by identity."""
        if (place := self._places.setdefault(node, len(self._nodes))) == len(self._nodes):
            self._nodes.append(node)
        return self._nodes[place]

    def _axes(self, used: Collection[str]) -> tuple[Axis, ...]:
        return tuple(Axis(name, n) for name, n in self.extents.items() if name in used)


def _number(value: Value) -> float | None:
    return value.number if isinstance(value, Const) else None


def _computed(op: str, numbers: Iterable[float | None]) -> float:
    with np.errstate(all="ignore"):
        return float(OPERATIONS[op].numpy(*map(np.float32, numbers)))
