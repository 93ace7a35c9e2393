"""Sizes that each call gives, and the integers that follow from them.

A `Size` stands wherever an extent, a count of bytes or an offset may be an `int`. It is a formula
over named dimensions, each of which is at least 1. No quotient or minimum in it is ever negative,
because `Index.bounds` and `own_dimensions` take those as they take a name. Bundles carry this
module.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from math import gcd
from typing import TYPE_CHECKING, Any, NoReturn

from nltsp.ir.index import (
    ONE_MORE,
    SIZE_MARK,
    Factor,
    HasIndex,
    Index,
    IndexCall,
    Monomial,
    VariesError,
)

# The value of each dimension, by its name.
Point = Mapping[str, int]
# What a dimension counts as where a rule only needs to know which of two things is the larger.
_NOMINAL = 256
_LONG = 4096

if TYPE_CHECKING:
    # At run time it is no int, so numpy and `range` raise, where they would use a wrong number.
    _Whole = int
else:
    _Whole = object


class Size(HasIndex, _Whole):
    """An integer that depends on a call's sizes. Arithmetic that cancels them gives an `int`.

    `==` says whether two are equal at all sizes, and a `Size` is true because it is not always
    zero. An order that depends on the sizes raises `VariesError`, and so does `int`.
    """

    def __init__(self, index: Index) -> None:
        self.index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.index,)

    def __hash__(self) -> int:
        return hash(self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.index == other.index

    def __repr__(self) -> str:
        return str(_unshifted(self.index)).replace(SIZE_MARK, "")

    def __index__(self) -> int:
        raise VariesError(self.index)

    def __truediv__(self, other: object) -> NoReturn:
        raise VariesError(self.index)

    __rtruediv__ = __pow__ = __truediv__  # type: ignore[assignment]
    # This makes numpy leave arithmetic to the methods here, which refuse an array.
    __array_ufunc__ = None

    def __neg__(self) -> int:
        return Size(-self.index)

    def __abs__(self) -> int:
        return greatest(self, -self)

    def __add__(self, other: int) -> int:
        return _combined(operator.add, self, other)

    def __sub__(self, other: int) -> int:
        return _combined(operator.sub, self, other)

    def __rsub__(self, other: int) -> int:
        return _combined(operator.sub, other, self)

    def __mul__(self, other: int) -> int:
        return _combined(operator.mul, self, other)

    def __floordiv__(self, other: int) -> int:
        return _combined(_floor_quotient, self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _combined(_floor_quotient, other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    __radd__, __rmul__ = __add__, __mul__

    def __ge__(self, other: int) -> bool:
        return _is_not_negative(self - other)

    def __gt__(self, other: int) -> bool:
        return _is_not_negative(self - other - 1)

    def __le__(self, other: int) -> bool:
        return _is_not_negative(other - self)

    def __lt__(self, other: int) -> bool:
        return _is_not_negative(other - self - 1)


def dimension(name: str) -> int:
    """The size of the dimension that has this name."""
    return Size(Index.of(SIZE_MARK + name))


def as_given(point: Point) -> dict[str, int]:
    """The point as a user would give it. See `ONE_MORE`."""
    return {n.removesuffix(ONE_MORE): size - n.endswith(ONE_MORE) for n, size in point.items()}


def _unshifted(index: Index) -> Index:
    shifted = (name for name in index.names if name.endswith(ONE_MORE))
    return index.substitute({name: Index.of(name.removesuffix(ONE_MORE)) + 1 for name in shifted})


def comparison(margin: int, is_exact: bool = False) -> str:
    """In words, that the margin is not negative, or that it is zero if it `is_exact`."""
    index = _unshifted(Index.of(margin))
    sums = (name for name in index.names if "+" in name)
    index = index.substitute({name: Index.of(f"{SIZE_MARK}'{name[1:]}'") for name in sums})
    less = _negative_part(index)
    more = index + less
    if is_exact or more.names:
        return f"{size_of(more)} {'equals' if is_exact else 'is at least'} {size_of(less)}"
    return f"{size_of(less)} is at most {more}"


def point_text(point: Point) -> str:
    """The point as `--input-shape` spells it."""
    return ",".join(f"{name}={size}" for name, size in as_given(point).items())


def size_of(index: Index) -> int:
    """An index that has no loop variable or hole, as an `int` or a `Size`."""
    return Size(index) if index.names and index.is_invariant else int(index)


def varies(*sizes: int) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def dimensions_of(sizes: Iterable[int | Index]) -> tuple[str, ...]:
    """The names of the dimensions that any of these depend on, sorted."""
    names = {name for size in sizes for name in Index.of(size).names}
    return tuple(sorted(name[1:] for name in names if name.startswith(SIZE_MARK)))


def marked(point: Point) -> dict[str, Index]:
    """The point in the form that substitutes it into indices. Its values may be `Size`s too."""
    return {SIZE_MARK + name: Index.of(value) for name, value in point.items()}


def value_at(size: int, point: Point) -> int:
    """The size with the point's dimensions filled in."""
    return size_of(size.index.substitute(marked(point))) if isinstance(size, Size) else size


