"""PyTorch's symbolic sizes, as ours."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial, reduce
from math import prod
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

from nltsp.ir.dtype import DType
from nltsp.ir.index import VariesError
from nltsp.ir.sizes import dimension, greatest, is_sure, least, varies
from nltsp.runtime.ranges import Range, Ranges
from tuner.graph.builder import GraphBuilder, RangeError, UnsupportedError
from tuner.graph.ops.term import Term, full, mapped

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
# With no range from the user, a size is tuned from a fraction of the first one seen to a multiple.
_SPREAD, _SHORT, _SHORT_SPREAD = 4, 64, 32
# Beyond this, a bound in PyTorch only says that the size fits its integers.
_NO_BOUND = 2**31 - 1
# With a finer fraction, floats would round where exact arithmetic does not.
_FINEST = 1024
_OF_FLOATS = {"Add": "add", "Mul": "mul", "FloatPow": "pow"}
_OF_FLOATS |= dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "div")
_OF_FLOATS |= {f"OpaqueUnaryFn_{op}": op for op in ("sqrt", "exp", "log")}


def is_symbolic(value: Any) -> bool:
    return isinstance(value, _SYMBOLIC)


def symbols_in(values: Any) -> set[sympy.Symbol]:
    """The symbols of these symbolic numbers, and of these tensors' shapes."""
    return {symbol for size in _sizes_in(values) for symbol in size.node.expr.free_symbols}


def _sizes_in(values: Any) -> list[Any]:
    if isinstance(values, list | tuple | torch.Tensor):
        parts = values.shape if isinstance(values, torch.Tensor) else values
        return [size for part in parts for size in _sizes_in(part)]
    return [values] if is_symbolic(values) else []


