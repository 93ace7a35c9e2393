"""Operators that reduce along axes, and the norms that are made of them.

With `keep`, a reduced axis stays, with the extent 1. A maximum or minimum of any NaN is NaN.
"""

from collections.abc import Iterable
from math import inf, isqrt, prod

from nltsp.ir.algorithm import Axis, Reducer, Stage, State, identity
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Const, Value, apply, together
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.shapes import axis_of, pad, reshape, with_extent
from tuner.graph.ops.term import Term, counting, full, mapped, where
from tuner.graph.views import dense_axes, position, renamed

# Rounding builds up in a running total, so a longer sum is a sum of partial sums.
_MAX_TERMS = 4096
# An infinite offset would turn an infinite mean into a NaN.
_MAX_OFFSET = 1e30


def _axes(x: Term, axes: Iterable[int]) -> list[int]:
    return sorted({axis_of(x, axis) for axis in axes})


def reduce(x: Term, axes: Iterable[int], combine: str, keep: bool = False) -> Term:
    """Reduce as one stage, in the tensor's own type. `combine` is add, max or min."""
    if x.dtype == DType.BOOL:
        return reduce(x.cast(DType.UINT8), axes, combine, keep).cast(DType.BOOL)
    axes = _axes(x, axes)
    if not x.size:
        return full(x.builder, _left(x, axes, keep), identity(combine, x.dtype).number, x.dtype)
    return _reduced([x], axes, combine, keep)


def _left(x: Term, axes: list[int], keep: bool) -> list[int]:
    """The shape that a reduction leaves."""
    return [1 if at in axes else n for at, n in enumerate(x.shape) if keep or at not in axes]


def _reduced(terms: list[Term], axes: list[int], combine: str | Reducer, keep: bool) -> Term:
    """One stage that reduces terms of one shape. Together they give each point's state."""
    x = terms[0]
    outer, inner = (
        dense_axes(_left(x, axes, keep)),
        tuple(Axis(f"k{at}", x.shape[at]) for at in axes),
    )
    kept = iter(i for at, i in enumerate(position(outer)) if not keep or at not in axes)
    reduced = iter(position(inner))
    place = [next(reduced if at in axes else kept) for at in range(x.rank)]
    value = together([term.element(place) for term in terms])
    stage = Stage.of(x.builder.name(), outer, value, inner, combine)
    return Term.of(x.builder, x.builder.computed(renamed(stage)))


def total(x: Term, axes: Iterable[int], keep: bool = False) -> Term:
    """The sum over the axes."""
    x, axes = x.wide, _axes(x, axes)
    while x.builder.splits_sums and x.is_float and x.size and _is_long(x, axes):
        x = _partly_summed(x, [at for at in axes if x.shape[at] != 1])
    return reduce(x, axes, "add", keep)


def _is_long(x: Term, axes: list[int]) -> bool:
    """Whether a sum has too many terms. Over two axes that vary, it has at some sizes."""
    open_axes = sum(varies(x.shape[at]) for at in axes)
    return open_axes > 1 or x.builder.ranges.largest(count_of(x, axes)) > _MAX_TERMS


