"""Print expressions as tensors that have a dimension for each of some axes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from math import isfinite, prod
from typing import NamedTuple

import numpy as np

from nltsp.codegen.triton.values import identifier, size_text
from nltsp.ir.algorithm import Axis
from nltsp.ir.dtype import DType
from nltsp.ir.index import Factor, Index
from nltsp.ir.operators import OPERATIONS, TypeRule
from nltsp.ir.sizes import greatest, is_sure, least, size_of, varies
from nltsp.ir.values.nodes import (
    Apply,
    Const,
    Gather,
    IndexValue,
    Load,
    Select,
    Value,
    apply,
    cast,
    operands_first,
)
from nltsp.ir.values.queries import names
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.patterns import stride
from tuner.workloads.torch_source.lines import TorchLines, TorchValue, shape_text

# The spellings that the table of operations leaves to this printer.
_FORMS = {
    "mod": "torch.fmod({0}, {1})",
    "floordiv": "torch.floor_divide({0}, {1})",
    "floormod": "torch.remainder({0}, {1})",
    "isnan": "torch.ne({0}, {0})",
    "bitwiseand": "torch.bitwise_and({0}, {1})",
    "bitwiseor": "torch.bitwise_or({0}, {1})",
    "bitwisexor": "torch.bitwise_xor({0}, {1})",
    "lshift": "torch.bitwise_left_shift({0}, {1})",
    "rshift": "torch.bitwise_right_shift({0}, {1})",
}
# torch converts these types, and has no arithmetic for them.
ONLY_STORED = (DType.UINT16, DType.UINT32)
_TRUNCATING = 'torch.div({0}, {1}, rounding_mode="trunc")'
_CLAMPS = {"max": "torch.clamp({0}, min={1})", "min": "torch.clamp({0}, max={1})"}
_DIVISIONS = ("div", "mod", "floordiv", "floormod")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_TAKE_A_NUMBER = ("add", "sub", "mul", "pow", *_CLAMPS, *_DIVISIONS, *_COMPARISONS)
_COMMUTE = ("add", "mul", *_CLAMPS)
_EXACT = ("fabs", *_CLAMPS, *_COMPARISONS)


class _Step(NamedTuple):
    """How many elements lie between neighbours along an axis, and whether addresses fall."""

    length: int
    is_backward: bool


class TorchGrid:
    """Prints values at all points of the `axes`. A tensor has extent 1 where it does not vary.

    In a grid that `is_guarded`, an address may lie outside its array, where nothing uses its value.
    `known` has the tensors of some nodes.
    """

    def __init__(
        self,
        out: TorchLines,
        axes: Sequence[Axis],
        is_guarded: bool = False,
        known: Mapping[Value, TorchValue] | None = None,
    ) -> None:
        # A tensor of no dimensions takes no part in torch's choice of a result's type.
        self._out, self.axes = out, tuple(axes) or (Axis(":one", 1),)
        self._is_guarded, self._known = is_guarded, dict(known or {})
        self._counters = dict[str, str]()

    @property
    def shape(self) -> list[int]:
        return [axis.extent for axis in self.axes]

    def value(self, whole: Value, is_guarded: bool = False) -> TorchValue:
        nodes = operands_first(whole, lambda n: n in self._known or isinstance(n, Select | Gather))
        users = defaultdict[Value, set[DType | None]](set)
        for node in nodes:
            is_cast = isinstance(node, Apply) and node.op == "cast"
            for operand in node.operands:
                users[operand].add(node.dtype if is_cast else None)
        for node in (node for node in nodes if node not in self._known):
            rounded = next(iter(users[node])) if len(users[node]) == 1 else None
            self._known[node] = self._node(node, is_guarded or self._is_guarded, rounded)
        return self._known[whole]

    def tensor(self, value: Value, dtype: DType | None = None) -> TorchValue:
        """The value as a tensor, which is of the `dtype` if one is given."""
        found = self._unnumbered(self.value(value))
        return self._out.as_type(found, dtype) if dtype else found

    def whole(self, value: Value, dtype: DType | None = None) -> TorchValue:
        """The `tensor`, with every extent in full."""
        found = self.tensor(value, dtype)
        if self._shape_of(value) == self.shape:
            return found
        return self._out.bind(f"{found.text}.expand({shape_text(self.shape)})", found.held)

    def arranged(self, value: TorchValue, order: Sequence[Axis]) -> TorchValue:
        """A tensor whose elements run along some of the axes in this order, as one of the grid."""
        own = [axis for axis in self.axes if axis in order]
        if own != [*order]:
            value = self._out.reshaped(value, [axis.extent for axis in order])
            value = self._out.bind(f"{value.text}.permute({[*map(order.index, own)]})", value.held)
        return self._out.reshaped(value, [a.extent if a in order else 1 for a in self.axes])

    def place(self, write: Load) -> str | None:
        """A view of the elements that a stage writes, if they lie evenly."""
        steps = self._steps(write)
        return self._view(write, steps) if steps and not any(s.is_backward for s in steps) else None

    def _shape_of(self, value: Value) -> list[int]:
        used = names(value)
        return [axis.extent if axis.name in used else 1 for axis in self.axes]

    def _unnumbered(self, value: TorchValue) -> TorchValue:
        if value.number is None:
            return value
        return self._out.full([1] * len(self.axes), value.text, value.held)

    def _node(self, node: Value, is_guarded: bool, rounded: DType | None) -> TorchValue:
        match node:
            case Const(number=number, dtype=dtype):
                plain = bool(number) if dtype is DType.BOOL else number
                text = repr(plain) if isfinite(number) else f'float("{number}")'
                return TorchValue(str(int(number)) if dtype.is_integer else text, dtype, number)
            case Load():
                return self._load(node, is_guarded)
            case IndexValue():
                return self._out.as_type(self._index(node.index), node.dtype)
            case Select():
                return self._in_boxes(node, is_guarded) or self._selected(node)
            case Gather():
                return self._gather(node, is_guarded)
            case Apply(op="cast", args=(source,)):
                operand = self._unnumbered(self._known[source])
                if operand.held.is_half and node.dtype is DType.FLOAT32:
                    return operand
                return self._out.as_type(operand, node.dtype)
            case Apply():
                return self._applied(node, rounded)
        raise ValueError(f"{type(node).__name__} has no form in torch")

    def _applied(self, node: Apply, rounded: DType | None) -> TorchValue:
        """`rounded` is the type that all the node's users convert it to, if there is one."""
        op, operands, dtype = node.op, [self._known[x] for x in node.args], node.args[-1].dtype
        if dtype in ONLY_STORED:
            wide = apply(op, *(cast(x, DType.INT64) if x.dtype is dtype else x for x in node.args))
            return self._out.as_type(self.tensor(wide), node.dtype)
        if op in _COMMUTE and operands[0].number is not None:
            operands.reverse()
        number = operands[-1].number if op in _TAKE_A_NUMBER and dtype is not DType.BOOL else None
        tensors = [*map(self._unnumbered, operands[: len(operands) - (number is not None)])]
        data = tensors[OPERATIONS[op].rule is TypeRule.SELECTION :]
        helds = {each.held for each in data}
        # An operator on half precision computes in float32, and rounds once.
        stays_narrow = len(helds) == 1 and (op in _EXACT or rounded in helds)
        if stays_narrow and (number is None or _is_exact(number, data[0].held)):
            dtype = data[0].held
        elif dtype not in helds or op.startswith("select_"):
            tensors[-len(data) :] = [self._out.as_type(each, dtype) for each in data]
        texts = [each.text for each in (*tensors, *operands[len(tensors) :])]
        form = OPERATIONS[op].torch or _FORMS.get(op, f"torch.{op}({{0}})")
        form = _CLAMPS.get(op, form) if number is not None else form
        if op in _DIVISIONS and dtype.is_integer:
            form = _TRUNCATING if op == "div" else form
            # A check of the network reports a divisor of zero, where torch would raise or trap.
            zero_free = f"{texts[1]}.masked_fill({texts[1]} == 0, 1)"
            texts[1] = zero_free if number is None else str(int(number) or 1)
        is_whole = self._shape_of(node) == self.shape
        held = DType.BOOL if node.dtype is DType.BOOL else dtype
        return self._out.bind(form.format(*texts), held, self.shape if is_whole else None)

    def _index(self, index: Index) -> TorchValue:
        if not index.loops:
            return self._out.full([1] * len(self.axes), size_text(index), DType.INT64)
        return self._out.bind(self._index_text(index), DType.INT64)

    def _index_text(self, index: Index) -> str:
        terms = [
            " * ".join(
                [*map(self._factor, monomial), *[str(weight)] * (weight != 1 or not monomial)]
            )
            for monomial, weight in index.terms
        ]
        return f"({' + '.join(terms) or 0})"

    def _factor(self, factor: Factor) -> str:
        if (alone := Index((((factor,), 1),))).is_invariant:
            return f"({size_text(alone)})"
        if isinstance(factor, str):
            if factor not in self._counters:
                (axis,) = (axis for axis in self.axes if axis.name == factor)
                counter = f"torch.arange({size_text(axis.extent)}, device={self._out.device})"
                shape = shape_text(each.extent if each is axis else 1 for each in self.axes)
                self._counters[factor] = self._out.bind(
                    f"{counter}.view({shape})", DType.INT64
                ).text
            return self._counters[factor]
        left, right = factor.left, factor.right
        if factor.op != "min":
            return f"({self._index_text(left)} {factor.op} {self._index_text(right)})"
        left, right = (left, right) if left.loops else (right, left)
        return f"torch.clamp({self._index_text(left)}, max={self._index_text(right)})"

    def _array(self, load: Load) -> TorchValue:
        own = TorchValue(identifier(load.buffer.name), load.dtype)
        return self._out.results.get(load.buffer.name, own)

    def _steps(self, load: Load) -> list[_Step] | None:
        """The load's step along each axis, if its address is linear and each has a known sign."""
        strides = [stride(load, axis) for axis in self.axes]
        moved = sum((a.var * each for a, each in zip(self.axes, strides, strict=True)), Index())
        if not (load.address - moved).is_invariant:
            return None
        steps = []
        for axis, each in zip(self.axes, strides, strict=True):
            # A buffer's extents are not negative, though a formula such as `n - 2` cannot show it.
            parts = [i.part({axis.name}) for i in load.index if axis.name in i.names]
            signs = (s for s in (1, -1) if is_sure(each * s) or all(_rises(p * s) for p in parts))
            if (sign := next(signs, None)) is None:
                return None
            steps.append(_Step(each * sign, sign < 0))
        return steps

    def _view(
        self, load: Load, steps: Sequence[_Step], before: tuple[int, int] | None = None
    ) -> str:
        """`before` is the extent and the stride of one more dimension, which comes first."""
        pairs = [(before[0], _Step(before[1], False))] if before else []
        pairs += [(a.extent if s.length else 1, s) for a, s in zip(self.axes, steps, strict=True)]
        shape, strides = shape_text(n for n, _ in pairs), shape_text(s.length for _, s in pairs)
        start, _ = self._span(load, steps)
        backward = [at for at, (_, step) in enumerate(pairs) if step.is_backward]
        flip = f".flip({backward})" if backward else ""
        return f"_strided({self._array(load).text}, {shape}, {strides}, {size_text(start)}){flip}"

    def _span(self, load: Load, steps: Sequence[_Step]) -> tuple[int, int]:
        """The least and the greatest address."""
        low = high = size_of(load.address.substitute(dict.fromkeys(load.address.loops, 0)))
        for axis, step in zip(self.axes, steps, strict=True):
            reach = (axis.extent - 1) * step.length
            low, high = (low - reach, high) if step.is_backward else (low, high + reach)
        return low, high

    def _even_steps(self, load: Load, is_guarded: bool) -> list[_Step] | None:
        """The `_steps`, if a view with them stays within the array."""
        if (steps := self._steps(load)) is None or not is_guarded:
            return steps
        low, high = self._span(load, steps)
        return steps if is_sure(low) and is_sure(size_of(load.buffer.size) - 1 - high) else None

    def _load(self, load: Load, is_guarded: bool) -> TorchValue:
        array, shape = self._array(load), self._shape_of(load)
        if (steps := self._even_steps(load, is_guarded)) is None:
            found = self._out.bind(
                f"_taken({array.text}, {self._index(load.address).text})", array.held
            )
        elif load.address == _row_major(self.axes, shape) and prod(shape) == size_of(
            load.buffer.size
        ):
            return self._out.reshaped(array, shape)
        else:
            found = self._out.bind(self._view(load, steps), array.held)
        if load.address.loops == names(load) & {axis.name for axis in self.axes}:
            return found
        # Indices that cancel in the address still count as dimensions.
        return self._out.bind(f"{found.text}.expand({shape_text(shape)})", found.held)

    def _gather(self, node: Gather, is_guarded: bool) -> TorchValue:
        table, place = node.place.buffer, node.place
        count, step = size_of(table.shape[node.dimension]), size_of(table.step(node.dimension))
        along, within = ([a for a in self.axes if a.name in names(x)] for x in (node.row, place))
        inner = TorchGrid(self._out, within, is_guarded)
        steps = inner._even_steps(place, is_guarded) if is_sure(count - 1) else None
        picks_rows = steps is not None and {*along}.isdisjoint(within)
        grid = TorchGrid(self._out, along if picks_rows else self.axes, is_guarded)
        rows, last = grid.tensor(node.row, DType.INT64).text, size_text(count - 1)
        rows = f"torch.where({rows} < 0, {rows} + {size_text(count)}, {rows}).clamp(0, {last})"
        array = self._array(place)
        if steps is None or not picks_rows:
            addresses = f"{self._index_text(place.address)} + {rows} * ({size_text(step)})"
            return self._out.bind(f"_taken({array.text}, {addresses})", array.held)
        shape = shape_text([count, *inner.shape])
        every = f"{inner._view(place, steps, (count, step))}.expand({shape})"
        picked = self._out.bind(f"{every}.index_select(0, {rows}.reshape(-1))", array.held)
        return self.arranged(picked, along + within)

    def _selected(self, node: Select) -> TorchValue:
        tests = " & ".join(f"({self._index(guard).text} >= 0)" for guard in node.guards)
        sides = (self._unnumbered(self.value(side, True)) for side in node.operands)
        then, otherwise = (self._out.as_type(side, node.dtype).text for side in sides)
        return self._out.bind(f"torch.where({tests}, {then}, {otherwise})", node.dtype)

    def _in_boxes(self, node: Select, is_guarded: bool) -> TorchValue | None:
        """A padding or a concatenation, each of whose sides is computed only where it is chosen."""
        shape = self._shape_of(node)
        whole = [(0, extent) for extent in shape]
        box = [*whole]
        for guard in node.guards:
            bounds = (
                (at, sign, size_of(guard - axis.var * sign))
                for at, axis in enumerate(self.axes)
                for sign in (1, -1)
                if (guard - axis.var * sign).is_invariant
            )
            if (bound := next(bounds, None)) is None:
                return None
            at, sign, rest = bound
            low, high = box[at]
            edge = least(greatest(-rest if sign > 0 else rest + 1, low), high)
            box[at] = (edge, high) if sign > 0 else (low, edge)
        result = self._out.empty(shape, node.dtype)
        if len(node.guards) == 1:
            others = [*whole]
            others[at] = (0, edge) if sign > 0 else (edge, shape[at])
            self._fill(result, others, node.otherwise, is_guarded)
        else:
            self._fill(result, whole, node.otherwise, True)
        self._fill(result, box, node.then, is_guarded)
        return result

    def _fill(
        self, result: TorchValue, box: Sequence[tuple[int, int]], value: Value, is_guarded: bool
    ) -> None:
        axes = [Axis(a.name, high - low) for a, (low, high) in zip(self.axes, box, strict=True)]
        if any(not varies(axis.extent) and axis.extent <= 0 for axis in axes):
            return
        moved = {a.name: a.var + low for a, (low, _) in zip(self.axes, box, strict=True) if low}
        tests = [f"{size_text(axis.extent)} > 0" for axis in axes if not is_sure(axis.extent - 1)]
        with self._out.block(f"if {' and '.join(tests)}") if tests else nullcontext():
            found = TorchGrid(self._out, axes, is_guarded).value(substitute(value, moved))
            part = ", ".join(f"{size_text(low)}:{size_text(high)}" for low, high in box)
            verb = "copy_" if found.number is None else "fill_"
            self._out.add(f"{result.text}[{part}].{verb}({found.text})")


def _rises(index: Index) -> bool:
    return index.is_affine and all(weight > 0 for _, weight in index.terms)


def _row_major(axes: Sequence[Axis], shape: Sequence[int]) -> Index:
    address = Index()
    for axis, extent in zip(axes, shape, strict=True):
        address = address * extent + axis.var if extent != 1 else address
    return address


def _is_exact(number: float, dtype: DType) -> bool:
    """Whether half precision holds the number. Any other type is the number's own."""
    with np.errstate(over="ignore"):
        return not dtype.is_half or float(np.array(number).astype(dtype.numpy)) == number