def hinted(size: Any) -> int:
    """A size as it was in the trace's example. Unlike `int`, this adds no guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def bounds_of(size: torch.SymInt) -> tuple[int, int | None]:
    """The least and the most that PyTorch allows a size to be. It traces 1 as it does 2."""
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    low = int(bounds.lower) if bounds.lower > 2 else 1
    return low, int(bounds.upper) if bounds.upper < _NO_BOUND else None


def only_rules_out_ones(guard: Any) -> bool:
    """Whether a guard holds wherever no size is 1. PyTorch adds such guards to choose strides."""
    if not isinstance(guard, sympy.Rel) or guard.rel_op in ("==", "!="):
        return False
    from_two = {s: sympy.Dummy(integer=True, nonnegative=True) + 2 for s in guard.free_symbols}
    margin = sympy.expand((guard.gts - guard.lts).xreplace(from_two))
    return bool(margin.is_nonnegative if "=" in guard.rel_op else margin.is_positive)


def usual_ranges(sizes: Iterable[torch.SymInt]) -> Ranges:
    """Ranges to tune for, of sizes that are plain symbols: their bounds, or around their hints."""
    found = []
    for size in sizes:
        (low, high), hint = bounds_of(size), max(hinted(size), 2)
        if high is None:
            low = max(low, hint // _SPREAD if hint > _SHORT else 1)
            high = max(_SPREAD * hint, min(_SHORT_SPREAD * hint, _SPREAD * _SHORT))
        # Dynamo has other graphs for the sizes 0 and 1.
        found.append(Range(str(size.node.expr), max(low, 2), max(high, low, 2)))
    return Ranges(tuple(found))


def ranges_around(values: Any) -> Ranges:
    """`usual_ranges` for the symbols in these values, other than those that depend on the data."""
    found = {}
    for size in _sizes_in(values):
        env = size.node.shape_env
        for symbol in (s for s in size.node.expr.free_symbols if s.is_integer):
            if (hint := env.backed_var_to_val.get(symbol)) is not None:
                found[symbol.name] = torch.SymInt(SymNode(symbol, env, int, int(hint)))  # type: ignore[no-untyped-call]
    return usual_ranges(found[name] for name in sorted(found))


class Symbols:
    """What the symbols of one trace stand for. One that is named as a range is that dimension."""

    def __init__(self, builder: GraphBuilder, by_name: bool = True) -> None:
        self._builder = builder
        self._sizes = {name: dimension(name) for name in builder.ranges.names if by_name}

    def bind(self, pairs: Iterable[tuple[Any, int]]) -> None:
        """Take each of PyTorch's sizes to be the size of ours that it is paired with."""
        given = [(x.node.expr, own) for x, own in pairs if isinstance(x, torch.SymInt)]
        for expr, own in sorted(given, key=lambda pair: not pair[0].is_Symbol):
            unknown = [s for s in expr.free_symbols if s.name not in self._sizes]
            if len(unknown) == 1 and (scale := expr.coeff(unknown[0])).is_Integer and scale > 0:
                rest = self._whole(expr - scale * unknown[0])
                self._sizes[unknown[0].name] = (own - rest) // int(scale)
            self._builder.same(self._whole(expr), own)

    def knows(self, traced: Any) -> bool:
        """Whether a number, or a tensor's shape, follows from the sizes and not from the data."""
        return all(symbol.name in self._sizes for symbol in symbols_in(traced))

    def size(self, value: Any) -> int:
        return self._whole(value.node.expr) if isinstance(value, torch.SymInt) else int(value)

    def scalar(self, value: Any) -> Term | None:
        """A symbolic float as a tensor with no axes, or None if it is of another kind."""

        def term(expr: Any) -> Term:
            if (op := _OF_FLOATS.get(type(expr).__name__)) and not expr.is_integer:
                first, *others = map(term, expr.args)
                return reduce(partial(mapped, op), others, first) if others else mapped(op, first)
            above, below = (float(expr), 1) if expr.is_Number else self._ratio(expr)
            return full(self._builder, (), above, DType.FLOAT64) / below

        with suppress(UnsupportedError):
            return term(value.node.expr) if isinstance(value, torch.SymFloat) else None
        return None

    def keep_to_trace(self, sizes: Sequence[torch.SymInt]) -> None:
        """Require the inputs' sizes to keep to their bounds, and to any guards that can be read.

        That only keeps tuning to sizes that work, because Dynamo tests its own guards.
        """
        for size in sizes:
            (low, high), own = bounds_of(size), self.size(size)
            self._builder.require(own - low if low > 1 else 0)
            self._builder.require(high - own if high else 0)
        for guard in sizes[0].node.shape_env.guards if sizes else ():
            with suppress(UnsupportedError, VariesError):
                self.assume([] if only_rules_out_ones(guard.expr) else [guard.expr])

    def assume(self, guards: Iterable[Any]) -> None:
        """Require what a trace has assumed of the sizes.

        That two sizes differ is asked only to choose strides or a shortcut, and so is left out.
        """
        for guard in guards:
            if not isinstance(guard, sympy.Ne):
                self.require(guard)

    def require(self, condition: Any) -> None:
        """Make a call fail at sizes where one of PyTorch's conditions does not hold."""
        if isinstance(condition, sympy.And):
            for each in condition.args:
                self.require(each)
        elif isinstance(condition, sympy.Eq):
            self._builder.same(*map(self._whole, condition.args))
        elif isinstance(condition, sympy.Ne):
            left, right = map(self._whole, condition.args)
            self._builder.require(self._margin(condition), f"{left} is not {right}")
        else:
            self._builder.require(self._margin(condition))

    def _margin(self, condition: Any) -> int:
        """A size that is not negative exactly where the condition holds."""
        if isinstance(condition, sympy.Rel):
            gap = self._whole(condition.lhs) - self._whole(condition.rhs)
            margins = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}
            return (margins | {"!=": abs(gap) - 1, "==": -abs(gap)})[condition.rel_op]
        if isinstance(condition, sympy.And | sympy.Or):
            join = least if isinstance(condition, sympy.And) else greatest
            return join(*map(self._margin, condition.args))
        if condition is sympy.true:
            return 0
        raise UnsupportedError(f"it holds only if {condition}")

    def _whole(self, expr: Any) -> int:
        above, below = self._ratio(expr)
        if below != 1:
            raise UnsupportedError(f"the size {expr} is no whole number")
        return above

    def _ratio(self, expr: Any) -> tuple[int, int]:
        """A numerator and a positive denominator. PyTorch computes some sizes in floats."""
        if expr.is_Symbol and expr.name in self._sizes:
            return self._sizes[expr.name], 1
        if expr.is_Symbol:
            raise UnsupportedError("a number or a shape depends on the data")
        if expr.is_Integer or (expr.is_Number and (float(expr) * _FINEST).is_integer()):
            return (int(expr) if expr.is_Integer else float(expr)).as_integer_ratio()
        if odd := [x for x in expr.args if x.is_Float and not (float(x) * _FINEST).is_integer()]:
            sizes = " and ".join(sorted(str(self._whole(x)) for x in expr.free_symbols))
            raise RangeError(
                f"it needs one fixed size for {sizes}, because it scales that by "
                f"{float(odd[0]):g}, which floats do not hold exactly"
            )
        name, parts = type(expr).__name__, [*map(self._ratio, expr.args)]
        aboves, below = [a for a, _ in parts], prod(b for _, b in parts)
        common = [a * (below // b) for a, b in parts]
        match name:
            case "Add" | "Min" | "Max":
                return {"Add": lambda *x: sum(x), "Min": least, "Max": greatest}[name](
                    *common
                ), below
            case "Mul":
                return prod(aboves), below
            case "Pow" | "PowByNatural" if below == 1 and not varies(aboves[1]) and aboves[1] >= 0:
                return prod([aboves[0]] * aboves[1]), 1
            case "FloorDiv" | "CleanDiv":
                return common[0] // common[1], 1
            case "Mod" | "PythonMod" if below == 1:
                return aboves[0] % aboves[1], 1
            case "IntTrueDiv" | "FloatTrueDiv" if is_sure(common[1] - 1):
                return common[0], common[1]
            case "ToFloat" | "Identity":
                return parts[0]
            case "FloorToInt" | "floor" | "TruncToInt" if name != "TruncToInt" or is_sure(
                aboves[0]
            ):
                return aboves[0] // below, 1
            case "CeilToInt" | "ceiling":
                return -(-aboves[0] // below), 1
        raise UnsupportedError(f"the size {expr} cannot be computed")
