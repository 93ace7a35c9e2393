"""Winograd in an operator's search: where it may be used, and the watch on its inputs.

Winograd spreads a NaN, an infinity or an outlier's rounding error over a whole tile. So its
programs also find the greatest square in their input, and make it huge for an outlier. A call in
which that is NaN or huge is made again by plain summation.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, Until, wrap
from nltsp.ir.sizes import size_of, varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Apply, Buffer, Const, Load, Value, apply, cast
from nltsp.schedule.sketch import Candidate, NestSketch, Sketch
from tuner.algorithms import winograd
from tuner.backends.cpu.winograd.summation import MAX_SQUARES, SQUARES, filters_of
from tuner.backends.space import Space
from tuner.workloads.workload import Workload

_DTYPE, _ZERO = DType.FLOAT32, Const(0, DType.FLOAT32)
# Maxima that are under way at once, to hide the latency of each.
_VECTORS = 8
# Fewer elements than this are read sooner than threads are woken.
_PARALLEL_FROM = 1 << 15
# A tile's error is up to 1e-5 of its greatest input. That input is an outlier if it is above
# _LEAST_OUTLIER, which networks seldom reach, and if it is _OUTLYING times the greatest channel at
# _LEAST_FAINT or more of _SAMPLED positions.
# Ratios alone would not do, because they cannot tell an outlier from a background that is nearly 0.
_LEAST_OUTLIER, _OUTLYING, _SAMPLED, _LEAST_FAINT = 256, 128, 256, 32
# A prime, whose multiples spread the sample over a map of any size.
_SCATTER = 1_000_003
_HUGE = 2 * MAX_SQUARES


def may_use_winograd(workload: Workload) -> bool:
    """Whether a loaded kernel can judge its weights, and no result is compared or rounded."""
    if not isinstance(workload.algorithm, Algorithm) or not filters_of(workload.algorithm):
        return False
    if workload.in_torch:  # No named operator compares or rounds.
        return True
    # These import the graph's passes, which a named operator has no need of.
    from tuner.graph.layers import Layer
    from tuner.session.checks.flow import ValueFlow

    return not ValueFlow([Layer("", workload, {}, {})]).compared_sums


def is_winograd(sketch: Sketch) -> bool:
    return sketch.family in winograd.NAMES.values()


def without_winograd(space: Space) -> Space:
    return replace(space, sketches=tuple(s for s in space.sketches if not is_winograd(s)))


def watched(space: Space, then: tuple[Node, ...] = ()) -> Space:
    """The same space, with the same records, whose Winograd programs fill `SQUARES` too.

    They end with the nodes in `then`.
    """

    def with_a_watch(sketch: Sketch) -> Sketch:
        if not (is_winograd(sketch) and isinstance(sketch, NestSketch)):
            return sketch
        parts = sketch.name, sketch.holes, sketch.algorithm, sketch.nest, sketch.limits
        direct = space.workload.unsized.algorithm
        filters = filters_of(direct) if isinstance(direct, Algorithm) else None
        before, after = _watch(sketch.algorithm, filters.depth if filters else 1, space.target)
        return sketch.sharing_with(_Watched(*parts, before, after + then, point=sketch.point))

    return replace(space, sketches=tuple(map(with_a_watch, space.sketches)))


@dataclass(frozen=True, eq=False)
class _Watched(NestSketch):
    before: tuple[Node, ...]
    after: tuple[Node, ...]

    @property
    def whole(self) -> Nest:
        return self._around(self.nest)

    def program(self, candidate: Candidate) -> Nest:
        return self._around(super().program(candidate))

    def _around(self, program: Nest) -> Nest:
        return replace(program, body=(*self.before, *program.body, *self.after))


def _watch(
    algorithm: Algorithm, channels: int, target: Target
) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """What runs before the kernel, and so brings its inputs into the caches, and after it."""
    total = Buffer.of(SQUARES, _DTYPE, 1).at(0)
    last = max(at for at, stage in enumerate(algorithm.stages) if stage.reduce)
    summed = {name for stage in algorithm.stages[:last] for name in stage.reads}
    inputs = [b for b in algorithm.inputs if b.name in summed - algorithm.constants]
    # A stage ahead of the convolution can make a NaN of finite inputs.
    is_first = algorithm.stages[0].name in algorithm.constant_buffers
    before, after = list[Node](), list[Node]()
    for buffer in (each for each in inputs if each.dtype.is_float):
        own = Buffer.of(f"{SQUARES}_of_{buffer.name}", _DTYPE, 1).at(0)
        before += [Store(own, _ZERO), *_squares(buffer, own, target)]
        before += [_outliers(buffer, channels, own), Store(total, own, combine="max")]
    for buffer in (each for each in algorithm.outputs if each.dtype.is_float and not is_first):
        after += _squares(buffer, total, target)
    filled = Nest((), (), (Store(total, _ZERO), *before), tuple(after)).fill({})
    return filled.setup, filled.body


def _squares(buffer: Buffer, total: Load, target: Target) -> tuple[Node, ...]:
    """Raise `total` to its greatest square, in a share for each core. The last two may overlap."""
    size, name = size_of(buffer.size), f"{SQUARES}_{buffer.name}"
    lanes, vectors = target.vector_bytes // 4, _VECTORS
    if varies(size):
        cores = shares = target.cores
        steps = -(-size // (cores * (width := lanes * vectors)))
    else:
        lanes, vectors = (lanes, vectors) if size >= lanes * vectors else (1, 1)
        cores, width = target.cores if size >= _PARALLEL_FROM else 1, lanes * vectors
        steps = min(-(-size // (cores * width)), size // width)
        shares = -(-size // (steps * width))

    def loop(word: str, extent: int, kind: LoopKind = LoopKind.SERIAL) -> tuple[For, Index]:
        return For(f"{name}:{word}", Index.of(extent), kind), Index.of(f"{name}:{word}")

    share, s = loop("share", shares, LoopKind.PARALLEL if cores > 1 else LoopKind.SERIAL)
    step, k = loop("step", steps)
    (vector, v), (lane, j) = (
        loop("vector", vectors, LoopKind.UNROLL),
        loop("lane", lanes, LoopKind.VECTOR),
    )
    start = s * (steps * width)
    at = (start if varies(size) else start.min(size - steps * width)) + k * width + v * lanes + j
    inside = (size - 1 - at,) if varies(size) else ()
    element = cast(buffer.at(*[0] * (len(buffer.shape) - 1), at), _DTYPE)
    sums = replace(Buffer.of(f"{name}_lanes", _DTYPE, width), scope="local")
    own, part = sums.at(v * lanes + j), Buffer.of(name, _DTYPE, shares, lanes).at(s, j)
    each = (
        *wrap([vector, lane], Store(own, _ZERO)),
        *wrap([step, vector, lane], Store(own, apply("mul", element, element), inside, "max")),
        *wrap([lane], Store(part, _ZERO)),
        *wrap([vector, lane], Store(part, own, combine="max")),
    )
    last = [replace(share, kind=LoopKind.SERIAL), replace(lane, kind=LoopKind.SERIAL)]
    return *wrap([share], *each), *wrap(last, Store(total, part, combine="max"))


def _outliers(buffer: Buffer, channels: int, peak: Load) -> Node:
    """Make the buffer's `peak`, which is its greatest square, huge if it is an outlier's."""
    name, extents = f"{SQUARES}_outlier_{buffer.name}", [*map(size_of, buffer.shape)]
    axis = max((at for at, extent in enumerate(extents) if extent == channels), default=None)
    depth, inner = (1, 1) if axis is None else (channels, prod(extents[axis + 1 :]))
    sample, channel = (
        For(f"{name}:{word}", Index.of(extent), LoopKind.SERIAL)
        for word, extent in (("sample", _SAMPLED), ("channel", depth))
    )
    place = Index.of(sample.var) * _SCATTER % Index.of(size_of(buffer.size) // depth)
    at = (place // Index.of(inner) * depth + Index.of(channel.var)) * inner + place % Index.of(
        inner
    )
    element = cast(buffer.at(*[0] * (len(extents) - 1), at), _DTYPE)
    level, count = (Buffer.of(f"{name}_{word}", _DTYPE, 1).at(0) for word in ("level", "count"))

    def exceeds(left: Value, right: Value | float) -> Value:
        bound = Const(right, _DTYPE) if isinstance(right, int | float) else right
        return Apply("lt", (bound, left), DType.BOOL)

    is_faint = exceeds(peak, apply("mul", level, Const(_OUTLYING**2, _DTYPE)))
    is_faint = Apply("and", (is_faint, exceeds(level, 0)), DType.BOOL)
    each = (
        Store(level, _ZERO),
        *wrap([channel], Store(level, apply("mul", element, element), combine="max")),
        Store(count, cast(is_faint, _DTYPE), combine="add"),
    )
    verdict = apply("mul", cast(exceeds(count, _LEAST_FAINT - 1), _DTYPE), Const(_HUGE, _DTYPE))
    body = Store(count, _ZERO), *wrap([sample], *each), Store(peak, verdict, combine="max")
    is_large = cast(exceeds(peak, _LEAST_OUTLIER**2), DType.INT64)
    return Until(name, Index.of(1), body=body, stop=is_large)
