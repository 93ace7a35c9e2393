"""Attention as a few formulas, and the stages that say the same."""

from dataclasses import dataclass
from math import inf, nan

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer, Const, Load, Value, apply
from nltsp.ir.values.queries import names
from nltsp.ir.values.rewriting import replace_loads

KEY, DEPTH = ":key", ":depth"
# The names of the loads that stand for a query's product with a key, and for a query's two sums.
DOT, MIXED, TOTAL = ":dot", ":mixed", ":total"


def placeholder(name: str, dtype: DType) -> Load:
    return Buffer.of(name, dtype).at()


def filled(formula: Value, name: str, value: Value) -> Value:
    return replace_loads(formula, name, lambda _: value)


def finite_peak(peak: Value) -> Value:
    """The greatest score, or zero if all are -inf, so that their exponentials are zeros."""
    is_masked = apply("eq", peak, Const(-inf, peak.dtype))
    return apply("select", is_masked, Const(0, peak.dtype), peak)


@dataclass(frozen=True)
class Attention:
    """At each point of the `axes`, it stores `result`, a formula of `MIXED` and `TOTAL`:

        DOT   = the sum over `depth` of query * keys
        power = exp(score - the greatest score over `key`), where `score` is a formula of DOT
        TOTAL = the sum over `key` of power
        MIXED = the sum over `key` of power * values

    Where all of a query's scores are -inf, both sums are 0 if it `has_finite_peak`, and else NaN.
    """

    axes: tuple[Axis, ...]
    key: Axis
    depth: Axis
    query: Value
    keys: Value
    values: Value
    score: Value
    result: Value
    write: Load
    has_finite_peak: bool

    @property
    def dtype(self) -> DType:
        """The type of the sums."""
        return self.values.dtype

    @property
    def widths(self) -> list[Axis]:
        """The axes along which one query's result runs."""
        own = names(self.values) - names(self.query) - names(self.keys) - names(self.score)
        return [axis for axis in self.axes if axis.name in own]

    @property
    def queries(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in self.widths)

    @property
    def rows(self) -> list[Axis]:
        """The axes along which queries share their keys and values: tokens, and a group's heads."""
        shared = names(self.keys) | names(self.values)
        return [axis for axis in self.queries if axis.name not in shared and axis.extent != 1]

    def finished(self, mixed: Value, total: Value) -> Value:
        """The result, from sums that are zeros for a query whose scores are all -inf."""
        if not self.has_finite_peak:
            is_masked, missing = apply("eq", total, Const(0, self.dtype)), Const(nan, self.dtype)
            total = apply("select", is_masked, missing, total)
        return filled(filled(self.result, MIXED, mixed), TOTAL, total)

    def stages(self) -> list[Stage]:
        """The plain stages, which store every score. The last has the name of the result."""
        name, rows, key = self.write.buffer.name, self.queries, (self.key,)
        product = apply("mul", self.query, self.keys)
        dots = Stage.of(f"{name}.dots", rows + key, product, (self.depth,))
        scores = Stage.of(f"{name}.scores", rows + key, filled(self.score, DOT, dots.write))
        peak = Stage.of(f"{name}.peak", rows, scores.write, key, "max")
        top = finite_peak(peak.write) if self.has_finite_peak else peak.write
        power = Stage.of(f"{name}.power", rows + key, apply("exp", apply("sub", scores.write, top)))
        total = Stage.of(f"{name}.total", rows, power.write, key)
        mixed = Stage.of(f"{name}.mixed", self.axes, apply("mul", power.write, self.values), key)
        result = filled(filled(self.result, MIXED, mixed.write), TOTAL, total.write)
        return [dots, scores, peak, power, total, mixed, Stage(self.write, self.axes, result)]
