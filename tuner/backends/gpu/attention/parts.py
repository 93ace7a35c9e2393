"""Attention in parts: where the queries cannot fill the cores, blocks share out the keys.

Each part leaves its peak, its total and its mixed values, and a second kernel merges those.
"""

from math import log

from nltsp.ir.algorithm import Reducer, State
from nltsp.ir.chips.gpu import GpuChip
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import Store
from nltsp.ir.sizes import planned
from nltsp.ir.values.nodes import Buffer, Const, Load, Value, apart, apply, together
from tuner.algorithms.attention.definition import Attention
from tuner.backends.gpu.work import GpuStage, sizes_of

# The peak starts finite, so that a query which has seen only -inf has exponentials of zero.
LEAST, ZERO = Const(DType.FLOAT32.least, DType.FLOAT32), Const(0, DType.FLOAT32)
_MAX_PARTS, _MIN_PART = 64, 64
_QUERIES_FOR_A_CORE = 128


def most_key_parts(attention: Attention, chip: GpuChip) -> int:
    """How many parts the keys may be split into. Where sizes vary, that is for the small ones."""
    queries = product(sizes_of(attention.queries).values())
    fewest = max(int(queries.substitute(dict.fromkeys(queries.names, 1))), 1)
    wanted = 2 * chip.cores * _QUERIES_FOR_A_CORE // fewest
    return min(wanted, planned(attention.key.extent) // _MIN_PART, _MAX_PARTS)


def fading(score: Value, peak: Value, doublings: int = 0) -> Value:
    """exp(score - peak), doubled so many times. A power of 2 is one instruction."""
    power = apply("mul", apply("sub", score, peak), Const(1 / log(2), score.dtype))
    return apply("exp2", apply("add", power, Const(doublings, score.dtype)) if doublings else power)


def higher(score: Value, peak: Value) -> Value:
    """The greater of the two. It skips a NaN, which reaches the total all the same."""
    return apply("select", apply("gt", score, peak), score, peak)


def partial_sums(attention: Attention, parts: Index, part: Index) -> list[Load]:
    """The places of one part's peak, total and mixed value."""
    name, queries = attention.write.buffer.name, attention.queries
    return [
        Buffer.of(f"{name}.{word}", DType.FLOAT32, parts, *(axis.extent for axis in axes)).at(
            part, *(axis.var for axis in axes)
        )
        for word, axes in (("peaks", queries), ("totals", queries), ("parts", attention.axes))
    ]


def merging(attention: Attention, parts: Index) -> GpuStage:
    """The stage that merges the parts, and stores the result."""

    def step(old: State, new: State) -> list[Value]:
        peak = higher(new[0], old[0])
        faded = ([apply("mul", x, fading(s[0], peak)) for x in s[1:]] for s in (old, new))
        return [peak, *(apply("add", *pair) for pair in zip(*faded, strict=True))]

    def finish(state: Value) -> Store:
        _, total, mixed = apart(state)
        return Store(attention.write, attention.finished(mixed, total))

    name, axes = f"{attention.write.buffer.name}_sum", sizes_of(attention.axes)
    value = together(partial_sums(attention, parts, Index.of(":part")))
    reducer = Reducer.of((LEAST, ZERO, ZERO), step)
    return GpuStage(name, axes, {":part": parts}, value, None, reducer, (), finish)
