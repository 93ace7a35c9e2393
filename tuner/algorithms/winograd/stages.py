"""Write a convolution as Winograd's stages: transforms around a batch of products."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.values.nodes import Const, Select, Value, apply, cast, uncast
from nltsp.ir.values.queries import names
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule.patterns import only_in
from tuner.algorithms.winograd.matching import FLOATS, NAMES, Match, match
from tuner.algorithms.winograd.toom_cook import Matrices, Matrix


class Transforms:
    """The `matrices` of one size of tile, and the type in which the operands are transformed."""

    def __init__(self, matrices: Matrices, dtype: DType) -> None:
        self.matrices, self.dtype = matrices, dtype

    def data(self, element: Value) -> Value:
        """An element of the data, as it goes into the transform."""
        return cast(element, self.dtype)

    def result(self, value: Value) -> Value:
        """A sum, given what comes out of the last transform."""
        return value


def algorithms(direct: Algorithm) -> Iterator[Algorithm]:
    """One algorithm for each size of tile, for the first stage of floats that it applies to."""
    for stage in direct.stages:
        if stage.value.dtype in FLOATS and (found := match(direct, stage)):
            for m in found.window.tiles:
                rule = Transforms(found.window.matrices(m), stage.value.dtype)
                yield replace(transformed(direct, stage, found, rule), name=NAMES[m])
            return


def transformed(
    direct: Algorithm,
    stage: Stage,
    found: Match,
    rule: Transforms,
    first: tuple[Stage, ...] = (),
) -> Algorithm:
    """The algorithm with the stages `first` and then Winograd's in place of the matched one."""
    at = direct.stages.index(stage)
    before = [other for other in direct.stages[:at] if other is not found.padding]
    own = _stages(stage, found, rule)
    return replace(direct, stages=(*before, *first, *own, *direct.stages[at + 1 :]))