def nominal(size: int | Index) -> int:
    """The size if every dimension were fairly large. It is for judging what pays, never what is."""
    index = Index.of(size)
    return int(index.substitute(dict.fromkeys(index.names, _NOMINAL)))


def planned(size: int) -> int:
    """The extent that an accelerator's tiles are chosen for. One that varies counts as long."""
    return _LONG if isinstance(size, Size) else size


def count_and_unit(size: int) -> tuple[int, int]:
    """The size as the greatest whole number that goes into it at all sizes, times the rest."""
    count = gcd(*(weight for _, weight in Index.of(size).terms))
    return count, size // count if count else 1


def least(first: int, *others: int) -> int:
    """`min` for sizes."""
    for other in others:
        if not is_sure(other - first):
            first = other if is_sure(first - other) else _minimum(Index.of(first), Index.of(other))
    return first


def _minimum(left: Index, right: Index) -> int:
    common = Index() if is_sure(left) and is_sure(right) else right - _negative_part(left - right)
    first, second = sorted((left - common, right - common), key=str)
    return size_of(common + first.min(second))


def _negative_part(index: Index) -> Index:
    """What must be added to an index to leave only its positive terms."""
    return -Index(tuple(term for term in index.terms if term[1] < 0))


def greatest(first: int, *others: int) -> int:
    """`max` for sizes."""
    for other in others:
        first = first + other - least(first, other)
    return first


def indicator(margin: int) -> int:
    """1 at the sizes where the margin is not negative, and else 0."""
    return 0 if is_sure(-1 - margin) else least(1, greatest(0, margin + 1))


def is_sure(margin: int | Index) -> bool:
    """Whether it can be shown that `margin` is not negative, whatever the sizes."""
    index = Index.of(margin)
    return _is_sure(index) if index.names else index.offset >= 0


@lru_cache(maxsize=1 << 12)
def _is_sure(index: Index) -> bool:
    calls = [f for monomial, _ in index.terms for f in monomial if isinstance(f, IndexCall)]
    if not calls:
        from_one = {n: Index.of(n) + 1 for n in index.names if n.startswith(SIZE_MARK)}
        return all(weight > 0 for _, weight in index.substitute(from_one).terms)
    call = max(calls, key=lambda each: len(str(each)))
    scale, rest = index.divided_by_factor(call)
    if not ((rises := is_sure(scale)) or is_sure(-scale)):
        return False
    left, right = call.left, call.right
    if call.op == "min":
        return (all if rises else any)(is_sure(scale * side + rest) for side in (left, right))
    if call.op == "%":
        return is_sure(rest if rises else scale * (right - 1) + rest)
    if right.names:
        return is_sure(left) and is_sure(rest if rises else scale * left + rest)
    # The whole is an integer, so it is enough that it is above -1.
    slack = right.offset - 1
    return is_sure(scale * (left - slack * rises) + rest * right + slack) or (
        rises and is_sure(left) and is_sure(rest)
    )


def _is_not_negative(margin: int) -> bool:
    if not (is_sure(margin) or is_sure(-1 - margin)):
        raise VariesError(Index.of(margin))
    return is_sure(margin)


def _combined(operation: Callable[[Index, Index], Index], left: Any, right: Any) -> int:
    for each in (left, right):
        if isinstance(each, float) or (hasattr(each, "ndim") and each.ndim):
            raise VariesError((left if isinstance(left, Size) else right).index)
        if not hasattr(each, "__index__"):
            return NotImplemented  # type: ignore[no-any-return]
    return size_of(operation(Index.of(left), Index.of(right)))


