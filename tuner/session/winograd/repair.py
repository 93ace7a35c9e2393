"""Keep Winograd in a network from spreading a NaN, an infinity or a huge value over its tile.

A Winograd layer watches its input, as an operator's does. After a call that had such a value, it
computes its result again by plain summation. Those loops need no packed weights and no scratch, and
are several times slower than a tuned kernel.
"""

from dataclasses import replace
from math import gcd

from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, Until, wrap
from nltsp.ir.values.nodes import Apply, Buffer, Const, cast
from nltsp.ir.values.queries import loads, names
from nltsp.ir.values.rewriting import replace_loads, substitute
from nltsp.schedule.patterns import data_and_weights
from tuner.backends.cpu.winograd.summation import MAX_SQUARES, SQUARES
from tuner.backends.space import Space
from tuner.session.winograd.watching import is_winograd, watched, without_winograd

_NAME, _MAX_LANES = "repair", 64


def with_a_repair(space: Space) -> Space:
    """The same programs, of which Winograd's are right on any input."""
    direct = space.workload.unsized.algorithm
    if not (isinstance(direct, Algorithm) and any(map(is_winograd, space.sketches))):
        return space
    if (loops := _plain_loops(direct)) is None:
        return without_winograd(space)
    squares = Buffer.of(SQUARES, DType.FLOAT32, 1).at(0)
    is_huge = Apply("ge", (squares, Const(MAX_SQUARES, DType.FLOAT32)), DType.BOOL)
    # TVM's simplifier would turn "not less" into "at least", which fails for a NaN.
    is_odd = Apply("or", (Apply("isnan", (squares,), DType.BOOL), is_huge), DType.BOOL)
    repair = Until(_NAME, Index.of(1), body=loops, stop=cast(is_odd, DType.INT64))
    return watched(space, (repair,))


def _plain_loops(direct: Algorithm) -> tuple[Node, ...] | None:
    """Plain loops for one sum, with any padding before it and one stage after it, or None."""
    *before, last = direct.stages
    total = last if last.reduce or not before else before.pop()
    if not (operands := data_and_weights(total, direct.constants)) or any(s.reduce for s in before):
        return None
    data, term = operands[0], total.value
    for stage in reversed(before):
        term = stage.inlined_into(term)
    if last is total:
        last = Stage(total.write, total.axes, total.write, guards=total.guards)
    uses = {load for load in loads(last.value) if load.buffer.name == total.name}
    if uses != {total.write} or last.axes != total.axes or last.reads & {s.name for s in before}:
        return None

    def loop(name: str, extent: int, kind: LoopKind = LoopKind.SERIAL) -> For:
        return For(f"{_NAME}:{name}", Index.of(extent), kind)

    *outer, inner = total.axes
    lanes = 1 if inner.name in names(data) else gcd(inner.extent, _MAX_LANES)
    block, lane = loop(inner.name, inner.extent // lanes), loop("lane.1", lanes, LoopKind.VECTOR)
    at = {axis.name: Index.of(f"{_NAME}:{axis.name}") for axis in total.axes + total.reduce}
    at[inner.name] = at[inner.name] * lanes + Index.of(lane.var)
    sums = replace(Buffer.of(f"{_NAME}_sums", term.dtype, lanes), scope="local")
    own, depth = sums.at(Index.of(lane.var)), [loop(a.name, a.extent) for a in total.reduce]
    result = Store(last.write, replace_loads(last.value, total.name, lambda _: own), last.guards)
    each = (
        *wrap([lane], Store(own, Const(0, term.dtype))),
        *wrap([*depth, lane], Store(own, substitute(term, at), combine="add")),
        *wrap([lane], result.substitute(at)),
    )
    rows = [loop(axis.name, axis.extent, LoopKind.PARALLEL) for axis in outer]
    return Nest((), (), (), wrap([*rows, block], *each)).fill({}).body