def _partly_summed(x: Term, axes: list[int]) -> Term:
    """Partial sums over the last few of the axes, or over blocks of the last one."""
    last, extent = axes[-1], x.shape[axes[-1]]
    if not _is_long(x, [last]):
        while _is_long(x, axes):
            axes = axes[1:]
        return reduce(x, axes, "add", keep=True)
    if extent % (block := _MAX_TERMS if varies(extent) else _block(extent)):
        x = pad(x.stored, [(0, -extent % block), *[(0, 0)] * (x.rank - 1 - last)]).stored
    blocks = x.viewed(
        with_extent(x.shape, last, x.shape[last] // block, block),
        lambda p: [*p[:last], p[last] * block + p[last + 1], *p[last + 2 :]],
    )
    return reduce(blocks, [last + 1], "add")


def _block(extent: int) -> int:
    """The length of each partial sum of a long axis. It divides the axis if it can."""
    sizes = range(_MAX_TERMS, isqrt(_MAX_TERMS), -1)
    even = [size for size in sizes if extent % size == 0]
    return max(even, key=lambda size: min(size & -size, 64), default=_MAX_TERMS)


def count_of(x: Term, axes: Iterable[int]) -> int:
    """How many elements each result is made from."""
    return prod(x.shape[at] for at in _axes(x, axes))


def mean(x: Term, axes: Iterable[int], keep: bool = False) -> Term:
    """The mean of floats over the axes."""
    axes = _axes(x, axes)
    return total(x, axes, keep) / count_of(x, axes)


def moments(x: Term, axes: Iterable[int], correction: float = 0) -> tuple[Term, Term]:
    """The mean and the variance, with the axes kept.

    Only differences are summed, so an offset costs no precision.
    """
    x, axes = (given := x.stored).wide, _axes(x, axes)
    shape, extent = _left(x, axes, keep=True), x.shape[axes[-1]] if axes and x.size else 0
    is_long = x.builder.splits_sums and not varies(extent) and extent > _MAX_TERMS
    if is_long and not extent % (block := _block(extent)):
        # With blocks as an axis, both sums are in one layer, which may then take them in one pass.
        blocks = reshape(given, with_extent(x.shape, axes[-1], extent // block, block))
        centre, variance = moments(blocks, [*axes, axes[-1] + 1], correction)
        return reshape(centre, shape), reshape(variance, shape)
    x.builder.require(x.size and count_of(x, axes) - 1, "it has something to average")
    first = x.viewed(shape, lambda place: place) if x.size else full(x.builder, shape, 0, x.dtype)
    first = mapped("min", mapped("max", first, -_MAX_OFFSET), _MAX_OFFSET)
    centre = (first + mean(x - first, axes, keep=True)).stored
    squares = total((x - centre) * (x - centre), axes, keep=True)
    if varies(count := count_of(x, axes)):
        return centre, squares / mapped("max", squares.filled(count) - correction, 0)
    return centre, squares / max(count - correction, 0)


def normalised(x: Term, axes: Iterable[int], epsilon: float) -> tuple[Term, Term, Term]:
    """The tensor scaled to a mean of 0 and a variance of 1, its old mean, and the scale."""
    x = x.stored
    centre, variance = moments(x, axes)
    factor = mapped("rsqrt", variance + epsilon).stored
    return (x.wide - centre) * factor, centre, factor


def by_rms(x: Term, axes: Iterable[int], epsilon: float) -> Term:
    """The tensor scaled to a root mean square of 1."""
    x = x.wide
    return x * mapped("rsqrt", mean(x * x, axes, keep=True) + epsilon).stored


def peak(x: Term, axes: Iterable[int], combine: str = "max", keep: bool = False) -> Term:
    """The maximum or the minimum."""
    return reduce(x.wide, axes, combine, keep)


def peak_index(x: Term, axis: int, combine: str, keep: bool = False, last: bool = False) -> Term:
    """The int64 index of the first or `last` maximum or minimum. A NaN beats any number."""
    x, axis = x.stored.wide, axis_of(x, axis)
    if not x.shape[axis]:
        raise UnsupportedError("an empty axis has no greatest or least element")
    x = x.cast(DType.UINT8) if x.dtype == DType.BOOL else x
    x.builder.require((extent := x.shape[axis]) - 1, "its axis is not empty")
    x.builder.require(2**31 - 1 - extent if varies(extent) else 0, f"{extent} is below 2³¹")
    extent = 2**31 - 1 if varies(extent) else extent
    rows = counting(x.builder, x.shape, axis, DType.INT32 if extent < 2**31 else DType.INT64)
    # Any element beats the start, or ties with it and has the better place.
    start = identity(combine, x.dtype), Const(0 if last else extent - 1, rows.dtype)

    def holds_against(a: Value, b: Value) -> Value:
        holds = apply("ge" if combine == "max" else "le", a, b)
        return apply("or", holds, apply("ne", a, a)) if x.is_float else holds

    def step(old: State, new: State) -> State:
        holds, beats = holds_against(new[0], old[0]), apply("not", holds_against(old[0], new[0]))
        is_better_placed = apply("gt" if last else "lt", new[1], old[1])
        wins = apply("and", holds, apply("or", beats, is_better_placed))
        return apply("select", holds, new[0], old[0]), apply("select", wins, new[1], old[1])

    reducer = Reducer.of(start, step, lambda state: state[1:])
    return _reduced([x, rows], [axis], reducer, keep).cast(DType.INT64)


def softmax(x: Term, axis: int, masked_rows_are_zero: bool = False) -> Term:
    """The softmax along an axis. A row that is all -inf gives NaNs, or zeros if so asked."""
    x = x.stored.wide
    top = peak(x, [axis], keep=True)
    if masked_rows_are_zero:
        top = where(top.equals(-inf), 0, top).stored
    powers = mapped("exp", x - top).stored
    whole = total(powers, [axis], keep=True)
    if masked_rows_are_zero:
        whole = where(whole.equals(0), 1, whole)
    return powers * (1 / whole).stored


def log_softmax(x: Term, axis: int) -> Term:
    x = x.stored.wide
    shifted = x - peak(x, [axis], keep=True)
    # The 1 that the maximum adds is left out, or it would round away the rest of a small sum.
    rest = total(where(shifted.equals(0), 0, mapped("exp", shifted)), [axis], keep=True)
    ties = total(shifted.equals(0).cast(x.dtype), [axis], keep=True) - 1
    return shifted - mapped("log1p", rest + ties).stored


def log_sum_exp(x: Term, axes: Iterable[int], keep: bool = False) -> Term:
    x, axes = x.stored.wide, _axes(x, axes)
    top = peak(x, axes, keep=True)
    top = where(mapped("fabs", top).equals(inf), 0, top).stored
    whole = total(mapped("exp", x - top), axes, keep)
    return mapped("log", whole) + reshape(top, whole.shape)


def require(holds: Term, fault: str) -> None:
    """Make a call fail unless `holds` is true everywhere. `fault` says what the operator got."""
    flag = reduce((~holds).cast(DType.INT32), range(holds.rank), "max")
    if holds.size:
        holds.builder.check(flag.buffer, fault)