def _stages(stage: Stage, found: Match, rule: Transforms) -> list[Stage]:
    (rows, kh), (columns, kw) = found.slides
    for_data, for_weights, for_result = rule.matrices
    m, (taps, stride), phases = len(for_result), found.window, found.window.phases
    dtype, taken = stage.value.dtype, {axis.name for axis in stage.axes + stage.reduce}

    def fresh(name: str, extent: int) -> Axis:
        return Axis(name + "_" * max((len(t) for t in taken if name in taken), default=0), extent)

    def var(axes: Sequence[Axis]) -> list[Index]:
        return [axis.var for axis in axes]

    # One axis, `t`, runs over the tiles of all images.
    batch = [a for a in only_in(found.data, found.weight, stage.axes) if a not in (rows, columns)]
    counts = [*(axis.extent for axis in batch), -(-rows.extent // m), -(-columns.extent // m)]
    t = fresh("t", prod(counts))
    *images, tile_row, tile_column = (
        t.var // prod(counts[1:]) if counts[0] != 1 else Index(),
        *(t.var // prod(counts[at + 1 :]) % counts[at] for at in range(1, len(counts))),
    )
    top, left = tile_row * m, tile_column * m
    where = dict(zip((axis.name for axis in batch), images, strict=True))
    i, j, p, q = fresh("i", len(for_data)), fresh("j", len(for_data)), fresh("p", m), fresh("q", m)
    # The columns of a tile's data and of the window, before they are transformed.
    seen, across = replace(j, extent=len(for_data[0])), replace(kw, extent=len(for_weights[0]))
    merged = [fresh("row_phase", phases), fresh("column_phase", phases)] if phases > 1 else []
    down, aside = var(merged) or (Index(), Index())
    outs = [axis for axis in stage.axes if axis not in (*batch, rows, columns)]
    depth = merged + [axis for axis in stage.reduce if axis not in (kh, kw)]
    ins = [axis for axis in outs if axis.name in names(found.data)] + depth
    both = (
        [axis for axis in outs if axis in ins] + depth + [axis for axis in outs if axis not in ins]
    )

    def pixel(row: int) -> Value:
        y, x = down + row * phases, aside + j.var * phases
        at = {rows.name: top, columns.name: left, kh.name: y, kw.name: x}
        inside = tuple(
            (axis.extent - 1 - first) * stride + taps - 1 - offset
            for axis, first, offset in ((rows, top, y), (columns, left, x))
        )
        return rule.data(_within(inside, substitute(uncast(found.data), where | at)))

    def tap(row: int) -> Value:
        weight = found.weight if dtype == rule.dtype else uncast(found.weight)
        at = {kh.name: down + row * phases, kw.name: aside + kw.var * phases}
        value = cast(substitute(weight, at), rule.dtype)
        inside = tuple(taps - 1 - each for each in at.values())
        return _within(inside, value) if taps % phases else value

    def make(name: str, axes: Sequence[Axis], value: Value, reduce: Sequence[Axis] = ()) -> Stage:
        return Stage.of(f"{stage.name}_{name}", tuple(axes), value, tuple(reduce))

    half = make("half_weights", [i, across, *both], _times(for_weights, i, tap))
    weights = make(
        "weights",
        [i, j, *both],
        _times(for_weights, j, lambda u: half.buffer.at(i.var, u, *var(both))),
    )
    half_in = make("half_data", [t, i, seen, *ins], _times(for_data, i, pixel))
    data = make(
        "data",
        [i, j, t, *ins],
        _times(for_data, j, lambda u: half_in.buffer.at(t.var, i.var, u, *var(ins))),
    )
    operands = cast(data.write, dtype), cast(weights.write, dtype)
    product = make("product", [i, j, t, *outs], apply("mul", *operands), depth)
    half_out = make(
        "half",
        [t, p, j, *outs],
        _times(for_result, p, lambda u: product.buffer.at(u, j.var, t.var, *var(outs))),
    )
    where |= {rows.name: top + p.var, columns.name: left + q.var}
    result = Stage(
        stage.buffer.at(*(index.substitute(where) for index in stage.write.index)),
        (t, p, q, *outs),
        rule.result(
            _times(for_result, q, lambda u: half_out.buffer.at(t.var, p.var, u, *var(outs)))
        ),
        guards=tuple(axis.extent - 1 - where[axis.name] for axis in (rows, columns)),
    )
    return [half, weights, half_in, data, product, half_out, result]


def _within(bounds: tuple[Index, ...], value: Value) -> Value:
    """`value` inside the bounds. Outside them it is finite, and no kept output depends on it."""
    if not isinstance(value, Select):
        return Select(bounds, value, Const(0, value.dtype))
    looser = [
        b for b in bounds if any(not (b - g).names and (b - g).offset >= 0 for g in value.guards)
    ]
    return replace(value, guards=value.guards + tuple(b for b in bounds if b not in looser))


def _times(matrix: Matrix, axis: Axis, element: Callable[[int], Value]) -> Value:
    """Row `axis` of the matrix times a vector.

    The points come in pairs, p and -p, and so do the rows or the columns, which then differ only
    in signs. Written with common terms, a pair costs half, because those are computed once.
    """
    columns, element = list(zip(*matrix, strict=True)), functools.cache(element)
    twins = [u for u in range(len(columns) - 1) if _alike(columns[u], columns[u + 1])]

    def row_sum(row: list[Fraction]) -> Value:
        terms = {u: (x, element(u)) for u, x in enumerate(row) if x}
        for u in twins:
            if u in terms and u + 1 in terms:
                (x, first), (y, second) = terms[u], terms.pop(u + 1)
                terms[u] = x, apply("add" if x == y else "sub", first, second)
        twin = next((other for other in matrix if other != row and _alike(other, row)), row)
        common = [term for u, term in terms.items() if row[u] == twin[u]]
        opposed = [term for u, term in terms.items() if row[u] != twin[u]]
        if not (common and opposed):
            return _sum(common + opposed)
        sign = 1 if opposed[0][0] > 0 else -1
        signless = _sum([(x * sign, value) for x, value in opposed])
        return apply("add" if sign > 0 else "sub", _sum(common), signless)

    *others, result = map(row_sum, matrix)
    for number, value in reversed(list(enumerate(others))):
        result = Select((number - axis.var,), value, result)
    return result


def _alike(first: Sequence[Fraction], second: Sequence[Fraction]) -> bool:
    return all(abs(a) == abs(b) for a, b in zip(first, second, strict=True))


def _sum(terms: list[tuple[Fraction, Value]]) -> Value:
    """A weighted sum, with no multiplication by one."""
    total: Value | None = None
    for weight, value in sorted(terms, key=lambda term: term[0] != 1):
        if total is not None and abs(weight) == 1:
            total = apply("add" if weight > 0 else "sub", total, value)
            continue
        factor = Const(float(weight) if value.dtype.is_float else int(weight), value.dtype)
        scaled = value if weight == 1 else apply("mul", value, factor)
        total = scaled if total is None else apply("add", scaled, total)
    assert total is not None
    return total
