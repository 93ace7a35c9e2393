"""What can be known of an index from the extents of its loops."""

from collections.abc import Mapping
from math import gcd

from nltsp.ir.index import Factor, Index, product
from nltsp.ir.sizes import greatest, is_sure, size_of, varies

Extents = Mapping[str, Index]


def simplified(index: Index, extents: Extents) -> Index:
    """The index, with each dividend of `//` and `%` as small as possible, and never negative."""

    def factor(each: Factor) -> Index:
        if isinstance(each, str):
            return Index.of(each)
        left, right = simplified(each.left, extents), simplified(each.right, extents)
        if each.op == "min":
            return left if is_sure((right - left).bounds(extents)[0]) else left.min(right)
        return _divided(left, size_of(right), extents)[each.op == "%"]

    if index.is_affine:
        return index
    terms = (product(map(factor, monomial)) * weight for monomial, weight in index.terms)
    return sum(terms, Index())


def _divided(index: Index, divisor: int, extents: Extents) -> tuple[Index, Index]:
    whole, rest = (Index(), index) if varies(divisor) else _apart(index, divisor)
    low, high = rest.bounds(extents)
    if varies(divisor) or low.names:
        below = greatest(0, -size_of(low))  # Adding so many divisors leaves nothing negative.
        rest += below * divisor
        return whole - below + rest // divisor, rest % divisor
    least = int(low)
    whole, rest = whole + least // divisor, rest - least // divisor * divisor
    if not high.names and least // divisor == int(high) // divisor:
        return whole, rest
    for unit in sorted({gcd(divisor, weight) for _, weight in rest.terms} - {1, divisor})[::-1]:
        units, small = _apart(rest, unit)
        if all(is_sure(end) and is_sure(unit - 1 - end) for end in small.bounds(extents)):
            quotient, remainder = _divided(units, divisor // unit, extents)
            return whole + quotient, remainder * unit + small
    return whole + rest // divisor, rest % divisor


def _apart(index: Index, unit: int) -> tuple[Index, Index]:
    """Split an index term by term into `(whole, rest)`, where it equals `whole * unit + rest`."""
    terms = [(m, w // unit) for m, w in index.terms if not (m and w % unit) and w // unit]
    return Index(tuple(terms)), index - Index(tuple(terms)) * unit


def is_vector(address: Index, lane: str, extents: Extents) -> bool:
    """Whether the loop `lane` runs over one aligned vector."""
    start = simplified(address, extents) - Index.of(lane)
    return lane not in start.names and all(w % int(extents[lane]) == 0 for _, w in start.terms)


def byte_sharers(address: Index, lane: str, extents: Extents) -> int:
    """How many neighbouring lanes read each element of one aligned vector, or 0 if there is none.

    Weights of 4 or 2 bits share a byte.
    """
    if is_vector(address, lane, extents):
        return 1
    for count in (n for n in (2, 4) if int(extents[lane]) % n == 0):
        own = address.substitute({lane: Index.of(lane) * count + Index.of(":field")})
        parts = {**extents, lane: extents[lane] // count, ":field": Index.of(count)}
        if ":field" not in simplified(own, parts).names and is_vector(own, lane, parts):
            return count
    return 0


def is_uniform(guard: Index, lane: str, extents: Extents) -> bool:
    """Whether the guard holds on all iterations of the loop `lane`, or on none."""
    plain = simplified(guard, extents)
    return lane not in plain.names or any(is_vector(g, lane, extents) for g in (plain, -plain - 1))
