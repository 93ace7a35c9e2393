"""Find attention in stages, however its scaling, masks and normalisation were written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import nominal, varies
from nltsp.ir.values.nodes import Apply, Const, Load, Select, Value, apply, cast
from nltsp.ir.values.queries import accesses, loads, names, walk
from nltsp.ir.values.rewriting import rewrite, substitute
from nltsp.schedule.patterns import chooses, iterations
from tuner.algorithms.attention.definition import (
    DEPTH,
    DOT,
    KEY,
    MIXED,
    TOTAL,
    Attention,
    filled,
    finite_peak,
    placeholder,
)

T = TypeVar("T")


class _NoAttentionError(Exception):
    """The stages compute something else."""


def attention_of(algorithm: Algorithm) -> Attention | None:
    """The attention that is the whole algorithm, if it is one."""
    last, finder = algorithm.stages[-1], AttentionFinder(algorithm.stages)
    if [*filter(algorithm.is_output, algorithm.stages)] != [last] or algorithm.is_update(last):
        return None
    if (found := finder.ending_in(last)) is None:
        return None
    parts = found.query, found.keys, found.values, found.score, found.result
    read = {load.buffer.name for part in parts for load in accesses(part)}
    return found if read.isdisjoint(stage.name for stage in algorithm.stages) else None


class AttentionFinder:
    """Follows a stage's formula back through the stages before it.

    It takes in every elementwise stage that it meets. A subclass may leave some to be loaded.
    `dots` is the name of the first product of the attention that was found last.
    """

    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = {stage.name: stage for stage in stages}
        # For each buffer, the reductions that it is made from without another between.
        self._sources = dict[str, frozenset[str]]()
        for name, stage in self.stages.items():
            self._sources[name] = frozenset([name]) if stage.reduce else self._behind(stage.value)
        self.extents, self.dots = dict[str, int](), ""
        self._own, self._formulas = frozenset[str](), dict[Load, Value]()

    def formula(self, stage: Stage, load: Load, more: Mapping[str, Index]) -> Value:
        """The stage's value for the loaded element. `more` has any axis that it reduces."""
        own = dict(zip((axis.name for axis in stage.axes), load.index, strict=True))
        return substitute(stage.value, own | dict(more))

    def operand(self, value: Value, rows: frozenset[str] | None = None) -> Value:
        """An operand, in terms of buffers that are there. A part of a score gets the `rows`."""

        def taken_in(node: Value) -> Value:
            stage = self.stages.get(node.buffer.name) if isinstance(node, Load) else None
            if stage and isinstance(node, Load) and self._is_plain(stage) and not stage.reduce:
                return self.operand(self.formula(stage, node, {}))
            return node

        return rewrite(value, taken_in)

    def as_one_sum(self, stage: Stage) -> Stage:
        """The reduction as one stage, if a subclass knows that it may have been cut in two."""
        return stage

    def ending_in(self, last: Stage) -> Attention | None:
        """The attention whose second product is this stage, or is what this stage is made from."""
        if not self._is_plain(last) or chooses(last):
            return None
        for name in sorted(self._sources[last.name]):
            mixed = self.stages[name]
            for at in range(len(_operands(mixed))):
                try:
                    return self._traced(last, mixed, at)
                except _NoAttentionError:
                    continue
        return None

    def _behind(self, value: Value) -> frozenset[str]:
        return frozenset().union(*(self._sources.get(x.buffer.name, ()) for x in loads(value)))

    @staticmethod
    def _is_plain(stage: Stage) -> bool:
        return stage.is_dense and not (stage.guards or stage.more_writes)

    def _reductions(self, last: Stage, mixed: Stage, shares: Value) -> tuple[Stage, Stage, Stage]:
        """The stages that may be the products of queries and keys, the peak and the total."""

        def among(some: Iterable[str], combine: str) -> list[Stage]:
            found = (self.as_one_sum(self.stages[name]) for name in sorted(some))
            return [s for s in found if s.combine == combine and len(s.reduce) == 1 and s != mixed]

        def products(stage: Stage) -> list[Stage]:
            return [each for each in among(self._behind(stage.value), "add") if _operands(each)]

        peak = _only(filter(products, among(self._behind(shares), "max")))
        sums = among(self._behind(shares) | self._behind(last.value), "add")
        total = _only(s for s in sums if peak.name in self._behind(s.value))
        _expect(peak.reduce[0].extent == total.reduce[0].extent == mixed.reduce[0].extent)
        whole = [each for each in products(peak) if each.buffer.size == Index.of(iterations(peak))]
        dots = max(whole or products(peak), key=lambda stage: nominal(iterations(stage)))
        _expect(all(map(self._is_plain, (dots, peak, total, mixed))))
        return dots, peak, total

    def _expanded(self, value: Value) -> Value:
        """The value, with all that lies between it and attention's own reductions taken in."""

        def taken_in(node: Value) -> Value:
            if not isinstance(node, Load) or self._own.isdisjoint(self._behind(node)):
                return node
            if (stage := self.stages[node.buffer.name]).reduce:
                return node
            if node not in self._formulas:
                _expect(self._is_plain(stage))
                self._formulas[node] = self._expanded(self.formula(stage, node, {}))
            return self._formulas[node]

        return rewrite(value, taken_in)

    def _traced(self, last: Stage, mixed: Stage, at: int) -> Attention:
        """The attention in which the operand of `mixed` at this position has the shares."""
        dots, peak, total = self._reductions(last, mixed, mixed.value.operands[at])
        key, depth = Axis(KEY, mixed.reduce[0].extent), Axis(DEPTH, dots.reduce[0].extent)
        self.extents = {axis.name: axis.extent for axis in (*last.axes, key, depth)}
        self._own = frozenset(stage.name for stage in (dots, peak, total, mixed))
        self.dots, self._formulas, dtype = dots.name, {}, mixed.value.dtype
        _expect(dtype in (DType.FLOAT32, DType.FLOAT64) and dots.value.dtype is dtype)

        def term(stage: Stage, within: Value, axis: Axis) -> Value:
            """The term of the one result of this reduction that a value reads."""
            load = _only(x for x in loads(within) if x.buffer.name == stage.name)
            return self._expanded(self.formula(stage, load, {stage.reduce[0].name: axis.var}))

        if last.reduce:
            result: Value = last.write
            product = self._expanded(substitute(last.value, {last.reduce[0].name: key.var}))
        else:
            product = term(mixed, result := self._expanded(last.value), key)
        shares, values = product.operands[at], product.operands[1 - at]
        power = _plain(term(total, apply("add", shares, cast(result, dtype)), key))
        score, has_finite_peak = _exponent(power, peak.name)
        _expect(power.dtype is dtype and _plain(term(peak, power, key)) == _plain(score))
        query, keys = sorted(term(dots, score, depth).operands, key=lambda x: KEY in names(x))
        _expect(KEY not in names(query) and KEY in names(keys) & names(values))
        weighted = _after_the_sum(shares, power, placeholder(MIXED, dtype))
        result = filled(result, mixed.name, weighted)
        query, keys = _with_scaled_query(self.operand(query), self.operand(keys))
        values, score = self.operand(values), filled(score, dots.name, placeholder(DOT, dtype))
        rows = frozenset(self.extents) - names(keys) - names(values)
        result = self.operand(filled(result, total.name, placeholder(TOTAL, dtype)))
        parts = query, keys, values, self.operand(score, rows), result
        _expect(all(self._own.isdisjoint(x.buffer.name for x in accesses(p)) for p in parts))
        # Every query reads the operands of its score, so none may lie outside its buffer.
        choices = (
            {x.buffer.name for x in accesses(n)} for n in walk(parts[3]) if type(n) is Select
        )
        _expect(not any(DOT in read and len(read) > 1 for read in choices))
        found = Attention(last.axes, key, depth, *parts, last.write, has_finite_peak)
        _expect(len(found.widths) == 1 and not varies(found.widths[0].extent, depth.extent))
        return found


