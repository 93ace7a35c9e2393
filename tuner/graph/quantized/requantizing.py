"""Shorten the arithmetic around the roundings of a quantized layer.

A rounded float gets its zero added and becomes a byte, may change its sign, and before a residual
addition is turned back into the same float. All that comes to adding one number, or none.

What is rounded after a sum of products is inexact already. So its scales, biases and zeros become
one factor for each term, and one constant.
"""

from collections.abc import Container, Mapping
from functools import partial, reduce

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Apply, Const, IndexValue, Value, apply, cast, operands_first
from nltsp.ir.values.queries import accesses, names, non_address_indices
from nltsp.ir.values.rewriting import rewrite
from nltsp.runtime.arrays import Array
from nltsp.schedule.patterns import clamped, clamping
from tuner.graph.evaluate import evaluate

_STEPS = 256
# Each term with its factor, and the constants.
_Sum = tuple[list[tuple[Value, Value]], list[Value]]


class Requantizer:
    """Rewrites the formulas of one layer. `sums` names its sums of products of bytes."""

    def __init__(self, constants: Mapping[str, Array], sums: Container[str]) -> None:
        self._constants, self._sums = constants, sums

    def shortened(self, value: Value) -> Value:
        # For each node that depends on one rounding and on nothing else that varies, that rounding.
        sources, shifts = dict[Value, Value](), dict[Value, Value]()
        for node in operands_first(value):
            found = {sources.get(each) for each in node.operands if not self._is_number(each)}
            if (parts := clamped(node)) and all(map(self._is_number, parts[1:])):
                sources[node] = node
            elif isinstance(node, Apply) and len(found) == 1 and (source := found.pop()):
                sources[node] = source
                if (node.op == "cast" or node.dtype.is_byte) and (
                    shift := self._shift(node, source)
                ):
                    shifts[node] = shift

        def change(node: Value) -> Value:
            return (
                self._shifted(sources[node], shifts[node], node.dtype) if node in shifts else node
            )

        return rewrite(value, change, stop=shifts.__contains__)

    def _is_constant(self, value: Value) -> bool:
        is_read = all(load.buffer.name in self._constants for load in accesses(value))
        return is_read and not non_address_indices(value)

    def _is_number(self, value: Value) -> bool:
        return not names(value) and self._is_constant(value)

    def _number(self, value: Value) -> float:
        return float(evaluate(Stage.of("number", (), value), self._constants))

    def _shift(self, node: Value, rounding: Value) -> Value | None:
        """The int32 that the node adds to the rounding, if that is all it does to any step."""
        _, low, high = clamped(rounding)
        least, most = map(self._number, (low, high))
        if least % 1 or most % 1 or not 0 <= most - least < _STEPS:
            return None
        steps = Axis("step", int(most - least) + 1)
        each = apply("add", low, IndexValue(steps.var, low.dtype))
        gap = apply("sub", cast(_given(node, rounding, each), low.dtype), each)
        gaps = evaluate(Stage.of("gap", (steps,), gap), self._constants)
        if (gaps != gaps[0]).any() or gaps[0] % 1:
            return None
        return apply("sub", *(cast(x, DType.INT32) for x in (_given(node, rounding, low), low)))

    def _shifted(self, rounding: Value, shift: Value, dtype: DType) -> Value:
        x, low, high = clamped(rounding)
        ends = [self._number(end) + self._number(shift) for end in (low, high)]
        is_inexact = any(load.buffer.name in self._sums for load in accesses(x))
        x = self.shortened(x)
        if is_inexact and dtype is DType.UINT8 and ends == [dtype.least, dtype.most]:
            x = self._collected(apply("add", x, cast(shift, x.dtype)))
            return cast(cast(clamping(x, *(Const(n, x.dtype) for n in ends)), DType.INT32), dtype)
        whole = clamping(self._collected(x) if is_inexact else x, low, high)
        if dtype == whole.dtype and not self._number(shift):
            return whole
        return cast(apply("add", cast(whole, DType.INT32), shift), dtype)

    def _collected(self, value: Value) -> Value:
        """The value as a chain of multiply-adds. What is made of the sums goes in last."""
        terms, constants = self._terms(value, Const(1, value.dtype))
        terms.sort(key=lambda pair: any(x.buffer.name in self._sums for x in accesses(pair[0])))
        first = [reduce(partial(apply, "add"), constants)] if constants else []
        return reduce(lambda a, b: apply("add", b, a), first + [apply("mul", *t) for t in terms])

    def _terms(self, value: Value, factor: Value) -> _Sum:
        if self._is_constant(value):
            return [], [apply("mul", value, factor)]
        match value:
            case Apply("add", (a, b)):
                first, second = self._terms(a, factor), self._terms(b, factor)
                return first[0] + second[0], first[1] + second[1]
            case Apply("mul" | "div" as op, (a, b)) if self._is_constant(b):
                return self._terms(a, apply(op, factor, b))
            case Apply("cast", (Apply("sub", (Apply("cast", (byte,)) as wide, zero)),)) if (
                byte.dtype.is_byte and self._is_constant(zero)
            ):
                taken = apply("sub", Const(0, value.dtype), cast(zero, value.dtype))
                return [(cast(wide, value.dtype), factor)], [apply("mul", taken, factor)]
        return [(value, factor)], []


def _given(value: Value, old: Value, new: Value) -> Value:
    return rewrite(value, lambda node: new if node == old else node, stop=lambda node: node == old)
