"""Compute small tensors of sizes, such as shapes, while the sizes are still symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from math import isfinite, prod
from typing import Any

import numpy as np

from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, VariesError
from nltsp.ir.sizes import greatest, indicator, is_sure, least, size_of, varies
from nltsp.ir.values.nodes import Apply, Const, Gather, IndexValue, Load, Select, Value
from nltsp.ir.values.rewriting import substitute
from nltsp.runtime.arrays import Array
from tuner.graph.views import shape_of

_MAX_POINTS = 64
# With a finer fraction, float32 would round where exact arithmetic does not.
_MAX_DENOMINATOR = 1024


@dataclass(frozen=True)
class Ratio:
    """A float that follows from sizes, as the sizes of a resize do."""

    above: int
    below: int


class _UnknownError(Exception):
    pass


def known_result(stage: Stage, known: Mapping[str, Array]) -> Array | None:
    """The stage's result as objects, which are ints, `Size`s or `Ratio`s, or None if unknown.

    `known` has the constants, and the earlier results of this function.
    """
    extents = [axis.extent for axis in stage.axes + stage.reduce]
    if varies(*extents) or prod(extents) > _MAX_POINTS or not stage.operation:
        return None
    if any(name not in known for name in stage.reads):
        return None
    names, count = [axis.name for axis in stage.axes + stage.reduce], len(stage.axes)
    result = np.empty((prod(extents[:count]), prod(extents[count:])), object)

    def read(load: Load) -> Any:
        return _known_element(load, known)

    try:
        for at, point in enumerate(product(*map(range, extents))):
            place = dict(zip(names, map(Index.of, point), strict=True))
            result.flat[at] = _number(substitute(stage.value, place), read)
        for row in result:
            row[0] = reduce(lambda a, b: _applied(stage.operation, a, b), row)
    except (_UnknownError, VariesError, ZeroDivisionError):
        return None
    return result[:, 0].reshape(extents[:count])


def known_integer(value: Value, known: Mapping[str, Array], stages: Iterable[Stage]) -> int | None:
    """One element of a tensor of any size, such as of an `arange`, or None if it needs data."""
    makers = {s.name: s for s in stages if not (s.reduce or s.buffer.dtype.is_float)}

    @cache
    def read(load: Load) -> Any:
        if load.buffer.name in known:
            return _known_element(load, known)
        if (stage := makers.get(load.buffer.name)) is None:
            raise _UnknownError
        return _number(substitute(stage.value, _place_in(stage, load)), read)

    try:
        number: int = _number(value, read)
    except (_UnknownError, VariesError, ZeroDivisionError, RecursionError):
        return None
    return number


def _known_element(load: Load, known: Mapping[str, Array]) -> Any:
    return _exact(known[load.buffer.name].flat[int(load.address)], load.dtype)


def _place_in(stage: Stage, load: Load) -> dict[str, Index]:
    """Where the stage computes the element, which the load may read in another shape."""
    axes = [axis for axis in stage.axes if axis.extent != 1]
    read = [(at, n) for at, n in zip(load.index, shape_of(load.buffer), strict=True) if n != 1]
    if load.address == load.buffer.size - 1:
        read = [(Index.of(axis.extent - 1), axis.extent) for axis in axes]
    if [extent for _, extent in read] != [axis.extent for axis in axes]:
        raise _UnknownError
    place = {axis.name: at for axis, (at, _) in zip(axes, read, strict=True)}
    return {axis.name: Index() for axis in stage.axes} | place


def _number(value: Value, read: Callable[[Load], Any]) -> Any:
    match value:
        case Const():
            return _exact(value.number, value.dtype)
        case IndexValue():
            return _cast(size_of(value.index), value.dtype)
        case Load():
            return read(value)
        case Gather(place, dimension, row):
            count = int(place.buffer.shape[dimension])
            index = [*place.index]
            index[dimension] = Index.of(int(_number(row, read)) % count)
            return _number(place.buffer.at(*index), read)
        case Select(guards, then, otherwise):
            return _number(then if all(size_of(g) >= 0 for g in guards) else otherwise, read)
        case Apply("cast", (inner,)):
            return _cast(_number(inner, read), value.dtype)
        case Apply():
            result = _applied(value.op, *(_number(each, read) for each in value.args))
            is_narrow = value.dtype.is_integer and value.dtype.bits < 32
            if not is_narrow and (varies(result) or value.dtype.is_float or _fits(result, value)):
                return result
    raise _UnknownError


def _fits(number: int, value: Value) -> bool:
    return value.dtype is DType.BOOL or value.dtype.least <= number <= value.dtype.most


def _exact(number: Any, dtype: DType) -> Any:
    if varies(number) or isinstance(number, Ratio):
        return number
    if not dtype.is_float:
        return int(number)
    if (
        isfinite(number)
        and (ratio := Ratio(*float(number).as_integer_ratio())).below <= _MAX_DENOMINATOR
    ):
        return ratio
    raise _UnknownError


def _cast(number: Any, dtype: DType) -> Any:
    if dtype.bits < 32 and dtype is not DType.BOOL:
        raise _UnknownError
    if dtype.is_float:
        return number if isinstance(number, Ratio) else Ratio(number, 1)
    if dtype is DType.BOOL:
        return 1 - _is_zero(number.above if isinstance(number, Ratio) else number)
    whole = _truncated(number.above, number.below) if isinstance(number, Ratio) else number
    if not (dtype.is_signed or is_sure(whole)) or not (varies(whole) or abs(whole) <= dtype.most):
        raise _UnknownError
    return whole


def _is_zero(number: int) -> int:
    return indicator(number) * indicator(-number)


def _truncated(above: int, below: int) -> int:
    if below < 0:
        return -_truncated(above, -below)
    return greatest(above, 0) // below - greatest(-above, 0) // below


_OF_INTEGERS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncated,
    "mod": lambda a, b: a - _truncated(a, b) * b,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "min": least,
    "max": greatest,
    "and": operator.mul,
    "or": greatest,
    "not": lambda a: 1 - a,
    "select": lambda holds, a, b: holds * a + (1 - holds) * b,
}
_COMPARISONS: dict[str, Callable[[int], int]] = {
    "eq": _is_zero,
    "ne": lambda gap: 1 - _is_zero(gap),
    "ge": indicator,
    "gt": lambda gap: indicator(gap - 1),
    "le": lambda gap: indicator(-gap),
    "lt": lambda gap: indicator(-gap - 1),
}


def _applied(op: str | None, *operands: Any) -> Any:
    if not isinstance(operands[-1], Ratio):
        if op in _COMPARISONS:
            return _COMPARISONS[op](operands[0] - operands[1])
        if op in _OF_INTEGERS:
            return _OF_INTEGERS[op](*operands)
        raise _UnknownError
    match op, *operands:
        case "floor", Ratio(a, b):
            return Ratio(a // b, 1)
        case "ceil", Ratio(a, b):
            return Ratio(-(-a // b), 1)
        case "trunc", Ratio(a, b):
            return Ratio(_truncated(a, b), 1)
        case "mul", Ratio(a, b), Ratio(c, d):
            return Ratio(a * c, b * d)
        case "div", Ratio(a, b), Ratio(c, d) if c > 0:
            return Ratio(a * d, b * c)
        case str(), Ratio(a, b), Ratio(c, d) if op in _COMPARISONS:
            return _COMPARISONS[op](a * d - c * b)
        case "add" | "sub" | "min" | "max", Ratio(a, b), Ratio(c, d):
            return Ratio(_applied(op, a * d, c * b), b * d)
    raise _UnknownError