def _expect(holds: object) -> None:
    if not holds:
        raise _NoAttentionError


def _operands(stage: Stage) -> tuple[Value, ...]:
    """The two operands of a sum of products along one axis, or else nothing."""
    is_product = isinstance(stage.value, Apply) and stage.value.op == "mul"
    return (
        stage.value.operands
        if is_product and stage.combine == "add" and len(stage.reduce) == 1
        else ()
    )


def _only(found: Iterable[T]) -> T:
    some = [*found]
    _expect(len(some) == 1)
    return some[0]


def _plain(value: Value) -> Value:
    """A float without the casts from other floats around it."""
    while isinstance(value, Apply) and value.op == "cast" and value.args[0].dtype.is_float:
        value = value.args[0]
    return value


def _exponent(power: Value, peak: str) -> tuple[Value, bool]:
    """The score in `exp(score - peak)`, and whether the peak is kept finite."""
    top = _only(load for load in loads(power) if load.buffer.name == peak)
    # TVM starts a maximum from the least finite number.
    finite = finite_peak(top), apply("max", top, Const(top.dtype.least, top.dtype))
    match power:
        case Apply("exp", (Apply("sub", (score, shift)),)) if _plain(shift) in (top, *finite):
            return score, _plain(shift) != top
    raise _NoAttentionError


def _after_the_sum(shares: Value, power: Value, mixed: Value) -> Value:
    """What is done to each `power` to make the `shares`, done to their weighted sum instead."""

    def moved(node: Value) -> Value:
        if KEY not in names(node):
            return cast(node, mixed.dtype) if node.dtype.is_float else node
        match _plain(node):
            case own if own == power:
                return mixed
            case Apply("mul", (a, b)) if KEY not in names(a) & names(b):
                return apply("mul", moved(a), moved(b))
            case Apply("div", (a, b)) if KEY not in names(b):
                return apply("div", moved(a), moved(b))
            case Apply("select", (test, Const(0), kept)) if KEY not in names(test):
                return apply("select", test, Const(0, mixed.dtype), moved(kept))
            case Apply("select", (test, Const(0), kept)) if _tests_for_nan(test, _plain(kept)):
                # One share is NaN only if all of a query's are, and then so is their sum.
                every = _after_the_sum(kept, power, placeholder(TOTAL, mixed.dtype))
                return apply(
                    "select", apply("eq", every, every), moved(kept), Const(0, mixed.dtype)
                )
        raise _NoAttentionError

    return moved(shares)


def _tests_for_nan(test: Value, value: Value) -> bool:
    match test:
        case Apply("isnan" | "ne", tested) | Apply("not", (Apply("eq", tested),)):
            return {*map(_plain, tested)} == {value}
    return False


def _with_scaled_query(query: Value, keys: Value) -> tuple[Value, Value]:
    """Move a factor of the keys to the query, which is read far less often."""
    match keys:
        case Apply("mul", (plain, Const() as factor)) | Apply("mul", (Const() as factor, plain)):
            return apply("mul", query, factor), plain
    return query, keys
