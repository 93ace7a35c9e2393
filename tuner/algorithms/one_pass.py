"""Take a sum, and the sum of squared distances from a centre that follows from it, in one pass.

A reduction carries a count, a sum, and the squared distances from its own mean, and merges them
by the formula of Chan, Golub and LeVeque. For any centre `c`, the sum of `(x - c)²` is then that
spread plus `n * (mean - c)²`. So nothing need be known of the centre, and no large sums cancel.
"""

from dataclasses import replace
from functools import partial, reduce
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis, Reducer, Stage, State
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import nominal, varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Apply, Const, Several, Value, apply
from nltsp.ir.values.queries import names
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.draft import divisors
from nltsp.schedule.patterns import iterations

# A merge divides, so each point of the reduction is a block that has its moments taken directly.
_MAX_BLOCK = 8
# Beyond this, a float32 cannot hold every count.
_MAX_COUNT = 1 << 24

_add, _sub, _mul, _div = (partial(apply, op) for op in ("add", "sub", "mul", "div"))


def one_pass(algorithm: Algorithm, target: Target) -> Algorithm | None:
    """The algorithm with each mean and variance taken in one pass, or None if it has none.

    It applies only to more data than the L1 cache holds between the two passes.
    """
    result = algorithm
    for second in algorithm.stages:
        match second.value:
            case Apply("mul", (Apply("sub", (element, centre)) as distance, again)):
                pass
            case _:
                continue
        if distance != again or not (_is_plain_sum(second) and _is_fixed(centre, second)):
            continue
        centres = prod(axis.extent for axis in second.axes if axis.name in names(centre))
        row_bytes = nominal(iterations(second) // centres) * element.dtype.item_bytes
        if row_bytes <= target.memory("L1").size_bytes:
            continue
        for first in result.stages[: result.stages.index(second)]:
            if shift := _shift(first, second, element):
                both = _moments(first, f"{second.name}_spread", target)
                result = result.replacing(first, both, name="one_pass")
                squares = _squares(second, both, _sub(centre, shift))
                result = result.replacing(second, squares, name="one_pass")
                break
    return None if result is algorithm else result


def _count(stage: Stage) -> int:
    return prod(axis.extent for axis in stage.reduce)


def _is_plain_sum(stage: Stage) -> bool:
    has_digits = stage.value.dtype in (DType.FLOAT32, DType.FLOAT64)
    is_plain = stage.operation == "add" and stage.is_dense and not stage.guards
    return has_digits and is_plain and not varies(_count(stage)) and 1 < _count(stage) <= _MAX_COUNT


def _is_fixed(value: Value, stage: Stage) -> bool:
    """Whether the value stays the same along the stage's reduction."""
    return names(value).isdisjoint(axis.name for axis in stage.reduce)


def _shift(first: Stage, second: Stage, element: Value) -> Value | None:
    """What `first` subtracts from each element, if it sums the elements that `second` reads."""
    if (first.axes, first.reduce) != (second.axes, second.reduce) or not _is_plain_sum(first):
        return None
    match first.value:
        case Apply("sub", (own, shift)) if own == element and _is_fixed(shift, first):
            return shift
    return Const(0, element.dtype) if first.value == element else None


def _moments(total: Stage, name: str, target: Target) -> Stage:
    """The stage that stores what `total` does, and the spread of its terms in the buffer `name`."""
    *others, axis = total.reduce
    lanes, dtype = target.vector_bytes // total.value.dtype.item_bytes, total.value.dtype
    size = divisors(axis.extent, min(_MAX_BLOCK, max(axis.extent // lanes, 1)))[-1]
    step = Axis(axis.name, axis.extent // size)
    places = [{axis.name: step.var + at * step.extent} for at in range(size)]
    terms = [substitute(total.value, place) for place in places]
    mean = _mul(whole := reduce(_add, terms), Const(1 / size, dtype))
    spread = reduce(_add, [_mul(_sub(term, mean), _sub(term, mean)) for term in terms])
    reducer = Reducer.of([Const(0, dtype)] * 3, _merged, lambda state: state[1:])
    point, more = Several((Const(size, dtype), whole, spread)), Stage.of(name, total.axes, spread)
    return Stage(total.write, total.axes, point, (*others, step), reducer, (), (more.write,))


def _merged(old: State, new: State) -> State:
    """Merge two states, each a count, a sum and a spread.

    A state has the sum and not the mean, so that no step waits for the last step's division.
    """
    (m, sum_a, spread_a), (n, sum_b, spread_b) = old, new
    count, gap = _add(m, n), _sub(_mul(n, sum_a), _mul(m, sum_b))
    # Where either count is zero, so is the gap.
    divisor = apply("max", _mul(_mul(m, n), count), Const(1, count.dtype))
    return count, _add(sum_a, sum_b), _add(spread_a, _add(spread_b, _mul(gap, _div(gap, divisor))))


def _squares(second: Stage, moments: Stage, centre: Value) -> Stage:
    """The stage that computes `second`'s result from the moments.

    `centre` is shifted as the terms of `moments` are.
    """
    (total, spread), count = moments.writes, Const(_count(second), centre.dtype)
    offset = _sub(_div(total, count), centre)
    return replace(second, value=_add(spread, _mul(count, _mul(offset, offset))), reduce=())