def _floor_quotient(index: Index, divisor: Index) -> Index:
    """The quotient in a normal form, so that sizes which were reached differently compare equal."""
    if divisor.names:
        whole, rest = index.divided(divisor)
        if not rest.terms:
            return whole
        if is_sure(-divisor):
            return _floor_quotient(-index, -divisor)
        if is_sure(-index):
            return -((divisor - 1 - index) // divisor)
        owed = Index() if is_sure(index) else _negative_part(index)
        return (index + owed * divisor) // divisor - owed
    if (count := divisor.offset) <= 0:
        return _floor_quotient(-index, -divisor) if count else Index.of(1 // count)
    whole, rest = index.divided(divisor)
    whole, rest = whole + rest.offset // count, rest - rest.offset + rest.offset % count
    weights = [weight for monomial, weight in rest.terms if monomial]
    if not weights:
        return whole
    if max(weights) < 0:
        return whole - _floor_quotient(count - 1 - rest, divisor)
    if min(weights) < 0 and not is_sure(rest):
        owed = Index(tuple((m, -(w // count)) for m, w in rest.terms if w < 0))
        whole, rest = whole - owed, rest + owed * count
    if (common := gcd(count, *weights)) > 1:
        smaller = rest.divided(Index.of(common))[0] + rest.offset // common * bool(
            rest.offset % common
        )
        return whole + _floor_quotient(smaller, Index.of(count // common))
    for term in rest.terms:
        match term:
            case (IndexCall("//", inner, by),), 1 if not by.names:
                return whole + _floor_quotient(inner + (rest - Index((term,))) * by, by * count)
    return whole + rest // divisor


def size_name(dimension: str) -> str:
    """The variable that holds a dimension's size in a kernel's source. No other name ends so."""
    return re.sub(r"\W|^(?=\d)", "_", dimension, flags=re.ASCII) + "_size"


def formula(size: int, dimensions: Sequence[str]) -> str:
    """The size as Python, in which the dimensions are `s0`, `s1` and so on."""
    numbered = {SIZE_MARK + name: Index.of(f"s{at}") for at, name in enumerate(dimensions)}
    return str(Index.of(size).substitute(numbered))


def condition_of(margins: Iterable[int], spelled: Callable[[Index], str] | None = None) -> str:
    """That none of the margins is negative, as Python, such as `m >= 17 and m <= 90`."""
    spell = spelled or (lambda index: str(size_of(index)))
    tightest = dict[Index, int]()
    for index in map(Index.of, margins):
        unit = gcd(*(weight for monomial, weight in index.terms if monomial)) or 1
        rest, offset = (index - index.offset).divided(Index.of(unit))[0], index.offset // unit
        tightest[rest] = min(offset, tightest.get(rest, offset))
    return " and ".join(
        f"{spell(-rest)} <= {n}" if str(rest).startswith("-") else f"{spell(rest)} >= {-n}"
        for rest, n in tightest.items()
    )


def from_formula(text: str, dimensions: Sequence[str]) -> int:
    """The size that `formula` wrote. Raises `ValueError` for any other text."""
    known = {f"s{at}": Index.of(dimension(name)) for at, name in enumerate(dimensions)}
    operations: dict[type, Callable[[Index, Index], Index]] = {
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Mult: operator.mul,
        ast.FloorDiv: operator.floordiv,
        ast.Mod: operator.mod,
    }

    def read(node: ast.expr) -> Index:
        match node:
            case ast.Constant(int(number)):
                return Index.of(number)
            case ast.Name(name) if name in known:
                return known[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, op, right) if type(op) in operations:
                return operations[type(op)](read(left), read(right))
            case ast.Call(ast.Name("min"), [left, right], []):
                return read(left).min(read(right))
        raise SyntaxError

    try:
        return size_of(read(ast.parse(text, mode="eval").body))
    except (SyntaxError, RecursionError, MemoryError, ZeroDivisionError):
        raise ValueError(f"{text!r:.40} is not a size") from None


def evaluator(sizes: Sequence[int], dimensions: Sequence[str]) -> Callable[..., tuple[int, ...]]:
    """A quick function from the dimensions' values to those of all the sizes.

    It works out each quotient, minimum and product once, because an arena's offsets share most.
    """
    named = dict[object, str]((SIZE_MARK + n, f"s{at}") for at, n in enumerate(dimensions))
    parameters, steps = ", ".join(named.values()), list[str]()

    def name(part: Factor | Monomial) -> str:
        if part not in named:
            if isinstance(part, IndexCall):
                left, right = plain(part.left), plain(part.right)
                text = (
                    f"min({left}, {right})" if part.op == "min" else f"({left}) {part.op} ({right})"
                )
            elif isinstance(part, tuple):
                text = " * ".join(map(name, part))
            else:
                raise ValueError(f"{part!r:.40} is not a dimension")
            named[part] = f"q{len(steps)}"
            steps.append(f"({named[part]} := {text}), ")
        return named[part]

    def plain(index: Index) -> str:
        terms = (((name(m if m[1:] else m[0]),) if m else (), weight) for m, weight in index.terms)
        return str(Index(tuple(terms)))

    results = "".join(f"{plain(Index.of(size))}, " for size in sizes)
    source = f"lambda {parameters}: ({''.join(steps)}({results}),)[-1]"
    function: Callable[..., tuple[int, ...]] = eval(source)
    return function


def own_dimensions(indices: Iterable[Index]) -> dict[Factor, int]:
    """The factors of these indices that depend on sizes alone, each with a size of at least 1.

    That size is the factor itself, or one more if the factor may be zero.
    """
    found = dict[Factor, int]()
    for index in indices:
        for factor in (each for monomial, _ in index.terms for each in monomial):
            if (alone := Index((((factor,), 1),))).is_invariant:
                found[factor] = Size(alone if is_sure(alone - 1) else alone + 1)
            elif isinstance(factor, IndexCall):
                found |= own_dimensions((factor.left, factor.right))
    return found
