"""Integer expressions over loop variables and holes: extents, indices and guards.

An `Index` is a polynomial in normal form, so equal expressions compare equal and the part that
belongs to some loops can be taken out term by term. Division, remainder and minimum are opaque
factors. Every name stands for an integer that is not negative. A name that starts with `SIZE_MARK`
is a size that each call gives: see `nltsp.ir.sizes`.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

# An int, or an array of them with one entry for each candidate or iteration.
Number = Any
SIZE_MARK = "$"
# A dimension is at least 1. So for one that may be empty, a dimension whose name ends in this
# stands for one more. Users never see it.
ONE_MORE = "⁺¹"

_OPERATIONS: dict[str, Callable[[Number, Number], Number]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": np.minimum,
}


class VariesError(TypeError):
    """One number was needed, and the index is not constant. The message is a clause."""

    def __init__(self, index: Index) -> None:
        names = sorted(name.removeprefix(SIZE_MARK).removesuffix(ONE_MORE) for name in index.names)
        super().__init__(f"it needs one fixed size for {' and '.join(names)}")


class HasIndex:
    """What stands for its `index` in the arithmetic of indices."""

    index: Index


@dataclass(frozen=True)
class IndexCall:
    """`left // right`, `left % right` or `min(left, right)`. A divisor is positive."""

    op: str
    left: Index
    right: Index

    @cached_property
    def _text(self) -> str:
        if self.op == "min":
            return f"min({self.left}, {self.right})"
        left, right = (s if s.is_atom else f"({s})" for s in (self.left, self.right))
        return f"({left} {self.op} {right})"

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)


Factor = str | IndexCall
Monomial = tuple[Factor, ...]


@dataclass(frozen=True)
class Index:
    """A sum of terms, each a product of factors and a coefficient that is not zero."""

    terms: tuple[tuple[Monomial, int], ...] = ()

    @staticmethod
    def of(value: Index | int | str) -> Index:
        """A constant, a variable by its name, or the index itself."""
        if isinstance(value, Index):
            return value
        if isinstance(value, str):
            return Index((((value,), 1),))
        if isinstance(value, HasIndex):
            return value.index
        return Index((((), int(value)),) if value else ())

    @cached_property
    def names(self) -> frozenset[str]:
        """The variables and holes in the index."""
        return frozenset().union(*(_names(monomial) for monomial, _ in self.terms))

    @cached_property
    def loops(self) -> frozenset[str]:
        """The `names` that are not a call's sizes."""
        return frozenset(name for name in self.names if not name.startswith(SIZE_MARK))

    @property
    def offset(self) -> int:
        """The constant term."""
        return next((weight for monomial, weight in self.terms if not monomial), 0)

    @property
    def is_atom(self) -> bool:
        """Whether the index prints with no operator outside parentheses."""
        return not self.names or [(len(m), weight) for m, weight in self.terms] == [(1, 1)]

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Index], tuple[object]]:
        # Cached values are left out, because a string hashes differently in another process.
        return Index, (self.terms,)

    def __int__(self) -> int:
        if self.names:
            raise VariesError(self)
        return self.offset

    def __add__(self, other: Index | int) -> Index:
        return _collect(self.terms + Index.of(other).terms)

    def __mul__(self, other: Index | int) -> Index:
        if isinstance(other, HasIndex):
            other = other.index
        if not (isinstance(other, Index) and other.names):
            scale = int(other)
            return Index(tuple((monomial, w * scale) for monomial, w in self.terms if scale))
        return _collect(
            (tuple(sorted(left + right, key=str)), a * b)
            for left, a in self.terms
            for right, b in other.terms
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return Index(tuple((monomial, -weight) for monomial, weight in self.terms))

    def __sub__(self, other: Index | int) -> Index:
        return self + -Index.of(other)

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, other: Index | int) -> Index:
        return _call("//", self, Index.of(other))

    def __mod__(self, other: Index | int) -> Index:
        return _call("%", self, Index.of(other))

    def ceil_div(self, other: Index | int) -> Index:
        return (self + other - 1) // other

    def min(self, other: Index | int) -> Index:
        return _call("min", self, Index.of(other))

    @property
    def is_invariant(self) -> bool:
        """Whether the index depends on nothing but a call's sizes."""
        return all(name.startswith(SIZE_MARK) for name in self.names)

    @property
    def is_affine(self) -> bool:
        """Whether the index has no division, remainder or minimum, other than among sizes."""
        return all(
            isinstance(factor, str) or (factor.left.is_invariant and factor.right.is_invariant)
            for monomial, _ in self.terms
            for factor in monomial
        )

    def divided(self, divisor: Index) -> tuple[Index, Index]:
        """A quotient and a rest by the long division of polynomials. The rest may be large."""

        def rank(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
            return -len(term[0]), [*map(str, term[0])]

        leading, scale = min(divisor.terms, key=rank)
        quotient, rest, left = Index(), Index(), self
        while left.terms:
            monomial, weight = term = min(left.terms, key=rank)
            others = Counter(monomial)
            others.subtract(leading)
            if weight % scale or min(others.values(), default=0) < 0:
                rest, left = rest + Index((term,)), left - Index((term,))
            else:
                part = Index(((tuple(others.elements()), weight // scale),))
                quotient, left = quotient + part, left - part * divisor
        return quotient, rest

    def divided_by_factor(self, factor: Factor) -> tuple[Index, Index]:
        """The `a` and `b` of `a * factor + b`, where no term of `b` has the factor."""
        return self.divided(Index((((factor,), 1),)))

    def recombined(self) -> Index:
        """The same value, with `n * (x // n) + x % n` put back together as `x`."""
        for term in () if self.is_affine else self.terms:
            match [factor for factor in term[0] if not Index((((factor,), 1),)).is_invariant]:
                case [IndexCall("%", left, right) as call]:
                    scale = self.divided_by_factor(call)[0]
                    scale = scale if scale.is_invariant else Index.of(term[1])
                    parts = (left % right + left // right * right) * scale
                    if set(parts.terms) <= set(self.terms):
                        return (self - parts + left * scale).recombined()
        return self

    def part(self, names: Container[str]) -> Index:
        """The terms that mention any of `names`."""
        return Index(tuple(t for t in self.terms if any(n in names for n in _names(t[0]))))

    def step(self, name: str) -> int:
        """The coefficient of the variable `name`, in which the index must be affine."""
        return int(self.part({name}).substitute({name: 1}))

    def substitute(self, values: Mapping[str, Index | int]) -> Index:
        relevant = tuple((name, values[name]) for name in self.names if name in values)
        return _substitute(self, relevant) if relevant else self

    def with_factors(self, values: Mapping[Factor, Index]) -> Index:
        """The index with these factors replaced, inside its divisions too."""

        def replaced(factor: Factor) -> Index:
            if factor in values or isinstance(factor, str):
                return values[factor] if factor in values else Index.of(str(factor))
            sides = (side.with_factors(values) for side in (factor.left, factor.right))
            return _call(factor.op, *sides)

        return sum((product(map(replaced, m)) * weight for m, weight in self.terms), Index())

    def bounds(self, extents: Mapping[str, Index]) -> tuple[Index, Index]:
        """The least and greatest value while each of the given loops runs from 0 to its extent.

        The bounds are conservative, and exact if each loop occurs once. A term may hold at most one
        of the loops.
        """
        return _bounds(self, tuple((name, extents[name]) for name in self.names if name in extents))

    def evaluate(self, values: dict[Factor, Number]) -> Number:
        """The value, by numpy's broadcasting. Opaque factors are remembered in `values`."""
        total: Number = 0
        for monomial, weight in self.terms:
            term: Number = weight
            for factor in monomial:
                if isinstance(factor, str):
                    value = values[factor]
                elif (value := values.get(factor)) is None:
                    operands = factor.left.evaluate(values), factor.right.evaluate(values)
                    value = values[factor] = _OPERATIONS[factor.op](*operands)
                term = term * value
            total = total + term
        return total

    def __str__(self) -> str:
        text = ""
        for monomial, weight in self.terms:
            factors = [*map(str, monomial)]
            if abs(weight) != 1 or not factors:
                factors.append(str(abs(weight)))
            sign = (" - " if text else "-") if weight < 0 else (" + " if text else "")
            text += sign + " * ".join(factors)
        return text or "0"

    __repr__ = __str__


def product(indices: Iterable[Index]) -> Index:
    result = None
    for index in indices:
        result = index if result is None else result * index
    return Index.of(1) if result is None else result


def _names(monomial: Monomial) -> frozenset[str]:
    return frozenset().union(
        *({f} if isinstance(f, str) else f.left.names | f.right.names for f in monomial)
    )


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Index:
    weights: dict[Monomial, int] = {}
    for monomial, weight in terms:
        weights[monomial] = weights.get(monomial, 0) + weight
    kept = [term for term in weights.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (not term[0], [*map(str, term[0])]))
    return Index(tuple(kept))


def _call(op: str, left: Index, right: Index) -> Index:
    if not left.names and not right.names:
        return Index.of(int(_OPERATIONS[op](left.offset, right.offset)))
    if op == "min":
        if not (difference := left - right).names:
            return left if difference.offset <= 0 else right
    elif not left.terms:
        return left
    elif op == "//" and left.is_invariant and left + 1 == right * 2:
        return Index.of(1)
    elif right == Index.of(1):
        return left if op == "//" else Index()
    return Index((((IndexCall(op, left, right),), 1),))


# A sketch's statements, its siblings and its candidates ask the same questions over and over.
@lru_cache(maxsize=1 << 14)
def _substitute(index: Index, pairs: tuple[tuple[str, Index | int], ...]) -> Index:
    values = dict(pairs)

    def replace(factor: Factor) -> Index:
        if isinstance(factor, str):
            return Index.of(values.get(factor, factor))
        return _call(factor.op, factor.left.substitute(values), factor.right.substitute(values))

    return _collect(
        (factors, weight * inner)
        for monomial, weight in index.terms
        for factors, inner in product(map(replace, monomial)).terms
    )


@lru_cache(maxsize=1 << 12)
def _bounds(index: Index, pairs: tuple[tuple[str, Index], ...]) -> tuple[Index, Index]:
    low, high, extents = Index(), Index(), dict(pairs)
    for monomial, weight in index.terms:
        ranges = [_factor_bounds(factor, extents) for factor in monomial]
        least, most = (product(r[end] for r in ranges) * weight for end in (0, 1))
        low, high = (low + least, high + most) if weight > 0 else (low + most, high + least)
    return low, high


def _factor_bounds(factor: Factor, extents: Mapping[str, Index]) -> tuple[Index, Index]:
    if _names((factor,)).isdisjoint(extents):
        itself = Index((((factor,), 1),))
        return itself, itself
    if isinstance(factor, str):
        return Index(), extents[factor] - 1
    if factor.op == "%":
        return Index(), factor.right - 1
    left, right = factor.left.bounds(extents), factor.right.bounds(extents)
    return _call(factor.op, left[0], right[0]), _call(factor.op, left[1], right[1])
